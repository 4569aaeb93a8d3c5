"""The search for a damping whose step lowers the loss."""

import math
from typing import NamedTuple

from tf_optim_extras.numerics.least_squares import step as steps
from tf_optim_extras.numerics.least_squares.model import (
    Criteria,
    Model,
    has_few_unknowns,
    is_held,
    rounding_error,
)
from tf_optim_extras.numerics.least_squares.systems import Array, System
from tf_optim_extras.numerics.tensors import Evaluation

# A curve fit's step is refused if its first correction is over this share of it.
_MOST_BEND = 0.5
# Damping beyond this leaves no step.
_MOST_DAMPING = 1e40
_FIRST_GROWTH = 3.0


class DampingSearch(NamedTuple):
    found: Array
    spent: Array  # No higher damping can give a decrease beyond rounding.
    damping: Array
    growth: Array
    at: Evaluation
    predicted: Array
    flat: Array  # A sweep's first step predicted a decrease within rounding.
    gain: Array  # The most that a parabola through a sweep's refused step promised.
    jitter: Array  # The largest rise in a sweep that looked like noise.
    unresolved: Array  # The last damping at which the factorisation failed.
    evaluations: Array


def search(
    model: Model,
    criteria: Criteria,
    system: System,
    scale: Array,
    rounding: Array,
    sweep: Array,
    polished: Array,
    first: DampingSearch,
) -> DampingSearch:
    """Raise the damping until a step lowers the loss, or none can."""
    xp, box, at = model.xp, model.box, first.at
    free = None if box is None else xp.where(is_held(box, at), 0.0, 1.0)
    prepared = system.prepare(scale, free)
    size = abs(at.value)

    def attempt(last: DampingSearch) -> DampingSearch:
        step = steps.solve(
            xp, system, at.point, box, scale, free, prepared, last.damping
        )
        predicted = step.predicted
        negligible = abs(predicted) <= rounding
        flat = sweep & negligible & (last.growth <= _FIRST_GROWTH)
        # The loss cannot tell such steps apart, but they still add digits to the
        # unknowns for as long as they shrink.
        polish = flat & (predicted > 1e-9 * rounding)
        polish = polish & ((polished <= 0) | (predicted < polished / 2))
        # A bound may be a negligible step away, and the minimum is on it.
        polish = polish | (flat & step.pinned & (predicted > 0) & (polished <= 0))
        wanted = step._replace(predicted=xp.where(negligible, 0.0, predicted))
        best = steps.correct(xp, system, at, box, scale, wanted)
        rise = best.plain_value - at.value
        # A huge step in a direction that changes nothing lowers only the rounding.
        there = rounding_error(
            xp, criteria, at._replace(point=best.point), system.norms
        )
        margin = 16 * xp.maximum(there - 2 * rounding, 0.0)
        ceiling = at.value - xp.where(sweep, margin + rounding, margin)
        worth = best.value < ceiling
        if has_few_unknowns(at):
            worth = worth & (sweep | (best.bend <= _MOST_BEND) | (-rise >= predicted))
        trial = xp.where(polish, step.end, best.point)
        new = xp.branch(worth | polish, lambda: model.evaluate(trial), lambda: at)
        allowance = xp.minimum(rounding, 1024 * criteria.epsilon * size)
        ceiling = xp.where(polish, at.value + allowance, ceiling)
        found = (worth | polish) & (new.value < ceiling)
        found = found & xp.isfinite(new.value + xp.total(new.gradient))

        tried = sweep & (best.evaluations > 0)
        gain = step.slope**2 / (4 * xp.maximum(rise + step.slope, step.slope))
        noise = tried & (rise > 8 * predicted)
        noise = noise & (rise < xp.sqrt(criteria.epsilon) * size)
        growth = xp.where(sweep, 10.0, last.growth)
        return DampingSearch(
            found,
            negligible | (last.damping > _MOST_DAMPING),
            xp.where(found, last.damping, last.damping * growth),
            xp.minimum(2 * last.growth, 16.0),
            xp.select(found, new, at),
            predicted,
            flat,
            xp.where(
                tried,
                xp.maximum(last.gain, xp.where(xp.isfinite(rise), gain, math.inf)),
                last.gain,
            ),
            xp.where(noise, xp.maximum(last.jitter, rise), last.jitter),
            xp.where(sweep | xp.isfinite(predicted), last.unresolved, last.damping),
            last.evaluations + best.evaluations + xp.where(worth | polish, 1, 0),
        )

    first = first._replace(growth=xp.constant(_FIRST_GROWTH))
    return xp.repeat(lambda last: ~(last.found | last.spent), attempt, first)
