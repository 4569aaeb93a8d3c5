"""The linear system of a small curve fit, from one program at any length of the data.

A call into TensorFlow takes longer than such a fit's arithmetic. So every evaluation
gives the Jacobian too, and an iteration whose first trial succeeds makes one call.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args
from tf_optim_extras.gauss_newton import planning
from tf_optim_extras.gauss_newton.jacobians import jacobian_times
from tf_optim_extras.gauss_newton.linearisation import Linearisation
from tf_optim_extras.gauss_newton.planning import JacobianPlan
from tf_optim_extras.gauss_newton.systems import System, Vector
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import Blocks, ResidualObjective
from tf_optim_extras.tensors import Evaluation

# The most numbers that the passes for all columns may compute together.
_MOST_WORK = 2**22


class _Expanded(NamedTuple):
    """All that is known at one point. See `Expansion`."""

    point: Vector  # As the variables have rounded it.
    value: float
    terms: Vector
    columns: np.ndarray  # Jᵀ, unweighted.
    slopes: Vector
    weights: Vector
    sizes: np.ndarray  # Of the blocks.


def linearisation_of(
    problem: Problem, max_bytes: int, at: Vector | None = None
) -> Linearisation:
    """Return the kind that suits a problem. For `at`, see `plan_jacobian`."""
    trace, layout = problem.trace, problem.layout
    is_simple = problem.is_small and trace.is_plain and not problem.is_opaque
    is_cheap = layout.size * trace.work <= _MOST_WORK
    if is_simple and is_cheap and not planning.has_layers(problem):
        program = _Program(problem)
        if trace.noted("at once", program.is_sound, general=True):
            sizes = program(np.asarray(layout.read(), np.float64)).sizes
            plan = planning.plan_by_columns(problem, sizes.tolist(), max_bytes)
            if not plan.normal:
                return _AtOnce(problem, plan, max_bytes, program)
    plan = planning.plan_jacobian(problem, max_bytes, at)
    return Linearisation(problem, plan, max_bytes)


class _Program:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._call = None

    def __call__(self, point: Vector) -> _Expanded:
        if self._call is None:
            self._call = self._problem.derived(_expand, point.shape, any_length=True)
        return _Expanded(*[part.numpy() for part in self._call(point)])

    def is_sound(self) -> bool:
        """Compare J with the gradient. In a plain graph, one point tells for all."""
        problem, start = self._problem, self._problem.layout.read()
        point = np.asarray(problem.near(start), np.float64)
        try:
            found, wanted = self(point), problem.automatically(point).gradient / 2
        except Exception:  # The modes are tried in turn, and say why if all fail.
            return False
        finally:
            problem.layout.write(start)
        with np.errstate(all="ignore"):
            size = abs(found.columns) @ abs(found.slopes)
            verification = [found.columns @ found.slopes, wanted, size]
            return planning.agrees(verification, problem.epsilon**0.5)


class _AtOnce(Linearisation):
    def __init__(
        self, problem: Problem, plan: JacobianPlan, max_bytes: int, program: _Program
    ) -> None:
        super().__init__(problem, plan, max_bytes)
        self._program = program
        #: The last point that was evaluated, and the lowest trial from there.
        self._evaluated: _Expanded | None = None
        self._tried: tuple[Vector, _Expanded] | None = None

    def evaluate(self, point: Vector) -> Evaluation:
        return self._taken(self._expanded(point))

    def evaluate_trial(self, point: Vector) -> Evaluation:
        if self._tried is not None and self._tried[0] is point:
            return self._taken(self._tried[1])
        return self.evaluate(point)

    def _taken(self, found: _Expanded) -> Evaluation:
        self._evaluated = found
        gradient = 2 * np.einsum("ij,j", found.columns, found.slopes)
        if math.isfinite(found.value) and not math.isfinite(gradient.sum()):
            return self._problem.evaluate(found.point)  # With finite differences.
        return Evaluation(found.point, found.value, gradient, found.terms)

    def _expanded(self, point: Vector) -> _Expanded:
        found = self._program(point)
        self._require_planned_size(found.slopes)
        return found

    def __call__(self, at: Evaluation, fine: bool) -> System:
        found, self._tried = self._evaluated, None
        if found is None or found.point is not at.point:
            found = self._expanded(at.point)
        roots = np.sqrt(found.weights)
        factors = np.where(roots > 0, 1 / roots, 0.0)

        def probe(trial: Vector) -> tuple[float, Vector]:
            there = self._expanded(trial)
            if self._tried is None or not there.value >= self._tried[1].value:
                self._tried = trial, there
            return there.value, there.slopes * factors

        rows, residuals = (found.columns * roots).T, found.slopes * factors
        return self._system(rows, residuals, roots, probe, at, fine)[0]

    def automatic_parts(self, point: Vector) -> Iterator[np.ndarray]:
        yield self._expanded(point).columns.T


def _expand(
    objective: ResidualObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return the fields of `_Expanded`."""
    layout, blocks = objective.layout, Blocks()

    def outputs() -> list[tf.Tensor]:
        blocks.update(objective.blocks(args))
        return objective.outputs_of(blocks)

    objective.move_to(point)
    times = jacobian_times(objective, outputs)
    axes = tf.constant(np.eye(layout.size), layout.dtype)
    (value, slopes, weights), terms = objective.expansion_of(blocks)
    return [
        point if layout.epsilon < 1e-10 else scalar(layout.read()),
        value,
        tf.stack(terms) if terms else scalar([]),
        tf.vectorized_map(times, axes, warn=False),
        *(tf.concat(parts, 0) for parts in (slopes, weights)),
        tf.stack([tf.size(slope, tf.int64) for slope in slopes]),
    ]
