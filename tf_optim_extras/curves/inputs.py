"""Reads the arguments of `curve_fit`, and says what is wrong with them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tf_optim_extras import casts, data
from tf_optim_extras._types import Nest, UserFunction
from tf_optim_extras.curves.model import CurveFunction, Curves
from tf_optim_extras.curves.unknowns import (
    as_numbers,
    fix,
    limits_of,
    require_inside,
    starts_of,
)

Shape = tuple[int, ...]


class FitTable(NamedTuple):
    """The fits, in one flat table."""

    curves: Curves
    starts: np.ndarray  # A row for each fit, or one for all. NaN is to be searched for.
    leading: Shape  # The axes of `ydata` that run over the fits.
    shape: Shape  # Its other axes.


def read(
    f: UserFunction,
    xdata: Nest,
    ydata: Nest,
    p0: Nest,
    sigma: Nest,
    *,
    bounds: Nest,
    fixed: Nest,
    omits: bool,
    dtype: np.dtype,
) -> FitTable:
    """Check the arguments, which are those of `curve_fit`."""
    names, starts = starts_of(f, p0)
    limits = limits_of(bounds, names)
    constants = fix(fixed, names, starts, limits)
    x, y = read_x(xdata, "xdata", dtype), as_numbers(ydata, "ydata")
    if not y.size:
        raise ValueError("`ydata` is empty. It needs at least one point.")
    if dtype == np.float32:
        _require_float32(y.real.reshape(-1), "ydata")
    function = CurveFunction(f, names, constants, dtype)
    curve = _first_curve(function, x, starts, limits)
    leading, shape, own_x = _shapes(x, y.shape, curve.shape)
    function = function.seeing(curve, shape[-1:] if own_x else curve.shape or shape)
    if function.is_complex != np.iscomplexobj(y):
        raise TypeError(
            f"`f` gives {curve.dtype}, but `ydata` is {y.dtype}. Both must be real, or "
            "both complex."
        )

    def table(columns: Sequence[np.ndarray], argument: str) -> np.ndarray:
        pairs = zip(names, columns, strict=True)
        parts = [_by_fit(c, leading, (), f"{argument}[{n!r}]") for n, c in pairs]
        return np.concatenate(np.broadcast_arrays(*parts), 1)

    start, fits = table(starts, "p0"), math.prod(leading)
    low, high = (
        table(side, "bounds").astype(dtype).astype(float)
        for side in zip(*limits, strict=True)
    )
    start = start.astype(dtype).astype(float)
    require_inside(start, low, high, names)
    missing = _missing(x, y, curve, shape, omits, np.ma.isMaskedArray(ydata))
    weights, whitener = _noise(sigma, missing, leading, shape, omits)
    y = np.array(
        y, np.result_type(dtype, 1j) if function.is_complex else dtype, order="C"
    )
    if missing is not None:
        y[missing] = 0
    if function.is_complex:
        weights = _for_both_parts(weights, math.prod(shape))
        whitener = None if whitener is None else np.kron(whitener, np.eye(2))
    elif np.iscomplexobj(weights):
        raise TypeError("`sigma` is complex, but `ydata` is real.")
    if own_x:
        x = _by_fit(x, leading, shape, "xdata")
    y = y.reshape(fits, -1).view(dtype)
    curves = Curves(function, x, own_x, y, weights, whitener, low, high)
    _require_enough(curves)
    return FitTable(curves, np.where(low == high, low, start), leading, shape)


def read_x(xdata: Nest, name: str, dtype: np.dtype) -> Nest:
    """Return a copy in floats. A frame becomes a dict of its columns."""

    def converted(leaf: Nest) -> Nest:
        if tf.is_tensor(leaf) or isinstance(leaf, range | int | float | np.number):
            leaf = np.asarray(leaf)
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biuf":
            return leaf
        if dtype == np.float32:
            _require_float32(leaf.T if leaf.shape[:1] < leaf.shape[-1:] else leaf, name)
        return np.ma.filled(leaf.astype(dtype), np.nan)

    x = data.with_arrays(data.with_plain_columns(xdata))
    x = tf.nest.map_structure(converted, x)
    if isinstance(x, np.ndarray) and x.dtype.kind in "mM":
        raise TypeError(
            f"`{name}` holds dates or durations, which need a unit. Pass numbers, such "
            'as `(t - t[0]) / np.timedelta64(1, "s")`.'
        )
    if isinstance(x, list | tuple) and len({np.shape(part) for part in x}) == 1:
        return np.array(x)
    return x


def at_other_x(
    curves: Curves, xdata: Nest, values: np.ndarray, leading: Shape
) -> Curves:
    """Return the fits with another x, for their curves alone."""
    function, x = curves.function, read_x(xdata, "x", curves.function.dtype)
    point = values[np.isfinite(values).all(1).argmax()].astype(function.dtype)
    own_x = curves.own_x and x.ndim > 1
    if own_x:
        x = _by_fit(x, leading, x.shape[-1:], "x")
    with np.errstate(all="ignore"):
        curve = np.asarray(function(x[0] if own_x else x, point))
    shape = curve.shape or (x.shape if isinstance(x, np.ndarray) else ())
    return curves._replace(function=function._replace(shape=shape), x=x, own_x=own_x)


def sigma_table(noise: Nest, function: CurveFunction, leading: Shape) -> np.ndarray:
    """Return the argument `noise`, with a column for each real number of a curve."""
    table = _by_fit(as_numbers(noise, "noise"), leading, function.shape, "noise")
    return _for_both_parts(table, function.size // 2) if function.is_complex else table


def _require_float32(values: np.ndarray, name: str) -> None:
    if harm := casts.harm_of_float32(values):
        raise casts.LossyCastError(
            f'`{name}` {harm}. Subtract an offset first, or pass dtype="float64".'
        )


def _first_curve(
    function: CurveFunction,
    x: Nest,
    starts: list[np.ndarray],
    limits: list[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Call `f` to learn its shape. Where the start is open, it has several chances."""
    start, low, high = (
        np.array([part.flat[0] if part.size else np.nan for part in parts], float)
        for parts in (starts, *zip(*limits, strict=True))
    )
    random, is_open = np.random.default_rng(0), np.isnan(start)
    guesses = [np.ones(len(start)), *10 ** random.uniform(-2, 1, (32, len(start)))]
    first, *others = (
        np.clip(np.where(is_open, guess, start), low, high).astype(function.dtype)
        for guess in guesses
    )
    try:
        curve = np.asarray(function(x, first))
    except Exception as error:
        for point in others if is_open.any() else ():
            with contextlib.suppress(Exception):
                return np.asarray(function(x, point))
        error.add_note(f"`f` was called with `xdata` and {first.tolist()}.")
        raise
    if curve.dtype.kind not in "biufc":
        raise TypeError(f"`f` must return numbers. Received: {curve!r:.200}")
    return curve


