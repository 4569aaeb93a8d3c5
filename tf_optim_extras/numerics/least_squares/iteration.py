"""One iteration: a linear model, and a search over the damping for a lower point.

The search starts at the last damping and raises it. If the predicted decrease
sinks into rounding first, that may only mean that the damping or the scale
hides the way down. So a second search, the sweep, gives each column unit length
and tries every damping from the least upwards. Only the sweep can end a run.
"""

import math
from typing import NamedTuple

import numpy as np

from tf_optim_extras.numerics.least_squares import ending, scales
from tf_optim_extras.numerics.least_squares.damping import DampingSearch, search
from tf_optim_extras.numerics.least_squares.model import (
    Criteria,
    Model,
    has_few_unknowns,
    projected_gradient,
    rounding_error,
)
from tf_optim_extras.numerics.least_squares.systems import Array
from tf_optim_extras.numerics.tensors import Evaluation

_FIRST_DAMPING = 1e-2
# A damping within this factor of one that failed is likely to fail too.
_NEAR_UNRESOLVED = 3.0


class Memory(NamedTuple):
    """What a run carries from one iteration to the next."""

    damping: Array  # 0 before the first iteration.
    polished: Array  # The last step's predicted decrease, if within rounding.
    unresolved: Array  # The last damping at which a factorisation failed, or 0.
    peaks: Array  # The largest norm so far of each of J's columns.
    magnitudes: Array  # The largest size so far of each unknown.

    @classmethod
    def blank(cls, unknowns: int) -> "Memory":
        """Return the memory of a new run, on the host."""
        return cls(*np.zeros(3), *np.zeros((2, unknowns)))


class IterationState(NamedTuple):
    at: Evaluation
    memory: Memory
    status: Array
    gradient_norm: Array
    iterations: Array
    evaluations: Array


def start(
    model: Model, criteria: Criteria, point: Array, memory: Memory
) -> IterationState:
    """Evaluate `point` afresh."""
    counts = map(model.xp.constant, (ending.RUNNING, 0.0, 0, 1))
    return _judged(
        model, criteria, IterationState(model.evaluate(point), memory, *counts)
    )


def iterate(model: Model, criteria: Criteria, state: IterationState) -> IterationState:
    """Move to a lower point, or find why there is none."""
    xp, at, memory = model.xp, state.at, state.memory
    damping = xp.where(memory.damping > 0, memory.damping, _FIRST_DAMPING)
    system = model.linearise(at, damping < _NEAR_UNRESOLVED * memory.unresolved)
    norms = system.norms
    peaks = xp.where(xp.isfinite(norms) & (norms > memory.peaks), norms, memory.peaks)
    magnitudes = xp.maximum(memory.magnitudes, abs(at.point))
    rounding = rounding_error(xp, criteria, at, norms)
    if has_few_unknowns(at):
        usual = scales.for_curve_fit(xp, norms, magnitudes, at)
    else:
        usual = scales.for_network(xp, peaks, at)
    least = xp.maximum(criteria.epsilon**2, system.least_damping)

    def next_search(state: tuple[Array, DampingSearch]) -> tuple[Array, DampingSearch]:
        searches, last = state
        sweep = searches > 0
        scale = xp.where(sweep, scales.of_columns(xp, norms), usual)
        first = last._replace(
            spent=~xp.isfinite(rounding), damping=xp.where(sweep, least, damping)
        )
        return searches + 1, search(
            model, criteria, system, scale, rounding, sweep, memory.polished, first
        )

    no, zero = xp.constant(False), xp.constant(0.0)
    blank = DampingSearch(
        no,
        no,
        zero,
        zero,
        at,
        zero,
        no,
        zero,
        zero,
        memory.unresolved,
        state.evaluations,
    )
    searches, end = xp.repeat(
        lambda state: ~state[1].found & (state[0] < 2),
        next_search,
        (xp.constant(0), blank),
    )

    decrease = at.value - end.at.value
    exact = abs(decrease - end.predicted) < 1e-2 * end.predicted
    # A sweep's damping belongs to another scale. Its success says only "less".
    after_sweep = xp.where(end.found & ~end.flat, damping / 100, damping)
    fall = xp.where(end.damping > damping, 1.5, xp.where(exact, 10.0, 3.0))
    damping = xp.where(searches > 1, after_sweep, end.damping / fall)
    polished = xp.where(end.flat, end.predicted, 0.0)
    memory = Memory(
        xp.maximum(damping, criteria.epsilon**2),
        xp.where(end.found, polished, memory.polished),
        end.unresolved,
        peaks,
        magnitudes,
    )
    small = (criteria.loss_tolerance > 0) & (
        xp.maximum(decrease, end.predicted) <= criteria.loss_tolerance * abs(at.value)
    )
    status = xp.where(
        end.found,
        xp.where(small, ending.SMALL_DECREASE, ending.RUNNING),
        ending.after_sweep(model, norms, peaks, rounding, end),
    )
    counts = state.iterations + xp.where(end.found, 1, 0), end.evaluations + 1
    return _judged(
        model, criteria, IterationState(end.at, memory, status, zero, *counts)
    )


def _judged(model: Model, criteria: Criteria, state: IterationState) -> IterationState:
    """Fill in the gradient norm, and apply the tests that need no linear model."""
    xp, at = model.xp, state.at
    norm = xp.largest(abs(projected_gradient(model, at)))
    small = (norm <= criteria.tolerance) & (criteria.tolerance > 0)
    status = xp.where(small, ending.SMALL_GRADIENT, state.status)
    finite = xp.isfinite(at.value + xp.total(at.gradient))
    return state._replace(
        status=xp.where(finite, status, ending.NON_FINITE),
        gradient_norm=xp.where(finite, norm, math.inf),
    )
