"""Over many simulated data sets, intervals hold the truth as often as they claim.

NumPy and SciPy make the fits, which is quicker and keeps the check independent.
"""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import tensorflow as tf

import tf_optim_extras as toe
from tests.fitting.aids import at, linear, newton_logistic

pytestmark = pytest.mark.slow

LEVELS = np.array([0.68, 0.95])
TRUTH = np.array([1.0, -0.8, 0.5])
X = np.c_[np.ones(300), np.random.default_rng(0).normal(size=(300, 2))]


def curve(w, t, exp=tf.exp):
    return w[0] * exp(w[1] * t) + w[2]


def curve_misfit(w, t, y):
    return curve(w, t) - y


def few_points_on_a_curve(rng):
    t = np.linspace(0, 5, 8)
    y = rng.normal(curve(TRUTH, t, np.exp), 0.02)
    best = scipy.optimize.least_squares(lambda w: curve(w, t, np.exp) - y, TRUTH).x
    return at(best, curve_misfit, t, y, kind="residuals")


def logistic_loss(w, x, y):
    z = tf.linalg.matvec(x, w)
    return tf.reduce_sum(tf.nn.softplus(z) - y * z)


def logistic(rng):
    y = rng.logistic(X @ TRUTH) > 0
    return at(newton_logistic(X, y)[0], logistic_loss, X, y)


def blocks(w, x, y):
    residuals = linear(w, x, y)
    return {"rough": residuals[:60], "fine": residuals[60:]}


def blocks_of_unequal_size_and_noise(rng):
    y = rng.normal(X @ TRUTH, np.repeat([1, 0.05], [60, 240]))
    weighted = X.T / np.repeat([60, 240], [60, 240])
    best = np.linalg.solve(weighted @ X, weighted @ y)
    return at(best, blocks, X, y, kind="residuals")


def outliers(rng):
    y = X @ TRUTH + 0.1 * rng.standard_t(1.5, len(X))
    # Older versions of SciPy scale the Jacobian in place.
    options = {"jac": lambda _: X.copy(), "loss": "soft_l1", "f_scale": 0.1}
    best = scipy.optimize.least_squares(lambda w: X @ w - y, TRUTH, **options).x
    return at(best, linear, X, y, robust="soft_l1", robust_scale=0.1)


def sets(w, x, y):
    return list(blocks(w, x, y).values())


def pooled_sets_of_unequal_noise(rng):
    y = rng.normal(X @ TRUTH, np.repeat([1, 0.05], [60, 240]))
    return at(np.linalg.lstsq(X, y)[0], sets, X, y, kind="residuals")


def weighted(w, x, y, weights):
    return weights * linear(w, x, y)


def weighted_rows_most_of_weight_zero(rng):
    sigmas = rng.uniform(0.1, 3, len(X))
    y, weights = rng.normal(X @ TRUTH, sigmas), (np.arange(len(X)) < 20) / sigmas
    best = np.linalg.lstsq(weights[:, None] * X, weights * y)[0]
    return at(best, weighted, X, y, weights, kind="residuals")


UNKNOWNS = tf.Variable(TRUTH)


def in_units(x, y, unit):
    return unit * linear(UNKNOWNS, x, y)


def robust_fit(rng, robust, rows):
    """The default scale is ours to find, so this fit is not SciPy's."""
    y = X[:rows] @ TRUTH + 0.1 * rng.standard_t(2, rows)
    options = {"args": (X[:rows], y, 10 ** rng.uniform(-9, 9)), "robust": robust}
    UNKNOWNS.assign(np.ones(3))
    result = toe.least_squares(in_units, UNKNOWNS, fixed_loss=True, **options)
    assert result.success, result
    return toe.covariance(in_units, UNKNOWNS, kind="residuals", **options)


def huber_in_any_unit(rng):
    return robust_fit(rng, "huber", 100)


def cauchy_on_few_rows(rng):
    return robust_fit(rng, "cauchy", 20)


@pytest.mark.parametrize(
    "fit",
    [
        *(few_points_on_a_curve, logistic, blocks_of_unequal_size_and_noise, outliers),
        *(pooled_sets_of_unequal_noise, weighted_rows_most_of_weight_zero),
        *(huber_in_any_unit, cauchy_on_few_rows),
    ],
)
def test_intervals_cover_the_truth(fit, whole):
    rng, hits, count = np.random.default_rng(1), [], 300 if whole else 40
    for _ in range(count):
        found = fit(rng)
        widths = scipy.stats.t.ppf((1 + LEVELS) / 2, found.degrees_of_freedom)
        misses = np.abs(found.values - TRUTH) / found.standard_errors
        hits.append(misses[:, None] < widths)
    shares = np.mean(hits, (0, 1))
    print(fit.__name__, shares)
    assert (
        np.abs(shares - LEVELS) < 2.5 * np.sqrt(LEVELS * (1 - LEVELS) / count)
    ).all()
