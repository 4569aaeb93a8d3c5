"""The rate of the next update: schedule, plateau cuts and manual changes.

The rate lives in the inner optimizer's own variable. After each update,
`advance` writes the next one there. Everything that it reads is a variable, so
the eager methods act on steps that are already traced. A second control drives
the momentum in the same way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras.optimizers.scheduled.plateau import (
    Plateau,
    ReduceOnPlateau,
    warmup_length,
)
from tf_optim_extras.optimizers.scheduled.rate_table import (
    RateTable,
    StoredSchedule,
    tabulate,
)
from tf_optim_extras.schedules.base import check_schedule
from tf_optim_extras.schedules.length import constant_from
from tf_optim_extras.schedules.tabulation import rates_at

Scheduler: TypeAlias = LearningRateSchedule | ReduceOnPlateau


class Plan(NamedTuple):
    """Where the scheduler stands. The order is part of the saved format.

    The fields share one float64 vector, which counts exactly to 2**53, because
    each further variable adds to the cost of calling a compiled step.
    """

    #: Updates since the scheduler was set.
    position: Any = 0.0
    #: The schedule runs while `position` is below `end`.
    end: Any = 0.0
    #: The schedule's step whose rate stays afterwards.
    last: Any = 0.0
    #: 1 if the rates come from the table, 0 if from the constructor's schedule.
    tabled: Any = 1.0
    #: The product of the cuts made while the schedule runs.
    cuts: Any = 1.0
    min_lr: Any = 0.0
    #: The `position` at which the rate was last set by hand.
    set_at: Any = -1.0
    #: The rate from before the scheduler was set.
    rate_before: Any = 0.0


class Setting(NamedTuple):
    """The arguments of `set_scheduler`, checked."""

    scheduler: Scheduler | None
    period: int | None
    momentum: LearningRateSchedule | float | None


def checked(scheduler: Any, period: Any, momentum: Any) -> Setting:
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


def schedule_of(scheduler: Any) -> LearningRateSchedule | None:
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
        self._known: dict[bool, tuple[Any, Any]] = {}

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

    def _scheduled(self, plan: Plan, position: Any) -> tf.Tensor:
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

    def begin(self, scheduler: Any, period: int | None) -> None:
        """Start the constructor's scheduler."""
        self._starter(scheduler, period, float(self.rate.numpy()), tabled=False)()

    def swapper(self, scheduler: Any, period: int | None) -> Callable[[], None]:
        """Check a scheduler, and return the call that swaps it in, as data."""
        plan, rate = self.check(), float(self.rate.numpy())
        if plan.position < plan.end and plan.set_at != plan.position:
            # The variable holds a rate that was never applied. Go back to the last.
            rate = plan.rate_before
            if plan.position > 0:
                rate = self._scheduled_now(plan, plan.position - 1)
        return self._starter(scheduler, period, rate, tabled=True)

    def _starter(
        self, scheduler: Any, period: int | None, rate: float, tabled: bool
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


def _fingerprint(plan: Plan, plateau: Plateau, rates: np.ndarray) -> tuple[Any, ...]:
    """Return what tells one scheduler's state from another's, at any position."""
    fixed = plan.end, plan.tabled, plan.min_lr
    return *fixed, *plateau.settings, hash(rates.tobytes())
