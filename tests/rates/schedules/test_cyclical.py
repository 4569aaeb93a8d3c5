import copy
import functools
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_optim_extras as toe
from tests.helpers import compile_options, in_mode, small_model
from tests.rates.schedules.reference import cyclical, power

STEPS = [*range(30), 2**24 + 1, 2**31 + 5, 10**12 - 1, 10**12]
SLOW = 1 - 1e-12
ROUNDING = {"float32": 6e-8, "float64": 1e-13}


@keras.saving.register_keras_serializable(package="tests")
def inverse(z):
    return 1 / z


CASES = {
    "triangular": (
        toe.TriangularCyclicalLearningRate,
        lambda c, t: 1,
    ),
    "triangular2": (
        toe.Triangular2CyclicalLearningRate,
        lambda c, t: power(2, 1 - c),
    ),
    "triangular2 by step": (
        functools.partial(toe.Triangular2CyclicalLearningRate, scale_mode="Iterations"),
        lambda c, t: power(2, 1 - t),
    ),
    "exponential": (
        functools.partial(toe.ExponentialCyclicalLearningRate, gamma=SLOW),
        lambda c, t: power(SLOW, t),
    ),
    "exponential by cycle": (
        functools.partial(
            toe.ExponentialCyclicalLearningRate, gamma=0.9, scale_mode="cycle"
        ),
        lambda c, t: power(0.9, c),
    ),
    "exp_range": (
        functools.partial(toe.CyclicalLearningRate, mode="EXP_RANGE", gamma=SLOW),
        lambda c, t: power(SLOW, t),
    ),
    "scale_fn": (
        functools.partial(toe.CyclicalLearningRate, scale_fn=inverse),
        lambda c, t: power(c, -1),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("floatx", ROUNDING)
def test_follows_the_formula(case, floatx, mode):
    keras.config.set_floatx(floatx)
    make, scale = CASES[case]
    shapes = [(4, None), (2.3, None), (3, 7), (2.3, 4.1)]
    schedules = [make(1e-3, 0.1, up, step_size_down=down) for up, down in shapes]
    run = in_mode(lambda steps: [schedule(steps) for schedule in schedules], mode)
    for shape, rates in zip(shapes, run(tf.constant(STEPS, tf.int64)), strict=True):
        expected = [cyclical(t, 1e-3, 0.1, *shape, scale) for t in STEPS]
        assert rates.dtype == floatx
        np.testing.assert_allclose(rates.numpy(), expected, rtol=ROUNDING[floatx])


@given(
    step=st.integers(0, 10**12),
    up=st.floats(0.5, 1e6),
    down=st.none() | st.floats(0.5, 1e6),
    low=st.floats(1e-6, 1.0),
    ratio=st.floats(1.0, 1e4),
)
def test_is_right_to_float32_rounding_anywhere(step, up, down, low, ratio):
    high = low * ratio
    rate = float(toe.CyclicalLearningRate(low, high, up, step_size_down=down)(step))
    assert rate == pytest.approx(cyclical(step, low, high, up, down), rel=6.1e-8, abs=0)
    assert np.float32(low) <= rate <= np.float32(high)


@given(step=st.integers(0, 10**9), up=st.integers(1, 999), down=st.integers(1, 999))
def test_triangular_is_periodic(step, up, down):
    schedule = toe.TriangularCyclicalLearningRate(0, 1, up, step_size_down=down)
    assert schedule(step) == schedule(step + 1000 * (up + down))


@pytest.mark.parametrize("cycle", [32, 33, 65, 1000, 10_000])
def test_triangular2_in_late_cycles(cycle, float64, mode):
    schedule = in_mode(toe.Triangular2CyclicalLearningRate(0.0, 1.0, 5), mode)
    peak = tf.constant(10 * (cycle - 1) + 5, tf.int32)
    assert float(schedule(peak)) == pytest.approx(2.0 ** (1 - cycle), rel=1e-13, abs=0)


def test_fit_applies_the_rates(mode):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    schedule = toe.Triangular2CyclicalLearningRate(0.01, 0.1, 2)
    # The bias's gradient is 1, so it moves by the sum of the rates.
    model.compile(
        keras.optimizers.SGD(schedule), lambda _, out: out, **compile_options(mode)
    )
    model.fit(np.zeros((7, 1)), np.zeros((7, 1)), batch_size=1, verbose=0)
    rates = [cyclical(t, 0.01, 0.1, 2, None, CASES["triangular2"][1]) for t in range(7)]
    np.testing.assert_allclose(model.get_weights()[1], -sum(rates), rtol=1e-6)


@pytest.mark.parametrize(
    "scale_fn",
    [
        lambda z: 0.9**z,
        lambda z: tf.constant(0.9) ** z,
        lambda z: tf.pow(0.9, z),
        lambda z: keras.ops.power(0.9, z),
    ],
)
def test_scale_fn_may_use_float32_tensors(scale_fn, mode):
    schedule = in_mode(toe.CyclicalLearningRate(0.0, 1.0, 2, scale_fn), mode)
    np.testing.assert_allclose(schedule(tf.constant([2, 6])), [0.9, 0.81], rtol=1e-6)


def test_scale_fn_may_return_a_python_number(float64):
    assert float(toe.CyclicalLearningRate(0.0, 1.0, 2, lambda z: 0.1)(2)) == 0.1
    assert float(toe.CyclicalLearningRate(0.0, 1.0, 2, lambda z: 1)(2)) == 1


def save_with(scale_fn, path):
    model = small_model()
    schedule = toe.CyclicalLearningRate(0.0, 1.0, 2, scale_fn)
    model.compile(keras.optimizers.SGD(schedule), "mse")
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(6)
    model.save(path)


def test_unregistered_scale_fn_loads_with_custom_objects(tmp_path):
    def eighth(z):
        return z / 8

    save_with(eighth, tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras", {"eighth": eighth})
    assert float(model.optimizer.learning_rate) == 0.25


def test_plain_lambda_loads_outside_safe_mode_only(tmp_path):
    with pytest.warns(UserWarning, match="lambda"):
        save_with(lambda z: 1 / z, tmp_path / "m.keras")
    with pytest.raises(ValueError, match="safe_mode"):
        keras.models.load_model(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras", safe_mode=False)
    assert float(model.optimizer.learning_rate) == 0.5


@pytest.mark.parametrize("scale_fn", [lambda z: tf.exp(-z), functools.partial(inverse)])
def test_saving_an_unsaveable_scale_fn_says_what_to_do(scale_fn, tmp_path):
    with pytest.raises(ValueError, match=r"scale_fn.*register_keras_serializable"):
        save_with(scale_fn, tmp_path / "m.keras")


def test_ordinary_spellings_of_numbers():
    schedule = toe.CyclicalLearningRate(0, np.float32(1), tf.constant(4))
    assert float(schedule(1)) == 0.25


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"initial_learning_rate": -1}, ValueError, "initial_learning_rate"),
        ({"initial_learning_rate": 2}, ValueError, "must be at least"),
        ({"maximal_learning_rate": np.nan}, ValueError, "maximal_learning_rate"),
        ({"step_size": 0}, ValueError, "step_size"),
        ({"step_size": "4"}, TypeError, "step_size"),
        ({"step_size_down": -1}, ValueError, "step_size_down"),
        ({"mode": "sine"}, ValueError, "'triangular2'"),
        ({"scale_mode": "epoch"}, ValueError, "'iterations'"),
        ({"mode": "exp_range", "gamma": 1.1}, ValueError, "gamma"),
        ({"gamma": 0.9}, ValueError, "exp_range"),
        ({"mode": "triangular2", "scale_fn": inverse}, ValueError, "not both"),
        ({"scale_fn": "triangular2"}, TypeError, "scale_fn"),
        ({"scale_fn": lambda z: -z}, ValueError, "scale_fn"),
        ({"scale_fn": lambda z: None}, ValueError, "scale_fn"),
        ({"name": "my schedule"}, ValueError, "name"),
    ],
)
def test_bad_arguments(arguments, error, text):
    good = {"initial_learning_rate": 0.1, "maximal_learning_rate": 1, "step_size": 4}
    with pytest.raises(error, match=text):
        toe.CyclicalLearningRate(**good | arguments)


