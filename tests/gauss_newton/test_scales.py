"""The scale D follows a problem's structure, and not its number of unknowns."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe

pytestmark = pytest.mark.slow


def test_unused_unknowns_change_no_step():
    t = np.linspace(0, 4e-3, 50)
    y = 1e6 * np.exp(-t / 7e-4) + 1e3 * np.cos(9e4 * t)

    def fit(size):
        p = tf.Variable(np.r_[1.0, 1e-2, np.zeros(size - 2)])
        return toe.least_squares(
            lambda: p[0] * tf.exp(-t / p[1]) - y, p, jit_compile=False
        )

    few, many = fit(2), fit(40)
    assert (few.status, many.status) == ("converged", "converged")
    np.testing.assert_allclose(many.history["loss"][:9], few.history["loss"][:9], 1e-9)
    assert many.loss == pytest.approx(few.loss, rel=1e-12)


def test_units_do_not_change_a_fit_of_many_peaks():
    rng, x = np.random.default_rng(0), np.linspace(0, 13, 300)[:, None]
    truth = np.array([rng.uniform(0.5, 3, 12), np.arange(1, 13), np.full(12, 0.3)])
    start = truth + rng.uniform(-0.1, 0.1, (3, 12)) * [[4], [1.5], [1]]
    y = np.exp(-(((x - truth[1]) / truth[2]) ** 2)) @ truth[0]
    p = tf.Variable(start)

    def misfit(units):
        heights, centres, widths = tf.unstack(p / units)
        return tf.linalg.matvec(tf.exp(-(((x - centres) / widths) ** 2)), heights) - y

    for units in (np.ones((3, 12)), 10 ** rng.uniform(-9, 9, (3, 12))):
        p.assign(start * units)
        assert toe.least_squares(misfit, p, args=(units,), jit_compile=False).success
        np.testing.assert_allclose(p / units, truth, rtol=1e-9)


def test_a_tiny_network_in_one_vector_beats_scipy():
    x = np.linspace(-1, 1, 100)[:, None]
    first, last = np.random.default_rng(1).uniform(-0.7, 0.7, (2, 8))
    start = np.r_[first, np.zeros(8), last]
    p = tf.Variable(start)

    def misfit(tanh, total, p):
        return total(tanh(x * p[:8] + p[8:16]) * p[16:], 1) - np.sin(5 * x[:, 0])

    peer = scipy.optimize.least_squares(
        lambda p: misfit(np.tanh, np.sum, p), start, max_nfev=200
    )
    result = toe.least_squares(
        lambda: misfit(tf.tanh, tf.reduce_sum, p), p, max_iterations=200
    )
    assert result.loss < np.mean(peer.fun**2) / 10
