"""Where no error bar is true, `covariance` gives none, and says why."""

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests.fitting.aids import WEIGHTS, X, Y, at, gaussian, linear, ordinary

both_kinds = pytest.mark.parametrize("fn", [linear, gaussian])


def errors_of(fn, x):
    _, inverse, variance = ordinary(x)
    return np.sqrt(inverse.diagonal() * (variance if fn is linear else 1))


@both_kinds
@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=pytest.mark.slow), "float64"]
)
def test_unknowns_that_the_data_do_not_fix(fn, dtype):
    best, errors = ordinary(X[:, :2])[0], errors_of(fn, X[:, :2])
    twins = np.c_[X[:, :2], 3.7e5 * X[:, 1]]
    with pytest.warns(toe.UsageWarning, match=r"do not fix w\[1\], w\[2\]"):
        found = at([*best, 0], fn, twins, Y, dtype=dtype)
    np.testing.assert_allclose(found.standard_errors, [errors[0], np.inf, np.inf], 1e-3)
    assert np.isnan(found.correlation[0, 1:]).all()
    with pytest.warns(toe.UsageWarning, match=r"do not fix w\[2\]"):
        found = at([*best, 5], fn, X * [1, 1, 0], Y, dtype=dtype)
    np.testing.assert_allclose(found.standard_errors, [*errors, np.inf], 1e-3)


@both_kinds
def test_away_from_the_minimum(fn):
    best, errors = ordinary()[0], errors_of(fn, X)
    step = ordinary()[1][0] / ordinary()[1][0, 0] * errors[0]  # One standard error.
    at(best + 0.5 * step, fn, X, Y)
    with pytest.warns(toe.UsageWarning, match="unfinished.* about 2 standard errors"):
        assert np.isfinite(at(best + 2 * step, fn, X, Y).matrix).all()
    for point in best + 5 * step, np.zeros(3), best * 1e6:
        with pytest.warns(toe.UsageWarning, match="no minimum"):
            assert np.isposinf(at(point, fn, X, Y).standard_errors).all()
        assert WEIGHTS["float64"].numpy().tolist() == point.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("signs", [[1, 1, -1], [-1, -1, -1]])
def test_a_saddle_or_a_maximum(signs):
    with pytest.warns(toe.UsageWarning, match="curves downward"):
        found = at(np.zeros(3), lambda w, s: tf.reduce_sum(s * tf.cosh(w)), signs)
    assert np.isposinf(found.standard_errors).all()


@pytest.mark.slow
def test_a_curved_valley_slightly_missed_is_still_open():
    def product(w, x, y):
        return gaussian(tf.stack([w[0], w[1] * w[2]]), x, y)

    (offset, slope), error = ordinary(X[:, :2])[0], errors_of(gaussian, X[:, :2])[0]
    for miss in -1e-4, -1e-9, 0, 1e-9, 1e-4:
        with pytest.warns(toe.UsageWarning, match=r"do not fix w\[1\], w\[2\]"):
            found = at([offset, slope / 2 + miss, 2], product, X[:, :2], Y)
        np.testing.assert_allclose(found.standard_errors, [error, np.inf, np.inf], 1e-2)


@pytest.mark.slow
def test_separable_classes_have_no_finite_fit():
    w, signs = tf.Variable(np.zeros(3)), np.sign(X[:, 1] - 1)

    def loss():
        return tf.reduce_sum(tf.nn.softplus(-signs * tf.linalg.matvec(X, w)))

    assert toe.minimize(loss, w, jit_compile=False).loss < 1e-6
    with pytest.warns(toe.UsageWarning):
        assert np.isposinf(
            toe.covariance(loss, w, kind="likelihood").standard_errors[1]
        )


@pytest.mark.slow
def test_wrong_second_derivatives_are_noticed():
    def loss(w, x, y):
        residuals = linear(w, x, y)
        return tf.reduce_sum(
            residuals * (residuals / 4 + tf.stop_gradient(residuals) / 2)
        )

    with pytest.warns(toe.UsageWarning, match="cannot be trusted"):
        assert np.isposinf(at(ordinary()[0], loss, X, Y).standard_errors).all()


def test_a_custom_gradient_without_second_derivatives_gets_the_right_errors():
    @tf.custom_gradient
    def half_square(r):
        return r * r / 2, lambda up: up * (r + tf.stop_gradient(r)) / 2

    def loss(w, x, y):
        return tf.reduce_sum(half_square(linear(w, x, y)))

    found = at(ordinary()[0], loss, X, Y)
    np.testing.assert_allclose(found.matrix, np.linalg.inv(X.T @ X), rtol=1e-6)


