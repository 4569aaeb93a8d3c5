"""The program that each worker of `test_two_workers_match_one_device` runs."""

import sys
import time
import types

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras.drivers import loop


def runs(strategy):
    """Return the weights after 20 iterations of each kind of run."""
    x, y = small_data(47)
    options = {"max_iterations": 20, "jit_compile": False}
    weights = {}
    for method in (toe.SSBroyden, toe.IRpropPlus):
        with strategy.scope():
            model = small_model()
            model.compile(method(), "mse", metrics=["mae"])
        result = toe.fit_full_batch(model, x, y, validation_data=(-x, y), **options)
        weights[method.__name__] = np.r_[flat_weights(model), result.history["val_mae"]]

    def shard(context):
        rows = slice(
            context.replica_id_in_sync_group, None, context.num_replicas_in_sync
        )
        return tf.constant(x[rows]), tf.constant(y[rows])

    with strategy.scope():
        model = small_model()
    args = strategy.experimental_distribute_values_from_function(shard)
    toe.minimize(
        lambda x, y: tf.reduce_sum((model(x) - y) ** 2), model, args=args, **options
    )
    return weights | {"minimize": flat_weights(model)}


if __name__ == "__main__":
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    if index:  # Chunks are sized by time, and this worker's clock disagrees.
        loop.time = types.SimpleNamespace(perf_counter=lambda: 30 * time.perf_counter())
    np.savez(f"{sys.argv[1]}/{index}.npz", **runs(strategy))
