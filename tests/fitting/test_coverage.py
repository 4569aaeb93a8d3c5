"""Over many simulated data sets, intervals hold the truth as often as they claim.

NumPy and SciPy make the fits, which is quicker and keeps the check independent.
"""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import tensorflow as tf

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
    options = {"jac": lambda _: X, "loss": "soft_l1", "f_scale": 0.1}
    best = scipy.optimize.least_squares(lambda w: X @ w - y, TRUTH, **options).x
    return at(best, linear, X, y, robust="soft_l1", robust_scale=0.1)


@pytest.mark.parametrize(
    "fit", [few_points_on_a_curve, logistic, blocks_of_unequal_size_and_noise, outliers]
)
def test_intervals_cover_the_truth(fit, whole):
    rng, hits, sets = np.random.default_rng(1), [], 300 if whole else 40
    for _ in range(sets):
        found = fit(rng)
        widths = scipy.stats.t.ppf((1 + LEVELS) / 2, found.degrees_of_freedom)
        misses = np.abs(found.values - TRUTH) / found.standard_errors
        hits.append(misses[:, None] < widths)
    shares = np.mean(hits, (0, 1))
    print(fit.__name__, shares)
    assert (np.abs(shares - LEVELS) < 2.5 * np.sqrt(LEVELS * (1 - LEVELS) / sets)).all()
