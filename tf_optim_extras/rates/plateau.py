"""Plateau rules: the settings that users give, and the decision to cut the rate."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, Nest
from tf_optim_extras.rates.schedules.base import serialized
from tf_optim_extras.rates.schedules.composite import LinearWarmup

#: The sign of an improvement. "auto" leaves it to each metric.
DIRECTIONS = {"auto": 0.0, "min": -1.0, "max": 1.0}


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class ReduceOnPlateau:
    """Cuts a `ScheduledOptimizer`'s rate when a metric stops improving.

    It decides as `keras.callbacks.ReduceLROnPlateau` does, but it can sit on
    top of a schedule, and its counters and cuts are saved with the optimizer.
    A NaN metric is no improvement. Metrics arrive through `PlateauMonitor` or
    `ScheduledOptimizer.update`. The rule holds only settings, which the
    optimizer copies, so one rule can serve several optimizers.

    Args:
        factor: what each cut multiplies the rate by, between 0 and 1.
        patience: the number of metrics in a row without improvement that
            bring a cut.
        min_delta: an improvement beats the best metric by more than this.
        mode: `"min"` if lower is better, `"max"` if higher is. `"auto"`
            follows the metric that `PlateauMonitor` watches, and is `"min"`
            for a bare `update`.
        cooldown: the number of metrics after a cut before counting resumes.
        min_lr: cuts never take the rate below this. A schedule itself may.
        schedule: a Keras schedule whose rates the cuts multiply. With `None`
            they multiply the optimizer's constant rate.
        threshold_mode: `"abs"`, or `"rel"` to take `min_delta` as a fraction of
            the best metric's size, which suits a loss of any scale.

    Example:

    >>> rule = toe.ReduceOnPlateau(factor=0.5, patience=2)
    >>> optimizer = toe.ScheduledOptimizer(keras.optimizers.SGD(1.0), rule)
    >>> for val_loss in [0.9, 0.7, 0.8, 0.75]:
    ...     optimizer.update(val_loss)
    >>> optimizer.get_lr()
    0.5
    """

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 1e-4,
        mode: str = "auto",
        cooldown: int = 0,
        min_lr: float = 0.0,
        schedule: LearningRateSchedule | None = None,
        *,
        threshold_mode: str = "abs",
    ) -> None:
        self.factor = _checks.real("factor", factor, above=0, below=1)
        self.patience = _checks.integer("patience", patience)
        self.min_delta = _checks.real("min_delta", min_delta, at_least=0)
        self.mode = _checks.choice("mode", mode, tuple(DIRECTIONS))
        self.cooldown = _checks.integer("cooldown", cooldown)
        self.min_lr = _checks.real("min_lr", min_lr, at_least=0)
        self.threshold_mode = _checks.choice(
            "threshold_mode", threshold_mode, ("abs", "rel")
        )
        _checks.not_legacy("schedule", schedule)
        if not isinstance(schedule, LearningRateSchedule | None):
            raise TypeError(
                "`schedule` must be a Keras learning-rate schedule or None. Give a "
                f"constant rate to the inner optimizer. Received: schedule={schedule!r}"
            )
        self.schedule = schedule

    def get_config(self) -> Config:
        """Return the constructor's arguments, ready for JSON."""
        return {
            "factor": self.factor,
            "patience": self.patience,
            "min_delta": self.min_delta,
            "mode": self.mode,
            "cooldown": self.cooldown,
            "min_lr": self.min_lr,
            "schedule": serialized(self.schedule),
            "threshold_mode": self.threshold_mode,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Make a rule from the result of `get_config`."""
        if config.get("schedule") is not None:
            schedule = keras.saving.deserialize_keras_object(config["schedule"])
            config = config | {"schedule": schedule}
        return cls(**config)


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class WarmupReduceOnPlateau(ReduceOnPlateau):
    """A linear warm-up, then `ReduceOnPlateau` from the rate that it reached.

    Metrics that arrive before the warm-up ends are ignored.

    Args:
        maximal_learning_rate: the rate at the end of the warm-up.
        warmup_steps: the number of updates that the warm-up takes.
        initial_learning_rate: the rate of the first update.
        **plateau_args: `factor`, `patience`, `min_delta`, `mode`, `cooldown`,
            `min_lr` and `threshold_mode`, as for `ReduceOnPlateau`.

    Example:

    >>> rule = toe.WarmupReduceOnPlateau(1.0, warmup_steps=4, patience=2)
    >>> optimizer = toe.ScheduledOptimizer(keras.optimizers.SGD(), rule)
    >>> optimizer.apply([tf.constant(1.0)], [keras.Variable(0.0)])
    >>> optimizer.get_lr()
    0.25
    """

    def __init__(
        self,
        maximal_learning_rate: float,
        warmup_steps: int,
        initial_learning_rate: float = 0.0,
        **plateau_args: Nest,
    ) -> None:
        if "schedule" in plateau_args:
            raise ValueError(
                "WarmupReduceOnPlateau is its own schedule, and `schedule` would make "
                "two schedules at once. Use "
                "`ReduceOnPlateau(schedule=LinearWarmup(schedule, warmup_steps))`."
            )
        self.maximal_learning_rate = _checks.real(
            "maximal_learning_rate", maximal_learning_rate, above=0
        )
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps)
        self.initial_learning_rate = _checks.real(
            "initial_learning_rate", initial_learning_rate, at_least=0
        )
        warmup = LinearWarmup(
            self.maximal_learning_rate, self.warmup_steps, self.initial_learning_rate
        )
        super().__init__(schedule=warmup, **plateau_args)

    def get_config(self) -> Config:
        """Return the constructor's arguments, ready for JSON."""
        config = super().get_config()
        del config["schedule"]
        return {
            "maximal_learning_rate": self.maximal_learning_rate,
            "warmup_steps": self.warmup_steps,
            "initial_learning_rate": self.initial_learning_rate,
        } | config


def warmup_length(rule: ReduceOnPlateau) -> float:
    """The step from which a warm-up alone is constant. Otherwise infinity."""
    if type(rule.schedule) is LinearWarmup:
        config = rule.schedule.get_config()
        if isinstance(config["schedule"], int | float):
            return config["warmup_steps"]
    return math.inf


class Plateau(NamedTuple):
    """A rule's settings and counters. The order is part of the saved format."""

    #: The rule takes metrics from `start` until before `end`, in updates.
    start: float = 0.0
    end: float = 0.0
    factor: float = 1.0
    patience: float = 0.0
    #: Negative for a relative one.
    min_delta: float = 0.0
    mode: float = 0.0
    cooldown: float = 0.0
    #: The direction in which `best` is best: 0 until there is one.
    direction: float = 0.0
    best: float = 0.0
    wait: float = 0.0
    cooldown_left: float = 0.0

    @classmethod
    def of(cls, rule: ReduceOnPlateau, period: float) -> Self:
        """The state of a rule that has seen no metric."""
        start = rule.warmup_steps if isinstance(rule, WarmupReduceOnPlateau) else 0
        delta = -rule.min_delta if rule.threshold_mode == "rel" else rule.min_delta
        settings = (rule.factor, rule.patience, delta, DIRECTIONS[rule.mode])
        return cls(start, period, *settings, rule.cooldown)

    @property
    def settings(self) -> tuple[float, ...]:
        """The fields that no metric changes."""
        return self[: self._fields.index("direction")]

    def rule(self, min_lr: float, schedule: LearningRateSchedule) -> ReduceOnPlateau:
        """A rule with these settings."""
        make: Callable[..., ReduceOnPlateau]
        if self.start:
            ramp = schedule(self.start), int(self.start), schedule(0)
            make = functools.partial(WarmupReduceOnPlateau, *ramp)
        else:
            make = functools.partial(ReduceOnPlateau, schedule=schedule)
        return make(
            factor=self.factor,
            patience=int(self.patience),
            min_delta=abs(self.min_delta),
            mode={sign: mode for mode, sign in DIRECTIONS.items()}[self.mode],
            cooldown=int(self.cooldown),
            min_lr=min_lr,
            threshold_mode="rel" if self.min_delta < 0 else "abs",
        )

    def observe(self, metric: float, auto_mode: str) -> tuple[Self, bool]:
        """Return the state after one metric, and whether a cut is due."""
        direction = self.mode or DIRECTIONS[auto_mode]
        state = self
        if state.cooldown_left > 0:
            state = state._replace(cooldown_left=state.cooldown_left - 1, wait=0)
        if self._improves(metric, direction):
            return state._replace(direction=direction, best=metric, wait=0), False
        if state.cooldown_left > 0:
            return state, False
        return state._replace(wait=state.wait + 1), state.wait + 1 >= state.patience

    def after_cut(self) -> Self:
        """Start the cooldown."""
        return self._replace(cooldown_left=self.cooldown, wait=0)

    def _improves(self, metric: float, direction: float) -> bool:
        if math.isnan(metric):
            return False
        if direction != self.direction:
            return True
        if self.min_delta < 0 and math.isfinite(self.best):
            return direction * (metric - self.best) > abs(self.min_delta * self.best)
        # Keras compares in its own float type, which decides near-ties.
        margin = direction * metric - abs(self.min_delta)
        return bool(keras.ops.greater(margin, direction * self.best))
