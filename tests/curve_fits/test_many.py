"""Leading axes of `ydata`."""

import _thread
from unittest import mock

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tf_optim_extras as toe
from tests import curves
from tests.curve_fits.aids import (
    START,
    Counted,
    T,
    assert_same,
    decay,
    noisy,
    peak,
    scipys,
)
from tests.gpu_kernels import assert_runs_on_a_gpu
from tf_optim_extras.curve_fits import single
from tf_optim_extras.curves import compiled, descent, inputs
from tf_optim_extras.problem import programs

Y = noisy(2, 20)
BOTH = pytest.mark.parametrize(
    "jit", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["NumPy", "XLA"]
)


def traceable(t, height, lifetime, floor):
    return height * tf.exp(-t / lifetime) + floor


def each(fit_one, *arrays):
    """Return the values and covariances of a loop over the leading axes."""
    leading = arrays[0].shape[:-1]
    found = [tuple(fit_one(*(a[i] for a in arrays))) for i in np.ndindex(leading)]
    return [np.reshape(p, leading + p[0].shape) for p in zip(*found, strict=True)]


@pytest.fixture
def in_numpy(monkeypatch):
    """The numbers of fits on which NumPy has taken steps."""
    counts, descend = [], descent.descend

    def counted(curves, starts, iterations, *rest):
        counts.extend([len(starts)] * bool(iterations))
        return descend(curves, starts, iterations, *rest)

    monkeypatch.setattr(descent, "descend", counted)
    return counts


@BOTH
def test_each_has_scipys_numbers_with_its_own_x_sigma_and_start(jit, in_numpy):
    random = np.random.default_rng(1)
    x = T * random.uniform(0.5, 2, (2, 1, 1)) + np.zeros_like(Y)
    sigma, starts = (
        random.uniform(0.3, 1, Y.shape),
        random.uniform(1, 2, (20, 3)) * START,
    )
    fit = toe.curve_fit(traceable, x[:, :1], Y, starts, sigma, jit_compile=jit)
    assert_same(fit, each(lambda x, y, s: scipys(decay, x, y, START, s), x, Y, sigma))
    assert in_numpy == [40] * (not jit)
    assert fit.values["floor"].shape == fit.status.shape == fit.aic.shape == (2, 20)
    assert fit.residuals.shape == fit.predict()[1].shape == Y.shape


@BOTH
@pytest.mark.filterwarnings("ignore:On a bound")
def test_they_give_the_single_fits_answers_with_bounds_and_gaps(jit):
    y = np.where(np.random.default_rng(0).uniform(size=(20, 60)) < 0.1, np.nan, Y[0])
    options = {"bounds": {"floor": (0, 5)}, "nan_policy": "omit"}
    fits = toe.curve_fit(traceable, T, y, START, jit_compile=jit, **options)
    assert 3 < np.sum(fits.values["floor"] == 5) < 17
    for i, row in enumerate(y):
        one = toe.curve_fit(decay, T, row, START, **options)
        for ask in (
            lambda fit: fit[0],
            lambda fit: fit.covariance,
            lambda fit: np.stack(
                [fit.chi_square, fit.degrees_of_freedom, fit.r_squared], -1
            ),
        ):
            np.testing.assert_allclose(ask(fits)[i], ask(one), 1e-4)
    for ask in (
        lambda fit: fit.interval("lifetime"),
        lambda fit: fit.propagate(lambda height, lifetime: height * lifetime),
        lambda fit: fit.predict([1, 2], noise=True),
    ):
        np.testing.assert_allclose([part[-1] for part in ask(fits)], ask(one), 1e-5)
        np.testing.assert_allclose(ask(fits.at(-1)), ask(one), 1e-5)


@BOTH
@pytest.mark.parametrize("unit", [1e-15, 1.0])
def test_float32_in_any_unit(jit, unit):
    units = np.array([unit, 1e-9, unit])
    fit = toe.curve_fit(
        traceable, T * 1e-9, Y * unit, START * units, dtype="float32", jit_compile=jit
    )
    found = fit[0] / units, fit[1] / np.outer(units, units)
    assert_same(found, each(lambda y: scipys(decay, T, y, START), Y), 2e-2)


