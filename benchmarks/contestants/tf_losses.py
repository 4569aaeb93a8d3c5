"""The workloads' losses in TensorFlow, for a Keras model and for a flat vector."""

import keras
import numpy as np
import tensorflow as tf

from benchmarks.workloads import VISCOSITY, Workload


def fit(network, x, y):
    return tf.reduce_mean(tf.square(network(x) - y))


def pinn(network, x, t):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            u = t * (1 - x * x) * network(tf.concat([x, t], 1)) - tf.sin(np.pi * x)
        u_x, u_t = inner.gradient(u, [x, t])
    u_xx = outer.gradient(u_x, x)
    return tf.reduce_mean(tf.square(u_t + u * u_x - VISCOSITY * u_xx))


def big(x, scales):
    return 0.5 * tf.reduce_sum(scales * x * x)


_LOSSES = {"fit": fit, "pinn": pinn, "big": big}


def with_variables(workload: Workload):
    """Return a Keras model or variable, and its loss as a function of the data."""
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    if workload.name == "big":
        subject = tf.Variable(workload.weights[0])
    else:
        *hidden, last = (bias.size for bias in workload.weights[1::2])
        layers = [keras.layers.Dense(width, "tanh") for width in hidden]
        subject = keras.Sequential(
            [keras.Input((2,)), *layers, keras.layers.Dense(last)]
        )
        subject.set_weights(workload.weights)
    return subject, lambda *data: _LOSSES[workload.name](subject, *data)


def value_and_gradient(workload: Workload, vector, data):
    """The pure form, which is the fastest that SciPy and TFP can be given."""

    def network(x):
        *hidden, kernel, bias = workload.unflatten(vector, tf.reshape)
        for w, b in zip(hidden[::2], hidden[1::2], strict=True):
            x = tf.tanh(x @ w + b)
        return x @ kernel + bias

    with tf.GradientTape() as tape:
        tape.watch(vector)
        subject = vector if workload.name == "big" else network
        loss = _LOSSES[workload.name](subject, *data)
    return loss, tape.gradient(loss, vector)
