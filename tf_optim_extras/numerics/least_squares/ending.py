"""The statuses, and which one holds when no damping gives a lower point."""

from tf_optim_extras.numerics.least_squares import scales
from tf_optim_extras.numerics.least_squares.damping import DampingSearch
from tf_optim_extras.numerics.least_squares.model import (
    Model,
    has_few_unknowns,
    is_held,
    projected_gradient,
)
from tf_optim_extras.numerics.least_squares.systems import Array

RUNNING = 0
SMALL_GRADIENT = 1
SMALL_DECREASE = 2
WITHIN_ROUNDING = 3  # The undamped model predicts no decrease.
STATIONARY = 4  # No damping gives a lower point, and the slope agrees.
NO_LOWER_POINT = 5  # No damping gives a lower point, but the slope promises one.
PLATEAU = 6  # An unknown has stopped changing the residuals.
INFINITE_JACOBIAN = 7
NON_FINITE = 8
SADDLE = 9  # A move of unknowns that J does not show lowers the loss.
AT_A_MINIMUM = WITHIN_ROUNDING, STATIONARY

# How far beyond its estimate a rounding error may be.
_SLACK = 64.0


def after_sweep(
    model: Model, norms: Array, peaks: Array, rounding: Array, sweep: DampingSearch
) -> Array:
    """Return the status after a sweep that found nothing.

    At a minimum with residuals left and a singular J, the undamped model predicts
    a decrease that does not exist. Then the slope must decide.
    """
    xp, at = model.xp, sweep.at
    # What the best move of a single unknown would gain.
    gains = (projected_gradient(model, at) / (2 * scales.of_columns(xp, norms))) ** 2
    limit = xp.maximum(_SLACK * rounding, 4 * sweep.jitter)
    measured = (sweep.gain > 0) & (sweep.gain <= limit)
    status = xp.where(
        (xp.largest(gains) <= limit) | measured, STATIONARY, NO_LOWER_POINT
    )
    status = xp.where(sweep.flat, WITHIN_ROUNDING, status)
    lost = ~xp.any_of(norms > 0)
    if has_few_unknowns(at):
        vanished = (norms <= 0) & (peaks > 0)
        if model.box is not None:
            # A factor on its bound of zero rightly silences other unknowns.
            silenced = is_held(model.box, at) & (abs(at.gradient) > 0)
            vanished = vanished & ~xp.any_of(silenced)
        lost = lost | xp.any_of(vanished)
    status = xp.where(lost & (abs(at.value) > limit), PLATEAU, status)
    return xp.where(xp.isfinite(xp.total(norms)), status, INFINITE_JACOBIAN)
