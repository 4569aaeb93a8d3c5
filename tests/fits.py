"""Generalised linear models and curve fits, in the form of `tests.mgh`'s problems."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import tensorflow as tf


class Fit(NamedTuple):
    name: str
    loss: Callable
    start: np.ndarray
    minima: tuple[float, ...]


def _linear_model(name, deviance, draw):
    rng = np.random.default_rng(len(name))
    x = np.c_[np.ones(200), rng.normal(0.5, 1, (200, 3))]
    y = draw(rng, x @ [0.3, 0.8, -0.5, 0.2]).astype(float)

    def loss(w):
        z = tf.linalg.matvec(tf.constant(x, w.dtype), w)
        return tf.reduce_mean(deviance(z, tf.constant(y, w.dtype)))

    best = scipy.optimize.minimize(lambda w: float(loss(tf.constant(w))), np.zeros(4))
    return Fit(name, loss, np.zeros(4), (best.fun,))


def _curve(name, curve, truth, start):
    t = np.linspace(0.1, 5, 60)
    y = curve(np.array(truth), t, np) + 0.02 * np.random.default_rng(0).normal(size=60)

    def loss(p):
        return tf.reduce_sum((curve(p, tf.constant(t, p.dtype), tf.math) - y) ** 2)

    best = scipy.optimize.least_squares(lambda p: curve(p, t, np) - y, truth)
    return Fit(name, loss, np.array(start, float), (2 * best.cost,))


def fits():
    """SciPy finds their minima while they are well scaled."""
    return [
        _linear_model("normal", lambda z, y: (z - y) ** 2, lambda r, z: r.normal(z)),
        _linear_model(
            "logistic",
            lambda z, y: tf.nn.softplus(z) - y * z,
            lambda r, z: r.logistic(z) > 0,
        ),
        _linear_model(
            "poisson", lambda z, y: tf.exp(z) - y * z, lambda r, z: r.poisson(np.exp(z))
        ),
        _linear_model(
            "gamma",
            lambda z, y: z + y * tf.exp(-z),
            lambda r, z: r.gamma(3, np.exp(z) / 3),
        ),
        _curve(
            "decay",
            lambda p, t, m: p[0] * m.exp(-p[1] * t) + p[2],
            [2.0, 1.3, 0.5],
            [1, 1, 0],
        ),
        _curve(
            "peak",
            lambda p, t, m: p[0] * m.exp(-(((t - p[1]) / p[2]) ** 2)) + p[3],
            [3.0, 2.5, 0.7, 0.2],
            [2, 2.2, 1, 0],
        ),
        _curve("saturation", lambda p, t, m: p[0] * t / (p[1] + t), [2.0, 0.6], [1, 1]),
        _curve(
            "growth",
            lambda p, t, m: p[0] / (1 + m.exp(p[1] - p[2] * t)),
            [4.0, 3.0, 1.5],
            [3, 2, 1],
        ),
    ]
