"""Casts that refuse to destroy what they are given."""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

# The share of a column's range from which rounding leaves under about three digits.
_TOO_COARSE = 2.0**-11
# A column whose range is a smaller share of its size is a constant, badly rounded.
_CONSTANT = 1e-13


class LossyCastError(ValueError):
    """Data would not survive float32."""


def overflows(values: ArrayLike, dtype: DTypeLike) -> bool:
    """Whether some of the values are too large for `dtype`."""
    values, dtype = np.asarray(values), np.dtype(dtype)
    if values.dtype.kind not in "iuf" or np.can_cast(values.dtype, dtype):
        return False
    with np.errstate(all="ignore"):
        cast: np.ndarray = values.astype(dtype)
    if dtype.kind in "iu":
        return not np.array_equal(cast, values)
    return bool(np.any(np.isfinite(values) & ~np.isfinite(cast)))


def is_out_of_range(values: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether `dtype` overflows on some of the values, or makes all of them 0."""
    if values.dtype.kind not in "iufc":
        return False
    with np.errstate(all="ignore"):
        vanishes = bool(values.any() and not values.astype(dtype).any())
    return vanishes or overflows(values, dtype)


def harm_of_float32(values: ArrayLike) -> str | None:
    """Say what rounding to float32 does to data, if that destroys them."""
    values = np.asarray(values)
    if values.dtype.kind not in "iuf" or np.can_cast(values.dtype, np.float32):
        return None
    if not values.size:
        return None
    if is_out_of_range(values, np.float32):
        return "has numbers beyond the range of float32"
    # A table has a unit in each column, and a single row shows no range.
    columns = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        low, high = (f.reduce(columns, 0).astype(float) for f in (np.fmin, np.fmax))
        size, span = np.maximum(-low, high), high - low
        at_risk = (span > _CONSTANT * size) & (_TOO_COARSE * span < 2.0**-24 * size)
        for index in np.flatnonzero(at_risk):
            column = columns[:, index]
            error = np.fmax.reduce(np.abs(column.astype(np.float32) - column))
            if error > _TOO_COARSE * span[index]:
                where = f" in column {index}" * (len(span) > 1)
                return (
                    f"varies by only {span[index]:.3g} around {size[index]:.3g}"
                    f"{where}, and float32 would round it by up to {error:.3g}"
                )
    return None


def refusal(name: str, harm: str) -> LossyCastError:
    """Return the error for what `harm_of_float32` has found."""
    return LossyCastError(
        f"`{name}` {harm}. Subtract an offset or change the unit first, or use "
        'float64: create variables with dtype="float64", and call '
        '`keras.config.set_floatx("float64")` before you build a model.'
    )


def cast(values: ArrayLike, dtype: tf.DType | str, name: str) -> tf.Tensor:
    """Return dense data in a floating-point dtype. `name` is for the refusal."""
    dtype = tf.as_dtype(dtype)
    if dtype == tf.float32 and (harm := harm_of_float32(values)):
        raise refusal(name, harm)
    return tf.constant(np.asarray(values, dtype.as_numpy_dtype))
