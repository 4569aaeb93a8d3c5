"""Unknowns in which the loss is flat: unused, in a flat minimum, or on a plateau.

No derivative tells these apart, so such an unknown is moved over all powers of ten,
up to where the loss first departs from its value. If it falls there, the run can go on.
If it rises as a power of the distance, as x⁴ and a hinge do, this is a minimum. But if
it rises out of a tail, as an exponential that has died out does, the loss still slopes
away at the point itself, and only rounding hides that.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tf_optim_extras.solver.newton import Descent, Surface
from tf_optim_extras.tensors import Evaluation

# Moves are in the logarithm of an unknown's size, and pass through 0 at this share.
_NEARLY_ZERO = 1e-40
_STRIDES = (1 / 8, 1 / 2, 2, 8, *range(16, 257, 24))
# The most that a move multiplies an unknown, or 1 for one at 0.
_FARTHEST = 1e30
_BISECTIONS = 40
# A rise within this factor of the noise is at the edge of the flat stretch.
_EDGE = 32.0
# The evaluations after which no further unknown is moved.
_BUDGET = 600


class Flat(NamedTuple):
    """Why a flat point is no minimum: a lower one, or the unknown that is adrift."""

    lower: Evaluation | None = None
    unknown: int | None = None


def soft_unknowns(surface: Surface, found: Descent) -> np.ndarray:
    """Return which unknowns are neither pressed to a bound nor held by a curvature."""
    at, hessian, (low, high) = found.at, found.hessian, surface.box
    least = max(min(1e3 * found.noise, 1e-3 * abs(at.value)), found.noise)
    pressed = (hessian.scale == 0) & (
        np.abs(at.gradient)
        > found.noise / np.where(at.point == 0, np.inf, abs(at.point))
    )
    return (hessian.row_norms <= least) & ~pressed & (low < high)


def search(surface: Surface, found: Descent) -> Flat | None:
    """Move each soft unknown. Return None if nothing speaks against a minimum."""
    with np.errstate(all="ignore"):
        return _Scans(surface, found).run(soft_unknowns(surface, found))


class _Scans:
    def __init__(self, surface: Surface, found: Descent) -> None:
        self._surface, self._at, self._left = surface, found.at, _BUDGET
        self._row_norms = found.hessian.row_norms
        # A loss of exactly 0 may have underflowed.
        tiny = 1e-19 if surface.epsilon > 1e-10 else 1e-154
        self._noise = 4 * found.noise if found.at.value else max(found.noise, tiny)
        # After an exact fit, a term that has died out was not needed.
        self._is_exact = abs(found.at.value) <= found.noise and found.noise > 1e-280
        self._lowest, self._has_changed = found.at, False

    def run(self, soft: np.ndarray) -> Flat | None:
        adrift = None
        for unknown in self._candidates(soft):
            alone = np.arange(len(soft)) == unknown
            rises = [self._scan(sign * alone) for sign in (1.0, -1.0)]
            is_adrift = any(rise and self._is_a_tail(rise, unknown) for rise in rises)
            if is_adrift or self._has_fallen:
                adrift = unknown if adrift is None else adrift
                self._comb(unknown)
            if self._has_fallen:
                break
        if self._has_fallen:
            return Flat(lower=self._lowest)
        if soft.all() and not self._has_changed and self._at.value:
            adrift = 0  # The loss may well change somewhere between the strides.
        return None if adrift is None or self._is_exact else Flat(unknown=adrift)

    @property
    def _has_fallen(self) -> bool:
        return self._lowest.value < self._at.value - self._noise

    def _candidates(self, soft: np.ndarray) -> Iterator[int]:
        """Yield the soft unknowns, but for groups that have no effect together."""
        idle = soft & (self._at.gradient == 0)
        others = np.flatnonzero(soft & ~idle)
        groups = [*others[np.argsort(-self._row_norms[others]), None]]
        groups += [np.flatnonzero(idle)] * bool(idle.any())
        while groups and self._left > 0 and not self._has_fallen:
            group = groups.pop()
            if len(group) == 1:
                yield int(group[0])
            elif self._has_an_effect(group):
                groups += np.array_split(group, 2)[::-1]

    def _has_an_effect(self, group: np.ndarray) -> bool:
        """Move unknowns together, since each may be a factor of another's term."""
        signs = np.zeros(len(self._at.point))
        signs[group] = np.random.default_rng(0).choice([-1.0, 1.0], len(group))
        # A product of two unknowns changes sign when only one of them does.
        alternating = signs * (-1.0) ** np.cumsum(signs != 0)
        rises = [self._scan(d) for d in (signs, -signs, alternating, -alternating)]
        return any(rises)

    def _line(self, signs: np.ndarray) -> Callable[[float], np.ndarray]:
        point = self._at.point
        size = np.where(point == 0, 1, np.abs(point))
        origin = np.arcsinh(np.sign(point) / _NEARLY_ZERO)

        def moved(stride: float) -> np.ndarray:
            factor = _NEARLY_ZERO * np.sinh(origin + signs * stride)
            far = size * np.clip(factor, -_FARTHEST, _FARTHEST)
            return np.clip(np.where(signs == 0, point, far), *self._surface.box)

        return moved

    def _try(self, point: np.ndarray) -> Evaluation:
        self._left -= 1
        found = self._surface.at(point)
        is_finite = math.isfinite(found.value + found.gradient.sum())
        if is_finite and found.value < self._lowest.value:
            self._lowest = found
        return found

    def _is_level(self, found: Evaluation) -> bool:
        return abs(found.value - self._at.value) <= self._noise

    def _scan(self, signs: np.ndarray) -> Evaluation | None:
        """Return a point at the edge of the flat stretch, if the loss rises there."""
        moved, near, last = self._line(signs), 0.0, self._at.point
        for far in _STRIDES:
            if np.array_equal(point := moved(far), last):
                continue
            if not self._is_level(edge := self._try(point)):
                break
            near, last = far, point
        else:
            return None
        for _ in range(_BISECTIONS):
            if self._has_fallen:
                return None
            if edge.value - self._at.value <= _EDGE * self._noise:
                break
            middle = (near + far) / 2
            if self._is_level(found := self._try(moved(middle))):
                near = middle
            else:
                far, edge = middle, found
        self._has_changed = True
        return edge

    def _comb(self, unknown: int) -> None:
        """Look for the lowest point at each half power of ten, the nearest first."""
        point = self._at.point
        size = abs(point[unknown]) or 1.0
        best = self._lowest
        for power in sorted(np.arange(-15, 15.5, 0.5), key=abs):
            for sign in (1, -1):
                trial = point.copy()
                trial[unknown] = sign * size * 10**power
                self._try(trial)
            # Far away, a periodic loss has many points that are lower by chance.
            gains = [self._at.value - at.value for at in (best, self._lowest)]
            best = self._lowest if gains[1] > 2 * gains[0] else best
        self._lowest = best

    def _is_a_tail(self, edge: Evaluation, unknown: int) -> bool:
        """Step back from the edge by more than a power would need to reach its foot."""
        slope, rise = edge.gradient[unknown], edge.value - self._at.value
        towards = edge.point[unknown] - self._at.point[unknown]
        if not rise <= _EDGE * self._noise and self._at.gradient[unknown] * towards < 0:
            return bool(self._at.value)  # It falls to a jump, or to the domain's end.
        point = edge.point.copy()
        point[unknown] += 0.6 * math.log(16 * self._surface.epsilon) * rise / slope
        low, high = self._surface.box
        if not low[unknown] < point[unknown] < high[unknown]:
            return False
        back = self._try(point)
        return self._is_level(back) and back.gradient[unknown] * np.sign(slope) > 0
