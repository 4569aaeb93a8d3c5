"""A range test, one cycle with momentum, and fine-tuning with a rate per layer.

A small convolutional net learns the digits 0 to 4. Its body then gets a new head
for the digits 5 to 9, and is unfrozen partway through a second cycle.

python examples/one_cycle_fine_tuning.py
"""

import argparse
import math

import digits
import keras
import matplotlib.pyplot as plt
import numpy as np
from keras import layers

import tf_optim_extras as toe

BATCH_SIZE = 32
BODY_FACTOR = 0.3


def five_digits(first):
    """Return the training and held-out images of five digits, labelled 0 to 4."""
    return [
        (x[y // 5 == first // 5], y[y // 5 == first // 5] - first)
        for x, y in digits.load()
    ]


def make_body():
    return keras.Sequential(
        [
            keras.Input((64,)),
            layers.Reshape((8, 8, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
        ],
        name="body",
    )


def with_new_head(body):
    return keras.Sequential([keras.Input((64,)), body, layers.Dense(5, name="head")])


def compile_with(model, optimizer):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])


def fit(model, data, callbacks, **epochs):
    train, held_out = data
    options = {"validation_data": held_out, "callbacks": callbacks, "verbose": 0}
    return model.fit(*train, batch_size=BATCH_SIZE, **epochs, **options).history


def train(body, epochs):
    """One callback is the whole cycle, of rate and momentum."""
    model, data = with_new_head(body), five_digits(0)
    compile_with(model, keras.optimizers.AdamW())
    found = toe.find_learning_rate(model, *data[0], batch_size=BATCH_SIZE)
    return found, fit(model, data, [toe.OneCycleScheduler(found.peak)], epochs=epochs)


def fine_tune(body, peak, epochs):
    """One cycle spans two fits, so it is a schedule that the optimizer carries."""
    model, data = with_new_head(body), five_digits(5)
    steps = epochs * math.ceil(len(data[0][0]) / BATCH_SIZE)
    cycle = toe.OneCycleLearningRate(peak, steps)
    optimizer = toe.ScheduledOptimizer("adamw", cycle, momentum=cycle.momentum())

    body.trainable = False
    compile_with(model, optimizer)
    frozen = fit(model, data, [toe.OptimizerLogger()], epochs=epochs // 5)

    body.trainable = True
    compile_with(model, optimizer.successor(rate_multipliers={body: BODY_FACTOR}))
    rest = {"initial_epoch": epochs // 5, "epochs": epochs}
    return frozen, fit(model, data, [toe.OptimizerLogger()], **rest)


def plot(found, stages, path):
    figure, axes = plt.subplots(2, 2, figsize=(11, 7), layout="constrained")
    range_ax, rate_ax, loss_ax, momentum_ax = axes.flat
    found.plot(range_ax).set(title="Range test")
    done = 0
    for i, (name, logs) in enumerate(stages.items()):
        epochs, color = done + 1 + np.arange(len(logs["loss"])), f"C{i}"
        done = epochs[-1]
        rate_ax.plot(epochs, logs["learning_rate"], ".-", color=color, label=name)
        momentum_ax.plot(epochs, logs["momentum"], ".-", color=color)
        loss_ax.plot(epochs, logs["loss"], ":", color=color)
        loss_ax.plot(epochs, logs["val_loss"], ".-", color=color)
    body_rates = BODY_FACTOR * np.array(logs["learning_rate"])
    rate_ax.plot(epochs, body_rates, "--", color=color, label="the body's rate")
    rate_ax.set_ylim(top=1.3 * found.peak)
    rate_ax.legend(loc="upper center", ncols=2)
    rate_ax.set(title="Learning rate", xlabel="epoch")
    momentum_ax.set(title="Momentum", xlabel="epoch")
    loss_ax.set(title="Held-out loss (dotted: training)", xlabel="epoch", yscale="log")
    figure.savefig(path, dpi=100)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15, help="per cycle, 5 or more")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="one_cycle_fine_tuning.png")
    options = parser.parse_args(argv)
    if options.epochs < 5:
        parser.error("--epochs must be 5 or more")
    keras.utils.set_random_seed(options.seed)

    body = make_body()
    found, first = train(body, options.epochs)
    frozen, unfrozen = fine_tune(body, found.peak, options.epochs)
    stages = {"digits 0-4": first, "5-9, head only": frozen, "5-9, all": unfrozen}

    print(f"Peak rate {found.peak:.3g}\n")
    print(f"{'stage':<16}{'held-out loss':>14}{'accuracy':>10}")
    for name, logs in stages.items():
        loss, accuracy = logs["val_loss"][-1], logs["val_accuracy"][-1]
        print(f"{name:<16}{loss:>14.3f}{accuracy:>10.1%}")
    plot(found, stages, options.output)
    print(f"\nSaved {options.output}")
    return stages


if __name__ == "__main__":
    main()
