"""Operations on flat vectors, and loops that XLA runs well.

Vectors have the dtype of the weights. Scalars are float64 throughout, so that
their products cannot overflow where the weights are float32. What a quasi-Newton step
uses takes arrays too: see `operations`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals, devices
from tf_optim_extras._types import Nest, TensorLike
from tf_optim_extras.operations import count, on_host, ops_of, scalar

T = TypeVar("T")


class Evaluation(NamedTuple):
    """The loss and its gradient at one point."""

    point: tf.Tensor
    value: tf.Tensor  # float64
    gradient: tf.Tensor
    terms: tf.Tensor  # Further float64 values that are only recorded.

    def is_finite(self) -> bool:
        """Whether the value and the gradient are, given as arrays."""
        return math.isfinite(self.value + self.gradient.sum())


def as_vector(tensor: tf.Tensor) -> tf.Tensor:
    """Return all entries of a tensor as one float64 vector."""
    return scalar(tf.reshape(tensor, [-1]))


def number(value: TensorLike) -> float:
    """Return a scalar as a Python float. `float` alone fails on a mirrored variable."""
    return float(value.numpy() if hasattr(value, "numpy") else value)


def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Multiply two matrices at their full precision, whatever TensorFloat-32 does."""
    if on_host(a) or a.dtype != tf.float32 or not devices.has_gpu():
        return ops_of(a).matmul(a, b)
    if 1 in (a.shape[0], b.shape[1]):  # No array larger than a factor arises.
        return tf.reduce_sum(a[:, :, None] * b[None], axis=1)
    return tf.cast(tf.matmul(scalar(a), scalar(b)), a.dtype)


