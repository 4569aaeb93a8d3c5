"""The rate of the next update: schedule, plateau cuts and manual changes.

The rate lives in the inner optimizer's own variable. After each update,
`advance` writes the next one there. Everything that it reads is a variable, so
the eager methods act on steps that are already traced.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras.optimizers.plateau import Plateau, ReduceOnPlateau, warmup_length
from tf_optim_extras.optimizers.rate_table import RateTable, rate_at, tabulate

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


def checked(scheduler: Any, period: Any) -> tuple[Scheduler | None, int | None]:
    """Return a scheduler and its period, or raise."""
    _checks.not_legacy("scheduler", scheduler)
    if not isinstance(scheduler, Scheduler | None):
        raise TypeError(
            "`scheduler` must be a Keras learning-rate schedule, a plateau rule such "
            "as `ReduceOnPlateau()`, or None. For a constant rate call `set_lr`. "
            f"Received: scheduler={scheduler!r}"
        )
    if period is not None:
        period = _checks.integer("scheduler_period", period)
        if scheduler is None:
            raise ValueError(
                f"`scheduler_period={period}` has no effect without a `scheduler`. "
                "Pass both or neither."
            )
    return scheduler, period


def schedule_of(scheduler: Scheduler | None) -> LearningRateSchedule | None:
    """Return the part of a scheduler that is a function of the step."""
    return scheduler.schedule if isinstance(scheduler, ReduceOnPlateau) else scheduler


class RateControl:
    """Drives `rate`. The other variables are its state, which the owner saves.

    `schedule` is the constructor's, the only one that runs as code.
    """

    def __init__(
        self,
        rate: keras.Variable,
        plan: keras.Variable,
        plateau: keras.Variable,
        table: RateTable,
        schedule: LearningRateSchedule | None,
    ) -> None:
        self.rate = rate
        self._plan, self._plateau, self._table = plan, plateau, table
        self._schedule = schedule

    def advance(self, updated: tf.Tensor | None = None) -> None:
        """Move on by one update, unless `updated` is given and false."""
        plan = Plan(*tf.unstack(tf.convert_to_tensor(self._plan)))
        running = plan.position < plan.end
        increment = tf.constant(np.eye(len(plan))[0])
        if updated is not None:
            running &= updated
            increment *= tf.cast(updated, tf.float64)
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
            coded = rate_at(self._schedule, tf.cast(step - row, tf.int64))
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
                "Construct it with the same `scheduler`."
            )
        return plan

    def _write(self, plan: Plan, rate: float, plateau: Plateau | None = None) -> None:
        self._plan.assign(np.array(plan, np.float64))
        self.rate.assign(tf.constant(rate, self.rate.dtype))
        if plateau is not None:
            self._plateau.assign(np.array(plateau, np.float64))

    def begin(self, scheduler: Scheduler | None, period: int | None) -> None:
        """Start the constructor's scheduler."""
        self._start(scheduler, period, float(self.rate.numpy()), tabled=False)

    def swap(self, scheduler: Scheduler | None, period: int | None) -> None:
        """Drop the present scheduler, and start one whose rates become data."""
        plan, rate = self.check(), float(self.rate.numpy())
        if plan.position < plan.end and plan.set_at != plan.position:
            # The variable holds a rate that was never applied. Go back to the last.
            rate = plan.rate_before
            if plan.position > 0:
                rate = self._scheduled_now(plan, plan.position - 1)
        self._start(scheduler, period, rate, tabled=True)

    def _start(
        self, scheduler: Scheduler | None, period: int | None, rate: float, tabled: bool
    ) -> None:
        lifetime = math.inf if period is None else period
        plan, plateau, rates = Plan(rate_before=rate), Plateau(), np.zeros(1)
        constant_from = math.inf
        if isinstance(scheduler, ReduceOnPlateau):
            plan = plan._replace(min_lr=scheduler.min_lr)
            plateau = Plateau.of(scheduler, lifetime)
            constant_from = warmup_length(scheduler)
        schedule = schedule_of(scheduler)
        if schedule is not None and lifetime > 0:
            end, last = min(lifetime, constant_from), min(lifetime - 1, constant_from)
            if tabled and last == math.inf:
                raise ValueError(
                    "A schedule set after construction needs a `scheduler_period`: "
                    "traced graphs and checkpoints cannot take in new code, so its "
                    "rates are stored as a table. Give the number of updates that it "
                    "should last, or pass an endless schedule to the constructor."
                )
            rates = tabulate(schedule, int(last) + 1 if tabled else 1)
            plan = plan._replace(end=end, last=last, tabled=float(tabled))
            rate = float(rates[0])
        self._table.assign(rates)
        self._write(plan, rate, plateau)

    def set_rate(self, rate: float) -> None:
        """Set the next update's rate by hand."""
        plan = self.check()
        self._write(plan._replace(set_at=plan.position), rate)

    def active_plateau(self) -> Plateau | None:
        """Return the plateau rule's state, if it has not expired."""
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
