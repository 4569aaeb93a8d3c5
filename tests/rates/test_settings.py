"""What `ScheduledOptimizer` shows and lets users set."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode, small_data, small_model
from tests.rates.scheduling import Probe, ramp

schedules = keras.optimizers.schedules


def test_an_optimizer_by_name():
    inner = toe.ScheduledOptimizer("AdamW").inner_optimizer
    assert type(inner) is keras.optimizers.AdamW


def test_the_inner_settings_are_shown_and_set():
    inner = keras.optimizers.AdamW(weight_decay=0.01, clipvalue=3.0, use_ema=True)
    optimizer = toe.ScheduledOptimizer(inner)
    shown = optimizer.weight_decay, optimizer.clipvalue, optimizer.use_ema
    assert shown == (0.01, 3, True)
    optimizer.weight_decay, optimizer.beta_2 = 0.5, 0.75
    assert (inner.weight_decay, inner.beta_2) == (0.5, 0.75)
    weight = keras.Variable(1.0)
    optimizer.set_lr(1.0)
    optimizer.apply([tf.zeros([])], [weight])
    assert float(weight) == 0.5


def test_a_setting_that_cannot_take_effect_says_so():
    probe = Probe(mode="graph")
    probe.rates(1)
    with pytest.raises(ValueError, match="`momentum` needs variables"):
        probe.optimizer.momentum = 0.9
    with pytest.warns(toe.UsageWarning, match="keep the old `weight_decay`"):
        probe.optimizer.weight_decay = 0.1


@pytest.mark.slow
def test_ema_weights_are_swapped_in_under_loss_scaling():
    def losses(wrap):
        model, inner = small_model(), keras.optimizers.Adam(0.1, use_ema=True)
        model.compile(keras.optimizers.LossScaleOptimizer(wrap(inner)), "mse")
        data, swap = small_data(), keras.callbacks.SwapEMAWeights()
        options = {"validation_data": data, "shuffle": False}
        return model.fit(*data, 16, 2, 0, [swap], **options).history["val_loss"]

    np.testing.assert_allclose(
        losses(toe.ScheduledOptimizer), losses(lambda o: o), 1e-5
    )


def test_scheduler_period_and_count():
    schedule = ramp()
    probe = Probe(schedule, 3)
    optimizer = probe.optimizer

    def shown():
        return optimizer.scheduler, optimizer.scheduler_period, optimizer.count

    probe.rates(2)
    assert shown() == (schedule, 3, 2)
    probe.rates(1)
    assert shown() == (None, None, 0)
    optimizer.scheduler = rule = toe.ReduceOnPlateau()
    probe.rates(1)
    assert shown() == (rule, None, 1)


def test_a_loaded_scheduler_equals_the_one_that_was_swapped_in():
    optimizer = toe.ScheduledOptimizer("sgd")
    rule = toe.WarmupReduceOnPlateau(0.5, 4, patience=3, threshold_mode="rel")
    optimizer.set_scheduler(rule)
    loaded = pickle.loads(pickle.dumps(optimizer))
    assert loaded.scheduler.get_config() == rule.get_config()


def test_the_clipping_norm_can_be_set_after_tracing(mode):
    optimizer = toe.ScheduledOptimizer(keras.optimizers.SGD(1.0))
    weight = keras.Variable(0.0)
    step = in_mode(lambda: optimizer.apply([tf.constant(-8.0)], [weight]), mode)
    weights = []
    for limit in (0, 2, 0.5, 0):
        optimizer.max_grad_norm = limit
        step()
        weights.append(float(weight))
    assert np.diff([0, *weights]).tolist() == [8, 2, 0.5, 8]


def test_a_later_clipping_norm_is_saved(tmp_path):
    models = [small_model() for _ in range(3)]
    for model in models:
        model.compile(toe.ScheduledOptimizer("sgd", max_grad_norm=1), "mse")
    models[0].optimizer.max_grad_norm = 0.25
    models[0].save_weights(tmp_path / "m.weights.h5")
    models[1].load_weights(tmp_path / "m.weights.h5")
    path = tf.train.Checkpoint(o=models[0].optimizer).write(tmp_path / "checkpoint")
    tf.train.Checkpoint(o=models[2].optimizer).read(path)
    assert [model.optimizer.max_grad_norm for model in models] == [0.25] * 3


@pytest.mark.parametrize(
    "schedule",
    [
        toe.OneCycleLearningRate(0.1, 5),
        toe.LinearWarmup(schedules.CosineDecay(0.1, 3, alpha=0.1), 2),
        toe.SequentialSchedule([0.5, schedules.PolynomialDecay(0.1, 3)], [2]),
        schedules.CosineDecay(0.0, 3, alpha=0.1, warmup_target=0.1, warmup_steps=2),
        schedules.PiecewiseConstantDecay([1, 4], [0.3, 0.2, 0.1]),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_a_schedule_that_comes_to_rest_needs_no_period(schedule):
    probe = Probe()
    probe.optimizer.set_scheduler(schedule)
    expected = [float(schedule(step)) for step in range(8)]
    np.testing.assert_allclose(probe.rates(8), expected, rtol=1e-6)
    assert probe.optimizer.scheduler is None
