"""Levenberg-Marquardt's settings and saved state, and the start of its runs."""

from typing import NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.gauss_newton.at_once import linearisation_of
from tf_optim_extras.gauss_newton.keras_model import ModelOutputs
from tf_optim_extras.gauss_newton.planning import is_network
from tf_optim_extras.gauss_newton.solver import LeastSquares, LMSolver, LMState, Memory
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import require_only_bounds
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.residuals import GaussNewtonObjective
from tf_optim_extras.solver.optimizer import SolverOptimizer
from tf_optim_extras.solver.protocol import Run, Task
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.variables import Layout

NEEDS_RESIDUALS = (
    "LevenbergMarquardt needs each residual, and `model.fit`, `apply` and `minimize` "
    "see only their sum. Call `tf_optim_extras.fit_full_batch(model, x, y)` or "
    "`tf_optim_extras.least_squares(residual_fn, variables)`, or for DeepXDE "
    "`tf_optim_extras.integrations.deepxde.train`."
)

_MAX_MATRIX_BYTES = 2**31


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class LevenbergMarquardt(SolverOptimizer):
    """Damped Gauss-Newton steps, for `least_squares` and `fit_full_batch`.

    Each iteration takes the Jacobian J of the residuals r, solves
    (JᵀJ + λD²)v = −Jᵀr, and corrects v for the residuals' curvature. For N unknowns
    and more residuals than that, it holds an N × N matrix. A second call goes on
    with the damping λ that the first one reached.

    By default a run ends when the predicted decrease is within rounding, which
    does not depend on the problem's units.

    Args:
        tolerance: also end when no gradient entry exceeds this.
        loss_tolerance: also end when a step's decrease and its predicted decrease
            are at most this share of the loss.
        max_matrix_bytes: refuse a problem that needs a larger matrix. A few
            matrices of that size exist at a time.
        name: the optimizer's name.

    Example:

    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    >>> model = keras.Sequential([keras.Input((1,)), *layers])
    >>> model.compile(toe.LevenbergMarquardt(), "mse")
    >>> toe.fit_full_batch(model, x, np.sin(3 * x), target_loss=1e-6).status
    'converged'
    """

    _kind = "LevenbergMarquardt"

    def __init__(
        self,
        *,
        tolerance: float = 0.0,
        loss_tolerance: float = 0.0,
        max_matrix_bytes: int = _MAX_MATRIX_BYTES,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.tolerance = _checks.real("tolerance", tolerance, at_least=0)
        self.loss_tolerance = _checks.real(
            "loss_tolerance", loss_tolerance, at_least=0, below=1
        )
        self.max_matrix_bytes = _checks.integer(
            "max_matrix_bytes", max_matrix_bytes, at_least=1
        )

    def _solver(self, layout: Layout) -> LMSolver:
        return LMSolver(self.tolerance, self.loss_tolerance)

    def _first_state(self, layout: Layout) -> Memory:
        return tf.nest.map_structure(scalar, Memory.blank(layout.size))

    def _memory(self) -> Memory:
        """Return the variables that hold the memory."""
        return self._parts.store.state

    def _commit(self, memory: Memory, iterations: int) -> None:
        for variable, value in zip(
            tf.nest.flatten(self._memory()), memory, strict=True
        ):
            variable.assign(scalar(value))
        self._count(iterations)

    def start_run(self, task: Task) -> Run:
        """For the drivers: get ready to solve `task`."""
        return _start(task, self._attach(task.variables).layout, self)

    def scale_loss(self, loss: object) -> NoReturn:
        """Refuse: only a gradient step calls this."""
        raise ValueError(NEEDS_RESIDUALS)

    def apply(self, grads: object, trainable_variables: object = None) -> NoReturn:
        """Refuse: a gradient does not show the residuals."""
        raise ValueError(NEEDS_RESIDUALS)

    def reset(self) -> None:
        """Forget the damping and the scales, to start on an unrelated problem."""
        if self.built:
            self._commit(Memory.blank(self._parts.layout.size), 0)

    def get_config(self) -> Config:
        names = "name", "tolerance", "loss_tolerance", "max_matrix_bytes"
        return {name: getattr(self, name) for name in names}


class UnsavedLevenbergMarquardt:
    """The default of `least_squares`: a Keras optimizer is slow to make."""

    def start_run(self, task: Task) -> Run:
        """Get ready to solve `task` with the default settings."""
        require_only_bounds("LevenbergMarquardt", task.variables)
        return _start(task, Layout(task.variables), None)


class _HostState:
    """A `Store` of arrays. Between calls, its memory is in the `saved` variables."""

    def __init__(self, state: LMState, saved: Memory | None) -> None:
        self.state, self._saved = state, saved

    def read(self) -> LMState:
        return self.state

    def write(self, state: LMState, before: LMState) -> None:
        self.state = state

    def restart(self, point: tf.Tensor) -> None:
        memory = self.state.memory
        if self._saved is not None:
            memory = tf.nest.map_structure(
                lambda variable: variable.numpy(), self._saved
            )
        start = np.asarray(point, np.float64)
        self.state = self.state._replace(
            point=start, memory=memory, status=Status.UNEVALUATED
        )


def _start(task: Task, layout: Layout, optimizer: LevenbergMarquardt | None) -> Run:
    def objective(layout: Layout) -> Objective:
        made = (
            ModelOutputs(*task.training, layout)
            if task.training
            else task.objective(layout)
        )
        if not isinstance(made, GaussNewtonObjective):
            raise ValueError(NEEDS_RESIDUALS)
        return made

    def limit() -> int:
        return _MAX_MATRIX_BYTES if optimizer is None else optimizer.max_matrix_bytes

    def prepare() -> tuple[LMSolver, LeastSquares]:
        solver = LMSolver() if optimizer is None else optimizer._solver(layout)
        linearise = linearisation_of(problem, limit())
        box = problem.box and problem.box.on_host()
        rows = linearise.plan.rows
        return solver, LeastSquares(
            linearise.evaluate,
            linearise.evaluate_trial,
            linearise,
            box,
            problem.epsilon,
            rows,
            is_network(problem, rows),
        )

    def commit(iterations: int) -> None:
        if optimizer is not None:
            optimizer._commit(store.state.memory, iterations)

    saved = None if optimizer is None else optimizer._memory()
    store = _HostState(LMSolver().init(np.zeros(layout.size)), saved)
    with task._replace(objective=objective).posed(layout) as problem:
        run = Run("LevenbergMarquardt", problem, store, prepare, commit)
    run.first_bad_row = lambda point: linearisation_of(problem, limit()).first_bad_row(
        point
    )
    return run
