"""The one test of a minimum, for a method that finds no lower point.

A point is a minimum if no model of the loss, in the unknowns' own scales, promises a
decrease beyond the loss's rounding error. A method with such a model, as a curvature
or a Jacobian is, gives its `Evidence`. For any other, `newton` finds it.
"""

import contextlib
import itertools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.problem.bounds import free_gradient
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.solver import newton
from tf_optim_extras.solver.protocol import Evidence, Solver, State
from tf_optim_extras.solver.statuses import Ending, Status
from tf_optim_extras.tensors import Evaluation, epsilon, number, rounding_error

# An unknown at 0 shows nothing of its unit, so the moves off a saddle span many.
_LENGTHS_AT_ZERO = 10.0 ** np.arange(-12, 1, 2)
# Any other moves by this share of its size. A longer move could find another minimum.
_SHARE = 1e-2


class Finding(NamedTuple):
    """What the test has led to."""

    ending: Ending | None  # None if the method is to go on.
    at: Evaluation | None = None  # The point to go on from or end at, if it searched.


def examine(problem: Problem, solver: Solver, state: State) -> Finding:
    """Test the state's point. The weights are left at the last point that was tried."""
    at, evidence, searched = _on_host(state), solver.evidence(state), None
    if evidence is None:
        searched, evidence = newton.search(problem, at.point)
        if evidence is None:
            return Finding(None, searched)
        at = searched._replace(gradient=free_gradient(problem.box, searched))
    ending = judge(at, evidence, problem.epsilon)
    if ending.status != Status.MINIMUM:
        return Finding(ending, searched)
    if evidence.idle is not None and _is_saddle(problem, at, evidence.idle):
        return Finding(Ending.of(Status.SADDLE), searched)
    if problem.layout.epsilon > epsilon(problem.info.dtype):
        coarse = max(problem.layout.given, key=lambda variable: epsilon(variable.dtype))
        ending = ending.adding(
            f"That error comes from {_checks.describe_variable(coarse)}, which is less "
            'precise than the loss. To go further, create it with dtype="float64".'
        )
    return Finding(ending, searched)


def judge(at: Evaluation, evidence: Evidence, precision: float) -> Ending:
    """Tell a minimum from a stall. `at` has the gradient of the free unknowns."""
    if evidence.noisy:
        return Ending.of(Status.NOISY)
    if evidence.unbounded:
        return Ending.of(Status.UNBOUNDED, loss=at.value)
    if evidence.vanished:
        return Ending.of(Status.PLATEAU)
    rounding = max(rounding_error(at, precision), evidence.noise)
    if evidence.promised <= rounding < math.inf:
        return Ending.of(Status.MINIMUM, promised=evidence.promised, rounding=rounding)
    single = (
        'float32 rounding (call `keras.config.set_floatx("float64")` before you build '
        "the model), "
    )
    return Ending.of(Status.NO_MINIMUM, precision=single * (precision > 1e-10))


def ending_of(solver: Solver, state: State, precision: float) -> Ending:
    """Put a state into words. It evaluates nothing, so it needs no driver."""
    status = Status(int(number(state.status)))
    if status == Status.NO_LOWER_POINT:
        evidence = solver.evidence(state) or Evidence(promised=math.inf)
        return judge(_on_host(state), evidence, precision)
    return worded(solver, status, number(state.value), number(state.gradient_norm))


def worded(solver: Solver, status: Status, loss: float, norm: float) -> Ending:
    """Put into words a status that needs no test."""
    limit, who = solver.limit(status), "The `stopping_condition`"
    return Ending.of(status, loss=loss, norm=norm, limit=limit, who=who)


def _on_host(state: State) -> Evaluation:
    point, gradient = (
        np.asarray(part.numpy() if tf.is_tensor(part) else part, np.float64)
        for part in (state.point, state.gradient)
    )
    # Larger entries than the projected gradient's belong to weights on their bounds.
    gradient = np.where(np.abs(gradient) <= number(state.gradient_norm), gradient, 0)
    return Evaluation(point, number(state.value), gradient, np.zeros(0))


def _is_saddle(problem: Problem, at: Evaluation, idle: np.ndarray) -> bool:
    """Whether a move of the unknowns that have never had a slope lowers the loss.

    Such an unknown may be unused. But it may also sit where its effect is of second
    order, as a frequency at 0 does, or a network whose weights are all 0. No
    derivative can tell these apart, and a few finite moves can.
    """
    if not idle.any():
        return False
    point, below = at.point, at.value - abs(at.value) * problem.epsilon**0.5
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(point))
    # A product of two unknowns changes sign when only one of them does.
    alternating = (-1.0) ** np.cumsum(idle)
    directions = signs, -signs, signs * alternating
    lengths = _LENGTHS_AT_ZERO if (point[idle] == 0).any() else [0.0]
    for length, direction in itertools.product(lengths, directions):
        trial = point + idle * direction * np.where(point == 0, length, _SHARE * point)
        if problem.box is not None:
            trial = np.clip(trial, *problem.box.on_host())
        problem.checks += 1
        with contextlib.suppress(tf.errors.OpError):  # Outside the loss's domain.
            if problem.evaluate(trial).value < below:
                return True
    return False
