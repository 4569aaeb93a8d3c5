"""Why a TFP solver's run ended. TFP itself reports a stall as convergence."""

import numpy as np
import tensorflow as tf

from tf_optim_extras.numerics.tensors import count
from tf_optim_extras.optimizers import verdict
from tf_optim_extras.optimizers.verdict import Verdict
from tf_optim_extras.tfp import iteration
from tf_optim_extras.tfp.iteration import Evaluate, TFPSettings, TFPState

_CRITERIA = {
    iteration.SMALL_STEP: ("change of any weight", "x_tolerance"),
    iteration.SMALL_RELATIVE_DECREASE: ("relative decrease", "f_relative_tolerance"),
    iteration.SMALL_DECREASE: ("decrease", "f_absolute_tolerance"),
}


def examine(settings: TFPSettings, evaluate: Evaluate, state: TFPState) -> TFPState:
    """If the run has ended with a large gradient, see whether the loss is noisy."""

    def measure() -> tuple[tf.Tensor, tf.Tensor]:
        first, again = evaluate(state.point).value, evaluate(state.point).value
        noisy = tf.abs(first - again) > tf.sqrt(settings.epsilon) * tf.abs(first)
        status = tf.where(noisy, count(iteration.NOISY), state.status)
        return status, state.evaluations + 2

    status, evaluations = tf.cond(
        (state.status >= iteration.SMALL_STEP)
        & (state.status <= iteration.NO_LOWER_POINT),
        measure,
        lambda: (state.status, state.evaluations),
    )
    return state._replace(status=status, evaluations=evaluations)


def judge(settings: TFPSettings, state: TFPState) -> Verdict:
    """Put an examined state into words."""
    status, value = int(state.status), float(state.value)
    norm, tolerance = float(state.gradient_norm), float(settings.tolerance)
    if status == iteration.RUNNING:
        return verdict.unfinished(norm, tolerance)
    if status == iteration.NON_FINITE:
        return verdict.NON_FINITE_START
    if status == iteration.SMALL_GRADIENT:
        return verdict.small_gradient(norm, tolerance)
    if status == iteration.STOPPED:
        return Verdict("stopped", "The `stopping_condition` asked to stop.")
    if status == iteration.NOISY:
        return verdict.NOISY
    if status in _CRITERIA:
        what, name = _CRITERIA[status]
        return Verdict(
            "converged",
            f"The last iteration's {what} is within the `{name}` of "
            f"{float(getattr(settings, name)):.3g}. The largest gradient entry is "
            f"{norm:.3g}.",
        )
    if status == iteration.DEFAULT_TOLERANCE:
        return Verdict(
            "converged",
            "The default `x_tolerance` or `f_relative_tolerance` is met, and a restart "
            "with rescaled unknowns gained less than "
            f"{float(iteration.slack(settings)):.3g} of the loss.",
            by_rounding=True,
        )
    if status == iteration.UNBOUNDED:
        return Verdict(
            "stalled",
            f"The loss has fallen to {value:.3g} without flattening, so it is probably "
            "unbounded below. Check its sign.",
        )
    epsilon = float(settings.epsilon)
    point, gradient = state.point.numpy(), state.gradient.numpy()
    rounding = verdict.rounding_error(value, point, gradient, epsilon)
    predicted = np.max([state.predicted, state.scaling.predicted])
    return verdict.no_lower_point(float(predicted), rounding, epsilon)
