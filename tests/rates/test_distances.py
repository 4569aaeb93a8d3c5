"""The rates that were really applied, read off a bias whose gradient is always 1."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe

pytestmark = pytest.mark.slow

ZEROS = np.zeros((40, 1), "float32")


def probe(optimizer, **options):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="probe")])
    model.compile(optimizer, "mae", **{"jit_compile": False} | options)
    return model


def travel(model, *callbacks, **options):
    """Return how far the bias moves, in ten updates for each epoch."""
    bias = model.layers[0].bias
    start = bias.numpy()[0]
    model.fit(ZEROS, ZEROS - 100, 4, verbose=0, callbacks=list(callbacks), **options)
    return start - bias.numpy()[0]


def cycle(**options):
    return toe.OneCycleScheduler(0.1, cycle_momentum=False, **options)


def rates(total):
    steps, top = np.arange(total), 0.3 * total - 1

    def between(start, end, part):
        return end + (start - end) * np.cos(np.pi * part / 2) ** 2

    down = between(0.1, 4e-7, (steps - top) / (total - 1 - top))
    return np.where(steps <= top, between(0.004, 0.1, steps / top), down)


def interrupted(model, after, **options):
    goal = int(model.optimizer.iterations) + after

    def interrupt(batch, logs):
        if int(model.optimizer.iterations) == goal:
            raise KeyboardInterrupt

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        travel(model, cycle(), stopper, **options)


@pytest.mark.parametrize("compiles_again", [True, False])
def test_a_fine_tuning_stage_resumes_from_its_checkpoint(compiles_again, tmp_path):
    model = probe("sgd")
    travel(model, cycle(), epochs=2)
    if compiles_again:
        model.compile("sgd", "mae")
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras"))
    moved = travel(model, cycle(), saver, initial_epoch=2, epochs=6)
    assert moved == pytest.approx(rates(40).sum(), rel=1e-4)
    resumed = keras.models.load_model(tmp_path / "4.keras")
    moved = travel(resumed, cycle(), initial_epoch=4, epochs=6)
    assert moved == pytest.approx(rates(40)[20:].sum(), rel=1e-4)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("skips_the_rest", [False, True])
def test_a_cycle_goes_on_after_each_ctrl_c(first, skips_the_rest):
    model, end = probe("sgd"), first + 5
    interrupted(model, 13, initial_epoch=first, epochs=end)
    interrupted(model, 17, initial_epoch=first + 1, epochs=end)
    done = 2 + skips_the_rest
    moved = travel(model, cycle(), initial_epoch=first + done, epochs=end)
    assert moved == pytest.approx(rates(50)[10 * done :].sum(), rel=1e-4)


@pytest.mark.parametrize("before", [[], [cycle()]], ids=["constant", "a cycle"])
def test_a_stage_after_another_is_a_new_cycle(before):
    model = probe(keras.optimizers.SGD(0.1))
    travel(model, *before, epochs=3)
    for first, end in [(3, 4), (4, 10)]:
        moved = travel(model, cycle(), initial_epoch=first, epochs=end)
        assert moved == pytest.approx(rates(10 * (end - first)).sum(), rel=1e-4)


def test_the_advice_for_data_of_unknown_length_gives_the_whole_cycle():
    rows = tf.data.Dataset.from_tensor_slices((ZEROS, ZEROS - 100))
    batches, model = rows.filter(lambda x, y: True).batch(4), probe("sgd")
    options = {"epochs": 3, "callbacks": [cycle()], "verbose": 0, "shuffle": False}
    with pytest.raises(ValueError, match=r"steps_per_epoch.*repeat"):
        model.fit(batches, **options)
    model.fit(batches.repeat(), steps_per_epoch=10, **options)
    assert -model.get_weights()[1][0] == pytest.approx(rates(30).sum(), rel=1e-4)


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_a_multiplier_of_zero_stops_a_layer_that_has_momentum(name, mode):
    inner = getattr(keras.optimizers, name)(0.01, momentum=0.9)
    optimizer = toe.ScheduledOptimizer(inner, rate_multipliers={})
    model = probe(optimizer, run_eagerly=mode == "eager", jit_compile=mode == "xla")
    assert travel(model) > 0.1
    optimizer.set_rate_multipliers({"probe": 0})
    assert travel(model) == 0
    optimizer.set_rate_multipliers({"probe": 1})
    assert travel(model) > 0.1


@pytest.mark.skipif(not hasattr(keras.optimizers, "Muon"), reason="Keras is too old.")
def test_muons_momentum_is_cycled_and_logged_without_a_warning():
    x = np.random.default_rng(0).normal(size=(16, 3))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Muon(), "mse", jit_compile=False)
    try:
        model.train_on_batch(x, x[:, :2])
    except AttributeError:
        pytest.skip("This Keras's Muon fails on TensorFlow by itself.")
    callbacks = [toe.OneCycleScheduler(1e-2)]
    logs = model.fit(x, x[:, :2], 4, 3, callbacks=callbacks, verbose=0).history
    assert len(set(logs["momentum"])) == 3


def test_a_checkpoint_within_an_epoch_holds_the_next_rate_whatever_the_order(tmp_path):
    path = tmp_path / "last.keras"
    saver = keras.callbacks.ModelCheckpoint(path, save_freq=7)
    halving = toe.StepLearningRateScheduler(lambda lr, step: lr / 2)
    travel(probe(keras.optimizers.SGD(1.0)), saver, halving)
    moved = travel(keras.models.load_model(path), halving)
    assert moved == pytest.approx(np.sum(0.5 ** np.arange(7, 17)), rel=1e-4)
