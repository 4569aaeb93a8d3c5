"""One fit from a start."""

import math

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import scipy.stats
import tensorflow as tf

import tf_optim_extras as toe
from tests import curves
from tests.curve_fits.aids import (
    START,
    TRUTH,
    Counted,
    T,
    assert_same,
    decay,
    noisy,
    peak,
    scipys,
)
from tests.gauss_newton.curve_fits import FITS, digits
from tf_optim_extras.curves import inputs
from tf_optim_extras.curves.symmetries import unaliased

Y, SIGMA = noisy(), np.linspace(0.3, 0.9, len(T))
MATRIX = np.outer(SIGMA, SIGMA) * 0.6 ** abs(
    np.subtract.outer(*[np.arange(len(T))] * 2)
)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("sigma", [None, 0.5, SIGMA, MATRIX], ids=np.ndim)
def test_scipys_numbers(sigma, absolute):
    args = decay, T, Y, START
    theirs = np.full(len(T), sigma) if np.isscalar(sigma) else sigma  # For old SciPy.
    assert_same(toe.curve_fit(*args, sigma, absolute), scipys(*args, theirs, absolute))


@pytest.mark.parametrize(
    "exp", [tf.exp, keras.ops.exp, np.vectorize(math.exp), scipy.special.expm1]
)
def test_any_library_serves(exp):
    def f(t, height, lifetime, floor):
        return height * exp(-t / lifetime) + floor

    wanted = scipys(lambda t, *p: np.asarray(f(t, *p)), T, Y, START)
    assert_same(toe.curve_fit(f, T, Y, START), wanted)


def test_a_point_that_no_unknown_moves_counts_as_it_does_for_scipy():
    y = np.r_[0, Y[1:] - 5]
    args = lambda x, a, b: a * x * np.exp(-b * x), T, y, [30, 1]
    assert_same(toe.curve_fit(*args), scipys(*args))


@pytest.mark.parametrize("pack", [np.array, tuple, list])
def test_several_variables(pack):
    def f(x, a, b):
        return a * np.exp(-b * x[0]) + x[1]

    x = [T, np.cos(T)]
    assert_same(toe.curve_fit(f, pack(x), Y, [9, 1]), scipys(f, x, Y, [9, 1]))


@pytest.mark.parametrize("degree", [5, 7, 9])
def test_polynomials(degree):
    fit = toe.curve_fit(lambda x, *p: np.polyval(p, x), T, Y, np.ones(degree + 1))
    assert_same(fit, np.polyfit(T, Y, degree, cov=True), 1e-2)


def test_an_image_is_one_fit():
    def f(xy, a, x0, y0):
        return a * np.exp(-((xy[0] - x0) ** 2) - (xy[1] - y0) ** 2)

    grid = np.meshgrid(np.arange(5), np.arange(7))
    z = np.random.default_rng(0).normal(f(grid, 9, 2.2, 3.1), 0.1)
    fit = toe.curve_fit(f, grid, z, [5, 2, 3])
    assert_same(fit, scipys(lambda *a: f(*a).ravel(), grid, z.ravel(), [5, 2, 3]))
    assert fit.residuals.shape == z.shape


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (T.tolist(), Y.tolist()),
        (pd.Series(T, index=np.arange(60)[::-1]), pd.Series(Y, dtype="Float64")),
        (T[:, None], Y[:, None]),
        (T[:, None], Y),
        (T, Y[:, None]),
        (T, pd.DataFrame({"y": Y})),
        (tf.constant(T), tf.constant(Y)),
    ],
)
def test_data_as_people_hold_it(x, y):
    fit = toe.curve_fit(decay, x, y, pd.Series(START, ["height", "lifetime", "floor"]))
    assert_same(fit, scipys(decay, T, Y, START))
    assert fit.residuals.shape == np.shape(y)


