"""A decay and a peak, and SciPy's fit of them to all its digits."""

import numpy as np
import scipy.optimize

T = np.linspace(0, 8, 60)
TRUTH, START = np.array([30.0, 2.0, 5.0]), [20.0, 1.0, 1.0]


def decay(t, height, lifetime, floor):
    return height * np.exp(-t / lifetime) + floor


def peak(x, height, centre, width):
    return height * np.exp(-(((x - centre) / width) ** 2) / 2)


def noisy(*leading, sigma=0.5, t=T, seed=0):
    noise = np.random.default_rng(seed).normal(size=(*leading, len(t)))
    return decay(t, *TRUTH) + sigma * noise


def scipys(*args, **keywords):
    return scipy.optimize.curve_fit(*args, ftol=1e-15, xtol=1e-15, **keywords)


def assert_same(found, wanted, tolerance=1e-4):
    """Compare two pairs of values and covariances, in units of the errors."""
    (values, matrix), (best, covariance) = found, wanted
    errors = np.sqrt(np.diagonal(covariance, 0, -2, -1))
    np.testing.assert_allclose((values - best) / errors, 0, atol=tolerance)
    outer = errors[..., None] * errors[..., None, :]
    np.testing.assert_allclose((matrix - covariance) / outer, 0, atol=tolerance)


class Counted:
    """A decay that notes its calls."""

    def __init__(self):
        self.calls = []

    def __call__(self, t, height, lifetime, floor):
        self.calls.append(np.broadcast_arrays(height, lifetime, floor))
        return decay(t, height, lifetime, floor)

    def seen(self, unknown):
        return np.concatenate([np.ravel(call[unknown]) for call in self.calls])
