"""Runs `LevenbergMarquardt` on a problem, in one compiled loop or from the host.

On a CPU, TensorFlow's float64 kernels take several times as long as SciPy's for
JᵀJ and its factor, so the iteration runs in NumPy and calls compiled residuals
and Jacobians. On a GPU, and where a call would cost more than that algebra, the
whole iteration is compiled.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras.constraints import box_of, require_only_bounds
from tf_optim_extras.full_batch.objectives.gauss_newton.base import GaussNewtonObjective
from tf_optim_extras.full_batch.objectives.gauss_newton.model import ModelOutputs
from tf_optim_extras.full_batch.runners.driver import Chunk, drive
from tf_optim_extras.full_batch.runners.levenberg_marquardt import (
    compiled_loop,
    host_calls,
    linear_model,
    saddles,
    verdicts,
)
from tf_optim_extras.full_batch.runners.levenberg_marquardt.linear_model import (
    Dimensions,
)
from tf_optim_extras.full_batch.runners.levenberg_marquardt.planning import (
    JacobianPlan,
    plan_jacobian,
)
from tf_optim_extras.full_batch.runners.task import (
    Options,
    Task,
    moved_into,
    problem_of,
)
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box, clipped
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.least_squares import (
    ending,
    iteration,
    on_host,
)
from tf_optim_extras.numerics.least_squares.iteration import Memory
from tf_optim_extras.numerics.least_squares.model import Criteria
from tf_optim_extras.numerics.tensors import scalar
from tf_optim_extras.optimizers.levenberg_marquardt import (
    NEEDS_RESIDUALS,
    LevenbergMarquardt,
    SavedMemory,
    saved_memory,
)
from tf_optim_extras.optimizers.verdict import Verdict
from tf_optim_extras.result import Result

# On a CPU, the largest Jacobian whose algebra is compiled.
_COMPILED_COLUMNS = 16
_COMPILED_ENTRIES = 2**17


@functools.cache
def default_optimizer() -> LevenbergMarquardt:
    """Return default settings. Runs with them keep no state.

    Making a Keras optimizer and its variables takes longer than a small fit.
    """
    with tf.init_scope():
        return LevenbergMarquardt()


def solve(task: Task, options: Options) -> Result:
    """Run the `LevenbergMarquardt` of `options`."""
    optimizer = options.optimizer
    require_only_bounds("LevenbergMarquardt", task.variables)
    if task.training is not None:
        task = task._replace(objective=functools.partial(ModelOutputs, *task.training))
    saved = None
    if optimizer is not default_optimizer():
        saved = saved_memory(optimizer, task.variables)
    layout = Layout(task.variables) if saved is None else saved.layout
    box = box_of(layout, options.bounds)
    with moved_into(box, layout):
        objective = task.objective(layout)
        if not isinstance(objective, GaussNewtonObjective):
            raise ValueError(NEEDS_RESIDUALS)
        task = task._replace(objective=lambda _: objective)
        problem = problem_of(task, layout, options)
        runner = LevenbergMarquardtRunner(options, saved, box, problem)
    return drive(runner, problem, options, task.reports)


def runs_on_host(problem: Problem, plan: JacobianPlan) -> bool:
    """Whether the algebra goes to SciPy."""
    layout = problem.objective.layout
    if "CPU" not in layout.variables[0].device:
        return False
    small = layout.size <= _COMPILED_COLUMNS and not plan.normal
    small = small and plan.rows * layout.size <= _COMPILED_ENTRIES
    return problem.mode != "xla" or not small


class LevenbergMarquardtRunner:
    """A `driver.Runner`. Between chunks, its state is on the host."""

    method = "LevenbergMarquardt"

    def __init__(
        self,
        options: Options,
        saved: SavedMemory | None,
        box: Box | None,
        problem: Problem,
    ) -> None:
        self._options, self._saved, self._problem = options, saved, problem
        self._objective: GaussNewtonObjective | Any = problem.objective
        self._layout = problem.objective.layout
        self._box = box and Box(*map(scalar, box))
        self._memory = Memory.blank(self._layout.size)
        self._status, self._gradient_norm = ending.RUNNING, np.inf
        self._prepared: Any = None, None
        self._prepare()

    def _prepare(self) -> None:
        """Plan and trace, unless that is done since the problem's last refresh."""
        problem, optimizer = self._problem, self._options.optimizer
        if self._prepared[0] is problem.evaluator and self._prepared[1] == problem.mode:
            return
        plan = plan_jacobian(problem, self._box, optimizer.max_matrix_bytes)
        self._on_host = runs_on_host(problem, plan)
        self._closures = linear_model.closures(problem, plan, self._on_host)
        facts, layout = problem.facts, self._layout
        self._dimensions = Dimensions(
            plan, layout.size, len(facts.term_names), layout.dtype
        )
        self._criteria = Criteria(
            optimizer.tolerance,
            optimizer.loss_tolerance,
            max(layout.epsilon, epsilon(facts.dtype)),
            plan.rows,
        )
        self._prepared = problem.evaluator, problem.mode

    def begin(self) -> None:
        self._point = np.asarray(self._layout.read(), np.float64)
        if self._box is not None:
            self._point = clipped(self._box, scalar(self._point)).numpy()
        if self._saved is not None:
            self._memory = self._saved.read()
        self._state: iteration.IterationState | None = None
        self._unsaved, self._shown = 0, False

    def advance(self, budget: int) -> Chunk:
        self._shown = False
        self._prepare()
        advance = self._advance_on_host if self._on_host else self._advance_compiled
        with devices.beside(self._layout.variables[0]), np.errstate(all="ignore"):
            chunk = advance(budget)
        if self._status in ending.AT_A_MINIMUM and self._is_at_a_saddle(chunk.loss):
            self._status = ending.SADDLE
        return chunk

    def _is_at_a_saddle(self, loss: float) -> bool:
        idle = self._memory.peaks == 0
        below = loss - abs(loss) * self._criteria.epsilon**0.5
        return bool(idle.any()) and saddles.is_saddle(
            self._problem, self._box, self._point, idle, below
        )

    def _advance_on_host(self, budget: int) -> Chunk:
        box = self._box and Box(*(side.numpy() for side in self._box))
        ridge = 0.0 if self._objective.ridge is None else self._objective.ridge
        model = linear_model.model(
            on_host,
            functools.partial(
                host_calls.call, self._problem, self._closures, self._dimensions
            ),
            "gram" in self._closures,
            self._dimensions.plan,
            box,
            ridge,
        )
        criteria = Criteria(*np.array(self._criteria, np.float64))
        before = 0 if self._state is None else self._state.evaluations
        state = self._state or iteration.start(
            model, criteria, self._point, self._memory
        )
        rows: list[list[float]] = []
        while (
            state.status == ending.RUNNING
            and len(rows) < budget
            and state.at.value > self._options.target_loss
        ):
            iterations = state.iterations
            state = iteration.iterate(model, criteria, state)
            self._point, self._memory = state.at.point, state.memory
            if state.iterations > iterations:
                rows.append([state.at.value, *state.at.terms])
                self._unsaved += 1
        self._state = state
        self._status, self._gradient_norm = (
            int(state.status),
            float(state.gradient_norm),
        )
        return Chunk(
            np.reshape(rows, (len(rows), 1 + self._dimensions.terms)),
            int(state.evaluations - before),
            float(state.at.value),
            self._gradient_norm,
            self._status != ending.RUNNING,
        )

    def _advance_compiled(self, budget: int) -> Chunk:
        chunk, self._status, self._point, self._memory = compiled_loop.advance(
            self._problem,
            self._closures,
            self._dimensions,
            (budget, self._options.target_loss, *self._criteria),
            self._point,
            self._memory,
            self._box,
            self._objective.ridge,
        )
        self._gradient_norm = chunk.gradient_norm
        self._unsaved += len(chunk.rows)
        return chunk

    def show(self) -> None:
        if self._shown:
            return
        dtype = self._layout.dtype
        self._layout.write(tf.constant(self._point.astype(dtype.as_numpy_dtype)))
        if self._saved is not None:
            with _checks.uninterrupted():
                self._saved.write(self._memory, self._unsaved)
                self._unsaved = 0
        self._shown = True

    def verdict(self) -> Verdict:
        return verdicts.of_status(
            self._status,
            self._gradient_norm,
            self._options.optimizer,
            self._layout,
            epsilon(self._problem.facts.dtype),
        )
