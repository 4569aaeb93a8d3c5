"""A whole method, to show what adding one takes: steepest descent with backtracking."""

from dataclasses import dataclass
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_optim_extras.operations import count, scalar
from tf_optim_extras.solver.optimizer import SolverOptimizer
from tf_optim_extras.solver.protocol import Solver
from tf_optim_extras.solver.statuses import Status, last_that_holds
from tf_optim_extras.tensors import largest, select, times


class State(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor
    status: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor
    rate: tf.Tensor


@dataclass(frozen=True)
class Backtracking(Solver):
    def init(self, point):
        zero, status = scalar(0.0), count(Status.UNEVALUATED)
        return State(point, zero, point, zero, status, count(0), count(0), scalar(1.0))

    def step(self, loss, state):
        fresh = state.status == Status.UNEVALUATED
        trial = state.point - times(state.rate, state.gradient)
        found = loss.evaluate(tf.where(fresh, state.point, trial))
        lower = ~fresh & (found.value < state.value)
        at = select(fresh | lower, (*found[:3], largest(found.gradient)), state[:4])
        rate = select(
            fresh, state.rate, select(lower, 1.5 * state.rate, state.rate / 2)
        )
        status = last_that_holds((~fresh & (rate < 1e-12), Status.NO_LOWER_POINT))
        iterations = state.iterations + tf.cast(lower, tf.int64)
        return State(*at, status, iterations, state.evaluations + 1, rate), found.terms


@keras.saving.register_keras_serializable(package="tests")
class Toy(SolverOptimizer):
    _kind = "Toy"

    def _solver(self, layout):
        return Backtracking()
