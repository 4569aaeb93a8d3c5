"""Calls of `curve_fit`, ours and SciPy's, and Cpufit. An iteration is one fit."""

import ctypes
import os
import time
import warnings

import numpy as np
import scipy.integrate
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from benchmarks import usual_models
from benchmarks.contestants import Contestant, Outcome, small


class _CurveFits(Contestant):
    """Fits the first rows of `y`. The loss is the mean χ² of the first hundred."""

    packages = ("scipy", "tensorflow", "tf_optim_extras")
    dtype = "float64"
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray

    def __init__(self, who, library="np"):
        self.fit, self.m = getattr(self, who), {"np": np, "tf": tf}[library]

    def ours(self, count):
        rows = slice(count) if count > 1 else 0
        y, starts = self.y[rows], self.starts[rows]
        return np.atleast_2d(
            toe.curve_fit(self.f, self.x, y, starts, dtype=self.dtype)[0]
        )

    def scipy(self, count):
        pairs = zip(self.y[:count], self.starts, strict=False)
        return [scipy.optimize.curve_fit(self.f, self.x, *pair)[0] for pair in pairs]

    def run(self, iterations, watch=None):
        self.found = self.fit(iterations)
        return Outcome(iterations, iterations, 0.0)

    def initial_loss(self):
        """Return the loss after the last run, so that it is not timed."""
        pairs = zip(np.asarray(self.found[:100], float), self.y, strict=False)
        return float(np.mean([np.sum((self.f(self.x, *p) - y) ** 2) for p, y in pairs]))


class Formula(_CurveFits):
    """The curve of `small.Curve`."""

    def __init__(self, who):
        super().__init__(who)
        self.x, y = small.points(1000, 0)
        self.y, self.starts = y[None], small.Curve.start[None]

    def f(self, x, height, rate, frequency, level):
        return small.damped_cosine(np, x, height, rate, frequency, level)


class Epidemic(_CurveFits):
    """Two rates and the first cases, through `solve_ivp`, with new noise each time."""

    def __init__(self, who, rtol):
        super().__init__(who)
        self.x, self.rtol = np.linspace(0, 60, 61), rtol
        self.y = np.random.default_rng(0).normal(
            self.f(self.x, 0.5, 0.15, 2), 5, (20, 61)
        )
        self.starts = np.tile([0.4, 0.1, 1.0], (20, 1))

    def f(self, t, infection, recovery, first):
        def rates(_, u):
            new = infection * u[0] * u[1] / 1000
            return [-new, new - recovery * u[1]]

        span, start = (0, t[-1]), [1000 - first, first]
        return scipy.integrate.solve_ivp(
            rates, span, start, t_eval=t, rtol=self.rtol
        ).y[1]

    def ours(self, count):
        pairs = zip(self.y[:count], self.starts, strict=False)
        return [toe.curve_fit(self.f, self.x, *pair)[0] for pair in pairs]


class Decays(_CurveFits):
    """Decays of 256 points, which all have one start."""

    def __init__(self, who, library="np"):
        super().__init__(who)
        random, self.x = np.random.default_rng(0), np.linspace(0, 12, 256)
        truth = random.uniform([200, 1, 5], [1000, 4, 20], (2000, 3))
        self.y = random.poisson(self.f(self.x, *truth.T[..., None])) * 1.0
        self.starts = np.tile([500.0, 2.0, 10.0], (2000, 1))
        super().__init__(who, library)

    def f(self, t, height, lifetime, floor):
        return height * self.m.exp(-t / lifetime) + floor


class Spots(_CurveFits):
    """Gaussian spots of 5 × 5 pixels, with starts up to a tenth off the truth."""

    dtype = "float32"

    def __init__(self, who, count, library="np"):
        super().__init__(who)
        self.x = np.mgrid[:5, :5].reshape(2, -1)[::-1].astype("float32")
        self.y, self.starts = (np.empty((count, n), "float32") for n in (25, 5))
        for first in range(0, count, 10_000):  # In parts, to keep the peak memory low.
            random, rows = np.random.default_rng(first), slice(first, first + 10_000)
            truth = random.uniform(
                [400, 1.5, 1.5, 0.9, 5], [600, 2.5, 2.5, 1.1, 15], (10_000, 5)
            )
            size = len(self.y[rows])
            self.y[rows] = random.poisson(self.f(self.x, *truth.T[..., None]))[:size]
            self.starts[rows] = (truth * random.uniform(0.9, 1.1, truth.shape))[:size]
        if who == "scipy":  # Its differences need float64.
            self.x, self.starts = self.x.astype(float), self.starts.astype(float)
        super().__init__(who, library)

    def f(self, xy, height, x0, y0, width, floor):
        square = (xy[0] - x0) ** 2 + (xy[1] - y0) ** 2
        return height * self.m.exp(-square / (2 * width**2)) + floor

    def initial_loss(self):
        self.m, before = np, self.m
        try:
            return super().initial_loss()
        finally:
            self.m = before

    def cpufit(self, count):
        """Its default tolerance and iterations. It gives no errors."""
        found, states = np.empty((count, 5), "float32"), np.empty((2, count), "int32")
        arrays = [self.y, self.starts, np.ones(5, "int32"), found, *states]
        arrays.append(np.empty(count, "float32"))
        y, starts, free, values, state, steps, misfits = (a.ctypes for a in arrays)
        size, gauss_2d, squares = ctypes.c_size_t, 1, 0
        failed = ctypes.CDLL(os.environ["CPUFIT"]).cpufit(
            *(size(count), size(25), y, None, gauss_2d, starts, ctypes.c_float(1e-4)),
            *(25, free, squares, size(0), None, values, state, misfits, steps),
        )
        if failed:
            raise RuntimeError("Cpufit has refused the problem.")
        return found


class NoStart(Contestant):
    """A usual model without `p0`, which for SciPy means ones."""

    packages = _CurveFits.packages

    def train(self, _, options):
        """Return the seconds, and whether the lowest minimum was reached, by each."""
        problem = usual_models.draw(**options)
        began = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", toe.UsageWarning)
            fit = toe.curve_fit(*problem[:3])
        seconds = time.perf_counter() - began
        theirs = usual_models.with_scipy(*problem[:3], np.ones(problem.unknowns))
        ours = fit.success and problem.is_solved_by(fit.values.values())
        return [seconds, ours, problem.is_solved_by(theirs)]
