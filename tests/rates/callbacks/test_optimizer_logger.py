import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.rates.callbacks.models import OwnOptimizer, fit, sloped
from tests.rates.scheduling import ramp

SGD = keras.optimizers.SGD
CYCLE = toe.OneCycleLearningRate(0.1, 12)


def written(folder):
    """Return `{tag: {step: value}}` from TensorBoard's files."""
    found = {}
    for record in tf.data.TFRecordDataset(list(map(str, folder.iterdir()))):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            number = tf.make_ndarray(value.tensor).item()
            found.setdefault(value.tag, {})[event.step] = number
    return found


def test_logs_all_that_the_wrapper_knows_under_loss_scaling():
    wrapper = toe.ScheduledOptimizer("adam", CYCLE, momentum=CYCLE.momentum())
    model = sloped(keras.optimizers.LossScaleOptimizer(wrapper))
    logs = fit(model, [toe.OptimizerLogger()], 2)
    np.testing.assert_allclose(logs["learning_rate"], CYCLE([4, 8]), rtol=1e-6)
    np.testing.assert_allclose(logs["momentum"], CYCLE.momentum()([4, 8]), rtol=1e-6)
    assert (logs["grad_norm"], logs["skipped_steps"]) == ([1, 1], [0, 0])


def test_a_stock_optimizer_that_the_model_holds():
    model = OwnOptimizer(keras.optimizers.Adagrad(ramp()))
    logs = fit(model, [toe.OptimizerLogger(optimizer=model.own)], 2)
    assert logs.keys() - {"loss"} == {"own_loss", "learning_rate"}
    assert logs["learning_rate"] == [5, 9]


def test_writes_every_so_many_updates_with_a_cycles_momentum(tmp_path):
    callbacks = [toe.OptimizerLogger(tmp_path, every=3), toe.OneCycleScheduler(0.1)]
    fit(sloped(SGD(momentum=0.5)), callbacks)
    found = written(tmp_path)
    for tag, schedule in [("learning_rate", CYCLE), ("momentum", CYCLE.momentum())]:
        assert found[tag] == {step: float(schedule(step)) for step in (3, 6, 9, 12)}


def test_micro_steps_are_not_written(tmp_path):
    model = sloped(SGD(gradient_accumulation_steps=3), run_eagerly=True)
    fit(model, [toe.OptimizerLogger(tmp_path)])
    assert list(written(tmp_path)["learning_rate"]) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "arguments",
    [{"log_dir": 3}, {"every": 0}, {"every": 5}, {"optimizer": toe.LBFGSOptimizer()}],
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        toe.OptimizerLogger(**arguments)
