"""The quasi-Newton engine as a Keras optimizer."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals, devices
from tf_optim_extras._types import Config, Gradient, Nest, TensorLike, Variable
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.bounds import box_of, clipped
from tf_optim_extras.problem.problem import Loss
from tf_optim_extras.problem.replay import NoReplayError, replayed
from tf_optim_extras.quasi_newton import searches, stepwise
from tf_optim_extras.quasi_newton.curvature import Curvature
from tf_optim_extras.quasi_newton.solver import QuasiNewtonSolver
from tf_optim_extras.quasi_newton.state import (
    FIRST_TRIAL,
    RECORD_LENGTH,
    REPEAT,
    START,
    StampedVariables,
)
from tf_optim_extras.quasi_newton.stepped_run import SteppedRun
from tf_optim_extras.result import Result
from tf_optim_extras.solver import minimum
from tf_optim_extras.solver.loss_inbox import DeferredError, LossInbox
from tf_optim_extras.solver.optimizer import Built, SolverOptimizer
from tf_optim_extras.solver.protocol import Run, Task
from tf_optim_extras.solver.statuses import Ending, Status
from tf_optim_extras.tensors import Evaluation, epsilon, number
from tf_optim_extras.variables import Layout, backing

_REFUSED_OPTIONS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "weight_decay",
    "use_ema",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


class QuasiNewton(SolverOptimizer):
    """What `LBFGS` and the dense methods share. Subclasses give the curvature."""

    needs_loss = True
    _store_class = StampedVariables
    _run: SteppedRun

    def __init__(
        self,
        tolerance: float,
        loss_tolerance: float,
        iterations_per_step: int,
        name: str | None,
        **options: object,
    ) -> None:
        self._refuse(options)
        super().__init__(name, **options)
        self.tolerance = _checks.real("tolerance", tolerance, at_least=0)
        self.loss_tolerance = _checks.real(
            "loss_tolerance", loss_tolerance, at_least=0, below=1
        )
        self.iterations_per_step = _checks.integer(
            "iterations_per_step", iterations_per_step, at_least=1
        )
        method, self._has_fallen_back = type(self).__name__, False
        self._inbox = LossInbox(method)
        self._inconsistent = DeferredError(
            f"{method} needs the same loss on every step, but the loss or its gradient "
            "differed at one and the same point. The usual causes are mini-batches and "
            "dropout. Pass `batch_size=len(x)` to `fit` and remove dropout, or use "
            "`tf_optim_extras.fit_full_batch`."
        )

    def _curvature(self, size: int, dtype: tf.DType) -> Curvature:
        raise NotImplementedError

    def _refuse(self, options: Mapping[str, object]) -> None:
        for name in ("learning_rate", *_REFUSED_OPTIONS):
            if options.get(name) not in (None, False):
                raise ValueError(
                    f"{type(self).__name__} does not support `{name}`: its line search "
                    "must choose each step itself, from the true loss and gradient. "
                    "Leave it out; for weight decay, add a regulariser to the loss. "
                    f"Received: {name}={options[name]!r}"
                )

    @property
    def learning_rate(self) -> keras.Variable:
        """Always 1: the line search sets the length of a step."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: object) -> None:
        self._refuse({"learning_rate": value or str(value)})

    def _solver(self, layout: Layout) -> QuasiNewtonSolver:
        hessian = self._curvature(layout.size, layout.dtype)
        return QuasiNewtonSolver(hessian, self.tolerance, self.loss_tolerance)

    def _build_state(self, variables: Sequence[Variable]) -> None:
        super()._build_state(variables)
        self._run = SteppedRun(self._parts, (self._inbox.error, self._inconsistent))

    def _attach(self, variables: Sequence[Variable]) -> Built:
        self._refuse({name: getattr(self, name) for name in _REFUSED_OPTIONS})
        return super()._attach(variables)

    def start_run(self, task: Task) -> Run:
        """For the drivers: get ready to solve `task`."""
        run = super().start_run(task)
        self._run.state.phase.assign(count(START), read_value=False)
        self._run.origin.steps.assign(count(0), read_value=False)
        self._run.tf32, run.close = run.problem.tf32, self._run.note_end
        return run

    def scale_loss(self, loss: TensorLike) -> TensorLike:
        """Note the loss for the next `apply`, and return it unchanged."""
        self._inbox.put(loss)
        return loss

    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        loss: TensorLike | None = None,
    ) -> None:
        """Take one evaluation, and move the weights to the next point to try.

        In a model's traced `train_step`, run `iterations_per_step` whole line searches.

        Args:
            grads: the gradient of `loss`, one entry per variable.
            trainable_variables: the variables, unless the optimizer is built.
            loss: the loss at the current weights. `model.fit` supplies it.
        """
        if trainable_variables is None and not self.built:
            raise ValueError(
                "`trainable_variables` is required until the optimizer is built. Call "
                "`optimizer.apply(grads, variables, loss=loss)`."
            )
        if trainable_variables is None:
            trainable_variables = self._run.layout.variables
        variables, grads = list(trainable_variables), list(grads)
        if len(grads) != len(variables) or all(grad is None for grad in grads):
            raise ValueError(
                f"`grads` must hold a gradient for each of the {len(variables)} "
                f"variables, and not only None. Received: grads={grads}"
            )
        # Checks come before building: a `tf.function` whose first trace creates
        # variables and then raises does nothing on later calls.
        loss, present = self._inbox.take(loss)
        layout, run = self._attach(variables).layout, self._run
        run.box = box_of(layout)
        if (
            run.box is not None
            and tf.inside_function()
            and not tf.distribute.has_strategy()
        ):
            # The step is only being traced, so even its first point can be inside.
            with tf.init_scope():
                layout.write(clipped(run.box, layout.read()))
        # A step does not see the loss's ops, so any float32 loss may have products.
        tf32 = devices.uses_tf32(layout.dtype)
        if tf32 and not run.tf32:
            devices.warn_of_tf32()
        run.tf32 = tf32
        by_variable = {id(backing(v)): g for v, g in zip(variables, grads, strict=True)}
        gradient = layout.flatten([by_variable[id(v)] for v in layout.variables])
        halt = ~present | self._inconsistent.is_set
        model = None if tf.executing_eagerly() else _internals.stepping_model()
        take = self._step if model is None else self._searches

        def step(
            strategy: tf.distribute.Strategy, loss: Nest, gradient: Nest, halt: Nest
        ) -> tf.Tensor:
            loss, gradient = (devices.summed(strategy, x) for x in (loss, gradient))
            return take(loss, gradient, strategy.experimental_local_results(halt)[0])

        if tf.distribute.has_strategy() and tf.distribute.get_replica_context():
            context = tf.distribute.get_replica_context()
            inconsistent = context.merge_call(step, args=(loss, gradient, halt))
        else:
            inconsistent = take(loss, gradient, halt)
        is_checked = model is not None and _internals.call_after_steps(
            model, run.raise_pending
        )
        self._inconsistent.raise_if(inconsistent, is_checked)

    def _searches(
        self, loss: tf.Tensor, gradient: tf.Tensor, halt: tf.Tensor
    ) -> tf.Tensor:
        """Run whole searches if the step can be replayed, and else one evaluation."""
        run, layout = self._run, self._run.layout
        try:
            closure = replayed(layout, loss, gradient)
        except NoReplayError as reason:
            if not self._has_fallen_back:
                self._has_fallen_back = True
                _checks.warn(
                    f"{type(self).__name__} takes only one evaluation in each step, "
                    f"since this step cannot be run again: {reason}. Between steps the "
                    "weights are then a trial point, so add the callback "
                    "`QuasiNewtonMonitor` and more epochs, or use `minimize`."
                )
            return self._step(loss, gradient, halt)
        found = Evaluation(layout.read(), scalar(loss), gradient, scalar([]))
        view = Loss(closure, 0, run.box, max(epsilon(loss.dtype), layout.epsilon))
        before, origin = (
            run.store.read(),
            tf.nest.map_structure(tf.convert_to_tensor, run.origin),
        )
        budget = count(self.iterations_per_step)
        step = searches.step(
            self._solver(layout), view, before, origin, found, budget, halt
        )
        layout.write(step.weights)
        backing(self.iterations).assign_add(step.state.iterations - before.iterations)
        run.store.write(step.state, before)
        for variable, value in zip(run.origin, step.origin, strict=True):
            variable.assign(value)
        # Reading the count back makes a failed assertion wait until it is stored.
        return step.inconsistent & (tf.convert_to_tensor(run.origin.steps) == 0)

    def _step(self, loss: tf.Tensor, gradient: tf.Tensor, halt: tf.Tensor) -> tf.Tensor:
        run = self._run
        found = Evaluation(run.layout.read(), scalar(loss), gradient, scalar([]))
        precision = max(epsilon(loss.dtype), run.layout.epsilon)
        solver, before = self._solver(run.layout), run.store.read()
        settings = solver.settings(precision, run.box)
        step = stepwise.step(solver.hessian, settings, before, found, halt)
        with _checks.uninterrupted():
            run.layout.write(step.weights)
            backing(self.iterations).assign_add(1)
            run.store.write(step.state, before)
        # Reading the phase back makes a failed assertion wait until it is stored.
        return step.inconsistent & (tf.convert_to_tensor(run.state.phase) == START)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Leave the weights at the last accepted point. `model.fit` calls this.

        The next step evaluates afresh, so call it also before changing the data.
        Errors that a traced step could not raise are raised here.
        """
        if not self.built:
            return
        run = self._run
        untried = tf.executing_eagerly() and (
            run.state.phase.numpy() in (REPEAT, FIRST_TRIAL)
            and run.state.status.numpy() == Status.RUNNING
        )
        run.suspend()
        run.raise_pending()
        if untried:
            _checks.warn(
                f"{type(self).__name__} stopped before trying a new point: its first "
                "two steps only evaluate the starting weights. Run more steps in one "
                "`fit`, or use `fit_full_batch`."
            )

    def reset(self) -> None:
        """Forget the curvature and the scales, and go on by steepest descent."""
        if self.built:
            run = self._run
            run.suspend()
            state = run.state
            forgotten = state.pairs, state.descent.length, state.status
            for variable in (*forgotten, state.stamp):
                variable.assign(np.zeros(variable.shape, variable.dtype.name))

    @property
    def result(self) -> Result | None:
        """The run so far, over all calls; None before the first evaluation.

        Its history holds the losses of the last 4,096 iterations.
        """
        if not self.built or not self._run.state.evaluations.numpy():
            return None
        state = self._run.state
        solver = self._solver(self._run.layout)
        ending = minimum.ending_of(solver, state, number(state.epsilon))
        if self._run.tf32:
            ending = ending.under_tf32()
        for error in self._run.errors:
            if error.is_set:
                ending = Ending(Status.NOISY, error.message)
        name, message = self._run.noted_end() or (ending.name, ending.message)
        iterations = int(state.iterations.numpy())
        recent = np.arange(max(iterations - RECORD_LENGTH, 0), iterations)
        return Result(
            type(self).__name__,
            name,
            message,
            loss=float(state.value.numpy()),
            gradient_norm=float(state.gradient_norm.numpy()),
            iterations=iterations,
            evaluations=int(state.evaluations.numpy()),
            history={"loss": state.record.numpy().take(recent, mode="wrap").tolist()},
        )

    def get_config(self) -> Config:
        return {
            "name": self.name,
            "tolerance": self.tolerance,
            "loss_tolerance": self.loss_tolerance,
            "iterations_per_step": self.iterations_per_step,
        }


def run_of(optimizer: QuasiNewton) -> SteppedRun:
    """Return a built optimizer's run."""
    return optimizer._run