def test_integers_and_frames():
    steps, counts = np.arange(60, dtype="uint8"), np.round(Y).astype("uint8")
    wanted = scipys(decay, steps * 1.0, counts * 1.0, [20, 9, 1])
    assert_same(toe.curve_fit(decay, steps, counts, [20, 9, 1]), wanted)
    frame = pd.DataFrame({"step": steps, "note": "text", "idle": np.r_[np.nan, T[1:]]})
    fit = toe.curve_fit(lambda x, a, b, c: decay(x["step"], a, b, c), frame, counts)
    assert_same(fit, wanted)


def test_signatures():
    wanted = scipys(decay, T, Y, START)
    fit = toe.curve_fit(lambda t, *p: decay(t, *p), T, Y, START)
    assert fit.names == ("p[0]", "p[1]", "p[2]")
    assert_same(fit, wanted)
    args = lambda t, a, b, c=5.0: decay(t, a, b, c), T, Y, START[:2]
    assert_same(toe.curve_fit(*args), scipys(*args))
    assert toe.curve_fit(lambda _, c: c, T, Y)[0] == pytest.approx([Y.mean()])


def test_missing_points_are_left_out():
    x, y, sigma = T.copy(), Y.copy(), SIGMA.copy()
    x[3], y[9], sigma[[9, 20]] = np.nan, np.nan, (np.nan, np.inf)
    kept = ~np.isin(np.arange(60), [3, 9, 20])
    wanted = scipys(decay, T[kept], Y[kept], START, SIGMA[kept])
    fit = toe.curve_fit(decay, x, y, START, sigma, nan_policy="omit")
    assert_same(fit, wanted)
    assert np.array_equal(np.isfinite(fit.residuals), kept)
    masked = np.ma.array(np.where(kept, Y, 1e9), mask=~kept)
    assert_same(toe.curve_fit(decay, T, masked, START, SIGMA), wanted)
    kept[20] = True
    wanted = scipys(decay, T[kept], Y[kept], START, MATRIX[np.ix_(kept, kept)])
    assert_same(toe.curve_fit(decay, x, y, START, MATRIX, nan_policy="omit"), wanted)


@pytest.mark.parametrize(
    "bounds",
    [
        ([0, 0, 0], [99, 9, 4]),
        scipy.optimize.Bounds(0, [99, 9, 4]),
        {"floor": (None, 4), "lifetime": (0, 9)},
    ],
)
def test_a_minimum_on_a_bound(bounds):
    f = Counted()
    with pytest.warns(toe.UsageWarning, match="On a bound: floor"):
        fit = toe.curve_fit(f, T, Y, START, bounds=bounds)
    popt, pcov = fit
    wanted = scipys(lambda t, a, b: decay(t, a, b, 4), T, Y, START[:2])
    assert_same((popt[:2], pcov[:2, :2]), wanted)
    assert popt[2] == f.seen(2).max() == 4
    assert np.isnan(fit.errors["floor"])
    assert "on its bound" in str(fit)


@pytest.mark.parametrize("fixed", [{"floor": 4.5}, ["floor"]])
def test_a_fixed_unknown(fixed):
    fit = toe.curve_fit(decay, T, Y, [20, 1, 4.5], fixed=fixed)
    wanted = scipys(lambda t, a, b: decay(t, a, b, 4.5), T, Y, START[:2])
    assert_same((fit[0][:2], fit[1][:2, :2]), wanted)
    assert (fit.values["floor"], fit.errors["floor"]) == (4.5, 0)
    assert fit.degrees_of_freedom == 58


def test_a_fixed_integer_stays_one():
    fit = toe.curve_fit(
        lambda x, a, n: sum(a * x**k for k in range(n)), T, 3 + 3 * T, fixed={"n": 2}
    )
    assert fit.values["a"] == pytest.approx(3)


def test_a_complex_curve():
    def f(w, r, tau):
        return r / (1 + 1j * w * tau)

    noise = np.random.default_rng(0).normal(0, 0.1, (2, 60))
    z = f(T, 9, 0.5) + noise[0] + 1j * noise[1]
    wanted = scipys(
        lambda w, *p: np.r_[f(w, *p).real, f(w, *p).imag],
        *(T, np.r_[z.real, z.imag], [5, 1], np.r_[SIGMA, SIGMA]),
    )
    fit = toe.curve_fit(f, T, z, sigma=SIGMA)
    assert_same(fit, wanted)
    np.testing.assert_allclose(fit.residuals, z - f(T, *fit[0]))


