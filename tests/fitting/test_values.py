"""`covariance` gives what closed forms, SciPy and Newton's method give."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests.fitting.aids import (
    ROWS,
    X,
    Y,
    at,
    gaussian,
    linear,
    newton_logistic,
    ordinary,
)

TOLERANCE = {"float32": 1e-3, "float64": 1e-9}


def test_a_linear_fit_has_its_closed_form():
    best, inverse, variance = ordinary()
    found, errors = at(best, linear, X, Y), np.sqrt(variance * inverse.diagonal())
    np.testing.assert_allclose(found.matrix, variance * inverse)
    np.testing.assert_allclose(found.standard_errors, errors)
    np.testing.assert_allclose(
        found.correlation * np.outer(errors, errors), found.matrix
    )
    assert found.values.tolist() == best.tolist()
    assert found.degrees_of_freedom == ROWS - 3
    assert found.noise == pytest.approx(variance**0.5)
    assert str(found).splitlines()[2].split() == [
        *("w[1]", f"{best[1]:.6g}", f"{errors[1]:.3g}")
    ]


def test_known_noise_is_not_estimated():
    best, inverse, _ = ordinary()
    for found in at(best, linear, X, Y, absolute_sigma=True), at(best, gaussian, X, Y):
        np.testing.assert_allclose(found.matrix, inverse)
        assert found.degrees_of_freedom == np.inf


@pytest.mark.slow
@pytest.mark.parametrize("fn", [linear, gaussian])
@pytest.mark.parametrize(("dtype", "powers"), [("float32", 9), ("float64", 60)])
def test_units_do_not_matter(fn, dtype, powers):
    best, inverse, variance = ordinary()
    expected = inverse * (variance if fn is linear else 1)
    for units in 10 ** np.random.default_rng(1).uniform(-powers, powers, (8, 3)):
        found = at(best * units, fn, X / units, Y, dtype=dtype)
        matrix = found.matrix / np.outer(units, units)
        np.testing.assert_allclose(matrix, expected, TOLERANCE[dtype])


@pytest.mark.slow
def test_a_condition_number_is_not_squared():
    t = 1e5 + np.linspace(-1, 1, ROWS)
    centred = np.vander(t - 1e5, 3)
    best, inverse, variance = ordinary(centred)
    expand = np.array([[1, 0, 0], [-2e5, 1, 0], [1e10, -1e5, 1]])
    found = at(expand @ best, linear, np.vander(t, 3), Y)
    np.testing.assert_allclose(
        found.matrix, variance * expand @ inverse @ expand.T, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_spectral_line_in_metres_from_pandas_matches_curve_fit(dtype):
    def line(x, height, centre, width, exp=np.exp):
        return height * exp(-0.5 * ((x - centre) / width) ** 2)

    rng, units = np.random.default_rng(0), np.array([1, 1e-9, 1e-9])
    x, sigma = np.linspace(490, 510, 100), rng.uniform(5, 20, 100)
    y = rng.normal(line(x, 1000, 501, 2), sigma)
    frame = pd.DataFrame({"x": 1e-9 * x, "y": y, "sigma": sigma}, dtype=dtype)
    p = tf.Variable(([800, 500, 3] * units).astype(dtype))

    def misfit(x, y, sigma):
        return (line(tf.convert_to_tensor(x), p[0], p[1], p[2], tf.exp) - y) / sigma

    args = frame.x, frame.y, frame.sigma
    toe.least_squares(misfit, p, args=args, jit_compile=False)
    for absolute in (False, True):
        _, matrix = scipy.optimize.curve_fit(line, x, y, [800, 500, 3], sigma, absolute)
        found = toe.covariance(
            misfit, p, kind="residuals", args=args, absolute_sigma=absolute
        )
        errors = np.sqrt(matrix.diagonal())
        np.testing.assert_allclose(found.standard_errors, errors * units, 1e-3)
        np.testing.assert_allclose(
            found.correlation, matrix / np.outer(errors, errors), atol=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_keras_logistic_regression_on_raw_columns_matches_newton(dtype):
    keras.config.set_floatx(dtype)
    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(17, 80, 300), rng.lognormal(12, 0.5, 300), np.ones(300)]
    y = 1.0 * (rng.logistic(x @ [0.04, 5e-6, -3]) > 0)
    best, expected = newton_logistic(x, y)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, dtype=dtype)])
    model.set_weights([best[:2, None], best[2:]])
    loss = keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum")
    found = toe.covariance(
        lambda x, y: loss(y, model(x)),
        model,
        kind="likelihood",
        args=(x[:, :2].astype(dtype), y[:, None].astype(dtype)),
    )
    np.testing.assert_allclose(found.matrix, expected, TOLERANCE[dtype])
    assert [errors.shape for errors in found.standard_errors] == [(2, 1), (1,)]
    assert found.names[1].endswith("kernel[1, 0]")


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
def test_a_normal_sample_by_tfp(eager):
    import tensorflow_probability as tfp

    p = {"mean": tf.Variable(Y.mean()), "sigma": tf.Variable(Y.std())}

    def likelihood():
        normal = tfp.distributions.Normal(p["mean"], p["sigma"], validate_args=True)
        return -tf.reduce_sum(normal.log_prob(Y))

    tf.config.run_functions_eagerly(eager)
    try:
        found = toe.covariance(likelihood, p, kind="likelihood")
    finally:
        tf.config.run_functions_eagerly(False)
    expected = {"mean": Y.std() / ROWS**0.5, "sigma": Y.std() / (2 * ROWS) ** 0.5}
    assert found.standard_errors == pytest.approx(expected)
    assert found.names == ("mean", "sigma")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["residuals", "likelihood"])
def test_the_rest_is_marginalised_even_where_it_is_not_fixed(kind):
    best, inverse, _ = ordinary()
    a, b = tf.Variable(best[0] / 4), tf.Variable(np.float64(4))
    slopes = tf.Variable(best[1:])

    def misfit():
        residuals = a * b + tf.linalg.matvec(X[:, 1:], slopes) - Y
        return residuals if kind == "residuals" else tf.reduce_sum(residuals**2) / 2

    options = {"of": {"slopes": slopes}, "absolute_sigma": kind == "residuals"}
    found = toe.covariance(misfit, [a, slopes, b], kind=kind, **options)
    np.testing.assert_allclose(found.matrix, inverse[1:, 1:])
    assert found.names == ("slopes[0]", "slopes[1]")
    assert found.standard_errors["slopes"].shape == (2,)


@pytest.mark.slow
def test_a_jacobian_taken_in_parts():
    x = np.random.default_rng(0).normal(size=(1001, 12))
    y = np.sin(x).sum(1)
    best, inverse, variance = ordinary(x, y)
    w = tf.Variable(best)
    options = {"kind": "residuals", "args": (x, y), "max_matrix_bytes": 10**4}
    found = toe.covariance(lambda x, y: linear(w, x, y), w, **options)
    np.testing.assert_allclose(found.matrix, variance * inverse, 1e-6)


@pytest.mark.slow
def test_variables_of_a_strategy(strategy):
    best, inverse, _ = ordinary()
    with strategy.scope():
        w = tf.Variable(best)
    found = toe.covariance(lambda: gaussian(w, X, Y), w, kind="likelihood")
    np.testing.assert_allclose(found.matrix, inverse)
    found = toe.covariance(
        lambda: linear(w, X, Y), w, kind="residuals", absolute_sigma=True
    )
    np.testing.assert_allclose(found.matrix, inverse)


def two_blocks(w, x, y):
    residuals = linear(w, x, y)
    return {"few": residuals[:10], "many": residuals[10:]}


@pytest.mark.slow
def test_blocks_count_as_the_loss_weights_them():
    weights = np.repeat([1 / 10, 1 / 30], [10, 30])
    solution = np.linalg.solve(X.T * weights @ X, X.T * weights)
    options = {"kind": "residuals", "absolute_sigma": True}
    found = at(solution @ Y, two_blocks, X, Y, **options)
    np.testing.assert_allclose(found.matrix, solution @ solution.T)
    assert found.noise == {"few": 1, "many": 1}
