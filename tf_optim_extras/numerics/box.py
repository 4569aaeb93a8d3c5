"""Lower and upper bounds on a flat vector."""

from typing import NamedTuple

import tensorflow as tf


class Box(NamedTuple):
    """Bounds in the vector's dtype. They are infinite where there is none."""

    low: tf.Tensor
    high: tf.Tensor


def clipped(box: Box | None, point: tf.Tensor) -> tf.Tensor:
    """Return the nearest point in the box. A NaN stays."""
    if box is None:
        return point
    return tf.where(
        point < box.low, box.low, tf.where(point > box.high, box.high, point)
    )


def blocked(box: Box, point: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    """Return the entries that lie on a bound, with `direction` pointing out."""
    below, above = point <= box.low, point >= box.high
    return (below & (direction < 0)) | (above & (direction > 0)) | (below & above)


def projected(box: Box | None, point: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Return the gradient, with zeros where it holds a weight on a bound."""
    if box is None:
        return gradient
    return without(blocked(box, point, -gradient), gradient)


def without(mask: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Return `vector` with zeros where `mask` holds."""
    return tf.where(mask, tf.zeros([], vector.dtype), vector)
