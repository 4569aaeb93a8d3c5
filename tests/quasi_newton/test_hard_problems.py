"""The engine on published problems beside SciPy, and on awkward losses."""

import re

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests import hosted
from tests.mgh import PROBLEMS

pytestmark = pytest.mark.slow

METHODS = [toe.LBFGS, toe.BFGS, toe.SSBFGS, toe.SSBroyden]
# One curvature model of each kind. They share all else with the other two.
KINDS = [toe.LBFGS, toe.SSBroyden]


def solve(loss, start, optimizer, dtype="float64", **options):
    x = tf.Variable(np.array(start, dtype))
    options.setdefault("jit_compile", False)
    return toe.minimize(lambda: loss(x), x, optimizer, **options), x.numpy()


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def scipy_run(function, start, method, **options):
    with np.errstate(all="ignore"):
        result = scipy.optimize.minimize(
            function,
            start,
            jac=True,
            method=method,
            options={"gtol": 1e-8, "maxiter": 2000, **options},
        )
    return result.fun, result.nfev


@pytest.mark.parametrize(
    ("problem", "method"),
    list(zip(PROBLEMS[1::6], METHODS * 2, strict=False)),
    ids=lambda p: getattr(p, "name", None),
)
def test_more_garbow_hillstrom_under_xla(problem, method):
    options = {"jit_compile": True, "max_iterations": 2000}
    result, _ = solve(problem.loss, problem.start, method(), **options)
    assert result.success
    assert min(abs(result.loss - best) - 1e-4 * best for best in problem.minima) <= 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_more_garbow_hillstrom_beside_scipy(method):
    solved, evaluations = [], []
    for problem in PROBLEMS:
        start = problem.start
        function = hosted.value_and_gradient(problem.loss, len(start), "float64")
        if method is toe.LBFGS:
            # That history is our default.
            peer = scipy_run(function, start, "L-BFGS-B", ftol=0, maxcor=100)
        else:
            peer = scipy_run(function, start, "BFGS")
        optimizer = method(tolerance=1e-8)
        ours, _ = hosted.minimize(function, start, optimizer, max_iterations=2000)
        solved.append(
            [
                any(abs(loss - best) <= 1e-4 * best + 1e-8 for best in problem.minima)
                for loss in (ours.loss, peer[0])
            ]
        )
        # A loss of one's own costs one more, before it is traced.
        evaluations.append([ours.evaluations + 1, peer[1]])
        assert ours.success or not solved[-1][0], f"{problem.name}: {ours}"
    solved, evaluations = np.array(solved), np.array(evaluations)
    both = evaluations[solved.all(axis=1)]
    ratio = np.exp(np.log(both[:, 0] / both[:, 1]).mean())
    print(f"{method.__name__}: solved {solved.sum(axis=0)}, ratio {ratio:.3f}")
    assert solved[:, 0].sum() >= solved[:, 1].sum()
    assert len(both) >= 20
    assert ratio <= 1.1


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_scale_of_the_loss_does_not_matter(method, dtype):
    x = tf.Variable(np.zeros(2, dtype))

    def scaled(scale):
        return scale * rosenbrock(x)

    for scale in (1.0, 1e-20, 1e20):
        x.assign([-1.2, 1.0])
        optimizer = method(tolerance=1e-8 * scale)
        result = toe.minimize(scaled, x, optimizer, args=(scale,))
        assert result.success, result
        assert result.evaluations < 150
        np.testing.assert_allclose(x, 1, atol=1e-4 if dtype == "float32" else 1e-7)


