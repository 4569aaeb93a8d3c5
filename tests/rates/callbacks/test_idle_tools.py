"""A tool that cannot act says so, and one that can is quiet."""

import keras
import pytest

import tf_optim_extras as toe
from tests.helpers import flat_weights
from tests.rates.callbacks import models
from tests.rates.callbacks.models import OwnOptimizer, fit
from tests.rates.scheduling import ramp

SGD = keras.optimizers.SGD
ALWAYS_CUT = {"factor": 0.5, "patience": 1, "min_delta": 1e6, "mode": "min"}


def sloped(optimizer):
    return models.sloped(optimizer, run_eagerly=True)


def with_rule(rate=1.0):
    return toe.ScheduledOptimizer(SGD(rate), toe.ReduceOnPlateau(**ALWAYS_CUT))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: toe.StepLearningRateScheduler(lambda lr, step: lr / 2),
        lambda: toe.OneCycleScheduler(0.1, cycle_momentum=False),
        lambda: toe.PlateauMonitor("own_loss"),
        toe.OptimizerLogger,
    ],
)
def test_a_callback_on_an_optimizer_that_never_steps(make):
    model, callback = OwnOptimizer(SGD()), make()
    is_monitor = isinstance(callback, toe.PlateauMonitor)
    model.compile(with_rule() if is_monitor else "sgd", run_eagerly=True)
    with pytest.warns(toe.UsageWarning, match="took no step.*callback's `optimizer`"):
        fit(model, [callback], 2)


def test_the_step_callback_acts_on_the_optimizer_that_it_is_given():
    model = OwnOptimizer(SGD(1.0))
    halve = toe.StepLearningRateScheduler(lambda lr, _: lr / 2, optimizer=model.own)
    fit(model, [halve], 1)
    assert flat_weights(model) == 1.875


def test_the_monitor_acts_on_the_optimizer_that_it_is_given_and_reports(capsys):
    model = OwnOptimizer(with_rule())
    fit(model, [toe.PlateauMonitor("own_loss", verbose=1, optimizer=model.own)])
    assert flat_weights(model) == 4 * (1 + 1 + 0.5)
    lines = capsys.readouterr().out.split("\n")[1::2]
    assert [line[:7] for line in lines] == ["Epoch 2", "Epoch 3"]
    assert lines[-1].endswith("It is now 0.25.")


@pytest.mark.parametrize("wrap", [lambda o: o, keras.optimizers.LossScaleOptimizer])
def test_a_plateau_rule_that_gets_no_metric(wrap):
    with pytest.warns(toe.UsageWarning, match="no metric.*PlateauMonitor"):
        fit(sloped(wrap(with_rule())), [], 2)


def test_a_rule_that_is_fed_between_fits_is_quiet():
    model = sloped(with_rule())
    for _ in range(3):
        model.optimizer.update(fit(model, [], 1)["loss"][0])
    assert model.optimizer.get_lr() == 0.25


def test_a_monitor_without_a_rule():
    with pytest.warns(toe.UsageWarning, match="no plateau rule"):
        fit(sloped(toe.ScheduledOptimizer("sgd")), [toe.PlateauMonitor("loss")], 1)


@pytest.mark.slow
def test_keras_plateau_callback_against_a_schedule():
    cut = keras.callbacks.ReduceLROnPlateau("loss", **ALWAYS_CUT)
    with pytest.warns(toe.UsageWarning, match=r"ReduceOnPlateau\(schedule"):
        fit(sloped(toe.ScheduledOptimizer("sgd", ramp())), [cut])
    with pytest.warns(toe.UsageWarning, match=r"ReduceOnPlateau\(schedule"):
        fit(sloped("adam"), [toe.OneCycleScheduler(0.1), cut])
    unscheduled = sloped(toe.ScheduledOptimizer(SGD(1.0)))
    fit(unscheduled, [cut])
    assert unscheduled.optimizer.get_lr() < 1
