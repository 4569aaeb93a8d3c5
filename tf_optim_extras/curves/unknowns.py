"""Reads the unknowns of `curve_fit`: their names, starts, bounds and fixed values."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence

import numpy as np

from tf_optim_extras import data
from tf_optim_extras._types import Nest, UserFunction
from tf_optim_extras.problem.bounds import checked_limits


def as_numbers(value: Nest, name: str) -> np.ndarray:
    """Return an array, with NaN for an entry that is masked or None."""
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value * 1.0, np.nan)
    with contextlib.suppress(ValueError, TypeError):
        array = data.as_array(value, name)
        if array.dtype.kind in "biufc":
            return array.reshape(getattr(value, "shape", array.shape))
    raise TypeError(
        f"`{name}` must be a rectangular array of numbers. "
        f"Received: {name}={value!r:.200}"
    )


def starts_of(f: UserFunction, p0: Nest) -> tuple[tuple[str, ...], list[np.ndarray]]:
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
        return tuple(names), [as_numbers(given.get(n, np.nan), "p0") for n in names]
    if isinstance(p0, list | tuple) and len(set(map(np.shape, p0))) > 1:
        starts = [as_numbers(start, "p0") for start in p0]
    else:
        starts = list(np.moveaxis(np.atleast_1d(as_numbers(p0, "p0")), -1, 0))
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


def limits_of(
    bounds: Nest, names: Sequence[str]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the lowest and highest values of each unknown."""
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


def fix(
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
        value = starts[place] if given is None else as_numbers(given, "fixed")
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


def require_inside(
    start: np.ndarray, low: np.ndarray, high: np.ndarray, names: Sequence[str]
) -> None:
    """Raise unless each start is finite and within its bounds, or open."""
    start, low, high = np.broadcast_arrays(start, low, high)
    for place in np.argwhere((start < low) | (start > high) | np.isinf(start))[:1]:
        at = tuple(map(int, place))
        raise ValueError(
            f"`p0` starts {names[at[1]]!r} at {start[at]:g}, but it must be finite and "
            f"within its `bounds`, which are {low[at]:g} and {high[at]:g}."
        )
