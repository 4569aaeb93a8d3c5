"""The quasi-Newton iteration, for any model of the inverse Hessian.

An iteration is a line search, fed by `observe`, and then `conclude`, which takes the
point where the search ended, updates the curvature and starts the next search. The
compiled loop (`iterate`) and `model.fit` (`stepwise`) both run it. A failed search is
followed by steepest descent. If that fails too, `solver` rescales the unknowns and the
run goes on, until a rescaling has brought no decrease.

Within bounds, weights that the gradient holds on a bound stay out of the direction
and of the pair, so the curvature becomes that of the free ones. The search follows
the direction's projection on the box, on which any number of weights can arrive at
their bounds (Bertsekas 1982; Thiébaut 2002).
"""

import math
from collections.abc import Callable

import tensorflow as tf

from tf_optim_extras._types import Nest
from tf_optim_extras.operations import ops_of
from tf_optim_extras.problem.bounds import Box, blocked, clipped, projected
from tf_optim_extras.quasi_newton import line_search
from tf_optim_extras.quasi_newton.curvature import Curvature, Pair
from tf_optim_extras.quasi_newton.line_search import Search
from tf_optim_extras.quasi_newton.state import (
    RECORD_LENGTH,
    Descent,
    EngineState,
    Settings,
)
from tf_optim_extras.solver import rescaling
from tf_optim_extras.solver.protocol import PATIENCE, ROUNDING
from tf_optim_extras.solver.statuses import Status, by_gradient, last_that_holds
from tf_optim_extras.tensors import (
    Evaluation,
    dot,
    epsilon,
    largest,
    packed_loop,
    select,
    times,
    with_row_if,
    without,
)

# The share of the loss's rounding error from which a step's decrease is worth having.
_NEGLIGIBLE = 1e-5


def trial_point(state: EngineState, box: Box | None) -> tf.Tensor:
    """Return the point that the search wants evaluated."""
    step = state.descent.search.step
    moved = state.point + times(step, state.descent.direction)
    return clipped(box, ops_of(state.point).where(step == 0, state.point, moved))


def iterate(
    hessian: Curvature,
    settings: Settings,
    evaluate: Callable[[tf.Tensor], Evaluation],
    state: EngineState,
    fresh: tf.Tensor,
    terms: tf.Tensor,
) -> tuple[EngineState, tf.Tensor]:
    """Run one search to its end, or if `fresh`, only evaluate `state.point` anew.

    Both go through one call of `evaluate`, so XLA compiles the loss once and
    gives the same bits for the same point. Returns the new point's terms too.
    """
    xp = ops_of(state.point)

    def try_point(search: Search, evaluations: tf.Tensor, *_: Nest) -> tuple[Nest, ...]:
        now = with_search(state, search)
        found = evaluate(trial_point(now, settings.box))
        search, done, slope = observe(settings, now, found)
        return search, evaluations + 1, done, found, slope

    # The loop carries only what a search changes.
    pending, blank = state.descent.search, xp.zeros_like(state.point)
    search, evaluations, _, found, slope = packed_loop(
        lambda search, evaluations, done, *rest: ~done,
        try_point,
        (
            select(fresh, line_search.at_origin(pending), pending),
            state.evaluations,
            xp.constant(False, tf.bool),
            Evaluation(blank, state.value, blank, terms),
            xp.scalar(0.0),
        ),
    )
    state = with_search(state, select(fresh, pending, search))
    state = state._replace(evaluations=evaluations)
    return conclude(hessian, settings, state, found, slope, fresh), found.terms


def with_search(state: EngineState, search: Search) -> EngineState:
    """Return `state` with another search."""
    return state._replace(descent=state.descent._replace(search=search))


def observe(
    settings: Settings, state: EngineState, found: Evaluation
) -> tuple[Search, tf.Tensor, tf.Tensor]:
    """Give a trial to the search. Returns it, "done", and the slope along its path."""
    descent, gradient, corner = state.descent, found.gradient, None
    if settings.box is not None:
        gradient, corner = _along_path(settings.box, state, found)
    slope = dot(gradient, descent.direction)
    return *line_search.advance(descent.search, found.value, slope, corner), slope


