"""A strong Wolfe line search, as a state machine on scalars.

The caller evaluates the loss at `search.step` along its direction and passes
the value and slope to `advance`, until that says it is done. A search always
ends on the point just evaluated, so the caller never keeps an older gradient.

In the symbols of Nocedal and Wright, chapter 3: `step` is α, `value` and
`slope` are φ(0) and φ'(0), `low` and `high` are α_lo and α_hi, and `rise` is
φ(α) − φ(0). Trials are placed as by Moré and Thuente (1994).
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import ops_of
from tf_optim_extras.tensors import select

C1 = 1e-4
C2 = 0.9
MAX_TRIALS = 30
_MAX_TRIALS_IN_NOISE = 6

# What the next evaluation is for, and so, once done, how the search ended.
WOLFE = 0  # A trial. Done: it meets the Wolfe conditions.
FALLBACK = 1  # The best trial again. Done: it lowers the loss, no more.
ORIGIN = 2  # The start again. Done: there is no lower point.
PROBE = 3  # No trial: the engine is measuring scales, in place of `advance`.


class Trial(NamedTuple):
    step: tf.Tensor
    rise: tf.Tensor
    slope: tf.Tensor


class Search(NamedTuple):
    stage: tf.Tensor
    step: tf.Tensor
    trials: tf.Tensor
    value: tf.Tensor
    slope: tf.Tensor
    low: Trial  # The best trial with sufficient decrease.
    high: Trial  # The bracket's other end; at infinity until there is one.
    rounding: tf.Tensor  # Values closer than this cannot be told apart.
    strict: tf.Tensor  # Whether only a decrease beyond rounding may be accepted.
    # Two observations that explain a failure.
    gain: tf.Tensor  # The decrease that the curvature along the line predicts.
    jitter: tf.Tensor  # The largest small change that the slopes do not explain.


class Breakpoint(NamedTuple):
    """How bounds have turned the path to a trial."""

    bent: tf.Tensor
    linear: tf.Tensor  # The change that the gradient at the start predicts.
    first: tf.Tensor  # The step at which the first weight arrives at its bound.


def start(
    value: tf.Tensor,
    slope: tf.Tensor,
    step: tf.Tensor,
    rounding: tf.Tensor,
    strict: tf.Tensor,
) -> Search:
    """Begin a search. One that does not point downhill fails at once."""
    xp = ops_of(value)
    zero, infinity = xp.scalar(0.0), xp.scalar(math.inf)
    downhill = (slope < 0) & xp.is_finite(slope) & (step > 0) & (step < infinity)
    return Search(
        stage=xp.where(downhill, xp.count(WOLFE), xp.count(ORIGIN)),
        step=xp.where(downhill, step, zero),
        trials=xp.count(0),
        value=value,
        slope=slope,
        low=Trial(zero, zero, slope),
        high=Trial(infinity, zero, zero),
        rounding=rounding,
        strict=strict,
        gain=infinity,
        jitter=zero,
    )


def at_origin(search: Search) -> Search:
    """Make the next evaluation, at the start, the last one."""
    xp = ops_of(search.step)
    return search._replace(stage=xp.count(ORIGIN), step=xp.scalar(0.0))


def advance(
    search: Search, value: tf.Tensor, slope: tf.Tensor, corner: Breakpoint | None = None
) -> tuple[Search, tf.Tensor]:
    """Take the value and slope at `search.step`. Return the search, and "done"."""
    xp = ops_of(value)
    step, low, high = search.step, search.low, search.high
    finite = xp.is_finite(value) & xp.is_finite(slope)
    change = value - search.value
    # Where rounding hides the change, the slopes still show it. With this
    # estimate the test below is Hager and Zhang's approximate Wolfe condition.
    hidden = xp.abs(change) <= search.rounding
    rise = xp.where(hidden, step * (search.slope + slope) / 2, change)
    trial = Trial(step, rise, slope)
    least, flat = C1 * step * search.slope, xp.abs(slope) <= -C2 * search.slope
    if corner is not None:
        # A path's lowest point may be a corner, where the slope jumps past zero.
        least, flat = C1 * corner.linear, flat | (corner.bent & (slope > 0))
    sufficient = finite & (rise < 0) & (rise <= least)
    trying = search.stage == WOLFE
    wolfe = trying & sufficient & flat
    done = (
        (wolfe & ~(hidden & search.strict))
        | ((search.stage == FALLBACK) & finite & (change < -search.rounding))
        | (search.stage == ORIGIN)
    )

    too_long = ~sufficient | (rise > low.rise)
    passed_minimum = (slope > 0) == (high.step > low.step)
    high = select(too_long, trial, select(passed_minimum, low, high))
    low = select(too_long, low, trial)
    narrow = xp.abs(high.step - low.step) <= 1e-10 * low.step
    # If this step is too short to move a weight, twice as far moves only a last digit.
    narrow |= (change == 0) & (slope == search.slope) & (high.step <= 2 * step)
    only_noise = xp.maximum(low.step, high.step) * -search.slope <= search.rounding
    limit = xp.where(only_noise, xp.count(_MAX_TRIALS_IN_NOISE), xp.count(MAX_TRIALS))
    go_on = trying & ~wolfe & ~narrow & (search.trials + 1 < limit)
    fall_back = trying & (low.rise < -search.rounding)
    following_step = _next_step(low, high, too_long)
    if corner is not None:  # Interpolation would only creep up to a corner.
        inside = (low.step < corner.first) & (corner.first < high.step) & too_long
        inside &= (search.trials > 0) | (following_step < corner.first)
        following_step = xp.where(inside, corner.first, following_step)
    observed = _observe(search, change, slope)
    following = observed._replace(
        gain=xp.where(wolfe, -rise, observed.gain),
        stage=xp.where(
            go_on,
            xp.count(WOLFE),
            xp.where(fall_back, xp.count(FALLBACK), xp.count(ORIGIN)),
        ),
        step=xp.where(
            go_on,
            following_step,
            xp.where(fall_back, low.step, xp.scalar(0.0)),
        ),
        trials=search.trials + 1,
        low=low,
        high=high,
    )
    return select(done, search, following), done


def _next_step(low: Trial, high: Trial, too_long: tf.Tensor) -> tf.Tensor:
    """Extrapolate until there is a bracket, then interpolate inside it."""
    xp = ops_of(too_long)
    width = high.step - low.step
    # The cubic through both ends is a·t + b·t² + c·t³, for t from 0 to 1.
    # Dividing by its slope at 0 makes a = −1, whatever the loss's scale.
    unit = -low.slope * width
    rise, end_slope = (high.rise - low.rise) / unit, high.slope * width / unit
    b, c = 3 * rise + 2 - end_slope, end_slope - 1 - 2 * rise
    cubic = 1 / (b + xp.sqrt(b * b + 3 * c))
    # After an overshoot the far slope can mislead the cubic; a parabola ignores it.
    parabola = 0.5 / (rise + 1)
    t = xp.where(too_long & (parabola < cubic), (cubic + parabola) / 2, cubic)
    # A non-finite end gives no shape. From the origin, retreat fast.
    blind = xp.where(low.step > 0, xp.scalar(0.5), xp.scalar(0.1))
    t = xp.where(xp.is_finite(t) & (t > 0), t, blind)
    # These limits shrink the bracket by a tenth or more every second trial.
    t = xp.minimum(
        xp.maximum(t, xp.where(too_long, xp.scalar(0.0), xp.scalar(0.1))), 0.66
    )
    return xp.where(xp.is_finite(width), low.step + t * width, 5 * low.step)


def _observe(search: Search, change: tf.Tensor, slope: tf.Tensor) -> Search:
    """Update `gain` and `jitter` with a trial."""
    xp = ops_of(slope)
    # A change in the leading half of the digits is surely not rounding.
    clear = xp.sqrt(search.rounding) * xp.sqrt(xp.abs(search.value))
    # After the first, only such trials count for the gain. At a kink, unlike at
    # a smooth minimum, the gain then stays far above rounding too.
    beyond = (slope > 0) & ((change > clear) | (search.gain == math.inf))
    gain = search.slope / (slope - search.slope) * search.slope * search.step / 2
    excess = xp.abs(change) - search.step * xp.maximum(-search.slope, xp.abs(slope))
    small = excess <= clear
    return search._replace(
        gain=xp.where(beyond & (gain < search.gain), gain, search.gain),
        jitter=xp.where(small & (excess > search.jitter), excess, search.jitter),
    )
