"""Train one network on scikit-learn's digits with each part of the package."""

import argparse
import time

import digits
import keras
import matplotlib.pyplot as plt
import numpy as np

import tf_optim_extras as toe

cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def with_fit(optimizer, passes, batch_size=32, callbacks=()):
    def train(model, x, y):
        model.compile(optimizer, cross_entropy, jit_compile=True)
        history = model.fit(x, y, batch_size, passes, 0, list(callbacks))
        return history.history["loss"]

    return train


def with_tfp(solver):
    def train(model, x, y):
        solver.minimize(
            lambda model, x, y: cross_entropy(y, model(x)), model, args=(x, y)
        )
        return solver.result.history["loss"]

    return train


def with_full_batch(optimizer, iterations):
    def train(model, x, y):
        model.compile(optimizer, cross_entropy)
        result = toe.fit_full_batch(
            model, x, y, max_iterations=iterations, verbose=False
        )
        return result.history["loss"]

    return train


def recipes(passes, rows):
    """Each gets the same number of epochs or full-batch iterations."""
    cyclical = toe.Triangular2CyclicalLearningRate(0.05, 0.6, step_size=5 * rows / 32)
    decay = toe.StepLearningRateScheduler(lambda rate, step: rate * 0.999)
    tfp_options = {"max_iterations": passes, "verbose": False}
    return {
        "Adam": with_fit(keras.optimizers.Adam(), passes),
        "SGD, cyclical rate": with_fit(keras.optimizers.SGD(cyclical), passes),
        "SGD, per-step decay": with_fit(
            keras.optimizers.SGD(0.4), passes, callbacks=[decay]
        ),
        "IRpropMinus": with_fit(
            toe.IRpropMinus(step_init=0.01), passes, batch_size=rows
        ),
        "BFGSOptimizer (TFP)": with_tfp(toe.BFGSOptimizer(**tfp_options)),
        "LBFGSOptimizer (TFP)": with_tfp(toe.LBFGSOptimizer(**tfp_options)),
        "fit_full_batch, LBFGS": with_full_batch(toe.LBFGS(), passes),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=40, help="epochs or iterations")
    parser.add_argument("--output", default="quickstart.png")
    options = parser.parse_args(argv)

    (x, y), (x_test, y_test) = digits.load()
    figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
    accuracies = {}
    print(f"{'method':22}{'training loss':>15}{'held-out accuracy':>19}{'seconds':>9}")
    for name, train in recipes(options.passes, len(x)).items():
        keras.utils.set_random_seed(0)
        model = digits.make_model()
        began = time.perf_counter()
        losses = train(model, x, y)
        seconds = time.perf_counter() - began
        loss = float(cross_entropy(y, model(x)))
        accuracies[name] = np.mean(np.argmax(model(x_test), axis=1) == y_test)
        print(
            f"{name:22}{loss:15.2e}{accuracies[name]:19.1%}{seconds:9.1f}", flush=True
        )
        ax.semilogy(range(1, len(losses) + 1), losses, label=name)
    ax.set(xlabel="epoch, or full-batch iteration", ylabel="training loss")
    ax.legend()
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    print(f"Times include compiling. The plot is in {options.output}.")
    return accuracies


if __name__ == "__main__":
    main()
