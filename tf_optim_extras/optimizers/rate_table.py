"""A schedule as data, which a traced graph or a checkpoint can take in."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

#: The most rates that a table may hold: 8 MB, in memory and in every saved file.
MAX_RATES = 1_000_000
#: From about this many rates on, XLA saves more time than it takes to compile.
_WORTH_COMPILING = 10_000


class RateTable(keras.Variable):
    """A float64 vector that takes values of any length.

    Keras variables have fixed shapes, and `model.summary` and `set_weights`
    need the shape of each of an optimizer's. This one gives its present shape.
    """

    resizable = True

    def __init__(self) -> None:
        start = tf.zeros([1], tf.float64)
        self._rates = tf.Variable(start, shape=[None], trainable=False)
        super().__init__(start, trainable=False, autocast=False, name="rate_table")

    @property
    def value(self) -> tf.Variable:
        return self._rates

    @property
    def shape(self) -> tf.TensorShape:
        with tf.init_scope():
            return tf.TensorShape(tf.shape(self._rates).numpy())

    def assign(self, value: Any) -> Any:
        self._rates.assign(tf.convert_to_tensor(value, tf.float64))
        return value


def rate_at(schedule: LearningRateSchedule, step: tf.Tensor) -> tf.Tensor:
    """Return the schedule's rate at an int64 step, as a float64 scalar."""
    rate = tf.convert_to_tensor(schedule(step), dtype_hint=tf.float64)
    if rate.shape.rank != 0:
        rate = tf.reshape(rate, [])
    return tf.cast(rate, tf.float64)


def tabulate(schedule: LearningRateSchedule, count: int) -> np.ndarray:
    """Return the schedule's first `count` rates, or raise if one is no rate."""
    if count > MAX_RATES:
        raise ValueError(
            f"A scheduler set after construction becomes a table of at most "
            f"{MAX_RATES:,} rates, but this one needs {count:,}. Give a shorter "
            "`scheduler_period`, or pass the scheduler to the constructor."
        )
    rates = _evaluate(schedule, count)
    bad = np.flatnonzero(~(np.isfinite(rates) & (rates >= 0)))
    if bad.size:
        raise ValueError(
            "A scheduler's rates must be finite and at least 0, but "
            f"{type(schedule).__name__} gives {rates[bad[0]]:g} at step {bad[0]}."
        )
    return rates


def _evaluate(schedule: LearningRateSchedule, count: int) -> np.ndarray:
    if count == 1:
        return rate_at(schedule, tf.constant(0, tf.int64)).numpy().reshape(1)

    # One step at a time, since not every schedule takes a vector.
    def all_rates() -> tf.Tensor:
        return tf.map_fn(
            lambda step: rate_at(schedule, step),
            tf.range(count, dtype=tf.int64),
            fn_output_signature=tf.float64,
        )

    def run(jit_compile: bool) -> np.ndarray:
        function = tf.function(all_rates, jit_compile=jit_compile)
        with tf.device("CPU:0"):
            return function.get_concrete_function()().numpy()

    if count > _WORTH_COMPILING:
        # If the fault is the schedule's, and not XLA's, the graph raises it too.
        with contextlib.suppress(tf.errors.OpError):
            return run(jit_compile=True)
    return run(jit_compile=False)
