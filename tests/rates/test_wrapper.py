"""A `ScheduledOptimizer` that is saved and restored equals an unbroken one."""

import functools
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tests.rates.scheduling import Probe, ramp, state
from tf_optim_extras import UsageWarning

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")

STEPS = 12
POINTS = {"at the start": 0, "in warm-up": 1, "after a cut": 5, "after a swap": 8}


def compiled(inner=keras.optimizers.Adam, seed=0):
    model = small_model(seed)
    rule = toe.WarmupReduceOnPlateau(0.1, 2, 0.01, factor=0.5, patience=2, cooldown=1)
    model.compile(toe.ScheduledOptimizer(inner(), rule, max_grad_norm=0.2), "mse")
    return model


def train(model, start, stop):
    optimizer, (x, y) = toe.ScheduledOptimizer.of(model), small_data()
    for step in range(start, stop):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2))
        variables = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, variables), variables)
        optimizer.update(1.0)
        if step == 6:
            decay = keras.optimizers.schedules.CosineDecay(0.2, 9)
            optimizer.set_scheduler(toe.ReduceOnPlateau(0.3, 2, schedule=decay), 4)
    return model


def through_keras_file(model, fresh, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def through_weights_file(model, fresh, folder):
    model.save_weights(folder / "model.weights.h5")
    fresh.load_weights(folder / "model.weights.h5")
    return fresh


def through_checkpoint(model, fresh, folder):
    path = tf.train.Checkpoint(model=model).save(str(folder / "run"))
    tf.train.Checkpoint(model=fresh).restore(path).assert_existing_objects_matched()
    return fresh


def through_pickle(model, fresh, folder):
    fresh.set_weights(model.get_weights())
    fresh.compile(pickle.loads(pickle.dumps(model.optimizer)), "mse")
    return fresh


def through_set_weights(model, fresh, folder):
    for each in (model, fresh):
        each.optimizer.build(each.trainable_variables)
    fresh.set_weights(model.get_weights())
    fresh.optimizer.set_weights(state(model.optimizer))
    return fresh


FILES = [through_keras_file, through_weights_file, through_checkpoint]


def assert_resumes(make, point, route, folder):
    model = train(make(0), 0, point)
    resumed = train(route(model, make(1), folder), point, STEPS)
    train(model, point, STEPS)
    np.testing.assert_equal(flat_weights(resumed), flat_weights(model))
    np.testing.assert_equal(state(resumed.optimizer), state(model.optimizer))


def test_the_points_are_what_their_names_say():
    rates = [train(compiled(), 0, n).optimizer.get_lr() for n in POINTS.values()]
    swapped = 0.1 * (1 + np.cos(np.pi / 9))
    np.testing.assert_allclose(rates, [0.01, 0.055, 0.05, swapped], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("point", POINTS.values(), ids=POINTS)
@pytest.mark.parametrize("route", [*FILES, through_pickle, through_set_weights])
def test_resume(route, point, tmp_path):
    assert_resumes(lambda seed: compiled(seed=seed), point, route, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("route", FILES)
@pytest.mark.parametrize(
    "inner",
    [
        lambda: toe.IRpropMinus(),
        lambda: keras.optimizers.SGD(momentum=0.9, gradient_accumulation_steps=3),
    ],
    ids=["rprop", "accumulating"],
)
def test_resume_with_other_inner_optimizers(inner, route, tmp_path):
    assert_resumes(lambda seed: compiled(inner, seed), 8, route, tmp_path)


@pytest.mark.parametrize("route", [through_keras_file, through_checkpoint])
def test_resume_under_loss_scaling(route, tmp_path):
    def make(seed):
        model = compiled(seed=seed)
        model.compile(keras.optimizers.LossScaleOptimizer(model.optimizer), "mse")
        return model

    assert_resumes(make, 8, route, tmp_path)


def test_state_from_before_the_first_step_resets_a_used_optimizer(tmp_path):
    def make(seed):
        # Adagrad's slots do not start at zero.
        return train(compiled(keras.optimizers.Adagrad, seed), 0, 8 * seed)

    assert_resumes(make, 0, through_weights_file, tmp_path)


def test_wrapping_an_optimizer_in_use_keeps_its_state():
    weight, inner = keras.Variable(0.0), keras.optimizers.SGD(1.0, momentum=0.5)
    inner.apply([tf.constant(-4.0)], [weight])
    optimizer = pickle.loads(pickle.dumps(toe.ScheduledOptimizer(inner, ramp(3.0))))
    optimizer.apply([tf.constant(-1.0)], [weight])
    assert weight.numpy() == 4 + (0.5 * 4 + 3)


def test_loading_reaches_a_step_that_is_already_compiled(mode):
    source, target, store = Probe(), Probe(mode=mode), {}
    source.optimizer.set_scheduler(ramp(), 4)
    source.rates(2)
    target.rates(1)
    source.optimizer.save_own_variables(store)
    target.optimizer.load_own_variables(store)
    assert target.rates(3) == [3, 4, 4]


@pytest.mark.parametrize(
    ("route", "refusal"),
    [
        (through_weights_file, functools.partial(pytest.warns, UsageWarning)),
        (through_checkpoint, functools.partial(pytest.raises, ValueError)),
    ],
)
def test_state_that_needs_a_missing_schedule_is_refused(route, refusal, tmp_path):
    fresh = small_model()
    fresh.compile(toe.ScheduledOptimizer(keras.optimizers.Adam()), "mse")
    with refusal(match="Construct it with the same `scheduler`"):
        train(route(train(compiled(), 0, 1), fresh, tmp_path), 1, 2)


def test_state_of_another_inner_optimizer_is_left_out(tmp_path):
    model, fresh = train(compiled(), 0, 1), compiled(keras.optimizers.SGD)
    with pytest.warns(UsageWarning, match="state does not fit"):
        train(through_weights_file(model, fresh, tmp_path), 1, 2)


def test_set_weights_takes_all_arrays_or_none():
    optimizer = train(compiled(), 0, 1).optimizer
    before = state(optimizer)
    zeros = [np.zeros_like(array) for array in before]
    with pytest.raises(ValueError, match="one array for each"):
        optimizer.set_weights(zeros[:-1])
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.set_weights([*zeros[:-1], np.zeros(9)])
    np.testing.assert_equal(state(optimizer), before)


def test_summary_and_export_work_after_a_swap(tmp_path):
    model, lines = train(compiled(), 0, 8), []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    count = sum(array.size for array in state(model.optimizer))
    assert f"Optimizer params: {count} " in "".join(lines)
    model.export(tmp_path / "served", verbose=False)
    x, _ = small_data()
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(x), model(x), atol=1e-6)
