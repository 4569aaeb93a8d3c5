"""Any Keras schedule's rates at many steps."""

import contextlib
from typing import Any

import tensorflow as tf

# From about this many steps on, tracing a loop pays, and then compiling it.
_WORTH_TRACING = 100
_WORTH_COMPILING = 10_000


def rates_at(schedule: Any, steps: tf.Tensor) -> tf.Tensor:
    """Return the float64 rate at each step. The schedule gets one step at a time."""

    def one(step: tf.Tensor) -> tf.Tensor:
        rate = tf.convert_to_tensor(schedule(step), dtype_hint=tf.float64)
        return tf.cast(
            rate if rate.shape.rank == 0 else tf.reshape(rate, []), "float64"
        )

    def each(steps: tf.Tensor) -> tf.Tensor:
        rates = tf.map_fn(one, tf.reshape(steps, [-1]), fn_output_signature=tf.float64)
        return tf.reshape(rates, tf.shape(steps))

    def traced(jit_compile: bool) -> tf.Tensor:
        function = tf.function(each, jit_compile=jit_compile)
        with tf.device("CPU:0"):
            return function.get_concrete_function(steps)(steps)

    if steps.shape.rank == 0:
        return one(steps)
    if not tf.executing_eagerly() or steps.shape.num_elements() <= _WORTH_TRACING:
        return each(steps)
    if steps.shape.num_elements() > _WORTH_COMPILING:
        # If the fault is the schedule's, and not XLA's, the graph raises it too.
        with contextlib.suppress(tf.errors.OpError):
            return traced(jit_compile=True)
    return traced(jit_compile=False)