def through_config(schedule):
    return type(schedule).from_config(copy.deepcopy(schedule.get_config()))


def through_keras(schedule):
    schedules = keras.optimizers.schedules
    return schedules.deserialize(schedules.serialize(schedule))


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("route", [through_config, through_keras, copy.deepcopy])
def test_a_plain_scale_fn_survives_within_a_process(route):
    def eighth(z):
        return z / 8

    for scale_fn in (eighth, lambda z: z / 8):
        schedule = toe.CyclicalLearningRate(0.0, 1.0, 2, scale_fn)
        assert route(schedule)(6) == route(toe.LinearWarmup(schedule, 1))(7) == 0.25


def test_an_unsaveable_scale_fn_survives_a_config():
    schedule = toe.CyclicalLearningRate(0.0, 1.0, 2, lambda z: tf.square(z) / 16)
    assert through_config(toe.ScheduledOptimizer("sgd", schedule)).scheduler(6) == 0.25


def test_a_written_config_does_not_bring_the_function():
    def eighth(z):
        return z / 8

    config = toe.CyclicalLearningRate(0.0, 1.0, 2, eighth).get_config()
    for read in (json.loads(json.dumps(config)), pickle.loads(pickle.dumps(config))):
        with pytest.raises((TypeError, ValueError), match="eighth"):
            toe.CyclicalLearningRate.from_config(read)
