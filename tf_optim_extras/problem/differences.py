"""Finite differences, for the derivatives that TensorFlow cannot give.

An automatic derivative can be NaN where the value is finite and smooth, as for 0ⁿ by n
or √(a·0) by a, and there is none through NumPy. Such a derivative is taken from the
parabola through three points: one on each side, or two on the side that is inside the
bounds and the function's domain. The step is fitted to the function, so that neither
an unknown's unit nor its distance from 0 matters.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_optim_extras.problem.bounds import Box

#: The most unknowns that get finite differences.
MOST_UNKNOWNS = 100
_ROUNDS = 8
# The most that a round changes a step, and the change that is not worth a round.
_MOST_FACTOR, _CLOSE = 1e6, 10.0


class _Parabola(NamedTuple):
    step: float
    slope: np.ndarray
    curvature: float  # The norm of half the second derivative.


class Differences(NamedTuple):
    """The derivatives of a function from a vector to a vector, in float64 arrays."""

    function: Callable[[np.ndarray], np.ndarray]
    box: Box | None
    epsilon: float

    def completed(
        self, jacobian: np.ndarray, point: np.ndarray, value: np.ndarray
    ) -> np.ndarray:
        """Replace what is not finite in `jacobian`, unless that is too much."""
        known = np.isfinite(jacobian)
        columns = np.flatnonzero(~known.all(0)).tolist()
        if len(columns) > MOST_UNKNOWNS or not np.isfinite(value).all():
            return jacobian
        with np.errstate(all="ignore"):
            steps = self.epsilon ** (1 / 3) * np.where(point == 0, 1, np.abs(point))
            first = {i: self._parabola(point, value, i, steps[i]) for i in columns}
            found = np.array(jacobian)
            for index, parabola in first.items():
                found[:, index] = parabola.slope
            # The function's rounding error is about epsilon times this.
            size = _norm(value) + np.nansum(
                np.abs(point) * np.hypot.reduce(found, 0, initial=0.0)
            )
            for index, parabola in first.items():
                found[:, index] = self._refined(point, value, index, parabola, size)
        return np.where(known, jacobian, found)

    def _refined(
        self,
        point: np.ndarray,
        value: np.ndarray,
        index: int,
        parabola: _Parabola,
        size: float,
    ) -> np.ndarray:
        """Return the slope at a step that balances rounding against bias."""
        share, distance = self.epsilon ** (1 / 3), abs(point[index])
        shortest, longest = 4 * share**2 * distance, max(distance, 1.0)
        for _ in range(_ROUNDS):
            step, slope, curvature = parabola
            excess = (step / share) * np.maximum(
                _norm(slope) / size, np.sqrt(curvature / size)
            )
            if 1 / _CLOSE < excess < _CLOSE:
                break
            if excess <= 1:
                shortest = step
            else:  # Too long, or outside the domain.
                longest, excess = step, np.fmin(excess, _MOST_FACTOR)
            if longest < _CLOSE * shortest:
                break
            step /= max(excess, 1 / _MOST_FACTOR)
            if not shortest < step < longest:
                step = math.sqrt(shortest) * math.sqrt(longest)
            parabola = self._parabola(point, value, index, step)
        return parabola.slope

    def _parabola(
        self, point: np.ndarray, value: np.ndarray, index: int, step: float
    ) -> _Parabola:
        start, low, high = point[index], -math.inf, math.inf
        if self.box is not None:
            low, high = self.box.low[index], self.box.high[index]
        if low == high:
            return _Parabola(step, np.zeros_like(value), 0.0)
        near = min(step, (high - low) / 4)
        secants = []
        for multiple in (1, -1, 2, -2):
            trial = point.copy()
            trial[index] += multiple * near
            if self.epsilon > 1e-10:  # As the variable will round it.
                trial[index] = np.float32(trial[index])
            offset = trial[index] - start
            if offset and low <= trial[index] <= high:
                secant = (self.function(trial) - value) / offset
                secants += [(offset, secant)] * bool(np.isfinite(secant).all())
            if len(secants) == 2:
                (a, over_a), (b, over_b) = secants
                second = (over_a - over_b) / (a - b)
                return _Parabola(step, over_a - a * second, _norm(second))
        return _Parabola(step, np.full_like(value, np.nan), math.nan)


def _norm(vector: np.ndarray) -> float:
    """Return the Euclidean length, without overflow."""
    return np.hypot.reduce(vector, initial=0.0)
