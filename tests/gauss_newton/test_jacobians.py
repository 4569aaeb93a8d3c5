"""Each way of writing residuals gets a right Jacobian, by the cheapest mode."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import small_data, small_model
from tf_optim_extras.gauss_newton import planning
from tf_optim_extras.gauss_newton.linearisation import Linearisation
from tf_optim_extras.gauss_newton.planning import plan_jacobian
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.variables import Layout

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def laplacian(model, x, y):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = model(x)
        slope = inner.gradient(u, x)[:, 0]
    return outer.gradient(slope, x)[:, :1] + u - y


def integrated(model, x, y):
    v = model(x)
    return tf.while_loop(
        lambda i, _: i < 3,
        lambda i, u: (i + 1, u + 0.1 * v * u),
        (0, y),
        maximum_iterations=3,
    )[1]


def first_row_apart(model, x, y):
    r = model(x) - y
    return tf.concat([2 * r[:1], r[1:]], 0)


CASES = {
    "nested tapes": (laplacian, ["rows"]),
    "a loop": (integrated, ["rows"]),
    "flattened": (lambda m, x, y: tf.reshape(m(x) * x, [-1]), ["rows"]),
    "transposed": (lambda m, x, y: tf.transpose(m(x) * x), ["columns"]),
    "coupled": (lambda m, x, y: tf.cumsum(m(x) - y), ["columns"]),
    "one odd row": (first_row_apart, ["rows"]),
    "masked": (lambda m, x, y: tf.boolean_mask(m(x), y > -0.9), ["columns"]),
    "blocks": (
        lambda m, x, y: {"a": m(x) - y, "b": tf.reduce_mean(m(x)), "c": y},
        ["rows", "entries", "rows"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_jacobian_matches_central_differences(case):
    write, kinds = CASES[case]
    model = small_model(width=3)
    layout, args = Layout(model.weights), tuple(map(tf.constant, small_data(24)))
    objective = ResidualObjective(lambda *a: write(model, *a), layout, args)
    problem = Problem(objective, jit_compile=False)
    point = layout.read()
    plan = plan_jacobian(problem, 2**31, at=point.numpy())
    assert [block.mode.kind for block in plan.blocks] == kinds

    (found,) = Linearisation(problem, plan, 2**31).automatic_parts(point.numpy())

    def residuals(shift):
        layout.write(point + shift)
        return np.concatenate([np.ravel(block) for block in objective.outputs(args)])

    columns = [residuals(h) - residuals(-h) for h in 1e-6 * np.eye(layout.size)]
    np.testing.assert_allclose(found, np.stack(columns, 1) / 2e-6, atol=1e-8)


def test_coupling_is_found_at_zero_weights():
    w = tf.Variable(np.zeros(12))
    x = np.random.default_rng(0).normal(size=(40, 12))

    def misfit(x, y):
        z = tf.linalg.matvec(x, w)
        return z + tf.reduce_mean(z * z) - y

    y = x[:, 0] + np.mean(x[:, 0] ** 2)
    assert toe.least_squares(misfit, w, args=(x, y), jit_compile=False).success
    np.testing.assert_allclose(w, np.eye(12)[0], atol=1e-12)


@pytest.mark.parametrize("in_parts", [False, True])
def test_rows_that_new_args_couple_get_a_new_jacobian(in_parts, request, monkeypatch):
    if in_parts:
        request.getfixturevalue("small_parts")
        monkeypatch.setattr(planning, "PART_BYTES", 2000)
    rng, w = np.random.default_rng(0), tf.Variable(np.zeros(12))
    x, y = rng.normal(size=(40, 12)), rng.normal(size=40)

    def misfit(x, y, coupling):
        z = tf.linalg.matvec(x, w)
        return z + coupling * tf.cumsum(z, exclusive=True) - y

    for coupling in (0.0, 0.5):
        result = toe.least_squares(misfit, w, args=(x, y, coupling), jit_compile=False)
        design = x + coupling * (np.cumsum(x, 0) - x)
        assert result.success
        np.testing.assert_allclose(w, np.linalg.lstsq(design, y)[0], atol=1e-9)
        errors = toe.covariance(misfit, w, kind="residuals", args=(x, y, coupling))
        expected = result.loss * 40 / 28 * np.linalg.inv(design.T @ design)
        np.testing.assert_allclose(errors.matrix, expected, atol=1e-12)


def test_a_gradient_that_has_no_gradient_of_its_own():
    @tf.custom_gradient
    def cube(z):
        def backward(seed):
            product = tf.numpy_function(np.multiply, [seed, 3 * z * z], tf.float64)
            return tf.ensure_shape(product, z.shape)

        return z**3, backward

    a, t = tf.Variable(1.0, dtype="float64"), np.linspace(1, 2, 9)
    assert toe.least_squares(
        lambda: cube(a * t) - 8 * t**3, a, jit_compile=False
    ).success
    assert float(a) == pytest.approx(2, rel=1e-14)


def test_a_python_branch_on_a_tensor():
    a = tf.Variable(3.0, dtype="float64")

    def misfit(t):
        if a > 0:
            return (a * a - 4) * t
        return a * t

    assert toe.least_squares(
        misfit, a, args=(np.arange(9.0),), jit_compile=False
    ).success
    assert float(a) == pytest.approx(2, rel=1e-14)


def test_a_mask_may_keep_other_rows_in_each_call():
    a = tf.Variable(0.0, dtype="float64")

    def misfit(y):
        return a - tf.boolean_mask(y, tf.math.is_finite(y))

    for y in ([1, np.nan, 3, np.nan], [1, 5, np.nan, 9]):
        toe.least_squares(misfit, a, args=(np.array(y),), jit_compile=False)
        assert float(a) == pytest.approx(np.nanmean(y))


def test_data_outside_args_gets_one_warning():
    model, (x, y) = small_model(width=20), small_data(1200)

    def misfit():
        return model(x) - y

    for expected in (
        pytest.warns(match="Pass the data in `args`"),
        contextlib.nullcontext(),
    ):
        with expected:
            result = toe.least_squares(
                misfit, model, max_iterations=2, jit_compile=False
            )
    assert result.loss < 0.1 * np.mean(y**2)


def test_random_residuals_are_refused():
    model, dropout = small_model(), keras.layers.Dropout(0.5)
    start = model.get_weights()
    with pytest.raises(ValueError, match="dropout"):
        toe.least_squares(
            lambda x: dropout(model(x), training=True), model, args=small_data(4)[:1]
        )
    np.testing.assert_equal(model.get_weights(), start)
