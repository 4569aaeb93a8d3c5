"""Usual models, with random true values and units, for fits without a start.

Data are made in natural units, and then rescaled. Each family of curves holds its
rescaled members, so the lowest χ² is that of SciPy from the truth, rescaled too.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
from numpy import cos, exp, log, pi, sin, sqrt


class Model(NamedTuple):
    f: Callable
    x: np.ndarray
    ranges: tuple[tuple[float, float], ...]
    noise: float  # As a share of the curve's range.
    rescales: str  # Which of x and y may have any unit.


MODELS: dict[str, Model] = {}


def _model(x, *ranges, noise=0.02, rescales="xy"):
    def register(f):
        MODELS[f.__name__] = Model(f, x, ranges, noise, rescales)
        return f

    return register


def _span(low, high, count=120):
    return np.linspace(low, high, count)


_TEN, _DOSES = _span(0, 10), np.geomspace(1e-3, 1e3, 40)
_HEIGHT, _FLOOR, _PHASE = (1, 10), (-3, 3), (-3, 3)
_PLACE, _WIDTH = (2, 8), (0.2, 1.2)


@_model(_TEN, _HEIGHT, _PLACE, _WIDTH, _FLOOR)
def gaussian(x, a, centre, width, floor):
    return a * exp(-((x - centre) ** 2) / (2 * width**2)) + floor


@_model(_span(6500, 6600, 400), (-5, -1), (6520, 6580), (0.3, 2), (8, 10), (0, 1e-2))
def line_on_a_slope(x, depth, centre, width, floor, slope):
    return depth * exp(-(((x - centre) / width) ** 2) / 2) + floor + slope * x


@_model(_TEN, _HEIGHT, _PLACE, (0.05, 1))
def normal_by_variance(x, area, mean, variance):
    return area / sqrt(2 * pi * variance) * exp(-((x - mean) ** 2) / (2 * variance))


@_model(_TEN, _HEIGHT, _PLACE, _WIDTH, _FLOOR)
def lorentzian(x, area, centre, width, floor):
    return area / pi * width / ((x - centre) ** 2 + width**2) + floor


@_model(_TEN, _HEIGHT, _PLACE, (0.2, 0.6), (0.2, 0.6), noise=0.01)
def voigt(x, area, centre, sigma, gamma):
    return area * scipy.special.voigt_profile(x - centre, sigma, gamma)


@_model(_TEN, _HEIGHT, _PLACE, _WIDTH, (0.2, 0.8), _FLOOR)
def pseudo_voigt(x, a, centre, width, share, floor):
    z = ((x - centre) / width) ** 2
    return a * (share / (1 + z) + (1 - share) * 2.0**-z) + floor


@_model(_TEN, (3, 9), (2, 4), (0.3, 0.8), (3, 9), (5.5, 8), (0.3, 0.8))
def two_gaussians(x, a1, c1, w1, a2, c2, w2):
    return gaussian(x, a1, c1, w1, 0) + gaussian(x, a2, c2, w2, 0)


@_model(
    _span(0, 10, 300),
    *(r for c in (1.5, 4, 7) for r in ((2, 9), (c, c + 1.5), (0.1, 0.4))),
    _FLOOR,
)
def three_lorentzians(x, a1, c1, w1, a2, c2, w2, a3, c3, w3, floor):
    peaks = (a1, c1, w1), (a2, c2, w2), (a3, c3, w3)
    return floor + sum(a / (1 + ((x - c) / w) ** 2) for a, c, w in peaks)


@_model(_span(0, 10, 200), (5, 10), (0.2, 0.6), (2, 5), (3, 8), (0.15, 0.5))
def peak_on_a_decay(x, b, rate, a, centre, width):
    return b * exp(-rate * x) + gaussian(x, a, centre, width, 0)


@_model(_TEN, _HEIGHT, (2, 4), (0.2, 0.6), (0.5, 2))
def tailing_peak(x, area, centre, sigma, tau):
    z = (sigma / tau - (x - centre) / sigma) / sqrt(2)
    tail = exp((sigma / tau) ** 2 / 2 - (x - centre) / tau)
    return area / (2 * tau) * tail * scipy.special.erfc(z)


@_model(_span(0.05, 20), _HEIGHT, (0.5, 2), (0.2, 0.7))
def log_normal(x, area, mu, sigma):
    return area / (x * sigma) * exp(-((log(x) - mu) ** 2) / (2 * sigma**2))


@_model(_TEN, _HEIGHT, _PLACE, (0.3, 1), (-3, 3), _FLOOR)
def fano(x, a, centre, width, q, floor):
    z = (x - centre) / width
    return a * (q + z) ** 2 / (1 + z * z) + floor


@_model(_span(0.1, 10), _HEIGHT, (3, 7), (0.2, 1))
def resonance(x, force, natural, friction):
    return force / sqrt((natural**2 - x**2) ** 2 + (friction * x) ** 2)


@_model(_span(0.1, 10), _HEIGHT, (1, 4), (0.5, 1.5))
def gamma_variate(x, a, power, scale):
    return a * x**power * exp(-x / scale)


@_model(
    np.mgrid[:15, :15].reshape(2, -1) * 1.0, _HEIGHT, (4, 10), (4, 10), (1, 2), _FLOOR
)
def spot(xy, a, x0, y0, width, floor):
    return a * exp(-((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / (2 * width**2)) + floor


@_model(_TEN, _HEIGHT, (0.5, 4), _FLOOR)
def decay(x, a, tau, floor):
    return a * exp(-x / tau) + floor


@_model(_span(1990, 2020, 31), _HEIGHT, (0.03, 0.2), rescales="y")
def growth(year, a, rate):
    return a * exp(rate * (year - 2000))


@_model(_TEN, (3, 9), (0.2, 0.5), (3, 9), (2, 4), _FLOOR, noise=0.003)
def two_decays(x, a1, tau1, a2, tau2, floor):
    return a1 * exp(-x / tau1) + a2 * exp(-x / tau2) + floor


@_model(
    _span(0, 10, 300), (3, 9), (6, 10), (3, 9), (1, 2), (3, 9), (0.1, 0.3), noise=1e-3
)
def three_decays(x, a1, k1, a2, k2, a3, k3):
    return a1 * exp(-k1 * x) + a2 * exp(-k2 * x) + a3 * exp(-k3 * x)


@_model(_TEN, _HEIGHT, (1, 3), (0.4, 0.9), noise=0.01)
def stretched(x, a, tau, beta):
    return a * exp(-((x / tau) ** beta))


@_model(_span(0, 24, 30), _HEIGHT, (1, 3), (0.1, 0.3))
def oral_dose(x, dose, absorption, elimination):
    gap = exp(-elimination * x) - exp(-absorption * x)
    return dose * absorption / (absorption - elimination) * gap


@_model(_TEN, _HEIGHT, (1, 3), (0.8, 1))
def inversion_recovery(x, a, t1, efficiency):
    return a * abs(1 - 2 * efficiency * exp(-x / t1))


@_model(_span(280, 380, 25), (1e5, 1e7), (3e4, 8e4), noise=0.005, rescales="y")
def arrhenius(kelvin, factor, energy):
    return factor * exp(-energy / (8.314 * kelvin))


@_model(_span(0.4, 0.7, 40), _HEIGHT, (1, 2), noise=0.005)
def diode(x, leak, ideality):
    return leak * (exp(x / (0.02585 * ideality)) - 1)


@_model(_span(0.2, 5), _HEIGHT, (2, 8))
def planck(x, a, b):
    return a / x**5 / (exp(b / x) - 1)


@_model(_TEN, _HEIGHT, (1, 4), (3, 7), _FLOOR)
def logistic(x, top, rate, middle, floor):
    return top / (1 + exp(-rate * (x - middle))) + floor


@_model(_DOSES, (0, 1), (5, 10), (0.05, 20), (0.7, 2.5))
def hill(x, bottom, top, half, n):
    return bottom + (top - bottom) / (1 + (half / x) ** n)


@_model(_span(-10, -3, 30), (0, 1), (5, 10), (-8, -5), (0.7, 2), rescales="y")
def log_dose(x, bottom, top, log_half, n):
    return bottom + (top - bottom) / (1 + 10 ** ((log_half - x) * n))


@_model(_TEN, _HEIGHT, (3, 20), (0.5, 1.2))
def gompertz(x, top, lag, rate):
    return top * exp(-lag * exp(-rate * x))


@_model(_TEN, _HEIGHT, (1, 3), (3, 6), (0.4, 2.5), noise=0.005)
def richards(x, top, rate, middle, shape):
    return top / (1 + exp(-rate * (x - middle))) ** (1 / shape)


@_model(_TEN, _HEIGHT, _PLACE, (0.1, 1), _FLOOR)
def edge(x, a, place, width, floor):
    return a * scipy.special.erf((x - place) / width) + floor


@_model(_TEN, _HEIGHT, (3, 6), (1.5, 5))
def weibull(x, top, scale, shape):
    return top * (1 - exp(-((x / scale) ** shape)))


@_model(_TEN, (2, 5), (2, 4), (0.1, 0.4), (2, 5), (6, 8), (0.1, 0.4), _FLOOR)
def two_steps(x, a1, c1, w1, a2, c2, w2, floor):
    return a1 * np.tanh((x - c1) / w1) + a2 * np.tanh((x - c2) / w2) + floor


@_model(_span(0, 10, 200), _HEIGHT, (0.3, 4), _PHASE, _FLOOR, noise=0.1)
def sine(x, a, frequency, phase, floor):
    return a * sin(2 * pi * frequency * x + phase) + floor


@_model(np.sort(np.random.default_rng(0).uniform(0, 100, 90)), _HEIGHT, (3, 20), _PHASE)
def uneven_sine(x, a, period, phase):
    return a * cos(2 * pi * x / period + phase)


@_model(_span(0, 10, 200), _HEIGHT, (1.5, 6), (3, 20), _PHASE, _FLOOR)
def ringing(x, a, tau, omega, phase, floor):
    return a * exp(-x / tau) * cos(omega * x + phase) + floor


@_model(_span(0, 10, 300), (3, 9), (2, 9), _PHASE, (1, 3), (11, 25), _PHASE)
def two_tones(x, a1, w1, p1, a2, w2, p2):
    return a1 * sin(w1 * x + p1) + a2 * sin(w2 * x + p2)


@_model(_span(0, 10, 300), _HEIGHT, (2, 5), (0.1, 0.4), _PHASE)
def chirp(x, a, omega, sweep, phase):
    return a * sin(omega * x + sweep * x**2 + phase)


@_model(_span(0, 10, 300), _HEIGHT, (4, 6), (1, 2), (6, 20))
def wave_packet(x, a, centre, width, k):
    return gaussian(x, a, centre, width, 0) * cos(k * (x - centre))


@_model(_span(-5, 5, 200), _HEIGHT, (-1, 1), (0.5, 1.5), (0, 1), noise=0.01)
def single_slit(x, a, centre, width, floor):
    return a * np.sinc((x - centre) / width) ** 2 + floor


@_model(_span(1, 100, 60), _HEIGHT, (0.3, 2.5))
def power_law(x, a, power):
    return a * x**power


@_model(np.geomspace(1, 1e3, 50), _HEIGHT, (0.3, 1.2), (0.5, 2), noise=0.005)
def learning_curve(x, a, power, floor):
    return a * x**-power + floor


@_model(_span(0, 9), _HEIGHT, (9.2, 10), (0.25, 0.6), noise=0.01)
def order_parameter(x, a, critical, beta):
    return a * (1 - x / critical) ** beta


@_model(_span(0.1, 10), _HEIGHT, (3, 6), (0.3, 1.5), (-2, -0.5), noise=0.01)
def broken_power_law(x, a, knee, below, above):
    return a * (x / knee) ** np.where(x < knee, below, above)


@_model(_span(0, 30, 20), _HEIGHT, (1, 8))
def michaelis_menten(x, top, half):
    return top * x / (half + x)


@_model(_span(0, 50, 40), _HEIGHT, (1, 4), (10, 30), noise=0.01)
def substrate_inhibition(x, top, half, inhibition):
    return top * x / (half + x + x**2 / inhibition)


@_model(_TEN, (1, 3), (-2, 2), (0.5, 1), (-0.4, -0.2), (0.06, 0.1), noise=0.005)
def quadratic_ratio(x, a, b, c, d, e):
    return (a + b * x + c * x**2) / (1 + d * x + e * x**2)


@_model(_TEN, (0.1, 0.3), (0.1, 0.5), (0.02, 0.1), noise=0.005)
def reciprocal(x, a, b, c):
    return 1 / (a + b * x + c * x**2)


@_model(_span(0.95, 2.5), _HEIGHT, (0.98, 1.05))
def lennard_jones(x, depth, size):
    return 4 * depth * ((size / x) ** 12 - (size / x) ** 6)


@_model(_span(0.6, 5), _HEIGHT, (1, 2), (1, 1.5), _FLOOR)
def morse(x, depth, stiffness, bond, floor):
    return depth * (1 - exp(-stiffness * (x - bond))) ** 2 + floor


@_model(np.geomspace(1e-2, 1e3, 60), (0.1, 1), (5, 10), (0.3, 3), (0.6, 0.95))
def cole_cole(omega, series, parallel, tau, alpha):
    return series + parallel / (1 + (1j * omega * tau) ** alpha)


class Problem(NamedTuple):
    f: Callable
    x: np.ndarray
    y: np.ndarray
    least: float  # χ² at the minimum next to the truth.
    unknowns: int

    def is_solved_by(self, values) -> bool:
        with np.errstate(all="ignore"):
            misfit = np.sum(abs(self.f(self.x, *values) - self.y) ** 2)
        return bool(misfit <= self.least * (1 + 1e-5))


def with_scipy(f, x, y, start):
    """Return SciPy's fit, or NaN. It needs a complex curve as two real ones."""

    def parts(values):
        return np.r_[values.real, values.imag] if np.iscomplexobj(y) else values

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return scipy.optimize.curve_fit(
                lambda x, *p: parts(f(x, *p)), x, parts(y), start, maxfev=20_000
            )[0]
        except RuntimeError:
            return np.full(len(start), np.nan)


def draw(name: str, seed: int, decades: float = 9) -> Problem:
    """Return data whose units are up to so many powers of ten from the natural ones."""
    f, x, ranges, noise, rescales = MODELS[name]
    random = np.random.default_rng([seed, *name.encode()])
    truth = random.uniform(*np.transpose(ranges))
    curve = f(x, *truth)
    errors = random.normal(0, noise * np.ptp(curve.real), (2, len(curve)))
    y = curve + errors[0] + (1j * errors[1] if np.iscomplexobj(curve) else 0)
    least = np.sum(abs(f(x, *with_scipy(f, x, y, truth)) - y) ** 2)
    x_unit, y_unit = (
        10 ** random.uniform(-decades, decades) if axis in rescales else 1.0
        for axis in "xy"
    )
    return Problem(f, x * x_unit, y * y_unit, least * y_unit**2, len(truth))
