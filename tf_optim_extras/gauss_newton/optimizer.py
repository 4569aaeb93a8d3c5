"""Levenberg-Marquardt's settings and saved state, and the start of its runs."""

import contextlib
from typing import NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.gauss_newton.at_once import linearisation_of
from tf_optim_extras.gauss_newton.keras_model import ModelOutputs
from tf_optim_extras.gauss_newton.planning import is_network
from tf_optim_extras.gauss_newton.sampled_solver import SampledSolver, Samples
from tf_optim_extras.gauss_newton.sampling import Sampler
from tf_optim_extras.gauss_newton.solver import LeastSquares, LMSolver, LMState, Memory
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import box_of, require_only_bounds
from tf_optim_extras.problem.large_residuals import in_batches_if_large
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.solver.optimizer import SolverOptimizer
from tf_optim_extras.solver.protocol import BadRow, Run, Solver, Task
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.variables import Layout

NEEDS_RESIDUALS = (
    "LevenbergMarquardt needs each residual, and `model.fit`, `apply` and `minimize` "
    "see only their sum. Call `tf_optim_extras.fit_full_batch(model, x, y)` or "
    "`tf_optim_extras.least_squares(residual_fn, variables)`, or for DeepXDE "
    "`tf_optim_extras.integrations.deepxde.train`."
)

_MAX_MATRIX_BYTES = 2**31


class _Choices(NamedTuple):
    tolerance: float = 0.0
    loss_tolerance: float = 0.0
    max_matrix_bytes: int = _MAX_MATRIX_BYTES
    rows: int | None = None
    seed: int = 0


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class LevenbergMarquardt(SolverOptimizer):
    """Damped Gauss-Newton steps, for `least_squares` and `fit_full_batch`.

    Each iteration takes the Jacobian J of the residuals r, solves
    (JᵀJ + λD²)v = −Jᵀr, and corrects v for the residuals' curvature. A second call
    goes on with the damping λ that the first one reached.

    It uses all the data where that is quick. By default such a run ends when the
    predicted decrease is within rounding, which does not depend on the problem's
    units. A large network gets a fresh sample of the rows in each iteration. Such a
    run, like any network's with `resample`, ends at `max_iterations`, or when all rows
    are found to meet `target_loss` or `tolerance`.

    Args:
        tolerance: also end when no gradient entry exceeds this.
        loss_tolerance: also end when a step's decrease and its predicted decrease
            are at most this share of the loss. It does not apply to samples.
        max_matrix_bytes: refuse a problem that needs a larger matrix. A few
            matrices of that size exist at a time.
        rows: the residuals in a sample. A number as large as the data forces all
            rows. The default chooses, and gives most samples 2,000.
        seed: decides which rows are drawn.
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
    #: For `fit_full_batch`: its own passes are in batches, and so should metrics' be.
    rows_at_a_time = 2**15

    def __init__(
        self,
        *,
        tolerance: float = 0.0,
        loss_tolerance: float = 0.0,
        max_matrix_bytes: int = _MAX_MATRIX_BYTES,
        rows: int | None = None,
        seed: int = 0,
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
        self.rows = None if rows is None else _checks.integer("rows", rows, at_least=1)
        self.seed = _checks.integer("seed", seed)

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
        """Forget all that it has learned, to start on an unrelated problem."""
        if self.built:
            self._commit(Memory.blank(self._parts.layout.size), 0)

    def get_config(self) -> Config:
        return {name: getattr(self, name) for name in ("name", *_Choices._fields)}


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
        if task.training:
            return ModelOutputs(*task.training, layout, task.bounds)
        if not isinstance(made := task.objective(layout), ResidualObjective):
            raise ValueError(NEEDS_RESIDUALS)
        return in_batches_if_large(made, box_of(layout, task.bounds))

    def settings() -> _Choices:
        if optimizer is None:
            return _Choices()
        return _Choices(*(getattr(optimizer, name) for name in _Choices._fields))

    def commit(iterations: int) -> None:
        if optimizer is not None:
            optimizer._commit(store.state.memory, iterations)

    def first_bad_row(point: np.ndarray) -> BadRow | None:
        with contextlib.suppress(ValueError):  # J is too large to look through.
            limit = settings().max_matrix_bytes
            return linearisation_of(problem, limit, point).first_bad_row(point)
        return None

    saved = None if optimizer is None else optimizer._memory()
    store = _HostState(LMState.at(np.zeros(layout.size)), saved)
    with task._replace(objective=objective).posed(layout) as problem:
        run = Run(
            "LevenbergMarquardt",
            problem,
            store,
            lambda: _prepared(problem, settings(), task.is_resampled),
            commit,
            first_bad_row=first_bad_row,
        )
    if isinstance(run.view, Samples):
        run.epoch = run.view.epoch
    return run


def _prepared(
    problem: Problem, settings: _Choices, is_resampled: bool
) -> tuple[Solver, LeastSquares | Samples]:
    """Choose between all rows and samples. New arguments are a sample too."""
    limit = settings.max_matrix_bytes
    sampler = Sampler(problem, settings.rows, settings.seed, limit)
    if not sampler.is_needed:
        view = _view(problem, limit)
        if not (is_resampled and view.is_network):
            return LMSolver(settings.tolerance, settings.loss_tolerance), view
    samples = Samples(problem, lambda n: _view(sampler(n), limit), sampler.epoch)
    return SampledSolver(settings.tolerance), samples


def _view(problem: Problem, max_bytes: int) -> LeastSquares:
    linearise = linearisation_of(problem, max_bytes)
    return LeastSquares(
        linearise.evaluate,
        linearise.evaluate_trial,
        linearise,
        problem.box and problem.box.on_host(),
        problem.epsilon,
        linearise.plan.rows,
        is_network(problem, linearise.plan.rows),
        linearise.has_penalty,
    )
