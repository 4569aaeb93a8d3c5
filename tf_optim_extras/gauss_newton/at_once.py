"""The linear system of a small curve fit, from one program at any length of the data.

A call into TensorFlow takes longer than such a fit's arithmetic. So every evaluation
gives the Jacobian too, and an iteration whose first trial succeeds makes one call. A
function with a loop, such as an ODE solver, gains by having only one graph to compile.
"""

import math
from collections.abc import Callable, Iterator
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
from tf_optim_extras.problem.traces import MOST_SMALL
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
    if _is_simple(problem):
        program, notes = _Expander(problem), problem.trace.general_notes
        if at is not None or "at once" not in notes:
            notes["at once"] = program.is_sound()
        if notes["at once"]:
            sizes = program(np.asarray(problem.layout.read(), np.float64)).sizes
            plan = planning.plan_by_columns(problem, sizes.tolist(), max_bytes)
            if not plan.normal:
                return _AtOnce(problem, plan, max_bytes, program)
    plan = planning.plan_jacobian(problem, max_bytes, at)
    return Linearisation(problem, plan, max_bytes)


def _is_simple(problem: Problem) -> bool:
    """Whether a pass for each unknown costs little, and no graph is likely to fail."""
    trace, objective, size = problem.trace, problem.objective, problem.layout.size
    if problem.is_opaque or planning.has_layers(problem) or size > MOST_SMALL:
        return False
    is_solver = trace.has_loops and objective.is_direct and objective.strategy is None
    is_formula = trace.is_plain and problem.is_small
    return (is_formula or is_solver) and size * trace.work <= _MOST_WORK


class _Expander:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._call: Callable[..., list[tf.Tensor]] | None = None

    def __call__(self, point: Vector) -> _Expanded:
        if self._call is None:
            # A vectorised loop takes long to trace, and XLA cannot compile it.
            vectorised = not self._problem.trace.has_loops
            self._call = self._problem.derived(
                _expand, point.shape, settings=(vectorised,), any_length=True
            )
        return _Expanded(*[part.numpy() for part in self._call(point)])

    def is_sound(self) -> bool:
        """Compare J with the gradient, at a point with nothing special about it."""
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
        self, problem: Problem, plan: JacobianPlan, max_bytes: int, program: _Expander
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
        return self._system([rows], residuals, roots, probe, at, fine)[0]

    def automatic_parts(self, point: Vector) -> Iterator[np.ndarray]:
        yield self._expanded(point).columns.T


def _expand(
    vectorised: bool, objective: ResidualObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return the fields of `_Expanded`."""
    layout, blocks = objective.layout, Blocks()

    def outputs() -> list[tf.Tensor]:
        blocks.update(objective.blocks(args))
        return objective.outputs_of(blocks)

    objective.move_to(point)
    axes = tf.constant(np.eye(layout.size), layout.dtype)
    if vectorised:
        columns = tf.vectorized_map(
            jacobian_times(objective, outputs), axes, warn=False
        )
    else:  # What a loop keeps for its gradient cannot pass into another loop.
        outputs()
        columns = tf.map_fn(
            lambda axis: jacobian_times(objective, lambda: objective.outputs(args))(
                axis
            ),
            axes,
            parallel_iterations=1,
            fn_output_signature=tf.float64,
        )
    (value, slopes, weights), terms = objective.expansion_of(blocks)
    return [
        point if layout.epsilon < 1e-10 else scalar(layout.read()),
        value,
        tf.stack(terms) if terms else scalar([]),
        columns,
        *(tf.concat(parts, 0) for parts in (slopes, weights)),
        tf.stack([tf.size(slope, tf.int64) for slope in slopes]),
    ]
