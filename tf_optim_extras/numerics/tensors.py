"""Small tensor operations that the engine's parts share.

Vectors have the dtype of the weights. Scalars are float64 throughout, so that
their products cannot overflow where the weights are float32.
"""

import math
from collections.abc import Callable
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
    return scalar(tf.reshape(tf.matmul(a[None], b[:, None]), []))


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


def with_row(rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Return `rows` with the one at `index` replaced."""
    return tf.tensor_scatter_nd_update(rows, tf.reshape(index, [1, 1]), row[None])


def with_row_if(
    condition: tf.Tensor, rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor
) -> tf.Tensor:
    """Replace a row of a small tensor if `condition` holds."""
    return with_row(rows, index, tf.where(condition, row, tf.gather(rows, index)))


def update_if(
    condition: tf.Tensor, update: Callable[[tf.Tensor], tf.Tensor], large: tf.Tensor
) -> tf.Tensor:
    """Return `update(large)` if `condition` holds, and otherwise `large`.

    This is a loop of at most one trip, which XLA runs in place. With `tf.cond`
    or `tf.where` it would copy the tensor, several times over.
    """
    return tf.while_loop(
        lambda due, _: due,
        lambda _, large: (tf.constant(False), update(large)),
        (condition, large),
    )[1]


def with_pair_if(
    condition: tf.Tensor, rows: tf.Tensor, slot: tf.Tensor, pair: Callable[[], Any]
) -> tf.Tensor:
    """Put the two vectors of `pair()` into the rows 2·slot and 2·slot + 1."""

    def write(rows: tf.Tensor) -> tf.Tensor:
        first, second = pair()
        return with_row(with_row(rows, 2 * slot, first), 2 * slot + 1, second)

    return update_if(condition, write, rows)


def nudged(point: tf.Tensor) -> tf.Tensor:
    """Return a nearby point with nothing special about it. Signs are kept."""
    wobble = 0.1 * tf.cos(tf.cast(tf.range(point.shape[0]), point.dtype))
    return tf.where(point == 0, wobble, point * (1 + wobble))
