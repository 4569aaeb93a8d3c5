"""Small tools that tests of several parts share."""

import keras
import numpy as np
import tensorflow as tf


def in_mode(function, mode):
    """Wrap `function` to run as "eager", "graph" or "xla"."""
    if mode == "eager":
        return function
    return tf.function(function, jit_compile=mode == "xla")


def compile_options(mode):
    """The arguments that make `model.compile` use `mode`."""
    return {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}


def small_model(seed=0, width=5):
    """A 3-`width`-1 tanh network whose weights depend only on `seed`."""
    kernels = [keras.initializers.GlorotUniform(seed + i) for i in range(2)]
    return keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(width, "tanh", kernel_initializer=kernels[0]),
            keras.layers.Dense(1, kernel_initializer=kernels[1]),
        ]
    )


def small_data(rows=48, seed=0):
    """A smooth regression problem for `small_model`, in Keras's float type."""
    x = np.random.default_rng(seed).uniform(-1, 1, (rows, 3))
    y = np.sin(2 * x[:, :1]) * x[:, 1:2] + 0.5 * x[:, 2:]
    return x.astype(keras.config.floatx()), y.astype(keras.config.floatx())


def regression(model):
    """The mean squared error of `model`, as a loss for `minimize`."""
    return lambda x, y: tf.reduce_mean((model(x) - y) ** 2)


def as_constraint(function):
    """Keras 3.10 takes no plain function as a variable's constraint."""
    if isinstance(function, keras.constraints.Constraint):
        return function
    members = {"__call__": staticmethod(function)}
    return type("Custom", (keras.constraints.Constraint,), members)()


def flat_weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])
