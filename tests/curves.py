"""A seeded generator of everyday curve fits, and an independent judge of their ends.

A curve is `f(m, x, *p)`, where `m` is NumPy or `tf.math`. Each unknown has the unit
xᵃ·yᵇ, and a drawn problem gives x and y random units from 1e-12 to 1e12.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe

ROWS = 40
#: Near the truth; 1 of a natural unit; the number 1 in the drawn units; 0.
STARTS = "good", "natural ones", "ones", "zeros"
X, Y, PURE, RATE, SLOPE = (1, 0), (0, 1), (0, 0), (-1, 0), (-1, 1)


class Curve(NamedTuple):
    function: Callable
    x: np.ndarray
    typical: np.ndarray
    powers: np.ndarray


CURVES: list[Curve] = []


def _curve(x, *unknowns):
    def register(function):
        typical, powers = map(np.array, zip(*unknowns, strict=True))
        CURVES.append(Curve(function, x, typical, powers))
        return function

    return register


def _to(end, start=0):
    return np.linspace(start, end, ROWS)


_DOSES = np.r_[0, np.geomspace(0.02, 200, ROWS - 1)]


@_curve(_to(8), (30, Y), (2, X), (5, Y))
def decay(m, x, height, lifetime, floor):
    return height * m.exp(-x / lifetime) + floor


@_curve(_to(20), (12, Y), (0.25, RATE))
def charging(m, x, top, rate):
    return top * (1 - m.exp(-rate * x))


@_curve(_to(10), (8, Y), (3, RATE), (3, Y), (0.3, RATE))
def two_decays(m, x, a, fast, b, slow):
    return a * m.exp(-fast * x) + b * m.exp(-slow * x)


@_curve(_to(10), (20, Y), (4, X), (1.2, X), (3, Y))
def gaussian(m, x, height, centre, width, floor):
    return height * m.exp(-(((x - centre) / width) ** 2) / 2) + floor


@_curve(_to(10), (6, Y), (4, X), (0.8, X))
def lorentzian(m, x, height, centre, width):
    return height / (1 + ((x - centre) / width) ** 2)


@_curve(_to(30), (9, Y), (4, X))
def michaelis_menten(m, x, top, half):
    return top * x / (half + x)


@_curve(_DOSES, (100, Y), (2, X), (1.2, PURE))
def hill(m, x, top, half, n):
    return top / (1 + (x / half) ** n)


@_curve(_to(20), (25, Y), (0.6, RATE), (8, X))
def logistic(m, x, top, rate, middle):
    return top / (1 + m.exp(-rate * (x - middle)))


@_curve(_to(20), (40, Y), (4, PURE), (0.35, RATE))
def gompertz(m, x, top, lag, rate):
    return top * m.exp(-lag * m.exp(-rate * x))


@_curve(_to(12), (5, Y), (3, X), (0.7, PURE))
def stretched_decay(m, x, height, lifetime, power):
    return height * m.exp(-((x / lifetime) ** power))


@_curve(_to(5), (0.3, (-1, 2)))
def diffusion(m, x, coefficient):
    return m.sqrt(4 * coefficient * x)


@_curve(_to(4, 2), (500, Y), (12, X))
def arrhenius(m, x, factor, barrier):
    return factor * m.exp(-barrier / x)


@_curve(_to(6), (3, Y), (0.3, RATE), (1.6, RATE), (0.5, PURE))
def damped_wave(m, x, height, rate, frequency, phase):
    return height * m.exp(-rate * x) * m.sin(frequency * x + phase)


@_curve(_to(4), (2, Y), (1.5, X), (0.15, X))
def fermi_edge(m, x, height, level, temperature):
    return height / (1 + m.exp((x - level) / temperature))


@_curve(_to(24), (15, Y), (0.15, RATE), (1.2, RATE))
def oral_dose(m, x, size, elimination, absorption):
    return size * (m.exp(-elimination * x) - m.exp(-absorption * x))


@_curve(_to(3), (2, Y), (-3, SLOPE), (1.5, (-2, 1)))
def parabola(m, x, a, b, c):
    return a + b * x + c * x * x


class Problem(NamedTuple):
    seed: int
    curve: Curve
    kind: str
    x: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    start: np.ndarray

    def residuals(self, p):
        with np.errstate(all="ignore"):
            return self.curve.function(np, self.x, *p) - self.y

    def loss(self, p):
        with np.errstate(all="ignore"):
            return np.mean(self.residuals(p) ** 2)

    def polished(self, p):
        """The loss after SciPy has gone on from `p`, in units of order 1."""
        units = np.maximum(np.abs(p), np.abs(self.truth))
        size = np.abs(self.y).max()
        try:
            with np.errstate(all="ignore"):
                found = scipy.optimize.least_squares(
                    lambda q: self.residuals(q * units) / size,
                    p / units,
                    "3-point",
                    **dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14),
                    max_nfev=200,
                )
        except ValueError:  # A residual or a difference is not finite.
            return self.loss(p)
        return self.loss(found.x * units)


def draw(seed, decades=12):
    rng = np.random.default_rng(seed)
    curve = CURVES[seed % len(CURVES)]
    kind = STARTS[seed // len(CURVES) % len(STARTS)]
    truth = curve.typical * 10 ** rng.uniform(-0.15, 0.15, len(curve.typical))
    y = curve.function(np, curve.x, *truth)
    y = y + np.ptp(y) * 10 ** rng.uniform(-3, -1.5) * rng.normal(size=ROWS)
    of_x, of_y = 10 ** rng.uniform(-decades, decades, 2)
    units = np.prod(np.array([of_x, of_y]) ** curve.powers, 1)
    good = truth * rng.uniform(0.7, 1.4, len(truth))
    start = [good * units, units, np.ones_like(units), 0 * units][STARTS.index(kind)]
    return Problem(seed, curve, kind, curve.x * of_x, y * of_y, truth * units, start)


class End(NamedTuple):
    solved: bool  # It is as low as the minimum next to the truth.
    claimed: bool
    false: bool  # It is claimed, but polishing lowers it clearly, or it is absurd.


def judged(problem, p, claimed, slack=1e-6):
    loss = problem.loss(p)
    solved = bool(loss <= (1 + 100 * slack) * problem.polished(problem.truth))
    # Polishing cannot leave a plateau or a run-off, but there some unknown is absurd.
    ratios = np.abs(p / problem.truth)
    is_absurd = not solved and not np.all((ratios > 1e-6) & (ratios < 1e6))
    false = claimed and (is_absurd or not problem.polished(p) >= (1 - slack) * loss)
    return End(solved, bool(claimed), bool(false))


@functools.cache
def _posed(function, size, dtype):
    p = tf.Variable(np.zeros(size, dtype))
    return p, lambda x, y: function(tf.math, x, *tf.unstack(p)) - y


def by_us(problem, optimizer=None, dtype="float64", **options):
    """Return the result, and the unknowns."""
    p, misfit = _posed(problem.curve.function, len(problem.start), dtype)
    p.assign(problem.start.astype(dtype))
    args = problem.x.astype(dtype), problem.y.astype(dtype)
    result = toe.least_squares(
        misfit, p, optimizer, args=args, jit_compile=False, fixed_loss=True, **options
    )
    return result, p.numpy().astype(float)


def by_scipy(problem, name):
    """Return the unknowns and "success", from `least_squares` or `minimize`."""
    function = problem.residuals if name == "least_squares" else problem.loss
    try:
        with np.errstate(all="ignore"):
            found = getattr(scipy.optimize, name)(function, problem.start)
    except ValueError:
        return problem.start, False
    return found.x, found.success
