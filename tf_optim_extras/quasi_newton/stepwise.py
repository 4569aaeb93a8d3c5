"""The engine driven from outside, one evaluation per call, as in the user's own loop.

The caller can change the weights or the data between calls without saying so,
and can pass mini-batches. So each call first checks that the weights are where
the last one put them, and a run begins by evaluating one point twice.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.bounds import Box, clipped, projected
from tf_optim_extras.quasi_newton import engine, line_search
from tf_optim_extras.quasi_newton.curvature import Curvature
from tf_optim_extras.quasi_newton.solver import probe_if, wants_probe
from tf_optim_extras.quasi_newton.state import (
    FIRST_TRIAL,
    REPEAT,
    START,
    TRIAL,
    EngineState,
    Settings,
)
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation, largest, select, times


class Step(NamedTuple):
    state: EngineState
    weights: tf.Tensor  # Where to evaluate next.
    inconsistent: tf.Tensor  # Two evaluations in a row at one point differed.


def next_point(state: EngineState, box: Box | None) -> tf.Tensor:
    """Return the point at which the next evaluation is expected."""
    searching = (state.phase >= FIRST_TRIAL) & (state.status == Status.RUNNING)
    return tf.where(searching, engine.trial_point(state, box), state.point)


def undisturbed(state: EngineState, weights: tf.Tensor, box: Box | None) -> tf.Tensor:
    """Whether a run is under way and nobody else has changed the weights."""
    expected = next_point(state, box)
    # Compiled in two places, x + αd can round in two ways.
    slack = times(4 * state.epsilon, tf.abs(state.point) + tf.abs(expected))
    near = (weights == expected) | (tf.abs(weights - expected) <= slack)
    both_nan = tf.math.is_nan(weights) & tf.math.is_nan(expected)
    return (state.phase != START) & tf.reduce_all(near | both_nan)


def step(
    hessian: Curvature,
    settings: Settings,
    state: EngineState,
    found: Evaluation,
    halt: tf.Tensor,
) -> Step:
    """Take one evaluation. If `halt`, ignore it and return to the accepted point."""
    search, phase, box = state.descent.search, state.phase, settings.box
    running = state.status == Status.RUNNING
    expected = undisturbed(state, found.point, box)
    revisit = (phase == REPEAT) | ~running | (search.stage == line_search.ORIGIN)
    changed = expected & revisit & ~agrees(state, found, box)
    inconsistent = changed & (phase == REPEAT) & ~halt
    halt = halt | inconsistent
    fresh = (~expected | changed) & ~halt
    searching = ~halt & ~fresh & running & (phase != REPEAT)
    is_probe = searching & wants_probe(state)
    is_trial = searching & ~is_probe

    advanced, done, slope = engine.observe(settings, state, found)
    state = engine.with_search(state, select(is_trial, advanced, search))
    state = probe_if(is_probe, box, state, found)
    state = state._replace(evaluations=state.evaluations + 1)
    state = tf.cond(
        fresh | (is_trial & done),
        lambda: engine.conclude(hessian, settings, state, found, slope, fresh),
        lambda: state,
    )
    phase = tf.where(fresh, count(REPEAT), tf.minimum(phase + 1, TRIAL))
    phase = tf.where(halt, count(START), phase)
    following = next_point(state._replace(phase=phase), box)
    weights = tf.where(halt & ~expected, found.point, following)
    if box is not None:
        # A start outside the box is moved in, and the run begins there.
        inside = clipped(box, found.point)
        outside = ~halt & tf.reduce_any(tf.abs(inside - found.point) > 0)
        weights, phase = select(outside, (inside, count(START)), (weights, phase))
        state = state._replace(
            status=tf.where(outside, count(Status.RUNNING), state.status)
        )
    return Step(state._replace(phase=phase), weights, inconsistent)


def agrees(state: EngineState, found: Evaluation, box: Box | None) -> tf.Tensor:
    """Whether `found` repeats the accepted evaluation, up to a new row order.

    The limits are heuristic: half the digits, plus the rounding error of
    residuals of order 1, which is all that is left near a minimum. The gradient
    counts too, since a zero-initialised head gives every batch the same loss.
    """
    before, now = (projected(box, state.point, x.gradient) for x in (state, found))
    half, floor = tf.sqrt(state.epsilon), 16 * state.epsilon
    value, norm = tf.abs(state.value), state.gradient_norm
    sensitivity = scalar(tf.reduce_sum(tf.abs(state.point * before)))
    value_limit = half * value + floor * (sensitivity + tf.sqrt(value))
    gradient_limit = half * (norm + tf.sqrt(value)) + floor * largest(state.point)
    finite = tf.math.is_finite(found.value) & tf.math.is_finite(largest(now))
    return tf.where(
        state.status == Status.NON_FINITE,
        ~finite,
        (tf.abs(found.value - state.value) <= value_limit)
        & (largest(now - before) <= gradient_limit),
    )
