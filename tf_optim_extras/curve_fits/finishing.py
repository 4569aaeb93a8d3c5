"""One fit, from a start to a minimum and its errors.

Most end at a minimum that `lockstep` finds clear, after as few evaluations as possible.
Any other goes on with the solver and the test of a minimum of `least_squares`, and gets
its errors from the code of `covariance`.
"""

import numpy as np

from tf_optim_extras.curve_fits.solutions import Attempt, FitOptions, Solutions
from tf_optim_extras.curves import descent
from tf_optim_extras.curves.model import Curves, squares
from tf_optim_extras.fitting import residuals as scatter
from tf_optim_extras.fitting.covariance import judged_errors, on_bounds
from tf_optim_extras.fitting.factor import FittedPoint
from tf_optim_extras.gauss_newton.on_arrays import CLEAR, ArrayProblem
from tf_optim_extras.gauss_newton.solver import loss_rounding
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.solver.statuses import Ending, Status

#: The iterations in `lockstep`, and those after it unless `maxfev` is given.
QUICK_ITERATIONS, _ITERATIONS = 100, 1000
# How far from a point, in standard errors, its curvature is measured.
_PROBE = 0.5
# How often a lower point may be found there.
_RESTARTS = 6
# Terms this many times as large as the data, which nothing fixes, are running off.
_CANCELLING = 1e3
#: The ending of a fit that has nowhere to begin.
NO_START = Ending(
    Status.NON_FINITE,
    "`f` fails or is not finite at the start, and at all that the search tried. Look "
    "for a logarithm, root or division outside its domain, or pass `p0` or `bounds`.",
)
_SPENT = Ending(
    Status.RUNNING, "It has not ended in time. Raise `maxfev`, or set `bounds`."
)


def finished(curves: Curves, start: np.ndarray, options: FitOptions) -> Attempt:
    """Go from a start to the nearest minimum."""
    function, box = curves.function, Box(curves.low[0], curves.high[0])
    budget = options.iterations(len(start), _ITERATIONS)
    quick = 0 if options.robust else min(budget, QUICK_ITERATIONS)
    for _ in range(_RESTARTS):
        ends = descent.descend(curves, start[None], quick)
        found = Solutions.of(curves, ends, options.noise.absolute_sigma)
        left = budget if ends.ended[0] else budget - quick
        if not left or not np.isfinite(ends.value[0]):
            ending = _SPENT if np.isfinite(ends.value[0]) else NO_START
            found.covariance[:], found.status[:] = np.nan, ending.status
            return Attempt(found, ending.message, [])
        if options.robust or not ends.is_clear[0] or found.variance[0] == np.inf:
            break
        point, value, inverse, norms = (part[..., 0] for part in ends[:4])
        start = _lowest_nearby(curves, point, value, norms, _square_root(inverse))
        if np.isnan(start).any():
            break
        if np.array_equal(start, found.values[0]):
            doubts: list[str] = []
            at = FittedPoint(start, np.arange(len(start)), box)
            on_bounds(at, function.names, doubts.append)
            return Attempt(found, CLEAR.message, doubts, is_clear=True)
    return _tested(curves, found.values[0], left, options)


def _square_root(matrix: np.ndarray) -> np.ndarray:
    """Return F with FFᵀ equal to a covariance matrix, whatever its units."""
    sizes = np.sqrt(np.diag(matrix))
    units = np.where(sizes > 0, sizes, 1)
    spreads, axes = np.linalg.eigh(matrix / np.outer(units, units))
    return (sizes[:, None] * axes * np.sqrt(abs(spreads)))[:, np.sum(sizes == 0) :]


