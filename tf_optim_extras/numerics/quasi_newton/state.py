"""The engine's working state. `optimizers.saved_format` says how it is saved."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.quasi_newton import line_search
from tf_optim_extras.numerics.quasi_newton.curvature import Curvature
from tf_optim_extras.numerics.quasi_newton.line_search import Search
from tf_optim_extras.numerics.quasi_newton.rescaling import Scaling

# Statuses. They are saved, so their numbers are fixed.
RUNNING = 0
SMALL_GRADIENT = 1
SMALL_DECREASE = 2
NO_LOWER_POINT = 3
NON_FINITE = 4

#: How many of the latest losses the state holds.
RECORD_LENGTH = 4096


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
    lowest_norm: tf.Tensor  # Of `State.scaled_norm`.
    idle: tf.Tensor


class State(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor  # Of the projected gradient.
    status: tf.Tensor
    descent: Descent
    curvature: Any  # In the coordinates x/S, for the S of `scaling`.
    pairs: tf.Tensor
    unit: tf.Tensor  # See `Pair`.
    decrease: tf.Tensor
    epsilon: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor
    record: tf.Tensor
    scaling: Scaling
    scaled_norm: tf.Tensor  # Of the projected gradient times S.


def specs(hessian: Curvature) -> State:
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
    return State(
        *(vector, real, vector, real, whole, descent, hessian.specs(), whole),
        *(real, real, real, whole, whole, tf.TensorSpec([RECORD_LENGTH], tf.float64)),
        *(Scaling(vector, vector, whole, real, real), real),
    )
