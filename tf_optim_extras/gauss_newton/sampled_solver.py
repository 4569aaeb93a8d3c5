"""Levenberg-Marquardt on other rows in each iteration.

A sample has too few rows to fix a step. So what earlier samples have taught is carried
forward, as in SPRING (Goldshlager, Abrahamsen and Lin 2024):

    φ = c − A(r + Jc)       c = 0.9 × the last φ       x += ηφ

A whole step would fit the sample's noise, and with little damping it would do so by
changes that wreck the fit to other rows. So η falls for as long as the loss does not,
and the damping has a floor that follows the loss.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tf_optim_extras.gauss_newton.solver import (
    LeastSquares,
    LMSolver,
    LMState,
    Memory,
    shared_scale,
    typical_norm,
)
from tf_optim_extras.gauss_newton.step import Damped, Effort
from tf_optim_extras.gauss_newton.systems import Vector
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation
import os

E = lambda k, d: float(os.environ.get(k, d))
_MOMENTUM = E("MU", 0.9)
_EFFORT = Effort(corrections=int(E("CO", 4)), secants=10, misses=int(E("MI", 0)))
# η is this many iterations over those that the loss takes to halve, within a limit.
_PATIENCE, _LONGEST_STRIDE = E("T0", 15.0), E("E0", 0.25)
_FLOOR = E("C0", 1)
# The share of each sample in the running mean of the loss's logarithm.
_SMOOTHING = 0.2
# A loss this far above its record is that of another problem.
_JUMP = math.log(100)


class Samples:
    """A problem as this solver sees it. `draw` gives the sample that has a number."""

    def __init__(
        self, whole: Problem, draw: Callable[[int], LeastSquares], epoch: int = 1
    ) -> None:
        self.draw, self.epoch, self.box = draw, epoch, whole.box and whole.box.on_host()
        self._whole = whole
        self._last: Evaluation | None = None

    def evaluate(self, point: Vector) -> Evaluation:
        """Use all the rows. A stretch mostly starts where the last one has ended."""
        if self._last is None or not np.array_equal(point, self._last.point):
            self._last = self._whole.evaluate(point)
        return self._last


@dataclass(frozen=True)
class SampledSolver(LMSolver):
    """Only a step that evaluates anew sees all rows, so only that can end a run."""

    estimates = True

    def step(self, problem: Samples, state: LMState) -> tuple[LMState, Vector]:
        with np.errstate(all="ignore"):
            if state.status == Status.UNEVALUATED:
                new, _ = super().step(problem, state)
            else:
                new = self._iterate_on(problem.draw(int(state.memory.draws)), state)
        if new.status == Status.NON_FINITE and state.last_sound is not None:
            # A step may leave the domain of rows that its sample lacked.
            memory = new.memory._replace(carry=np.zeros_like(new.point))
            new = state.last_sound._replace(
                memory=memory,
                status=Status.LEFT_THE_DOMAIN,
                iterations=new.iterations,
                evaluations=new.evaluations,
            )
        elif state.status == Status.UNEVALUATED and new.status != Status.NON_FINITE:
            new = new._replace(last_sound=new._replace(last_sound=None))
        return new, new.terms

    def _iterate_on(self, sample: LeastSquares, state: LMState) -> LMState:
        """Take a step. The state gets the sample's loss from before it: a fair guess."""
        at, memory = sample.evaluate(state.point), state.memory
        if not math.isfinite(at.value + at.gradient.sum()):
            return state._replace(status=Status.NON_FINITE)
        system = sample.linearise(at, memory.damping < 3 * memory.unresolved)
        if not math.isfinite(system.norms.sum()):
            return state._replace(status=Status.INFINITE_JACOBIAN)
        memory = _watching(memory.seeing(system.norms, at.point), abs(at.value))
        stride = min(_PATIENCE / memory.idle, _LONGEST_STRIDE)
        floor = _FLOOR * stride * abs(at.value) / typical_norm(memory) ** 2
        damping = max(memory.damping, floor, sample.epsilon**2)

        steps = Damped(system, at, sample.box, shared_scale(system.norms, memory, at))
        whole = steps.solve(damping, _MOMENTUM * memory.carry)
        step = steps.to(at.point + stride * (whole.end - at.point), whole.factor)
        point, gain, evaluations = at.point, 0.0, 2
        if step.predicted > 0:
            best = steps.correct(step, _EFFORT)
            evaluations += best.evaluations
            if best.value < at.value:
                point, gain = best.point, (at.value - best.value) / step.predicted
        elif not math.isfinite(step.predicted):
            memory = memory._replace(unresolved=damping)
        if os.environ.get("DBG"):
            print(
                f"L {at.value:.2e} lam/floor {damping / floor:.1e} eta {stride:.2f} gain {gain:.2f} ev {evaluations} |d| {np.linalg.norm(point - at.point):.1e}"
            )
        memory = memory._replace(
            damping=min(
                damping * (0.5 if gain > 0.75 else 3 if gain < 0.25 else 1), 1e40
            ),
            carry=(point - at.point) / stride,
            draws=memory.draws + 1,
        )
        return state._replace(
            **at._replace(point=point)._asdict(),
            gradient_norm=np.abs(at.gradient).max(),
            memory=memory,
            iterations=state.iterations + 1,
            evaluations=state.evaluations + evaluations,
        )


def _watching(memory: Memory, loss: float) -> Memory:
    """Count the iterations without progress. When the loss halves, so does the count."""
    level, record, idle = math.log(max(loss, 1e-300)), memory.record, memory.idle
    if idle > 0:
        level = memory.level + _SMOOTHING * (level - memory.level)
    if idle == 0 or level > record + _JUMP:
        record, idle = level, 0.0
    elif level < record - math.log(2):
        record, idle = level, idle * E("KEEP", 0.5)
    return memory._replace(level=level, record=record, idle=idle + 1)
