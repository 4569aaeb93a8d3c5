"""One damped step: kept within bounds, and corrected for the residuals' curvature.

    v = −Ar      aim = r + Jv      d = v
    repeat:  d −= A(r(x + d) − aim),  while that lowers the loss

The corrections bend the step back to the residuals that the linear model aimed
at. The first is the geodesic acceleration of Transtrum and Sethna (2012). Later
ones are sped up by Anderson mixing.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tf_optim_extras.gauss_newton.systems import Stage, System, Vector
from tf_optim_extras.problem.bounds import Box, is_held
from tf_optim_extras.tensors import Evaluation

# Correcting ends when what it gained, or could still gain, is below this share of
# the step's decrease or of the loss itself.
_CLOSE = 0.05
# The most times that a step is solved for again, with more unknowns on a bound.
_PINNINGS = 8


class Effort(NamedTuple):
    """Limits on the correcting of one step."""

    corrections: int
    secants: int  # How many the mixing remembers.
    misses: int  # Corrections in a row that may fail to help.


class DampedStep(NamedTuple):
    """The minimum of the damped linear model."""

    factor: Stage
    end: Vector  # x + v
    aim: Vector
    slope: float  # The decrease to first order.
    predicted: float  # The decrease in the linear model.
    pinned: bool  # Whether a bound cut the step short.


class Corrected(NamedTuple):
    """The lowest point that the corrections found."""

    point: Vector
    value: float = math.inf  # Infinite if no loss was finite.
    plain_value: float = math.inf  # At x + v.
    #: The first correction's length over v's, in the norm of D.
    acceleration: float = math.inf
    evaluations: int = 0


class Damped:
    """The steps from one point, for the scale D and any damping."""

    def __init__(
        self, system: System, at: Evaluation, box: Box | None, scale: Vector
    ) -> None:
        self._system, self._at, self._box, self._scale = system, at, box, scale
        self._free = None if box is None else np.where(is_held(box, at), 0.0, 1.0)
        self._prepared = system.prepare(scale, self._free)

    def solve(self, damping: float, carry: Vector | None = None) -> DampedStep:
        """Solve for the step. Unknowns that leave the box are pinned to its faces.

        With a `carry`, the damping draws the step towards that, in place of 0.
        """
        system, point, box, free = self._system, self._at.point, self._box, self._free
        factor, pinned = system.factorise(self._prepared, damping), False

        def solved_from(base: Vector) -> Vector:
            image = 0.0 if base is point else system.image(base - point)
            return base + system.solve(factor, system.residuals + image)

        centre = point
        if carry is not None:
            centre = point + (carry if free is None else carry * free)
        end = solved_from(centre)
        if box is not None and free is not None:
            for _ in range(_PINNINGS):
                if not (leaving := (end < box.low) | (end > box.high)).any():
                    break
                free, pinned = np.where(leaving, 0.0, free), True
                factor = system.factorise(system.prepare(self._scale, free), damping)
                end = solved_from(np.where(free > 0, centre, np.clip(end, *box)))
            end = np.clip(end, *box)
        return self.to(end, factor, pinned)

    def to(self, end: Vector, factor: Stage, pinned: bool = False) -> DampedStep:
        """Return the step that ends there, with what the linear model predicts."""
        system, point = self._system, self._at.point
        image = system.image(end - point)
        slope, square = system.decrease(end - point, image)
        return DampedStep(
            factor, end, system.residuals + image, slope, slope - square, pinned
        )

    def correct(self, step: DampedStep, effort: Effort) -> Corrected:
        """Evaluate the end of `step`, and correct it while that lowers the loss."""
        system, scale, (point, value, *_) = self._system, self._scale, self._at
        trial, best, misses = step.end, Corrected(point), 0
        mixing = _AndersonMixing(effort.secants)
        for evaluations in itertools.count(1):
            found, residuals = system.probe(trial)
            lower, size = found < best.value, abs(found)
            excess = abs(found - (value - step.predicted))
            arrived = lower and excess <= _CLOSE * min(step.predicted, size)
            helped = best.value - found > _CLOSE * min(abs(value - found), size)
            misses = 0 if helped else misses + 1
            best = best._replace(evaluations=evaluations)
            if lower:
                best = best._replace(point=trial, value=found)
            if evaluations == 1:
                best = best._replace(plain_value=found, acceleration=0.0)
            spent = misses > effort.misses or evaluations > effort.corrections
            if arrived or spent or not math.isfinite(found):
                break
            correction = system.solve(step.factor, residuals - step.aim)
            error = scale * correction
            if evaluations == 1:
                ratio = np.sum(error**2) / np.sum((scale * (trial - point)) ** 2)
                best = best._replace(acceleration=np.sqrt(ratio))
            trial = mixing.next_point(trial + correction, error)
            if not math.isfinite(trial.sum()):
                break
            if self._box is not None:
                trial = np.clip(trial, *self._box)
        return best


class _AndersonMixing:
    """Speeds up a fixed-point iteration x ← g(x).

    Each two successive calls give a secant: a change in g, and the change in the error
    g(x) − x that came with it. The next x is g(x) less the combination of secants that
    cancels most of the error. On a linear g, this is as quick as GMRES.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._last: tuple[Vector, Vector] | None = None
        #: Changes in g and in the error, the newest first. The latter are orthonormal.
        self._secants = np.zeros(0)

    def next_point(self, image: Vector, error: Vector) -> Vector:
        """Take g(x), and the error in any fixed scale."""
        last, self._last = self._last, (image, error)
        if last is None:
            self._secants = np.zeros((0, 2, len(image)))
            return image
        older = self._secants[: self._depth - 1]
        secant = np.array([image - last[0], error - last[1]])
        secant -= _projection(older, secant[1])
        length = np.sqrt(np.sum(secant[1] ** 2))
        secant = secant / length if length > 0 else np.zeros_like(secant)
        self._secants = np.concatenate([secant[None], older])
        return image - _projection(self._secants, error)[0]


def _projection(secants: np.ndarray, error: Vector) -> np.ndarray:
    """Return the combination of secants whose change is the nearest to `error`."""
    overlaps = np.sum(secants[:, 1] * error, 1)
    return np.sum(secants * overlaps[:, None, None], 0)
