"""Whole line searches in one training step, whose loss can be evaluated again."""

from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.bounds import clipped
from tf_optim_extras.problem.problem import Loss
from tf_optim_extras.quasi_newton import stepwise
from tf_optim_extras.quasi_newton.solver import QuasiNewtonSolver
from tf_optim_extras.quasi_newton.state import START, EngineState
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation, packed_loop, select


class Origin(NamedTuple):
    """Where a `fit` began. Only its second step can show that it has mini-batches."""

    steps: tf.Tensor  # Since then, up to 2.
    point: tf.Tensor
    iterations: tf.Tensor


class Searched(NamedTuple):
    state: EngineState
    origin: Origin
    weights: tf.Tensor  # An accepted point.
    inconsistent: tf.Tensor


def step(
    solver: QuasiNewtonSolver,
    loss: Loss,
    state: EngineState,
    origin: Origin,
    found: Evaluation,
    budget: tf.Tensor,
    halt: tf.Tensor,
) -> Searched:
    """Run up to `budget` iterations from `found`, the step's own evaluation."""
    # Single evaluations, as in a saved run, may have left the weights on a trial.
    on_trial = stepwise.undisturbed(state, found.point, loss.box)
    start = clipped(loss.box, tf.where(on_trial, state.point, found.point))
    rests = (origin.steps > 0) & tf.reduce_all(found.point == state.point)
    agrees = stepwise.agrees(state, found, loss.box)
    inconsistent = rests & ~agrees & (origin.steps == 1) & ~halt
    has_ended = rests & agrees & (state.status != Status.RUNNING)
    idle, first = halt | inconsistent | has_ended, state.iterations
    origin = select(origin.steps == 0, Origin(origin.steps, start, first), origin)

    def go_on(state: EngineState) -> tf.Tensor:
        running = (state.status == Status.RUNNING) & (state.iterations - first < budget)
        return ~idle & (running | (state.status == Status.UNEVALUATED))

    def search(state: EngineState) -> tuple[EngineState]:
        return (solver.step(loss, solver.rescale(loss, state))[0],)

    point, status = select(
        idle, (state.point, state.status), (start, count(Status.UNEVALUATED))
    )
    begun = state._replace(point=point, status=status, phase=count(START))
    (state,) = packed_loop(go_on, search, (begun,))
    weights = tf.where(idle, found.point, state.point)
    steps = tf.where(halt | inconsistent, count(0), tf.minimum(origin.steps + 1, 2))
    return Searched(
        _undone_if(inconsistent, state, origin),
        origin._replace(steps=steps),
        tf.where(inconsistent, origin.point, weights),
        inconsistent,
    )


def _undone_if(condition: tf.Tensor, state: EngineState, origin: Origin) -> EngineState:
    """Take back the first step's iterations, and forget what they have learned."""
    iterations, pairs, length, status = select(
        condition,
        (origin.iterations, count(0), scalar(0.0), count(Status.RUNNING)),
        (state.iterations, state.pairs, state.descent.length, state.status),
    )
    descent = state.descent._replace(length=length)
    return state._replace(
        iterations=iterations, pairs=pairs, descent=descent, status=status
    )
