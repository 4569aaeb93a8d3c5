"""Why a quasi-Newton run ended, in words."""

import math
from typing import Any, NamedTuple

import numpy as np

from tf_optim_extras.numerics import engine
from tf_optim_extras.result import Status


class Verdict(NamedTuple):
    status: Status
    message: str


NON_FINITE_START = Verdict(
    "non_finite",
    "The loss or its gradient is not finite at the starting weights, which are "
    "unchanged. Look for NaN or infinity in the data, and for a logarithm, root or "
    "division outside its domain.",
)
NOISY = Verdict(
    "stalled",
    "The loss is noisy: it differs at one and the same point. Take dropout and random "
    "sampling out of it.",
)


def small_gradient(norm: float, tolerance: float) -> Verdict:
    """The gradient tolerance is met."""
    return Verdict(
        "converged",
        f"The largest gradient entry, {norm:.3g}, is within the tolerance of "
        f"{tolerance:.3g}.",
    )


def unfinished(norm: float, tolerance: float) -> Verdict:
    """No criterion is met yet."""
    return Verdict(
        "max_iterations",
        f"The iterations so far have met no tolerance: the largest gradient entry is "
        f"{norm:.3g}, against {tolerance:.3g}. Run more to go on from here.",
    )


def rounding_error(value: float, point: Any, gradient: Any, epsilon: float) -> float:
    """Estimate the loss's rounding error: its own, and that of the weights."""
    with np.errstate(over="ignore"):
        reach = np.abs(np.asarray(point, np.float64) * np.asarray(gradient)).sum()
    return 16 * epsilon * (abs(value) + float(reach))


def no_lower_point(predicted: float, rounding: float, epsilon: float) -> Verdict:
    """Tell a minimum from a stall, after even steepest descent has failed."""
    if predicted <= rounding < math.inf:
        return Verdict(
            "converged",
            f"No lower point was found, and the predicted decrease, {predicted:.3g}, "
            f"is within the loss's rounding error of {rounding:.3g}.",
        )
    causes = (
        "a wrong gradient (`stop_gradient`, NumPy inside the loss), a loss that is "
        "noisy or not smooth here, or a minimum at the edge of the loss's domain"
    )
    if epsilon > 1e-10:
        causes = (
            'float32 rounding (call `keras.config.set_floatx("float64")` before you '
            f"build the model), {causes}"
        )
    return stalled(f"The likely cause is {causes}.")


def stalled(cause: str) -> Verdict:
    """No lower point was found, although this seems to be no minimum."""
    return Verdict(
        "stalled",
        f"No lower point was found, even after resetting the curvature. {cause}",
    )


def of_engine(state: Any, tolerance: float, loss_tolerance: float) -> Verdict:
    """Judge an `engine.State` whose fields are variables."""

    def read(variable: Any) -> float:
        return float(variable.numpy())

    status, norm, course = read(state.status), read(state.gradient_norm), state.course
    if status == engine.RUNNING:
        return unfinished(norm, tolerance)
    if status == engine.NON_FINITE:
        return NON_FINITE_START
    if status == engine.SMALL_GRADIENT:
        return small_gradient(norm, tolerance)
    if status == engine.SMALL_DECREASE:
        return Verdict(
            "converged",
            f"The last relative decrease, {read(course.relative_decrease):.3g}, is "
            f"within the loss tolerance of {loss_tolerance:.3g}.",
        )
    if read(course.noisy):
        return NOISY
    value, epsilon = read(state.value), read(state.epsilon)
    if math.isinf(read(course.search.high.step)) and math.isinf(
        read(course.search.gain)
    ):
        return stalled(
            "The slope stays negative as far as the search reaches, so the loss is "
            "probably unbounded below, or has a wrong gradient."
        )
    estimate = rounding_error(
        value, state.point.numpy(), state.gradient.numpy(), epsilon
    )
    return no_lower_point(
        float(np.maximum(read(course.predicted), read(course.search.gain))),
        max(estimate, 4 * read(course.search.jitter)),
        epsilon,
    )
