"""The scatter of a maximum-likelihood fit: the inverse of the Hessian H.

H is scaled to a unit diagonal, so that units do not matter. Along a direction that
the data leave open, its eigenvalue is zero only at the exact minimum, and elsewhere
as large as the gradient, with either sign. So H is also taken one Newton step further
on, and an eigenvalue counts only if it stays much the same.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Args, Nest, UserFunction
from tf_optim_extras.fitting.factor import (
    CovarianceFactor,
    FittedPoint,
    depends_on,
    is_negligible,
    require_finite,
)
from tf_optim_extras.fitting.means import require_a_sum
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.differences import Differences
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import call_user
from tf_optim_extras.tensors import Evaluation, rounding_error
from tf_optim_extras.variables import Layout

# The Newton step leaves out directions whose eigenvalue is below this.
_STIFF = 1e-3
# The move that checks H, in units of an unknown's error if the others were known.
_CHECK = 0.01


class LikelihoodObjective(Objective):
    """A summed negative log-likelihood."""

    def __init__(self, fn: UserFunction, layout: Layout, args: Args) -> None:
        def total(*args: Nest) -> Nest:
            output = call_user(fn, *args)
            if tf.is_tensor(output) and (output.shape.num_elements() or 1) > 1:
                raise ValueError(
                    'With kind="likelihood", `fn` must give a scalar, but its result '
                    f"has shape {output.shape}. Add up the negative log-likelihoods "
                    'with `tf.reduce_sum`, or pass kind="residuals".'
                )
            return output

        super().__init__(total, layout, args, (fn,))


def of_likelihood(problem: Problem, unknowns: FittedPoint) -> CovarianceFactor:
    """Return the factor for a problem whose objective is a `LikelihoodObjective`."""
    at = problem.evaluate(unknowns.point)
    require_finite(problem, "likelihoods and slopes", np.r_[at.value, at.gradient])
    require_a_sum(problem)
    # TensorFlow differentiates a `tf.custom_gradient` only once, and says nothing.
    for by_differences in [False, True][problem.is_opaque :]:
        found, is_right = _inverted(problem, unknowns, at, by_differences)
        if is_right:
            return found
    _checks.warn(
        "The errors cannot be trusted, and so are infinite: the derivatives of `fn` do "
        "not predict it even a hundredth of an error away. Either it is not smooth "
        "here, or its gradient is wrong, as after `tf.stop_gradient`."
    )
    return found._replace(degrees_of_freedom=0)


def _inverted(
    problem: Problem, unknowns: FittedPoint, at: Evaluation, by_differences: bool
) -> tuple[CovarianceFactor, bool]:
    """Return the factor from H, and whether H predicts the function."""
    point, gradient, precision = unknowns.point, at.gradient, problem.epsilon
    free = unknowns.free(gradient)
    hessian_at = _hessian_function(problem, free, by_differences)
    hessian = hessian_at(point)
    require_finite(problem, "second derivatives", hessian)
    roots = np.sqrt(np.abs(hessian.diagonal()))
    scale = free / np.where(roots > 0, roots, 1)
    scaled = scale[:, None] * hessian * scale
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    asymmetry = np.linalg.norm(scaled - scaled.T) / np.sqrt(len(point))
    floor = max(8 * precision * max(np.abs(values).max(), 1), 2 * asymmetry)
    slopes = vectors.T @ (scale * gradient)

    stiff = values > max(_STIFF, floor)
    step = -scale * (vectors[:, stiff] @ (slopes[stiff] / values[stiff]))
    further = hessian_at(_inside(unknowns, point + step))
    with np.errstate(all="ignore"):
        again = np.sum(vectors * ((scale[:, None] * further * scale) @ vectors), 0)
    steady = (np.abs(values) > floor) & (np.abs(again - values) < np.abs(values) / 2)
    sound = steady & (values > 0)

    sizes = np.sqrt(np.maximum(np.abs(values), floor))
    rows = (scale[:, None] * vectors)[unknowns.reported] / sizes
    factor = rows[:, sound]
    unfixed = depends_on(rows[:, ~sound], factor)
    checked = unknowns.reported[~unfixed & free[unknowns.reported]]
    is_right = _predicts(problem.evaluate, unknowns, at, hessian, checked, precision)
    downhill = steady & (values < 0)
    along = slopes[sound] / sizes[sound]
    return CovarianceFactor(
        factor=factor,
        unfixed=unfixed,
        step=-factor @ along,
        settled=is_negligible(along, roots * point, precision),
        saddle=bool(depends_on(rows[:, downhill], rows[:, ~downhill]).any()),
    ), is_right


def _hessian(objective: Objective, point: tf.Tensor, args: Args) -> list[tf.Tensor]:
    """Take one row at a time, which needs no more memory than a gradient."""
    layout = objective.layout
    layout.write(tf.cast(point, layout.dtype))

    def row(index: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(layout.variables)
            gradient = objective.local(args)[0][1]
        axis = tf.cast(tf.range(count(layout.size)) == index, layout.dtype)
        return scalar(layout.flatten(tape.gradient(gradient, layout.variables, axis)))

    indices = tf.range(count(layout.size))
    return [
        tf.map_fn(row, indices, parallel_iterations=1, fn_output_signature=tf.float64)
    ]


def _hessian_function(
    problem: Problem, free: np.ndarray, by_differences: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Return H as a function of the point, with zeros for the unknowns held."""

    def gradient(point: np.ndarray) -> np.ndarray:
        return problem.evaluate(point).gradient * free

    def automatic(point: np.ndarray) -> np.ndarray:
        if by_differences:
            return np.full((len(point),) * 2, np.nan)
        try:
            hessian = problem.derived(_hessian, [len(point)], any_length=True)
            return hessian(point)[0].numpy()
        except LookupError as error:
            raise ValueError(
                'kind="likelihood" needs second derivatives, but TensorFlow has none '
                f"for an op in `fn` ({error}). Write that part with other ops."
            ) from error

    def call(point: np.ndarray) -> np.ndarray:
        hessian = np.where(free[:, None] & free, automatic(point), 0)
        if np.isfinite(hessian).all():
            return hessian
        return _by_differences(problem, gradient, hessian, point)

    return call


