"""Small curve fits get their value and their Jacobian from one program."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from benchmarks.contestants.small import Ode
from tf_optim_extras.gauss_newton import at_once
from tf_optim_extras.gauss_newton.linearisation import Linearisation

X = np.linspace(0, 3, 40)
Y = 2 * np.exp(-1.3 * X) + np.random.default_rng(0).standard_t(3, 40) / 50


def fit(dtype="float64", **options):
    p = tf.Variable([1.0, 1.0], dtype=dtype)

    def misfit(x, y):
        r = p[0] * tf.exp(-p[1] * x) - y
        return {"early": [r[:5], 2 * r[5:10]], "late": r[10:], "prior": p[1] - 1}

    return toe.least_squares(misfit, p, args=(X, Y), **options), p.numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"robust": "huber"}, {"dtype": "float32"}], ids=str
)
def test_it_takes_the_steps_of_the_general_way(options, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Linearisation, "__call__", lambda *_: pytest.fail("General."))
        found, point = fit(**options)
    monkeypatch.setattr(at_once, "_MOST_WORK", 0)
    expected, wanted = fit(**options)
    rounding = np.finfo(point.dtype).eps ** 0.5
    assert found.status == expected.status == "converged"
    np.testing.assert_allclose(point, wanted, rounding)
    for name in ("loss", "early", "late", "prior"):
        ours, theirs = found.history[name][:3], expected.history[name][:3]
        np.testing.assert_allclose(ours, theirs, 10 * rounding)


def test_a_number_of_residuals_that_follows_the_unknowns_is_refused():
    w = tf.Variable(0.5, dtype="float64")
    with pytest.raises(ValueError, match="number of residuals must not depend"):
        toe.least_squares(lambda x: tf.boolean_mask(w - 2 + 0 * x, x > w), w, args=(X,))


@pytest.mark.slow
def test_an_ode_in_a_scan_compiles_and_gives_scipys_fit():
    ode = Ode(ours=True)
    ode.ours()  # A warning that XLA has refused it would be an error.
    best = scipy.optimize.least_squares(
        lambda p: np.ravel(ode.path(p) - ode.y), ode.start, xtol=1e-14, ftol=1e-14
    )
    np.testing.assert_allclose(ode.p, best.x, rtol=1e-7)