def _along_path(
    box: Box, state: EngineState, found: Evaluation
) -> tuple[tf.Tensor, line_search.Breakpoint]:
    """Return a trial's gradient for the weights that still move, and the corner."""
    xp = ops_of(state.point)
    direction, step = state.descent.direction, found.point - state.point
    stopped = blocked(box, found.point, direction) & (direction != 0)
    # A little further than the bound, so that rounding cannot leave a weight short.
    arrivals = (
        step + times(4 * state.epsilon, xp.sign(step) * xp.abs(state.point))
    ) / direction
    never = xp.constant(math.inf, step.dtype)
    first = xp.scalar(xp.reduce_min(xp.where(stopped, arrivals, never))) * (
        1 + 4 * state.epsilon
    )
    linear = dot(without(step == 0, state.gradient), step)
    corner = line_search.Breakpoint(first < math.inf, linear, first)
    # No search could start from an infinite slope into the box, so the trial fails.
    usable = xp.is_finite(projected(box, found.point, found.gradient))
    return without((stopped | (direction == 0)) & usable, found.gradient), corner


def conclude(
    hessian: Curvature,
    settings: Settings,
    state: EngineState,
    found: Evaluation,
    slope: tf.Tensor,
    fresh: tf.Tensor,
) -> EngineState:
    """Accept `found`, where the search ended or, if `fresh`, where a run (re)starts."""
    xp = ops_of(state.point)
    descent, scaling, box = state.descent, state.scaling, settings.box
    moved = ~fresh & (descent.search.stage != line_search.ORIGIN)
    pair = _pair(hessian, box, state, found, slope, moved)
    gradient = projected(box, found.point, found.gradient)
    scaled = scaling.scale * gradient
    if box is None:
        curvature, direction = hessian.advance(state.curvature, pair, scaled)
    else:
        curvature = hessian.update(state.curvature, pair)
        direction = -hessian.product(curvature, times(pair.unit, scaled))
    new = state._replace(
        point=found.point,
        value=found.value,
        gradient=found.gradient,
        gradient_norm=largest(gradient),
        scaled_norm=largest(scaled),
        curvature=curvature,
        # A rescaling has changed the coordinates that the curvature was learned in.
        pairs=xp.where(
            scaling.probes > 0, xp.count(0), pair.index + xp.cast(pair.usable, tf.int64)
        ),
        unit=pair.unit,
        decrease=xp.where(moved, state.value - found.value, state.decrease),
        epsilon=settings.epsilon,
        iterations=state.iterations + xp.cast(moved, tf.int64),
        record=with_row_if(
            moved, state.record, state.iterations % RECORD_LENGTH, found.value
        ),
    )
    # With s and y at right angles to rounding, no pair is of use until a rescaling.
    lopsided = moved & (pair.sy > 0) & ~pair.usable
    lopsided &= rescaling.is_due(scaling, found.value, settings.epsilon)
    steepest = (~fresh & ~moved) | (new.pairs == 0) | lopsided
    direction = xp.where(steepest, times(-1 / new.scaled_norm, scaled), direction)
    if box is not None:
        held = blocked(box, found.point, -found.gradient)
        direction = without(held | blocked(box, found.point, direction), direction)
    length, slope = xp.sqrt(dot(direction, direction)), dot(scaled, direction)
    slope = xp.where(lopsided, xp.scalar(0.0), slope)  # The search fails at once.
    chosen = descent._replace(
        direction=scaling.scale * direction, length=length, steepest=steepest
    )
    chosen = _next_descent(hessian, settings, state, new, chosen, slope, fresh, moved)
    # If nothing has changed, a continued run must go on as an unbroken one would.
    unchanged = fresh & (found.value == state.value) & (descent.length > 0)
    unchanged &= (pair.yy == 0) & (new.gradient_norm == state.gradient_norm)
    scaling = scaling._replace(
        probes=xp.where(unchanged, scaling.probes, xp.count(0)),
        value=xp.where(fresh & ~unchanged, xp.scalar(math.inf), scaling.value),
    )
    new = new._replace(descent=select(unchanged, descent, chosen), scaling=scaling)
    return new._replace(status=_status(settings, new))


def _pair(
    hessian: Curvature,
    box: Box | None,
    state: EngineState,
    found: Evaluation,
    slope: tf.Tensor,
    moved: tf.Tensor,
) -> Pair:
    """Return the step to `found` and the change in the gradient, both scaled."""
    xp = ops_of(state.point)
    descent, search, scale = state.descent, state.descent.search, state.scaling.scale
    reset = moved & descent.steepest
    unit = xp.where(reset, 1 / state.scaled_norm, state.unit)
    unit = xp.where(unit > 0, unit, xp.scalar(1.0))
    change = times(unit, scale * (found.gradient - state.gradient))
    if box is None:
        step, direction = search.step, descent.direction / scale
        distance, sg = step * descent.length, step * unit * search.slope
        sy = step * unit * (slope - search.slope)
    else:
        step, direction = xp.scalar(1.0), (found.point - state.point) / scale
        held = blocked(box, state.point, -state.gradient) & (direction == 0)
        change = without(held, change)
        distance, sy = xp.sqrt(dot(direction, direction)), dot(direction, change)
        # Off the straight line sᵀH⁻¹s is unknown. This value gives plain BFGS.
        bent = xp.reduce_any(blocked(box, found.point, descent.direction))
        sg = xp.where(bent, -sy, search.step * search.step * unit * search.slope)
    yy = dot(change, change)
    curved = sy > epsilon(hessian.dtype) * distance * xp.sqrt(yy)
    return Pair(
        *(unit, step, direction, change, distance * distance, sg, sy, yy),
        index=xp.where(reset, xp.count(0), state.pairs),
        usable=moved & (yy > 0) & curved,
    )


