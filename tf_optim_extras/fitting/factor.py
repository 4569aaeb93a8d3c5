"""What both kinds of fit yield: a factor of the covariance matrix."""

from typing import NamedTuple, TypeAlias

import numpy as np

from tf_optim_extras.problem.bounds import Box, blocked
from tf_optim_extras.problem.problem import Problem

#: A standard deviation, one for each set that is pooled, or either by block.
Noise: TypeAlias = float | list[float] | dict[str, float | list[float]]

# The share of an unknown's variance from which unmeasured directions matter.
_MATTERS = 0.1


class FittedPoint(NamedTuple):
    """Where the fit stands."""

    point: np.ndarray  # float64
    reported: np.ndarray  # Indices into `point`.
    box: Box | None  # Of float64 arrays.

    def free(self, gradient: np.ndarray) -> np.ndarray:
        """Return which unknowns no bound holds."""
        if self.box is None:
            return np.ones(len(self.point), bool)
        return ~blocked(self.box, self.point, -gradient)


class CovarianceFactor(NamedTuple):
    """Has a row for each reported unknown. That of one held by a bound is zero."""

    factor: np.ndarray  # F, with the covariance FFᵀ.
    unfixed: np.ndarray  # Whether the data leave an unknown open.
    step: np.ndarray  # To the minimum, by Newton's method.
    #: Whether that step is too small a part of the unknowns to ask for.
    settled: bool
    #: How many times the misfit exceeds that at the minimum, if it sets the noise.
    excess: float = 1.0
    saddle: bool = False
    degrees_of_freedom: float = np.inf
    noise: Noise | None = None
    #: Whether the unknowns can meet every residual, so that none shows the noise.
    absorbs_all: bool = False


def depends_on(doubtful: np.ndarray, sound: np.ndarray) -> np.ndarray:
    """Return the rows whose variance the `doubtful` columns of F would change."""
    return np.sum(doubtful**2, 1) > _MATTERS * np.sum(sound**2, 1)


def is_negligible(step: np.ndarray, point: np.ndarray, precision: float) -> bool:
    """Whether an optimizer may well stop this far short. Both are equilibrated."""
    limit = max(1e-6, 100 * precision)
    return bool(np.linalg.norm(step) <= limit * np.linalg.norm(point))


def require_finite(problem: Problem, what: str, values: np.ndarray) -> None:
    """Raise unless every entry is finite."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"`covariance` needs finite {what} at the variables' present values, but "
            "there is a NaN or an infinity. "
            + (problem.missing_data() or "Check the data, and fit first.")
        )
