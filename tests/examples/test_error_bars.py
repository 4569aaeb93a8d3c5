import numpy as np
import pytest
import scipy.optimize
from sklearn.datasets import load_breast_cancer

from tests.fitting.aids import newton_logistic

pytestmark = pytest.mark.slow


def test_the_real_data_agree_with_curve_fit_and_newton(example, capsys):
    shape, odds = example("error_bars").main()
    x, benign = load_breast_cancer(return_X_y=True)
    radius, area = x[:, 0], x[:, 3]
    best, matrix = scipy.optimize.curve_fit(
        lambda r, a, b: a * r**b, radius, area, [3, 2], sigma=area
    )
    np.testing.assert_allclose(shape.values, best, 1e-6)
    np.testing.assert_allclose(shape.matrix, matrix, 1e-4)

    best, matrix = newton_logistic(np.c_[np.ones(len(x)), x[:, [0, 4, 1]]], 1 - benign)
    assert odds.names == ("constant", "mean radius", "mean smoothness", "mean texture")
    np.testing.assert_allclose(odds.values, best, 1e-5)
    np.testing.assert_allclose(odds.matrix, matrix, 1e-4)
    assert str(odds) in capsys.readouterr().out


def test_the_diffusivity_is_that_of_fitting_the_exact_solution(example):
    heat = example("inverse_heat")
    found = heat.main([])
    x, t, u = (array.ravel() for array in heat.measure(100, 0.02, 0))
    best, matrix = scipy.optimize.curve_fit(lambda _, d: heat.exact(x, t, d), x, u, 0.1)
    error = matrix.item() ** 0.5
    assert found.values == pytest.approx(best, abs=0.2 * error)
    assert found.standard_errors == pytest.approx(error, rel=0.1)
    assert found.noise["measurements"] == pytest.approx(0.02, rel=0.2)