def test_exact_data_give_tiny_errors_and_no_warning():
    truth = np.array([1.0, -2.0, 0.5])
    for miss in 0, 1e-15, 1e-9:
        found = at(truth + miss, linear, X, X @ truth)
        assert (found.standard_errors <= 2 * miss + 1e-14).all()


@pytest.mark.slow
def test_no_residual_to_spare():
    best = np.linalg.solve(X[:3], Y[:3])
    with pytest.warns(toe.UsageWarning, match="noise cannot be estimated"):
        assert np.isposinf(at(best, linear, X[:3], Y[:3]).standard_errors).all()
    found = at(best, linear, X[:3], Y[:3], absolute_sigma=True)
    np.testing.assert_allclose(found.matrix, np.linalg.inv(X[:3].T @ X[:3]))


@pytest.mark.slow
def test_a_block_that_the_fit_absorbs_does_not_hide_the_others_noise():
    def blocks(w, y):
        return {"exact": 1e-4 * (w[0] - y), "noisy": w[1] - y, "one": [1.0] * w[2:] - 1}

    with pytest.warns(toe.UsageWarning, match=r"blocks \['one'\]"):
        found = at([Y.mean(), Y.mean(), 1], blocks, Y, kind="residuals")
    sigma = Y.std(ddof=1)
    expected = {"exact": 1e-4 * sigma, "noisy": sigma, "one": sigma}
    assert found.noise == pytest.approx(expected)
    np.testing.assert_allclose(found.standard_errors, sigma / np.sqrt([40, 40, 1]))


@both_kinds
def test_an_unknown_on_its_bound_is_held_there(fn):
    limits = [-np.inf, 0, -np.inf], np.inf
    best = scipy.optimize.lsq_linear(X, Y, limits, "bvls").x
    with pytest.warns(toe.UsageWarning, match=r"On a bound: w\[1\]\."):
        found = at(best, fn, X, Y, limits=limits)
    assert found.on_bound.tolist() == [False, True, False]
    expected = np.insert(errors_of(fn, X[:, ::2]), 1, np.nan)
    np.testing.assert_allclose(found.standard_errors, expected)
    assert str(found).splitlines()[2].endswith("on its bound")

    # Between equal bounds it is a constant.
    found = at(best, fn, X, Y, limits=([-9, 0, -9], [9, 0, 9]))
    np.testing.assert_allclose(found.standard_errors, np.nan_to_num(expected))
    with pytest.raises(ValueError, match=r"w\[1\] is -1.*outside its bounds"):
        at([0, -1, 0], fn, X, Y, limits=limits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["residuals", "likelihood"])
@pytest.mark.parametrize("constraint", [keras.constraints.NonNeg(), toe.Bounds(0, 9)])
def test_constraints_are_bounds_even_with_an_infinite_slope(constraint, kind):
    offset, square = keras.Variable(np.float32(Y.mean())), keras.Variable(0.0, name="s")
    square.constraint = constraint

    def misfit():
        residuals = offset + tf.sqrt(square) * X[:, 1] - Y
        return residuals if kind == "residuals" else tf.reduce_sum(residuals**2) / 2

    with pytest.warns(toe.UsageWarning, match="On a bound: s"):
        found = toe.covariance(misfit, [offset, square], kind=kind)
    error = (Y.std(ddof=1) if kind == "residuals" else 1) / len(Y) ** 0.5
    np.testing.assert_allclose(found.standard_errors, [error, np.nan], 1e-4)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"kind": "mse"}, ValueError, "kind.*residuals"),
        ({"kind": "likelihood"}, ValueError, "must give a scalar"),
        ({"absolute_sigma": Y}, TypeError, "Divide the residuals"),
        ({"absolute_sigma": True, "kind": "likelihood"}, ValueError, "apply only"),
        ({"absolute_sigma": True, "robust": "huber"}, ValueError, "cannot be True"),
        ({"robust": "l1"}, ValueError, "robust"),
        ({"robust": "huber", "robust_scale": 1e-9}, ValueError, "exceed robust_scale"),
        ({"of": tf.Variable(0.0)}, ValueError, "not among `variables`"),
        ({"max_matrix_bytes": 71}, ValueError, "3 × 3 matrix of 72 bytes"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        at([1, 2, 3], linear, X, Y, **options)
    assert WEIGHTS["float64"].numpy().tolist() == [1, 2, 3]


@pytest.mark.slow
def test_a_loss_is_not_taken_for_residuals():
    with pytest.raises(ValueError, match=r'one number.*kind="likelihood"'):
        at(ordinary()[0], gaussian, X, Y, kind="residuals", absolute_sigma=True)


@both_kinds
def test_missing_data_are_an_error(fn):
    with pytest.raises(ValueError, match="NaN"):
        at(ordinary()[0], fn, X, np.r_[np.nan, Y[1:]])