def _next_descent(
    hessian: Curvature,
    settings: Settings,
    old: EngineState,
    new: EngineState,
    chosen: Descent,
    slope: tf.Tensor,
    fresh: tf.Tensor,
    moved: tf.Tensor,
) -> Descent:
    """Start the search along the `chosen` direction, which has this slope."""
    xp = ops_of(slope)
    descent, ended, zero = old.descent, old.descent.search, xp.scalar(0.0)
    rescaled = old.scaling.probes > 0
    failed = ~fresh & ~moved & ~rescaled
    step = xp.scalar(1.0)
    if not hessian.unit_steps:
        # Expect the last decrease again (Nocedal and Wright, equation 3.60).
        guess = -2.02 * new.decrease / slope
        step = xp.where((guess > 0) & (guess < 1), guess, step)
    step = xp.where(chosen.steepest, 1 / chosen.length, step)

    rounding = ROUNDING * new.epsilon * xp.abs(new.value)
    lower = fresh | rescaled | (new.value < descent.lowest_value - rounding)
    progress = lower | (new.scaled_norm < descent.lowest_norm)
    idle = xp.where(progress, xp.count(0), descent.idle + 1)
    # Without a tolerance, steps far below rounding would go on until the gradient is.
    negligible = -ended.slope * ended.step < _NEGLIGIBLE * rounding
    negligible &= moved & ~lower & (settings.tolerance == 0)
    idle = xp.where(negligible, xp.count(PATIENCE), idle)
    search = line_search.start(new.value, slope, step, rounding, idle >= PATIENCE)
    exhausted = failed & descent.steepest
    size = xp.maximum(xp.abs(old.value), xp.abs(new.value))
    differs = xp.abs(new.value - old.value) > xp.sqrt(new.epsilon) * size
    noisy = failed & (descent.noisy | differs)
    rescale = exhausted & ~noisy & rescaling.is_due(old.scaling, new.value, new.epsilon)
    exhausted &= ~rescale
    probe = search._replace(stage=xp.count(line_search.PROBE), step=zero)
    search = select(rescale, probe, search)
    return chosen._replace(
        # The last search holds the evidence for why the run ended.
        search=search._replace(
            gain=xp.where(exhausted, ended.gain, search.gain),
            jitter=xp.where(failed, ended.jitter, search.jitter),
            high=search.high._replace(
                step=xp.where(exhausted, ended.high.step, search.high.step)
            ),
        ),
        exhausted=exhausted,
        predicted=xp.where(
            exhausted,
            descent.predicted,
            xp.where(failed, xp.abs(ended.slope) / 2, zero),
        ),
        noisy=noisy,
        relative_decrease=xp.where(
            moved & (ended.stage == line_search.WOLFE),
            new.decrease / size,
            xp.scalar(math.inf),
        ),
        lowest_value=xp.where(lower, new.value, descent.lowest_value),
        lowest_norm=xp.where(progress, new.scaled_norm, descent.lowest_norm),
        idle=idle,
    )


def _status(settings: Settings, state: EngineState) -> tf.Tensor:
    xp = ops_of(state.point)
    # A loss tolerance at rounding level would turn every stall into a success.
    small_decrease = (state.descent.relative_decrease <= settings.loss_tolerance) & (
        settings.loss_tolerance > ROUNDING * settings.epsilon
    )
    finite = xp.is_finite(state.value) & xp.is_finite(state.gradient_norm)
    confirmed = ~rescaling.is_due(state.scaling, state.value, state.epsilon)
    return last_that_holds(
        (
            state.descent.exhausted & (confirmed | state.descent.noisy),
            Status.NO_LOWER_POINT,
        ),
        (small_decrease, Status.SMALL_DECREASE),
        *by_gradient(state.gradient_norm, settings.tolerance),
        (~finite, Status.NON_FINITE),
    )