def test_a_fit_that_fails_disturbs_no_other():
    y = Y[0].copy()
    y[3], y[5], y[8, 2:] = 0, np.nan, np.nan
    fit = toe.curve_fit(decay, T, y, START, nan_policy="omit")
    others = ~np.isin(np.arange(20), [3, 5, 8])
    assert list(fit.status[[5, 8]]) == ["non_finite"] * 2
    assert np.isnan(fit[0][[5, 8]]).all()
    assert not np.isfinite(fit.errors["lifetime"][~others]).any()
    clean = toe.curve_fit(decay, T, Y[0], START)
    assert np.array_equal(fit[0][others], clean[0][others])
    assert "2 non_finite" in str(fit)
    assert np.isnan(fit.predict()[2][5]).all()
    assert np.isnan(fit.interval("floor")[0][5])


def test_the_function_gets_no_nan_of_a_fit_that_has_failed():
    f = Counted()
    fit = toe.curve_fit(f, T, [Y[0, 0], T * np.nan], START, nan_policy="omit")
    assert np.isnan(fit.predict([1, 2])[0][1]).all()
    assert np.isfinite(f.seen(1)).all()


def test_values_fixed_for_each_fit_and_a_shared_matrix():
    floors, matrix = np.linspace(4, 6, 20), np.eye(60) + 0.2
    fit = toe.curve_fit(decay, T, Y[0], START, matrix, fixed={"floor": floors})
    wanted = each(
        lambda y, c: scipys(lambda t, a, b: decay(t, a, b, c), T, y, START[:2], matrix),
        *(Y[0], floors),
    )
    assert_same((fit[0][:, :2], fit[1][:, :2, :2]), wanted)


@pytest.mark.parametrize("start", [None, {"width": 0.3}, [1, 1e3, 0.1]])
def test_narrow_peaks_at_any_place_need_no_good_start(start):
    random = np.random.default_rng(0)
    truth = random.uniform([3, 0.5, 0.15], [30, 7.5, 0.4], (300, 3))
    y = random.normal(peak(T, *truth.T[..., None]), 0.1)
    fit = toe.curve_fit(peak, T, y, start)
    wanted = each(lambda y, p: scipys(peak, T, y, p), y, truth)
    np.testing.assert_allclose(fit[0], wanted[0], 1e-4)


@pytest.mark.slow
def test_waves_of_any_frequency_and_phase():
    def wave(t, height, omega, phase):
        return height * np.sin(omega * t + phase)

    random = np.random.default_rng(0)
    truth = random.uniform([2, 2, 0], [4, 12, 6], (300, 3))
    fit = toe.curve_fit(wave, T, random.normal(wave(T, *truth.T[..., None]), 0.3))
    np.testing.assert_allclose(fit[0][:, :2], truth[:, :2], atol=0.3)


def test_starts_at_the_minima_end_there_at_once():
    first = toe.curve_fit(decay, T, y := noisy(2000), START)
    again = toe.curve_fit(decay, T, y, first.values, maxfev=12)
    assert_same(again, tuple(first))


def test_dark_pixels_do_not_each_get_a_search(monkeypatch):
    searches, search = [], single.search
    monkeypatch.setattr(single, "search", lambda *a: searches.append(1) or search(*a))
    y = np.r_[Y[0], np.random.default_rng(0).normal(5, 0.5, (300, 60))]
    fit = toe.curve_fit(decay, T, y)
    assert_same([p[:20] for p in fit], each(lambda y: scipys(decay, T, y, START), Y[0]))
    assert len(searches) <= 9


@BOTH
def test_a_function_that_would_mix_the_fits_up(jit):
    def f(t, area, lifetime, floor):
        shape = tf.exp(-t / lifetime)
        return area * shape / tf.reduce_sum(shape) + floor

    fit = toe.curve_fit(f, T, Y[0], [400, 1, 1], jit_compile=jit)
    one = lambda y: scipys(lambda *a: f(*a).numpy(), T, y, [400, 1, 1])  # noqa: E731
    assert_same(fit, each(one, Y[0]))


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 1 + 2j])
def test_numpy_and_scipy_functions_are_compiled(in_numpy, factor):
    def f(t, height, lifetime, floor):
        step = np.where(t > 2, scipy.special.erf(t / lifetime), 1) / np.sqrt(np.pi)
        return (factor * (decay(t, height, lifetime, 0) + floor**2 * step)).ravel()

    y = f(T, 30, 2, 3) + Y[0] - Y[1]
    fit = toe.curve_fit(f, T, y, START, jit_compile=True)
    assert not in_numpy
    assert_same(fit, each(lambda y: toe.curve_fit(f, T, y, START), y))


