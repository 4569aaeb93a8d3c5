"""Writes the saved files that every later release must open and continue.

Run `python -m tests.saved.make format_N` once, with the oldest supported Keras,
when a release changes the saved format. Never rewrite an existing folder.
"""

import json
import pathlib
import sys

import keras
import tensorflow as tf

import tf_optim_extras as toe
from tests.contract.table import OPTIMIZERS, RULES, SCHEDULES, compiled, step_function
from tests.helpers import flat_weights, small_data

STEPS = 6


def train(model):
    for _ in range(STEPS):
        step_function(model)(*small_data())
        if isinstance(model.optimizer, toe.ScheduledOptimizer):
            model.optimizer.update(1.0)
    return flat_weights(model)


def main(folder):
    folder.mkdir()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    recorded = {"weights": {}, "configs": [], "rates": []}
    for entry in OPTIMIZERS:
        model = compiled(entry)
        train(model)
        if isinstance(model.optimizer, toe.ScheduledOptimizer):
            model.optimizer.set_scheduler(RULES[0].make(mode="min", patience=2), 9)
            train(model)
        model.save(folder / f"{entry.name}.keras")
        state = tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)
        state.write(folder / entry.name)
        recorded["weights"][entry.name] = train(model).tolist()
    for entry in SCHEDULES + RULES:
        made = entry.make()
        recorded["configs"].append(keras.saving.serialize_keras_object(made))
        schedule = getattr(made, "schedule", made) if entry in RULES else made
        recorded["rates"].append([float(schedule(step)) for step in range(15)])
    (folder / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent / sys.argv[1])