def _shapes(x: Nest, y: Shape, curve: Shape) -> tuple[Shape, Shape, bool]:
    """Split the shape of `ydata` into fits and points. Say if each has its own x."""

    def squeezed(shape: Shape) -> Shape:
        return tuple(length for length in shape if length != 1)

    x_shape = getattr(x, "shape", None)
    curve = curve or x_shape or y[-1:]
    if curve == x_shape and len(squeezed(curve)) > 1 and curve[-1:] == y[-1:]:
        return y[:-1], y[-1:], True
    for axes in range(1, len(y) + 1):
        if squeezed(y[-axes:]) == squeezed(curve):
            return y[:-axes], y[-axes:], False
    advice = "Check the lengths of `xdata` and `ydata`."
    if len(y) > 1 and y[:1] == squeezed(curve):
        advice = "For many fits, put the points in the last axis of `ydata`."
    raise ValueError(
        f"`f` gives the shape {curve} for `xdata`, but `ydata` has the shape {y}. "
        f"{advice}"
    )


def _by_fit(array: np.ndarray, leading: Shape, shape: Shape, name: str) -> np.ndarray:
    """Broadcast to a table, but leave one row or one column for all if that serves."""
    try:
        whole = np.broadcast_to(array, leading + shape)
    except ValueError:
        raise ValueError(
            f"`{name}` has the shape {array.shape}, which does not broadcast to "
            f"{leading + shape}, as `ydata` asks for."
        ) from None
    if array.ndim <= len(shape):
        whole = whole[(0,) * len(leading)]
    return whole.reshape(-1, math.prod(shape))[:, : 1 if array.size == 1 else None]


