"""The 35 test problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981).

Each function maps a flat vector of any float dtype to its residuals. NumPy
arrays stand to the right of tensors, so that they take the tensor's dtype.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Problem(NamedTuple):
    """`minima` holds the known minimum values, to six digits, the lowest first."""

    name: str
    residuals: Callable[[tf.Tensor], tf.Tensor]
    start: np.ndarray
    minima: tuple[float, ...]

    def loss(self, x):
        return tf.reduce_sum(tf.square(self.residuals(tf.convert_to_tensor(x))))


PROBLEMS: list[Problem] = []


def _problem(start, *minima):
    def register(residuals):
        PROBLEMS.append(
            Problem(residuals.__name__, residuals, np.array(start, float), minima)
        )
        return residuals

    return register


def _count(n):
    return np.arange(1.0, n + 1)


def _table(text):
    return np.array(text.split(), float)


def _times(matrix, x):
    return tf.linalg.matvec(tf.constant(matrix, x.dtype), x)


def _neighbours(x):
    padded = tf.pad(x, [[1, 1]])
    return padded[:-2], padded[2:]


@_problem([-1.2, 1], 0.0)
def rosenbrock(x):
    a, b = tf.unstack(tf.reshape(x, [-1, 2]), axis=1)
    return tf.concat([10 * (b - a * a), 1 - a], 0)


@_problem([0.5, -2], 0.0, 48.9842)
def freudenstein_roth(x):
    a, b = tf.unstack(x)
    return tf.stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


@_problem([0, 1], 0.0)
def powell_badly_scaled(x):
    a, b = tf.unstack(x)
    return tf.stack([1e4 * a * b - 1, tf.exp(-a) + tf.exp(-b) - 1.0001])


@_problem([1, 1], 0.0)
def brown_badly_scaled(x):
    a, b = tf.unstack(x)
    return tf.stack([a - 1e6, b - 2e-6, a * b - 2])


@_problem([1, 1], 0.0)
def beale(x):
    a, b = tf.unstack(x)
    return a * (1 - tf.stack([b, b * b, b * b * b])) - np.array([1.5, 2.25, 2.625])


@_problem([0.3, 0.4], 124.362)
def jennrich_sampson(x):
    a, b = tf.unstack(x)
    i = _count(10)
    return tf.exp(a * i) + tf.exp(b * i) - (2 + 2 * i)


@_problem([-1, 0, 0], 0.0)
def helical_valley(x):
    a, b, c = tf.unstack(x)
    turns = tf.atan(b / a) / (2 * np.pi) + 0.5 * tf.cast(a < 0, x.dtype)
    return tf.stack([10 * (c - 10 * turns), 10 * (tf.sqrt(a * a + b * b) - 1), c])


@_problem([1, 1, 1], 8.21487e-3, 17.4286)
def bard(x):
    a, b, c = tf.unstack(x)
    y = _table(".14 .18 .22 .25 .29 .32 .35 .39 .37 .58 .73 .96 1.34 2.1 4.39")
    u = _count(15)
    v = 16 - u
    return a + 1 / (b * (v / u) + c * (np.minimum(u, v) / u)) - y


@_problem([0.4, 1, 0], 1.12793e-8)
def gaussian(x):
    a, b, c = tf.unstack(x)
    half = _table(".0009 .0044 .0175 .054 .1295 .242 .3521")
    y = np.concatenate([half, [0.3989], half[::-1]])
    return a * tf.exp(-b * tf.square(c - (8 - _count(15)) / 2) / 2) - y


@_problem([0.02, 4000, 250], 87.9458)
def meyer(x):
    a, b, c = tf.unstack(x)
    y = _table(
        "34780 28610 23650 19630 16370 13720 11540 9744 "
        "8261 7030 6005 5147 4427 3820 3307 2872"
    )
    return a * tf.exp(b / (c + (45 + 5 * _count(16)))) - y


@_problem([5, 2.5, 0.15], 0.0)
def gulf(x):
    a, b, c = tf.unstack(x)
    t = _count(99) / 100
    y = 25 + (-50 * np.log(t)) ** (2 / 3)
    return tf.exp(-(tf.abs(b - y) ** c) / a) - t


@_problem([0, 10, 20], 0.0)
def box_3d(x):
    a, b, c = tf.unstack(x)
    t = _count(10) / 10
    return tf.exp(-a * t) - tf.exp(-b * t) - c * (np.exp(-t) - np.exp(-10 * t))


@_problem([3, -1, 0, 1], 0.0)
def powell_singular(x):
    a, b, c, d = tf.unstack(tf.reshape(x, [-1, 4]), axis=1)
    squares = [tf.square(b - 2 * c), 10**0.5 * tf.square(a - d)]
    return tf.concat([a + 10 * b, 5**0.5 * (c - d), *squares], 0)


@_problem([-3, -1, -3, -1], 0.0)
def wood(x):
    a, b, c, d = tf.unstack(x)
    valleys = [10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c]
    return tf.stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


@_problem([0.25, 0.39, 0.415, 0.39], 3.07505e-4, 1.02734e-3)
def kowalik_osborne(x):
    a, b, c, d = tf.unstack(x)
    y = _table(".1957 .1947 .1735 .16 .0844 .0627 .0456 .0342 .0323 .0235 .0246")
    u = _table("4 2 1 .5 .25 .167 .125 .1 .0833 .0714 .0625")
    return a * (b * u + u * u) / (c * u + d + u * u) - y


@_problem([25, 5, -5, -1], 85822.2)
def brown_dennis(x):
    a, b, c, d = tf.unstack(x)
    t = _count(20) / 5
    return tf.square(a + b * t - np.exp(t)) + tf.square(c + d * np.sin(t) - np.cos(t))


@_problem([0.5, 1.5, -1, 0.01, 0.02], 5.46489e-5)
def osborne_1(x):
    a, b, c, d, e = tf.unstack(x)
    y = _table(
        ".844 .908 .932 .936 .925 .908 .881 .850 .818 .784 .751 "
        ".718 .685 .658 .628 .603 .580 .558 .538 .522 .506 .490 "
        ".478 .467 .457 .448 .438 .431 .424 .420 .414 .411 .406"
    )
    t = 10.0 * np.arange(33)
    return a + b * tf.exp(-d * t) + c * tf.exp(-e * t) - y


@_problem([1, 2, 1, 1, 1, 1], 0.0, 5.65565e-3)
def biggs_exp6(x):
    a, b, c, d, e, f = tf.unstack(x)
    t = _count(13) / 10
    y = np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)
    return c * tf.exp(-a * t) - d * tf.exp(-b * t) + f * tf.exp(-e * t) - y


@_problem([1.3, 0.65, 0.65, 0.7, 0.6, 3, 5, 7, 2, 4.5, 5.5], 4.01377e-2)
def osborne_2(x):
    y = _table(
        "1.366 1.191 1.112 1.013 .991 .885 .831 .847 .786 .725 .746 .679 .608 "
        ".655 .616 .606 .602 .626 .651 .724 .649 .649 .694 .644 .624 .661 "
        ".612 .558 .533 .495 .500 .423 .395 .375 .372 .391 .396 .405 .428 "
        ".429 .523 .562 .607 .653 .672 .708 .633 .668 .645 .632 .591 .559 "
        ".597 .625 .739 .710 .729 .720 .636 .581 .428 .292 .162 .098 .054"
    )
    t = np.arange(65) / 10
    bumps = x[1:4] * tf.exp(-tf.square(x[8:] - t[:, None]) * x[5:8])
    return x[0] * tf.exp(-x[4] * t) + tf.reduce_sum(bumps, 1) - y


@_problem(np.zeros(6), 2.28767e-3)
def watson(x):
    t, j = _count(29)[:, None] / 29, np.arange(6)
    defect = _times(j * t ** (j - 1.0), x) - tf.square(_times(t**j, x)) - 1
    return tf.concat([defect, x[:1], x[1:2] - tf.square(x[:1]) - 1], 0)


@_problem([-1.2, 1] * 5, 0.0)
def extended_rosenbrock(x):
    return rosenbrock(x)


@_problem([3, -1, 0, 1] * 3, 0.0)
def extended_powell(x):
    return powell_singular(x)


@_problem(_count(10), 7.08765e-5)
def penalty_1(x):
    return tf.concat([1e-5**0.5 * (x - 1), [tf.reduce_sum(x * x) - 0.25]], 0)


@_problem(np.full(10, 0.5), 2.93660e-4)
def penalty_2(x):
    i = _count(10)
    e, y = tf.exp(x / 10), np.exp(i / 10)
    small = tf.concat([e[1:] + e[:-1] - (y[1:] + y[:-1]), e[1:] - np.exp(-0.1)], 0)
    last = tf.reduce_sum(x * x * i[::-1]) - 1
    return tf.concat([x[:1] - 0.2, 1e-5**0.5 * small, [last]], 0)


@_problem(1 - _count(10) / 10, 0.0)
def variably_dimensioned(x):
    total = tf.reduce_sum((x - 1) * _count(10))
    return tf.concat([x - 1, [total, total * total]], 0)


# The paper gives only 0. Descent from its start finds the second value.
@_problem(np.full(10, 0.1), 0.0, 2.79506e-5)
def trigonometric(x):
    versine = 1 - tf.cos(x)
    return tf.reduce_sum(versine) + versine * _count(10) - tf.sin(x)


@_problem(np.full(10, 0.5), 0.0, 1.0)
def brown_almost_linear(x):
    return tf.concat([x[:-1] + tf.reduce_sum(x) - 11, [tf.reduce_prod(x) - 1]], 0)


_GRID = _count(10) / 11


@_problem(_GRID * (_GRID - 1), 0.0)
def discrete_boundary_value(x):
    left, right = _neighbours(x)
    return 2 * x - left - right + (x + _GRID + 1) ** 3 / (2 * 11**2)


@_problem(_GRID * (_GRID - 1), 0.0)
def discrete_integral(x):
    green = np.minimum.outer(_GRID, _GRID) * (1 - np.maximum.outer(_GRID, _GRID))
    return x + _times(green, (x + _GRID + 1) ** 3) / (2 * 11)


@_problem(-np.ones(10), 0.0)
def broyden_tridiagonal(x):
    left, right = _neighbours(x)
    return (3 - 2 * x) * x - left - 2 * right + 1


@_problem(-np.ones(10), 0.0)
def broyden_banded(x):
    band = np.tri(10, k=1) - np.tri(10, k=-6) - np.eye(10)
    return x * (2 + 5 * x * x) + 1 - _times(band, x * (1 + x))


# The three linear problems have m = 20 residuals.
@_problem(np.ones(10), 20.0 - 10)
def linear_full_rank(x):
    return _times(np.eye(20, 10) - 2 / 20, x) - 1


@_problem(np.ones(10), 20 * 19 / (2 * 41))
def linear_rank_1(x):
    return _times(np.outer(_count(20), _count(10)), x) - 1


@_problem(np.ones(10), (20**2 + 3 * 20 - 6) / (2 * 37))
def linear_rank_1_with_zeros(x):
    return _times(np.pad(np.outer(_count(18), _count(8) + 1), 1), x) - 1


@_problem(_count(8) / 9, 3.51687e-3)
def chebyquad(x):
    z = 2 * x - 1
    polynomials = [tf.ones_like(z), z]
    for _ in range(7):
        polynomials.append(2 * z * polynomials[-1] - polynomials[-2])
    integrals = np.array([0 if i % 2 else -1 / (i * i - 1) for i in range(1, 9)])
    return tf.reduce_mean(tf.stack(polynomials[1:]), 1) - integrals
