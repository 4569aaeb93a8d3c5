"""`least_squares` with new arguments before each iteration."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tests.problem.spies import compilations

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow
OPTIMIZERS = [toe.LevenbergMarquardt, toe.LBFGS, lambda: keras.optimizers.Adam(0.01)]


class Case:
    def __init__(self, rows=40):
        self.model, self.rows = small_model(width=12), rows
        self.numbers, self.calls = [], 0

    def misfit(self, x, y):
        self.calls += 1
        return self.model(x) - y

    def draw(self, iteration):
        self.numbers.append(iteration)
        return small_data(self.rows, iteration)

    def run(self, optimizer=None, **options):
        options = {"jit_compile": False, "resample": self.draw} | options
        return toe.least_squares(self.misfit, self.model, optimizer, **options)

    def loss_on(self, seed):
        x, y = small_data(self.rows, seed)
        return np.mean((self.model(x) - y) ** 2)


@slow
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_resumed_run_gets_the_same_numbers_and_takes_the_same_steps(make):
    whole, broken, optimizer = Case(), Case(), make()
    result = whole.run(make(), max_iterations=9)
    broken.run(optimizer, max_iterations=4, callbacks=[lambda _: None], report_every=3)
    broken.run(optimizer, max_iterations=5)
    assert whole.numbers == broken.numbers == list(range(9))
    np.testing.assert_array_equal(flat_weights(broken.model), flat_weights(whole.model))
    assert result.status == "max_iterations"
    assert result.loss == pytest.approx(whole.loss_on(8))


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=slow)])
def test_new_points_cost_no_trace_and_teach_more_than_one_set(xla, monkeypatch):
    case, traced, counts = Case(), compilations(monkeypatch), []
    draw = case.draw

    def noting(iteration):
        counts.append((case.calls, len(traced)))
        return draw(iteration)

    case.run(resample=noting, max_iterations=80, jit_compile=xla)
    assert counts[2] == counts[-1]
    fixed = Case()
    fixed.run(resample=None, args=fixed.draw(0), max_iterations=80)
    assert case.loss_on(999) < fixed.loss_on(999) / 10


@slow
@pytest.mark.parametrize("make", OPTIMIZERS[:2])
def test_only_points_that_were_not_fitted_can_meet_a_target(make):
    case = Case(rows=2)
    result = case.run(make(), target_loss=1e-3)
    assert result.success
    assert case.numbers[-1] == result.iterations
    assert result.loss == pytest.approx(case.loss_on(result.iterations))
    assert result.loss <= 1e-3


@slow
def test_a_tfp_solver_gets_new_points_too():
    case = Case()
    before = case.loss_on(2)
    result = case.run(toe.LBFGSOptimizer(), max_iterations=3)
    assert case.numbers == [0, 1, 2]
    assert result.loss == pytest.approx(case.loss_on(2))
    assert result.loss < before


def test_a_curve_follows_data_of_changing_length():
    slope = tf.Variable(0.0, dtype="float64")

    def draw(iteration):
        t = np.arange(5.0 + iteration % 3)
        return t, (2 if iteration < 5 else 3) * t + 0.1 * (-1) ** iteration

    result = toe.least_squares(
        lambda t, y: slope * t - y, slope, resample=draw, max_iterations=30
    )
    t, y = draw(29)
    assert (result.status, result.iterations) == ("max_iterations", 30)
    assert float(slope) == pytest.approx(t @ y / (t @ t), rel=1e-2)


def test_bad_points_end_the_run_at_the_weights_that_it_had():
    case, before = Case(), []

    def draw(iteration):
        before[:] = flat_weights(case.model)
        x, y = case.draw(iteration)
        return x, y * (np.nan if iteration == 3 else 1)

    result = case.run(resample=draw)
    assert (result.status, result.iterations) == ("non_finite", 3)
    assert "args[1]" in result.message
    np.testing.assert_array_equal(flat_weights(case.model), before)


@pytest.mark.parametrize(
    ("resample", "words"),
    [(3, "`resample` must"), (lambda _: np.ones(3), "must return a tuple")],
)
def test_a_bad_function_is_named(resample, words):
    with pytest.raises(TypeError, match=words):
        Case().run(resample=resample)
