"""The error of a function of fitted unknowns, to first order: √(gᵀCg)."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest


def arguments_of(fn: Callable[..., Nest], names: Sequence[str]) -> list[str]:
    """Return the unknowns that `fn` asks for by name."""
    _checks.function("fn", fn, "fn(name, ...)")
    parameters = inspect.signature(fn).parameters.values()
    if any(p.kind == p.VAR_KEYWORD for p in parameters):
        return list(names)
    asked = [p.name for p in parameters if p.name in names or p.default is p.empty]
    if not asked or not set(asked) <= set(names):
        raise ValueError(
            f"The arguments of `fn` must be named after unknowns, which are "
            f"{list(names)[:20]}. Received: fn({', '.join(asked)})"
        )
    return asked


def propagated(
    function: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    covariance: np.ndarray,
    epsilon: float,
    limits: tuple[np.ndarray | float, np.ndarray | float] = (-np.inf, np.inf),
) -> tuple[np.ndarray, np.ndarray]:
    """Return a function's results and their variances, for a table of fits.

    Args:
        function: gives a row of real numbers for each row of unknowns.
        values: the unknowns.
        covariance: a matrix for each row. A variance that is not finite is passed on
            to the results that depend on its unknown.
        epsilon: the function's rounding error.
        limits: the bounds, within which it is evaluated.
    """
    with np.errstate(all="ignore"):
        centre, variances = function(values), np.diagonal(covariance, 0, 1, 2)
        sizes = np.where(values == 0, 1, abs(values))
        errors = np.where(np.isfinite(variances), np.sqrt(variances), sizes)
        steps = np.maximum(epsilon**0.25 * errors, epsilon ** (2 / 3) * abs(values))
        slopes = np.zeros((*values.shape, centre.shape[1]))
        for j in np.flatnonzero((variances != 0).any(0)):
            move = steps * (np.arange(values.shape[1]) == j)
            ahead, behind = (np.clip(values + s * move, *limits) for s in (1, -1))
            width = (ahead - behind)[:, j, None]
            change = function(ahead) - function(behind)
            slopes[:, j] = np.where(width > 0, change / width, 0.0)
        known = np.where(np.isfinite(covariance), covariance, 0.0)
        total = np.maximum(np.sum(slopes * (known @ slopes), 1), 0)
        lost = np.where(np.isfinite(variances), 0.0, variances)[..., None]
        total += np.where(slopes != 0, lost, 0.0).sum(1)
    return centre, np.where(np.isnan(centre), np.nan, total)


def of_named(
    fn: Callable[..., Nest],
    places: dict[str, np.ndarray],
    values: np.ndarray,
    covariance: np.ndarray,
    limits: tuple[np.ndarray | float, np.ndarray | float] = (-np.inf, np.inf),
) -> tuple[np.ndarray, np.ndarray]:
    """Return `fn`'s value and error for one fit. `places` has each name's indices."""
    asked = arguments_of(fn, list(places))

    def call(point: np.ndarray) -> np.ndarray:
        return np.asarray(fn(**{name: point[places[name]] for name in asked}))

    value = call(values)
    if value.dtype.kind not in "iuf":
        raise TypeError(f"`fn` must give real numbers. Received: {value!r:.200}")
    epsilon = float(np.finfo(np.result_type(value.dtype, 1.0)).eps)
    variance = propagated(
        lambda rows: call(rows[0]).astype(float).reshape(1, -1),
        *(values[None], covariance[None], epsilon, limits),
    )[1]
    return value[()], np.sqrt(variance).reshape(value.shape)[()]
