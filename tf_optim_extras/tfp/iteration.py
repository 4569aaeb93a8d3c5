"""What happens around each of TFP's line searches: accept, retry or stop."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import count, scalar
from tf_optim_extras.solver.protocol import PATIENCE, ROUNDING
from tf_optim_extras.solver.rescaling import Scaling
from tf_optim_extras.solver.statuses import Status, by_gradient, last_that_holds
from tf_optim_extras.tensors import Evaluation, dot, largest, select, times
from tf_optim_extras.tfp.methods import Algorithm, Iterate

#: Searches with fresh curvature that may follow a fruitless one.
RETRIES = 3
_SHORTER = 2.0**-10
# TFP's curvature condition is 0.9. The margin allows for rounding in the step.
_FLATTENED = 0.95

Evaluate = Callable[[tf.Tensor], Evaluation]


class TFPSettings(NamedTuple):
    """A run's tolerances and limits, under TFP's names."""

    tolerance: tf.Tensor
    x_tolerance: tf.Tensor
    f_relative_tolerance: tf.Tensor
    f_absolute_tolerance: tf.Tensor
    # These two stand in for tolerances that the user did not choose.
    default_x_tolerance: tf.Tensor
    default_f_relative_tolerance: tf.Tensor
    max_line_search_iterations: tf.Tensor
    epsilon: tf.Tensor  # Of the least precise of the loss and the variables.


class TFPState(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor
    status: tf.Tensor
    curvature: tuple[tf.Tensor, ...]
    pairs: tf.Tensor
    rescale: tf.Tensor  # Whether the first pair scales BFGS's matrix.
    # TFP's first step is the gradient, so it is shown the loss times `unit`.
    unit: tf.Tensor
    ceiling: tf.Tensor  # The loss at the start, which no iterate may exceed.
    lowest: tf.Tensor
    idle: tf.Tensor  # Iterations since `lowest` fell.
    failures: tf.Tensor  # Fruitless searches since then.
    predicted: tf.Tensor  # The decrease that the curvature expected and missed.
    iterations: tf.Tensor
    evaluations: tf.Tensor
    scaling: Scaling  # TFP is shown each unknown divided by its scale.
    refuted: tf.Tensor  # Whether an ending has proved false. Default tolerances lapse.


def slack(settings: TFPSettings) -> tf.Tensor:
    """Return the relative decrease that refutes a default tolerance."""
    x, f = settings.default_x_tolerance, settings.default_f_relative_tolerance
    return 10 * tf.maximum(x, f)


def search(
    method: Algorithm, settings: TFPSettings, evaluate: Evaluate, old: TFPState
) -> TFPState:
    """Run one line search. The status may be one that is yet to be confirmed."""
    unit, scale = old.unit, _scale(old)

    def function(scaled: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = evaluate(scale * scaled)
        value = tf.cast(unit * found.value, method.dtype)
        gradient = times(unit, scale * found.gradient)
        # TFP backs away from +inf, but gives up at NaN and takes -inf for a minimum.
        finite = tf.math.is_finite(value) & (largest(gradient) < math.inf)
        finite &= largest(found.point) < math.inf
        return tf.where(finite, value, math.inf), tf.where(finite, gradient, 0)

    value = tf.cast(unit * old.value, method.dtype)
    gradient = times(unit, scale * old.gradient)
    start = Iterate(old.point / scale, value, gradient, old.curvature)
    end, failed, evaluations = method.step(
        function, start, old.pairs, old.rescale, settings.max_line_search_iterations
    )
    value, gradient = scalar(end.value) / unit, times(1 / unit, end.gradient) / scale
    step, norm = end.point - start.point, largest(gradient)
    slope = dot(start.gradient, step)
    # TFP also reports success when its interval has shrunk to nothing.
    wolfe = ~failed & (slope < 0) & (dot(end.gradient, step) >= _FLATTENED * slope)

    level = ROUNDING * settings.epsilon
    lower = value < old.lowest
    # Where rounding hides the decrease, the gradient can still lead the way.
    limit = tf.minimum(old.ceiling, old.lowest + level * tf.abs(old.lowest))
    accepted = lower | (wolfe & (value <= limit) & (old.idle < PATIENCE))
    accepted &= tf.math.is_finite(value + norm + largest(step)) & (largest(step) > 0)
    lower &= accepted
    decrease, size = old.value - value, tf.abs(old.value)
    new = old._replace(
        point=tf.where(accepted, scale * end.point, old.point),
        value=tf.where(accepted, value, old.value),
        gradient=tf.where(accepted, gradient, old.gradient),
        gradient_norm=tf.where(accepted, norm, old.gradient_norm),
        lowest=tf.where(lower, value, old.lowest),
        idle=tf.where(lower, count(0), old.idle + tf.cast(accepted, tf.int64)),
        failures=tf.where(lower, count(0), old.failures + tf.cast(~accepted, tf.int64)),
        predicted=select(
            accepted & (decrease > level * size), scalar(0), old.predicted
        ),
        iterations=old.iterations + tf.cast(accepted, tf.int64),
        evaluations=old.evaluations + evaluations,
    )

    # A retry's short step, or a tolerance at rounding level, proves nothing.
    informative = accepted & wolfe & ((old.pairs > 0) | (unit == 1))

    def within(change: tf.Tensor, tolerance: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        return informative & (tf.abs(change) <= tolerance) & (tolerance > level * scale)

    relative = settings.f_relative_tolerance * size
    distance, extent = largest(scale * step), largest(old.point)
    # A step that gains much is short only in the user's units.
    slow = within(distance, settings.default_x_tolerance, extent)
    slow &= decrease <= slack(settings) * size
    slow |= within(decrease, settings.default_f_relative_tolerance * size, size)
    endings = [
        (new.failures > RETRIES, Status.NO_LOWER_POINT),
        (slow, Status.SMALL_GAIN),
        # Going on would only creep along the edge of overflow.
        (lower & ~wolfe & (value < -math.sqrt(method.dtype.max)), Status.UNBOUNDED),
        (
            within(decrease, settings.f_absolute_tolerance, size),
            Status.SMALL_ABSOLUTE_DECREASE,
        ),
        (within(decrease, relative, size), Status.SMALL_DECREASE),
        (within(distance, settings.x_tolerance, extent), Status.SMALL_STEP),
        *by_gradient(new.gradient_norm, settings.tolerance),
    ]
    new = new._replace(status=last_that_holds(*endings))
    return tf.cond(
        accepted & wolfe,
        lambda: new._replace(curvature=end.curvature, pairs=old.pairs + 1),
        lambda: _reset(method, new, start, accepted, largest(step)),
    )


def _reset(
    method: Algorithm,
    state: TFPState,
    start: Iterate,
    accepted: tf.Tensor,
    moved: tf.Tensor,
) -> TFPState:
    """Forget the curvature, and choose the length of the next first step."""
    steepest = state.pairs == 0
    expected = tf.abs(method.quadratic_form(start)) / (2 * state.unit)
    missed = ~accepted & ~steepest & (expected > state.predicted)
    tried = tf.minimum(largest(start.gradient), 1)
    retry = tf.where(steepest, _SHORTER * tried, scalar(1.0))
    length = tf.where(accepted, tf.maximum(moved, 1), retry)
    state = state._replace(predicted=tf.where(missed, expected, state.predicted))
    return with_fresh_curvature(method, state, length)


def with_fresh_curvature(
    method: Algorithm, state: TFPState, length: tf.Tensor
) -> TFPState:
    """Return to steepest descent, with a first step of about `length`."""
    norm = largest(_scale(state) * state.gradient)
    return state._replace(
        curvature=method.blank(),
        pairs=count(0),
        rescale=tf.constant(True),
        unit=_power_of_two(length / norm, method.dtype),
    )


def _scale(state: TFPState) -> tf.Tensor:
    dtype = state.point.dtype
    return tf.cast(_power_of_two(scalar(state.scaling.scale), dtype), dtype)


def _power_of_two(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Round down to a factor that changes no digit, and whose inverse `dtype` holds."""
    bound = 2.0 ** (1000 if dtype == tf.float64 else 120)
    bits = tf.bitcast(tf.clip_by_value(value, 1 / bound, bound), tf.int64)
    return tf.bitcast(bits - bits % 2**52, tf.float64)
