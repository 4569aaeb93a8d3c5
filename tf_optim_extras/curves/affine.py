"""The unknowns in which the curve is affine, such as heights. They need no search."""

import numpy as np

from tf_optim_extras.curves.model import Curves, squares
from tf_optim_extras.gauss_newton import lockstep

# It keeps terms that are nearly equal from getting huge heights that cancel.
_RIDGE = 1e-10


def find(curves: Curves, points: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Return a large set of such unknowns, by second differences between `points`."""
    first, second = np.array_split(points, 2)
    here, limit = curves.residuals(first), curves.function.epsilon ** (2 / 3)

    def is_affine(chosen: list[int]) -> bool:
        ends, middles = first.copy(), first.copy()
        ends[:, chosen] = second[:, chosen]
        middles[:, chosen] += (second - first)[:, chosen] / 3
        end, middle = curves.residuals(ends), curves.residuals(middles)
        change, size = squares(end - here), squares(end) + squares(here)
        tells = change > limit * size
        bend = squares(2 * here + end - 3 * middle)
        return bool(tells.any() and np.all((bend <= limit**2 * size)[tells]))

    alone, sets = [j for j in candidates.tolist() if is_affine([j])], []
    for order in (alone, alone[::-1]):  # In a·(1 + bx + cx²), a excludes both others.
        chosen = order[:1]
        for j in order[1:]:
            chosen += [j] * is_affine([*chosen, j])
        sets.append(chosen)
    return max(sets, key=len)


def solved(
    curves: Curves, points: np.ndarray, affine: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points with the best values of those unknowns, and their losses."""
    parts = [
        _solved(curves.take(chunk), points[chunk].copy(), affine)
        for chunk in curves.chunks(len(points))
    ]
    points, values = map(np.concatenate, zip(*parts, strict=True))
    return points, np.where(np.isfinite(values), values, np.inf)


def _solved(
    curves: Curves, points: np.ndarray, affine: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    if not affine:
        return points, squares(curves.residuals(points))
    low, high = curves.low[:, affine], curves.high[:, affine]
    points[:, affine] = origin = np.clip(0.0, low, high)
    size = abs(curves.y).max(1, keepdims=True) + abs(origin) + 1e-100
    far = np.clip(origin + np.where(high > origin, size, -size), low, high)
    # Without the data, so that their rounding hides no small term.
    blank = curves._replace(y=np.zeros((1, 1)))
    base, columns = blank.residuals(points), []
    for place, unknown in enumerate(affine):
        trial = points.copy()
        trial[:, unknown] = far[:, place]
        columns.append(blank.residuals(trial) - base)
    basis, residuals = np.stack(columns, 1), base - curves.weighted(curves.y)
    gram = (basis @ basis.swapaxes(1, 2)).T
    norms = np.sqrt(np.diagonal(gram)).T
    inverse = lockstep.inverted(gram, norms, norms > 0, _RIDGE * norms**2)
    shares = -lockstep.times(inverse, (basis @ residuals[..., None])[..., 0].T).T
    points[:, affine] = np.clip(origin + shares * (far - origin), low, high)
    shares = np.nan_to_num((points[:, affine] - origin) / (far - origin))
    return points, squares(residuals + (shares[:, None] @ basis)[:, 0])