@pytest.mark.slow
def test_a_wrong_automatic_derivative_is_not_used():
    def f(t, height, lifetime, floor):
        return traceable(t, height, (lifetime + tf.stop_gradient(lifetime)) / 2, floor)

    fit = toe.curve_fit(f, T, Y[0], START, jit_compile=True)
    assert_same(fit, each(lambda y: scipys(decay, T, y, START), Y[0]))


def test_robust_and_complex_fits():
    y = Y[0, :3] + 30 * np.eye(3, 60, 9)
    wanted = each(lambda y: toe.curve_fit(decay, T, y, START, robust="huber"), y)
    assert_same(toe.curve_fit(decay, T, y, robust="huber"), wanted, 1e-3)

    def f(t, a, b, c):
        return decay(t, a, b, 0) + 1j * c * t

    z = Y[0] + 1j * (Y[1] - Y[0] + T)
    wanted = each(lambda y: toe.curve_fit(f, T, y, START), z)
    assert_same(toe.curve_fit(f, T, z, START), wanted)


def test_progress_and_ctrl_c(capsys):
    def f(t, height, lifetime, floor):
        if "/30000" in capsys.readouterr().out:
            _thread.interrupt_main()
        return decay(t, height, lifetime, floor)

    with pytest.raises(KeyboardInterrupt):
        toe.curve_fit(f, T, noisy(30_000), START, verbose=True)


@pytest.mark.slow
def test_a_second_call_compiles_nothing_and_the_loop_suits_a_gpu(monkeypatch):
    traces, trace = [], programs.trace
    monkeypatch.setattr(programs, "CACHE", programs.Cache(8))
    monkeypatch.setattr(
        programs, "trace", lambda *a, **k: traces.append(trace(*a, **k)) or traces[-1]
    )
    monkeypatch.setattr(compiled, "_ON_CPU", 2**10)  # Three chunks.
    for y in (Y, 2 * Y):
        fit = toe.curve_fit(traceable, T, y, START, bounds=(0, 99), jit_compile=True)
        assert_same(fit, each(lambda y: scipys(decay, T, y, START), y))
    assert len(traces) == 3  # The function twice, and the loop once.
    assert_runs_on_a_gpu(traces[1])


def test_a_start_that_ends_at_once_changes_no_step_of_another():
    options = {"bounds": None, "fixed": None, "omits": False, "dtype": np.dtype(float)}
    curves = inputs.read(peak, T, peak(T, 9, 4, 0.5), None, None, **options).curves
    starts = np.random.default_rng(0).uniform([1, 0, 0.1], [20, 8, 3], (12, 3))
    with np.errstate(all="ignore"):
        alone = descent.descend(curves, starts, 10)
        beside = descent.descend(curves, np.r_[starts, [[np.nan] * 3]], 10)
    np.testing.assert_allclose(beside.point[:, :-1], alone.point, 1e-6)


@BOTH
def test_no_leap_from_a_given_start_ends_at_an_alias(jit):
    problem = curves.draw(2220)  # A damped wave, from 22 times its frequency.
    wave, x, truth = problem.curve.function, problem.x, problem.truth
    y = np.random.default_rng(0).normal(
        problem.y, 1e-6 * np.ptp(problem.y), (8, len(x))
    )
    starts = np.where(np.arange(8)[:, None] < 3, truth, problem.start)
    fit = toe.curve_fit(lambda x, *p: wave(tf, x, *p), x, y, starts, jit_compile=jit)
    wanted, _ = scipys(lambda x, *p: wave(np, x, *p), x, problem.y, truth)
    np.testing.assert_allclose(fit[0], np.tile(wanted, (8, 1)), 1e-3)


def test_a_high_floor_far_from_its_start_costs_few_checks_for_aliases(monkeypatch):
    counted = mock.Mock(wraps=single.without_leap)
    monkeypatch.setattr(single, "without_leap", counted)
    fit = toe.curve_fit(decay, T, Y + 1e4, START)
    np.testing.assert_allclose(
        fit[0] - [0, 0, 1e4], toe.curve_fit(decay, T, Y, START)[0], atol=1e-2
    )
    assert 0 < counted.call_count <= 3
