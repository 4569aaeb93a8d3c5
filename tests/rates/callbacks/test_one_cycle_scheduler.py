import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import compile_options, flat_weights, small_data, small_model
from tests.rates.callbacks.models import Crash, OwnOptimizer, fit, sloped

SGD = keras.optimizers.SGD


def by_formula(*lengths, momentum=None):
    """The weight of `sloped` after a cycle of each length, with SGD."""
    weight = velocity = 0
    for length in lengths:
        cycle = toe.OneCycleLearningRate(0.1, length)
        for step in range(length):
            kept = float(cycle.momentum()(step)) if momentum is None else momentum
            velocity = kept * velocity + float(cycle(step))
            weight += velocity
    return pytest.approx(weight, rel=1e-5)


def weight_after(model, epochs=3, callback=None, **options):
    fit(model, [callback or toe.OneCycleScheduler(0.1)], epochs, **options)
    return flat_weights(model).item()


def test_rate_and_momentum_reach_the_weights(mode):
    model = sloped(SGD(momentum=0.5), **compile_options(mode))
    assert weight_after(model) == by_formula(12)
    assert model.optimizer.get_config()["momentum"] == 0.5


def test_several_steps_per_execution():
    model = sloped(SGD(momentum=0.5), steps_per_execution=3)
    assert weight_after(model) == by_formula(12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "accumulation", "updates"),
    [
        (toe.ScheduledOptimizer, None, 12),
        (keras.optimizers.LossScaleOptimizer, 2, 6),
        (lambda o: toe.ScheduledOptimizer(o, rate_multipliers={"kernel": 1}), 3, 4),
    ],
)
def test_wrappers_and_accumulation(wrap, accumulation, updates):
    inner = SGD(momentum=0.5, gradient_accumulation_steps=accumulation)
    assert weight_after(sloped(wrap(inner), jit_compile=True)) == by_formula(updates)


@pytest.mark.slow
def test_mirrored(strategy):
    with strategy.scope():
        model = sloped(SGD(momentum=0.5))
    assert weight_after(model) == by_formula(12)


@pytest.mark.slow
def test_adam_equals_the_schedules_in_the_wrapper():
    cycle = toe.OneCycleLearningRate(0.1, 12, pct_start=0.5)
    wrapper = toe.ScheduledOptimizer("adam", cycle, momentum=cycle.momentum(0.6, 0.8))
    callback = toe.OneCycleScheduler(
        0.1, pct_start=0.5, base_momentum=0.6, max_momentum=0.8
    )
    weights = []
    for optimizer, callbacks in [(wrapper, []), ("adam", [callback])]:
        model = small_model()
        model.compile(optimizer, "mse")
        model.fit(*small_data(), 12, 3, 0, callbacks, shuffle=False)
        weights.append(flat_weights(model))
    np.testing.assert_allclose(*weights, atol=1e-6)


def test_each_fit_is_a_new_cycle_and_later_fits_are_left_alone():
    model, callback = sloped(SGD(momentum=0.5)), toe.OneCycleScheduler(0.1)
    own_function = model.make_train_function() or model.train_function
    weight_after(model, 2, callback)
    assert weight_after(model, 5, callback, initial_epoch=2) == by_formula(8, 12)
    assert model.train_function is own_function


@pytest.mark.slow
@pytest.mark.parametrize("route", ["backup", "file"])
def test_resumes_exactly(route, tmp_path):
    expected = weight_after(sloped(SGD(momentum=0.5)))
    model, path = sloped(SGD(momentum=0.5)), tmp_path / "model.keras"
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    saver = backup if route == "backup" else keras.callbacks.ModelCheckpoint(path)
    with pytest.raises(InterruptedError):
        fit(model, [toe.OneCycleScheduler(0.1), saver, Crash(2)])
    if route == "backup":
        model = sloped(SGD(momentum=0.5))
        fit(model, [toe.OneCycleScheduler(0.1), backup])
    else:
        model = keras.models.load_model(path)
        fit(model, [toe.OneCycleScheduler(0.1)], initial_epoch=2)
    assert flat_weights(model).item() == expected


def test_after_an_exception_the_model_trains_as_its_own():
    model = sloped(SGD(momentum=0.5), run_eagerly=True)
    with pytest.raises(InterruptedError):
        fit(model, [toe.OneCycleScheduler(0.1), Crash(1)])
    model.optimizer.learning_rate = 0.0
    before, velocity = flat_weights(model), model.optimizer.momentums[0].numpy().item()
    fit(model, [], 1)
    moved = (flat_weights(model) - before).item()
    assert moved == pytest.approx(velocity * (1 - 0.5**4), rel=1e-5)


def test_an_optimizer_that_the_model_holds():
    model = OwnOptimizer(SGD(momentum=0.5))
    callback = toe.OneCycleScheduler(0.1, optimizer=model.own)
    assert weight_after(model, callback=callback) == by_formula(12)


def test_says_once_that_momentum_cannot_be_cycled():
    with pytest.warns(toe.UsageWarning, match="momentum=0") as caught:
        weight = weight_after(sloped(SGD()))
    assert [w.category for w in caught].count(toe.UsageWarning) == 1
    assert weight == by_formula(12, momentum=0)


def test_momentum_can_be_left_alone():
    callback = toe.OneCycleScheduler(0.1, cycle_momentum=False)
    weight = weight_after(sloped(SGD(momentum=0.5)), callback=callback)
    assert weight == by_formula(12, momentum=0.5)


def test_data_of_unknown_length_needs_steps_per_epoch():
    data = tf.data.Dataset.from_tensors((np.ones((2, 1), "float32"),) * 2).repeat()
    model, options = sloped(SGD(momentum=0.5)), {"epochs": 2, "verbose": 0}
    options["callbacks"] = [toe.OneCycleScheduler(0.1)]
    with pytest.raises(ValueError, match="steps_per_epoch"):
        model.fit(data.take(4).filter(lambda x, y: True), shuffle=False, **options)
    model.fit(data, steps_per_epoch=5, shuffle=False, **options)
    assert flat_weights(model).item() == by_formula(10)


@pytest.mark.parametrize(
    "arguments",
    [
        {"total_steps": 5},
        {"pct_start": 2},
        {"max_momentum": 1},
        {"cycle_momentum": "no"},
        {"optimizer": "adam"},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        toe.OneCycleScheduler(0.1, **arguments)


def test_an_optimizer_with_a_schedule_is_refused():
    with pytest.raises(ValueError, match="follows a schedule"):
        weight_after(sloped(SGD(toe.LinearWarmup(0.1, 3))))
