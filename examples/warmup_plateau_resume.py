"""Warm-up, plateau cuts and clipping on the digits, with a resume halfway.

python examples/warmup_plateau_resume.py
"""

import argparse

import digits
import keras
import numpy as np

import tf_optim_extras as toe


def compiled_model(seed):
    rule = toe.WarmupReduceOnPlateau(
        0.03, warmup_steps=100, factor=0.5, patience=2, min_delta=0.01
    )
    model = digits.make_model(seed)
    model.compile(
        toe.ScheduledOptimizer(keras.optimizers.Adam(), rule, max_grad_norm=0.5),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def train(model, start, stop):
    """Run epochs `start` to `stop`, and return their history."""
    training, held_out = digits.load()
    return model.fit(
        *training,
        validation_data=held_out,
        initial_epoch=start,
        epochs=stop,
        # The order of the data is no optimizer state, so an exact resume fixes it.
        shuffle=False,
        callbacks=[toe.PlateauMonitor("val_loss")],
        verbose=0,
    ).history


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="warmup_plateau_resume.keras")
    options = parser.parse_args(argv)
    if options.epochs < 2:
        parser.error("--epochs must be at least 2, to have a halfway point")
    halfway = options.epochs // 2

    model = compiled_model(options.seed)
    first = train(model, 0, halfway)
    model.save(options.output)
    resumed = keras.models.load_model(options.output)
    second = train(resumed, halfway, options.epochs)
    history = {name: first[name] + second[name] for name in first}

    print(f"{'epoch':>5}{'rate':>10}{'held-out loss':>15}{'accuracy':>10}")
    columns = (history[name] for name in ("learning_rate", "val_loss", "val_accuracy"))
    for epoch, (rate, loss, accuracy) in enumerate(zip(*columns, strict=True)):
        if epoch == halfway:
            print(f"      saved to {options.output} and loaded again")
        print(f"{epoch + 1:>5}{rate:>10.5f}{loss:>15.4f}{accuracy:>10.1%}")

    optimizer = toe.ScheduledOptimizer.of(resumed)
    print(
        f"\nLast gradient norm {optimizer.last_grad_norm:.3g}, "
        f"{optimizer.skipped_steps} updates skipped"
    )
    unbroken = compiled_model(options.seed)
    train(unbroken, 0, options.epochs)
    pairs = zip(resumed.get_weights(), unbroken.get_weights(), strict=True)
    difference = max(float(np.abs(a - b).max()) for a, b in pairs)
    print(f"Largest difference from the weights of an unbroken run: {difference:g}")
    return history, difference


if __name__ == "__main__":
    main()
