"""A TFP solver says "converged" only at a minimum, however the unknowns are scaled.

Most problems here have four unknowns, so that they share their traces.
"""

import functools

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf

import tf_optim_extras as toe
from tests import hosted
from tests.fits import fits
from tests.mgh import PROBLEMS
from tests.solver.test_scaling import run
from tests.tfp.problems import MODES, SOLVERS, START

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
COLUMNS = np.c_[
    np.ones(300),
    RNG.uniform(17, 80, 300),
    RNG.lognormal(12, 0.5, 300),
    RNG.normal(4e-4, 1e-4, 300),
]
LABELS = RNG.logistic(COLUMNS @ [-6, 0.04, 5e-7, 1e4]) > 0
INPUTS = np.c_[np.ones(100), RNG.normal(size=(100, 3))]
GROWTH = np.exp(INPUTS.sum(1)) + RNG.normal(size=100)


@pytest.fixture(params=list(SOLVERS))
def make(request):
    return SOLVERS[request.param]


@functools.cache
def problems():
    return [problem for problem in (*PROBLEMS, *fits()) if len(problem.start) == 4]


def logistic(w):
    z = tf.linalg.matvec(tf.constant(COLUMNS, w.dtype), w)
    return tf.reduce_mean(tf.nn.softplus(z) - tf.cast(LABELS, w.dtype) * z)


def lowest_logistic():
    """By Newton's method, to which the scales mean nothing."""
    w = np.zeros(4)
    for _ in range(20):
        p = scipy.special.expit(COLUMNS @ w)
        hessian = COLUMNS.T * (p * (1 - p)) @ COLUMNS
        w -= np.linalg.solve(hessian, COLUMNS.T @ (p - LABELS))
    return float(logistic(tf.constant(w)))


def exponential(w):
    return tf.reduce_sum((tf.exp(tf.linalg.matvec(INPUTS, w)) - GROWTH) ** 2)


