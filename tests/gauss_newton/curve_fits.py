"""Hard curve fits: classic models, with seeded noise on made-up data.

A model is `f(m, b, x)`, where `m` is NumPy or `tf.math`. The reference is the
least-squares solution next to the true parameters, found by Gauss-Newton steps
with complex-step derivatives.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Fit(NamedTuple):
    name: str
    model: Callable
    x: np.ndarray
    truth: np.ndarray
    noise: float
    starts: tuple[np.ndarray, ...]

    def data(self, seed=0):
        errors = np.random.default_rng(seed).normal(0, self.noise, len(self.x))
        return self.x, self.model(np, self.truth, self.x) + errors

    def jacobian(self, b):
        steps = 1e-100j * np.eye(len(b))
        return np.stack([self.model(np, b + s, self.x).imag for s in steps], 1) * 1e100

    def reference(self, y):
        b = self.truth
        for _ in range(400):
            jacobian = self.jacobian(b)
            norms = np.linalg.norm(jacobian, axis=0)
            misfit = y - self.model(np, b, self.x)
            b = b + 0.3 * np.linalg.lstsq(jacobian / norms, misfit)[0] / norms
        return b


def digits(found, reference):
    """The correct digits of the worst parameter, up to 11."""
    return -np.log10(max(np.abs(found / reference - 1).max(), 1e-11))


FITS: list[Fit] = []


def _fit(x, truth, noise, *starts):
    def register(model):
        arrays = tuple(np.array(start, float) for start in starts)
        FITS.append(
            Fit(model.__name__, model, x, np.array(truth, float), noise, arrays)
        )
        return model

    return register


_span = np.linspace


@_fit(_span(75, 760, 14), [240, 5.5e-4], 0.1, [500, 1e-4], [1, 1e-2])
def adsorption(m, b, x):
    return b[0] * (1 - m.exp(-b[1] * x))


@_fit(np.array([1.0, 2, 3, 5, 7, 10]), [214, 0.55], 15, [1, 1], [100, 0.75])
def oxygen_demand(m, b, x):
    return b[0] * (1 - m.exp(-b[1] * x))


@_fit(_span(0.5, 6, 54), [0.17, 5e-3, 1.2e-2], 3, [0.1, 0.01, 0.02], [1, 1, 1])
def ultrasound(m, b, x):
    return m.exp(-b[0] * x) / (b[1] + b[2] * x)


@_fit(
    _span(0, 1.15, 24),
    [0.095, 1, 0.86, 3, 1.56, 5],
    1e-6,
    [1.2, 0.3, 5.6, 5.5, 6.5, 7.6],
    [0.5, 0.7, 3.6, 4.2, 4, 6.3],
)
def three_decays(m, b, x):
    return b[0] * m.exp(-b[1] * x) + b[2] * m.exp(-b[3] * x) + b[4] * m.exp(-b[5] * x)


@_fit(
    _span(1, 250, 250),
    [99, 0.011, 101, 112, 23, 74, 148, 20],
    2.5,
    [95, 0.009, 90, 113, 20, 74, 140, 20],
)
def blended_peaks(m, b, x):
    first, second = (b[i] * m.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * m.exp(-b[1] * x) + first + second


@_fit(
    _span(15, 850, 236),
    [1.08, -0.123, 4.09e-3, -1.43e-6, -5.76e-3, 2.41e-4, -1.23e-7],
    0.08,
    [10, -1, 0.05, -1e-5, -0.05, 1e-3, -1e-6],
    [1, -0.1, 5e-3, -1e-6, -5e-3, 1e-4, -1e-7],
)
@_fit(
    _span(-3, 2.2, 37),
    [1288, 1491, 583, 75.4, 0.966, 0.398, 0.0497],
    5,
    [1000, 1000, 400, 40, 0.7, 0.3, 0.03],
)
def cubic_ratio(m, b, x):
    top = b[0] + x * (b[1] + x * (b[2] + x * b[3]))
    return top / (1 + x * (b[4] + x * (b[5] + x * b[6])))


@_fit(
    _span(0, 320, 33),
    [0.375, 1.94, -1.46, 0.0129, 0.0221],
    1e-3,
    [50, 150, -100, 1, 2],
    [0.5, 1.5, -1, 0.01, 0.02],
)
def two_decays(m, b, x):
    return b[0] + b[1] * m.exp(-x * b[3]) + b[2] * m.exp(-x * b[4])


@_fit(
    1 / np.array([0.25, 0.5, 1, 2, 4, 6, 8, 10, 12, 14, 16]),
    [0.193, 0.191, 0.123, 0.136],
    3e-3,
    [25, 39, 41.5, 39],
    [0.25, 0.39, 0.415, 0.39],
)
def enzyme(m, b, x):
    return b[0] * (x * x + x * b[1]) / (x * x + x * b[2] + b[3])


@_fit(_span(50, 125, 16), [5.6e-3, 6181, 345], 2.6, [2, 4e5, 2.5e4], [0.02, 4e3, 250])
def thermistor(m, b, x):
    return b[0] * m.exp(b[1] / (x + b[2]))


@_fit(_span(400, 500, 35), [1.55, 4.09, 451.5], 6e-3, [1, 10, 480], [1.5, 5, 450])
def narrow_peak(m, b, x):
    return b[0] / b[1] * m.exp(-0.5 * ((x - b[2]) / b[1]) ** 2)


@_fit(_span(9, 79, 9), [72.5, 2.62, 0.0674], 1.2, [100, 1, 0.1])
def logistic(m, b, x):
    return b[0] / (1 + m.exp(b[1] - b[2] * x))


@_fit(_span(1, 15, 15), [700, 5.28, 0.76, 1.28], 15, [100, 10, 1, 1])
def richards(m, b, x):
    return b[0] / (1 + m.exp(b[1] - b[2] * x)) ** (1 / b[3])


@_fit(_span(7.4, 12.3, 154), [-2524, 46.7, 0.932], 2e-4, [-2000, 50, 0.8])
def magnetisation(m, b, x):
    return b[0] * (b[1] + x) ** (-1 / b[2])


@_fit(
    _span(1, 168, 168),
    [10.5, 3.1, 0.53, 44.3, -1.6, 0.53, 26.9, 0.21, 1.5],
    2.2,
    [11, 3, 0.5, 40, -0.7, -1.3, 25, -0.3, 1.4],
)
def three_cycles(m, b, x):
    def cycle(period, cosine, sine):
        angle = x * (2 * np.pi) / period
        return cosine * m.cos(angle) + sine * m.sin(angle)

    return (
        b[0] + cycle(12, b[1], b[2]) + cycle(b[3], b[4], b[5]) + cycle(b[6], b[7], b[8])
    )


@_fit(_span(280, 400, 25), [3e11, 1.2e-19], 0.2, [1e9, 1e-19], [1e13, 1.5e-19])
def arrhenius_in_si_units(m, b, x):
    return b[0] * m.exp(-b[1] / (x * 1.380649e-23))