def _lowest_nearby(
    curves: Curves, point: np.ndarray, value: float, norms: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """Look for a way off a saddle, which JᵀJ cannot show. NaN if the domain ends.

    `root` is a factor of (JᵀJ)⁻¹, with a column for each unknown that is free.
    """
    if not root.size:
        return point
    rows, epsilon = curves.rows[0], curves.function.epsilon
    rounding = 64 * loss_rounding(value, norms, point, rows, epsilon)
    rise = _PROBE**2 * value / rows + 16 * rounding
    # JᵀJ predicts that rise along each of these, and no coupling between them.
    moves = np.sqrt(rise) * root.T

    def tried(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trials = np.clip(point + offsets, curves.low, curves.high)
        return trials, squares(curves.residuals(trials)) - value

    (i, j), pairs = np.tril_indices(len(moves)), np.zeros((len(moves), len(moves)))
    trials, rises = tried((moves[i] + moves[j]) / 2)
    if not np.isfinite(rises).all():
        return point * np.nan
    pairs[i, j] = pairs[j, i] = rises
    hessian = 2 * pairs - (np.diag(pairs) + np.diag(pairs)[:, None]) / 2
    curvatures, directions = np.linalg.eigh(hessian)
    if curvatures[0] < rise / 4:
        lengths = np.outer([1, -1], 4.0 ** -np.arange(3)).reshape(-1, 1)
        trials, rises = tried(lengths * (directions[:, 0] @ moves))
    is_lower = rises < -rounding - 1e-6 * rise
    return trials[is_lower][rises[is_lower].argmin()] if is_lower.any() else point


def _tested(
    curves: Curves, start: np.ndarray, iterations: int, options: FitOptions
) -> Attempt:
    """Do what `least_squares` and `covariance` do."""
    curves = curves.impatient(start[None])
    function, box = curves.function, Box(curves.low[0], curves.high[0])
    is_data = np.broadcast_to(curves.weights[0] > 0, function.size)

    def residuals_at(point: np.ndarray) -> np.ndarray:
        return curves.residuals(point[None])[0, is_data]

    problem = ArrayProblem(residuals_at, box, function.epsilon, options.robust)
    # Differences have only two thirds of the function's digits.
    precision, everything = 16 * function.epsilon ** (2 / 3), np.arange(len(start))

    def is_clear(point: np.ndarray) -> bool:
        """Ask what `lockstep` does, but of J, which resolves far more than JᵀJ."""
        values, jacobian = problem.expanded(point)
        if options.robust or not np.isfinite(jacobian).all():
            return False
        at, unit = FittedPoint(point, everything, box), scatter.NoiseModel(True, None)
        factor = scatter.of_arrays(values, jacobian, at, unit, precision)
        value, norms = float(squares(values)), np.sqrt(squares(jacobian.T))
        is_near = np.all(abs(factor.step) <= abs(point) / 10)
        is_close = squares(jacobian @ factor.step) < 1e-2 * value / len(values)
        if factor.unfixed.any() or not (is_near and is_close):
            return False
        free = factor.factor.any(1)
        root = np.zeros((len(point), free.sum()))
        root[free] = np.asarray(np.linalg.qr(factor.factor[free].T, "r")).T
        return np.array_equal(_lowest_nearby(curves, point, value, norms, root), point)

    point, ending = problem.solve(start, iterations, function.names, is_clear)
    values, jacobian = problem.expanded(point)
    found = Solutions.failed(1, len(point))
    found.values[0], found.chi_square[0] = point, squares(values)
    found.degrees_of_freedom[0] = len(values) - np.sum(box.low < box.high)
    at, doubts = FittedPoint(point, everything, box), list[str]()
    if ending.name == "converged":
        factor = scatter.of_arrays(values, jacobian, at, options.noise, precision)
        # Differences cannot follow a valley as far as the test of a minimum expects.
        terms = np.where(factor.unfixed, squares((jacobian * point).T), 0)
        if terms.max() > _CANCELLING**2 * squares(curves.weighted(curves.y))[0] > 0:
            ending = Ending.of(Status.RUN_OFF, name=function.names[terms.argmax()])
    if ending.name != "converged":
        ending = _SPENT if ending.name == "max_iterations" else ending
        found.status[0] = ending.status
        return Attempt(found, ending.message, [])
    advice = "Remove one of them, or hold it with `fixed`."
    advice += " Or float32 hides the effect: use float64." * (function.epsilon > 1e-10)
    errors = judged_errors(factor, at, function.names, advice, doubts.append)
    found.status[0], found.covariance[0] = Status.MINIMUM, errors.matrix
    found.variance[0] = factor.noise**2 if isinstance(factor.noise, float) else np.inf
    if factor.degrees_of_freedom < np.inf:
        found.degrees_of_freedom[0] = factor.degrees_of_freedom
    return Attempt(found, ending.message, doubts, is_clear=ending is CLEAR)