def solve(loss, start, solver, dtype="float64", **options):
    function = hosted.value_and_gradient(loss, 4, dtype)
    return hosted.minimize(function, start, solver, dtype, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_no_success_where_a_well_scaled_restart_gains(make, dtype):
    runs = [run(problem, make(), dtype, seed=0) for problem in problems()]
    assert not [found.name for found in runs if found.false_claim]
    assert sum(found.solved and found.result.success for found in runs) >= len(runs) - 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_raw_columns_are_solved(make, dtype):
    result, _ = solve(logistic, np.zeros(4), make(200), dtype)
    assert result.success
    assert result.loss == pytest.approx(lowest_logistic(), rel=1e-6)


def test_a_short_step_is_refuted_unless_its_tolerance_was_chosen():
    best = lowest_logistic()
    for tolerance in (1e-8, 1e-10):
        result, _ = solve(logistic, np.zeros(4), toe.LBFGSOptimizer(200, tolerance))
        assert result.loss == pytest.approx(best)
    for arguments in [(1e-8, {"x_tolerance": 1e-6}), (1e-6, {})]:
        result, _ = solve(logistic, np.zeros(4), toe.LBFGSOptimizer(200, *arguments))
        assert result.success
        assert "`x_tolerance` of 1e-06" in result.message
        assert result.loss > best + 0.01


def test_a_steep_start_is_no_minimum(make):
    best = scipy.optimize.least_squares(lambda w: np.exp(INPUTS @ w) - GROWTH, [1] * 4)
    for start in (5.0, 10.0):
        result, _ = solve(exponential, np.full(4, start), make(500))
        assert result.success
        assert result.loss == pytest.approx(2 * best.cost)


def test_a_true_claim_costs_no_iteration_and_few_evaluations(make):
    def loss(x):
        return 1e6 * tf.reduce_sum(tf.exp(x) - [2.0, 3.0, 5.0, 7.0] * x)

    named = dict.fromkeys(["x_tolerance", "f_relative_tolerance"], 1e-8)
    plain, _ = solve(loss, np.ones(4), make(50, 1e-8, named))
    result, x = solve(loss, np.ones(4), make(plain.iterations))
    assert (result.status, result.iterations) == ("converged", plain.iterations)
    assert result.history["loss"][:-1] == plain.history["loss"][:-1]
    assert result.history["loss"][-1] == result.loss <= plain.loss
    assert plain.evaluations < result.evaluations <= plain.evaluations + 60
    np.testing.assert_allclose(x, np.log([2, 3, 5, 7]), rtol=1e-6)


def test_a_pole_is_a_stall(make):
    t = np.arange(100.0)
    y = np.random.default_rng(0).normal(5 * t + 2, 3 * t + 4)

    def loss(p):
        sigma = p[2] + p[3] * t
        misfit = (y - p[0] - p[1] * t) / sigma
        return tf.reduce_sum(tf.math.log(sigma) + misfit**2 / 2)

    # The line can pass through the first point, whose sigma then shrinks to 0.
    result, x = solve(loss, [y[0], 5, 1e-3, 3], make(500))
    assert x[2] < 1e-6
    assert result.status == "stalled"
    assert "pole" in result.message


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_kink_short_of_the_minimum_is_no_success(make, dtype):
    def loss(x):  # Its minimum is 1, at the end of a curved crease.
        crease = tf.abs(x[1:] - 2 * x[:-1] ** 2 + 1)
        return 1 + (x[0] - 1) ** 2 / 4 + tf.reduce_sum(crease)

    result, _ = solve(loss, [-0.7, 0.3, 0.2, 0.4], make(300), dtype)
    assert result.loss > 1.01
    assert result.status == "stalled"
    assert "kink" in result.message


@pytest.mark.parametrize("jit_compile", [False, True])
def test_inside_a_tf_function(jit_compile):
    w, solver = tf.Variable(np.zeros(4)), toe.LBFGSOptimizer(200)
    tf.function(lambda: solver.minimize(logistic, w), jit_compile=jit_compile)()
    assert solver.result.success
    assert solver.result.loss == pytest.approx(lowest_logistic())
    assert solver.result.history["loss"][-1] == pytest.approx(float(logistic(w)))


def test_a_run_stops_at_the_first_iterate_within_the_target(make):
    whole, _ = solve(exponential, np.zeros(4), make())
    target = np.mean(whole.history["loss"][2:4])
    result, x = solve(exponential, np.zeros(4), make(), target_loss=target)
    assert (result.status, result.iterations) == ("converged", 4)
    assert "target" in result.message
    assert exponential(x) == result.loss == whole.history["loss"][3]


def test_tfps_own_stopping_condition_does_not_end_a_refuted_run():
    import tensorflow_probability as tfp

    x = tf.Variable(np.array(START) * 1e-9)
    kwargs = {"stopping_condition": tfp.optimizer.converged_all}
    solver = toe.BFGSOptimizer(100, 1e-8, kwargs, **MODES["eager"])
    solver.minimize(lambda x: tf.reduce_sum(tf.cosh(1e9 * x - 2)), x)
    assert solver.result.success
    np.testing.assert_allclose(x, 2e-9, rtol=1e-4)


def test_tfp_refusing_its_arguments_is_a_step_too_long():
    import tensorflow_probability as tfp

    seen = np.random.default_rng(0).normal(0.1, 0.02, 50)

    def likelihood(p):
        normal = tfp.distributions.Normal(p[0], p[1], validate_args=True)
        return -tf.reduce_sum(normal.log_prob(seen))

    p, solver = tf.Variable(np.array([0, 0.6])), toe.BFGSOptimizer()
    solver.minimize(likelihood, p)
    assert solver.result.success
    np.testing.assert_allclose(p, [seen.mean(), seen.std()], rtol=1e-6)


def test_the_users_own_error_says_that_it_came_from_a_trial_point(make):
    def loss(x):
        tf.debugging.assert_less(x, 2.0, "my own limit")
        return (x - 9) ** 2

    x = tf.Variable(0.0)
    with pytest.raises(tf.errors.OpError, match=r"(?s)my own limit.*trial point"):
        make(**MODES["eager"]).minimize(loss, x)
    assert 0 <= float(x) < 2
