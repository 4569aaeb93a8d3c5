"""Train with L-BFGS on two worker processes, and carry on after one dies.

Run it once: it starts both workers on this machine. On a real cluster, set
TF_CONFIG on each machine and run it with `--worker`. A run that was cut short
resumes from the last saved state in `--directory`.
"""

import argparse
import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import time

import numpy as np


def make_model():
    import keras

    import tf_optim_extras as toe

    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(16, "tanh", kernel_regularizer=keras.regularizers.L2(1e-6))
    ]
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1)])
    model.compile(toe.LBFGS(), "mse")
    return model


def make_data():
    x = np.random.default_rng(0).uniform(-1, 1, (1001, 2))
    return x, np.sin(3 * x[:, :1]) * np.cos(2 * x[:, 1:])


def work(directory, iterations):
    import keras
    import tensorflow as tf

    import tf_optim_extras as toe

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    with strategy.scope():
        model = make_model()

    # All workers hold the same state, so the first one saves it for all.
    path = directory / "state.weights.h5"
    if path.exists():
        toe.load_state(path, model, model.optimizer)
    save = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: index or toe.save_state(path, model, model.optimizer)
    )
    done = int(model.optimizer.iterations.numpy())

    # Every worker passes all the data, and evaluates its own share of the rows.
    result = toe.fit_full_batch(
        model,
        *make_data(),
        max_iterations=iterations - done,
        callbacks=[save],
        verbose=False,
    )
    np.savez(directory / f"weights-{index}.npz", *model.get_weights())
    print(
        f"Worker {index} went on from iteration {done} to a loss of {result.loss:.6g}."
    )


def start_workers(command, count=2):
    """Start `command` once per worker, with a TF_CONFIG for this machine."""
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        addresses = [
            f"127.0.0.1:{stack.enter_context(s).getsockname()[1]}" for s in servers
        ]
    workers = []
    for index in range(count):
        config = {
            "cluster": {"worker": addresses},
            "task": {"type": "worker", "index": index},
        }
        environment = os.environ | {"TF_CONFIG": json.dumps(config)}
        workers.append(subprocess.Popen(command, env=environment))
    return workers


def supervise(workers, seconds=600):
    """Return whether all workers succeed. If one fails, the others are stopped."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline:
            codes = [worker.poll() for worker in workers]
            if any(codes) or None not in codes:
                return not any(codes)
            time.sleep(0.1)
        return False
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--directory", type=pathlib.Path, help="for the saved state")
    parser.add_argument("--worker", action="store_true", help="be one of the workers")
    options = parser.parse_args(argv)
    directory = options.directory or pathlib.Path(tempfile.mkdtemp())
    if options.worker:
        work(directory, options.iterations)
        return
    command = [sys.executable, __file__, "--worker", "--directory", str(directory)]
    command += ["--iterations", str(options.iterations)]
    if not any(supervise(start_workers(command)) for _ in range(3)):
        sys.exit("The workers failed three times.")
    print(f"The saved state and weights are in {directory}.")


if __name__ == "__main__":
    main()
