"""Problems with bounds: published ones, discretised physics, and estimation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tests.mgh import PROBLEMS

INF = np.inf
SIDE = 20  # Of the square grids.
N = SIDE * SIDE


class Bounded(NamedTuple):
    name: str
    loss: Callable
    start: np.ndarray
    low: np.ndarray
    high: np.ndarray


BOUNDED: list[Bounded] = []


def _add(name, loss, start, low, high):
    arrays = np.broadcast_arrays(*(np.array(a, float) for a in (start, low, high)))
    BOUNDED.append(Bounded(name, loss, *map(np.copy, arrays)))


def _problem(start, low=-INF, high=INF):
    return lambda loss: _add(loss.__name__, loss, start, low, high)


def _times(matrix, x):
    return tf.linalg.matvec(tf.constant(matrix, x.dtype), x)


def _squares(x):
    return tf.reduce_sum(x * x)


# From Hock and Schittkowski's collection (1981), by their numbers.


def _banana(x):
    return _squares(10 * (x[1:] - x[:-1] ** 2)) + _squares(1 - x[:-1])


_add("hs1", _banana, [-2, 1], [-INF, -1.5], INF)
_add("hs2", _banana, [-2, 1], [-INF, 1.5], INF)


@_problem([10, 1], [-INF, 0])
def hs3(x):
    return x[1] + 1e-5 * (x[1] - x[0]) ** 2


@_problem([1.125, 0.125], [1, 0])
def hs4(x):
    return (x[0] + 1) ** 3 / 3 + x[1]


@_problem([0, 0], [-1.5, -3], [4, 3])
def hs5(x):
    return tf.sin(x[0] + x[1]) + (x[0] - x[1]) ** 2 - 1.5 * x[0] + 2.5 * x[1] + 1


@_problem([-3, -1, -3, -1], -10, 10)
def hs38(x):
    b, d = x[1] - 1, x[3] - 1
    valleys = _banana(x[:2]) + 90 * (x[3] - x[2] ** 2) ** 2 + (1 - x[2]) ** 2
    return valleys + 10.1 * (b * b + d * d) + 19.8 * b * d


@_problem(np.full(5, 2.0), 0, np.arange(1, 6))
def hs45(x):
    return 2 - x[0] * x[1] * x[2] * x[3] * x[4] / 120


@_problem(np.full(10, 9.0), 2.001, 9.999)
def hs110(x):
    logs = _squares(tf.math.log(x - 2)) + _squares(tf.math.log(10 - x))
    return logs - tf.exp(0.2 * tf.reduce_sum(tf.math.log(x)))


# Unconstrained problems, in boxes that cut their minima off.
for _name, _low, _high in [
    ("powell_singular", [0.1, -20, -1, -1], [100, 20, 1, 50]),
    ("wood", -100, [0, 10, 100, 100]),
    ("kowalik_osborne", [0, -1, 0.13, 0.12], [10, 12, 13, 12]),
    ("brown_dennis", [-10, 0, -100, -20], [100, 15, 0, 0.2]),
    ("beale", [0.6, 0.5], [10, 100]),
    ("jennrich_sampson", [0.26, 0], [10, 20]),
    ("freudenstein_roth", [0, -30], [20, -0.9]),
    ("osborne_1", [0.5, 1.5, -50, 0, 0], [50, 1.9, -0.1, 10, 10]),
]:
    _known = next(problem for problem in PROBLEMS if problem.name == _name)
    _add(_name, _known.loss, _known.start, _low, _high)

_add("banana_capped", _banana, np.full(10, -1.2), -2, 0.8)
_add("banana_alternating", _banana, np.full(10, 3.0), [1.1, -100] * 5, 100)

# Membranes on the unit square, held at its edge.
_U, _V = (a.ravel() for a in np.meshgrid(*[np.arange(1, SIDE + 1) / (SIDE + 1)] * 2))
_CELL = 1 / (SIDE + 1) ** 2
_TO_EDGE = np.minimum(np.minimum(_U, 1 - _U), np.minimum(_V, 1 - _V))


def _slopes(x):
    grid = tf.pad(tf.reshape(x, [SIDE, SIDE]), [[1, 1], [1, 1]])
    return grid[1:, :-1] - grid[:-1, :-1], grid[:-1, 1:] - grid[:-1, :-1]


def _membrane(load):
    return lambda x: (
        sum(map(_squares, _slopes(x))) / 2 - tf.reduce_sum(x * load * _CELL)
    )


_add("torsion_5", _membrane(5.0), np.zeros(N), -_TO_EDGE, _TO_EDGE)
_add("torsion_20", _membrane(20.0), np.zeros(N), -_TO_EDGE, _TO_EDGE)
_BUMPS = np.sin(9.2 * _U) * np.sin(9.3 * _V)
_add("obstacle", _membrane(1.0), np.ones(N), np.sin(3.2 * _U) * np.sin(3.3 * _V), INF)
_add("two_obstacles", _membrane(1.0), np.zeros(N), _BUMPS**3, _BUMPS**2 + 0.02)
_add("bearing", _membrane(10 * np.sin(2 * np.pi * _U)), np.zeros(N), 0, INF)


@_problem(np.zeros(N), 0.5 * (_TO_EDGE > 0.3))
def minimal_surface(x):
    across, along = _slopes(x)
    return tf.reduce_sum(tf.sqrt(_CELL + across**2 + along**2))


# Estimation.
_rng = np.random.default_rng(0)
_BLUR = np.exp(-(np.subtract.outer(*[np.arange(N)] * 2) ** 2) / 8) / 5
_SIGNAL = 1.0 * (np.sin(np.arange(N) / 9) > 0.3)
_SEEN = _BLUR @ _SIGNAL + 0.02 * _rng.normal(size=N)
_COUNTS = _rng.poisson(_BLUR @ (50 * _SIGNAL) + 1).astype(float)
_TALL, _TARGET = _rng.normal(size=(600, N)), _rng.normal(size=600)
_PRODUCT = _rng.random((40, 5)) ** 3 @ _rng.random((5, 40)) ** 3 + _rng.random((40, 40))
_POINTS = _rng.normal(size=(N, 2))
_LABELS = np.sign(_POINTS.prod(axis=1) + 0.3 * _rng.normal(size=N))
_KERNEL = np.exp(-((_POINTS[:, None] - _POINTS) ** 2).sum(axis=2))


@_problem(np.full(N, 0.5), 0, 1)
def deblurring(x):
    return _squares(_times(_BLUR, x) - _SEEN) + 1e-3 * _squares(x[1:] - x[:-1])


@_problem(np.ones(N), 0)
def photon_counts(x):
    rate = _times(_BLUR, x) + 1
    return tf.reduce_sum(rate - tf.math.log(rate) * _COUNTS) + 1e-4 * _squares(x)


@_problem(np.zeros(N), 0)
def non_negative_least_squares(x):
    return _squares(_times(_TALL, x) - _TARGET)


@_problem(np.zeros(N), 0)
def lasso_split_in_two(x):
    w = x[: N // 2] - x[N // 2 :]
    misfit = _times(_TALL[:100, : N // 2], w) - _TARGET[:100]
    return _squares(misfit) + 5 * tf.reduce_sum(x)


@_problem(_rng.random(N), 0)
def matrix_factors(x):
    left, right = tf.unstack(tf.reshape(x, [2, 40, 5]))
    return _squares(left @ tf.transpose(right) - _PRODUCT) + 1e-2 * _squares(x)


@_problem(np.zeros(N), 0, 1)
def support_vectors(x):
    signed = x * _LABELS
    return tf.reduce_sum(signed * _times(_KERNEL, signed) / 2 - x)


@_problem(np.zeros(N), -0.1, 0.1)
def boxed_logistic(x):
    return tf.reduce_sum(tf.nn.softplus(_times(_TALL, x) * np.sign(_TARGET)))


@_problem(np.ones(N), 1e-12)
def maximum_entropy(x):
    misfit = _times(_BLUR, x) - _SEEN
    return tf.reduce_sum(x * tf.math.log(x)) + 5 * _squares(misfit)
