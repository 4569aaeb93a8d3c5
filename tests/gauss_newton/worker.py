"""Runs that must end alike on one device, on two replicas and on two workers."""

import sys

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model


def fitted(strategy):
    """Return the weights and the history, after a run on rows that do not divide."""
    x, y = small_data(47)
    with strategy.scope():
        model = small_model(width=8)
        model.layers[0].kernel.regularizer = keras.regularizers.L2(1e-4)
        model.compile(toe.LevenbergMarquardt(), "mse")
    result = toe.fit_full_batch(
        model,
        x,
        y,
        sample_weight=np.linspace(0, 1, 47),
        batch_size=15,
        max_iterations=8,
        jit_compile=False,
    )
    return np.r_[flat_weights(model), result.history["loss"]]


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    np.save(f"{sys.argv[1]}/{strategy.cluster_resolver.task_id}.npy", fitted(strategy))
