"""After a layer is frozen, the others train on as if nothing had been saved."""

import pickle

import keras
import numpy as np
import pytest

import tf_optim_extras as toe
from tests.helpers import small_data

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "IRpropMinus": lambda: toe.IRpropMinus(use_ema=True),
    "IRpropPlus": toe.IRpropPlus,
    "Nadam in the wrapper": lambda: toe.ScheduledOptimizer(
        keras.optimizers.Nadam(),
        toe.LinearWarmup(0.1, 20),
        rate_multipliers={"last/bias": 0.25},
    ),
    "Rprop in the wrapper": lambda: toe.ScheduledOptimizer(toe.IRpropMinus()),
}


def compiled(optimizer, frozen=False):
    sizes = {"first": 2, "second": 2, "last": 1}
    layers = [keras.layers.Dense(n, "tanh", name=name) for name, n in sizes.items()]
    model = keras.Sequential([keras.Input(small_data()[0].shape[1:]), *layers])
    model.layers[0].trainable = not frozen
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def trained(model):
    for _ in range(3):
        model.train_on_batch(*small_data())
    return model


def through(kind, model, blank, folder):
    path = folder / "run.weights.h5"
    if kind == "keras":
        model.save(folder / "run.keras")
        return keras.models.load_model(folder / "run.keras")
    if kind == "pickle":
        return pickle.loads(pickle.dumps(model))
    if kind == "weights":
        model.save_weights(path)
        blank.load_weights(path)
    else:
        toe.save_state(path, model, model.optimizer)
        toe.load_state(path, blank, blank.optimizer)
    return blank


def assert_same_training(loaded, model):
    assert loaded.optimizer.iterations.numpy() == 3
    model.layers[0].trainable = False
    for a, b in zip(trained(loaded).weights, trained(model).weights, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("kind", "frozen_when_saved"),
    [
        *((kind, True) for kind in ("keras", "pickle", "weights")),
        *((kind, False) for kind in ("weights", "state")),
    ],
)
def test_the_other_layers_keep_their_state(name, kind, frozen_when_saved, tmp_path):
    model = trained(compiled(OPTIMIZERS[name]()))
    model.layers[0].trainable = not frozen_when_saved
    blank = compiled(OPTIMIZERS[name](), frozen=True)
    assert_same_training(through(kind, model, blank, tmp_path), model)


@pytest.mark.parametrize("name", ["adam", "sgd", "adafactor"])
def test_so_they_do_with_keras_optimizers_in_save_state(name, tmp_path):
    model, blank = trained(compiled(name)), compiled(name, frozen=True)
    assert_same_training(through("state", model, blank, tmp_path), model)


@pytest.mark.parametrize("method", [toe.LBFGS, toe.BFGS, toe.LevenbergMarquardt])
def test_a_solver_keeps_its_count_and_learns_its_curvature_anew(method, tmp_path):
    model, options = compiled(method()), {"max_iterations": 3}
    toe.fit_full_batch(model, *small_data(), **options)
    model.layers[0].trainable = False
    loaded = through("keras", model, None, tmp_path)
    assert loaded.optimizer.iterations.numpy() == 3
    results = [
        toe.fit_full_batch(each, *small_data(), optimizer=optimizer, **options)
        for each, optimizer in [(loaded, None), (model, method())]
    ]
    assert results[0].history["loss"] == pytest.approx(results[1].history["loss"])