def matvec(matrix: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Return matrix·vector, by `matmul`."""
    xp = ops_of(vector)
    return xp.reshape(matmul(matrix, xp.reshape(vector, [-1, 1])), [-1])


def dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Return the inner product of two vectors as a scalar."""
    if on_host(a):
        return np.float64(a @ b)
    return scalar(
        tf.reshape(matmul(tf.reshape(a, [1, -1]), tf.reshape(b, [-1, 1])), [])
    )


def times(factor: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Multiply a vector by a scalar, in the vector's dtype."""
    return ops_of(vector).cast(factor, vector.dtype) * vector


def largest(vector: tf.Tensor) -> tf.Tensor:
    """Return the largest absolute entry, or infinity if any entry is NaN."""
    xp = ops_of(vector)
    size = xp.abs(vector)
    infinity = xp.constant(math.inf, vector.dtype)
    # XLA's maximum may drop a NaN.
    return xp.scalar(xp.reduce_max(xp.where(size < infinity, size, infinity)))


def select(condition: tf.Tensor, if_true: T, if_false: T) -> T:
    """Choose between two like structures, without a branch in the graph."""
    if on_host(condition):
        return if_true if condition else if_false
    return tf.nest.map_structure(
        lambda a, b: a if a is b else tf.where(condition, a, b), if_true, if_false
    )


def with_row(rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Return `rows` with the one at `index` replaced."""
    if on_host(rows):
        rows = rows.copy()
        rows[index] = row
        return rows
    return tf.tensor_scatter_nd_update(rows, tf.reshape(index, [1, 1]), row[None])


def with_row_if(
    condition: tf.Tensor, rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor
) -> tf.Tensor:
    """Replace a row of a small tensor if `condition` holds."""
    if on_host(condition):
        return with_row(rows, index, row) if condition else rows
    return with_row(rows, index, tf.where(condition, row, tf.gather(rows, index)))


def update_if(condition: tf.Tensor, update: Callable[[T], T], large: T) -> T:
    """Return `update(large)` if `condition` holds, and otherwise `large`.

    This is a loop of at most one trip, which XLA runs in place. With `tf.cond`
    or `tf.where` it would copy the tensor, several times over.
    """
    xp = ops_of(condition)
    return xp.while_loop(
        lambda due, _: due,
        lambda _, large: (xp.constant(False, tf.bool), update(large)),
        (condition, large),
    )[1]


def with_pair_if(
    condition: tf.Tensor,
    rows: tf.Tensor,
    slot: tf.Tensor,
    pair: Callable[[], Sequence[tf.Tensor]],
) -> tf.Tensor:
    """Put the two vectors of `pair()` into the rows 2·slot and 2·slot + 1."""

    def write(rows: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
        first, second = pair()
        return with_row(with_row(rows, 2 * slot, first), 2 * slot + 1, second)

    if _internals.in_xla():
        # XLA drops a write beyond the end. For a test, it would wait for the device.
        return write(rows, tf.where(condition, slot, count(rows.shape[0])))
    return update_if(condition, lambda rows: write(rows, slot), rows)


def rounding_error(at: Evaluation, precision: float) -> float:
    """Estimate, from arrays, the loss's rounding error: its own, and the weights'."""
    with np.errstate(over="ignore"):
        sensitivity = np.abs(at.point * at.gradient).sum()
    return 16 * precision * (abs(at.value) + float(sensitivity))


def nudged(point: tf.Tensor) -> tf.Tensor:
    """Return a nearby point with nothing special about it. Signs are kept."""
    wobble = 0.1 * tf.cos(tf.cast(tf.range(count(point.shape[0])), point.dtype))
    return tf.where(point == 0, wobble, point * (1 + wobble))


def without(mask: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Return `vector` with zeros where `mask` holds."""
    xp = ops_of(vector)
    return xp.where(mask, xp.constant(0, vector.dtype), vector)


def epsilon(dtype: tf.DType) -> float:
    """Return the distance from 1 to the next number of a floating-point dtype."""
    bits = {tf.float64: 52, tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
    return 2.0 ** -bits[tf.as_dtype(dtype)]


def packed_loop(
    go_on: Callable[..., tf.Tensor],
    body: Callable[..., tuple[Nest, ...]],
    start: tuple[Nest, ...],
) -> tuple[Nest, ...]:
    """Run a `tf.while_loop` with many scalars, which must be exact in float64.

    XLA gives each scalar that a loop carries a kernel of its own, and often a copy.
    On a small model these cost more than the optimizer's arithmetic. Carried as one
    vector, they share a kernel.
    """
    leaves = tf.nest.flatten(start)
    if not _internals.in_xla():
        return ops_of(leaves[0]).while_loop(go_on, body, start, parallel_iterations=1)
    is_scalar = [leaf.shape.rank == 0 for leaf in leaves]

    def pack(state: tuple[Nest, ...]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        parts = list(zip(tf.nest.flatten(state), is_scalar, strict=True))
        scalars = [part for part, chosen in parts if chosen]
        return _joined(scalars), [part for part, chosen in parts if not chosen]

    def unpack(vector: tf.Tensor, rest: list[tf.Tensor]) -> tuple[Nest, ...]:
        scalars, others = iter(tf.unstack(vector)), iter(rest)
        parts = [
            tf.cast(next(scalars), leaf.dtype) if chosen else next(others)
            for leaf, chosen in zip(leaves, is_scalar, strict=True)
        ]
        return tf.nest.pack_sequence_as(start, parts)

    end = tf.while_loop(
        lambda *packed: go_on(*unpack(*packed)),
        lambda *packed: pack(body(*unpack(*packed))),
        pack(start),
        parallel_iterations=1,
    )
    return unpack(*end)


def _joined(scalars: list[tf.Tensor]) -> tf.Tensor:
    """Stack scalars as float64. XLA fuses these selects, but not a `tf.stack`."""
    places = range(len(scalars))
    vector = tf.zeros([len(scalars)], tf.float64)
    for place, value in enumerate(scalars):
        here = [other == place for other in places]
        vector = tf.where(here, tf.cast(value, tf.float64), vector)
    return vector
