"""What every schedule promises: step types, saving, and running on a GPU."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import small_model
from tests.rates.schedules.test_cyclical import inverse

COSINE = keras.optimizers.schedules.CosineDecay(0.1, 20)
SCHEDULES = {
    "cyclical": toe.CyclicalLearningRate(
        0.01, 0.1, 2.3, mode="exp_range", gamma=0.99, step_size_down=4.1, name="clr"
    ),
    "scale_fn": toe.CyclicalLearningRate(0.01, 0.1, 3, inverse),
    "triangular": toe.TriangularCyclicalLearningRate(0.01, 0.1, 3, step_size_down=5),
    "triangular2": toe.Triangular2CyclicalLearningRate(0.01, 0.1, 3),
    "exponential": toe.ExponentialCyclicalLearningRate(0.01, 0.1, 3, "cycle", 0.9),
    "one_cycle": toe.OneCycleLearningRate(0.1, 20, 0.25, "cos", 10, 100, True),
    "warmup": toe.LinearWarmup(COSINE, 3, 0.01),
    "sequential": toe.SequentialSchedule(
        [toe.LinearWarmup(0.1, 2), COSINE, toe.OneCycleLearningRate(0.1, 9)], [4, 10]
    ),
}


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return SCHEDULES[request.param]


def test_every_kind_of_step_gives_the_same_rate(schedule):
    expected = schedule(7).numpy()
    steps = [7.0, np.int8(7), np.uint32(7), np.float32(7), np.array(7), tf.constant(7)]
    steps += [tf.constant(7.0), tf.Variable(7), keras.Variable(7, dtype="int64")]
    for step in steps:
        rate = schedule(step)
        assert (rate.shape, rate.dtype, rate.numpy()) == ((), "float32", expected)


def test_steps_of_any_shape(schedule):
    steps = np.arange(12).reshape(3, 4)
    expected = [[schedule(step).numpy() for step in row] for row in steps]
    unknown = tf.function(schedule, input_signature=[tf.TensorSpec(None, tf.int64)])
    np.testing.assert_array_equal(schedule(steps), expected)
    np.testing.assert_allclose(unknown(steps), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("step", "error"),
    [(-1, ValueError), (np.nan, ValueError), (None, TypeError), ("3", TypeError)],
)
def test_bad_steps(step, error):
    with pytest.raises(error, match="`step`"):
        SCHEDULES["triangular"](step)


def test_config_and_pickle_round_trips(schedule):
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(schedule)))
    assert config["registered_name"].startswith("tf_optim_extras>")
    for copy in (
        keras.saving.deserialize_keras_object(config),
        type(schedule).from_config(schedule.get_config()),
        pickle.loads(pickle.dumps(schedule)),
    ):
        assert type(copy) is type(schedule)
        np.testing.assert_array_equal(copy(range(25)), schedule(range(25)))


def test_keras_file_round_trip(schedule, tmp_path):
    model = small_model()
    model.compile(keras.optimizers.SGD(schedule), "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(tmp_path / "model.keras")
    optimizer = keras.models.load_model(tmp_path / "model.keras").optimizer
    for step in (0, 2, 5, 13, 10**12):
        optimizer.iterations.assign(step)
        assert optimizer.learning_rate == schedule(step)
