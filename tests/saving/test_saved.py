"""Files from each released format open whole, and misfits never pass silently."""

import json
import pathlib
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import small_model
from tests.saving import frozen

FOLDERS = sorted(pathlib.Path(__file__).parent.glob("format_*"))

pytestmark = pytest.mark.usefixtures("float64")


def version(folder):
    return int(folder.name.removeprefix("format_"))


def each_folder(since=1):
    folders = FOLDERS[since - 1 :]
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


each_optimizer = pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder in FOLDERS for name in frozen.names(version(folder))],
    ids=lambda value: getattr(value, "name", value),
)


def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


def unpickled(path):
    return pickle.loads(path.read_bytes())


def through_every_file(folder, name, blank):
    """Yield the saved model, as each kind of file gives it."""
    restored, loaded, paired = (blank() for _ in range(3))
    state = tf.train.Checkpoint(weights=restored.weights, optimizer=restored.optimizer)
    status = state.read(str(folder / name))
    loaded.load_weights(folder / f"{name}.weights.h5")
    paired.set_weights(loaded.get_weights())
    paired.optimizer = unpickled(folder / f"{name}.pickle")
    yield from (restored, loaded, paired)
    status.assert_existing_objects_matched().expect_partial()
    yield keras.models.load_model(folder / f"{name}.keras")
    yield unpickled(folder / f"{name}.model.pickle")
    if version(folder) > 1:
        model = blank()
        toe.load_state(folder / f"{name}.state.weights.h5", model, model.optimizer)
        yield model


@pytest.mark.slow
@each_optimizer
def test_training_continues_to_the_recorded_weights(folder, name):
    for model in through_every_file(folder, name, lambda: frozen.compiled(name, 9)):
        expected = recorded(folder)["weights"][name]
        np.testing.assert_allclose(frozen.train(model), expected, atol=1e-9)


@each_folder(since=2)
def test_levenberg_marquardt_gets_its_whole_state(folder):
    blank = frozen.for_least_squares
    for model in through_every_file(folder, "LevenbergMarquardt", blank):
        assert frozen.all_state(model) == recorded(folder)["least squares"]
        assert model.layers[0].activation is toe.tanh


@each_folder()
def test_configs_and_pickles_give_the_recorded_rates(folder):
    saved = recorded(folder)
    from_configs = map(keras.saving.deserialize_keras_object, saved["configs"])
    for made in (from_configs, unpickled(folder / "others.pickle")["schedules"]):
        found = list(map(frozen.rates, made))
        np.testing.assert_allclose(found, saved["rates"], rtol=1e-12)


@each_folder()
def test_other_pickles_still_work(folder):
    others = unpickled(folder / "others.pickle")
    for solver, solution in others["solvers"]:
        assert solver.result.iterations == 2
        np.testing.assert_allclose(frozen.solve(solver), solution, rtol=1e-12)
    found = others["range test"]
    assert found.bounds[0] < found.suggestion < found.bounds[1]
    assert others["callbacks"][0].monitor == "loss"
    assert others["functions"][-1] is toe.find_learning_rate
    if version(folder) > 1:
        assert others["covariance"].standard_errors == pytest.approx(1)


@each_folder(since=3)
def test_pickled_fits_still_work(folder):
    one, both = unpickled(folder / "others.pickle")["fits"]
    x, rows = frozen.LINE_DATA
    for fit, y in ((one, rows[0]), (both.at(1), rows[1])):
        line = scipy.stats.linregress(x, y)
        assert fit.status == "converged"
        assert fit.errors["slope"] == pytest.approx(line.stderr)
        assert fit.predict(x)[0] == pytest.approx(line.intercept + line.slope * x)
        ends = scipy.stats.t.interval(0.95, len(x) - 2, line.slope, line.stderr)
        assert fit.interval("slope") == pytest.approx(ends, rel=1e-4)


def test_a_frozen_layer_costs_a_file_without_a_roster_its_optimizer_with_a_warning():
    model = frozen.compiled("IRpropMinus", 9)
    before, model.layers[0].trainable = model.get_weights()[0], False
    with pytest.warns(toe.UsageWarning, match="now frozen"):
        toe.load_state(
            FOLDERS[1] / "IRpropMinus.state.weights.h5", model, model.optimizer
        )
    assert (model.get_weights()[0] != before).any()


@pytest.mark.slow
@each_folder()
def test_pickles_open_without_an_import(folder):
    code = "import pickle, sys\nfor p in sys.argv[1:]: pickle.load(open(p, 'rb'))"
    # A model's pickle names only Keras, so it needs the import.
    paths = sorted(set(folder.glob("*.pickle")) - set(folder.glob("*.model.pickle")))
    subprocess.run(
        [sys.executable, "-c", code, *paths], check=True, cwd=folder.parents[2]
    )


@each_folder()
@pytest.mark.parametrize("name", frozen.OPTIMIZERS)
def test_state_for_other_variables_is_loud(folder, name):
    model = frozen.compiled(name)
    model.load_weights(folder / f"{name}.keras")
    others = small_model(width=4).trainable_variables
    with pytest.warns(toe.UsageWarning, match="does not fit"):
        model.optimizer.build(others)
    optimizer = frozen.OPTIMIZERS[name]()
    optimizer.build(others)
    with pytest.raises(ValueError, match="shape"):
        tf.train.Checkpoint(optimizer=optimizer).read(str(folder / name))
