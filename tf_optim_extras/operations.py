"""The operations in which a solver's step is written, for tensors and for arrays.

Tracing a quasi-Newton step and compiling it takes seconds, and running it in NumPy a
fraction of a millisecond. So its code is written once, against `xp = ops_of(value)`,
and runs in whichever its state is held. The names and their meanings are TensorFlow's.
Where such code is annotated with `tf.Tensor`, an array may stand in.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Nest, TensorLike

_ON_HOST = (np.ndarray, np.generic)
#: TensorFlow's dtype, or that of an array.
DType: TypeAlias = tf.DType | np.dtype


def scalar(value: TensorLike | Sequence[float]) -> tf.Tensor:
    """Return `value` as float64, without rounding a Python float on the way."""
    # `is_tensor` is slow to say no.
    if not isinstance(value, float | np.ndarray) and tf.is_tensor(value):
        return tf.cast(value, tf.float64)
    return tf.constant(value, tf.float64)


def count(value: int) -> tf.Tensor:
    """Return an int64 constant. TensorFlow keeps int32 off the GPU."""
    return tf.constant(int(value), tf.int64)


class TensorOps:
    """TensorFlow's own."""

    scalar, count = staticmethod(scalar), staticmethod(count)
    constant, cast = staticmethod(tf.constant), staticmethod(tf.cast)
    zeros_like, ones_like = staticmethod(tf.zeros_like), staticmethod(tf.ones_like)
    where, range = staticmethod(tf.where), staticmethod(tf.range)
    abs, sign, sqrt = staticmethod(tf.abs), staticmethod(tf.sign), staticmethod(tf.sqrt)
    log, sin = staticmethod(tf.math.log), staticmethod(tf.sin)
    minimum, maximum = staticmethod(tf.minimum), staticmethod(tf.maximum)
    is_finite, is_nan = staticmethod(tf.math.is_finite), staticmethod(tf.math.is_nan)
    reduce_min, reduce_max = staticmethod(tf.reduce_min), staticmethod(tf.reduce_max)
    reduce_any, reduce_all = staticmethod(tf.reduce_any), staticmethod(tf.reduce_all)
    reduce_sum, matmul = staticmethod(tf.reduce_sum), staticmethod(tf.matmul)
    reshape, transpose = staticmethod(tf.reshape), staticmethod(tf.transpose)
    stack, unstack = staticmethod(tf.stack), staticmethod(tf.unstack)
    diag_part, while_loop = (
        staticmethod(tf.linalg.diag_part),
        staticmethod(tf.while_loop),
    )


class ArrayOps(TensorOps):
    """The same in NumPy. Its scalars are NumPy's too, so that `~` negates a flag."""

    count = staticmethod(np.int64)  # type: ignore[assignment]
    zeros_like, ones_like = staticmethod(np.zeros_like), staticmethod(np.ones_like)
    abs, sign, sqrt = staticmethod(abs), staticmethod(np.sign), staticmethod(np.sqrt)
    log, sin = staticmethod(np.log), staticmethod(np.sin)
    minimum, maximum = staticmethod(np.minimum), staticmethod(np.maximum)
    is_finite, is_nan = staticmethod(np.isfinite), staticmethod(np.isnan)
    reduce_min, reduce_max = staticmethod(np.min), staticmethod(np.max)
    reduce_any, reduce_all = staticmethod(np.any), staticmethod(np.all)
    reduce_sum, matmul = staticmethod(np.sum), staticmethod(np.matmul)
    reshape, transpose = staticmethod(np.reshape), staticmethod(np.transpose)
    stack, diag_part = staticmethod(np.stack), staticmethod(np.diagonal)
    range = staticmethod(np.arange)

    @staticmethod
    def constant(value: float, dtype: DType) -> Nest:
        # In most versions of NumPy, `np.float64(value)` makes a scalar of one entry.
        kind = dtype if isinstance(dtype, np.dtype) else dtype.as_numpy_dtype
        return np.asarray(value, kind)[()]

    cast = constant

    @staticmethod
    def scalar(value: Nest) -> Nest:
        return np.asarray(value, np.float64)[()]

    @staticmethod
    def where(condition: Nest, if_true: Nest, if_false: Nest) -> Nest:
        if not condition.ndim and if_true.shape == if_false.shape:
            return if_true if condition else if_false
        return np.where(condition, if_true, if_false)

    @staticmethod
    def unstack(array: np.ndarray, axis: int = 0) -> list[np.ndarray]:
        return list(array.swapaxes(0, axis))

    @staticmethod
    def while_loop(
        go_on: Callable[..., Nest], body: Callable[..., Nest], state: Nest, **_: int
    ) -> Nest:
        while go_on(*state):
            state = body(*state)
        return state


def on_host(value: Nest) -> bool:
    """Whether a value is NumPy's."""
    return isinstance(value, _ON_HOST)


def ops_of(value: Nest) -> type[TensorOps]:
    """Return the operations for a tensor or an array."""
    return ArrayOps if isinstance(value, _ON_HOST) else TensorOps
