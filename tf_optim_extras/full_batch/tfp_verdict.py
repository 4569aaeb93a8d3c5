"""Why a TFP solver's run ended. TFP itself reports a stall as convergence."""

import math

import tensorflow as tf

from tf_optim_extras.full_batch import tfp_iteration as iteration
from tf_optim_extras.full_batch.tfp_iteration import Evaluate, Settings, State
from tf_optim_extras.numerics.tensors import count, largest, scalar, times
from tf_optim_extras.optimizers import verdict
from tf_optim_extras.optimizers.verdict import Verdict

_CRITERIA = {
    iteration.SMALL_STEP: ("change of any weight", "x_tolerance"),
    iteration.SMALL_RELATIVE_DECREASE: ("relative decrease", "f_relative_tolerance"),
    iteration.SMALL_DECREASE: ("decrease", "f_absolute_tolerance"),
}


def examine(settings: Settings, evaluate: Evaluate, state: State) -> State:
    """If the run has ended with a large gradient, measure noise and curvature there."""

    def measure() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        root = tf.sqrt(settings.epsilon)
        first, again = evaluate(state.point), evaluate(state.point)
        noisy = tf.abs(first.value - again.value) > root * tf.abs(first.value)
        reach = largest(state.point)
        reach = root * tf.where(reach > 0, reach, 1)
        direction = first.gradient / tf.cast(state.gradient_norm, state.point.dtype)
        near = evaluate(first.point - times(reach, direction))
        step = scalar(near.point - first.point)
        slope = tf.reduce_sum(step * scalar(first.gradient))
        bend = tf.reduce_sum(step * scalar(near.gradient)) - slope
        known = (bend > 0) & (bend < math.inf) & tf.math.is_finite(near.value)
        # The depth of the parabola along the gradient.
        depth = tf.where(known, slope * (slope / bend) / 2, scalar(math.inf))
        return (
            tf.where(noisy, count(iteration.NOISY), state.status),
            tf.maximum(state.predicted, depth),
            state.evaluations + 3,
        )

    status, predicted, evaluations = tf.cond(
        (state.status >= iteration.SMALL_STEP)
        & (state.status <= iteration.NO_LOWER_POINT),
        measure,
        lambda: (state.status, state.predicted, state.evaluations),
    )
    return state._replace(status=status, predicted=predicted, evaluations=evaluations)


def judge(settings: Settings, state: State) -> Verdict:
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
            f"{float(getattr(settings, name)):.3g}.",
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
    return verdict.no_lower_point(float(state.predicted), rounding, epsilon)
