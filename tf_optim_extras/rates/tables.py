"""A schedule as data, which a traced graph or a checkpoint can take in."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers import schedules
from keras.optimizers.schedules import LearningRateSchedule
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, TensorLike
from tf_optim_extras.rates.schedules.base import Schedule, rates_at
from tf_optim_extras.rates.schedules.composite import LinearWarmup, SequentialSchedule
from tf_optim_extras.rates.schedules.momentum import CycleMomentum
from tf_optim_extras.rates.schedules.one_cycle import OneCycleLearningRate

#: The most rates that a table may hold: 8 MB, in memory and in every saved file.
MAX_RATES = 1_000_000


class RateTable(keras.Variable):
    """A float64 vector that takes values of any length.

    Keras variables have fixed shapes, and `model.summary` and `set_weights`
    need the shape of each of an optimizer's. This one gives its present shape.
    """

    resizable = True

    def __init__(self, name: str = "rate_table", length: int = 1) -> None:
        start = tf.zeros([length], tf.float64)
        self._rates = tf.Variable(start, shape=[None], trainable=False)
        super().__init__(start, trainable=False, autocast=False, name=name)

    @property
    def value(self) -> tf.Variable:
        return self._rates

    @property
    def shape(self) -> tf.TensorShape:
        with tf.init_scope():
            return tf.TensorShape(tf.shape(self._rates).numpy())

    def assign(self, value: TensorLike) -> TensorLike:
        self._rates.assign(tf.convert_to_tensor(value, tf.float64))
        return value


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class StoredSchedule(Schedule):
    """The rates of a table, of which the last is held."""

    def __init__(self, rates: ArrayLike) -> None:
        self.rates = np.array(rates, np.float64)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        row = tf.minimum(tf.cast(step, tf.int64), len(self.rates) - 1)
        return tf.gather(self.rates, row)

    def get_config(self) -> Config:
        """Return the constructor's arguments."""
        return {"rates": self.rates.tolist()}


def tabulate(
    schedule: LearningRateSchedule, count: int, is_momentum: bool = False
) -> np.ndarray:
    """Return the schedule's first `count` values, or raise if one is out of range."""
    if count > MAX_RATES:
        raise ValueError(
            f"A scheduler set after construction becomes a table of at most "
            f"{MAX_RATES:,} rates, but this one needs {count:,}. Give a shorter "
            "`scheduler_period`, or pass the scheduler to the constructor."
        )
    steps = tf.range(count, dtype=tf.int64)
    rates = rates_at(schedule, steps[0] if count == 1 else steps).numpy().reshape(-1)
    bad = np.flatnonzero(~((rates >= 0) & (rates < (1 if is_momentum else math.inf))))
    if bad.size:
        rule = "A scheduler's rates must be finite and at least 0"
        if is_momentum:
            rule = "`momentum` must be at least 0 and below 1"
        raise ValueError(
            f"{rule}, but {type(schedule).__name__} gives {rates[bad[0]]:g} at step "
            f"{bad[0]}."
        )
    return rates


def constant_from(schedule: LearningRateSchedule) -> float:
    """Return a step from which the value no longer changes, or infinity."""
    # A subclass may compute anything, so only these very classes are known.
    kind = type(schedule)
    if kind is float:
        return 0
    if kind is OneCycleLearningRate:
        return schedule.total_steps - 1
    if kind is CycleMomentum:
        return constant_from(schedule.cycle)
    if kind is LinearWarmup:
        return schedule.warmup_steps + constant_from(schedule.schedule)
    if kind is SequentialSchedule:
        return [0, *schedule.boundaries][-1] + constant_from(schedule.schedules[-1])
    if kind is schedules.CosineDecay:
        warmup = 0 if schedule.warmup_target is None else schedule.warmup_steps
        return math.ceil(warmup + schedule.decay_steps)
    if kind is schedules.PolynomialDecay and not schedule.cycle:
        return math.ceil(schedule.decay_steps)
    if kind is schedules.PiecewiseConstantDecay and len(schedule.boundaries):
        return math.floor(schedule.boundaries[-1]) + 1
    return math.inf
