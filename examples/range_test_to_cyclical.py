"""From a range test to cyclical training on the digits, against constant rates.

python examples/range_test_to_cyclical.py
"""

import argparse
import math

import digits
import keras
import matplotlib.pyplot as plt

import tf_optim_extras as toe

BATCH_SIZE = 32
KERAS_DEFAULT_RATE = 0.01


def compiled_model(learning_rate, seed):
    model = digits.make_model(seed)
    model.compile(
        keras.optimizers.SGD(learning_rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="range_test_to_cyclical.png")
    options = parser.parse_args(argv)
    train, test = digits.load()

    model = compiled_model(KERAS_DEFAULT_RATE, options.seed)
    found = toe.find_learning_rate(model, *train, seed=options.seed)
    low, high = found.bounds
    print(f"Suggested rate {found.suggestion:.3f}, bounds {low:.3f} to {high:.3f}\n")

    # Two whole cycles, so that training ends at the low rate.
    steps = options.epochs * math.ceil(len(train[0]) / BATCH_SIZE)
    rates = {
        "constant, default": KERAS_DEFAULT_RATE,
        "constant, suggested": found.suggestion,
        "cyclical": toe.TriangularCyclicalLearningRate(low, high, steps / 4),
    }

    figure, (range_ax, rate_ax, loss_ax) = plt.subplots(
        1, 3, figsize=(13, 4), layout="constrained"
    )
    found.plot(range_ax)
    scores = {}
    print(f"{'rate':<22}{'held-out loss':>14}{'accuracy':>10}")
    for name, rate in rates.items():
        keras.utils.set_random_seed(options.seed)
        history = compiled_model(rate, options.seed).fit(
            *train,
            batch_size=BATCH_SIZE,
            epochs=options.epochs,
            validation_data=test,
            verbose=0,
        )
        losses = history.history["val_loss"]
        accuracy = history.history["val_accuracy"][-1]
        scores[name] = {"loss": losses[-1], "accuracy": accuracy}
        print(f"{name:<22}{losses[-1]:>14.3f}{accuracy:>10.1%}")
        toe.plot_schedule(rate, steps, rate_ax)
        loss_ax.plot(range(1, options.epochs + 1), losses, label=name)

    range_ax.set(title="Range test")
    rate_ax.set(title="Rates")
    loss_ax.set(title="Held-out loss", xlabel="epoch", ylabel="loss", yscale="log")
    loss_ax.locator_params(axis="x", integer=True)
    loss_ax.legend()
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    print(f"\nSaved {options.output}")
    return scores


if __name__ == "__main__":
    main()
