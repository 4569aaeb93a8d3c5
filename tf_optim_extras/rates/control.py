"""The rate of the next update: schedule, plateau cuts and manual changes.

This is the one way in which a traced step changes a rate, for the wrapper and for
`OneCycleScheduler`. The rate lives in the optimizer's own variable. After each update,
`advance` writes the next one there. Everything that it reads is a variable, so the
eager methods act on steps that are already traced. A second control drives the
momentum in the same way.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks, _internals
from tf_optim_extras.rates.plateau import Plateau, ReduceOnPlateau, warmup_length
from tf_optim_extras.rates.schedules.base import check_schedule, rates_at
from tf_optim_extras.rates.tables import (
    RateTable,
    StoredSchedule,
    constant_from,
    tabulate,
)

Scheduler: TypeAlias = LearningRateSchedule | ReduceOnPlateau
_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class Plan(NamedTuple):
    """Where the scheduler stands. The order is part of the saved format.

    The fields share one float64 vector, which counts exactly to 2**53, because
    each further variable adds to the cost of calling a compiled step.
    """

    #: Updates since the scheduler was set.
    position: float | tf.Tensor = 0.0
    #: The schedule runs while `position` is below `end`.
    end: float | tf.Tensor = 0.0
    #: The schedule's step whose rate stays afterwards.
    last: float | tf.Tensor = 0.0
    #: 1 if the rates come from the table, 0 if from the constructor's schedule.
    tabled: float | tf.Tensor = 1.0
    #: The product of the cuts made while the schedule runs.
    cuts: float | tf.Tensor = 1.0
    min_lr: float | tf.Tensor = 0.0
    #: The `position` at which the rate was last set by hand.
    set_at: float | tf.Tensor = -1.0
    #: The rate from before the scheduler was set.
    rate_before: float | tf.Tensor = 0.0


class Setting(NamedTuple):
    """The arguments of `set_scheduler`, checked."""

    scheduler: Scheduler | None
    period: int | None
    momentum: LearningRateSchedule | float | None


def checked(
    scheduler: object, period: int | None, momentum: LearningRateSchedule | float | None
) -> Setting:
    """Return a scheduler, its period and its momentum, or raise."""
    _checks.not_legacy("scheduler", scheduler)
    if not isinstance(scheduler, Scheduler | None):
        raise TypeError(
            "`scheduler` must be a Keras learning-rate schedule, a plateau rule such "
            "as `ReduceOnPlateau()`, or None. For a constant rate call `set_lr`. "
            f"Received: scheduler={scheduler!r}"
        )
    if momentum is not None:
        momentum = check_schedule("momentum", momentum)
    if isinstance(momentum, float):
        _checks.real("momentum", momentum, below=1)
    if period is not None:
        period = _checks.integer("scheduler_period", period)
        if scheduler is None and not isinstance(momentum, LearningRateSchedule):
            raise ValueError(
                f"`scheduler_period={period}` has no effect without a `scheduler`. "
                "Pass both or neither."
            )
    return Setting(scheduler, period, momentum)


def schedule_of(scheduler: Scheduler | float | None) -> LearningRateSchedule | None:
    """Return the part of a scheduler that is a function of the step."""
    if isinstance(scheduler, float):
        return None
    return scheduler.schedule if isinstance(scheduler, ReduceOnPlateau) else scheduler


class RateControl:
    """Drives `rate`. The other variables are its state, which the owner saves.

    `schedule` is the constructor's, the only one that runs as code. The control of
    a momentum has no `plateau`.
    """

    def __init__(
        self,
        rate: keras.Variable,
        plan: keras.Variable,
        plateau: keras.Variable | None,
        table: RateTable,
        schedule: LearningRateSchedule | None,
    ) -> None:
        self.rate = rate
        self._plan, self._plateau, self._table = plan, plateau, table
        self._schedule = schedule
        #: The constructor's scheduler and the latest, each with its `_fingerprint`.
        self._known: dict[bool, tuple[tuple[float, ...], Scheduler | float | None]] = {}

    def advance(self, updated: tf.Tensor) -> None:
        """Move on by one update, if `updated` is true."""
        plan = Plan(*tf.unstack(tf.convert_to_tensor(self._plan)))
        running = (plan.position < plan.end) & updated
        increment = tf.constant(np.eye(len(plan))[0]) * tf.cast(updated, tf.float64)
        rate = tf.cast(self._scheduled(plan, plan.position + 1), self.rate.dtype)
        self.rate.value.assign(
            tf.where(running, rate, self.rate.value), read_value=False
        )
        self._plan.value.assign_add(increment, read_value=False)

    def _scheduled(self, plan: Plan, position: tf.Tensor) -> tf.Tensor:
        """The schedule's rate at `position`, after the cuts so far."""
        step = tf.minimum(position, plan.last)
        # The source that is not in use is asked for step 0, which each one has.
        row = step * plan.tabled
        rate = tf.gather(tf.convert_to_tensor(self._table), tf.cast(row, tf.int64))
        if self._schedule is not None:
            coded = rates_at(self._schedule, tf.cast(step - row, tf.int64))
            rate = tf.where(plan.tabled > 0, rate, coded)
        return tf.maximum(rate * plan.cuts, tf.minimum(rate, plan.min_lr))

    def _scheduled_now(self, plan: Plan, position: float) -> float:
        tensors = Plan(*tf.unstack(tf.constant(plan, tf.float64)))
        return float(self._scheduled(tensors, tf.constant(position, tf.float64)))

    def check(self, values: Sequence[float] | None = None) -> Plan:
        """Return the plan, or raise if it was saved with a schedule we lack."""
        plan = Plan(*map(float, self._plan.numpy() if values is None else values))
        if self._schedule is None and not plan.tabled and plan.position < plan.end:
            raise ValueError(
                "The saved state is partway through the schedule that its "
                "ScheduledOptimizer was constructed with, but this one has none. "
                f"Construct it with the same `{self._argument}`."
            )
        return plan

    @property
    def _argument(self) -> str:
        return "momentum" if self._plateau is None else "scheduler"

    def _write(self, plan: Plan, rate: float, plateau: Plateau | None = None) -> None:
        self._plan.assign(np.array(plan, np.float64))
        self.rate.assign(tf.constant(rate, self.rate.dtype))
        if plateau is not None and self._plateau is not None:
            self._plateau.assign(np.array(plateau, np.float64))

    def begin(self, scheduler: Scheduler | float | None, period: int | None) -> None:
        """Start the constructor's scheduler."""
        self._starter(scheduler, period, float(self.rate.numpy()), tabled=False)()

    def swapper(
        self, scheduler: Scheduler | float | None, period: int | None
    ) -> Callable[[], None]:
        """Check a scheduler, and return the call that swaps it in, as data."""
        plan, rate = self.check(), float(self.rate.numpy())
        if plan.position < plan.end and plan.set_at != plan.position:
            # The variable holds a rate that was never applied. Go back to the last.
            rate = plan.rate_before
            if plan.position > 0:
                rate = self._scheduled_now(plan, plan.position - 1)
        return self._starter(scheduler, period, rate, tabled=True)

    def _starter(
        self,
        scheduler: Scheduler | float | None,
        period: int | None,
        rate: float,
        tabled: bool,
    ) -> Callable[[], None]:
        lifetime = math.inf if period is None else period
        plan, plateau, rates = Plan(rate_before=rate), Plateau(), np.zeros(1)
        schedule, rest = schedule_of(scheduler), math.inf
        if isinstance(scheduler, float):
            rate = scheduler
        if isinstance(scheduler, ReduceOnPlateau):
            plan = plan._replace(min_lr=scheduler.min_lr)
            plateau = Plateau.of(scheduler, lifetime)
            rest = warmup_length(scheduler)
        if tabled and period is None:
            rest = constant_from(schedule)
            if schedule is scheduler:
                lifetime, rest = rest + 1, math.inf
        if schedule is not None and lifetime > 0:
            end, last = min(lifetime, rest), min(lifetime - 1, rest)
            if tabled and last == math.inf:
                raise ValueError(
                    f"{type(schedule).__name__} has no known end, so as a "
                    f"`{self._argument}` set after construction it needs a "
                    "`scheduler_period`: traced graphs and checkpoints cannot take in "
                    "new code, so its values are stored as a table. Give the number of "
                    "updates that it should last, or pass it to the constructor."
                )
            count = int(last) + 1 if tabled else 1
            rates = tabulate(schedule, count, is_momentum=self._plateau is None)
            plan = plan._replace(end=end, last=last, tabled=float(tabled))
            rate = float(rates[0])

        def start() -> None:
            self._table.assign(rates)
            self._write(plan, rate, plateau)
            self._known[tabled] = _fingerprint(plan, plateau, rates), scheduler

        return start

    def follow(self, rates: np.ndarray) -> None:
        """Follow a table for good, from its first rate. Its last one is held."""
        self._table.assign(rates)
        self._write(Plan(end=math.inf, last=len(rates) - 1), rates[0])

    def seek(self, position: int, rate: float) -> None:
        """Go to a position at which the schedule has this rate."""
        self._write(self.check()._replace(position=position), rate)

    def follows_schedule(self) -> bool:
        """Whether a schedule will overwrite the rate after the next update."""
        plan = self.check()
        return plan.position < plan.end

    def progress(self) -> tuple[int, float] | None:
        """Return the scheduler's position and period, if one is running."""
        plan, plateau = self.check(), self.active_plateau()
        if plateau is None and plan.position >= plan.end:
            return None
        return int(plan.position), plan.end if plateau is None else plateau.end

    def scheduler(self) -> Scheduler | None:
        """Return the running scheduler, or its equal if that came from a file."""
        if self.progress() is None:
            return None
        plan, plateau, rates = self.check(), self.active_plateau(), self._table.numpy()
        present = _fingerprint(plan, plateau or Plateau(), rates)
        for fingerprint, scheduler in reversed(self._known.values()):
            if fingerprint == present:
                return scheduler
        schedule = self._schedule
        if plan.tabled:
            schedule = StoredSchedule(rates) if plan.end else None
        return schedule if plateau is None else plateau.rule(plan.min_lr, schedule)

    def set_rate(self, rate: float) -> None:
        """Set the next update's rate by hand."""
        plan = self.check()
        self._write(plan._replace(set_at=plan.position), rate)

    def active_plateau(self) -> Plateau | None:
        """Return the plateau rule's state, if it has not expired."""
        if self._plateau is None:
            return None
        plateau = Plateau(*map(float, self._plateau.numpy()))
        return plateau if self.check().position < plateau.end else None

    def observe(self, metric: float, auto_mode: str) -> None:
        """Give a metric to the plateau rule, and cut the rate if it says so."""
        plan, plateau = self.check(), self.active_plateau()
        if plateau is None or plan.position < plateau.start:
            return
        plateau, cut = plateau.observe(metric, auto_mode)
        stored = self.rate.numpy()
        rate = float(stored)
        if cut and plan.position < plan.end:
            # Cut even where the schedule is at its floor now: it may rise again.
            plan = plan._replace(cuts=plan.cuts * plateau.factor)
            plateau = plateau.after_cut()
            if plan.set_at != plan.position:
                rate = self._scheduled_now(plan, plan.position)
        elif cut and stored > np.asarray(plan.min_lr, stored.dtype):
            rate = max(rate * plateau.factor, plan.min_lr)
            plateau = plateau.after_cut()
        self._write(plan, rate, plateau)


