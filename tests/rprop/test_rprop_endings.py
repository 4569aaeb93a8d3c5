"""Rprop in the drivers: it stays in the loss's domain, and knows when it is done."""

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests import hosted
from tests.fits import fits
from tests.helpers import as_constraint
from tests.mgh import PROBLEMS
from tests.solver import test_scaling

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("method", [toe.IRpropMinus, toe.IRpropPlus])
A = np.random.default_rng(0).normal(size=(20, 4)) + 0.5
B = A @ [1, -2, 0.5, 3] + np.random.default_rng(1).normal(size=20)


def misfit(x):
    residuals = A @ x - B
    return residuals @ residuals, 2 * A.T @ residuals


def test_a_step_out_of_the_domain_is_shortened():
    x, optimizer = tf.Variable(np.float64(1500)), toe.IRpropPlus()

    def loss():
        return tf.where(x > 0, x + 1 / x, np.float64(np.inf)), {"x": x}

    result = toe.minimize(loss, x, optimizer, jit_compile=True)
    assert result.success
    assert float(x) == pytest.approx(1, abs=1e-8)
    assert (result.history["x"][-1], result.history["loss"][-1]) == (x, result.loss)
    assert np.isfinite(result.history["loss"]).all()
    assert result.iterations == optimizer.iterations.numpy() < 300


@both
def test_steps_far_longer_than_the_domain(method):
    def barrier(x):
        return np.sum(1e9 * x - np.log(x)), 1e9 - 1 / x

    result, x = hosted.minimize(barrier, np.full(4, 3e-8), method())
    assert result.success
    np.testing.assert_allclose(x, 1e-9, rtol=1e-7)


@pytest.mark.parametrize(("edge", "status"), [(0, "non_finite"), (1, "stalled")])
def test_the_edge_of_the_domain_is_no_minimum(edge, status):
    def slope(x):
        return (x.sum() if x[0] >= edge else np.nan), np.ones(4)

    result, x = hosted.minimize(slope, np.full(4, float(edge)), toe.IRpropMinus())
    assert (result.status, x[0]) == (status, edge)
    assert "`bounds`" in result.message


@both
def test_bounds_give_the_solution_of_nnls(method):
    expected = scipy.optimize.nnls(A, B)[0]
    result, x = hosted.minimize(misfit, -np.ones(4), method(), limits=(0, None))
    assert result.success
    assert result.gradient_norm < 1e-6
    assert (x == 0).tolist() == (expected == 0).tolist() != [False] * 4
    np.testing.assert_allclose(x, expected, atol=1e-8)


def test_a_minimum_in_a_corner_ends_at_once():
    result, x = hosted.minimize(
        misfit, np.zeros(4), toe.IRpropMinus(), limits=(0, 0.01)
    )
    assert (result.status, result.gradient_norm) == ("converged", 0)
    assert result.iterations < 10
    np.testing.assert_array_equal(
        x, scipy.optimize.lsq_linear(A, B, (0, 0.01), "bvls").x
    )


def in_a_ball(radius):
    return {"type": "ineq", "fun": lambda x: radius**2 - x @ x}


@pytest.mark.parametrize(
    ("constraint", "for_scipy"),
    [
        (keras.constraints.NonNeg(), {"bounds": [(0, None)] * 4}),
        (lambda x: tf.clip_by_value(x, -1, 2), {"bounds": [(-1, 2)] * 4}),
        (keras.constraints.MaxNorm(100), {}),
        # The signs alone would end in the direction of (1, 1, 1, 1).
        (keras.constraints.MaxNorm(0.1), {"constraints": in_a_ball(0.1)}),
    ],
)
def test_constraints_end_at_the_constrained_minimum(constraint, for_scipy):
    x = keras.Variable(np.zeros(4), dtype="float64")
    x.constraint = as_constraint(constraint)

    def loss():
        return tf.reduce_sum((tf.linalg.matvec(A, x) - B) ** 2)

    result = toe.minimize(loss, x, toe.IRpropMinus(), jit_compile=False)
    best = scipy.optimize.minimize(
        misfit, np.zeros(4), jac=True, method="SLSQP", tol=1e-13, **for_scipy
    )
    assert result.success
    assert result.loss == pytest.approx(float(loss()), rel=1e-12)
    np.testing.assert_allclose(x, best.x, atol=1e-5)


def test_a_kink_short_of_the_minimum_is_no_success():
    def deviations(x):
        return np.abs(A @ x - B).sum(), A.T @ np.sign(A @ x - B)

    costs, rows = np.r_[np.zeros(4), np.ones(40)], np.c_[A, np.eye(20), -np.eye(20)]
    limits = [(None, None)] * 4 + [(0, None)] * 40
    best = scipy.optimize.linprog(costs, A_eq=rows, b_eq=B, bounds=limits).fun
    result, _ = hosted.minimize(deviations, np.zeros(4), toe.IRpropMinus())
    assert not result.success or result.loss < best + 1e-9


@pytest.mark.parametrize(
    "options",
    [{"weight_decay": 1e-9}, {"use_ema": True}, {"learning_rate": lambda: 0.0}],
)
def test_weights_that_are_not_meant_to_reach_the_minimum_are_left_to_rprop(options):
    optimizer = toe.IRpropMinus(**options)
    result, _ = hosted.minimize(misfit, np.ones(4), optimizer, max_iterations=300)
    assert (result.status, result.iterations) == ("max_iterations", 300)
    assert result.evaluations < 310


def test_the_end_is_the_same_after_pauses_and_new_data_is_followed():
    whole, expected = hosted.minimize(misfit, np.ones(4), toe.IRpropPlus())
    options = {"callbacks": [id], "report_every": 35}
    watched, _ = hosted.minimize(misfit, np.ones(4), toe.IRpropPlus(), **options)
    assert (watched.status, watched.history) == ("converged", whole.history)

    optimizer, pause = toe.IRpropPlus(), whole.iterations - 3
    _, x = hosted.minimize(misfit, np.ones(4), optimizer, max_iterations=pause)
    result, x = hosted.minimize(misfit, x, optimizer)
    assert (result.status, result.iterations) == ("converged", 3)
    np.testing.assert_array_equal(x, expected)

    result, x = hosted.minimize(lambda x: misfit(x - 1), x, optimizer)
    assert result.success
    np.testing.assert_allclose(x, expected + 1, atol=1e-8)


def test_two_replicas_converge_together(strategy, float64):
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(1, None, False)]
        )
        model.compile(toe.IRpropMinus(), "mse")
    kernel = model.layers[0].kernel
    assert toe.fit_full_batch(model, A, B[:, None], bounds=[(kernel, 0, None)]).success
    for copy in strategy.experimental_local_results(kernel.value):
        np.testing.assert_allclose(copy[:, 0], scipy.optimize.nnls(A, B)[0], atol=1e-7)


@pytest.mark.parametrize(
    ("method", "dtype"), [(toe.IRpropMinus, "float32"), (toe.IRpropPlus, "float64")]
)
def test_success_is_true_in_any_units(method, dtype):
    problems = [each for each in [*PROBLEMS, *fits()] if len(each.start) == 4][::2]
    runs = [test_scaling.run(problem, method(), dtype, seed=0) for problem in problems]
    assert not [run for run in runs if run.false_claim]
    assert sum(run.result.success for run in runs) >= 2
