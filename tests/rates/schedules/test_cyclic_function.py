import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode
from tests.rates.schedules.reference import cyclical, power

SCALES = {
    "triangular": lambda c, t: 1,
    "Triangular2": lambda c, t: power(2, 1 - c),
    "exp_range": lambda c, t: power(0.99994, t),
}


@pytest.mark.parametrize("policy", SCALES)
def test_follows_the_formula(policy, mode):
    step = tf.Variable(0, dtype=tf.int64)

    def make():
        return toe.cyclic_learning_rate(step, mode=policy)

    rate = make() if mode == "eager" else in_mode(make, mode)
    for t in (0, 7, 20, 61, 2**24 + 1, 10**12 + 3):
        step.assign(t)
        expected = cyclical(t, 0.01, 0.1, 20, None, SCALES[policy])
        np.testing.assert_allclose(float(rate()), expected, rtol=6e-8)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: 0.5, "float32"),
        (lambda: 0, "float32"),
        (lambda: np.float64(0.5), "float64"),
        (lambda: tf.constant(0.5, tf.float64), "float64"),
        (lambda: tf.constant(0.5, tf.float16), "float16"),
    ],
)
def test_has_the_dtype_of_learning_rate(make, dtype):
    def call():
        return toe.cyclic_learning_rate(20, make(), 1.0)

    for rate in (call()(), tf.function(call)()):
        assert (rate.dtype, float(rate)) == (dtype, 1.0)


def test_settings_may_be_arguments_of_a_graph():
    traced = tf.function(lambda *a: toe.cyclic_learning_rate(*a, mode="exp_range"))
    rate = traced(*(tf.constant(v, tf.float64) for v in (3, 0.01, 0.1, 4, 0.5)))
    np.testing.assert_allclose(rate, 0.01 + 0.09 * 0.75 / 8, rtol=1e-15)


def test_keras_accepts_the_function_as_a_rate(mode):
    step, weight = tf.Variable(0), keras.Variable(0.0)
    optimizer = keras.optimizers.SGD(toe.cyclic_learning_rate(step, 1, 3, 2))
    optimizer.build([weight])

    def train():
        optimizer.apply([tf.constant(-1.0)], [weight])
        step.assign_add(1)

    train = in_mode(train, mode)
    for _ in range(4):
        train()
    assert float(weight) == 1 + 2 + 3 + 2


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"global_step": None}, ValueError, r"fit.*CyclicalLearningRate"),
        ({"global_step": "0"}, TypeError, "global_step"),
        ({"max_lr": 0.001}, ValueError, "`max_lr` must be at least `learning_rate`"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate"),
        ({"step_size": 0}, ValueError, "step_size"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"mode": "sine"}, ValueError, "mode"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        toe.cyclic_learning_rate(**{"global_step": 0} | arguments)
