"""Levenberg-Marquardt on many small fits in step with each other.

The last axis of every array runs over the fits, and nothing branches on a value. So the
same code runs in NumPy and in one compiled loop: see `operations`.

The scale D, the damping λ and the rounding error follow `solver`. But this iteration
has only JᵀJ, and no test of a minimum. So it claims one only where that is *clear*:
the undamped step is negligible, and J has full rank by a wide margin.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.gauss_newton.solver import MOST_DAMPING, loss_rounding, own_scales
from tf_optim_extras.operations import ops_of
from tf_optim_extras.problem.bounds import Box, blocked, clipped

# In standard errors: the longest step that can be the last, and what it may leave.
_LAST_STEP, _LEFT = 1e-3, 1e-6
# With `own_scales`, a first step can then change each unknown by about its size.
_FIRST_DAMPING = 1e-3


class Quadratic(NamedTuple):
    """The Gauss-Newton model of each fit's loss."""

    point: tf.Tensor
    value: tf.Tensor  # ‖r‖²
    gradient: tf.Tensor  # Jᵀr
    gram: tf.Tensor  # JᵀJ
    norms: tf.Tensor  # Of J's columns.


class Fits(NamedTuple):
    """The problems, as an iteration sees them."""

    #: Takes new points and the old models. Only a lower point needs more than a value.
    expand: Callable[[tf.Tensor, Quadratic], Quadratic]
    box: Box | None
    rows: tf.Tensor  # The residuals of each fit.
    epsilon: float


class LockstepState(NamedTuple):
    at: Quadratic
    magnitudes: tf.Tensor  # The largest size so far of each unknown.
    damping: tf.Tensor
    growth: tf.Tensor  # The damping's last factor, or 1 after a step that was taken.
    stretch: tf.Tensor  # A factor on the next step.
    ended: tf.Tensor


class Ends(NamedTuple):
    """Where the fits stand."""

    point: tf.Tensor
    value: tf.Tensor
    inverse: tf.Tensor  # (JᵀJ)⁻¹, with zeros for the unknowns that a bound holds.
    norms: tf.Tensor
    ended: tf.Tensor
    is_clear: tf.Tensor


def begin(fits: Fits, at: Quadratic) -> LockstepState:
    """Return the state of new runs from the points of `at`."""
    xp = ops_of(at.value)
    one = xp.ones_like(at.value)
    ended = ~_is_finite(at) | _has_arrived(fits, at, 1e-8 * at.value / fits.rows)
    # NumPy updates the fields in place, so no two may share an array.
    damping, stretch = _FIRST_DAMPING * one, xp.ones_like(one)
    return LockstepState(at, xp.abs(at.point), damping, one, stretch, ended)


def step(fits: Fits, state: LockstepState) -> LockstepState:
    """Try one damping on each fit that has not ended."""
    at, xp = state.at, ops_of(state.damping)
    end, slope, square = _proposal(fits, state)
    predicted = slope - square
    new = fits.expand(end, at)
    is_lower = (new.value < at.value) & _is_finite(new) & ~state.ended
    decrease = at.value - new.value
    is_good = decrease > 0.75 * predicted
    was_refused, one = state.growth > 1, xp.ones_like(predicted)
    growth = xp.where(was_refused, xp.minimum(2 * state.growth, 16.0), 3 * one)
    relief = xp.where(was_refused, 1.5 * one, xp.where(is_good, 10 * one, 3 * one))
    damping = state.damping * xp.where(is_lower, 1 / relief, growth)
    # A decrease that rounding hides ends a fit only once less damping has failed.
    is_hidden = xp.abs(predicted) <= _rounding(fits, at)
    is_sweep = is_hidden & ~was_refused & (state.damping > fits.epsilon)
    is_stuck = (is_hidden & ~is_sweep) | ~(damping < MOST_DAMPING**0.5)
    # Large residuals bend the loss, so that late steps all fall short, or overshoot.
    stretch = xp.minimum(xp.maximum(square / (slope - decrease), 0.5), 1.8)
    is_late = (predicted < at.value / fits.rows) & (square > 1e3 * _rounding(fits, at))
    at = Quadratic(*(xp.where(is_lower, a, b) for a, b in zip(new, at, strict=True)))
    taken = xp.where(is_lower, xp.abs(predicted), 0 * one)
    return LockstepState(
        at,
        xp.maximum(state.magnitudes, xp.abs(at.point)),
        xp.maximum(xp.where(is_sweep, 0 * one, damping), fits.epsilon**2),
        xp.where(is_lower, one, growth),
        xp.where(is_lower & is_late, stretch, one),
        state.ended | is_stuck | _has_arrived(fits, at, taken),
    )