class Reminders:
    """Warns once of a plateau rule or a callback that has no effect on the rate."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._got_metric, self._epochs_without = False, 0

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _checks.warn(message)

    def note_metric(self) -> None:
        """Record that `update` was given a metric."""
        self._got_metric = True

    def after_fit(self, rates: RateControl) -> None:
        """Warn if a plateau rule has gone through epochs with no metric."""
        fit = _internals.running_fit()
        if "epoch" not in fit:
            return
        epochs = fit["epoch"] + 1 - fit["initial_epoch"]
        rule = rates.active_plateau()
        waits = rule is not None and rates.check().position >= rule.start
        starved = waits and not self._got_metric
        self._epochs_without = self._epochs_without + epochs if starved else 0
        self._got_metric = False
        # After a single epoch, the caller may be about to call `update`.
        if self._epochs_without > 1:
            self._say(
                "The plateau rule of ScheduledOptimizer got no metric during `fit`, so "
                "it could not cut the rate. Pass `callbacks=[PlateauMonitor()]` to "
                "`fit`, or call `optimizer.update(metric)` after each epoch."
            )

    def after_assignment(self, rates: RateControl) -> None:
        """Warn if one of Keras's callbacks has set a rate that will not last."""
        callback = _internals.calling_callback()
        if isinstance(callback, _SETTERS) and rates.follows_schedule():
            name = type(callback).__name__
            self._say(
                f"{name} set the rate, but the running schedule of ScheduledOptimizer "
                "overwrites it after one update. For cuts on top of a schedule, use "
                "`ReduceOnPlateau(schedule=...)` as the scheduler, with the callback "
                "`PlateauMonitor`. Otherwise drop the callback or the schedule."
            )


def _fingerprint(plan: Plan, plateau: Plateau, rates: np.ndarray) -> tuple[float, ...]:
    """Return what tells one scheduler's state from another's, at any position."""
    fixed = plan.end, plan.tabled, plan.min_lr
    return *fixed, *plateau.settings, hash(rates.tobytes())
