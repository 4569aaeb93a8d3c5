"""A Keras optimizer that adds a swappable scheduler and true-norm clipping."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.numerics import norms
from tf_optim_extras.optimizers import inner, rate_control
from tf_optim_extras.optimizers.plateau import Plateau
from tf_optim_extras.optimizers.rate_control import Plan, RateControl, Scheduler
from tf_optim_extras.optimizers.rate_table import RateTable
from tf_optim_extras.optimizers.wrapper import OptimizerWrapper


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class ScheduledOptimizer(OptimizerWrapper):
    """Wraps an optimizer with a scheduler that can be swapped, and with clipping.

    One update sums the gradients over replicas, averages them over accumulated
    micro-steps as Keras does, clips them to a global L2 norm, and applies them
    at the scheduler's rate. The scheduler's position, cuts and swaps are saved
    with the optimizer, and changes reach steps that are already compiled.

    Args:
        inner_optimizer: a Keras optimizer that needs gradients only. Weight
            decay, accumulation and EMA are its arguments. Loss scaling goes
            outside the wrapper.
        scheduler: a Keras schedule, a `ReduceOnPlateau`, a
            `WarmupReduceOnPlateau`, or `None` for the inner optimizer's rate.
            Its steps count updates, from 0.
        scheduler_period: the number of updates after which the scheduler is
            dropped and its last rate stays. `None` never expires.
        max_grad_norm: the largest global L2 norm of an update's gradients, or 0
            for no clipping. With clipping, an update whose norm is not finite
            is skipped.
        name: the optimizer's name.

    Example:

    >>> optimizer = toe.ScheduledOptimizer(
    ...     keras.optimizers.SGD(),
    ...     toe.LinearWarmup(1.0, warmup_steps=2, initial_learning_rate=0.5),
    ...     max_grad_norm=2.5,
    ... )
    >>> weights = keras.Variable([0.0, 0.0])
    >>> optimizer.apply([tf.constant([3.0, 4.0])], [weights])
    >>> weights.numpy().tolist(), optimizer.last_grad_norm, optimizer.get_lr()
    ([-0.75, -1.0], 5.0, 0.75)
    """

    _kind = "ScheduledOptimizer"

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        scheduler: Scheduler | None = None,
        scheduler_period: int | None = None,
        max_grad_norm: float = 0,
        *,
        name: str | None = None,
    ) -> None:
        max_grad_norm = _checks.real("max_grad_norm", max_grad_norm, at_least=0)
        inner.check(inner_optimizer, clipping=max_grad_norm > 0)
        scheduler, scheduler_period = rate_control.checked(scheduler, scheduler_period)
        super().__init__(inner_optimizer, name)
        self._max_grad_norm = max_grad_norm
        self._scheduler, self._scheduler_period = scheduler, scheduler_period
        self._rates: RateControl | None = None
        with tf.init_scope():
            self._norm = self._add_state("last_grad_norm", [], "float64")
            self._skipped = self._add_state("skipped_steps", [], "int64")
            plan = self._add_state("plan", [len(Plan._fields)], "float64")
            plateau = self._add_state("plateau", [len(Plateau._fields)], "float64")
            self._table = self._ledger.variables["rate_table"] = RateTable()
            rate = inner_optimizer.learning_rate
            if isinstance(rate, keras.Variable):
                schedule = rate_control.schedule_of(scheduler)
                self._rates = RateControl(rate, plan, plateau, self._table, schedule)
            if self._rates is not None or scheduler is not None:
                self._control().begin(scheduler, scheduler_period)
        if inner_optimizer.built:
            self.build(inner.trained_variables(inner_optimizer))

    @classmethod
    def of(cls, model: Any) -> Self:
        """Return a model's wrapper, also from under mixed precision's own wrapper.

        Args:
            model: a compiled Keras model, or an optimizer.
        """
        outermost = optimizer = getattr(model, "optimizer", model)
        while optimizer is not None:
            if isinstance(optimizer, cls):
                return optimizer
            optimizer = getattr(optimizer, "inner_optimizer", None)
        is_optimizer = isinstance(outermost, keras.optimizers.Optimizer)
        found = type(outermost).__name__ if is_optimizer else "no optimizer"
        raise ValueError(
            f"Expected a model compiled with a {cls.__name__}, but found {found}. "
            f"Call `model.compile({cls.__name__}(optimizer, scheduler), ...)`."
        )

    def _control(self) -> RateControl:
        if self._rates is None or self._rates.rate is not self.learning_rate:
            raise ValueError(
                "The inner optimizer has a schedule or function as its "
                "`learning_rate`, so its rate cannot be set, and a scheduler would "
                "make two schedules at once. Give it a float, and pass the schedule "
                "as `scheduler`, or as `ReduceOnPlateau(schedule=...)`."
            )
        return self._rates

    def set_scheduler(
        self, scheduler: Scheduler | None, scheduler_period: int | None = None
    ) -> None:
        """Replace the scheduler, also for steps that are already compiled.

        Args:
            scheduler: as for the constructor. Its step 0 governs the next
                update, and it starts with no cuts. `None` drops the present
                scheduler, and the last rate that it gave stays.
            scheduler_period: the number of updates that it lasts. A schedule
                needs one, of at most 1,000,000, since its rates are stored. A
                plateau rule with no schedule, or only a warm-up, needs none.
        """
        _checks.eager("`set_scheduler`")
        scheduler, period = rate_control.checked(scheduler, scheduler_period)
        self._control().swap(scheduler, period)

    def update(self, val_loss: Any = None, *, auto_mode: str = "min") -> None:
        """Give a metric to the plateau rule. Without either, nothing happens.

        Args:
            val_loss: the metric, as a number or a scalar tensor. NaN counts as
                no improvement.
            auto_mode: `"min"` or `"max"`, what the rule's `mode="auto"` means
                for this metric.
        """
        auto_mode = _checks.choice("auto_mode", auto_mode, ("min", "max"))
        if val_loss is None:
            return
        _checks.eager("`update`")
        metric = np.asarray(val_loss.numpy() if tf.is_tensor(val_loss) else val_loss)
        if metric.size != 1 or not np.can_cast(metric.dtype, np.float64):
            raise TypeError(
                "`val_loss` must be a single number or None. "
                f"Received: val_loss={val_loss!r}"
            )
        if self._rates is not None:
            self._control().observe(float(metric.item()), auto_mode)

    def _follows_metric(self) -> bool:
        """Whether an active plateau rule has `mode="auto"`."""
        plateau = self._rates and self._rates.active_plateau()
        return bool(plateau and not plateau.mode)

    def get_lr(self) -> float:
        """Return the rate of the next update. In a graph, read `learning_rate`."""
        _checks.eager("`get_lr`")
        return float(tf.convert_to_tensor(self.learning_rate, dtype_hint=tf.float64))

    def set_lr(self, lr: float) -> None:
        """Set the rate: for one update while a schedule runs, otherwise for good.

        Args:
            lr: the new rate, at least 0. Later plateau cuts start from it.
        """
        _checks.eager("`set_lr`")
        self._control().set_rate(_checks.real("lr", lr, at_least=0))

    @property
    def learning_rate(self) -> Any:
        """The rate of the next update. Assigning to it calls `set_lr`."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if callable(value):
            raise TypeError(
                "`learning_rate` takes a number. To change the schedule, call "
                f"`set_scheduler(schedule, scheduler_period)`. Received: {value!r}"
            )
        self.set_lr(value)

    @property
    def max_grad_norm(self) -> float:
        """The clipping norm. It is fixed, since traced steps contain it."""
        return self._max_grad_norm

    @property
    def last_grad_norm(self) -> Any:
        """The last update's norm before clipping: a float, or a tensor in a graph."""
        return _read(self._norm)

    @property
    def skipped_steps(self) -> Any:
        """How many updates a non-finite norm skipped: an int, or a graph tensor."""
        return _read(self._skipped)

    def apply(
        self, grads: Iterable[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        """Take one step.

        Args:
            grads: one gradient per variable: dense, sparse or `None`.
            trainable_variables: by default, those that it was built for.
        """
        grads = list(grads)
        if not grads:
            return
        variables = self._variables_for(grads, trainable_variables)
        if self._rates is not None:
            with tf.init_scope():
                self._control().check()
        optimizer, limit = self.inner_optimizer, self._max_grad_norm
        used = [i for i, g in enumerate(grads) if inner.is_gradient(g, variables[i])]
        whole, window = [grads[i] for i in used], None
        if optimizer.gradient_accumulation_steps:
            window = inner.Accumulation(optimizer, whole, [variables[i] for i in used])
            whole = window.mean
        norm = norms.global_norm(inner.sum_over_replicas(whole))
        if optimizer.loss_scale_factor is not None:
            norm /= optimizer.loss_scale_factor
        # Whether the weights move, where that is not certain.
        updated = None if window is None else window.due
        if limit:
            # A micro-step that completes no update is neither clipped nor skipped.
            judged = norm if window is None else tf.where(window.due, norm, 0)
            finite = tf.math.is_finite(judged)
            if window is not None:
                window.scale_or_discard(norms.clip_factor(judged, limit), finite)

            def clip_and_apply() -> None:
                factor, clipped = norms.clip_factor(judged, limit), list(grads)
                for i in used:
                    clipped[i] = norms.scale(grads[i], factor)
                optimizer.apply(clipped, variables)

            inner.run_if(finite, clip_and_apply)
            self._skipped.value.assign_add(tf.cast(~finite, tf.int64), read_value=False)
            updated = finite if updated is None else updated & finite
        else:
            optimizer.apply(grads, variables)
        if window is not None:
            norm = tf.where(window.due, norm, self._norm.value)
        self._norm.value.assign(norm, read_value=False)
        if self._rates is not None:
            self._rates.advance(updated)

    def _check_fit(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        super()._check_fit(saved, state)
        if "plan" in saved and self._rates is not None:
            self._rates.check(saved["plan"])

    def get_config(self) -> dict[str, Any]:
        """Return the constructor's arguments. Later swaps are state, not config."""
        return {
            "name": self.name,
            "inner_optimizer": keras.saving.serialize_keras_object(
                self.inner_optimizer
            ),
            "scheduler": keras.saving.serialize_keras_object(self._scheduler),
            "scheduler_period": self._scheduler_period,
            "max_grad_norm": self._max_grad_norm,
        }

    @classmethod
    def from_config(
        cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None
    ) -> Self:
        """Make an optimizer from the result of `get_config`."""
        objects = {
            key: keras.saving.deserialize_keras_object(config.get(key), custom_objects)
            for key in ("inner_optimizer", "scheduler")
        }
        return cls(**config | objects)


def _read(variable: keras.Variable) -> Any:
    value = tf.convert_to_tensor(variable)
    return value.numpy().item() if tf.executing_eagerly() else value
