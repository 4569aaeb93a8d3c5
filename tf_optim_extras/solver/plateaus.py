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

from tf_optim_extras.solver.newton import Landing, Surface
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation

# Moves are in the logarithm of an unknown's size. They pass through 0 at this share of
# that size or of 1, whichever is less, and end at this multiple of whichever is more.
_NEARLY_ZERO, _FARTHEST = 1e-40, 1e30
_STRIDES = (1 / 8, 1 / 2, 2, 8, *range(16, 800, 24))
_BISECTIONS = 40
# A rise within this factor of the noise is at the edge of the flat stretch.
_EDGE = 32.0
# A rise by a higher power cannot be told from a tail, in float64 and in float32.
_MOST_POWER = 8.5, 4.5
# The evaluations after which no further unknown is moved.
_BUDGET = 600


class Adrift(NamedTuple):
    """Why a point is no minimum although none is lower, and the unknown to blame."""

    status: Status
    unknown: int


class _Rise(NamedTuple):
    at: Evaluation  # A point a little way up.
    is_jump: bool  # Whether no point was found on its very foot.


def soft_unknowns(surface: Surface, found: Landing, margin: float = 1e3) -> np.ndarray:
    """Return which unknowns are neither pressed to a bound nor held by a curvature.

    A curvature holds from `margin` times the noise.
    """
    at, hessian, (low, high) = found.at, found.hessian, surface.box
    least = max(min(margin * found.noise, 1e-3 * abs(at.value)), found.noise)
    pressed = (hessian.scale == 0) & (
        np.abs(at.gradient)
        > found.noise / np.where(at.point == 0, np.inf, abs(at.point))
    )
    # A scale that has grown in vain makes the differences span the flat stretch.
    least = np.where(
        hessian.scale > 1e3 * np.abs(at.point), max(least, 1e-3 * abs(at.value)), least
    )
    curvatures = hessian.row_norms if hessian.diagonal is None else hessian.diagonal
    # Nothing has shown the unit of an unknown that rests at 0.
    is_unmoved = (at.point == 0) & (at.gradient == 0)
    return ((curvatures <= least) | is_unmoved) & ~pressed & (low < high)


def search(surface: Surface, found: Landing) -> Evaluation | Adrift | None:
    """Return a lower point, or what else speaks against a minimum, if anything does."""
    with np.errstate(all="ignore"):
        return _Scans(surface, found).run(soft_unknowns(surface, found))