def _missing(
    x: Nest,
    y: np.ndarray,
    curve: np.ndarray,
    shape: Shape,
    omits: bool,
    is_masked: bool,
) -> np.ndarray | None:
    """Return the points to leave out, if any."""
    arrays, missing, size = {"ydata": y}, None, math.prod(shape)
    if isinstance(x, np.ndarray):
        arrays["xdata"] = x
    elif isinstance(x, Mapping) and not np.isfinite(curve).all():
        arrays |= {  # A column that `f` does not use may hold anything.
            f"xdata[{key!r}]": column
            for key, column in x.items()
            if np.shape(column) == curve.shape
            and not np.isfinite(curve[column != column]).any()
        }
    for name, array in arrays.items():
        if array.dtype.kind not in "fc" or np.isfinite(array).all():
            continue
        may_omit = omits or (is_masked and name == "ydata")
        refused = np.isinf(array) if may_omit else ~np.isfinite(array)
        for place in np.argwhere(refused)[:1]:
            raise ValueError(
                f"`{name}{place.tolist()}` is {array[tuple(place)]}. Remove that "
                'point, or make it NaN and pass nan_policy="omit".'
            )
        gaps = np.isnan(array)
        if name == "xdata" and array.shape != curve.shape:  # It has several variables.
            gaps = gaps.any(0 if array[0].size == size else -1)
        gaps = np.broadcast_to(
            gaps.reshape(shape) if gaps.size == size else gaps, y.shape
        )
        missing = gaps if missing is None else gaps | missing
    return missing


def _noise(
    sigma: Nest, missing: np.ndarray | None, leading: Shape, shape: Shape, omits: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the weights and the whitener of `Curves`."""
    sigma, size = as_numbers(1.0 if sigma is None else sigma, "sigma"), math.prod(shape)
    is_matrix = size > 1 and sigma.shape == (size, size)
    if is_matrix and (leading + shape)[-2:] == sigma.shape:
        if np.array_equal(sigma, sigma.T) and np.ptp(sigma) > 0:
            raise ValueError(
                f"`sigma` may be a covariance matrix or the deviations of {size} fits. "
                "For the first, add an axis after the fits: `ydata[:, None]`. For the "
                "second, add it to `sigma` too."
            )
        is_matrix = False
    whitener = _whitener(sigma, missing) if is_matrix else None
    if is_matrix:
        sigma = np.ones(())
    elif not leading and sigma.size == size:
        sigma = sigma.reshape(shape)
    table = _by_fit(sigma, leading, shape, "sigma")
    is_used = np.array(True) if missing is None else ~missing.reshape(-1, size)
    is_used = is_used & ~(omits & np.isnan(table))
    parts = (table.real, table.imag) if np.iscomplexobj(table) else (table,)
    if (is_bad := is_used & ~np.all([part > 0 for part in parts], 0)).any():
        fit, point = np.argwhere(is_bad)[0]
        raise ValueError(
            f"`sigma` must be above 0, but it is "
            f"{np.broadcast_to(table, is_bad.shape)[fit, point]:g} at point {point}"
            f"{f' of fit {fit}' * bool(leading)}. Infinity leaves a point out."
        )
    real, *imaginary = (
        np.where(is_used, 1 / part.astype(float), 0.0) for part in parts
    )
    return real + 1j * imaginary[0] if imaginary else real, whitener


def _whitener(covariance: np.ndarray, missing: np.ndarray | None) -> np.ndarray:
    size = len(covariance)
    gaps = np.zeros((1, size), bool) if missing is None else missing.reshape(-1, size)
    if (gaps != gaps[0]).any():
        raise ValueError(
            "With a matrix as `sigma`, all fits must leave out the same points."
        )
    kept, whitener = np.ix_(~gaps[0], ~gaps[0]), np.zeros((size, size))
    with contextlib.suppress(ValueError):
        factor = scipy.linalg.cholesky(own := covariance[kept].astype(float))
        sizes = np.sqrt(np.diag(own))
        if np.all(abs(own - own.T) <= 1e-6 * np.outer(sizes, sizes)):
            whitener[kept] = scipy.linalg.solve_triangular(factor, np.eye(len(own)))
            return whitener
    raise ValueError(
        "A matrix as `sigma` is the noise's covariance, so it must be finite, "
        "symmetric and positive definite."
    )


def _for_both_parts(weights: np.ndarray, size: int) -> np.ndarray:
    if not np.iscomplexobj(weights):
        weights = weights * (1 + 1j)
    return np.array(np.broadcast_to(weights, (len(weights), size)), order="C").view(
        float
    )


def _require_enough(curves: Curves) -> None:
    """One fit among many may have too few points, but not all of them."""
    points, unknowns = curves.rows.max(), np.sum(curves.low < curves.high, 1).min()
    size = float(max(curves.y.max(), -curves.y.min())) * curves.weights.max()
    if size and not 1e-100 < size < 1e100:
        raise ValueError(
            f"`ydata` over `sigma` is about {size:.1g}, so that squares would leave "
            "the range of floats. Use another unit."
        )
    if not unknowns:
        raise ValueError("`fixed` and `bounds` leave no unknown to fit.")
    if points < unknowns:
        raise ValueError(
            f"`ydata` has {points} points to fit, which is fewer than the {unknowns} "
            "unknowns. Add data, or hold some unknowns with `fixed`."
        )
