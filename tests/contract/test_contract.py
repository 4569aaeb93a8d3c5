"""What every public schedule and optimizer promises."""

import inspect
import json
import pathlib
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.contract.table import (
    CONSTRAINTS,
    LEAST_SQUARES,
    OPTIMIZERS,
    RULES,
    SCHEDULES,
    SOLVERS,
    TRAINERS,
    compiled,
    each,
    step_function,
)
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import flat_weights, in_mode, small_data, small_model

SERIALISABLE = TRAINERS + LEAST_SQUARES + RULES + CONSTRAINTS
EVERYTHING = SERIALISABLE + SOLVERS


def train(model, steps):
    for _ in range(steps):
        step_function(model)(*small_data())
    return flat_weights(model)


def test_the_table_has_every_class_and_argument():
    outputs = {toe.Result, toe.Covariance, toe.Fit, toe.UsageWarning}
    classes = {getattr(toe, name) for name in toe.__all__} - outputs
    classes = {c for c in classes if inspect.isclass(c)}
    expected = {c for c in classes if not issubclass(c, keras.callbacks.Callback)}
    assert {entry.kind for entry in EVERYTHING} == expected
    for entry in EVERYTHING:
        parameters = inspect.signature(entry.kind).parameters.values()
        named = {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - {"name"}
        assert named <= entry.bad.keys(), entry.name


@each(EVERYTHING)
def test_each_bad_argument_is_named(entry):
    for name, values in entry.bad.items():
        for value in values:
            with pytest.raises((ValueError, TypeError), match=name):
                entry.make(**{name: value})


@each(SERIALISABLE)
def test_config_round_trip(entry):
    made = entry.make()
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(made)))
    assert config["registered_name"] == f"tf_optim_extras>{entry.name}"
    copy = keras.saving.deserialize_keras_object(config)
    assert type(copy) is entry.kind
    assert copy.get_config() == made.get_config()
    assert pickle.loads(pickle.dumps(made)).get_config() == made.get_config()


@each(OPTIMIZERS + LEAST_SQUARES)
def test_instances_share_variable_names_so_that_tensorflow_caches_nothing_new(entry):
    def paths():
        optimizer = entry.make()
        optimizer.build([tf.Variable(1.0)])
        # Keras's own inner optimizer numbers its name.
        return [v.path for v in optimizer.variables if not v.path.startswith("adam")]

    assert paths() == paths()


def test_an_older_config_opens_whatever_its_history():
    assert toe.LBFGS.from_config({"history_size": 15_000}).history_size == 15_000


@pytest.mark.slow
@each(SOLVERS)
def test_a_pickled_solver_gives_the_same_run(entry):
    x, y = small_data()
    weights = [
        flat_weights(
            solver.minimize(lambda m: tf.reduce_mean((m(x) - y) ** 2), small_model())
        )
        for solver in (entry.make(), pickle.loads(pickle.dumps(entry.make())))
    ]
    np.testing.assert_array_equal(*weights)


def through_keras_file(model, other, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def through_weights_file(model, other, folder):
    if not type(other.optimizer).__module__.startswith("tf_optim_extras"):
        other.optimizer.build(other.trainable_variables)  # Keras's own need this.
    model.save_weights(folder / "model.weights.h5")
    other.load_weights(folder / "model.weights.h5")
    return other


def through_checkpoint(model, other, folder):
    path = tf.train.Checkpoint(model=model).write(folder / "checkpoint")
    tf.train.Checkpoint(model=other).read(path).expect_partial()
    return other


def through_pickle(model, other, folder):
    return pickle.loads(pickle.dumps(model))


ROUTES = [through_keras_file, through_weights_file, through_checkpoint, through_pickle]


@pytest.mark.slow
@each(TRAINERS)
def test_a_resumed_run_equals_an_unbroken_one(entry, tmp_path):
    model = compiled(entry)
    middle = train(model, 5)
    copies = [route(model, compiled(entry, seed=9), tmp_path) for route in ROUTES]
    end = train(model, 5)
    assert np.abs(end - middle).max() > 1e-3
    for copy in copies:
        np.testing.assert_array_equal(train(copy, 5), end)


@pytest.mark.slow
@each(OPTIMIZERS + LEAST_SQUARES)
def test_a_resumed_full_batch_run_equals_an_unbroken_one(entry, tmp_path):
    def run(model, iterations):
        options = {"optimizer": model.optimizer, "jit_compile": False}
        toe.fit_full_batch(model, *small_data(), max_iterations=iterations, **options)
        return flat_weights(model)

    end = run(compiled(entry, run_eagerly=False), 16)
    model = compiled(entry, run_eagerly=False)
    run(model, 7)
    for route in ROUTES:
        copy = route(model, compiled(entry, seed=9, run_eagerly=False), tmp_path)
        np.testing.assert_array_equal(run(copy, 9), end)


@pytest.mark.slow
@each(OPTIMIZERS)
def test_a_pickled_optimizer_keeps_its_state(entry):
    model, other = compiled(entry), small_model(width=13)
    train(model, 5)
    other.set_weights(model.get_weights())
    other.optimizer = pickle.loads(pickle.dumps(model.optimizer))
    np.testing.assert_array_equal(train(other, 4), train(model, 4))


NEW_PROCESS = """
import pathlib, sys
import keras, numpy as np
before = set(sys.modules)
import tf_optim_extras
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert not added & {"tensorflow_probability", "matplotlib"}
folder = pathlib.Path(sys.argv[1])
x, y = np.load(folder / "data.npz").values()
for path in folder.glob("*.keras"):
    model = keras.models.load_model(path)
    for _ in range(3):
        model.train_on_batch(x, y)
    np.savez(path.with_suffix(".npz"), *model.get_weights())
"""


@pytest.mark.slow
def test_a_new_process_needs_only_the_import(tmp_path):
    models = {entry.name: compiled(entry) for entry in TRAINERS}
    np.savez(tmp_path / "data.npz", *small_data())
    for name, model in models.items():
        train(model, 4)
        model.save(tmp_path / f"{name}.keras")
    root = pathlib.Path(toe.__file__).parents[1]
    subprocess.run([sys.executable, "-c", NEW_PROCESS, tmp_path], check=True, cwd=root)
    for name, model in models.items():
        for _ in range(3):
            model.train_on_batch(*small_data())
        found = list(np.load(tmp_path / f"{name}.npz").values())
        np.testing.assert_equal(found, model.get_weights())


@pytest.mark.slow
@each(TRAINERS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_modes_agree_without_retracing_and_in_gpu_ops(entry, dtype):
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    steps, tolerance = (22, 1e-8) if dtype == "float64" else (7, 1e-4)
    expected = train(compiled(entry), steps)
    assert expected.dtype == dtype
    for mode in ("xla", "graph"):
        model = compiled(entry)
        model.optimizer.build(model.trainable_variables)
        step = in_mode(step_function(model), mode)
        for _ in range(steps):
            step(*small_data())
        np.testing.assert_allclose(flat_weights(model), expected, atol=tolerance)
        assert step.experimental_get_tracing_count() == 1
    assert_runs_on_a_gpu(step.get_concrete_function(*small_data()))


@each(SCHEDULES)
def test_schedules_return_floatx(entry, float64):
    assert entry.make()(3).dtype == tf.float64
    keras.config.set_floatx("float32")
    assert entry.make()(3).dtype == tf.float32
