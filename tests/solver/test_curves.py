"""Generated curve fits in random units, beside SciPy. See `tests.curves`."""

import collections

import numpy as np
import pytest

import tf_optim_extras as toe
from tests import curves

pytestmark = pytest.mark.slow

#: For each dtype, the decades of the units, and the decrease that is clear.
LIMITS = {"float64": (12, 1e-6), "float32": (5, 1e-2)}
# Few curves, so that a sample needs few traces.
SAMPLED = curves.decay, curves.gaussian, curves.hill


def problems(count, whole, decades):
    drawn = [curves.draw(seed, decades) for seed in range(count if whole else 128)]
    drawn = [each for each in drawn if whole or each.curve.function in SAMPLED]
    return sorted(drawn, key=lambda each: each.curve.function.__name__)


@pytest.mark.parametrize(
    ("method", "dtype", "count", "peer"),
    [
        (toe.LevenbergMarquardt, "float64", 1000, "least_squares"),
        (toe.LevenbergMarquardt, "float32", 256, "least_squares"),
        (toe.LBFGS, "float64", 256, "minimize"),
    ],
)
def test_no_false_success_and_more_solved_than_by_scipy(
    method, dtype, count, peer, whole
):
    (decades, slack), false = LIMITS[dtype], []
    ours, theirs = collections.Counter(), collections.Counter()
    for problem in problems(count, whole, decades):
        result, p = curves.by_us(problem, method(), dtype)
        end = curves.judged(problem, p, result.success, slack)
        other = curves.judged(problem, *curves.by_scipy(problem, peer), slack)
        ours.update([result.status, *["solved"] * (end.solved and end.claimed)])
        theirs.update(solved=other.solved, false=other.false)
        false += [problem.seed] * end.false
        assert problem.kind != "good" or (end.solved and end.claimed), problem.seed
    print(f"{method.__name__} in {dtype}: {dict(ours)}. {peer}: {dict(theirs)}")
    assert not false
    assert ours["solved"] > theirs["solved"]


@pytest.mark.parametrize(
    "method", [toe.LBFGS, toe.BFGS, toe.IRpropMinus, toe.LBFGSOptimizer]
)
def test_units_change_neither_the_status_nor_the_answer(method):
    plain = curves.draw(0, decades=0)
    best = curves.by_us(plain)[1]
    for of_x, of_y in [(1, 1), (1e-12, 1e12), (1e9, 1e-12), (1e12, 1e6)]:
        units = np.array([of_y, of_x, of_y])
        problem = plain._replace(
            x=plain.x * of_x, y=plain.y * of_y, start=plain.start * units
        )
        result, p = curves.by_us(problem, method(), max_iterations=1000)
        assert result.success, (units, result)
        np.testing.assert_allclose(p / units, best, rtol=1e-6)


def test_what_was_learned_on_another_problem_ends_no_run_early():
    for optimizer in (toe.LBFGS(), toe.SSBroyden(), toe.LevenbergMarquardt()):
        for seed in range(0, 64 * 6, 64):
            problem = curves.draw(seed)
            result, p = curves.by_us(problem, optimizer)
            assert curves.judged(problem, p, result.success) == (True, True, False)


def test_a_decay_that_ran_off_towards_a_line_is_brought_back():
    problem = curves.draw(352)
    result, p = curves.by_us(problem, toe.LevenbergMarquardt())
    assert curves.judged(problem, p, result.success) == (True, True, False)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [
        pytest.param(184, "float32", id="derivatives that underflow"),
        pytest.param(49, "float64", id="a valley that rounding curves"),
        pytest.param(494, "float64", id="two terms that cancel"),
        pytest.param(1393, "float32", id="a valley beside a saddle"),
        pytest.param(1577, "float64", id="one row on the edge of a step"),
        pytest.param(1830, "float64", id="a step between two rows"),
    ],
)
def test_rounding_does_not_pass_for_a_minimum(seed, dtype):
    decades, slack = LIMITS[dtype]
    problem = curves.draw(seed, decades)
    result, p = curves.by_us(problem, toe.LevenbergMarquardt(), dtype)
    assert not curves.judged(problem, p, result.success, slack).false
