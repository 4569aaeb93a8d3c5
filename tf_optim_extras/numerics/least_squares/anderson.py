"""Anderson mixing, which speeds up a fixed-point iteration x ← g(x).

Each two successive calls give a secant: a change in g, and the change in the error
g(x) − x that came with it. The next x is g(x) less the combination of secants that
cancels most of the error. On a linear g, this is as quick as GMRES.
"""

import math
from typing import Any, NamedTuple

from tf_optim_extras.numerics.least_squares.systems import Array


class Secants(NamedTuple):
    image: Array  # The last g(x).
    error: Array
    moves: Array  # Changes in g, as rows, the newest first.
    changes: Array  # Those in the error. Each row is orthonormal, or zero.


def blank(xp: Any, point: Array, depth: int) -> Secants:
    """Return room for `depth` secants, with no last call."""
    rows = xp.zeros([depth, point.shape[0]])
    return Secants(point, rows[0] + math.nan, rows, rows)


def mix(xp: Any, last: Secants, image: Array, error: Array) -> tuple[Array, Secants]:
    """Return the next x, and the secants. `error` may be in any fixed scale."""

    def combined(rows: Array, factors: Array) -> Array:
        return xp.total(rows * factors[:, None], 0)

    moves, changes = last.moves[:-1], last.changes[:-1]
    change = error - last.error
    overlaps = xp.total(changes * change, 1)
    change = change - combined(changes, overlaps)
    move = image - last.image - combined(moves, overlaps)
    length = xp.sqrt(xp.total(change * change))
    move, change = (xp.where(length > 0, v / length, 0.0) for v in (move, change))
    moves = xp.concatenate([move[None], moves], 0)
    changes = xp.concatenate([change[None], changes], 0)
    following = image - combined(moves, xp.total(changes * error, 1))
    return following, Secants(image, error, moves, changes)
