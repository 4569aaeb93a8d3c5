"""Reads the arguments of `curve_fit`, and says what is wrong with them."""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tf_optim_extras import casts, data
from tf_optim_extras._types import Nest, UserFunction
from tf_optim_extras.curves.model import CurveFunction, Curves
from tf_optim_extras.problem.bounds import checked_limits

Shape = tuple[int, ...]


class Inputs(NamedTuple):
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
) -> Inputs:
    """Check the arguments, which are those of `curve_fit`."""
    names, starts = _starts(f, p0)
    limits = _limits(bounds, names)
    constants = _fix(fixed, names, starts, limits)
    x, y = read_x(xdata, "xdata", dtype), _numbers(ydata, "ydata")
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
    _require_inside(start, low, high, names)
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
    return Inputs(curves, np.where(low == high, low, start), leading, shape)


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
    table = _by_fit(_numbers(noise, "noise"), leading, function.shape, "noise")
    return _for_both_parts(table, function.size // 2) if function.is_complex else table


def _require_float32(values: np.ndarray, name: str) -> None:
    if harm := casts.harm_of_float32(values):
        raise casts.LossyCastError(
            f'`{name}` {harm}. Subtract an offset first, or pass dtype="float64".'
        )


def _numbers(value: Nest, name: str) -> np.ndarray:
    """Return an array, with NaN for an entry that is masked or None."""
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value * 1.0, np.nan)
    with contextlib.suppress(ValueError, TypeError):
        array = data.as_array(value, name)
        if array.dtype.kind in "biufc":
            return array.reshape(getattr(value, "shape", array.shape))
    raise TypeError(
        f"`{name}` must be a rectangular array of numbers. Received: {name}={value!r:.200}"
    )


def _starts(f: UserFunction, p0: Nest) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Return the unknowns' names, and for each its starts, which are NaN if open."""
    parameters = list(inspect.signature(f).parameters.values())
    rest = next((p for p in parameters if p.kind == p.VAR_POSITIONAL), None)
    listed = [p for p in parameters if p.kind < p.VAR_POSITIONAL][1:]
    names = [p.name for p in listed]
    if p0 is None or hasattr(p0, "keys"):
        if not names or rest is not None:
            raise ValueError(
                "The unknowns of `f` have no names, so their number is not known. "
                "Write `f(x, a, b)`, or pass `p0` as a list, with None for no start."
            )
        given = by_name(p0, names, "p0")
        return tuple(names), [_numbers(given.get(n, np.nan), "p0") for n in names]
    if isinstance(p0, list | tuple) and len(set(map(np.shape, p0))) > 1:
        starts = [_numbers(start, "p0") for start in p0]
    else:
        starts = list(np.moveaxis(np.atleast_1d(_numbers(p0, "p0")), -1, 0))
    needed = max(sum(p.default is p.empty for p in listed), 1)
    if len(starts) < needed or (len(starts) > len(names) and rest is None):
        raise ValueError(
            f"`p0` has {len(starts)} entries in its last axis, but the unknowns of `f` "
            f"are {names}. Give one for each, or pass a dict by name."
        )
    if rest is not None:
        names += [f"{rest.name}[{i}]" for i in range(len(starts) - len(names))]
    return tuple(names[: len(starts)]), starts


def by_name(given: Nest, names: Sequence[str], argument: str) -> dict[str, Nest]:
    """Return a dict whose keys are all among `names`."""
    entries = {} if given is None else dict(given)
    for key in entries:
        if key not in names:
            raise ValueError(
                f"`{argument}` names {key!r}, which `f` does not have. Its unknowns "
                f"are {list(names)}."
            )
    return entries


def _limits(bounds: Nest, names: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    if hasattr(bounds, "lb"):  # SciPy's `Bounds`.
        bounds = bounds.lb, bounds.ub
    try:
        if bounds is None or isinstance(bounds, Mapping):
            pairs = [(bounds or {}).get(name, (None, None)) for name in names]
        else:
            low, high = (
                np.broadcast_to(np.array(b, object), len(names)) for b in bounds
            )
            pairs = list(zip(low, high, strict=True))
        pairs = [(low, high) for low, high in pairs]
    except (TypeError, ValueError):
        raise ValueError(
            f"`bounds` must be `(lows, highs)`, each a number or one for each of "
            f"{list(names)}, or a dict of `(low, high)` by name. "
            f"Received: bounds={bounds!r}"
        ) from None
    if isinstance(bounds, Mapping):
        by_name(bounds, names, "bounds")
    return [
        checked_limits(low, high, f"{name!r} in `bounds`")
        for name, (low, high) in zip(names, pairs, strict=True)
    ]


def _fix(
    fixed: Nest,
    names: Sequence[str],
    starts: list[np.ndarray],
    limits: list[tuple[np.ndarray, np.ndarray]],
) -> dict[int, Nest]:
    """Close the limits on the fixed values, and return those that are plain numbers."""
    if isinstance(fixed, str | list | tuple | set):
        fixed = dict.fromkeys([fixed] if isinstance(fixed, str) else fixed)
    if not (fixed is None or hasattr(fixed, "keys")):
        raise TypeError(
            "`fixed` must be a dict of values by name, or a list of names. "
            f"Received: fixed={fixed!r}"
        )
    constants = {}
    for name, given in by_name(fixed, names, "fixed").items():
        place = names.index(name)
        value = starts[place] if given is None else _numbers(given, "fixed")
        low, high = limits[place]
        if not np.all(np.isfinite(value) & (low <= value) & (value <= high)):
            raise ValueError(
                f"`fixed` holds {name!r}, which needs a finite value within its "
                f"bounds, there or in `p0`. Received: {name}={value}"
            )
        starts[place], limits[place] = value, (value, value)
        if type(given) is int:
            constants[place] = given
    return constants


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
        f"`f` gives the shape {curve} for `xdata`, but `ydata` has the shape {y}. {advice}"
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


def _require_inside(
    start: np.ndarray, low: np.ndarray, high: np.ndarray, names: Sequence[str]
) -> None:
    start, low, high = np.broadcast_arrays(start, low, high)
    for place in np.argwhere((start < low) | (start > high) | np.isinf(start))[:1]:
        at = tuple(place)
        raise ValueError(
            f"`p0` starts {names[at[1]]!r} at {start[at]:g}, but it must be finite and "
            f"within its `bounds`, which are {low[at]:g} and {high[at]:g}."
        )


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
    sigma, size = _numbers(1.0 if sigma is None else sigma, "sigma"), math.prod(shape)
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
            f"{f' of fit {fit}' * bool(leading)}. To leave a point out, give it infinity."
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
