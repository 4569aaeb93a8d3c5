"""iRprop− and iRprop+ as Keras optimizers."""

import dataclasses
import math
import weakref
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals, devices
from tf_optim_extras._types import Config, Gradient, Nest, Rate, TensorLike, Variable
from tf_optim_extras.data import has_mini_batches
from tf_optim_extras.rprop import arguments, rule
from tf_optim_extras.rprop.control import RpropControl
from tf_optim_extras.saving.resumable import ResumableOptimizer
from tf_optim_extras.solver import gradient_step
from tf_optim_extras.solver.gradient_step import StepControl
from tf_optim_extras.solver.loss_inbox import LossInbox
from tf_optim_extras.solver.protocol import Run, Task
from tf_optim_extras.variables import backing


class Rprop(ResumableOptimizer):
    """What `IRpropMinus` and `IRpropPlus` have in common."""

    #: Whether `apply` takes `loss`.
    needs_loss = False

    # Read-only, since a traced step would ignore a change.
    step_inc = property(attrgetter("_sizes.step_inc"))
    step_dec = property(attrgetter("_sizes.step_dec"))
    step_init = property(attrgetter("_sizes.step_init"))
    step_min = property(attrgetter("_sizes.step_min"))
    step_max = property(attrgetter("_sizes.step_max"))

    #: Whether it has warned of mini-batches.
    _has_warned = False
    #: The data that it saw last. A new `fit`'s may have the id of a former one's.
    _seen_data: weakref.ref[object] | None = None

    def __init__(
        self,
        step_inc: float = 1.2,
        step_dec: float = 0.5,
        step_init: float = 1e-3,
        step_min: float = 1e-7,
        step_max: float = 50.0,
        *,
        learning_rate: Rate = 1.0,
        **kwargs: Nest,
    ) -> None:
        sizes = arguments.step_sizes(step_inc, step_dec, step_init, step_min, step_max)
        super().__init__(
            learning_rate=arguments.learning_rate(learning_rate),
            **arguments.keras_options(kwargs),
        )
        self._sizes = sizes

    def _build_state(self, variables: Sequence[Variable]) -> None:
        dtypes = [arguments.step_dtype(v, self._sizes) for v in variables]

        def add_like(
            variable: Variable, name: str, dtype: tf.DType, initial: float = 0
        ) -> keras.Variable:
            with devices.beside(backing(variable)):
                return self._add_state(name, variable.shape, dtype, initial)

        self._steps = [
            add_like(variable, f"step_{i}", dtype, self.step_init)
            for i, (variable, dtype) in enumerate(zip(variables, dtypes, strict=True))
        ]
        # Workers send each other a new variable's value, and cannot send int8.
        strategy = tf.distribute.get_strategy()
        shared = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        trend_dtype = tf.float16 if shared else tf.int8
        self._trends = [
            add_like(variable, f"trend_{i}", trend_dtype)
            for i, variable in enumerate(variables)
        ]
        # A closure, so that neither Keras nor a checkpoint takes them for state.
        self._built_for = lambda: variables

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
    ) -> None:
        """Take one step.

        Args:
            grads: one gradient per variable, dense, sparse or `None`.
            trainable_variables: the variables. The default is those that the
                optimizer was built for.
        """
        super().apply(*self._prepare(grads, trainable_variables))

    def _prepare(
        self, grads: Iterable[Gradient], variables: Iterable[Variable] | None
    ) -> tuple[list[tf.Tensor | None], list[Variable]]:
        """Check the arguments of `apply`, and make the gradients dense."""
        if variables is None and not self.built:
            raise ValueError(
                "The optimizer is not built yet, so `apply` needs the variables: "
                "call `optimizer.apply(grads, variables)`."
            )
        variables = list(self._built_for() if variables is None else variables)
        if tf.distribute.has_strategy() and tf.distribute.get_replica_context():
            # Only the main thread can see the `fit`.
            tf.distribute.get_replica_context().merge_call(self._look_at_batches)
        else:
            self._look_at_batches()
        return arguments.gradients(list(grads), variables), variables

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End a run. A `fit` that has reused a traced step shows its data only here."""
        self._look_at_batches()
        super().finalize_variable_values(var_list)

    def _look_at_batches(self, _: tf.distribute.Strategy | None = None) -> None:
        fit = None if self._has_warned else _internals.data_of_fit()
        if fit is None or (self._seen_data and self._seen_data() is fit[0]):
            return
        (reader, x, batches), together = fit, self.gradient_accumulation_steps or 1
        self._seen_data = weakref.ref(reader)
        with tf.init_scope():
            self._has_warned = (batches or math.inf) > together and has_mini_batches(
                x, batches
            )
        if self._has_warned:
            _checks.warn(
                f"{type(self).__name__} is training on mini-batches. Their "
                "noise flips the gradient's signs, which shrinks its steps until the "
                "weights stand still. Pass `batch_size=len(x)` to `fit`, or use "
                "`tf_optim_extras.fit_full_batch`."
            )

    def update_step(
        self, gradient: Gradient, variable: Variable, learning_rate: TensorLike
    ) -> None:
        """Update one variable. Keras calls this with the summed gradient."""
        index = self._get_variable_index(variable)
        slots = [backing(variable), *self._slots(variable)]
        state = rule.RpropState(*map(tf.convert_to_tensor, slots))
        state = state._replace(trend=tf.cast(state.trend, tf.int8))
        dtype = state.step.dtype
        rate = tf.cast(tf.convert_to_tensor(learning_rate, dtype_hint=dtype), dtype)
        sizes = (self.step_inc, self.step_dec, self.step_min, self.step_max)
        constants = [tf.constant(size, dtype) for size in sizes]
        settings = rule.RpropSettings._make([*constants, rate])
        large = math.prod(variable.shape) >= rule.FUSE_FROM
        fuse = large and not _internals.in_xla()
        update = rule.fused_update if fuse else rule.update
        state = update(state, gradient, settings, self._undo_rate(index, rate))
        for slot, value in zip(slots, state, strict=True):
            slot.assign(tf.cast(value, slot.dtype))

    def _undo_rate(self, index: int, rate: tf.Tensor) -> tf.Tensor | None:
        """Return the rate at which a flip takes back this variable's last move."""
        return None

    def _slots(self, variable: Variable) -> tuple[tf.Variable, tf.Variable]:
        index = self._get_variable_index(variable)
        return backing(self._steps[index]), backing(self._trends[index])

    def step_control(self) -> StepControl:
        """For the drivers: how its steps are shortened, and when they have settled."""
        return RpropControl(self, self._slots, list(map(backing, self._steps)))

    def start_run(self, task: Task) -> Run:
        """For the drivers: get ready to solve `task`."""
        return gradient_step.start_run(self, task)

    def get_config(self) -> Config:
        return super().get_config() | dataclasses.asdict(self._sizes)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        if config.get("learning_rate") != 0:
            return super().from_config(dict(config), custom_objects)
        # The constructor refuses 0, but a callback may have lowered the rate to it.
        optimizer = super().from_config(config | {"learning_rate": 1.0}, custom_objects)
        optimizer.learning_rate = 0.0
        return optimizer


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class IRpropMinus(Rprop):
    """iRprop−: steps that follow the gradient's sign, with one size per weight.

    With p = sign(stored gradient) · sign(g), each weight does this:

        p > 0:  step = min(step · step_inc, step_max); move by −sign(g) · step
        p = 0:  move by −sign(g) · step
        p < 0:  step = max(step · step_dec, step_min); stay, and store 0 for g

    A NaN gradient entry counts as 0. The method suits full or large batches:
    noise flips signs, which shrinks the steps. It is also exported as `iRPROPm`.

    Step sizes are float64 for float64 variables, and otherwise float32. Only signs
    are multiplied, so tiny gradients do not underflow. Clipping keeps signs, and so
    changes nothing on one device. XLA compiles the update of each variable of 16,384
    elements or more, even in a step that is not compiled.

    Reference: Igel and Hüsken, "Improving the Rprop learning algorithm", 2000.

    Args:
        step_inc: factor above 1 by which a step grows while the sign holds.
        step_dec: factor between 0 and 1 by which it shrinks after a flip.
        step_init: the first step size.
        step_min: the smallest step size, above 0.
        step_max: the largest step size.
        learning_rate: a number, schedule or function that multiplies each move.
        **kwargs: the options of every Keras optimizer, such as `weight_decay`,
            `use_ema` and `gradient_accumulation_steps`.

    Example:

    >>> weight = keras.Variable(0.0)
    >>> optimizer = toe.IRpropMinus(step_inc=2.0, step_init=1.0)
    >>> for _ in range(4):  # the gradient of (weight - 5)²
    ...     optimizer.apply([2 * (weight - 5)], [weight])
    ...     print(weight.numpy())
    1.0
    3.0
    7.0
    7.0
    """

    _kind = "IRpropMinus"


