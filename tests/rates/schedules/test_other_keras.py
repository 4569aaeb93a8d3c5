"""On Keras 2 and on other backends, a tool works or gives one clear message."""

import keras
import numpy as np
import pytest

import tf_optim_extras as toe

ONES = np.ones((3, 1), "float32")
CALLBACKS = [
    lambda: toe.StepLearningRateScheduler(lambda lr, step: lr),
    lambda: toe.OneCycleScheduler(0.1),
    toe.OptimizerLogger,
    toe.PlateauMonitor,
]


@pytest.fixture
def tf_keras():
    return pytest.importorskip("tf_keras")


def sloped(library, optimizer):
    """The weight starts at 0, and each update adds the rate."""
    dense = library.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = library.Sequential([library.Input((1,)), dense])
    model.compile(optimizer, lambda _, output: -output)
    return model


@pytest.mark.parametrize("legacy", [False, True])
def test_keras_2_trains_saves_and_loads_with_a_schedule(tf_keras, legacy, tmp_path):
    optimizers = tf_keras.optimizers.legacy if legacy else tf_keras.optimizers
    schedule = toe.TriangularCyclicalLearningRate(0.1, 0.5, 4)
    model = sloped(tf_keras, optimizers.SGD(schedule))
    model.fit(ONES, ONES, batch_size=1, verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(0.1 + 0.2 + 0.3)
    model.compile(model.optimizer, "mse")
    model.save(tmp_path / "model.h5")
    loaded = tf_keras.models.load_model(tmp_path / "model.h5")
    config = loaded.optimizer.get_config()["learning_rate"]["config"]
    assert config == schedule.get_config()


def test_a_scale_fn_survives_the_serializer_of_keras_2(tf_keras):
    def eighth(z):
        return z / 8

    schedules = tf_keras.optimizers.schedules
    config = schedules.serialize(toe.CyclicalLearningRate(0.0, 1.0, 2, eighth))
    assert schedules.deserialize(config)(6) == 0.25


def test_the_rest_refuses_keras_2(tf_keras):
    model = sloped(tf_keras, "sgd")
    for action in [
        lambda: toe.ScheduledOptimizer(model.optimizer),
        lambda: toe.ScheduledOptimizer.of(model),
        lambda: toe.find_learning_rate(model, ONES, ONES),
        lambda: model.fit(ONES, ONES, callbacks=[toe.QuasiNewtonMonitor()]),
        *(lambda m=m: model.fit(ONES, ONES, callbacks=[m()]) for m in CALLBACKS),
    ]:
        with pytest.raises(TypeError, match="must be a Keras 3 object"):
            action()


def test_the_rest_refuses_other_backends(monkeypatch, tmp_path):
    model = sloped(keras, "sgd")
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    for action in [
        lambda: toe.ScheduledOptimizer("sgd"),
        lambda: toe.cyclic_learning_rate(0),
        lambda: toe.tanh(ONES),
        lambda: toe.Bounds(0)(ONES),
        lambda: toe.fit_full_batch(model, ONES, ONES, optimizer=model.optimizer),
        lambda: toe.LBFGSOptimizer().minimize(lambda net: net(ONES), model),
        lambda: toe.covariance(lambda: model(ONES), model, kind="residuals"),
        lambda: toe.save_state(tmp_path / "state.weights.h5", model),
        lambda: toe.find_learning_rate(model, ONES, ONES),
        *(lambda m=m: m().set_model(model) for m in CALLBACKS),
    ]:
        with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
            action()
