"""What a fit is asked for, and what it gives."""

from typing import NamedTuple

import numpy as np

from tf_optim_extras.curves.model import Curves, Index
from tf_optim_extras.curves.search import Findings
from tf_optim_extras.fitting import residuals as scatter
from tf_optim_extras.gauss_newton.lockstep import Ends
from tf_optim_extras.problem.robust import Robust
from tf_optim_extras.solver.statuses import Status

# The variances by which a failed fit's χ² must be lower than a converged one's, to win.
_HANDICAP = 4.0


class FitOptions(NamedTuple):
    """The arguments of `curve_fit` that say how to fit."""

    noise: scatter.NoiseModel
    maxfev: int | None
    seed: int

    @property
    def robust(self) -> Robust | None:
        """The robust loss, if any."""
        return self.noise.robust

    def iterations(self, unknowns: int, default: int) -> int:
        """Return those that `maxfev` allows. Each takes a point and its differences."""
        if self.maxfev is None:
            return default
        return max(self.maxfev // (unknowns + 1) - 1, 0)


class Solutions(NamedTuple):
    """Arrays with a row for each fit."""

    values: np.ndarray
    covariance: np.ndarray
    chi_square: np.ndarray
    degrees_of_freedom: np.ndarray
    variance: np.ndarray  # Of the noise, in units of σ².
    status: np.ndarray

    @classmethod
    def failed(cls, count: int, unknowns: int) -> "Solutions":
        """Return those of fits that have not got anywhere."""
        shapes = (unknowns,), (unknowns, unknowns), (), (), ()
        arrays = (np.full((count, *shape), np.nan) for shape in shapes)
        return cls._make([*arrays, np.full(count, Status.NON_FINITE, np.int8)])

    @classmethod
    def of(cls, curves: Curves, ends: Ends, absolute_sigma: bool) -> "Solutions":
        """Return those of `lockstep`, with the covariance s²(JᵀJ)⁻¹."""
        point, inverse = ends.point.T, ends.inverse.T
        spare = curves.rows - np.count_nonzero(np.diagonal(ends.inverse), 1)
        variance = np.where(spare > 0, ends.value / spare, np.inf)
        if absolute_sigma:
            variance = np.ones_like(variance)
        covariance = inverse * variance[:, None, None]
        if curves.is_bounded:
            on_bound = (point == curves.low) != (point == curves.high)
            covariance[on_bound[:, None] | on_bound[..., None]] = np.nan
        status = np.select(
            [ends.is_clear, ~np.isfinite(ends.value), ends.ended],
            [Status.MINIMUM, Status.NON_FINITE, Status.NO_MINIMUM],
            Status.RUNNING,
        )
        return cls(point, covariance, ends.value, spare, variance, status)

    def rank(self, fits: Index = slice(None)) -> np.ndarray:
        """Return numbers by which to compare two attempts. The lower is the better."""
        handicap = _HANDICAP / np.fmax(self.degrees_of_freedom[fits], 1)
        has_failed = self.status[fits] != Status.MINIMUM
        ranks = self.chi_square[fits] * (1 + handicap * has_failed)
        return np.where(np.isnan(ranks), np.inf, ranks)


class Attempt(NamedTuple):
    """One fit, with what is to be said of it."""

    solution: Solutions
    message: str
    doubts: list[str]  # Warnings about its errors.
    findings: Findings | None = None
    is_clear: bool = False
