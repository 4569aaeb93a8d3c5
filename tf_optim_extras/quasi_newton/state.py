"""The engine's state, and the variables that keep it."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.quasi_newton import line_search
from tf_optim_extras.quasi_newton.curvature import Curvature, CurvatureState
from tf_optim_extras.quasi_newton.line_search import Search
from tf_optim_extras.solver import rescaling
from tf_optim_extras.solver.protocol import StateVariables
from tf_optim_extras.solver.rescaling import Scaling
from tf_optim_extras.tensors import select

#: How many of the latest losses the state holds.
RECORD_LENGTH = 4096


# What the next evaluation is, in `stepwise`. These numbers are saved.
START = 0
REPEAT = 1
FIRST_TRIAL = 2
TRIAL = 3


class Settings(NamedTuple):
    tolerance: tf.Tensor
    loss_tolerance: tf.Tensor
    epsilon: tf.Tensor  # Of the least precise of the loss and the variables.
    box: Box | None = None


class Descent(NamedTuple):
    """What was decided at the accepted point."""

    direction: tf.Tensor
    length: tf.Tensor  # Of the direction, in scaled coordinates.
    search: Search
    steepest: tf.Tensor  # The direction ignores the curvature; success resets it.
    exhausted: tf.Tensor  # Not even that direction gave a lower point.
    predicted: tf.Tensor  # The decrease that the curvature expected and missed.
    noisy: tf.Tensor  # The loss differed at one and the same point.
    relative_decrease: tf.Tensor
    lowest_value: tf.Tensor
    lowest_norm: tf.Tensor  # Of `EngineState.scaled_norm`.
    idle: tf.Tensor


class EngineState(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor  # Of the projected gradient.
    status: tf.Tensor
    descent: Descent
    curvature: CurvatureState  # In the coordinates x/S, for the S of `scaling`.
    pairs: tf.Tensor
    unit: tf.Tensor  # See `Pair`.
    decrease: tf.Tensor
    epsilon: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor
    record: tf.Tensor
    scaling: Scaling
    scaled_norm: tf.Tensor  # Of the projected gradient times S.
    stamp: tf.Tensor  # `evaluations` and `value`, when the two above were stored.
    phase: tf.Tensor


def specs(hessian: Curvature) -> EngineState:
    """Return the state with a `tf.TensorSpec` for each tensor. All start as zeros."""
    vector = tf.TensorSpec([hessian.size], hessian.dtype)
    real, whole, flag = (tf.TensorSpec([], t) for t in (tf.float64, tf.int64, tf.bool))
    trial = line_search.Trial(real, real, real)
    search = Search(
        whole, real, whole, real, real, trial, trial, real, flag, real, real
    )
    descent = Descent(
        vector, real, search, flag, flag, real, flag, real, real, real, whole
    )
    return EngineState(
        *(vector, real, vector, real, whole, descent, hessian.specs(), whole),
        *(real, real, real, whole, whole, tf.TensorSpec([RECORD_LENGTH], tf.float64)),
        *(Scaling(vector, vector, whole, real, real), real),
        *(tf.TensorSpec([2], tf.float64), whole),
    )


@dataclass(frozen=True)
class StampedVariables(StateVariables[EngineState]):
    """Variables whose scaling counts only if its stamp is current.

    A `tf.train.Checkpoint` can bring back all the other variables without it.
    """

    def read(self) -> EngineState:
        state = super().read()
        current = tf.reduce_all(state.stamp == _stamp(state)) & (state.evaluations > 0)
        scaling, norm = select(
            current,
            (state.scaling, state.scaled_norm),
            (rescaling.unscaled(state.point), state.gradient_norm),
        )
        return state._replace(scaling=scaling, scaled_norm=norm)

    def write(self, state: EngineState, before: EngineState) -> None:
        # The new stamp vouches for the scaling, which `read` may have replaced.
        kept = before._replace(scaling=self.state.scaling, scaled_norm=None)
        super().write(state._replace(stamp=_stamp(state)), kept)


def _stamp(state: EngineState) -> tf.Tensor:
    value = tf.where(tf.math.is_nan(state.value), scalar(0.0), state.value)
    return tf.stack([scalar(state.evaluations), value])
