"""The quasi-Newton engine as a Keras optimizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras.constraints import box_of, require_only_bounds
from tf_optim_extras.numerics.box import clipped
from tf_optim_extras.numerics.flatten import Layout, backing
from tf_optim_extras.numerics.quasi_newton import stepwise
from tf_optim_extras.numerics.quasi_newton.curvature import Curvature
from tf_optim_extras.numerics.quasi_newton.state import RECORD_LENGTH, RUNNING
from tf_optim_extras.numerics.tensors import Evaluation, scalar
from tf_optim_extras.optimizers import verdict
from tf_optim_extras.optimizers.loss_inbox import Alarm, LossInbox
from tf_optim_extras.optimizers.quasi_newton.run import Run, write
from tf_optim_extras.optimizers.resumable import ResumableOptimizer
from tf_optim_extras.result import Result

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


class QuasiNewton(ResumableOptimizer):
    """What `LBFGS` and the dense methods share. Subclasses give the curvature."""

    needs_loss = True
    uses_learning_rate = False
    _run: Run

    def __init__(
        self, tolerance: float, loss_tolerance: float, name: str | None, **options: Any
    ) -> None:
        self._refuse(options)
        super().__init__(learning_rate=1.0, name=name, **options)
        self.tolerance = _checks.real("tolerance", tolerance, at_least=0)
        self.loss_tolerance = _checks.real(
            "loss_tolerance", loss_tolerance, at_least=0, below=1
        )
        method = type(self).__name__
        self._inbox = LossInbox(method)
        self._inconsistent = Alarm(
            f"{method} needs the same loss on every step, but the loss or its gradient "
            "differed at one and the same point. The usual causes are mini-batches and "
            "dropout. Pass `batch_size=len(x)` to `fit` and remove dropout, or use "
            "`tf_optim_extras.fit_full_batch`."
        )

    def _curvature(self, size: int, dtype: tf.DType) -> Curvature:
        raise NotImplementedError

    def _refuse(self, options: dict[str, Any]) -> None:
        for name in ("learning_rate", *_REFUSED_OPTIONS):
            if options.get(name) not in (None, False):
                raise ValueError(
                    f"{type(self).__name__} does not support `{name}`: its line search "
                    "must choose each step itself, from the true loss and gradient. "
                    "Leave it out; for weight decay, add a regulariser to the loss. "
                    f"Received: {name}={options[name]!r}"
                )

    @property
    def learning_rate(self) -> Any:
        """Always 1: the line search sets the length of a step."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._refuse({"learning_rate": value or str(value)})

    def _build_state(self, variables: Sequence[Any]) -> None:
        layout = Layout(variables)
        hessian = self._curvature(layout.size, layout.dtype)
        alarms = self._inbox.alarm, self._inconsistent
        self._run = Run(self._kind, layout, hessian, self._add_state, alarms)

    def scale_loss(self, loss: Any) -> Any:
        """Note the loss for the next `apply`, and return it unchanged."""
        self._inbox.put(loss)
        return loss

    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Sequence[Any] | None = None,
        *,
        loss: Any = None,
    ) -> None:
        """Take one evaluation, and move the weights to the next point to try.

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
        run = attach(self, variables)
        layout = run.layout
        # A step does not see the loss's ops, so any float32 loss may have products.
        tf32 = devices.uses_tf32(layout.dtype)
        if tf32 and not run.tf32:
            devices.warn_of_tf32()
        run.tf32 = tf32
        by_variable = {id(backing(v)): g for v, g in zip(variables, grads, strict=True)}
        gradient = layout.flatten([by_variable[id(v)] for v in layout.variables])
        halt = ~present | self._inconsistent.is_set

        def step(strategy: Any, loss: Any, gradient: Any, halt: Any) -> tf.Tensor:
            loss, gradient = (devices.summed(strategy, x) for x in (loss, gradient))
            return self._step(
                loss, gradient, strategy.experimental_local_results(halt)[0]
            )

        if tf.distribute.has_strategy() and tf.distribute.get_replica_context():
            context = tf.distribute.get_replica_context()
            inconsistent = context.merge_call(step, args=(loss, gradient, halt))
        else:
            inconsistent = self._step(loss, gradient, halt)
        self._inconsistent.raise_if(inconsistent)

    def _step(self, loss: tf.Tensor, gradient: tf.Tensor, halt: tf.Tensor) -> tf.Tensor:
        run = self._run
        found = Evaluation(run.layout.read(), scalar(loss), gradient, scalar([]))
        settings = run.settings(self, loss.dtype, run.box)
        step = stepwise.step(run.hessian, settings, *run.load(), found, halt)
        with _checks.uninterrupted():
            write(run.stored, step.state)
            run.layout.write(step.weights)
            backing(self.iterations).assign_add(1)
            run.phase.assign(step.phase)
        # Reading the phase back makes a failed assertion wait until it is stored.
        return step.inconsistent & (tf.convert_to_tensor(run.phase) == stepwise.START)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Leave the weights at the last accepted point. `model.fit` calls this.

        The next step evaluates afresh, so call it also before changing the data.
        Errors that an XLA-compiled step could not raise are raised here.
        """
        if not self.built:
            return
        run = self._run
        untried = tf.executing_eagerly() and (
            run.phase.numpy() in (stepwise.REPEAT, stepwise.FIRST_TRIAL)
            and run.state.status.numpy() == RUNNING
        )
        run.suspend()
        run.raise_pending()
        if tf.executing_eagerly() and (result := self.result):
            verdict.warn_if_tiny(self, result, run.layout)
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
            for variable in (*forgotten, run.stored.stamp):
                variable.assign(np.zeros(variable.shape, variable.dtype.name))

    @property
    def result(self) -> Result | None:
        """The run so far, over all calls; None before the first evaluation.

        Its history holds the losses of the last 4,096 iterations.
        """
        if not self.built or not self._run.state.evaluations.numpy():
            return None
        state = self._run.state
        outcome = self._run.verdict(self)
        if self._run.tf32:
            outcome = outcome.under_tf32()
        for alarm in self._run.alarms:
            if alarm.is_set:
                outcome = verdict.Verdict("stalled", alarm.message)
        iterations = int(state.iterations.numpy())
        recent = np.arange(max(iterations - RECORD_LENGTH, 0), iterations)
        return Result(
            type(self).__name__,
            outcome.status,
            outcome.message,
            loss=float(state.value.numpy()),
            gradient_norm=float(state.gradient_norm.numpy()),
            iterations=iterations,
            evaluations=int(state.evaluations.numpy()),
            history={"loss": state.record.numpy().take(recent, mode="wrap").tolist()},
        )

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "tolerance": self.tolerance,
            "loss_tolerance": self.loss_tolerance,
        }


def run_of(optimizer: QuasiNewton) -> Run:
    """Return a built optimizer's run."""
    return optimizer._run


def attach(optimizer: QuasiNewton, variables: Sequence[Any]) -> Run:
    """Check that the optimizer may train `variables`, and build it if need be."""
    method = type(optimizer).__name__
    optimizer._refuse({name: getattr(optimizer, name) for name in _REFUSED_OPTIONS})
    require_only_bounds(method, variables)
    optimizer.build(variables)
    known = optimizer._run.layout.variables
    if sorted(id(backing(v)) for v in variables) != sorted(map(id, known)):
        raise ValueError(
            f"This {method} holds the curvature of {len(known)} variables, and the "
            f"{len(variables)} received are not the same ones. Create a new "
            "optimizer for a new set of variables."
        )
    run = optimizer._run
    run.box = box_of(run.layout)
    if (
        run.box is not None
        and tf.inside_function()
        and not tf.distribute.has_strategy()
    ):
        # The step is only being traced, so its first evaluation can still be inside.
        with tf.init_scope():
            run.layout.write(clipped(run.box, run.layout.read()))
    return run
