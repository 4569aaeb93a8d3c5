"""Small tensor operations that the engine's parts share.

Vectors have the dtype of the weights. Scalars are float64 throughout, so that
their products cannot overflow where the weights are float32.
"""

import math
from typing import Any, TypeVar

import tensorflow as tf

Nest = TypeVar("Nest")


def scalar(value: Any) -> tf.Tensor:
    """Return `value` as float64, without rounding a Python float on the way."""
    if tf.is_tensor(value):
        return tf.cast(value, tf.float64)
    return tf.constant(value, tf.float64)


def count(value: int) -> tf.Tensor:
    """Return an int64 constant. TensorFlow keeps int32 off the GPU."""
    return tf.constant(value, tf.int64)


def dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Return the inner product of two vectors as a scalar."""
    return scalar(tf.reduce_sum(a * b))


def times(factor: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Multiply a vector by a scalar, in the vector's dtype."""
    return tf.cast(factor, vector.dtype) * vector


def largest(vector: tf.Tensor) -> tf.Tensor:
    """Return the largest absolute entry, or infinity if any entry is NaN."""
    size = tf.abs(vector)
    infinity = tf.constant(math.inf, vector.dtype)
    # XLA's maximum may drop a NaN.
    return scalar(tf.reduce_max(tf.where(size < infinity, size, infinity)))


def select(condition: tf.Tensor, if_true: Nest, if_false: Nest) -> Nest:
    """Choose between two like structures, without a branch in the graph."""
    return tf.nest.map_structure(
        lambda a, b: a if a is b else tf.where(condition, a, b), if_true, if_false
    )


def with_row(
    rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor, when: tf.Tensor
) -> tf.Tensor:
    """Replace `rows[index]` if `when` holds. Under XLA this works in place."""
    row = tf.where(when, row, tf.gather(rows, index))
    return tf.tensor_scatter_nd_update(rows, tf.reshape(index, [1, 1]), row[None])


def nudged(point: tf.Tensor) -> tf.Tensor:
    """Return a nearby point with nothing special about it. Signs are kept."""
    wobble = 0.1 * tf.cos(tf.cast(tf.range(point.shape[0]), point.dtype))
    return tf.where(point == 0, wobble, point * (1 + wobble))
