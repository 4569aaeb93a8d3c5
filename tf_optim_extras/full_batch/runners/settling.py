"""How a run of Rprop ends: its steps settle, and L-BFGS tries to find a lower point.

Small steps show only that Rprop can do no more. They are also small beside a kink, in
a narrow valley, and where `step_min` is coarse for an unknown in tiny units. So a new
L-BFGS goes on from there. Its point is kept and its verdict is the run's, which needs
no threshold that depends on units. All this is part of one iteration, and depends
only on the saved state, so a resumed run still equals an unbroken one.

Constraints that are no bounds are met by minimising f(P(z)), for their projection P.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.constraints import require_only_bounds
from tf_optim_extras.full_batch.objectives.objective import Facts
from tf_optim_extras.full_batch.runners.quasi_newton import QuasiNewtonRunner
from tf_optim_extras.full_batch.runners.task import Options
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box, clipped, without
from tf_optim_extras.numerics.flatten import Layout, backing, epsilon
from tf_optim_extras.numerics.tensors import Evaluation, dot
from tf_optim_extras.optimizers import rprop
from tf_optim_extras.optimizers.quasi_newton.base import run_of
from tf_optim_extras.optimizers.quasi_newton.methods import LBFGS
from tf_optim_extras.optimizers.verdict import NOISY, Verdict

#: Updates between two checks, and the most iterations of L-BFGS in one.
PERIOD, _BUDGET = 50, 100
# Ctrl-C is noticed after this many of them.
_CHUNK = 10
# At a minimum, steps hover up to this far above their floor.
_HOVER = 32
# How often L-BFGS may start in one check, when constraints are active.
_ROUNDS = 4


def has_settled(
    optimizer: rprop.Rprop,
    layout: Layout,
    before: Evaluation,
    after: tf.Tensor,
    facts: Facts,
) -> tf.Tensor:
    """Whether a check is due, after the update from `before` to the point `after`.

    It is if the steps that are above their floor cannot change the loss beyond its
    rounding. The gradient of `before` is the projected one.
    """
    steps, flipped = rprop.steps_of(optimizer, layout, facts.connected)
    rate = tf.cast(optimizer.learning_rate, steps.dtype)
    rounding = _HOVER * layout.epsilon * tf.abs(after)
    lost = (steps * rate <= rounding) & (steps < optimizer.step_max) & (rate > 0)
    resting = lost | (steps <= _HOVER * optimizer.step_min)
    if any(flags := _with_other_constraints(layout)):
        pairs = zip(layout.variables, flags, strict=True)
        constrained = layout.flatten([tf.fill(v.shape, float(f)) for v, f in pairs]) > 0
        held = tf.abs(after - before.point) <= rounding
        resting |= constrained & held & ~flipped & (rate > 0)
    gain = dot(tf.abs(before.gradient), without(resting, steps * tf.maximum(rate, 1)))
    precision = max(layout.epsilon, epsilon(facts.dtype))
    due = backing(optimizer.iterations) % PERIOD == 0
    return due & (gain <= precision * tf.abs(before.value))


def constrained(layout: Layout, point: tf.Tensor) -> tf.Tensor:
    """Return `point` after each variable's constraint, unless that only sets bounds."""
    flags = _with_other_constraints(layout)
    if not any(flags):
        return point
    rows = zip(layout.given, layout.unflatten(point), flags, strict=True)
    return layout.flatten([v.constraint(part) if on else part for v, part, on in rows])


def _with_other_constraints(layout: Layout) -> list[bool]:
    def has_one(variable: Any) -> bool:
        try:
            require_only_bounds("", [variable])
        except ValueError:
            return True
        return False

    return list(map(has_one, layout.given))


class Finding(NamedTuple):
    """Where a check has led."""

    point: tf.Tensor
    row: np.ndarray | None  # The loss and its terms there, if it has moved.
    evaluations: int
    verdict: Verdict | None  # None if Rprop is to carry on.