class _Scans:
    def __init__(self, surface: Surface, found: Landing) -> None:
        self._surface, self._at, self._left = surface, found.at, _BUDGET
        self._row_norms = found.hessian.row_norms
        # A loss of exactly 0 may have underflowed.
        tiny = 1e-19 if surface.epsilon > 1e-10 else 1e-154
        self._noise = 4 * found.noise if found.at.value else max(found.noise, tiny)
        self._lowest, self._has_changed = found.at, False

    def run(self, soft: np.ndarray) -> Evaluation | Adrift | None:
        adrift = None
        for unknown in self._candidates(soft):
            alone = np.arange(len(soft)) == unknown
            for rise in [self._scan(sign * alone) for sign in (1.0, -1.0)]:
                if self._has_fallen:
                    self._comb(unknown, self._lowest)
                    break
                if rise and (status := self._fault(rise, unknown)):
                    adrift = adrift or Adrift(status, unknown)
                    self._comb(unknown, rise.at)
        if self._has_fallen:
            return self._lowest
        if soft.all() and not self._has_changed and self._at.value:
            # The loss may well change somewhere between the strides.
            return Adrift(Status.PLATEAU, 0)
        return adrift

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
        places = np.cumsum(signs != 0)
        bits = range(min(int(len(group) - 1).bit_length(), 3))
        lines = [signs, *(signs * (-1.0) ** (places >> bit) for bit in bits)]
        rises = [self._scan(sign * line) for line in lines for sign in (1, -1)]
        return any(rises)

    def _line(self, signs: np.ndarray) -> Callable[[float], np.ndarray]:
        point = self._at.point
        size = np.where(point == 0, 1, np.abs(point))
        least = np.maximum(_NEARLY_ZERO * np.minimum(size, 1), 1e-300)
        origin, most = np.arcsinh(point / least), _FARTHEST * np.maximum(size, 1)

        def moved(stride: float) -> np.ndarray:
            far = np.clip(least * np.sinh(origin + signs * stride), -most, most)
            return np.clip(np.where(signs == 0, point, far), *self._surface.box)

        return moved

    def _try(self, point: np.ndarray) -> Evaluation:
        self._left -= 1
        found = self._surface.at(point)
        is_finite = found.is_finite()
        if is_finite and found.value < self._lowest.value:
            self._lowest = found
        return found

    def _rise(self, found: Evaluation) -> float:
        return found.value - self._at.value

    def _scan(self, signs: np.ndarray) -> _Rise | None:
        """Return where the loss rises at the end of the flat stretch, if it does."""
        if self._has_fallen:
            return None
        moved, last, tried = self._line(signs), self._at.point, {0.0: self._at}
        # Halfway between the noise and the loss, a slope has enough digits.
        halfway = math.sqrt(self._noise) * math.sqrt(abs(self._at.value)) / _EDGE
        levels = self._noise, max(halfway, self._noise)
        for stride in _STRIDES:
            if not np.array_equal(point := moved(stride), last):
                last, tried[stride] = point, self._try(point)
                if self._has_fallen or not self._rise(tried[stride]) <= levels[1]:
                    break
        edges = [self._edge(moved, tried, level) for level in levels]
        if self._has_fallen or edges[0] is None:
            return None
        self._has_changed = True
        is_jump = not self._rise(edges[0]) <= _EDGE * self._noise
        return _Rise(edges[1] or edges[0], is_jump)

    def _edge(
        self,
        moved: Callable[[float], np.ndarray],
        tried: dict[float, Evaluation],
        level: float,
    ) -> Evaluation | None:
        """Bisect to where the loss has first risen by a little more than `level`."""
        above = [s for s, found in tried.items() if not self._rise(found) <= level]
        if not above:
            return None
        far = min(above)
        near = max(stride for stride in tried if stride < far)
        for _ in range(_BISECTIONS):
            if self._rise(tried[far]) <= _EDGE * level or self._has_fallen:
                break
            middle = (near + far) / 2
            tried[middle] = self._try(moved(middle))
            is_below = self._rise(tried[middle]) <= level
            near, far = (middle, far) if is_below else (near, middle)
        return tried[far]

    def _comb(self, unknown: int, edge: Evaluation) -> None:
        """Try each half power of ten, from where the unknown has an effect outwards."""
        point, size = self._at.point, abs(edge.point[unknown]) or 1.0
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

    def _fault(self, rise: _Rise, unknown: int) -> Status | None:
        """Step back from a rise by more than a power would need to reach its foot."""
        at, edge, (low, high) = self._at, rise.at, self._surface.box
        towards = edge.point[unknown] - at.point[unknown]
        if rise.is_jump and at.gradient[unknown] * np.sign(towards) < 0:
            return Status.AT_A_JUMP if at.value else None
        is_step = self._rise(edge) > _EDGE * math.sqrt(self._noise * abs(at.value)) > 0
        if rise.is_jump and is_step and at.gradient[unknown] == 0:
            return Status.PLATEAU  # A sigmoid so steep that no row lies on its slope.
        power = _MOST_POWER[self._surface.epsilon > 1e-10]
        slope, point = edge.gradient[unknown], edge.point.copy()
        if slope == 0 and not rise.is_jump:  # The derivative has underflowed.
            return Status.RUN_OFF
        point[unknown] -= power * self._rise(edge) / slope
        if not low[unknown] < point[unknown] < high[unknown]:
            return None
        back = self._try(point)
        slopes_on = back.gradient[unknown] * np.sign(slope) > 0
        return Status.PLATEAU if slopes_on and back.value < edge.value else None