@pytest.mark.parametrize("rtol", [1e-3, 1e-9])
def test_an_ode_takes_about_as_few_calls_as_in_scipy(rtol):
    calls = []

    def f(t, first, rate, limit):
        calls.append(1)
        growth = lambda _, u: rate * u * (1 - u / limit)  # noqa: E731
        return scipy.integrate.solve_ivp(
            growth, (0, 8), [first], t_eval=t, rtol=rtol
        ).y[0]

    y = np.random.default_rng(0).normal(f(T, 1, 1.2, 30), 0.5)
    calls.clear()
    wanted, theirs = scipy.optimize.curve_fit(f, T, y, [2, 1, 25]), len(calls)
    assert_same(toe.curve_fit(f, T, y, [2, 1, 25]), wanted, 2e-2)
    assert len(calls) - theirs < 2 * theirs


@pytest.mark.parametrize("robust", ["huber", "soft_l1", "cauchy"])
def test_a_robust_fit_is_that_of_least_squares(robust):
    y = Y + 40 * np.isin(np.arange(60), [7, 30, 44])
    p = tf.Variable(START, dtype="float64")

    def misfit():
        return p[0] * tf.exp(-T / p[1]) + p[2] - y

    assert toe.least_squares(misfit, p, robust=robust).success
    found = toe.covariance(misfit, p, kind="residuals", robust=robust)
    for start in (START, None):
        fit = toe.curve_fit(decay, T, y, start, robust=robust)
        assert_same(fit, (found.values, found.matrix), 1e-3)


def test_float32():
    def f(t, height, lifetime, floor):
        return height * tf.exp(-t / lifetime) + floor * tf.constant(1.0)

    fit = toe.curve_fit(f, T, Y, START, dtype="float32")
    assert_same(fit, scipys(decay, T, Y, START), 1e-2)


def test_timestamps_and_a_high_floor_cost_no_digits():
    y = np.random.default_rng(0).normal(peak(T, 9, 4, 0.7), 0.2)
    popt, pcov = scipys(peak, T, y, [5, 3.5, 1])
    shift = np.array([0, 1.7e9, 0])
    found = toe.curve_fit(
        lambda x, *p: peak(x, *p) + 1e6, T + 1.7e9, y + 1e6, np.add([5, 3.5, 1], shift)
    )
    assert_same(found, (popt + shift, pcov), 1e-3)
    line = toe.curve_fit(lambda x, a, b: a + b * x, 100 * T + 1.7e9, Y, [0, 0])
    slope = scipy.stats.linregress(100 * T, Y)
    assert line.values["b"] == pytest.approx(slope.slope, rel=1e-4)
    assert line.errors["b"] == pytest.approx(slope.stderr, rel=1e-2)


@pytest.mark.parametrize("start", [START, TRUTH, None])
def test_exact_data(start):
    fit = toe.curve_fit(decay, T, decay(T, 30, 2, 0), start)
    np.testing.assert_allclose(fit[0], [30, 2, 0], atol=1e-10)


def test_a_symmetric_start_does_not_end_on_a_saddle():
    x = np.linspace(-5, 5, 101)
    y = peak(x, 1, -1.3, 1) + peak(x, 1, 1.3, 1)
    fit = toe.curve_fit(lambda x, a, c: peak(x, a, c, 0.5), x, y, [1, 0])
    assert abs(fit.values["c"]) > 1


def test_unknowns_that_the_data_do_not_fix():
    with pytest.warns(toe.UsageWarning, match="do not fix a, b,.*`fixed`"):
        fit = toe.curve_fit(
            lambda t, a, b, c, d: decay(t, a * b, c, d), T, Y, [4, 5, 1, 1]
        )
    popt, pcov = scipys(decay, T, Y, START)
    assert fit.errors["a"] == fit.errors["b"] == np.inf
    assert_same((fit[0][2:], fit[1][2:, 2:]), (popt[1:], pcov[1:, 1:]))


