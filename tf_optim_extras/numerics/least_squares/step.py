"""One damped step: kept within bounds, and corrected for the residuals' curvature.

    v = −Ar      aim = r + Jv      d = v
    repeat:  d −= A(r(x + d) − aim),  while that lowers the loss

The corrections bend the step back to the residuals that the linear model aimed
at. The first is the geodesic acceleration of Transtrum and Sethna (2012). Later
ones are sped up by Anderson mixing.
"""

import math
from typing import Any, NamedTuple

from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.least_squares import anderson
from tf_optim_extras.numerics.least_squares.model import has_few_unknowns
from tf_optim_extras.numerics.least_squares.systems import Array, System
from tf_optim_extras.numerics.tensors import Evaluation


class _Effort(NamedTuple):
    """Limits on the correcting of one step."""

    corrections: int
    secants: int  # How many the mixing remembers.
    misses: int  # Corrections in a row that may fail to help.


# A network's Jacobian costs as much as dozens of corrections, and a curve fit's as few.
_FOR_NETWORKS = _Effort(corrections=24, secants=10, misses=2)
_FOR_CURVE_FITS = _Effort(corrections=12, secants=1, misses=0)
# Correcting ends when what it gained, or could still gain, is below this share of
# the step's decrease or of the loss itself.
_CLOSE = 0.05
# The most times that a step is solved for again, with more unknowns on a bound.
_PINNINGS = 8


class DampedStep(NamedTuple):
    """The minimum of the damped linear model."""

    factor: Any
    end: Array  # x + v
    aim: Array
    slope: Array  # The decrease to first order.
    predicted: Array  # The decrease in the linear model.
    pinned: Array  # Whether a bound cut the step short.


class Corrected(NamedTuple):
    """The lowest point that the corrections found."""

    point: Array
    value: Array  # Infinite if no loss was finite.
    plain_value: Array  # At x + v.
    bend: Array  # The first correction's length over v's, in the norm of D.
    evaluations: Array


class _Correcting(NamedTuple):
    go_on: Array
    trial: Array
    secants: anderson.Secants
    misses: Array
    best: Corrected


def solve(
    xp: Any,
    system: System,
    point: Array,
    box: Box | None,
    scale: Array,
    free: Array | None,
    prepared: Any,
    damping: Array,
) -> DampedStep:
    """Solve for the step. Unknowns that leave the box are pinned to its faces."""
    factor = system.factorise(prepared, damping)
    end = point + system.solve(factor, system.residuals)
    pinned = xp.constant(False)
    if box is not None:

        def leaves(end: Array) -> Array:
            return (end < box.low) | (end > box.high)

        def pin(state: tuple[Any, ...]) -> tuple[Any, ...]:
            rounds, free, end, _ = state
            free = xp.where(leaves(end), 0.0, free)
            base = xp.where(free > 0, point, xp.clip(end, *box))
            factor = system.factorise(system.prepare(scale, free), damping)
            shifted = system.residuals + system.image(base - point)
            return rounds + 1, free, base + system.solve(factor, shifted), factor

        rounds, _, end, factor = xp.repeat(
            lambda state: (state[0] < _PINNINGS) & xp.any_of(leaves(state[2])),
            pin,
            (xp.constant(0), free, end, factor),
        )
        end, pinned = xp.clip(end, *box), rounds > 0
    image = system.image(end - point)
    slope, square = system.decrease(end - point, image)
    return DampedStep(
        factor, end, system.residuals + image, slope, slope - square, pinned
    )


def correct(
    xp: Any,
    system: System,
    at: Evaluation,
    box: Box | None,
    scale: Array,
    step: DampedStep,
) -> Corrected:
    """Evaluate the end of `step`, and correct it while that lowers the loss."""
    point, value = at.point, at.value
    effort = _FOR_CURVE_FITS if has_few_unknowns(at) else _FOR_NETWORKS

    def probe(state: _Correcting) -> _Correcting:
        trial, best = state.trial, state.best
        found, residuals = system.probe(trial)
        lower, first, size = found < best.value, best.evaluations < 1, abs(found)
        excess = abs(found - (value - step.predicted))
        arrived = lower & (excess <= _CLOSE * xp.minimum(step.predicted, size))
        helped = best.value - found > _CLOSE * xp.minimum(abs(value - found), size)
        misses = xp.where(helped, 0, state.misses + 1)
        go_on = xp.isfinite(found) & ~arrived & (misses <= effort.misses)
        go_on = go_on & (best.evaluations < effort.corrections)
        correction = xp.branch(
            go_on,
            lambda: system.solve(step.factor, residuals - step.aim),
            lambda: 0 * point,
        )
        error = scale * correction
        following, secants = anderson.mix(xp, state.secants, trial + correction, error)
        bend = xp.sqrt(xp.total(error**2) / xp.total((scale * (trial - point)) ** 2))
        best = Corrected(
            xp.select(lower, trial, best.point),
            xp.select(lower, found, best.value),
            xp.where(first, found, best.plain_value),
            xp.where(first, bend, best.bend),
            best.evaluations + 1,
        )
        go_on = go_on & xp.isfinite(xp.total(following))
        following = following if box is None else xp.clip(following, *box)
        return _Correcting(go_on, following, secants, misses, best)

    infinity, zero = xp.constant(math.inf), xp.constant(0)
    nothing = Corrected(point, infinity, infinity, infinity, zero)
    secants = anderson.blank(xp, point, effort.secants)
    start = _Correcting(step.predicted > 0, step.end, secants, zero, nothing)
    return xp.repeat(lambda state: state.go_on, probe, start).best
