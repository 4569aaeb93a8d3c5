"""The engine's evaluations for `rescaling`, which take the place of a search.

Many runs never need them, so they are no part of the loop in `engine`.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.quasi_newton import engine, line_search, rescaling
from tf_optim_extras.numerics.quasi_newton.state import State
from tf_optim_extras.numerics.tensors import Evaluation, scalar, select, update_if


def is_wanted(state: State) -> tf.Tensor:
    """Whether the next evaluation is a probe."""
    return state.descent.search.stage == line_search.PROBE


def take_if(
    condition: tf.Tensor, box: Box | None, state: State, found: Evaluation
) -> State:
    """Take one probe, if `condition` holds."""
    parts = update_if(condition, lambda _: _taken(box, state, found), _parts(state))
    return _whole(state, parts)


def take_all(
    box: Box | None, evaluate: Callable[[tf.Tensor], Evaluation], state: State
) -> State:
    """Evaluate and take probes, until the scales are measured."""

    def probe(evaluations: tf.Tensor, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        now = _whole(state, parts)
        return evaluations + 1, _taken(box, now, evaluate(engine.trial_point(now, box)))

    evaluations, parts = tf.while_loop(
        lambda _, parts: is_wanted(_whole(state, parts)),
        probe,
        (state.evaluations, _parts(state)),
        parallel_iterations=1,
    )
    return _whole(state, parts)._replace(evaluations=evaluations)


def _taken(box: Box | None, state: State, found: Evaluation) -> tuple[Any, ...]:
    center = Evaluation(state.point, state.value, state.gradient, found.terms)
    scaling, offset, measured = rescaling.advance(
        state.scaling, center, found, box, state.epsilon
    )
    search = state.descent.search._replace(step=scalar(1.0))
    search = select(measured, line_search.at_origin(search), search)
    return scaling, offset, search.stage, search.step


def _parts(state: State) -> tuple[Any, ...]:
    """Return what a probe changes. A loop must not carry the curvature."""
    descent = state.descent
    return state.scaling, descent.direction, descent.search.stage, descent.search.step


def _whole(state: State, parts: tuple[Any, ...]) -> State:
    scaling, direction, stage, step = parts
    search = state.descent.search._replace(stage=stage, step=step)
    descent = state.descent._replace(search=search, direction=direction)
    return state._replace(scaling=scaling, descent=descent)
