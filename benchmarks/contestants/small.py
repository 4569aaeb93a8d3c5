"""Small problems as a scientist poses them, with default settings, beside SciPy.

An iteration is one whole fit.
"""

import itertools

import numpy as np
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from benchmarks.contestants import Contestant, Outcome


class _Fits(Contestant):
    packages = ("scipy", "tensorflow", "tf_optim_extras")
    start: np.ndarray

    def __init__(self, ours):
        self.fit = self.ours if ours else self.scipy
        self.p = tf.Variable(self.start)

    def ours(self) -> float:
        """Fit from the start, and return the loss."""
        raise NotImplementedError

    def scipy(self) -> float:
        """Do the same with SciPy."""
        raise NotImplementedError

    def run(self, iterations, watch=None):
        losses = [self.fit() for _ in range(iterations)]
        return Outcome(iterations, iterations, float(losses[-1]))


def damped_cosine(m, x, height, rate, frequency, level):
    return height * m.exp(-rate * x) * m.cos(frequency * x) + level


def points(count, seed):
    x, noise = np.linspace(0, 5, count), np.random.default_rng(seed).normal(size=count)
    return x, damped_cosine(np, x, 3.0, 0.7, 2.0, 0.5) + 0.05 * noise


class Curve(_Fits):
    """A damped cosine through 1,000 points.

    `new` says what each fit has anew: nothing, the "length" of its data, or a "closure"
    over its own data and variable. `errors` adds `covariance`, as `curve_fit` does.
    """

    start = np.array([2.0, 1.0, 1.8, 0.0])

    def __init__(self, ours, new=None, errors=False, **options):
        super().__init__(ours)
        self.new, self.errors, self.options = new, errors, options
        self.sets = itertools.repeat(points(1000, 0))
        if new:
            step = int(new == "length")
            self.sets = iter([points(1000 + step * i, i) for i in range(1000)])

    def residuals(self, x, y):
        return damped_cosine(tf, x, *tf.unstack(self.p)) - y

    def ours(self):
        x, y = next(self.sets)
        if self.new == "closure":
            p = tf.Variable(self.start)
            return toe.least_squares(
                lambda: damped_cosine(tf, x, *tf.unstack(p)) - y, p
            ).loss
        self.p.assign(self.start)
        result = toe.least_squares(self.residuals, self.p, args=(x, y), **self.options)
        if self.errors:
            toe.covariance(self.residuals, self.p, kind="residuals", args=(x, y))
        return result.loss

    def scipy(self):
        found = scipy.optimize.curve_fit(
            lambda *a: damped_cosine(np, *a),
            *next(self.sets),
            self.start,
            full_output=True,
        )
        return np.mean(found[2]["fvec"] ** 2)


def _mixture(m, x, odds, *peaks):
    """Return the negative log-likelihood of two normal peaks, but for a constant."""
    first, second = (
        m.exp(-log_width - ((x - place) / m.exp(log_width)) ** 2 / 2)
        for place, log_width in (peaks[:2], peaks[2:])
    )
    log, total = (np.log, np.sum) if m is np else (tf.math.log, tf.reduce_sum)
    return -total(log((m.exp(odds) * first + second) / (1 + m.exp(odds))))


class Likelihood(_Fits):
    """A mixture of two normal distributions, for 1,000 draws."""

    start = np.array([0.0, -1.0, 0.0, 3.0, 0.0])

    def __init__(self, ours):
        super().__init__(ours)
        rng = np.random.default_rng(0)
        self.x = np.r_[rng.normal(0, 1, 600), rng.normal(4, 0.5, 400)]

    def loss(self, x):
        return _mixture(tf, x, *tf.unstack(self.p))

    def ours(self):
        self.p.assign(self.start)
        return toe.minimize(self.loss, self.p, args=(self.x,)).loss

    def scipy(self):
        return scipy.optimize.minimize(
            lambda p: _mixture(np, self.x, *p), self.start
        ).fun


def _runge_kutta(stack, p, u, h=0.05):
    def slope(u):
        meetings = u[0] * u[1]
        return stack([p[0] * u[0] - p[1] * meetings, p[3] * meetings - p[2] * u[1]])

    a = slope(u)
    b = slope(u + h / 2 * a)
    c = slope(u + h / 2 * b)
    return u + h / 6 * (a + 2 * b + 2 * c + slope(u + h * c))


class Ode(_Fits):
    """The four rates of Lotka and Volterra's equations, through 200 steps."""

    start, first = np.array([1.0, 0.5, 1.0, 0.35]), np.array([2.0, 1.0])

    def __init__(self, ours):
        super().__init__(ours)
        noise = np.random.default_rng(0).normal(0, 0.05, (200, 2))
        self.y = self.path([1.1, 0.4, 0.9, 0.3]) + noise

    def path(self, p):
        states = itertools.accumulate(
            range(200), lambda u, _: _runge_kutta(np.array, p, u), initial=self.first
        )
        return np.array(list(states)[1:])

    def residuals(self, y):
        def step(u, _):
            return _runge_kutta(tf.stack, self.p, u)

        return tf.scan(step, tf.range(200), tf.constant(self.first)) - y

    def ours(self):
        self.p.assign(self.start)
        return toe.least_squares(self.residuals, self.p, args=(self.y,)).loss

    def scipy(self):
        found = scipy.optimize.least_squares(
            lambda p: np.ravel(self.path(p) - self.y), self.start
        )
        return np.mean(found.fun**2)
