import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_optim_extras as toe
from tests.helpers import in_mode

# Arguments, and the rates that OneCycleLR of torch 2.13 gave for them.
# fmt: off
RECORDED = [
    ((0.1, 7, 0.3, "cos", 25.0, 10000.0, False),
     [0.004, 0.0980556627335, 0.091904437627, 0.0672683836481, 0.035773877574,
      0.00992967918933, 4e-07]),
    ((0.1, 7, 0.3, "linear", 10.0, 100.0, False),
     [0.01, 0.0918181818182, 0.0816510204082, 0.0612632653061, 0.0408755102041,
      0.020487755102, 0.0001]),
    ((1.0, 8, 0.35, "cos", 4.0, 10.0, True),
     [0.25, 0.690118066625, 0.977384732795, 0.4375, 0.242403125808, 0.168287086383,
      0.0697036034073, 0.025]),
    ((1.0, 6, 0.7, "linear", 4.0, 10.0, True),
     [0.25, 0.484375, 0.71875, 0.953125, 0.8125, 0.578125]),
    ((1.0, 4, 0.0, "cos", 4.0, 10.0, False),
     [0.857214555828, 0.5125, 0.167785444172, 0.025]),
    ((1.0, 4, 1.0, "cos", 4.0, 10.0, False),
     [0.25, 0.4375, 0.8125, 1.0]),
]
# fmt: on


@pytest.mark.parametrize(("arguments", "expected"), RECORDED)
def test_gives_torchs_rates_and_holds_the_last(arguments, expected, float64, mode):
    schedule = in_mode(toe.OneCycleLearningRate(*arguments), mode)
    steps = tf.constant([*range(len(expected) + 1), 10**12], tf.int64)
    np.testing.assert_allclose(
        schedule(steps), expected + 2 * expected[-1:], rtol=1e-11
    )


@given(
    total=st.integers(2, 300),
    pct_start=st.floats(0, 1),
    strategy=st.sampled_from(["cos", "LINEAR"]),
    three_phase=st.booleans(),
)
def test_rises_then_falls_within_its_limits(total, pct_start, strategy, three_phase):
    schedule = toe.OneCycleLearningRate(
        1, total, pct_start, strategy, 8, 4, three_phase
    )
    rates = schedule(np.arange(total + 3)).numpy()
    peak = rates.argmax()
    assert np.all(np.diff(rates[: peak + 1]) >= 0)
    assert np.all(np.diff(rates[peak:]) <= 0)
    assert 1 / 32 <= rates.min() <= rates.max() <= 1


def test_a_rise_of_no_length_starts_at_the_peak():
    rates = toe.OneCycleLearningRate(1, 5, 0.2, "linear", 1, 5)(range(5))
    np.testing.assert_allclose(rates, [1, 0.8, 0.6, 0.4, 0.2], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("maximal_learning_rate", 0),
        ("total_steps", 0),
        ("total_steps", 2.5),
        ("pct_start", 30),
        ("anneal_strategy", "cosine"),
        ("div_factor", 0.5),
        ("final_div_factor", 1e-4),
        ("three_phase", "no"),
    ],
)
def test_bad_arguments(name, value):
    good = {"maximal_learning_rate": 0.1, "total_steps": 10}
    with pytest.raises(ValueError, match=f"`{name}`"):
        toe.OneCycleLearningRate(**good | {name: value})
