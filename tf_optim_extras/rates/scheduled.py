"""A Keras optimizer that adds a swappable scheduler and true-norm clipping."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras._internals import trained_variables
from tf_optim_extras._types import Config, Gradient, KerasStore, Optimizer, Variable
from tf_optim_extras.rates import clipping, inner, multipliers
from tf_optim_extras.rates import control as rate_control
from tf_optim_extras.rates import momentum as momenta
from tf_optim_extras.rates.control import Plan, RateControl, Reminders, Scheduler
from tf_optim_extras.rates.multipliers import RateMultipliers
from tf_optim_extras.rates.plateau import Plateau
from tf_optim_extras.rates.schedules.base import serialized
from tf_optim_extras.rates.tables import RateTable
from tf_optim_extras.rates.wrapper import OptimizerWrapper
from tf_optim_extras.saving.formats import UNCHANGED
from tf_optim_extras.saving.resumable import MisfitError, state_by_name
from tf_optim_extras.wrappers import chain


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class ScheduledOptimizer(OptimizerWrapper):
    """Wraps an optimizer with a scheduler that can be swapped, and with clipping.

    One update sums the gradients over replicas, averages them over accumulated
    micro-steps as Keras does, clips them to a global L2 norm, and applies them
    at the scheduler's rate. The scheduler's position, cuts and swaps are saved
    with the optimizer, and changes reach steps that are already compiled.

    Args:
        inner_optimizer: a Keras optimizer that needs gradients only, or the
            name of one. Weight decay, accumulation and EMA are its settings,
            which the wrapper shows and sets. Loss scaling goes outside.
        scheduler: a Keras schedule, a `ReduceOnPlateau`, a
            `WarmupReduceOnPlateau`, or `None` for the inner optimizer's rate.
            Its steps count updates, from 0.
        scheduler_period: the number of updates after which the scheduler is
            dropped and its last rate stays. `None` never expires.
        max_grad_norm: the largest global L2 norm of an update's gradients, or 0
            for no clipping. With clipping, an update whose norm is not finite
            is skipped.
        momentum: a schedule or a number for the inner optimizer's `momentum`
            or `beta_1`. It starts, expires and is replaced with the scheduler.
        rate_multipliers: a dict or a list of pairs, from a layer, a variable or
            a regular expression on variable paths to a factor on the rate. It
            scales the update and the weight decay. The last match wins, and an
            entry that is left with no variable is an error. Keras variables cannot
            be keys of a dict, so they need the list.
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
        inner_optimizer: keras.optimizers.Optimizer | str,
        scheduler: Scheduler | None = None,
        scheduler_period: int | None = None,
        max_grad_norm: float = 0,
        *,
        momentum: LearningRateSchedule | float | None = None,
        rate_multipliers: RateMultipliers | None = None,
        name: str | None = None,
    ) -> None:
        max_grad_norm = _checks.real("max_grad_norm", max_grad_norm, at_least=0)
        optimizer = inner.named(inner_optimizer)
        inner.check(optimizer, clipping=max_grad_norm > 0)
        setting = rate_control.checked(scheduler, scheduler_period, momentum)
        super().__init__(optimizer, name)
        # A lambda, since Keras would look through a tuple for things to save.
        self._first_setting = lambda: setting
        self._reminders, self._from_config = Reminders(), False
        self._rates: RateControl | None = None
        self._momenta: RateControl | None = None
        self._multipliers: multipliers.Multipliers | None = None
        with tf.init_scope():
            self._add_clipping(max_grad_norm)
            self._add_rates(setting)
            if rate_multipliers is not None:
                self._add_multipliers(rate_multipliers)
            if momentum is not None:
                self._add_momenta(setting)
        if optimizer.built:
            self.build(trained_variables(optimizer))

    def _add_clipping(self, limit: float) -> None:
        self._norm = self._add_state("last_grad_norm", [], "float64")
        self._skipped = self._add_state("skipped_steps", [], "int64")
        later = self._add_state("max_grad_norm", [], "float64", UNCHANGED)
        self._clipping = clipping.Clipping(limit, later, self._norm, self._skipped)

    def _add_rates(self, setting: rate_control.Setting) -> None:
        plan = self._add_state("plan", [len(Plan._fields)], "float64")
        plateau = self._add_state("plateau", [len(Plateau._fields)], "float64")
        self._table = self._ledger.variables["rate_table"] = RateTable()
        rate = self.inner_optimizer.learning_rate
        if isinstance(rate, keras.Variable):
            schedule = rate_control.schedule_of(setting.scheduler)
            self._rates = RateControl(rate, plan, plateau, self._table, schedule)
        if self._rates is not None or setting.scheduler is not None:
            self._control().begin(setting.scheduler, setting.period)

    def _add_multipliers(self, entries: RateMultipliers) -> None:
        entries = multipliers.checked(entries, self.inner_optimizer)
        self._factors = RateTable("rate_factors", length=0)
        self._ledger.variables["rate_factors"] = self._factors
        self._multipliers = multipliers.Multipliers(entries, self._factors)

    def _add_momenta(self, setting: rate_control.Setting) -> None:
        optimizer, named = self.inner_optimizer, self._ledger.variables
        attribute = momenta.attribute_of(optimizer)
        obstacle = momenta.obstacle(optimizer)
        if obstacle and (attribute is None or optimizer.built):
            raise ValueError(f"`momentum` cannot take effect: {obstacle}.")
        own = float(getattr(optimizer, str(attribute)))
        self._momentum = momenta.MomentumVariable(own, keras.config.floatx())
        self._momentum_table = RateTable("momentum_table")
        named |= {"momentum": self._momentum, "momentum_table": self._momentum_table}
        plan = self._add_state("momentum_plan", [len(Plan._fields)], "float64")
        schedule = rate_control.schedule_of(setting.momentum)
        control = RateControl(
            self._momentum, plan, None, self._momentum_table, schedule
        )
        control.begin(setting.momentum, setting.period)
        self._momenta = control
        if obstacle:
            # Anything but 0 makes it create its velocities.
            optimizer.momentum = self._momentum.get() or 0.9

    def _is_momentum(self, name: str) -> bool:
        if name not in ("momentum", "beta_1") or vars(self).get("_momenta") is None:
            return False
        return name in ("momentum", momenta.attribute_of(self.inner_optimizer))

    def __getattr__(self, name: str) -> Any:
        if self._is_momentum(name):
            if not tf.executing_eagerly():
                return tf.identity(self._momentum.value)
            return self._momentum.get()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        if not self._is_momentum(name):
            return super().__setattr__(name, value)
        _checks.eager(f"Setting `{name}`")
        assert self._momenta is not None
        return self._momenta.set_rate(_checks.real(name, value, at_least=0, below=1))

    @classmethod
    def of(cls, model: keras.Model | Optimizer) -> Self:
        """Return a model's wrapper, also from under mixed precision's own wrapper.

        Args:
            model: a compiled Keras model, or an optimizer.
        """
        _checks.not_legacy("model", model)
        outermost = getattr(model, "optimizer", model)
        for optimizer in chain(outermost):
            if isinstance(optimizer, cls):
                return optimizer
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
        self,
        scheduler: Scheduler | None,
        scheduler_period: int | None = None,
        *,
        momentum: LearningRateSchedule | float | None = None,
    ) -> None:
        """Replace the scheduler, also for steps that are already compiled.

        Args:
            scheduler: as for the constructor. Its step 0 governs the next
                update, and it starts with no cuts. `None` drops the present
                scheduler, and the last rate that it gave stays. A plateau rule
                without a schedule starts from that rate too.
            scheduler_period: the number of updates that it lasts, at most
                1,000,000 for a schedule, since its rates are stored. Only a
                schedule that never comes to rest needs one. Those that do are
                `OneCycleLearningRate`, Keras's `CosineDecay`, `PolynomialDecay` and
                `PiecewiseConstantDecay`, and a `LinearWarmup` or
                `SequentialSchedule` that ends in one of them or in a number.
            momentum: as for the constructor, which must have been given one
                too. With `None`, the last momentum stays.
        """
        _checks.eager("`set_scheduler`")
        setting = rate_control.checked(scheduler, scheduler_period, momentum)
        swaps = [self._control().swapper(setting.scheduler, setting.period)]
        if self._momenta is not None:
            swaps.append(self._momenta.swapper(setting.momentum, setting.period))
        elif momentum is not None:
            raise _needs_argument("momentum", "0.9")
        for swap in swaps:
            swap()

    def set_rate_multipliers(self, rate_multipliers: RateMultipliers) -> None:
        """Replace all multipliers, also for steps that are already compiled.

        Args:
            rate_multipliers: as for the constructor, which must have been given
                some too, if only `{}`.
        """
        _checks.eager("`set_rate_multipliers`")
        if self._multipliers is None:
            raise _needs_argument("rate_multipliers", "{}")
        entries = multipliers.checked(rate_multipliers, self.inner_optimizer)
        trained = trained_variables(self) if self.built else None
        self._multipliers.replace(entries, trained)

    def successor(self, *, rate_multipliers: RateMultipliers | None = None) -> Self:
        """Return an unbuilt optimizer that goes on from here, for other variables.

        Compile with it after unfreezing layers. It has this one's settings, and
        its scheduler's position, cuts and counters. The inner optimizer's moments
        and `iterations` start afresh.

        Args:
            rate_multipliers: as for the constructor. By default, this one's.
        """
        _checks.eager("`successor`")
        rate, setting = self._control().rate.numpy(), self._first_setting()
        if rate_multipliers is None and self._multipliers is not None:
            rate_multipliers = self._multipliers.entries
        with self._distribution_strategy.scope():
            made = type(self)(
                inner.fresh_copy(self.inner_optimizer, 1.0),
                setting.scheduler,
                setting.period,
                self.max_grad_norm,
                momentum=setting.momentum,
                rate_multipliers=rate_multipliers,
                name=self.name,
            )
        made.learning_rate.assign(rate)
        state = state_by_name(made)
        for name, variable in self._ledger.variables.items():
            if name != "rate_factors":
                state[name].assign(variable.numpy())
        return made

    def update(
        self, val_loss: tf.Tensor | float | None = None, *, auto_mode: str = "min"
    ) -> None:
        """Give a metric to the plateau rule. Without one, or a rule, nothing happens.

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
        metric = np.asarray(
            val_loss.numpy() if hasattr(val_loss, "numpy") else val_loss
        )
        if metric.size != 1 or not np.can_cast(metric.dtype, np.float64):
            raise TypeError(
                "`val_loss` must be a single number or None. "
                f"Received: val_loss={val_loss!r}"
            )
        self._reminders.note_metric()
        if self._rates is not None:
            self._control().observe(float(metric.item()), auto_mode)

    def get_lr(self, *, variable: Variable | None = None) -> float:
        """Return the rate of the next update. In a graph, read `learning_rate`.

        Args:
            variable: a variable that the optimizer is built for, to include its
                multiplier.
        """
        _checks.eager("`get_lr`")
        rate = float(tf.convert_to_tensor(self.learning_rate, dtype_hint=tf.float64))
        if variable is None or self._multipliers is None:
            return rate
        if not self.built:
            raise ValueError(
                "The optimizer is not built, so it has not matched its multipliers to "
                "variables. Call `build(variables)` first."
            )
        self._multipliers.fill(trained_variables(self))
        index = inner.index_of(self.inner_optimizer, variable)
        return rate * float(self._multipliers.factor(index))

    def set_lr(self, lr: float) -> None:
        """Set the rate: for one update while a schedule runs, otherwise for good.

        Args:
            lr: the new rate, at least 0. Where the rate is constant, later
                plateau cuts start from it.
        """
        _checks.eager("`set_lr`")
        self._control().set_rate(_checks.real("lr", lr, at_least=0))

    @property
    def learning_rate(self) -> keras.Variable:
        """The rate of the next update. Assigning to it calls `set_lr`."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        if callable(value):
            raise TypeError(
                "`learning_rate` takes a number. To change the schedule, call "
                f"`set_scheduler(schedule, scheduler_period)`. Received: {value!r}"
            )
        self.set_lr(value)
        self._reminders.after_assignment(self._control())

    @property
    def scheduler(self) -> Scheduler | None:
        """The running scheduler, or `None`. Assigning to it calls `set_scheduler`."""
        with tf.init_scope():
            return None if self._rates is None else self._rates.scheduler()

    @scheduler.setter
    def scheduler(self, value: Scheduler | None) -> None:
        self.set_scheduler(value)

    def _progress(self) -> tuple[int, float]:
        _checks.eager("Reading `count` or `scheduler_period`")
        return (self._rates and self._rates.progress()) or (0, math.inf)

    @property
    def scheduler_period(self) -> int | None:
        """The number of updates that the running scheduler lasts in all, or `None`."""
        period = self._progress()[1]
        return None if period == math.inf else int(period)

    @property
    def count(self) -> int:
        """The number of updates that the running scheduler has governed, or 0."""
        return self._progress()[0]

    @property
    def max_grad_norm(self) -> float:
        """The clipping norm, or 0. A new one reaches steps that are compiled."""
        return self._clipping.limit

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        _checks.eager("Setting `max_grad_norm`")
        limit = _checks.real("max_grad_norm", value, at_least=0)
        inner.check(self.inner_optimizer, clipping=limit > 0)
        self._clipping.later_limit.assign(np.float64(limit))

    @property
    def last_grad_norm(self) -> float | tf.Tensor:
        """The last update's norm before clipping: a float, or a tensor in a graph."""
        return _read(self._norm)

    @property
    def skipped_steps(self) -> int | tf.Tensor:
        """How many updates a non-finite norm skipped: an int, or a graph tensor."""
        return _read(self._skipped)

    def _build_state(self, variables: Sequence[Variable]) -> None:
        # A model that is being loaded has yet to get its factors from the file.
        if self._multipliers is not None and not self._from_config:
            self._multipliers.fill(variables)
        super()._build_state(variables)

    def apply(
        self,
        grads: Iterable[Gradient],
        trainable_variables: Iterable[Variable] | None = None,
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
        optimizer = self.inner_optimizer
        controls = [] if self._rates is None else [self._control()]
        if self._momenta is not None:
            controls.append(self._momenta)
            attribute = str(momenta.attribute_of(optimizer))
            optimizer = inner.twin(optimizer, {attribute: self._momentum})
        if self._multipliers is not None:
            self._multipliers.fill(trained_variables(self))
            optimizer = inner.with_rate_factors(optimizer, self._multipliers.factor)
        with tf.init_scope():
            for control in controls:
                control.check()
        updated = self._clipping.apply(optimizer, grads, variables)
        for control in controls:
            control.advance(updated)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Let the inner optimizer set the final weights, as it does with EMA."""
        super().finalize_variable_values(var_list)
        if self._rates is not None:
            self._reminders.after_fit(self._rates)

    def _loader(self, store: KerasStore) -> Callable[[], None]:
        load = super()._loader(store)
        for name, control in [("plan", self._rates), ("momentum_plan", self._momenta)]:
            if control is not None:
                try:
                    control.check(np.array(store[name]).tolist())
                except ValueError as error:
                    raise MisfitError(str(error)) from None

        def load_and_fill() -> None:
            load()
            if self.built and self._multipliers is not None and not self._from_config:
                self._multipliers.fill(trained_variables(self))

        return load_and_fill

    def deserialize(self, string_value: bytes) -> None:
        """For `tf.train.Checkpoint`: read what `serialize` wrote."""
        super().deserialize(string_value)
        # The limit can be read and set before `build`, so it must not wait for it.
        if (limit := self._ledger.waiting.pop("max_grad_norm", None)) is not None:
            self._clipping.later_limit.assign(limit)

    def get_config(self) -> Config:
        """Return the constructor's arguments. Later swaps are state, not config."""
        setting = self._first_setting()
        return {
            "name": self.name,
            "inner_optimizer": serialized(self.inner_optimizer),
            "scheduler": serialized(setting.scheduler),
            "scheduler_period": setting.period,
            "max_grad_norm": self.max_grad_norm,
            "momentum": serialized(setting.momentum),
            "rate_multipliers": self._multipliers and self._multipliers.get_config(),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        """Make an optimizer from the result of `get_config`."""
        objects = {
            key: keras.saving.deserialize_keras_object(config[key], custom_objects)
            for key in ("inner_optimizer", "scheduler", "momentum")
            if key in config
        }
        made = cls(**config | objects)
        made._from_config = True
        return made


def _needs_argument(name: str, example: str) -> ValueError:
    return ValueError(
        f"`{name}` can be replaced only if the constructor was given it, since steps "
        "and saved state must have room for it. Construct the ScheduledOptimizer "
        f"with `{name}={example}`."
    )


def stand_in_for(optimizer: ScheduledOptimizer, rate: float) -> ScheduledOptimizer:
    """Return a wrapper with the same settings, no state and no schedules."""
    copy = inner.fresh_copy(optimizer.inner_optimizer, rate)
    momentum = None if optimizer._momenta is None else optimizer.momentum
    factors = optimizer._multipliers
    made = ScheduledOptimizer(
        copy,
        max_grad_norm=optimizer.max_grad_norm,
        momentum=momentum,
        rate_multipliers=None if factors is None else factors.entries,
    )
    if factors is not None:
        made._factors.assign(optimizer._factors.numpy())
    return made


def has_own_momentum(optimizer: Optimizer) -> bool:
    """Whether this is a wrapper that was given a `momentum`."""
    return isinstance(optimizer, ScheduledOptimizer) and optimizer._momenta is not None


def rate_control_of(optimizer: Optimizer) -> RateControl | None:
    """Return what drives the rate, if this is a wrapper whose rate can be set."""
    return optimizer._rates if isinstance(optimizer, ScheduledOptimizer) else None


def _read(variable: keras.Variable) -> float | tf.Tensor:
    value = tf.convert_to_tensor(variable)
    return value.numpy().item() if tf.executing_eagerly() else value
