"""Intervals from the profile of χ²: hold one unknown, and fit the others again."""

import numpy as np

from tf_optim_extras.curve_fits.finishing import QUICK_ITERATIONS
from tf_optim_extras.curve_fits.solutions import Solutions
from tf_optim_extras.curves import descent
from tf_optim_extras.curves.model import Curves

# A profile that has not risen enough after so many rounds is taken to be open.
_ROUNDS = 40
# The most that a round multiplies the distance by.
_MOST_FACTOR = 3.0


def profile_end(
    curves: Curves, found: Solutions, unknown: int, rise: np.ndarray, sign: int
) -> np.ndarray:
    """Return where each fit's χ² has risen by `rise`, on one side of its minimum.

    The root of that rise is nearly linear in the distance, so secants find it.
    """
    centre, shape = found.values[:, unknown], found.values.shape
    low, high = (np.broadcast_to(side, shape) for side in (curves.low, curves.high))
    room = abs((high if sign > 0 else low)[:, unknown] - centre)
    error = np.sqrt(found.covariance[:, unknown, unknown] * rise / found.variance)
    distance = np.where(np.isfinite(error), error, 1e-3 * abs(centre) + 1e-9)
    first = distance = np.where(np.isfinite(rise) & (rise > 0), distance, 0)
    # Distances and roots, in units of the wanted one, on both sides of the end.
    inner, outer = np.zeros((2, len(centre))), np.full((2, len(centre)), np.inf)

    def allowed(distance: np.ndarray) -> np.ndarray:
        """Beyond 0 there is often a pole, and beyond that another valley."""
        ahead = -sign * centre - inner[0]
        most = np.where(ahead > 1e-3 * first, inner[0] + 0.75 * ahead, np.inf)
        return np.minimum(distance, np.minimum(most, room))

    distance = allowed(distance)
    # The last point inside, and the direction in which the profile leaves it.
    points = found.values.copy()
    slopes = found.covariance[:, unknown] / found.covariance[:, unknown, unknown, None]
    slopes = np.where(np.isfinite(slopes), slopes, 0.0)
    left, tolerance = np.flatnonzero(distance > 0), 50 * curves.function.epsilon**0.5
    for _ in range(_ROUNDS):
        if not len(left):
            break
        held, box = centre[left] + sign * distance[left], (low[left], high[left])
        box[0][:, unknown] = box[1][:, unknown] = held
        own = curves.take(left)._replace(low=box[0], high=box[1])
        shift = (held - points[left, unknown])[:, None] * slopes[left]
        ends, plain = (
            descent.descend(own, np.clip(start, *box), QUICK_ITERATIONS)
            for start in (points[left] + shift, points[left])
        )
        value = np.fmin(ends.value, plain.value)
        root = np.sqrt(np.maximum(value - found.chi_square[left], 0) / rise[left])
        is_inside = root < 1
        points[left[is_inside]] = np.where(
            ends.value == value, ends.point, plain.point
        ).T[is_inside]
        inner[:, left[is_inside]] = distance[left[is_inside]], root[is_inside]
        outer[:, left[~is_inside]] = distance[left[~is_inside]], root[~is_inside]
        is_narrow = outer[0, left] - inner[0, left] <= tolerance * inner[0, left]
        is_done = (abs(root - 1) <= tolerance) | is_narrow | (inner[0] == room)[left]
        left, root = left[~is_done], root[~is_done]
        distance[left] = _next(distance[left], root, inner[:, left], outer[:, left])
        distance[left] = allowed(distance)[left]
    is_open = np.isinf(rise)
    is_open[left] |= np.isinf(outer[0, left])
    ends = centre + sign * np.where(is_open, room, distance)
    return np.clip(ends, low[:, unknown], high[:, unknown])


def _next(
    distance: np.ndarray, root: np.ndarray, inner: np.ndarray, outer: np.ndarray
) -> np.ndarray:
    """Go outwards until there is a bracket, and then take secants within it."""
    share = np.clip((1 - inner[1]) / (outer[1] - inner[1]), 0.02, 0.98)
    within = inner[0] + np.where(np.isfinite(outer[1]), share, 0.5) * (
        outer[0] - inner[0]
    )
    beyond = distance * np.minimum(1.05 / root**2, _MOST_FACTOR)
    return np.where(np.isfinite(outer[0]), within, beyond)
