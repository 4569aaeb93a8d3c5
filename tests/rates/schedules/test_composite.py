import bisect
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_optim_extras as toe
from tests.helpers import in_mode

schedules = keras.optimizers.schedules


class Reciprocal(schedules.LearningRateSchedule):
    """Takes only a scalar, and branches in Python."""

    def __call__(self, step):
        if step < 1:
            return tf.constant(2.0, tf.float64)
        return 1 / tf.cast(step, tf.float64)


def test_warmup_then_a_keras_schedule(mode):
    schedule = in_mode(toe.LinearWarmup(schedules.CosineDecay(0.1, 8), 4, 0.02), mode)
    after = 0.05 * (1 + np.cos(np.pi * np.minimum(np.arange(12), 8) / 8))
    expected = [0.02, 0.04, 0.06, 0.08, *after]
    np.testing.assert_allclose(schedule(tf.range(16)), expected, rtol=2e-6, atol=1e-9)
    np.testing.assert_allclose(schedule(tf.constant(6)), expected[6], rtol=1e-6)


def test_nested_parts_start_at_their_own_step_zero(float64, mode):
    cycle = toe.TriangularCyclicalLearningRate(0.1, 0.3, 2)
    inner = toe.SequentialSchedule([cycle, Reciprocal()], [3])
    outer = toe.SequentialSchedule([0.7, toe.LinearWarmup(inner, 2)], [10**12])
    steps = tf.constant(10**12 - 1 + np.arange(10))
    expected = [0.7, 0, 0.05, 0.1, 0.2, 0.3, 2, 1, 1 / 2, 1 / 3]
    np.testing.assert_allclose(in_mode(outer, mode)(steps), expected, rtol=1e-15)


def test_a_long_vector_through_a_scalar_schedule(float64):
    rates = toe.LinearWarmup(Reciprocal(), 0)(np.arange(1, 5000))
    np.testing.assert_allclose(rates, 1 / np.arange(1, 5000), rtol=1e-15)


def test_a_part_is_never_called_outside_its_steps():
    class Table(schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.gather([0.5, 0.25], step)

    rates = toe.SequentialSchedule([1, Table(), 2], [2, 4])(range(6))
    np.testing.assert_array_equal(rates, [1, 1, 0.5, 0.25, 2, 2])


def test_a_subclass_that_overrides_call_is_respected():
    class Doubled(toe.LinearWarmup):
        def __call__(self, step):
            return 2 * super().__call__(step)

    assert float(toe.SequentialSchedule([Doubled(1.0, 0)], [])(0)) == 2


@given(lengths=st.lists(st.integers(1, 9), max_size=5), step=st.integers(0, 50))
def test_sequence_picks_the_part_and_its_own_step(lengths, step):
    boundaries = list(itertools.accumulate(lengths))
    # Part i gives 100 i + its own step.
    parts = [
        toe.LinearWarmup(100 * i + 64, 64, 100 * i) for i in range(len(lengths) + 1)
    ]
    i = bisect.bisect_right(boundaries, step)
    rate = toe.SequentialSchedule(parts, np.array(boundaries))(step)
    assert float(rate) == 100 * i + step - [0, *boundaries][i]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: toe.LinearWarmup(-0.1, 3), ValueError, "`schedule`"),
        (lambda: toe.LinearWarmup(lambda t: 0.1, 3), TypeError, "LearningRateSchedule"),
        (lambda: toe.LinearWarmup(0.1, -1), ValueError, "warmup_steps"),
        (lambda: toe.LinearWarmup(0.1, 0.1), ValueError, "warmup_steps"),
        (lambda: toe.LinearWarmup(0.1, 3, np.inf), ValueError, "initial_learning_rate"),
        (lambda: toe.SequentialSchedule([], []), ValueError, "one more"),
        (lambda: toe.SequentialSchedule([1, 2], [3, 4]), ValueError, "one more"),
        (lambda: toe.SequentialSchedule([1, 2, 3], [4, 4]), ValueError, "increase"),
        (lambda: toe.SequentialSchedule([1, 2], [0]), ValueError, r"boundaries\[0\]"),
        (lambda: toe.SequentialSchedule([1, 2], 3), TypeError, "must be a list"),
        (lambda: toe.SequentialSchedule([1, None], [3]), TypeError, r"schedules\[1\]"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()
