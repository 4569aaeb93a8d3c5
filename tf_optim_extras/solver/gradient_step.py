"""The solver for any Keras optimizer: one update with the whole gradient a step."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Optimizer
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.bounds import Box, clipped, projected
from tf_optim_extras.problem.objective import LossInfo
from tf_optim_extras.problem.problem import Loss, Problem
from tf_optim_extras.problem.programs import Closure
from tf_optim_extras.solver.protocol import Run, Solver, StateVariables, Task
from tf_optim_extras.solver.statuses import Status, last_that_holds
from tf_optim_extras.solver.updates import Updates
from tf_optim_extras.tensors import Evaluation, largest, select, update_if, without
from tf_optim_extras.variables import Layout
from tf_optim_extras.wrappers import chain, members

# How often a move that leaves the loss's domain is halved.
_MOST_RETREATS = 60


class StepControl(Protocol):
    """What an optimizer with step sizes of its own gives from `step_control()`."""

    def retreat(self, layout: Layout, point: tf.Tensor, trial: tf.Tensor) -> tf.Tensor:
        """Shorten the steps, and return a point between the two."""

    def has_settled(
        self, layout: Layout, before: Evaluation, after: tf.Tensor, info: LossInfo
    ) -> tf.Tensor:
        """Whether the update from `before` to the point `after` can do no more."""


class StepState(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor
    status: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor


@dataclass(frozen=True)
class GradientStep(Solver[Loss, StepState]):
    """The optimizer's own state is in its variables, which the closures change."""

    #: Takes the point, value, gradient and any bounds. Gives the point, and "settled".
    update: Closure
    #: Takes the point and a trial outside the loss's domain, and gives a nearer one.
    retreat: Closure | None
    #: Whether the weights are meant to end at a minimum.
    converges: bool

    @staticmethod
    def init(point: tf.Tensor) -> StepState:
        zero, status = scalar(0.0), count(Status.UNEVALUATED)
        return StepState(point, zero, point, zero, status, count(0), count(0))

    def step(self, loss: Loss, state: StepState) -> tuple[StepState, tf.Tensor]:
        fresh = state.status == Status.UNEVALUATED

        def update(old: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            new = self.update(old[0], state.value, state.gradient, *(loss.box or ()))
            return tuple(map(tf.ensure_shape, new, (old[0].shape, [])))

        # Not `tf.cond`, in which the replicas of a strategy cannot meet.
        trial, settled = update_if(~fresh, update, (state.point, tf.constant(False)))
        tries, found, norm, finite = self._attempts(loss, state, trial, fresh)
        tried = found.point, found.value, found.gradient, norm
        point, value, gradient, norm = select(finite | fresh, tried, state[:4])
        status = last_that_holds(
            (settled, Status.NO_LOWER_POINT),
            ((norm == 0) & self.converges, Status.ZERO_GRADIENT),
            (~finite, Status.DIVERGED if self.retreat is None else Status.AT_THE_EDGE),
            (~finite & fresh, Status.NON_FINITE),
        )
        iterations = state.iterations + tf.cast(finite & ~fresh, tf.int64)
        counts = iterations, state.evaluations + tries
        return StepState(point, value, gradient, norm, status, *counts), found.terms

    def _attempts(
        self, loss: Loss, state: StepState, trial: tf.Tensor, fresh: tf.Tensor
    ) -> tuple[tf.Tensor, Evaluation, tf.Tensor, tf.Tensor]:
        """Return the evaluations spent, the last, its gradient norm, and "finite"."""

        def attempt(point: tf.Tensor) -> tuple[Evaluation, tf.Tensor, tf.Tensor]:
            found = loss.evaluate(clipped(loss.box, point))
            norm = largest(projected(loss.box, found.point, found.gradient))
            finite = tf.math.is_finite(found.value) & tf.math.is_finite(norm)
            return found, norm, finite & tf.math.is_finite(largest(found.point))

        if (retreat := self.retreat) is None:
            return count(1), *attempt(trial)

        def nearer(trial: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(retreat(state.point, trial)[0], trial.shape)

        def again(tries: tf.Tensor, found: Evaluation, *_: tf.Tensor) -> Nest:
            return tries + 1, *attempt(update_if(tries > 0, nearer, found.point))

        most = tf.where(fresh, count(0), count(_MOST_RETREATS))
        terms = tf.zeros([loss.terms], tf.float64)
        blank = Evaluation(trial, state.value, state.gradient, terms)
        return tf.while_loop(
            lambda tries, found, norm, finite: ~finite & (tries <= most),
            again,
            (count(0), blank, state.gradient_norm, tf.constant(False)),
            parallel_iterations=1,
        )


def start_run(optimizer: Optimizer, task: Task) -> Run:
    """Get a Keras optimizer ready to solve `task`."""
    layout = Layout(task.variables)
    updates = Updates(optimizer, layout)
    first_count = updates.optimizer.iterations.numpy()

    def finalise() -> None:
        # An average is zero before the first update.
        if updates.optimizer.iterations.numpy() != first_count:
            with _checks.uninterrupted():
                updates.finalise()
                layout.write(clipped(problem.box, layout.read()))

    with task.posed(layout) as problem:
        steps = _TracedSteps(updates, problem)
        store = StateVariables.of(GradientStep.init(layout.read()), layout)
        name, end = type(optimizer).__name__, finalise if updates.has_an_end else None
        return Run(name, problem, store, steps.prepare, finalise=end)


class _TracedSteps:
    """Makes the `GradientStep`, and traces it again only if it may be outdated."""

    def __init__(self, updates: Updates, problem: Problem) -> None:
        self._updates, self._problem = updates, problem
        core = chain(updates.optimizer)[-1]
        self._control: StepControl | None = None
        if hasattr(core, "step_control"):
            self._control = core.step_control()
        # With decay or averaging, the weights are not meant to end at the minimum.
        self._converges = self._control is not None and not any(
            member.weight_decay or member.use_ema
            for member in members(updates.optimizer)
        )
        self._traced_for: object = None

    def prepare(self) -> tuple[GradientStep, Loss]:
        problem, layout, control = self._problem, self._problem.layout, self._control
        settings = self._updates.settings()
        traced_for = problem.info, problem.steps_eagerly, settings
        if settings is None or traced_for != self._traced_for:
            vector = tf.TensorSpec([layout.size], layout.dtype)
            value, limits = (
                tf.TensorSpec([], tf.float64),
                [vector] * len(problem.box or ()),
            )
            update = problem.closure_of(self._update, vector, value, vector, *limits)
            retreat = None
            if control is not None:
                retreat = problem.closure_of(
                    lambda *points: [control.retreat(layout, *points)], vector, vector
                )
            self._solver = GradientStep(update, retreat, self._converges)
            self._traced_for = traced_for
        return self._solver, problem.loss

    def _update(
        self,
        point: tf.Tensor,
        value: tf.Tensor,
        gradient: tf.Tensor,
        *limits: tf.Tensor,
    ) -> list[tf.Tensor]:
        layout, info = self._problem.layout, self._problem.info
        free = projected(Box(*limits) if limits else None, point, gradient)
        if self._control is not None:
            gradient = free  # Or the step of a weight on its bound would grow and grow.
        elif limits:
            gradient = without(~tf.math.is_finite(gradient), gradient)
        layout.write(point)
        self._updates.apply(info, value, gradient)
        moved, settled = layout.read(), tf.constant(False)
        if self._control is not None and self._converges:
            before = Evaluation(point, value, free, scalar([]))
            settled = self._control.has_settled(layout, before, moved, info)
        return [moved, settled]