def _by_differences(
    problem: Problem,
    gradient: Callable[[np.ndarray], np.ndarray],
    hessian: np.ndarray,
    point: np.ndarray,
) -> np.ndarray:
    """Complete H. The gradient may itself be a difference, and so is less precise."""
    box = problem.box and problem.box.on_host()
    # Its entries count in units of the loss, which is a log-likelihood.
    sizes = np.where(point == 0, 1, np.abs(point))
    differences = Differences(
        lambda point: sizes * gradient(point), box, problem.epsilon ** (2 / 3)
    )
    scaled = sizes[:, None] * hessian, point, differences.function(point)
    return differences.completed(*scaled) / sizes[:, None]


def _inside(unknowns: FittedPoint, point: np.ndarray) -> np.ndarray:
    return point if unknowns.box is None else np.clip(point, *unknowns.box)


def _predicts(
    evaluate: Callable[[np.ndarray], Evaluation],
    unknowns: FittedPoint,
    at: Evaluation,
    hessian: np.ndarray,
    checked: np.ndarray,
    precision: float,
) -> bool:
    """Whether H predicts how the gradient and the value change over a short move."""
    point, roots = unknowns.point, np.sqrt(np.abs(hessian.diagonal()))[checked]
    sizes = np.maximum(_CHECK / roots, 100 * precision * np.abs(point[checked]))
    move = np.zeros_like(point)
    move[checked] = sizes * np.random.default_rng(0).uniform(0.5, 1, len(checked))
    (a, _, before, _), (b, value, after, _) = (
        evaluate(_inside(unknowns, point + sign * move)) for sign in (-1, 1)
    )
    predicted = hessian[checked] @ (b - a) / roots
    miss = np.linalg.norm((after[checked] - before[checked]) / roots - predicted)
    bend = (b - point) @ hessian @ (b - point) / 2
    excess = value - at.value - at.gradient @ (b - point) - bend
    allowed = 0.1 * abs(bend) + rounding_error(at, precision)
    return bool(miss <= 0.1 * np.linalg.norm(predicted) and abs(excess) <= allowed)
