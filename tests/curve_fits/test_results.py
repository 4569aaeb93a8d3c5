"""What a `Fit` derives, against closed forms and simulations."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import tensorflow as tf

import tf_optim_extras as toe
from tests.curve_fits.aids import START, TRUTH, T, decay, noisy, scipys

Y, SIGMA = noisy(), np.linspace(0.3, 0.9, len(T))


def line(x, offset, slope):
    return offset + slope * x


@pytest.mark.parametrize("absolute", [False, True])
def test_statistics(absolute):
    fit = toe.curve_fit(decay, T, Y, START, SIGMA, absolute)
    popt, pcov = scipys(decay, T, Y, START, SIGMA, absolute)
    residuals, errors = Y - decay(T, *popt), np.sqrt(np.diag(pcov))
    chi_square = np.sum((residuals / SIGMA) ** 2)
    misfit = chi_square if absolute else 60 * np.log(chi_square / 60)
    wanted = {
        "residuals": residuals,
        "correlation": pcov / np.outer(errors, errors),
        "chi_square": chi_square,
        "degrees_of_freedom": 57,
        "reduced_chi_square": chi_square / 57,
        "r_squared": 1 - np.mean(residuals**2) / Y.var(),
        "aic": misfit + 6,
        "bic": misfit + 3 * np.log(60),
    }
    for name, value in wanted.items():
        np.testing.assert_allclose(getattr(fit, name), value, atol=1e-5, err_msg=name)
    assert list(fit.errors.values()) == pytest.approx(errors, rel=1e-5)
    assert (fit.status, fit.success) == ("converged", True)


@pytest.mark.parametrize("noise", [False, True])
def test_the_band_and_the_interval_of_a_line(noise):
    fit, x = toe.curve_fit(line, T, Y), np.array([-3.0, 4.0, 20.0])
    known = scipy.stats.linregress(T, Y)
    spread, t = np.sum((T - T.mean()) ** 2), scipy.stats.t.ppf(0.95, 58)
    half = t * known.stderr * np.sqrt(spread * (noise + 1 / 60) + (x - T.mean()) ** 2)
    curve = line(x, known.intercept, known.slope)
    wanted = [curve, curve - half, curve + half]
    np.testing.assert_allclose(fit.predict(x, 0.9, noise), wanted, 1e-6)
    assert fit.predict(4, 0.9, noise) == pytest.approx([part[1] for part in wanted])
    ends = known.slope + np.array([-t, t]) * known.stderr
    np.testing.assert_allclose(fit.interval("slope", 0.9), ends, 1e-6)


def test_a_new_measurement_has_its_own_sigma():
    fit = toe.curve_fit(line, T, Y, sigma=SIGMA, absolute_sigma=True)
    curve, _, high = fit.predict()
    wanted = curve + np.hypot(high - curve, scipy.stats.norm.ppf(0.975) * SIGMA)
    np.testing.assert_allclose(fit.predict(noise=True)[2], wanted)
    np.testing.assert_allclose(fit.predict(T[:5], noise=SIGMA[:5])[2], wanted[:5])


def test_a_lopsided_interval_is_where_scipy_finds_the_profile():
    t = T[:25]
    y = noisy(t=t, sigma=2)
    fit = toe.curve_fit(decay, t, y, START)
    limit = fit.chi_square * (1 + scipy.stats.f.ppf(0.95, 1, 22) / 22)

    def excess(lifetime):
        basis = np.c_[np.exp(-t / lifetime), np.ones(25)]
        return np.linalg.lstsq(basis, y)[1][0] - limit

    best = fit.values["lifetime"]
    wanted = [scipy.optimize.brentq(excess, best, far) for far in (0.1, 100)]
    np.testing.assert_allclose(fit.interval("lifetime"), wanted, 1e-5)
    assert wanted[1] - best > 1.5 * (best - wanted[0])


def test_an_interval_ends_at_a_bound_or_nowhere():
    x = np.linspace(0.1, 1, 12)
    y = np.random.default_rng(2).normal(5 * x / (4 + x), 0.08)
    args = lambda x, top, half: top * x / (half + x), x, y
    low, high = toe.curve_fit(*args).interval("half")
    assert (1 < low < 4, high) == (True, np.inf)
    assert toe.curve_fit(*args, bounds={"half": (0, 50)}).interval("half")[1] == 50


def test_propagation():
    fit = toe.curve_fit(decay, T, Y, START)
    (height, lifetime, _), pcov = fit
    slopes = np.array([lifetime, height, 0])
    wanted = height * lifetime, np.sqrt(slopes @ pcov @ slopes)
    assert fit.propagate(lambda lifetime, height: height * lifetime) == pytest.approx(
        wanted
    )
    both = fit.propagate(lambda **p: tf.stack([p["floor"], 2 * p["lifetime"]]))[1]
    np.testing.assert_allclose(both, [fit.errors["floor"], 2 * fit.errors["lifetime"]])


def test_a_covariance_propagates_too():
    p = {"w": tf.Variable(np.zeros((1, 2))), "idle": tf.Variable(np.float64(1))}

    def misfit():
        return line(T, p["w"][0, 0], p["w"][0, 1]) - Y + 0 * p["idle"]

    toe.least_squares(misfit, p)
    with pytest.warns(toe.UsageWarning, match="idle"):
        found = toe.covariance(misfit, p, kind="residuals")
    at_the_mean = found.propagate(lambda w: line(T.mean(), *w[0]))
    assert at_the_mean == pytest.approx((Y.mean(), found.noise / np.sqrt(60)))
    assert found.propagate(lambda w, idle: w[0, 0] + idle)[1] == np.inf


@pytest.mark.parametrize("absolute", [False, True])
def test_intervals_and_bands_cover_as_often_as_they_claim(absolute):
    t, x = np.linspace(0, 8, 10), np.array([0.5, 3.0, 9.0])
    fit = toe.curve_fit(decay, t, noisy(4000, t=t), START, 0.5, absolute)
    new = noisy(4000, t=x, seed=1)
    for level in (0.68, 0.95):
        pairs = [
            (fit.interval("lifetime", level), TRUTH[1]),
            (fit.predict(x, level)[1:], decay(x, *TRUTH)),
            (fit.predict(x, level, noise=True)[1:], new),
        ]
        shares = np.hstack([np.mean((a < v) & (v < b), 0) for (a, b), v in pairs])
        print(level, shares)
        error = np.sqrt(level * (1 - level) / 4000)
        np.testing.assert_allclose(shares, level, atol=3.5 * error)


def test_the_table_rounds_each_value_to_its_error():
    def rows(values, sigma):
        fit = toe.curve_fit(lambda x, a: a + x, [0], values, [1], sigma, True)
        return str(fit).splitlines()[2].split()

    assert rows([2.499971], 0.01234) == ["a", "2.500", "0.012"]
    assert rows([12.3456], 0.0996) == ["a", "12.35", "0.10"]
    assert rows([-1.23456e-9], 2.1e-12) == ["a", "-1.2346e-09", "2.1e-12"]
    assert rows([123456.0], 789) == ["a", "1.2346e+05", "7.9e+02"]
    assert rows([0.001], 5) == ["a", "0.0", "5.0"]


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_plot(is_complex):
    factor = 1 + 1j if is_complex else 1
    fit = toe.curve_fit(
        lambda t, _a_b, τ, c: factor * decay(t, _a_b, τ, c), T, factor * Y
    )
    ax = fit.plot()
    ax.figure.canvas.draw()
    drawn = next(line for line in ax.lines if line.get_label().startswith("fit"))
    np.testing.assert_allclose(drawn.get_ydata(), decay(drawn.get_xdata(), *fit[0]))
    assert len(drawn.get_xdata()) > 400
    below = ax.figure.axes[1].lines[0].get_ydata()
    np.testing.assert_allclose(below, fit.residuals.real, atol=1e-12)
    title = ax.get_legend().get_title()
    assert "_a_b" in title.get_text()
    assert not title.get_parse_math()
    plt.close(ax.figure)


def test_a_pickle_names_only_the_package():
    fit = toe.curve_fit(decay, T, noisy(3), START)
    saved = pickle.dumps(fit)
    assert b"tf_optim_extras." not in saved
    np.testing.assert_array_equal(pickle.loads(saved).predict(T), fit.predict(T))
