"""Runs many small problems through few traces, by evaluating them outside the graph."""

import functools

import numpy as np
import tensorflow as tf

import tf_optim_extras as toe


@functools.cache
def value_and_gradient(loss, size, dtype):
    """Return `loss` as SciPy takes it. It computes in `dtype`."""

    def evaluate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        return tf.concat([value[None], tape.gradient(value, x)], 0)

    traced = tf.function(evaluate, autograph=False).get_concrete_function(
        tf.TensorSpec([size], dtype)
    )

    def call(x):
        with np.errstate(over="ignore"):
            both = traced(tf.constant(np.asarray(x, dtype))).numpy().astype(float)
        return both[0], both[1:]

    return call


@functools.cache
class Host:
    """One variable and one loss for all problems of a size and dtype."""

    def __init__(self, size, dtype):
        self.x = tf.Variable(np.zeros(size, dtype))

    def _call(self, x):
        with np.errstate(all="ignore"):
            return [np.asarray(part, x.dtype) for part in self.function(x)]

    def loss(self):
        @tf.custom_gradient
        def outside(x):
            value, gradient = tf.numpy_function(self._call, [x], [x.dtype] * 2)
            return tf.reshape(value, []), lambda up: up * tf.reshape(gradient, x.shape)

        return outside(tf.convert_to_tensor(self.x))


def minimize(function, start, optimizer, dtype="float64", limits=None, **options):
    """Minimise what `function(x)` gives with its gradient. Return the result and x."""
    host = Host(len(start), dtype)
    host.function = function
    host.x.assign(np.asarray(start, dtype))
    bounds = limits and [(host.x, *limits)]
    result = toe.minimize(
        host.loss, host.x, optimizer, bounds=bounds, jit_compile=False, **options
    )
    return result, host.x.numpy().astype(float)