@pytest.mark.parametrize("method", KINDS)
def test_one_parameter_and_a_start_at_the_optimum(method):
    result, x = solve(lambda x: tf.cosh(x - 3), 0.0, method())
    assert result.success
    assert x == pytest.approx(3, abs=1e-8)
    result, x = solve(lambda x: tf.cosh(x - 3), 3.0, method())
    assert (result.status, result.iterations, x) == ("converged", 0, 3.0)


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_summed_likelihood_converges_also_from_its_optimum(method, dtype):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(100_000, 4)) * [1, 10, 0.1, 3]
    odds = np.exp(features @ [1.0, -0.1, 5.0, 0.2])
    labels = rng.uniform(size=len(odds)) < odds / (1 + odds)
    exact = np.zeros(4)
    for _ in range(20):  # Newton's method.
        p = 1 / (1 + np.exp(-features @ exact))
        hessian = features.T @ (features * (p * (1 - p))[:, None])
        exact -= np.linalg.solve(hessian, features.T @ (p - labels))
    w = tf.Variable(np.zeros(4, dtype))

    def likelihood(features, labels):
        logits = tf.linalg.matvec(features, w)
        return tf.reduce_sum(tf.nn.softplus(logits) - labels * logits)

    for _ in range(2):
        args = features.astype(dtype), labels.astype(dtype)
        result = toe.minimize(likelihood, w, method(tolerance=0), args=args)
        assert result.success, result
        np.testing.assert_allclose(w, exact, rtol=1e-3 if dtype == "float32" else 1e-8)


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("outside", [np.nan, np.inf])
def test_a_narrow_domain(method, outside):
    def barrier(x):
        inside = tf.reduce_sum(np.array([1e4, 1e6]) * x - tf.math.log(x))
        return tf.where(tf.reduce_all(x > 0), inside, tf.constant(outside, x.dtype))

    result, x = solve(barrier, [1e-2, 1e-2], method())
    assert result.success, result
    np.testing.assert_allclose(x, [1e-4, 1e-6], rtol=1e-6)


@tf.custom_gradient
def wrong_square(x):
    return x * x, lambda upstream: -2 * x * upstream


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda x: -tf.reduce_sum(tf.exp(x)), "unbounded|domain"),
        (
            lambda x: 1 + 100 * abs(x[1] - x[0] ** 2) + abs(1 - x[0]) ** 0.5,
            "not smooth",
        ),
        (lambda x: rosenbrock(x) + tf.random.normal([], dtype=x.dtype), "noisy"),
        (lambda x: tf.reduce_sum(wrong_square(x)), "wrong gradient"),
    ],
    ids=["overflowing", "kinked", "noisy", "wrong gradient"],
)
def test_hopeless_losses_end_honestly(method, loss, cause):
    result, x = solve(loss, [-1.2, 1.0], method(), max_iterations=3000)
    assert result.status == "stalled"
    assert re.search(cause, result.message)
    assert np.isfinite([*x, result.loss]).all()


@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("power", [1, 2])
def test_a_loss_that_falls_for_ever_uses_up_its_budget(method, power):
    result, x = solve(
        lambda x: -tf.reduce_sum(x**power), [-1.2, 1.0], method(), max_iterations=20
    )
    assert result.status == "max_iterations"
    assert np.isfinite([*x, result.loss]).all()


def test_loss_tolerance_counts_only_above_rounding():
    def lifted(x):
        return 1 + rosenbrock(x)

    result, _ = solve(lifted, [-1.2, 1.0], toe.LBFGS(loss_tolerance=1e-4))
    losses = np.array(result.history["loss"])
    decreases = -np.diff(losses) / losses[:-1]
    assert result.success
    assert decreases[-1] <= 1e-4 < decreases[:-1].min()
    result, _ = solve(lifted, [-1.2, 1.0], toe.LBFGS(tolerance=0, loss_tolerance=1e-17))
    assert "`loss_tolerance`" not in result.message


@pytest.mark.parametrize("method", METHODS)
def test_accepted_steps_meet_the_strong_wolfe_conditions(method):
    x = tf.Variable([-1.2, 1.0], dtype="float64")
    points = [x.numpy()]
    result = toe.minimize(
        lambda: rosenbrock(x),
        x,
        method(tolerance=1e-5),
        callbacks=[lambda _: points.append(x.numpy())],
        report_every=1,
        jit_compile=False,
    )
    values = list(map(scipy.optimize.rosen, points))
    np.testing.assert_allclose(result.history["loss"], values[1:], rtol=1e-6)
    for k, step in enumerate(np.diff(points, axis=0)):
        before, after = (scipy.optimize.rosen_der(p) @ step for p in points[k : k + 2])
        assert values[k + 1] <= values[k] + 1e-4 * before
        assert abs(after) <= 0.9 * abs(before)
