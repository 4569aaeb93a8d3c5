"""The global L2 norm of gradients, and clipping to it, free of overflow."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Gradient

_TINY = float(np.finfo(np.float64).tiny)


def _entries(gradient: Gradient) -> tf.Tensor:
    """Return a tensor with the gradient's nonzero entries, each once."""
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.convert_to_tensor(gradient)
    # Rows with the same index add up, which could overflow their own dtype.
    rows = tf.cast(gradient.values, tf.float64)
    if _internals.in_xla() and gradient.dense_shape is not None:
        # XLA wants static shapes, which `tf.unique` does not give.
        slots, count = gradient.indices, gradient.dense_shape[0]
    else:
        slots, count = tf.unique(gradient.indices).idx, tf.shape(rows)[0]
    return tf.math.unsorted_segment_sum(rows, slots, count)


def global_norm(gradients: Sequence[Gradient]) -> tf.Tensor:
    """Return the L2 norm of all entries together, as a float64 scalar.

    Gradients may be dense or sparse, of mixed dtypes, or `None`. The norm is
    not finite only if an entry is not, or if it exceeds the largest float64.
    """
    present = [g for g in gradients if g is not None]
    parts = [_entries(g) for g in present]
    if not parts:
        return tf.zeros([], tf.float64)
    wide = any(
        (g if isinstance(g, tf.IndexedSlices) else part).dtype == tf.float64
        for g, part in zip(present, parts, strict=True)
    )
    parts = [tf.cast(part, tf.float64) for part in parts]
    if not wide:
        # The square of any narrower float is well within float64's range.
        return _root_of_squares(parts)
    peaks = [tf.reduce_max(tf.abs(part)) for part in parts]
    # The bounds keep the reciprocal a normal number, which is not flushed to 0.
    unit = tf.clip_by_value(tf.reduce_max(peaks), _TINY, 1 / _TINY)
    return unit * _root_of_squares([part / unit for part in parts])


def _root_of_squares(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    # `l2_loss` is half the sum of squares, in one op.
    half = tf.add_n([tf.nn.l2_loss(part) for part in parts])
    return tf.sqrt(half + half)


def clip_factor(norm: tf.Tensor, max_norm: float | tf.Tensor) -> tf.Tensor:
    """Return what brings `norm` down to `max_norm`: exactly 1 if it is within."""
    limit = tf.convert_to_tensor(max_norm, tf.float64)
    return limit / tf.maximum(norm, limit)


def scale(gradient: Gradient, factor: tf.Tensor) -> Gradient:
    """Multiply by a float64 `factor`, which the gradient's dtype may not hold.

    The result has the gradient's dtype and stays sparse if it was.
    """
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        values = scale(gradient.values, factor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    gradient = tf.convert_to_tensor(gradient)
    return tf.cast(tf.cast(gradient, tf.float64) * factor, gradient.dtype)
