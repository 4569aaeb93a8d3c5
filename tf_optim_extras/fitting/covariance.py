"""`covariance`: its arguments, and what it says of a doubtful fit."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, UserFunction, VariableBounds
from tf_optim_extras.data import with_plain_columns
from tf_optim_extras.fitting.factor import CovarianceFactor, FittedPoint
from tf_optim_extras.fitting.likelihood import LikelihoodObjective, of_likelihood
from tf_optim_extras.fitting.report import Covariance, Selection
from tf_optim_extras.fitting.residuals import NoiseModel, of_residuals
from tf_optim_extras.problem.arguments import as_tuple
from tf_optim_extras.problem.bounds import Box, box_of, require_only_bounds
from tf_optim_extras.problem.objective import is_per_replica
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.problem.robust import Robust
from tf_optim_extras.variables import Layout, collect, strategy_of

# A point outside the region that holds all but this share of fits is no fit.
_IMPLAUSIBLE = 1e-3
_FIT_FIRST = (
    "Fit first, to convergence, with the same function, `args`, `bounds` and `robust`."
)
_IF_UNFIXED = "Remove one of them, or name only those of interest in `of`."


class JudgedErrors(NamedTuple):
    """Those of the reported unknowns. See `Covariance`."""

    standard_errors: np.ndarray
    matrix: np.ndarray
    correlation: np.ndarray
    on_bound: np.ndarray


def covariance(
    fn: UserFunction,
    variables: Nest,
    *,
    kind: str,
    args: Sequence[Nest] = (),
    of: Nest = None,
    absolute_sigma: bool = False,
    bounds: VariableBounds | None = None,
    robust: str | None = None,
    robust_scale: float | None = None,
    max_matrix_bytes: int = 2**31,
) -> Covariance:
    """Return the errors of unknowns that have been fitted. They are not changed.

    An unknown that the data do not fix gets an infinite error and a warning. So do
    all, at a point that is plainly no minimum.

    Args:
        fn: called as `fn(*args)`.
        variables: all that was fitted, as for `minimize`.
        kind: "residuals" if `fn` is one for `least_squares`. The covariance is then
            s²(JᵀJ)⁻¹, with s² = Σr²/(rows − rank), where rows that are always 0
            do not count. For a list or a dict it allows for each tensor's weight in
            the loss, and for noise that differs between them.
            "likelihood" if `fn` gives the sum of the negative log-likelihoods. The
            covariance is then its inverse Hessian. A mean would give errors that
            are too large, and is refused where it shows.
        args: arguments for `fn`, as for `minimize`.
        of: the part of `variables` to report. The rest is marginalised: its
            uncertainty counts in the errors.
        absolute_sigma: each residual is already divided by its standard deviation,
            so take s = 1.
        bounds: those of the fit. `Bounds` and `NonNeg` constraints count too. An
            unknown on its bound gets a warning and the error NaN, and is held there
            for the errors of the others.
        robust: that of the fit by `least_squares`.
        robust_scale: likewise.
        max_matrix_bytes: refuse a larger matrix. Several exist at a time.

    Returns:
        A `Covariance`, with `standard_errors`, `matrix` and `correlation`.

    Example:

    >>> line = {key: tf.Variable(0.0, dtype="float64") for key in ("offset", "slope")}
    >>> data = np.arange(5.0), np.array([1.1, 2.9, 5.2, 6.8, 9.0])
    >>> misfit = lambda x, y: line["offset"] + line["slope"] * x - y
    >>> _ = toe.least_squares(misfit, line, args=data)
    >>> print(toe.covariance(misfit, line, kind="residuals", args=data))
    name    value   error
    offset   1.06   0.135
    slope    1.97  0.0551
    """
    _checks.eager("`covariance`")
    _checks.function("fn", fn, "fn(*args)")
    kind = _checks.choice("kind", kind, ["residuals", "likelihood"])
    noise = noise_model(kind, absolute_sigma, robust, robust_scale)
    limit = _checks.integer("max_matrix_bytes", max_matrix_bytes, at_least=1)
    arguments = with_plain_columns(as_tuple(args))
    layout = Layout(collect(variables, "variables"))
    require_only_bounds("`covariance`", layout.given)
    if is_per_replica(strategy_of(layout.variables), arguments):
        raise ValueError(
            "`covariance` runs on one device, but `args` is split among replicas. "
            "Pass all the data as plain arrays."
        )
    if of is None:
        selection = Selection(variables, layout.given, layout)
    else:
        selection = Selection(of, collect(of, "of"), layout)
    _require_room(layout.size, limit)
    start = layout.read()
    box = box_of(layout, bounds)
    unknowns = _unknowns(layout, selection, box)
    objective = ResidualObjective if kind == "residuals" else LikelihoodObjective
    try:
        # XLA would take longer to compile than these few evaluations take to run.
        problem = Problem(objective(fn, layout, arguments), jit_compile=False, box=box)
        if kind == "residuals":
            found = of_residuals(problem, unknowns, noise, limit)
        else:
            found = of_likelihood(problem, unknowns)
    finally:
        layout.write(start)
    names, advice = selection.names(), _IF_UNFIXED
    advice += " Or float32 hides the effect: use float64." * (problem.epsilon > 1e-10)
    errors = judged_errors(found, unknowns, names, advice, _checks.warn)
    return Covariance(
        selection.nested(errors.standard_errors),
        *(names, unknowns.point[unknowns.reported], *errors[1:]),
        *(found.degrees_of_freedom, found.noise),
    )


def noise_model(
    kind: str, absolute_sigma: object, robust: str | None, scale: object
) -> NoiseModel:
    """Check the arguments that describe the noise."""
    if not isinstance(absolute_sigma, bool | np.bool_):
        raise TypeError(
            "`absolute_sigma` must be True or False. Divide the residuals by their "
            f"standard deviations in `fn`. Received: absolute_sigma={absolute_sigma!r}"
        )
    loss = Robust.checked(robust, scale)
    if kind == "likelihood" and (absolute_sigma or robust):
        raise ValueError(
            '`absolute_sigma` and `robust` apply only to kind="residuals", since a '
            "likelihood states its own noise. Leave them out."
        )
    if absolute_sigma and robust:
        raise ValueError(
            "The errors of a `robust` fit come from the residuals' own scatter, so "
            "`absolute_sigma` cannot be True. Leave it out."
        )
    return NoiseModel(bool(absolute_sigma), loss)


def _require_room(size: int, limit: int) -> None:
    if 8 * size**2 > limit:
        raise ValueError(
            f"`covariance` needs a {size:,} × {size:,} matrix of {8 * size**2:,} "
            f"bytes, but max_matrix_bytes={limit:,}. Raise that, or pass fewer "
            "`variables`, which treats the rest as exactly known."
        )


def _unknowns(layout: Layout, selection: Selection, box: Box | None) -> FittedPoint:
    point = np.asarray(layout.read(), np.float64)
    if box is not None:
        box = box.on_host()
        outside = (point < box.low) | (point > box.high)
        if outside.any():
            name = Selection(None, layout.given, layout).names()[outside.argmax()]
            raise ValueError(
                f"{name} is {point[outside][0]:g}, which is outside its bounds. "
                f"{_FIT_FIRST}"
            )
    return FittedPoint(point, selection.indices, box)


def judged_errors(
    found: CovarianceFactor,
    unknowns: FittedPoint,
    names: tuple[str, ...],
    advice: str,
    warn: Callable[[str], None],
) -> JudgedErrors:
    """Multiply out the factor. `advice` is for unknowns that the data do not fix."""
    on_bound, pinned = on_bounds(unknowns, names, warn)
    factor, infinite = _judged(found, names, advice, warn)
    factor = np.where(pinned[:, None], 0, factor)
    errors = np.array([scipy.linalg.norm(row) for row in factor])
    unit = factor / np.where(errors > 0, errors, 1)[:, None]
    correlation = np.clip(unit @ unit.T, -1, 1)
    np.fill_diagonal(correlation, 1)
    errors = np.where(on_bound, np.nan, np.where(infinite & ~pinned, np.inf, errors))
    doubtful = ~np.isfinite(errors)
    correlation[doubtful[:, None] | doubtful] = np.nan
    with np.errstate(invalid="ignore"):
        matrix = correlation * np.outer(errors, errors)
    np.fill_diagonal(matrix, errors**2)
    return JudgedErrors(errors, matrix, correlation, on_bound)


def on_bounds(
    unknowns: FittedPoint, names: tuple[str, ...], warn: Callable[[str], None]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the reported unknowns on a bound, and those between two equal ones."""
    point, reported, box = unknowns
    if box is None:
        return np.zeros(len(reported), bool), np.zeros(len(reported), bool)
    low, high = box
    on_bound = ((point == low) | (point == high)) & (low < high)
    if on_bound.any():
        unlisted = int(on_bound.sum() - on_bound[reported].sum())
        warn(
            f"On a bound: {_listed(names, on_bound[reported], unlisted)}. No standard "
            "error describes such an unknown. The errors of the others assume that it "
            "truly lies there, and are too small if it does not."
        )
    return on_bound[reported], (low == high)[reported]


