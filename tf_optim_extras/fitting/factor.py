"""What both kinds of fit yield: a factor of the covariance matrix."""

from typing import NamedTuple

import numpy as np

from tf_optim_extras.problem.bounds import Box, blocked
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.tensors import epsilon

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

    def off_steep_bounds(self, problem: Problem) -> "FittedPoint":
        """Move a bound a hair inward, with its unknown, if the slope is infinite there.

        Such a slope, as of √x at 0, would turn the others' derivatives into NaN.
        """
        if self.box is None:
            return self
        layout, point = problem.layout, self.point
        found = problem.evaluate(point)
        coarsest = max((variable.dtype for variable in layout.variables), key=epsilon)
        least = float(np.finfo(coarsest.as_numpy_dtype).tiny) ** 0.5
        hair = np.maximum(2 * layout.epsilon * np.abs(point), least)
        low, high = self.box
        hair *= ~np.isfinite(found.gradient) & (low < high)
        up, down = hair * (point == low), hair * (point == high)
        box = Box(low + up, high - down)
        return self._replace(point=point + up - down, box=box)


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
    noise: dict[str | None, float] | None = None


def depends_on(doubtful: np.ndarray, sound: np.ndarray) -> np.ndarray:
    """Return the rows whose variance the `doubtful` columns of F would change."""
    return np.sum(doubtful**2, 1) > _MATTERS * np.sum(sound**2, 1)


def is_negligible(step: np.ndarray, point: np.ndarray, precision: float) -> bool:
    """Whether an optimizer may well stop this far short. Both are equilibrated."""
    limit = max(1e-6, 100 * precision)
    return bool(np.linalg.norm(step) <= limit * np.linalg.norm(point))


def require_finite(what: str, values: np.ndarray) -> None:
    """Raise unless every entry is finite."""
    if not np.isfinite(values).all():
        raise ValueError(
            f"`covariance` needs finite {what} at the variables' present values, but "
            "there is a NaN or an infinity. Check the data, and fit first."
        )