def conclude(fits: Fits, state: LockstepState) -> Ends:
    """Judge each fit. A clear one takes its last step, which needs no evaluation."""
    at, xp = state.at, ops_of(state.damping)
    free = _free(fits, at)
    inverse = inverted(at.gram, at.norms, free, _least_shift(fits, at))
    move = -times(inverse, at.gradient)
    promised, noise = -xp.reduce_sum(move * at.gradient, 0), 64 * _rounding(fits, at)
    # The factor by which the other unknowns raise each one's variance.
    inflation = xp.reduce_sum(inverse * _identity(at.norms), 0) * at.norms * at.norms
    variance = at.value / fits.rows
    arrived = promised <= noise + _LAST_STEP**2 * variance
    # If no damping helps although J is very sound, the loss has a kink or a jump, as an
    # ODE solver's tolerance gives it. Then a standard error is as close as it gets.
    is_fixed = inflation < fits.epsilon ** (-1 / 3)
    is_fixed |= arrived & (inflation < fits.epsilon ** (-2 / 3))
    is_close = (promised >= 0) & (promised <= noise + variance)
    # On a plateau even a huge move promises next to nothing.
    is_near = (xp.abs(move) <= state.magnitudes) | (at.value <= noise)
    is_sound = ~free | ((at.norms > 0) & is_fixed & is_near)
    is_clear = state.ended & _is_finite(at) & is_close & xp.reduce_all(is_sound, 0)
    takes_it = is_clear & arrived
    point = xp.where(takes_it, clipped(fits.box, at.point + move), at.point)
    value = xp.where(takes_it & (at.value > noise), at.value - promised, at.value)
    return Ends(point, value, inverse, at.norms, state.ended, is_clear)


def inverted(
    gram: tf.Tensor, norms: tf.Tensor, free: tf.Tensor, shift: tf.Tensor
) -> tf.Tensor:
    """Return (JᵀJ + diag(shift))⁻¹ of the free unknowns, by Gauss-Jordan elimination.

    A positive definite matrix needs no pivoting, so all fits take the same operations.
    """
    xp, identity = ops_of(gram), _identity(norms)
    length = xp.sqrt(norms * norms + shift)
    units = xp.where(free & (length > 0), 1 / length, xp.zeros_like(length))
    outer = units[:, None] * units[None]
    matrix = xp.where(identity > 0, identity, gram * outer)
    for k in range(gram.shape[0]):  # Each round is a sweep (Goodnight 1979).
        column, pivot = matrix[k] - identity[k], matrix[k, k]
        matrix -= column[:, None] * (column / pivot)[None]
    return (2 * identity - matrix) * outer


def times(matrix: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Multiply each fit's symmetric matrix by its vector."""
    return ops_of(matrix).reduce_sum(matrix * vector[:, None], 0)


def _proposal(fits: Fits, state: LockstepState) -> tuple[tf.Tensor, ...]:
    """Return the end of the damped step d, −2rᵀJd and ‖Jd‖²."""
    at, xp = state.at, ops_of(state.damping)
    scale = own_scales(at.norms, state.magnitudes, at.value)
    shift = state.damping * scale * scale + _least_shift(fits, at)
    free = _free(fits, at)
    move = -times(inverted(at.gram, at.norms, free, shift), at.gradient) * state.stretch
    if fits.box is not None:  # Unknowns that leave the box are pinned to its faces.
        inside = clipped(fits.box, at.point + move)
        free &= inside == at.point + move
        move = xp.where(free, xp.zeros_like(move), inside - at.point)
        gradient = at.gradient + times(at.gram, move)
        move -= times(inverted(at.gram, at.norms, free, shift), gradient)
    end = at.point + move
    if fits.box is not None:
        end = xp.where(free, clipped(fits.box, end), inside)
    slope = -2 * xp.reduce_sum(move * at.gradient, 0)
    return end, slope, xp.reduce_sum(move * times(at.gram, move), 0)


def _has_arrived(fits: Fits, at: Quadratic, before: tf.Tensor) -> tf.Tensor:
    """Whether one undamped step is enough, if steps shrink as from the one `before`."""
    inverse = inverted(at.gram, at.norms, _free(fits, at), _least_shift(fits, at))
    xp, variance = ops_of(inverse), at.value / fits.rows
    promised = xp.reduce_sum(at.gradient * times(inverse, at.gradient), 0)
    enough = xp.minimum(_LAST_STEP**2 * variance, _LEFT * xp.sqrt(variance * before))
    return (promised >= 0) & (promised <= _rounding(fits, at) + enough)


def _rounding(fits: Fits, at: Quadratic) -> tf.Tensor:
    return loss_rounding(at.value, at.norms, at.point, fits.rows, fits.epsilon)


def _least_shift(fits: Fits, at: Quadratic) -> tf.Tensor:
    return 4 * fits.epsilon * at.norms * at.norms


def _free(fits: Fits, at: Quadratic) -> tf.Tensor:
    if fits.box is None:
        return ops_of(at.value).ones_like(at.point) > 0
    return ~blocked(fits.box, at.point, -at.gradient)


def _is_finite(at: Quadratic) -> tf.Tensor:
    xp = ops_of(at.value)
    return xp.is_finite(at.value + xp.reduce_sum(at.norms, 0))


def _identity(like: tf.Tensor) -> tf.Tensor:
    return ops_of(like).constant(np.eye(like.shape[0])[:, :, None], like.dtype)
