"""Runs `lockstep` in NumPy, on differences, so that the function may be any code."""

import numpy as np

from tf_optim_extras.curves.model import Curves, Index, squares
from tf_optim_extras.gauss_newton import lockstep
from tf_optim_extras.gauss_newton.lockstep import Ends, Fits, LockstepState, Quadratic
from tf_optim_extras.problem.bounds import Box

# A difference is taken again if it is off its best size by more than this factor.
_OFF = 1e3
# The most that a difference's step changes at a time.
_MOST_FACTOR = 1e6


def descend(
    curves: Curves, starts: np.ndarray, iterations: int, retries: int = 3
) -> Ends:
    """Go downhill from each row of `starts`. For `retries`, see `_jacobians`."""
    parts = [
        _descend(curves.take(chunk), starts[chunk], iterations, retries)
        for chunk in curves.chunks(len(starts))
    ]
    return Ends(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))


def _descend(curves: Curves, starts: np.ndarray, iterations: int, retries: int) -> Ends:
    count, size = starts.shape
    spreads = np.broadcast_to(_spreads_of(curves), (2, count))
    rows, is_bounded = np.broadcast_to(curves.rows, count), curves.is_bounded

    def fits(chosen: Index) -> Fits:
        own = curves.take(chosen)
        return Fits(
            lambda new, old: _expanded(own, spreads[:, chosen], new, old, retries),
            Box(own.low.T, own.high.T) if is_bounded else None,
            rows[chosen],
            curves.function.epsilon,
        )

    everything, point = fits(slice(None)), np.array(starts.T, float)
    zeros = np.zeros((size, size, count))
    nowhere = Quadratic(point, np.full(count, np.inf), zeros[0], zeros, zeros[0])
    state = lockstep.begin(everything, everything.expand(point, nowhere))
    for _ in range(iterations):
        if not len(active := np.flatnonzero(~state.ended)):
            break
        if len(active) == count:
            state = lockstep.step(everything, state)
        else:
            _put(state, active, lockstep.step(fits(active), _taken(state, active)))
    return lockstep.conclude(everything, state)


def _spreads_of(curves: Curves) -> np.ndarray:
    """Return the lengths of the weighted data, less their mean and with it."""
    y = curves.weighted(curves.y.astype(float))
    spread, length = np.sqrt([squares(curves.centred()), squares(y)])
    is_flat = spread <= 1e3 * curves.function.epsilon * length
    return np.array([np.where(is_flat, length, spread), length])


def _taken(state: LockstepState, chosen: np.ndarray) -> LockstepState:
    at = Quadratic(*(array[..., chosen] for array in state.at))
    return LockstepState(at, *(array[..., chosen] for array in state[1:]))


def _put(state: LockstepState, chosen: np.ndarray, part: LockstepState) -> None:
    for whole, new in zip(state.at + state[1:], part.at + part[1:], strict=True):
        whole[..., chosen] = new


def _expanded(
    curves: Curves, spreads: np.ndarray, point: np.ndarray, old: Quadratic, retries: int
) -> Quadratic:
    point = point.astype(curves.function.dtype).astype(float)
    residuals = curves.residuals(point.T)
    new = Quadratic(point, squares(residuals), *map(np.zeros_like, old[2:]))
    if len(lower := np.flatnonzero(new.value < old.value)):
        residuals, norms = residuals[lower], old.norms[:, lower]
        own = curves.take(lower)
        at = point[:, lower], residuals, norms, spreads[:, lower]
        columns = _jacobians(own, *at, retries)
        gram = columns @ columns.swapaxes(1, 2)
        new.gradient[:, lower] = (columns @ residuals[..., None])[..., 0].T
        new.gram[..., lower] = gram.T
        new.norms[:, lower] = np.sqrt(np.diagonal(gram, 0, 1, 2)).T
    return new


def _jacobians(
    curves: Curves,
    point: np.ndarray,
    residuals: np.ndarray,
    norms: np.ndarray,
    spreads: np.ndarray,
    retries: int,
) -> np.ndarray:
    """Return each fit's Jᵀ, without leaving the bounds.

    A step is chosen for what it does to the curve: much more than its rounding, and
    much less than its height. So neither an unknown's unit nor its distance from 0
    matters. Unlike `problem.differences`, this knows the last J, and mostly needs only
    one evaluation for a column.

    Args:
        curves: the fits.
        point: their unknowns, as columns.
        residuals: those there.
        norms: the lengths of J's columns at an earlier point, or 0 if not known.
        spreads: the result of `_spreads_of`.
        retries: how often a step may be corrected.
    """
    # In float32, one-sided differences would have too few digits.
    central, misfit = curves.function.epsilon > 1e-10, np.sqrt(squares(residuals))
    size = spreads[1] + misfit + np.sqrt(squares((norms * point).T))
    height = spreads[0] + misfit
    share = (curves.function.epsilon * size / height) ** (1 / 3 if central else 1 / 2)
    share = np.where(size > 0, share, curves.function.epsilon**0.5)
    guess = share * np.where(point == 0, 1, abs(point))
    steps = np.where(norms * height > 0, share * height / norms, guess)
    columns = np.zeros((len(residuals), len(point), residuals.shape[1]))
    moves = np.broadcast_to((curves.low < curves.high).T, point.shape)
    for j, step in enumerate(steps):
        left = np.flatnonzero(moves[j])
        for retry in range(retries + 1):
            if not len(left):
                break
            chosen = slice(None) if len(left) == len(step) else left
            own, here = curves.take(chosen), point[:, chosen].T
            column = _secants(own, here, residuals[chosen], j, step[chosen], central)
            columns[chosen, j] = column
            if retry < retries:
                excess = np.sqrt(squares(column)) * (step / share / height)[left]
                excess = np.fmax(np.fmin(excess, _MOST_FACTOR), 1 / _MOST_FACTOR)
                step[left] /= excess
                left = left[(excess > _OFF) | (excess < 1 / _OFF)]
    return columns


def _secants(
    curves: Curves,
    points: np.ndarray,
    residuals: np.ndarray,
    unknown: int,
    step: np.ndarray,
    central: bool,
) -> np.ndarray:
    here, low, high = (a[:, unknown] for a in (points, curves.low, curves.high))
    step = np.maximum(step, 4 * curves.function.epsilon * abs(here))

    def moved(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        trial = points.astype(curves.function.dtype)
        trial[:, unknown] = np.minimum(np.maximum(here + offset, low), high)
        return trial[:, unknown].astype(float), curves.residuals(trial)

    a, ahead = moved(np.where(high - here >= np.minimum(step, here - low), step, -step))
    b, behind = moved(np.sign(here - a) * step) if central else (here, residuals)
    ahead -= behind
    ahead *= (1 / (a - b))[:, None]
    return ahead
