"""`save_state` and `load_state`."""

import os
import pathlib
import signal
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras import load_state, save_state

X, Y = small_data(12)


class Listed(keras.Model):
    """Layers in a Python list, which `tf.train.Checkpoint` misses."""

    def __init__(self, seed):
        super().__init__()
        start = keras.initializers.GlorotUniform(seed)
        self.stack = [keras.layers.Dense(n, "tanh", True, start) for n in (4, 1)]
        self.stack.insert(1, keras.layers.BatchNormalization(momentum=0.5))
        self(X + seed, training=True)  # This moves the statistics.

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def unknowns(seed):
    return {"net": Listed(seed), "shift": tf.Variable(float(seed))}


def values(parts):
    return np.append(flat_weights(parts["net"]), parts["shift"])


def train(parts, optimizer, iterations=3):
    def loss():
        return tf.reduce_mean((parts["net"](X) + parts["shift"] - Y) ** 2)

    tf.config.run_functions_eagerly(True)
    try:
        toe.minimize(loss, parts, optimizer, max_iterations=iterations)
    finally:
        tf.config.run_functions_eagerly(False)
    return values(parts)


OPTIMIZERS = {
    "LBFGS": toe.LBFGS,
    "SSBroyden": toe.SSBroyden,
    "IRpropPlus": toe.IRpropPlus,
    "Adam": keras.optimizers.Adam,
    "wrapped twice": lambda: keras.optimizers.LossScaleOptimizer(
        toe.ScheduledOptimizer(keras.optimizers.Adam(), toe.LinearWarmup(0.1, 5))
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.weights.h5"


NEW_PROCESS = """
import os, signal, sys
import h5py, numpy as np
from tests.saving.test_state import OPTIMIZERS, load_state, save_state, train, unknowns
for name, make in OPTIMIZERS.items():
    path, parts, optimizer = f"{sys.argv[1]}/{name}.weights.h5", unknowns(9), make()
    load_state(path, parts, optimizer)
    np.save(f"{sys.argv[1]}/{name}.npy", train(parts, optimizer))

def write_and_die(group, name, write=h5py.Group.create_dataset, **options):
    written = write(group, name, **options)
    if name == "variables/3":
        group.file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return written

h5py.Group.create_dataset = write_and_die
save_state(path, parts, optimizer)
"""


@pytest.mark.slow
def test_a_new_process_resumes_exactly_and_a_kill_spares_the_old_file(tmp_path):
    runs = {name: (unknowns(1), make()) for name, make in OPTIMIZERS.items()}
    for name, run in runs.items():
        train(*run)
        save_state(tmp_path / f"{name}.weights.h5", *run)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    root = pathlib.Path(__file__).parents[2]
    process = subprocess.run([sys.executable, "-c", NEW_PROCESS, tmp_path], cwd=root)
    assert process.returncode == -signal.SIGKILL
    assert {file: file.read_bytes() for file in before} == before
    for name, run in runs.items():
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), train(*run))


@pytest.mark.parametrize("name", ["LBFGS", "Adam"])
def test_a_run_can_go_back_to_its_saved_state(name, path):
    run = unknowns(1), OPTIMIZERS[name]()
    train(*run)
    save_state(path, *run)
    first = train(*run)
    load_state(path, *run)
    np.testing.assert_array_equal(train(*run), first)


class Plain:
    def __init__(self, seed):
        self.parts = [small_model(seed), tf.Variable(seed, trainable=False)]

    @property
    def trainable_variables(self):
        return self.parts[0].trainable_variables


class Module(Plain, tf.Module):
    trainable_variables = tf.Module.trainable_variables


@pytest.mark.parametrize("kind", [Plain, Module])
def test_other_holders_keep_their_frozen_variables_too(kind, path):
    saved, loaded = kind(1), kind(2)
    saved.parts[0].layers[0].trainable = False
    save_state(path, saved)
    load_state(path, loaded)
    np.testing.assert_array_equal(*(flat_weights(x.parts[0]) for x in (saved, loaded)))
    assert int(loaded.parts[1]) == 1


