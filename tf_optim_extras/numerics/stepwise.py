"""The engine driven from outside, one evaluation per call, as `model.fit` does.

The caller can change the weights or the data between calls without saying so,
and can pass mini-batches. So each call first checks that the weights are where
the last one put them, and a run begins by evaluating one point twice.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.numerics import engine, line_search
from tf_optim_extras.numerics.curvature import Curvature
from tf_optim_extras.numerics.engine import Evaluation, Settings, State
from tf_optim_extras.numerics.tensors import count, dot, largest, scalar, select, times

# What the next evaluation is. Phases are saved, so their numbers are fixed.
START = 0
REPEAT = 1
FIRST_TRIAL = 2
TRIAL = 3


class Step(NamedTuple):
    state: State
    phase: tf.Tensor
    weights: tf.Tensor  # Where to evaluate next.
    inconsistent: tf.Tensor  # Two evaluations in a row at one point differed.


def next_point(state: State, phase: tf.Tensor) -> tf.Tensor:
    """Return the point at which the next evaluation is expected."""
    searching = (phase >= FIRST_TRIAL) & (state.status == engine.RUNNING)
    return tf.where(
        searching, engine.trial_point(state, state.course.search), state.point
    )


def on_course(state: State, phase: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Whether a run is under way and nobody else has changed the weights."""
    expected = next_point(state, phase)
    # Compiled in two places, x + αd can round in two ways.
    slack = times(4 * state.epsilon, tf.abs(state.point) + tf.abs(expected))
    near = (weights == expected) | (tf.abs(weights - expected) <= slack)
    both_nan = tf.math.is_nan(weights) & tf.math.is_nan(expected)
    return (phase != START) & tf.reduce_all(near | both_nan)


def step(
    model: Curvature,
    settings: Settings,
    state: State,
    phase: tf.Tensor,
    found: Evaluation,
    halt: tf.Tensor,
) -> Step:
    """Take one evaluation. If `halt`, ignore it and return to the accepted point."""
    search = state.course.search
    running = state.status == engine.RUNNING
    expected = on_course(state, phase, found.point)
    revisit = (phase == REPEAT) | ~running | (search.stage == line_search.ORIGIN)
    changed = expected & revisit & ~_agrees(state, found)
    inconsistent = changed & (phase == REPEAT) & ~halt
    halt = halt | inconsistent
    fresh = (~expected | changed) & ~halt
    searching = ~halt & ~fresh & running & (phase != REPEAT)

    slope = dot(found.gradient, state.course.direction)
    advanced, done = line_search.advance(search, found.value, slope)
    search = select(searching, advanced, search)
    state = state._replace(
        course=state.course._replace(search=search), evaluations=state.evaluations + 1
    )
    state = tf.cond(
        fresh | (searching & done),
        lambda: engine.conclude(model, settings, state, search, found, slope, fresh),
        lambda: state,
    )
    phase = tf.where(fresh, count(REPEAT), tf.minimum(phase + 1, TRIAL))
    phase = tf.where(halt, count(START), phase)
    weights = tf.where(halt & ~expected, found.point, next_point(state, phase))
    return Step(state, phase, weights, inconsistent)


def _agrees(state: State, found: Evaluation) -> tf.Tensor:
    """Whether `found` repeats the accepted evaluation, up to a new row order.

    The limits are heuristic: half the digits, plus the rounding error of
    residuals of order 1, which is all that is left near a minimum. The gradient
    counts too, since a zero-initialised head gives every batch the same loss.
    """
    half, floor = tf.sqrt(state.epsilon), 16 * state.epsilon
    value, norm = tf.abs(state.value), state.gradient_norm
    reach = scalar(tf.reduce_sum(tf.abs(state.point * state.gradient)))
    value_limit = half * value + floor * (reach + tf.sqrt(value))
    gradient_limit = half * (norm + tf.sqrt(value)) + floor * largest(state.point)
    finite = tf.math.is_finite(found.value) & tf.math.is_finite(largest(found.gradient))
    return tf.where(
        state.status == engine.NON_FINITE,
        ~finite,
        (tf.abs(found.value - state.value) <= value_limit)
        & (largest(found.gradient - state.gradient) <= gradient_limit),
    )
