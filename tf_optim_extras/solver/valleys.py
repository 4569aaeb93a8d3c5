"""Valleys whose floor is too flat for the Hessian to resolve.

The floor is followed: one unknown, the leader, is scaled up or down again and again,
and the others are fitted anew each time. Where the unknowns are only redundant, as in
a·b·x, the floor stays level for ever or until it ends abruptly, and each point of it is
a minimum. Where it falls, the run can go on. Where it stays level one way and rises
gently the other, the unknowns are running off to infinity, as those of
a·exp(−x/τ) + c do towards a straight line.
"""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.solver import newton
from tf_optim_extras.solver.newton import Landing, Surface
from tf_optim_extras.solver.plateaus import Adrift, soft_unknowns
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation

# The most strides of a leader, each by a factor of e, and the most leaders.
_FARTHEST, _LEADERS = 256, 5
# The evaluations after which no further point of one floor is fitted.
_BUDGET = 800
# Noise is only estimated, so a rise or a growth of it counts from this factor.
_CLEAR = 16.0


class _Valley(NamedTuple):
    leader: int
    tangent: np.ndarray  # The moves for a change of 1 in the leader's logarithm.
    powers: np.ndarray  # The same for the logarithms, or 0 for an unknown near 0.
    is_wide: bool  # Whether the floor has further dimensions, which hinder the fits.


class _Point(NamedTuple):
    """A point on the floor."""

    at: Evaluation
    noise: float

    def is_sharper(self, other: "_Point", least: float) -> bool:
        """Whether `other` has far more noise, and more than `least`."""
        return other.noise > max(_CLEAR**3 * self.noise, least)


class _Way(NamedTuple):
    """What the floor does as the leader grows, or as it shrinks."""

    wall: _Point | None = None  # The first point, if that is clearly higher.
    slope: _Point | None = None  # A point to which it has risen gently.
    sinks: bool = False  # Whether it falls at once, but into ever more noise.


def search(surface: Surface, found: Landing) -> Evaluation | Adrift | None:
    """Return a lower point, or what else speaks against a minimum, if anything does."""
    adrift = None
    with np.errstate(all="ignore"):
        for valley in _valleys(surface, found):
            flat = _Floor(surface, found, valley).explore()
            if isinstance(flat, Evaluation):
                return flat
            adrift = adrift or flat
    return adrift


def glance(surface: Surface, found: Landing) -> Evaluation | bool:
    """Return a lower point on a floor, or else whether one rises on both sides.

    This is for a loss of little but rounding, in which a floor's lowest point cannot be
    found, since the fits across it fail too.
    """
    with np.errstate(all="ignore"):
        floors = (_Floor(surface, found, valley) for valley in _valleys(surface, found))
        return next(filter(None, (floor.glance() for floor in floors)), False)


def _valleys(surface: Surface, found: Landing) -> Iterator[_Valley]:
    at, hessian, scale = found.at, found.hessian, found.hessian.scale
    firm = ~soft_unknowns(surface, found, _CLEAR) & (scale > 0)
    if not 1 < firm.sum() <= newton.DIMENSIONS:
        return
    part = hessian.directions[:, firm]
    values, vectors = np.linalg.eigh(part.T * hessian.values @ part)
    directions = np.zeros((len(values), len(firm)))
    directions[:, firm] = vectors.T
    sizable = firm & (hessian.row_norms * (at.point / scale) ** 2 > 32 * found.noise)
    shares = np.where(sizable, scale / at.point, 0)
    # What is left of the slope gives a curved floor a curvature along its tangent.
    bends = np.abs(np.where(sizable, at.gradient * scale * np.clip(shares, -4, 4), 0))
    error = 4 * (hessian.asymmetry + directions**2 @ bends)
    error += hessian.resolution * values[-1]
    # The asymmetry is one sample of the rounding, and can be small by chance.
    error += hessian.jitter / (_CLEAR * math.sqrt(hessian.resolution))
    flat = directions[values <= np.minimum(error, values[-1] / 4)]
    parts = np.sqrt(np.sum(flat**2, 0))
    freedom = np.abs(shares) * parts * (parts > 0.3 * parts.max())
    leaders = np.argsort(-freedom)[: min(np.count_nonzero(freedom), _LEADERS)].tolist()

    def valley(leader: int, direction: np.ndarray) -> _Valley:
        direction = direction / (direction[leader] * shares[leader])
        return _Valley(leader, scale * direction, shares * direction, len(flat) > 1)

    if len(flat) > 1:
        # On a floor of several dimensions, try a product or a ratio of two unknowns.
        for (a, b), sign in product(combinations(leaders, 2), (1, -1)):
            pair = np.zeros(len(firm))
            pair[[a, b]] = 1 / shares[a], sign / shares[b]
            if np.linalg.norm(flat @ pair) > 0.99 * np.linalg.norm(pair):
                yield valley(a, pair)
    for leader in leaders[: 1 if len(flat) == 1 else None]:
        yield valley(leader, flat[:, leader] @ flat)


