"""The workloads' losses in TensorFlow, for a Keras model and for a flat vector."""

import keras
import numpy as np
import tensorflow as tf

from benchmarks.workloads import VISCOSITY, Workload, blurred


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


def image(x, seen):
    steps = x[1:, 1:] - x[:-1, 1:], x[1:, 1:] - x[1:, :-1]
    roughness = tf.reduce_sum(tf.square(steps[0]) + tf.square(steps[1]))
    return tf.reduce_sum(tf.square(blurred(x) - seen)) + 3e-3 * roughness


_LOSSES = {"fit": fit, "pinn": pinn, "big": big, "image": image}


def with_variables(workload: Workload, activation="tanh"):
    """Return a Keras model or variable, and its loss as a function of the data."""
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    if len(workload.weights) == 1:
        subject = tf.Variable(workload.weights[0])
    else:
        *hidden, last = (bias.size for bias in workload.weights[1::2])
        layers = [keras.layers.Dense(width, activation) for width in hidden]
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
            x = tf.raw_ops.Tanh(x=x @ w + b)  # As `toe.tanh` does it.
        return x @ kernel + bias

    with tf.GradientTape() as tape:
        tape.watch(vector)
        subject = network
        if len(workload.weights) == 1:
            subject = tf.reshape(vector, workload.weights[0].shape)
        loss = _LOSSES[workload.name](subject, *data)
    return loss, tape.gradient(loss, vector)
