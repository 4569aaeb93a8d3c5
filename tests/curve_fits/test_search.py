"""Fits without starting values."""

import sys

import numpy as np
import pytest
import scipy.integrate

import tf_optim_extras as toe
from benchmarks import usual_models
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
from tests.gauss_newton.curve_fits import FITS

Y = noisy()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tf_optim_extras.UsageWarning")
def test_usual_models_in_any_units(whole):
    names = list(usual_models.MODELS)[:: 1 if whole else 3]
    cases = [(name, seed) for name in names for seed in range(3 if whole else 1)]
    missed = []
    for case in cases:
        problem = usual_models.draw(*case)
        fit = toe.curve_fit(*problem[:3])
        missed += [case] * (not fit.success or not problem.is_solved_by(fit[0]))
    assert len(missed) <= 0.03 * len(cases), missed


@pytest.mark.slow
@pytest.mark.study
@pytest.mark.parametrize("fit", FITS, ids=lambda fit: fit.name)
def test_hard_regressions(fit):
    y = fit.data(0)[1]
    best = fit.reference(y)
    found = toe.curve_fit(
        lambda x, *b: fit.model(np, b, x), fit.x, y, [None] * len(best)
    )
    assert found.chi_square <= np.sum((fit.model(np, best, fit.x) - y) ** 2) * 1.00001


def test_the_seed_decides_all_and_numpys_own_generator_is_left_alone():
    before = np.random.get_state()[1].copy()
    first, second = (toe.curve_fit(decay, T, Y, seed=3)[0] for _ in range(2))
    assert np.array_equal(first, second)
    assert np.array_equal(np.random.get_state()[1], before)


def test_the_search_stays_within_the_bounds():
    f = Counted()
    fit = toe.curve_fit(f, T, Y, bounds=([10, 1.5, -np.inf], [np.inf, 3, 6]))
    assert_same(fit, scipys(decay, T, Y, START))
    assert f.seen(0).min() >= 10
    assert 1.5 <= f.seen(1).min() <= f.seen(1).max() <= 3
    assert f.seen(2).max() <= 6


@pytest.mark.parametrize("centre", [2, 6])
def test_a_partial_start_chooses_the_peak(centre):
    y = np.random.default_rng(0).normal(peak(T, 9, 2, 0.3) + peak(T, 8, 6, 0.3), 0.1)
    for start in ({"centre": centre + 0.1}, [None, centre + 0.1, None]):
        found = toe.curve_fit(peak, T, y, start).values["centre"]
        assert found == pytest.approx(centre, abs=0.05)


def test_a_start_that_fails_is_replaced_and_the_message_says_so():
    fit = toe.curve_fit(decay, T, Y, [20, -1e-9, 1])
    assert "search" in fit.message
    assert_same(fit, scipys(decay, T, Y, START))
    assert "search" not in toe.curve_fit(decay, T, Y, START).message


@pytest.mark.parametrize("seed", range(3))
def test_of_equal_curves_the_plainest_is_reported(seed):
    def wave(x, height, centre, width, omega, phase):
        return peak(x, height, centre, width) * np.sin(omega * x + phase)

    truth = [5, 4, 2, 7, 1]
    y = np.random.default_rng(seed).normal(wave(T, *truth), 0.01)
    np.testing.assert_allclose(
        toe.curve_fit(wave, T, y, seed=seed)[0], truth, atol=0.02
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a, c, w: a * peak(x, 1, c, w) / peak(x, 1, c, w).sum(),
        lambda x, a, c, w: np.convolve(peak(x, a, c, w), [0.5, 0.3, 0.2], "same"),
        lambda x, a, c, w: peak(x, a, c, w) if w > 0 else 1 / 0,
    ],
    ids=["sum", "convolution", "branch"],
)
def test_functions_that_do_not_broadcast(f):
    y = np.random.default_rng(0).normal(f(T, 9, 3, 0.5), 0.02)
    assert_same(toe.curve_fit(f, T, y), scipys(f, T, y, [9, 3, 0.5]))


@pytest.mark.slow
def test_an_ode():
    def f(t, first, rate):
        second_order = lambda _, u: -rate * u * abs(u)  # noqa: E731
        return scipy.integrate.solve_ivp(second_order, (0, 8), [first], t_eval=t).y[0]

    y = np.random.default_rng(0).normal(f(T, 2, 0.4), 0.02)
    assert_same(toe.curve_fit(f, T, y), scipys(f, T, y, [2, 0.4]), 0.05)


@pytest.mark.slow
def test_a_value_that_makes_an_ode_stiff_is_given_up():
    rates = []

    def f(t, rate):
        rates.append(rate)
        return scipy.integrate.solve_ivp(
            lambda _, u: -rate * u, (0, 8), [1], t_eval=t
        ).y[0]

    fit = toe.curve_fit(f, T, np.exp(-0.5 * T), bounds=(0, np.inf))
    assert fit.values["rate"] == pytest.approx(0.5, rel=1e-2)
    assert max(map(np.max, rates)) > 1e9  # That would take billions of steps.
    assert sys.getprofile() is None


def test_a_narrow_peak_among_many_points():
    x = np.linspace(0, 1e4, 50_000)
    y = np.random.default_rng(0).normal(peak(x, 9, 7312, 4), 0.2)
    assert_same(toe.curve_fit(peak, x, y), scipys(peak, x, y, [9, 7312, 4]))
