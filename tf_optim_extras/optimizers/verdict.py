"""Why a quasi-Newton run ended, in words."""

import math
from typing import Any, NamedTuple

import numpy as np

from tf_optim_extras import _checks, devices
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.numerics.quasi_newton import state as statuses
from tf_optim_extras.result import Result, Status

_DEFAULT_TOLERANCE = 1e-8


class Verdict(NamedTuple):
    status: Status
    message: str
    #: Whether it says "converged" because only rounding seems to be left.
    by_rounding: bool = False

    def under_tf32(self) -> "Verdict":
        """Return the verdict for a loss whose products TensorFloat-32 has rounded."""
        if self.status == "stalled":
            cause = "TensorFloat-32 may be the cause too."
            return self._replace(
                message=f"{self.message} {cause} {devices.TF32_ADVICE}"
            )
        if not self.by_rounding:
            return self
        return Verdict(
            "stalled",
            "No lower point was found, but TensorFloat-32 leaves the loss's matrix "
            "products only 3 digits, so this need not be a minimum. "
            f"{devices.TF32_ADVICE}",
        )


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


def warn_if_tiny(optimizer: Any, result: Result, layout: Layout) -> None:
    """Warn if the start met the default tolerance only because the loss is tiny."""
    tolerance, norm = getattr(optimizer, "tolerance", None), result.gradient_norm
    if (
        result.iterations
        or tolerance != _DEFAULT_TOLERANCE
        or not 0 < norm <= tolerance
    ):
        return
    # The relative move that, by the slope, would remove the loss. At a minimum it is
    # tiny if the loss is zero there, and huge if it is not.
    move = abs(result.loss) / norm / (float(np.abs(layout.read()).max()) or 1.0)
    if move == 0 or 1e-4 < move < 1e2:
        _checks.warn(
            f"{result.method} has not moved the weights: the gradient, {norm:.3g}, is "
            f"within the default tolerance of {tolerance:g}. But the loss, "
            f"{result.loss:.3g}, is just as tiny, so this need not be a minimum. Pass "
            "`tolerance=0`, or multiply the loss by a constant."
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
        sensitivity = np.abs(np.asarray(point, np.float64) * np.asarray(gradient)).sum()
    return 16 * epsilon * (abs(value) + float(sensitivity))


def no_lower_point(predicted: float, rounding: float, epsilon: float) -> Verdict:
    """Tell a minimum from a stall, after even a rescaled descent has failed."""
    if predicted <= rounding < math.inf:
        return Verdict(
            "converged",
            f"No lower point was found, and the predicted decrease, {predicted:.3g}, "
            f"is within the loss's rounding error of {rounding:.3g}.",
            by_rounding=True,
        )
    causes = (
        "a loss that is not smooth here (a kink of `abs` or ReLU, or a pole at which "
        "it is unbounded below), a wrong gradient (`stop_gradient`, NumPy inside the "
        "loss), or a minimum at the edge of the loss's domain, which needs `bounds`"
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
        "No lower point was found, even after rescaling the unknowns, but this does "
        f"not look like a minimum. {cause}",
    )


def of_engine(state: Any, tolerance: float, loss_tolerance: float) -> Verdict:
    """Judge an engine's `State` whose fields are variables."""

    def read(variable: Any) -> float:
        return float(variable.numpy())

    status, norm, descent = read(state.status), read(state.gradient_norm), state.descent
    if status == statuses.RUNNING:
        return unfinished(norm, tolerance)
    if status == statuses.NON_FINITE:
        return NON_FINITE_START
    if status == statuses.SMALL_GRADIENT:
        return small_gradient(norm, tolerance)
    if status == statuses.SMALL_DECREASE:
        return Verdict(
            "converged",
            f"The last relative decrease, {read(descent.relative_decrease):.3g}, is "
            f"within the loss tolerance of {loss_tolerance:.3g}.",
        )
    if read(descent.noisy):
        return NOISY
    value, epsilon = read(state.value), read(state.epsilon)
    if math.isinf(read(descent.search.high.step)) and math.isinf(
        read(descent.search.gain)
    ):
        return stalled(
            "The slope stays negative as far as the search reaches, so the loss is "
            "probably unbounded below, or has a wrong gradient."
        )
    # Larger entries than the projected gradient's belong to weights on their bounds.
    gradient = state.gradient.numpy()
    gradient = np.where(np.abs(gradient) <= norm, gradient, 0)
    estimate = rounding_error(value, state.point.numpy(), gradient, epsilon)
    predictions = descent.predicted, descent.search.gain, state.scaling.predicted
    return no_lower_point(
        float(np.max([read(part) for part in predictions])),
        max(estimate, 4 * read(descent.search.jitter)),
        epsilon,
    )
