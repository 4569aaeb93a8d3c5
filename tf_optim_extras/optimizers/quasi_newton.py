"""The quasi-Newton engine as a Keras optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.numerics import engine, stepwise
from tf_optim_extras.numerics.curvature import Curvature
from tf_optim_extras.numerics.flatten import Layout, backing, epsilon
from tf_optim_extras.numerics.tensors import count, scalar
from tf_optim_extras.optimizers import engine_store, verdict
from tf_optim_extras.optimizers.loss_inbox import Alarm, LossInbox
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


def refuse_constraints(method: str, variables: Sequence[Any]) -> None:
    """Raise if a variable has a constraint, which a line search cannot honour."""
    for variable in variables:
        if variable.constraint is not None:
            raise ValueError(
                f"{method} cannot honour the constraint on the variable "
                f"{getattr(variable, 'path', variable.name)!r}. Remove the constraint "
                "and reparametrise (for example, use `softplus(w)` for a positive "
                "weight), or use `IRpropMinus`."
            )


@dataclass(eq=False)
class Run:
    """A built optimizer's parts, in a plain object that Keras does not track."""

    layout: Layout
    model: Curvature
    state: engine.State  # Of variables.
    phase: tf.Variable

    def load(self) -> tuple[engine.State, tf.Tensor]:
        """Read the state and the phase."""
        state = engine_store.load(self.model, self.state)
        return state, tf.convert_to_tensor(self.phase)

    def show_accepted(self) -> None:
        """Move the weights from the trial point, if there, to the accepted one."""
        state, phase = self.load()
        weights = self.layout.read()
        ours = stepwise.on_course(state, phase, weights)
        self.layout.write(tf.where(ours, state.point, weights))

    def show_trial(self) -> None:
        """Undo `show_accepted`, unless the weights have been changed since."""
        state, phase = self.load()
        weights = self.layout.read()
        ours = tf.reduce_all(weights == state.point)
        self.layout.write(tf.where(ours, stepwise.next_point(state, phase), weights))

    def suspend(self) -> None:
        """Rest on the accepted point. The next step evaluates afresh."""
        if tf.executing_eagerly() and self.phase.numpy() == stepwise.START:
            return
        self.show_accepted()
        self.phase.assign(count(stepwise.START))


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
        model = self._curvature(layout.size, layout.dtype)
        phase = backing(self._add_state("phase", (), tf.int64))
        self._run = Run(
            layout, model, engine_store.create(model, self._add_state), phase
        )

    def _attach(self, variables: Sequence[Any]) -> Run:
        """Check that the optimizer may train `variables`, and build it if need be."""
        method = type(self).__name__
        self._refuse({name: getattr(self, name) for name in _REFUSED_OPTIONS})
        refuse_constraints(method, variables)
        self.build(variables)
        known = self._run.layout.variables
        if sorted(id(backing(v)) for v in variables) != sorted(map(id, known)):
            raise ValueError(
                f"This {method} holds the curvature of {len(known)} variables, and the "
                f"{len(variables)} received are not the same ones. Create a new "
                "optimizer for a new set of variables."
            )
        return self._run

    def _settings(self, loss_dtype: tf.DType) -> engine.Settings:
        precision = max(epsilon(loss_dtype), self._run.layout.epsilon)
        values = self.tolerance, self.loss_tolerance, precision
        return engine.Settings(*map(scalar, values))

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
        layout = self._attach(variables).layout
        by_variable = {id(backing(v)): g for v, g in zip(variables, grads, strict=True)}
        gradient = layout.flatten([by_variable[id(v)] for v in layout.variables])
        halt = ~present | self._inconsistent.is_set

        def step(strategy: Any, loss: Any, gradient: Any, halt: Any) -> tf.Tensor:
            loss, gradient = (strategy.reduce("sum", x, None) for x in (loss, gradient))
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
        found = engine.Evaluation(run.layout.read(), scalar(loss), gradient, scalar([]))
        settings = self._settings(loss.dtype)
        step = stepwise.step(run.model, settings, *run.load(), found, halt)
        engine_store.save(run.state, step.state)
        run.layout.write(step.weights)
        backing(self.iterations).assign_add(1)
        run.phase.assign(step.phase)
        # Reading the phase back makes a failed assertion wait until it is stored.
        return step.inconsistent & (tf.convert_to_tensor(run.phase) == stepwise.START)

    def _raise_pending(self) -> None:
        self._inbox.alarm.check()
        self._inconsistent.check()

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
            and run.state.status.numpy() == engine.RUNNING
        )
        run.suspend()
        self._raise_pending()
        if untried:
            _checks.warn(
                f"{type(self).__name__} stopped before trying a new point: its first "
                "two steps only evaluate the starting weights. Run more steps in one "
                "`fit`, or use `fit_full_batch`."
            )

    def reset(self) -> None:
        """Forget the curvature. The next step is one of steepest descent."""
        if self.built:
            run = self._run
            run.suspend()
            state = run.state
            for variable in (state.pairs, state.course.length, state.status):
                variable.assign(tf.zeros([], variable.dtype))

    @property
    def result(self) -> Result | None:
        """The run so far, over all calls; None before the first evaluation.

        Its history holds the losses of the last 4,096 iterations.
        """
        if not self.built or not self._run.state.evaluations.numpy():
            return None
        state = self._run.state
        outcome = verdict.of_engine(state, self.tolerance, self.loss_tolerance)
        for alarm in (self._inbox.alarm, self._inconsistent):
            if alarm.is_set:
                outcome = verdict.Verdict("stalled", alarm.message)
        iterations = int(state.iterations.numpy())
        recent = np.arange(max(iterations - engine.RECORD_LENGTH, 0), iterations)
        return Result(
            type(self).__name__,
            *outcome,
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
