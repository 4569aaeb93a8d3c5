"""Train a wide network with Levenberg-Marquardt, and with Adam for as long.

The network has 33,921 weights and the data 50,000 rows, so the Jacobian would fill
13 GiB. `LevenbergMarquardt` sees that, and takes each step on a fresh sample of rows.
On data with little noise, it ends several powers of ten below Adam.
"""

import argparse
import time

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

BATCH, STEPS_AT_ONCE = 256, 200


def make_data(rows, seed, noise=0.0):
    """Return points in five dimensions, and a smooth function of them."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 5))
    a, b, c, d, e = x.T
    y = np.sin(2 * a + b) * np.cos(1.5 * c) + d * e + np.exp(-2 * (a**2 + b**2 + c**2))
    return x, (y + noise * rng.normal(size=rows))[:, None]


def make_network(width, dtype, seed):
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(width, "tanh") for _ in range(3)]
    return keras.Sequential([keras.Input((5,)), *hidden, keras.layers.Dense(1)])


def relative_error(model, x, y):
    return float(np.linalg.norm(model(x) - y) / np.linalg.norm(y))


class Stopwatch(keras.callbacks.Callback):
    """Records `measure(model)` against the time, and stops at a limit."""

    def __init__(self, measure, seconds=np.inf):
        super().__init__()
        self.measure, self.seconds = measure, seconds
        self.began, self.curve = time.perf_counter(), []

    def on_epoch_end(self, epoch, logs=None):
        self.curve.append((time.perf_counter() - self.began, self.measure(self.model)))
        self.model.stop_training = self.curve[-1][0] >= self.seconds


def train_full_batch(model, optimizer, data, seconds, measure, loss="mse", **options):
    model.compile(optimizer, loss)
    watch = Stopwatch(measure, seconds)
    options = {"max_iterations": 10**6, "verbose": False} | options
    toe.fit_full_batch(model, *data, callbacks=[watch], **options)
    return watch.curve


def train_adam(model, data, seconds, measure, loss="mse"):
    """Run one cycle of the rate. A trial run first shows how many steps fit in."""
    rows = len(data[0])
    order = np.random.default_rng(0).permutation(rows)
    cut = order[: rows - rows % BATCH].reshape(-1, BATCH)
    batches = tf.data.Dataset.from_tensor_slices(tuple(part[cut] for part in data))
    batches = batches.shuffle(len(cut)).repeat()

    def run(epochs, calls):
        steps = calls * STEPS_AT_ONCE
        rate = toe.OneCycleLearningRate(3e-3, epochs * steps)
        model.compile(
            keras.optimizers.Adam(rate),
            loss,
            steps_per_execution=STEPS_AT_ONCE,
            jit_compile=True,
        )
        watch = Stopwatch(measure)
        model.fit(
            batches,
            epochs=epochs,
            steps_per_epoch=steps,
            shuffle=False,
            callbacks=[watch],
            verbose=0,
        )
        return watch.curve

    start, trial = model.get_weights(), run(2, 3)
    model.set_weights(start)
    calls = 3 * seconds / (trial[1][0] - trial[0][0])
    return run(10, max(round(calls / 10), 1))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="wide_network.png")
    options = parser.parse_args(argv)

    data, unseen = make_data(options.rows, 0), make_data(5000, 1)

    def measure(model):
        return relative_error(model, *unseen)

    # Adam is twice as fast in float32, and never gets to where that would limit it.
    single, curves = make_network(options.width, "float32", options.seed), {}
    curves["Adam, one cycle"] = train_adam(single, data, options.seconds, measure)
    double = make_network(options.width, "float64", options.seed)
    curves["LevenbergMarquardt"] = train_full_batch(
        double, toe.LevenbergMarquardt(), data, options.seconds, measure
    )

    figure, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for name, curve in curves.items():
        print(f"{name:20}{curve[-1][0]:5.0f} s   relative error {curve[-1][1]:.1e}")
        ax.semilogy(*zip(*curve, strict=True), marker=".", label=name)
    ax.set(xlabel="seconds, with compiling", ylabel="relative error on new points")
    ax.legend()
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    return {name: curve[-1][1] for name, curve in curves.items()}


if __name__ == "__main__":
    main()
