"""Valleys whose floor is too flat for the Hessian to resolve.

The floor is followed: one unknown is doubled or halved again and again, and the others
are fitted anew each time. Where the unknowns are only redundant, as in a·b·x, it stays
level until it ends abruptly, or for ever, and each point of it is a minimum. Where it
falls, the run can go on. Where it rises gently one way and stays level the other, the
unknowns are running off to infinity, as those of a·exp(−x/τ) + c do towards a line.
"""

import math
from collections.abc import Iterator

import numpy as np

from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.solver import newton
from tf_optim_extras.solver.newton import Descent, Surface
from tf_optim_extras.solver.plateaus import Flat, soft_unknowns
from tf_optim_extras.tensors import Evaluation

# The most times that the leading unknown is doubled or halved.
_FARTHEST = 64
_MOST_VALLEYS = 3
# The evaluations after which no further point of a floor is fitted.
_BUDGET = 2000
# How far cancellation may raise the noise along a floor.
_BLUR = 16.0


def search(surface: Surface, found: Descent) -> Flat | None:
    """Follow the flattest valleys. Return None if nothing speaks against a minimum."""
    left, adrift = _BUDGET, None
    with np.errstate(all="ignore"):
        for leader, tangent in _valleys(surface, found):
            floor = _Floor(surface, found, leader, tangent, left)
            ends = [floor.follow(sign) for sign in (1, -1)]
            if floor.lower is not None:
                return Flat(lower=floor.lower)
            (level, gentle), (other_level, other_gentle) = ends
            if (level and other_gentle) or (other_level and gentle):
                adrift = Flat(unknown=leader)
            left = floor.left
    return adrift


def _valleys(surface: Surface, found: Descent) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the unknown that moves most in each, and the moves per unit of its log."""
    at, hessian = found.at, found.hessian
    firm = ~soft_unknowns(surface, found) & (hessian.scale > 0)
    if not 1 < firm.sum() <= newton.DIMENSIONS:
        return
    vectors = hessian.directions[:, firm]
    values, vectors = np.linalg.eigh(vectors.T * hessian.values @ vectors)
    # A slope at the level of the noise bends the straight line along a curved floor.
    blur = math.sqrt(found.noise / values[-1]) if values[-1] > 0 else math.inf
    flat = values <= values[-1] * min(max(100 * hessian.resolution, 4 * blur), 0.05)
    leaders: set[int] = set()
    for vector in vectors.T[flat][:_MOST_VALLEYS]:
        direction = np.zeros(len(firm))
        direction[firm] = vector
        move = hessian.scale * direction
        # An unknown that is near 0 in its own scale cancels nothing.
        leading = np.abs(at.point) > hessian.scale
        leading &= np.abs(direction) > 0.1 * np.abs(vector).max()
        leading[list(leaders)] = False
        if leading.any():
            leader = int(np.argmax(np.where(leading, np.abs(move / at.point), 0)))
            leaders.add(leader)
            yield leader, move * (at.point[leader] / move[leader])


class _Floor:
    def __init__(
        self,
        surface: Surface,
        found: Descent,
        leader: int,
        tangent: np.ndarray,
        left: int,
    ) -> None:
        self._surface = surface._replace(evaluate=self._counted)
        self._evaluate, self.left = surface.evaluate, left
        self._at, self._leader, self._tangent = found.at, leader, tangent
        self._noise = _noise(found, surface.epsilon)
        self.lower: Evaluation | None = None

    def _counted(self, point: np.ndarray) -> Evaluation:
        self.left -= 1
        return self._evaluate(point)

    def follow(self, sign: int) -> tuple[bool, bool]:
        """Return whether it starts level this way, and whether it then rises gently."""
        at, (low, high) = self._at, self._surface.box
        last, near, far = at.point + 1e-3 * self._tangent, 0, math.inf
        while self.left > 0 and self.lower is None and far - near > 1:
            stride = max(2 * near, 1) if far == math.inf else (near + int(far)) // 2
            value = at.point[self._leader] * 2.0 ** (sign * stride)
            inside = low[self._leader] <= value <= high[self._leader]
            if stride > _FARTHEST or not inside:
                break
            found = self._fitted(value, last)
            if found is None:
                far = stride
                continue
            rise, noise = (
                found.at.value - at.value,
                _noise(found, self._surface.epsilon),
            )
            level = max(noise, self._noise)
            if rise < -level:
                self.lower = self._further(found.at)
            elif rise > max(32 * level, 1e-3 * abs(at.value)):
                far = stride
            elif rise > level:
                return near > 0, True
            elif noise > _BLUR * self._noise:
                return True, False
            else:
                last, near = found.at.point, stride
        return near > 0, False

    def _fitted(self, value: float, last: np.ndarray) -> Descent | None:
        """Fit the others for this value of the leader, from a line or a power law."""
        first, leader = self._at.point, self._leader
        share = (value - first[leader]) / (last[leader] - first[leader])
        power = np.log(value / first[leader]) / np.log(last[leader] / first[leader])
        line = first + share * (last - first)
        ratios = last / first
        law = np.where((ratios > 0) & (first != 0), first * ratios**power, first)
        low, high = (side.copy() for side in self._surface.box)
        low[leader] = high[leader] = np.clip(value, low[leader], high[leader])
        pinned = self._surface._replace(box=Box(low, high))
        starts = [pinned.at(guess) for guess in (line, law)]
        starts = [x for x in starts if math.isfinite(x.value + x.gradient.sum())]
        if not starts:
            return None
        return newton.descend(pinned, min(starts, key=lambda at: at.value))

    def _further(self, best: Evaluation) -> Evaluation:
        """Go on down the floor in ever longer strides, through 0 if need be."""
        start = self._at.point[self._leader]
        while self.left > 0:
            value = start + 3 * (best.point[self._leader] - start)
            found = self._fitted(value, best.point)
            if found is None:
                break
            if not found.at.value < best.value - _noise(found, self._surface.epsilon):
                break
            best = found.at
        return best


def _noise(found: Descent, epsilon: float) -> float:
    """Add the rounding of terms that cancel, which grow along a valley."""
    at, hessian = found.at, found.hessian
    free = hessian.scale > 0
    terms = np.sqrt(hessian.row_norms[free]) * at.point[free] / hessian.scale[free]
    blur = epsilon * float(np.hypot.reduce(terms, initial=0.0))
    return 2 * found.noise + 4 * blur * (math.sqrt(abs(at.value)) + 4 * blur)