def check(
    problem: Problem, options: Options, box: Box | None, start: Evaluation
) -> Finding:
    """Try to lower the loss from `start`. The weights are left at a trial point."""
    layout = problem.objective.layout
    if not any(_with_other_constraints(layout)):
        return _descend(problem, options, box, start.point)
    if not _is_differentiable(layout, start.point):
        return Finding(start.point, None, 0, None)
    with _exact_norm_constraints():
        return _descend_through_constraints(problem, options, box, start)


@contextlib.contextmanager
def _exact_norm_constraints() -> Iterator[None]:
    """Keras divides by norm + epsilon, so that f(P(z)) falls as z runs away."""
    usual = keras.config.epsilon()
    try:
        keras.config.set_epsilon(1e-18)
        yield
    finally:
        keras.config.set_epsilon(usual)


def _descend_through_constraints(
    problem: Problem, options: Options, box: Box | None, start: Evaluation
) -> Finding:
    layout = problem.objective.layout

    def project(point: tf.Tensor) -> tf.Tensor:
        return clipped(box, constrained(layout, point))

    through, best = problem.through(project), problem.evaluate(project(start.point))
    precision = max(layout.epsilon, epsilon(problem.facts.dtype))
    spent, verdict = 1, None
    for _ in range(_ROUNDS):
        found = _descend(through, options, box, _pushed_out(layout, box, best))
        end = problem.evaluate(project(found.point))
        spent += found.evaluations + 1
        decrease = float(best.value - end.value)
        best = end if decrease > 0 else best
        # Beyond a constraint f(P(z)) is flat, even if the inside is lower. So an end
        # there counts only if a new start, on the gradient's side, brings nothing.
        inside = np.array_equal(end.point.numpy(), found.point.numpy())
        unchanged = abs(decrease) <= 16 * precision * abs(float(best.value))
        if unchanged or (decrease > 0 and inside):
            verdict = found.verdict
            break
        if found.verdict is None or not decrease > 0:
            break
    row = np.append(best.value.numpy(), best.terms.numpy())
    if not np.isfinite(row[0]):
        return Finding(start.point, None, spent, None)
    return Finding(best.point, row, spent, verdict)


def _is_differentiable(layout: Layout, point: tf.Tensor) -> bool:
    rows = layout.given, layout.unflatten(point), _with_other_constraints(layout)
    for variable, part, other in zip(*rows, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(part)
            inside = variable.constraint(part) if other else part
        if tape.gradient(inside, part) is None:
            return False
    return True


def _pushed_out(layout: Layout, box: Box | None, at: Evaluation) -> tf.Tensor:
    """Return a point that projects to `at.point`, beyond each active constraint."""
    moves = []
    for part, slope in zip(*map(layout.unflatten, at[:3:2]), strict=True):
        slope = tf.where(tf.math.is_finite(slope), slope, tf.zeros_like(slope))
        size, steepest = (float(tf.reduce_max(tf.abs(x))) for x in (part, slope))
        moves.append(slope / (steepest or 1) * (1e-2 * (size or 1)))
    tried = at.point - layout.flatten(moves)
    return clipped(box, at.point + (tried - constrained(layout, tried)))


def _descend(
    problem: Problem, options: Options, box: Box | None, point: tf.Tensor
) -> Finding:
    layout, strategy = problem.objective.layout, problem.objective.strategy
    with (strategy or tf.distribute.get_strategy()).scope():
        scratch = LBFGS(tolerance=0)
        scratch.build(layout.given)
    options = options._replace(optimizer=scratch)
    runner = QuasiNewtonRunner(options, run_of(scratch), box, problem)
    layout.write(point)
    runner.begin()
    row, spent = None, 0
    for _ in range(_BUDGET // _CHUNK):
        chunk = runner.advance(_CHUNK)
        row = chunk.rows[-1] if len(chunk.rows) else row
        spent += chunk.evaluations
        if chunk.ended or chunk.loss <= options.target_loss:
            break
    end = tf.convert_to_tensor(run_of(scratch).state.point)
    verdict = runner.verdict()
    if verdict.status not in ("converged", "stalled"):
        return Finding(end, row, spent, None)
    if verdict != NOISY:
        preface = "Rprop's steps have settled, and L-BFGS has gone on from there."
        verdict = verdict._replace(message=f"{preface} {verdict.message}")
    return Finding(end, row, spent, verdict)
