"""Fits whose covariance is known by other means."""

import numpy as np
import scipy.special
import tensorflow as tf

import tf_optim_extras as toe

ROWS = 40
RNG = np.random.default_rng(0)
X = np.c_[np.ones(ROWS), RNG.normal(1, 1, (ROWS, 2))]
Y = X @ [1.0, -2.0, 0.5] + 0.3 * RNG.normal(size=ROWS)

#: One variable for each dtype, so that tests share their traces.
WEIGHTS = {d: tf.Variable(np.zeros(3, d), name="w") for d in ("float32", "float64")}


def linear(w, x, y):
    return tf.linalg.matvec(x, w) - y


def gaussian(w, x, y):
    return tf.reduce_sum(linear(w, x, y) ** 2) / 2


def at(point, fn, *data, dtype="float64", limits=None, **options):
    """Return the covariance of `fn(w, *data)` where w is `point`."""
    w = WEIGHTS[dtype]
    w.assign(np.asarray(point, dtype))
    options.setdefault("kind", "residuals" if fn is linear else "likelihood")
    args = (w, *(np.asarray(array, dtype) for array in data))
    return toe.covariance(fn, w, args=args, bounds=limits and [(w, *limits)], **options)


def ordinary(x=X, y=Y):
    """Return the linear least-squares solution, (XᵀX)⁻¹ and s²."""
    inverse = np.linalg.inv(x.T @ x)
    best = inverse @ x.T @ y
    return best, inverse, np.sum((x @ best - y) ** 2) / (len(x) - len(best))


def newton_logistic(x, y):
    """Return the coefficients of a logistic regression, and their covariance."""
    w = np.zeros(x.shape[1])
    for _ in range(25):
        p = scipy.special.expit(x @ w)
        inverse = np.linalg.inv(x.T * (p * (1 - p)) @ x)
        w -= inverse @ x.T @ (p - y)
    return w, inverse