iRPROPm = IRpropMinus


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class IRpropPlus(Rprop):
    """iRprop+: `IRpropMinus` that takes back moves which raised the loss.

    A weight whose gradient flips its sign undoes its last move if the loss has
    risen since. A NaN loss counts as infinite. `model.fit` and the full-batch
    drivers supply the loss; in your own loop, pass it to `apply`. Without one, a
    step leaves the weights alone and raises an error. What weight decay or a
    constraint did is not undone.

    Reference: Igel and Hüsken, "Improving the Rprop learning algorithm", 2000.

    Args:
        step_inc: factor above 1 by which a step grows while the sign holds.
        step_dec: factor between 0 and 1 by which it shrinks after a flip.
        step_init: the first step size.
        step_min: the smallest step size, above 0.
        step_max: the largest step size.
        learning_rate: a number, schedule or function that multiplies each move.
        **kwargs: the options of every Keras optimizer, such as `weight_decay`,
            `use_ema` and `gradient_accumulation_steps`.

    Example:

    >>> weight = keras.Variable(0.0)
    >>> optimizer = toe.IRpropPlus(step_inc=2.0, step_init=1.0)
    >>> for _ in range(4):
    ...     optimizer.apply([2 * (weight - 4)], [weight], loss=(weight - 4) ** 2)
    ...     print(weight.numpy())
    1.0
    3.0
    7.0
    3.0
    """

    _kind = "IRpropPlus"
    needs_loss = True

    def __init__(
        self,
        step_inc: float = 1.2,
        step_dec: float = 0.5,
        step_init: float = 1e-3,
        step_min: float = 1e-7,
        step_max: float = 50.0,
        *,
        learning_rate: Rate = 1.0,
        **kwargs: Nest,
    ) -> None:
        sizes = (step_inc, step_dec, step_init, step_min, step_max)
        super().__init__(*sizes, learning_rate=learning_rate, **kwargs)
        self._inbox = LossInbox(type(self).__name__)

    def _build_state(self, variables: Sequence[Variable]) -> None:
        super()._build_state(variables)
        # Sums over replicas and micro-steps: for this update, and towards the next.
        self._loss = self._add_state("loss", (), tf.float64)
        self._accumulated_loss = self._add_state("accumulated_loss", (), tf.float64)
        # Per variable, because a call of `apply` need not cover them all.
        self._last_losses = [
            self._add_state(f"last_loss_{i}", (), tf.float64, np.inf)
            for i in range(len(variables))
        ]
        self._last_rates = [
            self._add_state(f"last_rate_{i}", (), step.dtype)
            for i, step in enumerate(self._steps)
        ]

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: TensorLike) -> TensorLike:
        """Note the loss for the next `apply`. Keras's `train_step` calls this."""
        self._inbox.put(loss)
        return super().scale_loss(loss)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
        *,
        loss: TensorLike | None = None,
    ) -> None:
        """Take one step.

        Args:
            grads: one gradient per variable, dense, sparse or `None`.
            trainable_variables: the variables. The default is those that the
                optimizer was built for.
            loss: the scalar loss at the current weights; under a strategy, this
                replica's share. The default is what `scale_loss` just received.
        """
        grads, variables = self._prepare(grads, trainable_variables)
        loss, present = self._inbox.take(loss)
        # Build after the checks: a `tf.function` whose first trace makes variables
        # and then fails does nothing at all when it is called again.
        self.build(variables)
        if tf.get_static_value(present):
            self._step(grads, variables, loss)
        elif tf.distribute.has_strategy() and not _internals.in_xla():
            # Replicas cannot meet inside a branch. The assertion guards the step.
            with tf.control_dependencies([present]):
                self._step(grads, variables, loss)
        else:
            tf.cond(present, lambda: self._step(grads, variables, loss), lambda: None)

    def _step(
        self, grads: list[tf.Tensor | None], variables: list[Variable], loss: tf.Tensor
    ) -> None:
        loss = tf.cast(loss, tf.float64)
        if replica := tf.distribute.get_replica_context():
            loss = replica.all_reduce("SUM", loss)
        accumulated = backing(self._accumulated_loss)
        loss += accumulated
        updates = tf.identity(backing(self.iterations))
        infinity = tf.constant(np.inf, tf.float64)
        backing(self._loss).assign(tf.where(tf.math.is_nan(loss), infinity, loss))
        ResumableOptimizer.apply(self, grads, variables)
        updated = backing(self.iterations) > updates
        accumulated.assign(tf.where(updated, tf.zeros_like(loss), loss))

    def _undo_rate(self, index: int, rate: tf.Tensor) -> tf.Tensor:
        last_loss = backing(self._last_losses[index])
        last_rate = backing(self._last_rates[index])
        loss = tf.convert_to_tensor(backing(self._loss))
        undo_rate = tf.where(loss > last_loss, last_rate, tf.zeros_like(rate))
        last_loss.assign(loss)
        last_rate.assign(rate)
        return undo_rate

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End a run, and raise if a compiled step supplied no loss."""
        self._inbox.error.check()
        super().finalize_variable_values(var_list)