def _judged(
    found: CovarianceFactor,
    names: tuple[str, ...],
    advice: str,
    warn: Callable[[str], None],
) -> tuple[np.ndarray, np.ndarray]:
    """Warn of what is wrong with the fit. Return F, and which errors are infinite."""
    factor, unfixed = found.factor, found.unfixed
    everything = np.ones(len(names), bool)
    if found.absorbs_all:
        warn(
            "The unknowns can fit all residuals exactly, so the noise cannot be "
            "estimated, and the errors are infinite. Add data, or divide each residual "
            "by its standard deviation and pass absolute_sigma=True."
        )
    if found.degrees_of_freedom == 0:
        return factor, everything
    if found.saddle:
        warn(
            "The errors are infinite, because this is no minimum: `fn` curves "
            f"downward. It must be the negative log-likelihood. {_FIT_FIRST}"
        )
        return factor, everything
    distance = _distance(factor[~unfixed], found.step[~unfixed], found.excess)
    if distance > 1 and found.settled:
        # The data are so exact that the fit's own precision limits the unknowns.
        factor = np.c_[factor, found.step]
    elif distance > 1:
        away = f"the minimum is about {distance:.2g} standard errors from here"
        if scipy.special.chdtrc(np.sum(~unfixed), distance**2) < _IMPLAUSIBLE:
            warn(
                f"The errors are infinite, because this is no minimum: {away}. "
                f"{_FIT_FIRST}"
            )
            return factor, everything
        warn(f"The fit is unfinished: {away}. {_FIT_FIRST}")
    if unfixed.any():
        warn(
            f"The data do not fix {_listed(names, unfixed)}, so the error is infinite. "
            "Such an unknown has no effect, or one that others can undo, or the fit "
            f"has not reached a minimum. {advice}"
        )
    return factor, unfixed


def _distance(factor: np.ndarray, step: np.ndarray, excess: float) -> float:
    """Return the Mahalanobis length of `step`, by the errors at the minimum."""
    sizes = np.abs(factor).max(1, initial=0)
    factor, step, sizes = factor[sizes > 0], step[sizes > 0], sizes[sizes > 0]
    if not step.any():
        return 0.0
    whitened = np.linalg.lstsq(factor / sizes[:, None], step / sizes, rcond=None)[0]
    return float(np.linalg.norm(whitened)) * excess


def _listed(names: tuple[str, ...], chosen: np.ndarray, unlisted: int = 0) -> str:
    shown = list(itertools.compress(names, chosen))[:8]
    more = unlisted + int(chosen.sum()) - len(shown)
    if not shown:
        return f"{more:,} of the unknowns that are not reported"
    return ", ".join(shown) + f" and {more:,} more" * bool(more)
