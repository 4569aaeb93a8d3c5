import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_optim_extras.operations import scalar
from tf_optim_extras.quasi_newton import line_search
from tf_optim_extras.quasi_newton.line_search import FALLBACK, ORIGIN, WOLFE

advance = tf.function(line_search.advance, autograph=False)


def search(function, step=1.0, strict=False):
    """Run a search on `function(α) -> (value, slope)`. Return stage, α and trials."""
    value, slope = function(0.0)
    floats = map(scalar, (value, slope, step, 4 * np.finfo(float).eps * abs(value)))
    state = line_search.start(*floats, tf.constant(strict))
    for trials in range(1, line_search.MAX_TRIALS + 3):
        state, done = advance(state, *map(scalar, function(float(state.step))))
        if done:
            return int(state.stage), float(state.step), trials
    raise AssertionError("The search did not end.")


def assert_strong_wolfe(function, step):
    (value0, slope0), (value, slope) = function(0.0), function(step)
    assert value <= value0 + 1e-4 * step * slope0
    assert abs(slope) <= 0.9 * abs(slope0)


def rational(a):
    return -a / (a * a + 2), (a * a - 2) / (a * a + 2) ** 2


def quintic(a):
    a += 0.004
    return a**5 - 2 * a**4, 5 * a**4 - 8 * a**3


def valley(a, b=0.001, c=0.01):
    left, right = math.hypot(1 - a, c), math.hypot(a, b)
    p, q = math.hypot(1, b) - b, math.hypot(1, c) - c
    return p * left + q * right, -p * (1 - a) / left + q * a / right


def exponential(a):
    a = min(a, 700.0)
    return math.exp(a) - 3 * a, math.exp(a) - 3


@pytest.mark.parametrize("function", [rational, quintic, valley, exponential])
@pytest.mark.parametrize("first", [1e-3, 0.1, 10.0, 1e3])
def test_hard_lines_end_on_a_strong_wolfe_point(function, first):
    stage, step, _ = search(function, first)
    assert stage == WOLFE
    assert_strong_wolfe(function, step)


@given(
    st.floats(-8, 8),
    st.floats(-20, 20),
    st.floats(0, 0.9),
    st.floats(1, 30),
    st.sampled_from([math.nan, math.inf, None]),
)
def test_any_scale_ripple_and_domain(log_width, log_height, ripple, waves, outside):
    width, height = 10**log_width, 10**log_height

    def function(a):
        t = a / width
        if outside is not None and t > 1.5:
            return outside, outside
        value = (t - 1) ** 2 + ripple * math.sin(waves * t) / waves
        return height * value, height / width * (
            2 * t - 2 + ripple * math.cos(waves * t)
        )

    stage, step, _ = search(function)
    assert stage == WOLFE
    assert_strong_wolfe(function, step)


def test_a_good_first_trial_is_taken_and_a_parabola_needs_one_more():
    assert search(lambda a: ((a - 1) ** 2, 2 * (a - 1))) == (WOLFE, 1.0, 1)
    stage, step, trials = search(lambda a: ((a - 1e-3) ** 2, 2 * (a - 1e-3)))
    assert (stage, trials) == (WOLFE, 2)
    assert step == pytest.approx(1e-3)


def test_slopes_decide_where_rounding_hides_the_decrease():
    def function(a):
        return 1e20 + (a - 0.2) ** 2, 2 * (a - 0.2)

    stage, step, _ = search(function)
    assert stage == WOLFE
    assert step == pytest.approx(0.2)
    assert search(function, strict=True)[:2] == (ORIGIN, 0.0)


def test_a_kink_falls_back_to_the_best_decrease():
    stage, step, _ = search(lambda a: (abs(a - 0.3), math.copysign(1, a - 0.3)))
    assert stage == FALLBACK
    assert step == pytest.approx(0.3, rel=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (1 + a, -1.0),
        lambda a: (1 + a, 1.0),
        lambda a: (1.0, -1.0) if a == 0 else (math.nan, -1.0),
        lambda a: (1.0, -1.0) if a == 0 else (-math.inf, 0.0),
    ],
    ids=["wrong slope", "uphill", "nan", "minus infinity"],
)
def test_no_lower_point_ends_at_the_origin(function):
    assert search(function)[:2] == (ORIGIN, 0.0)