class _Floor:
    def __init__(self, surface: Surface, found: Landing, valley: _Valley) -> None:
        self._surface = surface._replace(evaluate=self._counted)
        self._evaluate, self._left = surface.evaluate, _BUDGET
        self._at, self._valley, self._leader = found.at, valley, valley.leader
        self._hessian = found.hessian
        self._start = self._lowest = _on_the_floor(found, surface.epsilon)
        #: Whether cancellation has taken too many of the loss's digits.
        share = 1e4 * surface.epsilon if valley.is_wide else surface.epsilon**0.5
        self._is_blurred = self._start.noise > share * abs(found.at.value)
        #: Whether a point that is no lower has shown the noise to be cancellation.
        self._is_drowned = False

    def _counted(self, point: np.ndarray) -> Evaluation:
        self._left -= 1
        return self._evaluate(point)

    @property
    def _has_fallen(self) -> bool:
        return self._lowest is not self._start

    def _doubt(self, found: _Point) -> float:
        """Return a point's noise, or more if it is far out and its own Hessian fails.

        The first Hessian can overstate the noise there, so it vetoes only a little.
        """
        precision, size = self._surface.epsilon, abs(found.at.value)
        carried = self._hessian.blur(found.at.point, precision) * math.sqrt(size)
        return max(found.noise, min(carried, math.sqrt(precision) * size / 4))

    def glance(self) -> Evaluation | bool:
        if abs(self._at.value) <= _CLEAR * self._start.noise:
            return False
        walls = [way.wall.at for sign in (1, -1) if (way := self._follow(sign)).wall]
        if len(walls) == 2 and not self._has_fallen:
            self._left = _BUDGET
            self._is_walled_in(*walls)  # Only for the lower point that it may note.
        return self._lowest.at if self._has_fallen else len(walls) == 2

    def explore(self) -> Evaluation | Adrift | None:
        out = self._follow(1)
        self._left = _BUDGET
        back = self._follow(-1)
        slope = None if out.wall else back.slope
        if not back.wall and self._valley.powers.min() < -0.25:  # Another one grows.
            slope = slope or out.slope
        self._left = _BUDGET
        if slope and not self._has_fallen:
            # A floor that falls towards infinity may go on falling beyond it.
            point = slope.at.point
            self._note(self._fitted(-point[self._leader], point), slope)
        if out.wall and back.wall and not self._has_fallen:
            slope = None if self._is_walled_in(out.wall.at, back.wall.at) else back.wall
        elif wall := out.wall or back.wall:
            # A stride that ends level, away from a wall, may have crossed a dip.
            for stride in () if self._has_fallen else (1 / 2, 1 / 8):
                factor = math.exp(-stride if out.wall else stride)
                value = self._at.point[self._leader] * factor
                self._note(self._fitted(value, wall.at.point))
        if self._has_fallen:
            return self._lowest.at
        # The dtype's range can end a run-off before rounding does.
        sizes = np.abs(
            np.log10(np.abs(self._at.point[np.abs(self._valley.powers) > 0.25]))
        )
        is_extreme = sizes.max() > (30 if self._surface.epsilon > 1e-10 else 250)
        is_adrift = slope or out.sinks or back.sinks or is_extreme or self._is_drowned
        return Adrift(Status.RUN_OFF, self._leader) if is_adrift else None

    def _follow(self, sign: int) -> _Way:
        """Gallop while the floor is level, and bisect to where it no longer is."""
        at, (low, high), leader = self._at, self._surface.box, self._leader
        last, (_, tangent, powers, _) = self._start, self._valley
        guide = at.point + np.where(
            powers == 0, 1e-3 * tangent, at.point * np.expm1(1e-3 * powers)
        )
        near, far, wall = 0, 2 * _FARTHEST, None
        while (
            self._left > 0 and not self._has_fallen and near < min(far - 1, _FARTHEST)
        ):
            stride = min(max(2 * near, 1), (near + far) // 2)
            value = at.point[leader] * np.exp(sign * stride)
            found = None
            if low[leader] <= value <= high[leader]:
                found = self._fitted(value, guide, last)
            if found is None:
                far = stride
                continue
            rise, noise = (
                found.at.value - last.at.value,
                max(self._doubt(found), last.noise),
            )
            self._is_drowned |= found.is_sharper(self._start, abs(found.at.value) / 1e3)
            if self._note(found, last):
                self._further()
            elif rise > _CLEAR * noise:
                wall, far = found if stride == 1 else None, stride
                if rise < max(4 * _CLEAR * noise, 1e-3 * abs(at.value)):
                    return _Way(wall, found)
            elif found.noise > _CLEAR * self._start.noise:
                return _Way(sinks=stride == 1 and rise < -_CLEAR * last.noise)
            else:
                last, guide, near = found, found.at.point, stride
        return _Way(wall)

    def _note(
        self, found: _Point | None, last: _Point | None = None, margin: float = 4
    ) -> bool:
        """Keep a point if it is the lowest, and clearly below that or the last one."""
        if found is None or not found.at.value < self._lowest.at.value:
            return False
        for other in (self._lowest, last or self._lowest):
            # A point with far less noise is the better one to judge from.
            is_sharper = found.is_sharper(other, abs(other.at.value) / 10)
            noise = max(self._doubt(found), 0 if is_sharper else other.noise)
            if found.at.value < other.at.value - margin * noise:
                self._lowest = found
                return True
        return False

    def _further(self) -> None:
        """Go on down the floor in ever longer strides, through 0 if need be."""
        start = self._at.point[self._leader]
        while self._left > 0:
            best = self._lowest.at.point
            if not self._note(self._fitted(3 * best[self._leader] - 2 * start, best)):
                return

    def _is_walled_in(self, out: Evaluation, back: Evaluation) -> bool:
        """Try shorter strides between two walls, for a lower point and for noise."""
        at = self._at
        height = lowest = min(out.value, back.value) - at.value
        for share in 4.0 ** -np.arange(1, 6):
            if height * share**2 < self._start.noise / 4 or self._left <= 0:
                break
            for sign, wall in ((1, out), (-1, back)):
                value = at.point[self._leader] * (1 + sign * share)
                if self._note(found := self._fitted(value, wall.point), margin=1):
                    return False
                lowest = min(lowest, found.at.value - at.value) if found else lowest
        # Low walls prove nothing if they are just as high nearby, or if all is blurred.
        is_noise = lowest > height / 2 or self._is_blurred
        return not (is_noise and height < abs(at.value) / 10)

    def _fitted(
        self, value: float, guide: np.ndarray, level: _Point | None = None
    ) -> _Point | None:
        """Fit the others, from the line or the power law through `guide`.

        A guess as high as `level` needs no fit, unless the loss is mostly noise.
        """
        first, leader = self._at.point, self._leader
        line = first + (guide - first) * (
            (value - first[leader]) / (guide[leader] - first[leader])
        )
        ratios, ratio = guide / first, value / first[leader]
        power = np.log(abs(ratio)) / np.log(ratios[leader])
        law = np.where((ratios > 0) & (first != 0), first * ratios**power, first)
        law *= np.where(np.abs(self._valley.powers) > 0.25, np.sign(ratio), 1)
        low, high = map(np.copy, self._surface.box)
        low[leader] = high[leader] = np.clip(value, low[leader], high[leader])
        pinned = self._surface._replace(box=Box(low, high))
        guesses = [pinned.at(x) for x in (law, line) if np.isfinite(x).all()]
        guesses = [x for x in guesses if x.is_finite()]
        if not guesses:
            return None
        guesses.sort(key=lambda at: at.value)
        best = guesses[0]
        is_level = level and abs(best.value - level.at.value) <= level.noise
        if level and is_level and level.noise < abs(level.at.value) / 10:
            return _Point(best, level.noise)
        fits = []
        for guess in guesses:
            found = _on_the_floor(newton.descend(pinned, guess), pinned.epsilon)
            if math.isfinite(found.noise):
                fits.append(found)
            # A fit that has lost the floor looks like a high wall.
            if found.at.value - self._at.value < abs(self._at.value) / 10:
                break
        return min(fits, key=lambda fit: fit.at.value, default=None)


def _on_the_floor(found: Landing, epsilon: float) -> _Point:
    """Add to the noise the rounding of terms that cancel, which grow along a valley."""
    blur = found.hessian.blur(found.at.point, epsilon)
    return _Point(found.at, found.noise + blur * math.sqrt(abs(found.at.value)))
