"""Writes the saved files that every later release must open and continue.

Run `python -m tests.saving.make format_N` once, with the oldest supported Keras,
when a release changes the saved format. Never rewrite an existing folder.
"""

import json
import pathlib
import pickle
import sys

import keras
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import small_data, small_model
from tests.saving import frozen
from tf_optim_extras.saving.formats import FORMAT_VERSION


def other_objects():
    """Whatever else users can pickle, each after some use."""
    solvers = [
        kind(2, 1e-3, {"x_tolerance": 0}, False)
        for kind in (toe.BFGSOptimizer, toe.LBFGSOptimizer)
    ]
    model = small_model()
    model.compile("sgd", "mse")
    x, seen = tf.Variable(2.0), [1.0, 3.0]
    t, rows = frozen.LINE_DATA
    return {
        "schedules": frozen.schedules_and_rules(FORMAT_VERSION),
        "solvers": [(solver, frozen.solve(solver)) for solver in solvers],
        "range test": toe.find_learning_rate(model, *small_data()),
        "callbacks": [
            *(toe.PlateauMonitor("loss"), toe.QuasiNewtonMonitor()),
            *(toe.OneCycleScheduler(0.1), toe.OptimizerLogger()),
        ],
        "covariance": toe.covariance(lambda: x - seen, x, kind="residuals"),
        "fits": [toe.curve_fit(frozen.line, t, y) for y in (rows[0], rows)],
        "functions": [toe.minimize, toe.fit_full_batch, toe.find_learning_rate],
    }


def save(model, folder, name):
    model.save(folder / f"{name}.keras")
    model.save_weights(folder / f"{name}.weights.h5")
    toe.save_state(folder / f"{name}.state.weights.h5", model, model.optimizer)
    (folder / f"{name}.model.pickle").write_bytes(pickle.dumps(model))
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(model.optimizer))
    state = tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer)
    state.write(folder / name)


def main(folder):
    folder.mkdir()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    weights = {}
    for name in frozen.names(FORMAT_VERSION):
        model = frozen.compiled(name)
        frozen.train(model)
        if name == "ScheduledOptimizer":
            model.optimizer.set_scheduler(frozen.rule(mode="min", patience=2), 9)
            frozen.train(model)
        save(model, folder, name)
        weights[name] = frozen.train(model).tolist()
    model = frozen.for_least_squares()
    toe.fit_full_batch(model, *small_data(), max_iterations=2, jit_compile=False)
    save(model, folder, "LevenbergMarquardt")
    (folder / "others.pickle").write_bytes(pickle.dumps(other_objects()))
    made = frozen.schedules_and_rules(FORMAT_VERSION)
    recorded = {
        "weights": weights,
        "least squares": frozen.all_state(model),
        "configs": list(map(keras.saving.serialize_keras_object, made)),
        "rates": list(map(frozen.rates, made)),
    }
    (folder / "recorded.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent / sys.argv[1])
