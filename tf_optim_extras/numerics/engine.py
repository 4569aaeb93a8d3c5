"""The quasi-Newton iteration, for any curvature model.

An iteration is a line search followed by `conclude`, which takes the point
where the search ended, updates the curvature and starts the next search. The
compiled loop (`iterate`) and `model.fit` (`stepwise`) both run it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.numerics import line_search, packed_loop
from tf_optim_extras.numerics.curvature import Curvature, Pair
from tf_optim_extras.numerics.flatten import epsilon
from tf_optim_extras.numerics.line_search import Search
from tf_optim_extras.numerics.tensors import (
    count,
    dot,
    largest,
    scalar,
    select,
    times,
    with_row_if,
)

# Statuses. They are saved, so their numbers are fixed.
RUNNING = 0
SMALL_GRADIENT = 1
SMALL_DECREASE = 2
NO_LOWER_POINT = 3
NON_FINITE = 4

#: The rounding error of a loss, in units of epsilon·|loss|, that a step may add.
ROUNDING = 4.0
#: Iterations without a new lowest loss or gradient, after which the search is strict.
PATIENCE = 10
#: How many of the latest losses the state holds.
RECORD_LENGTH = 4096


class Evaluation(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor  # float64
    gradient: tf.Tensor
    terms: tf.Tensor  # Further float64 values that are only recorded.


class Settings(NamedTuple):
    tolerance: tf.Tensor
    loss_tolerance: tf.Tensor
    epsilon: tf.Tensor  # Of the least precise of the loss and the variables.


class Course(NamedTuple):
    """What was decided at the accepted point."""

    direction: tf.Tensor
    length: tf.Tensor  # Of the direction.
    search: Search
    steepest: tf.Tensor  # The direction ignores the curvature; success resets it.
    exhausted: tf.Tensor  # Not even that direction gave a lower point.
    predicted: tf.Tensor  # The decrease that the curvature expected and missed.
    noisy: tf.Tensor  # The loss differed at one and the same point.
    relative_decrease: tf.Tensor
    lowest_value: tf.Tensor
    lowest_norm: tf.Tensor
    idle: tf.Tensor


class State(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor
    status: tf.Tensor
    course: Course
    curvature: Any
    pairs: tf.Tensor
    unit: tf.Tensor  # See `Pair`.
    decrease: tf.Tensor
    epsilon: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor
    record: tf.Tensor


def specs(model: Curvature) -> State:
    """Return the state with a `tf.TensorSpec` for each tensor. All start as zeros."""
    vector = tf.TensorSpec([model.size], model.dtype)
    real, whole, flag = (tf.TensorSpec([], t) for t in (tf.float64, tf.int64, tf.bool))
    trial = line_search.Trial(real, real, real)
    search = Search(
        whole, real, whole, real, real, trial, trial, real, flag, real, real
    )
    course = Course(
        vector, real, search, flag, flag, real, flag, real, real, real, whole
    )
    return State(
        *(vector, real, vector, real, whole, course, model.specs(), whole),
        *(real, real, real, whole, whole, tf.TensorSpec([RECORD_LENGTH], tf.float64)),
    )


def trial_point(state: State, search: Search) -> tf.Tensor:
    """Return the point that `search` wants evaluated."""
    moved = state.point + times(search.step, state.course.direction)
    return tf.where(search.step == 0, state.point, moved)


def iterate(
    model: Curvature,
    settings: Settings,
    evaluate: Callable[[tf.Tensor], Evaluation],
    state: State,
    fresh: tf.Tensor,
    terms: tf.Tensor,
) -> tuple[State, tf.Tensor]:
    """Run one search to its end, or if `fresh`, only evaluate `state.point` anew.

    Both go through one call of `evaluate`, so XLA compiles the loss once and
    gives the same bits for the same point. Returns the new point's terms too.
    """

    def try_point(
        search: Search, _: tf.Tensor, __: Evaluation, ___: tf.Tensor, spent: tf.Tensor
    ) -> tuple[Any, ...]:
        found = evaluate(trial_point(state, search))
        slope = dot(found.gradient, state.course.direction)
        return *line_search.advance(search, found.value, slope), found, slope, spent + 1

    search = state.course.search
    blank = tf.zeros_like(state.point)
    search, _, found, slope, spent = packed_loop.while_loop(
        lambda _, done, *rest: ~done,
        try_point,
        (
            select(fresh, line_search.at_origin(search), search),
            tf.constant(False),
            Evaluation(blank, state.value, blank, terms),
            scalar(0.0),
            state.evaluations,
        ),
    )
    state = state._replace(evaluations=spent)
    return conclude(model, settings, state, search, found, slope, fresh), found.terms


def conclude(
    model: Curvature,
    settings: Settings,
    state: State,
    search: Search,
    found: Evaluation,
    slope: tf.Tensor,
    fresh: tf.Tensor,
) -> State:
    """Accept `found`, where `search` ended or, if `fresh`, where a run (re)starts."""
    course = state.course
    moved = ~fresh & (search.stage != line_search.ORIGIN)
    reset = moved & course.steepest
    unit = tf.where(reset, 1 / state.gradient_norm, state.unit)
    unit = tf.where(unit > 0, unit, scalar(1.0))
    change = times(unit, found.gradient - state.gradient)
    distance = search.step * course.length
    sy, yy = search.step * unit * (slope - search.slope), dot(change, change)
    pair = Pair(
        unit=unit,
        step=search.step,
        direction=course.direction,
        change=change,
        ss=distance * distance,
        sg=search.step * unit * search.slope,
        sy=sy,
        yy=yy,
        index=tf.where(reset, count(0), state.pairs),
        usable=moved & (yy > 0) & (sy > epsilon(model.dtype) * distance * tf.sqrt(yy)),
    )
    curvature, direction = model.advance(state.curvature, pair, found.gradient)
    new = State(
        point=found.point,
        value=found.value,
        gradient=found.gradient,
        gradient_norm=largest(found.gradient),
        status=state.status,
        course=course,
        curvature=curvature,
        pairs=pair.index + tf.cast(pair.usable, tf.int64),
        unit=unit,
        decrease=tf.where(moved, state.value - found.value, state.decrease),
        epsilon=settings.epsilon,
        iterations=state.iterations + tf.cast(moved, tf.int64),
        evaluations=state.evaluations,
        record=with_row_if(
            moved, state.record, state.iterations % RECORD_LENGTH, found.value
        ),
    )
    # If nothing has changed, a continued run must go on as an unbroken one would.
    unchanged = fresh & (found.value == state.value) & (yy == 0) & (course.length > 0)
    steepest = (~fresh & ~moved) | (new.pairs == 0)
    descent = times(-1 / new.gradient_norm, found.gradient)
    direction = tf.where(steepest, descent, direction)
    direction = tf.where(unchanged, course.direction, direction)
    kept = course._replace(direction=direction)
    new = new._replace(course=kept._replace(steepest=steepest))
    chosen = _choose_course(model, state, new, search, fresh, moved)
    new = new._replace(course=select(unchanged, kept, chosen))
    return new._replace(status=_status(settings, new))


def _choose_course(
    model: Curvature,
    old: State,
    new: State,
    ended: Search,
    fresh: tf.Tensor,
    moved: tf.Tensor,
) -> Course:
    """Start the search along the direction in `new`."""
    course, zero = old.course, scalar(0.0)
    failed = ~fresh & ~moved
    direction, steepest = new.course.direction, new.course.steepest
    length, slope = tf.sqrt(dot(direction, direction)), dot(new.gradient, direction)
    step = scalar(1.0)
    if not model.unit_steps:
        # Expect the last decrease again (Nocedal and Wright, equation 3.60).
        guess = -2.02 * new.decrease / slope
        step = tf.where((guess > 0) & (guess < 1), guess, step)
    step = tf.where(steepest, 1 / length, step)

    rounding = ROUNDING * new.epsilon * tf.abs(new.value)
    lower = fresh | (new.value < course.lowest_value - rounding)
    progress = lower | (new.gradient_norm < course.lowest_norm)
    idle = tf.where(progress, count(0), course.idle + 1)
    search = line_search.start(new.value, slope, step, rounding, idle >= PATIENCE)
    exhausted = failed & course.steepest
    size = tf.maximum(tf.abs(old.value), tf.abs(new.value))
    differs = tf.abs(new.value - old.value) > tf.sqrt(new.epsilon) * size
    return Course(
        direction=direction,
        length=length,
        # The last search holds the evidence for why the run ended.
        search=search._replace(
            gain=tf.where(exhausted, ended.gain, search.gain),
            jitter=tf.where(failed, ended.jitter, search.jitter),
            high=search.high._replace(
                step=tf.where(exhausted, ended.high.step, search.high.step)
            ),
        ),
        steepest=steepest,
        exhausted=exhausted,
        predicted=tf.where(
            exhausted, course.predicted, tf.where(failed, tf.abs(ended.slope) / 2, zero)
        ),
        noisy=failed & (course.noisy | differs),
        relative_decrease=tf.where(
            moved & (ended.stage == line_search.WOLFE),
            new.decrease / size,
            scalar(math.inf),
        ),
        lowest_value=tf.where(lower, new.value, course.lowest_value),
        lowest_norm=tf.where(progress, new.gradient_norm, course.lowest_norm),
        idle=idle,
    )


def _status(settings: Settings, state: State) -> tf.Tensor:
    # A loss tolerance at rounding level would turn every stall into a success.
    small_decrease = (state.course.relative_decrease <= settings.loss_tolerance) & (
        settings.loss_tolerance > ROUNDING * settings.epsilon
    )
    finite = tf.math.is_finite(state.value) & tf.math.is_finite(state.gradient_norm)
    status = count(RUNNING)
    for holds, code in [  # Later entries win.
        (state.course.exhausted, NO_LOWER_POINT),
        (small_decrease, SMALL_DECREASE),
        (state.gradient_norm <= settings.tolerance, SMALL_GRADIENT),
        (~finite, NON_FINITE),
    ]:
        status = tf.where(holds, count(code), status)
    return status