def test_freezing_a_layer_costs_only_the_curvature(path):
    (parts, optimizer), other = (unknowns(1), toe.LBFGS()), unknowns(2)
    train(parts, optimizer)
    for each in (parts, other):
        each["net"].stack[0].trainable = False
    save_state(path, parts, optimizer)
    load_state(path, other, loaded := toe.LBFGS())
    np.testing.assert_array_equal(values(other), values(parts))
    assert loaded.iterations.numpy() == optimizer.iterations.numpy() > 0


def test_every_replica_is_loaded(path, strategy):
    model, optimizer = small_model(1), keras.optimizers.Adam()
    optimizer.apply(model.trainable_variables, model.trainable_variables)
    save_state(path, model, optimizer)
    with strategy.scope():
        other, fresh = small_model(2), keras.optimizers.Adam()
    load_state(path, other, fresh)
    found, expected = (
        other.weights + fresh.variables,
        model.weights + optimizer.variables,
    )
    for variable, original in zip(found, expected, strict=True):
        for copy in strategy.experimental_local_results(variable.value):
            np.testing.assert_array_equal(copy, original)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:3000])


def without_an_entry(path):
    with h5py.File(path, "a") as file:
        del file["optimizer/parts/0/point"]


def from_the_future(path):
    with h5py.File(path, "a") as file:
        file.attrs["tf_optim_extras_state"] = 99


@pytest.mark.parametrize(
    ("spoil", "more", "make", "message"),
    [
        (cut_short, {}, toe.LBFGS, "damaged"),
        (without_an_entry, {}, toe.LBFGS, "`point`.* is absent"),
        (from_the_future, {}, toe.LBFGS, "Upgrade"),
        (lambda path: small_model().save_weights(path), {}, toe.LBFGS, "load_weights"),
        (str, {"z": [0.0]}, toe.LBFGS, "holds 9 variables.* has 10"),
        (str, {"shift": [0.0]}, toe.LBFGS, r"shape \(\).*shape \(1,\)"),
        (str, {"shift": 0}, toe.LBFGS, "int32"),
        (str, {}, toe.BFGS, "saved with LBFGS"),
        (str, {}, lambda: toe.LBFGS(history_size=3), "does not fit.*weights alone"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, spoil, more, make, message):
    run = unknowns(1), toe.LBFGS()
    train(*run, 1)
    save_state(path, *run)
    spoil(path)
    parts = unknowns(2) | {name: tf.Variable(value) for name, value in more.items()}
    before, optimizer = values(parts), make()
    with pytest.raises(ValueError, match=message):
        load_state(path, parts, optimizer)
    np.testing.assert_array_equal(values(parts), before)
    assert optimizer.iterations.numpy() == 0


def test_a_refused_save_leaves_the_old_file_and_no_other(path):
    parts, optimizer = unknowns(1), toe.LBFGS()
    train(parts, optimizer, 1)
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="not among `variables`"):
        save_state(path, parts["net"], optimizer)
    with pytest.raises(ValueError, match=r"ends in `\.weights\.h5`"):
        save_state(path.with_name("run"), parts)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_ctrl_c_while_loading_waits_until_all_has_arrived(path, monkeypatch):
    save_state(path, [tf.Variable(1.0), tf.Variable(2.0)])
    first, second = tf.Variable(0.0), tf.Variable(0.0)

    def assign_and_press(value, assign=first.assign):
        assign(value)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(first, "assign", assign_and_press)
    with pytest.raises(KeyboardInterrupt):
        load_state(path, [first, second])
    assert (float(first), float(second)) == (1, 2)


@pytest.mark.parametrize("text", ["größe", "", ["a", "bc"]])
def test_variables_of_text_come_back(text, tmp_path):
    path, saved = tmp_path / "text.weights.h5", tf.Variable(text, trainable=False)
    loaded = tf.Variable(tf.fill(saved.shape, "other"), trainable=False)
    toe.save_state(path, saved)
    toe.load_state(path, loaded)
    np.testing.assert_array_equal(loaded.numpy(), saved.numpy())
