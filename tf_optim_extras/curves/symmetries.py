"""Points with the same curve: other signs, other phases, and aliases of a frequency."""

from collections.abc import Iterator

import numpy as np

from tf_optim_extras.curves import affine
from tf_optim_extras.curves.descent import descend
from tf_optim_extras.curves.draws import variables_of
from tf_optim_extras.curves.model import Curves, squares

# An alias has `_fineness` that is higher than the true frequency's by this much.
_ALIAS = 1.5
# The iterations that bring a phase back. An alias shifts it if 0 is not on the grid.
_PHASE_STEPS = 12


def plainest(
    curves: Curves, best: np.ndarray, linear: list[int], varies: np.ndarray, steps: int
) -> np.ndarray:
    """Among points that fit as well as `best[0]`, find what a person would report.

    Its widths and heights are positive, its phases small, and its frequencies are no
    aliases. That is, few unknowns are negative, and their last digits matter least.
    """
    point, spread = best[:1], squares(curves.centred())
    least = squares(curves.residuals(point)) + curves.function.epsilon * spread
    for _ in range(2 * varies.sum()):
        trials = np.unique(np.r_[best, *_equivalents(curves, point, varies)], axis=0)
        points = np.r_[point, affine.solved(curves, trials, linear)[0]]
        ends = descend(curves, points, steps)
        costs = _fineness(ends.point, ends.norms, spread).sum(0)
        # An alias may fit the noise a little better than the true frequency.
        slack = np.where(costs < costs[0] - _ALIAS, 10 / curves.rows, 1e-4)
        costs += np.where(varies, 0.7, 0.6) @ (ends.point < 0)
        costs[~(ends.value <= least * (1 + slack)) | np.isnan(costs)] = np.inf
        if not costs.min() < costs[0] - 0.05:
            break
        point = ends.point.T[[costs.argmin()]]
    return point[0]


def leaps(
    curves: Curves, points: np.ndarray, starts: np.ndarray, norms: np.ndarray
) -> np.ndarray:
    """Return the `_fineness` of each unknown that may have leapt to an alias, or 0.

    One that is still near its start has the value that the user has chosen. Each array
    has a row for each fit, and `norms` holds the lengths of J's columns.
    """
    fineness = _fineness(points, norms, squares(curves.centred())[:, None])
    return np.where(has_strayed(points, starts) & (fineness > _ALIAS), fineness, 0)


def has_strayed(points: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return whether each value is over a factor of 2 from its start."""
    return abs(points - starts) > np.minimum(abs(starts), abs(points))


def unaliased(curves: Curves, point: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return `point`, or its plainest form if it has leapt to an alias."""
    if not (is_far := has_strayed(point, start)).any():
        return point
    spread, places = squares(curves.centred()), np.arange(len(point))

    def fineness(point: np.ndarray) -> np.ndarray:
        return _fineness(point, descend(curves, point[None], 0).norms[:, 0], spread)

    before = fineness(point)
    is_fine = before > _ALIAS
    if not (is_fine & is_far).any():
        return point
    curves = curves.impatient(point[None])
    probes = np.clip([point, point / 2], curves.low, curves.high)
    linear = affine.find(curves, probes, places)
    varies = (is_far | ~is_fine) & ~np.isin(places, linear)
    if not (is_fine & varies).any():
        return point
    plain = plainest(curves, point[None], linear, varies, _PHASE_STEPS)
    return plain if np.sum(before - fineness(plain)) > _ALIAS else point


def nearest(
    curves: Curves, points: np.ndarray, linear: list[int], typical: np.ndarray
) -> np.ndarray:
    """For each of many fits, find the point with its curve that is most `typical`."""
    varies = ~np.isin(np.arange(len(typical)), linear)
    ceiling = 1.0001 * squares(curves.residuals(points))
    ceiling += curves.function.epsilon * squares(curves.centred())

    def distance(points: np.ndarray) -> np.ndarray:
        logs = np.nan_to_num(np.log(abs(points / typical)), posinf=0)
        sizes = np.where(logs > 0, logs, np.tanh(-logs / 3))  # A phase may be tiny.
        return sizes[:, varies].sum(1) + (points * typical < 0) @ np.where(
            varies, 10, 5
        )

    points = points.copy()
    for _ in range(3):
        for plain in _equivalents(curves, points.copy(), varies):
            for phases in (plain, plain % (2 * np.pi), (plain + np.pi) % (2 * np.pi)):
                trials = np.where(varies & (plain < 0), phases, plain)
                trials = np.clip(trials, curves.low, curves.high)
                at_best = distance(np.where(varies, trials, typical))
                if len(rows := np.flatnonzero(at_best < distance(points) - 1e-9)):
                    own = curves.take(rows)
                    solved, values = affine.solved(own, trials[rows], linear)
                    is_same = values <= ceiling[rows]
                    is_same &= distance(solved) < distance(points[rows])
                    points[rows[is_same]] = solved[is_same]
    return points


def _fineness(points: np.ndarray, norms: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Return how much the last digits of each unknown matter, as a logarithm."""
    return np.log1p(abs(norms * points) / np.sqrt(100 * spread))


def _equivalents(
    curves: Curves, points: np.ndarray, varies: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the points as they could be instead, if an unknown had a certain role."""
    places, spacings = np.flatnonzero(varies).tolist(), _spacings(curves.take([0]))

    def changed(place: int, values: np.ndarray, negated: int) -> np.ndarray:
        trials = points.copy()
        trials[:, negated] *= -1
        trials[:, place] = values
        return np.clip(trials, curves.low, curves.high)

    def folded(values: np.ndarray, turn: float) -> np.ndarray:
        return abs(values - turn * np.round(values / turn))

    for place in places:
        own = points[:, place]
        for phase in (own, -own, own + np.pi):
            yield changed(place, phase % (2 * np.pi), place)
        # A frequency's sign goes with that of its phase.
        others = [-own, *(1 / folded(1 / own, 1 / step) for step in spacings)]
        others += [folded(own, c / step) for step in spacings for c in (1, 2 * np.pi)]
        for values in others:
            if not np.allclose(values, own, 1e-9, 0):
                yield from (changed(place, values, negated) for negated in places)


def _spacings(curves: Curves) -> np.ndarray:
    """Return the step of each variable that lies on a grid."""
    steps = []
    for x in variables_of(curves):
        if len(gaps := np.diff(np.unique(x[np.isfinite(x)]))):
            multiples = gaps / gaps.min()
            if np.allclose(multiples, multiples.round(), 0, 1e-2):
                steps.append(gaps.sum() / multiples.round().sum())
    return np.array(steps)
