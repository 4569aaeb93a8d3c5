"""One fit: from the user's start, from a search, or from the better of the two."""

import numpy as np
import scipy.ndimage

from tf_optim_extras.curve_fits.finishing import NO_START, finished
from tf_optim_extras.curve_fits.solutions import Attempt, FitOptions, Solutions
from tf_optim_extras.curves.draws import variables_of
from tf_optim_extras.curves.model import Curves
from tf_optim_extras.curves.search import UNLIKE_NOISE, pattern, search
from tf_optim_extras.curves.symmetries import unaliased
from tf_optim_extras.solver.statuses import Status


def fit(curves: Curves, start: np.ndarray, options: FitOptions) -> Attempt:
    """Fit from `start`. Search for its NaNs, and for all unknowns if that fails."""
    is_fixed, is_open = curves.low[0] == curves.high[0], np.isnan(start)
    if is_open.any():
        first = searched(curves, start, start * np.nan, options)
    else:
        first = finished(curves, start, options)
        if first.solution.status[0] == Status.MINIMUM:
            end = first.solution.values[0]
            first = without_leap(curves, end, start, options) or first
    status = first.solution.status[0]
    is_spent = status == Status.RUNNING and options.maxfev is not None
    if is_spent or (is_open | is_fixed).all():
        return first

    def explains_all(attempt: Attempt) -> bool:
        return pattern(curves, attempt.solution.values)[0] <= UNLIKE_NOISE

    # A whole start that leads straight to a minimum has chosen that one.
    is_chosen = options.robust or (first.is_clear and not is_open.any())
    if status == Status.MINIMUM and (is_chosen or explains_all(first)):
        return first
    second = searched(curves, np.where(is_fixed, start, np.nan), start, options)
    is_better = second.solution.rank()[0] < first.solution.rank()[0]
    has_converged = second.solution.status[0] == Status.MINIMUM
    if status == Status.MINIMUM:
        if not (is_better and has_converged and explains_all(second)):
            return first
    elif not (is_better or (options.robust and has_converged)):
        return first._replace(
            message=f"{first.message} A search found no better start."
        )
    preface = "`p0` did not lead to a good fit, so a search found another start."
    return second._replace(message=f"{preface} {second.message}")


def searched(
    curves: Curves, start: np.ndarray, hints: np.ndarray, options: FitOptions
) -> Attempt:
    """Search, and finish the best point."""
    view = _without_spikes(curves) if options.robust else curves
    findings = search(view, start, hints, np.random.default_rng(options.seed))
    if not len(findings.points):
        return Attempt(Solutions.failed(1, len(start)), NO_START.message, [], findings)
    return finished(curves, findings.points[0], options)._replace(findings=findings)


def without_leap(
    curves: Curves, end: np.ndarray, start: np.ndarray, options: FitOptions
) -> Attempt | None:
    """If the minimum `end` is an alias far from `start`, return the plain one."""
    if np.array_equal(plain := unaliased(curves, end, start), end):
        return None
    attempt = finished(curves, plain, options)
    return attempt if attempt.solution.status[0] == Status.MINIMUM else None


def _without_spikes(curves: Curves) -> Curves:
    """Leave out points far from their neighbours, to which a search would cling."""
    every, y, x = 1 + curves.function.is_complex, curves.y[0], variables_of(curves)
    is_sortable = len(x) == 1 and len(x[0]) * every == len(y)
    order = np.argsort(x[0]) if is_sortable else np.arange(len(y) // every)
    rows = y.reshape(-1, every)[order]
    gaps = np.empty_like(rows)
    gaps[order] = abs(rows - scipy.ndimage.median_filter(rows, (7, 1), mode="mirror"))
    is_spike = gaps.reshape(1, -1) > 6 * np.quantile(gaps, 0.75)
    return curves._replace(weights=np.where(is_spike, 0.0, curves.weights))
