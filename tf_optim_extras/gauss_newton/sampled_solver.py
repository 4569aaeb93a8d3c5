"""Levenberg-Marquardt on other rows in each iteration.

A sample has too few rows to fix a step. So what earlier samples have taught is carried
forward, as in SPRING (Goldshlager, Abrahamsen and Lin 2024). With A as in `systems`:

    φ = c − A(r + Jc)       c = 0.9 × the last φ       x += ηφ

A whole step would fit the sample's noise. With little damping it would do so by changes
so large that they wreck the fit to other rows. So the stride η falls for as long as the
loss does not, and the damping has a floor in proportion to both. Scaling the loss
changes neither rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import tensorflow as tf

from tf_optim_extras.gauss_newton.solver import (
    MOST_DAMPING,
    NEAR_UNRESOLVED,
    LeastSquares,
    LMState,
    Memory,
    evaluated,
    judged,
    shared_scale,
    typical_norm,
)
from tf_optim_extras.gauss_newton.step import Damped, Effort
from tf_optim_extras.gauss_newton.systems import Vector
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.solver.protocol import Solver
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation

_MOMENTUM = 0.9
_EFFORT = Effort(corrections=12, secants=10, misses=1)
# η is this many iterations over those that the loss takes to halve, within a limit.
_PATIENCE, _LONGEST_STRIDE = 10.0, 0.5
# The least λD², over η times the loss. It keeps steps to a length of about 1 or less.
_FLOOR = 0.3
# The same over the loss alone. An L2 penalty pulls at all weights in every iteration,
# with only a sample to hold against it, so there the floor must not fall.
_PENALISED_FLOOR = 1.0
# The share of each sample in the running mean of the loss's logarithm.
_SMOOTHING = 0.2
# A loss this far above its record is that of another problem.
_JUMP = math.log(100)
_SMALLEST_LOSS = 1e-300


class Samples:
    """A problem as this solver sees it. `draw` gives the sample that has a number."""

    def __init__(
        self, whole: Problem, draw: Callable[[int], LeastSquares], epoch: int
    ) -> None:
        self.draw, self.epoch, self.box = draw, epoch, whole.box and whole.box.on_host()
        self._whole = whole
        #: The last evaluation of all rows that was finite.
        self.sound: Evaluation | None = None

    def evaluate(self, point: Vector) -> Evaluation:
        """Use all the rows. A stretch mostly starts where the last one has ended."""
        if self.sound is not None and np.array_equal(point, self.sound.point):
            return self.sound
        if (at := self._whole.evaluate(point)).is_finite():
            self.sound = at
        return at


@dataclass(frozen=True)
class SampledSolver(Solver[Samples, LMState]):
    """Only a step that evaluates anew sees all rows, so only that can converge."""

    tolerance: float = 0.0
    compiles: ClassVar[bool] = False
    estimates: ClassVar[bool] = True

    def init(self, point: tf.Tensor) -> LMState:
        return LMState.at(point)

    def step(self, problem: Samples, state: LMState) -> tuple[LMState, Vector]:
        with np.errstate(all="ignore"):
            if state.status == Status.UNEVALUATED:
                state = evaluated(problem.evaluate, state)
                state = judged(state, problem.box, self.tolerance)
            else:
                state = _iterate(problem.draw(int(state.memory.draws)), state)
        if state.status == Status.NON_FINITE and problem.sound is not None:
            # A step may leave the domain of rows that its sample lacked.
            state = judged(state._replace(**problem.sound._asdict()), problem.box, 0.0)
            memory = state.memory._replace(carry=np.zeros_like(state.point))
            state = state._replace(memory=memory, status=Status.LEFT_THE_DOMAIN)
        return state, state.terms


def _iterate(sample: LeastSquares, state: LMState) -> LMState:
    """Take a step. The state gets the sample's loss from before it, which is fair."""
    at, memory = sample.evaluate(state.point), state.memory
    if not at.is_finite():
        return state._replace(status=Status.NON_FINITE)
    system = sample.linearise(at, memory.damping < NEAR_UNRESOLVED * memory.unresolved)
    if not math.isfinite(system.norms.sum()):
        return state._replace(status=Status.INFINITE_JACOBIAN)
    # A loss such as Poisson's has a constant, which says nothing of the misfit.
    size = min(max(abs(at.value), system.squares / 100), system.squares)
    memory = _watching(memory.seeing(system.norms, at.point), size)
    stride = min(_PATIENCE / memory.idle, _LONGEST_STRIDE)
    share = _PENALISED_FLOOR if sample.has_penalty else _FLOOR * stride
    floor = share * size / typical_norm(memory) ** 2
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
    damping *= 0.5 if gain > 0.75 else 3 if gain < 0.25 else 1
    return state._replace(
        **at._replace(point=point)._asdict(),
        gradient_norm=np.abs(at.gradient).max(),
        memory=memory._replace(
            damping=min(damping, MOST_DAMPING),
            carry=(point - at.point) / stride,
            draws=memory.draws + 1,
        ),
        iterations=state.iterations + 1,
        evaluations=state.evaluations + evaluations,
    )


def _watching(memory: Memory, loss: float) -> Memory:
    """Follow the loss with the damping, and count the iterations without progress."""
    level = math.log(max(loss, _SMALLEST_LOSS))
    if memory.idle > 0:
        level = memory.level + _SMOOTHING * (level - memory.level)
    if memory.idle == 0 or level > memory.record + _JUMP:
        return memory._replace(damping=0.0, level=level, record=level, idle=1.0)
    memory = memory._replace(damping=memory.damping * math.exp(level - memory.level))
    if level < memory.record - math.log(2):
        memory = memory._replace(record=level, idle=memory.idle / 2)
    return memory._replace(level=level, idle=memory.idle + 1)