def test_a_run_off_is_no_success():
    with pytest.warns(toe.UsageWarning, match="has failed"):
        fit = toe.curve_fit(
            decay, T, 9 - T - T**2, START, bounds={"lifetime": (0, None)}
        )
    assert not fit.success
    assert np.isnan(list(fit.errors.values())).all()
    with pytest.raises(RuntimeError, match="has failed"):
        _, _ = fit


def test_maxfev():
    f = Counted()
    with pytest.warns(toe.UsageWarning, match="has failed"):
        assert toe.curve_fit(f, T, Y, START, maxfev=14).status == "max_iterations"
    assert len(f.calls) <= 20


def test_a_function_that_is_never_finite():
    with pytest.warns(toe.UsageWarning, match="not finite"):
        fit = toe.curve_fit(lambda x, a: a * np.log(-1 - x), T, Y, [1])
    assert fit.status == "non_finite"


def test_the_arguments_stay_as_they_were_and_later_changes_do_no_harm():
    x, y, start = T.copy(), Y.copy(), np.array(START)
    fit = toe.curve_fit(decay, x, y, start)
    assert np.array_equal(np.r_[x, y, start], np.r_[T, Y, START])
    x[:], y[:] = 0, 0
    np.testing.assert_allclose(fit.residuals, Y - decay(T, *fit[0]))


@pytest.mark.slow
def test_hard_fits_from_far_starts():
    for fit in FITS:
        y = fit.data(0)[1]
        reference = fit.reference(y)
        for start in fit.starts:
            found = toe.curve_fit(
                lambda x, *b, fit=fit: fit.model(np, np.array(b), x), fit.x, y, start
            )[0]
            assert digits(abs(found), abs(reference)) > 5.5, fit.name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tf_optim_extras.UsageWarning")
def test_no_success_is_false_in_any_units(whole):
    successes = 0
    for seed in range(count := 640 if whole else 64):
        problem = curves.draw(seed)
        fit = toe.curve_fit(
            lambda x, *p, f=problem.curve.function: f(np, x, *p),
            *(problem.x, problem.y, problem.start),
        )
        if fit.success:
            successes += 1
            assert problem.polished(fit[0]) > problem.loss(fit[0]) * (1 - 1e-6), seed
    assert successes >= 0.97 * count


@pytest.mark.parametrize("seed", [252, 828, 1020, 1132, 1596, 2476])
def test_a_leap_from_the_start_does_not_end_at_an_alias(seed):
    problem = curves.draw(seed)  # A damped wave, from zeros or in the wrong units.
    wave, truth, y = problem.curve.function, problem.truth, problem.y
    scaled = scipy.optimize.least_squares(
        lambda q: problem.residuals(q * truth) / np.ptp(y), np.ones(4), gtol=1e-14
    )
    fit = toe.curve_fit(lambda x, *p: wave(np, x, *p), problem.x, y, problem.start)
    np.testing.assert_allclose(fit[0], scaled.x * truth, 1e-4)


@pytest.mark.parametrize(("turns", "delay"), [(1, 0), (3, 0.1), (10**6, 0)])
def test_an_alias_stays_only_if_the_start_is_near_it(turns, delay):
    def wave(t, height, hertz, phase):
        return height * np.sin(2 * np.pi * hertz * t + phase)

    t, truth = (np.arange(50) + delay) / 50, np.array([2, 3, 1.0])
    y = np.random.default_rng(0).normal(wave(t, *truth), 0.01)
    alias = truth + np.array([0, 50 * turns, -2 * np.pi * delay * turns])
    np.testing.assert_allclose(toe.curve_fit(wave, t, y, alias)[0], alias, atol=0.02)
    read = inputs.read(
        wave, t, y, None, None, bounds=None, fixed=None, omits=False, dtype=y.dtype
    )
    np.testing.assert_allclose(unaliased(read.curves, alias, truth), truth, atol=0.02)
