"""Schedules made of other schedules."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Self

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, Nest
from tf_optim_extras.rates.schedules.base import (
    Schedule,
    check_schedule,
    evaluate,
    float64,
    serialized,
)


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class LinearWarmup(Schedule):
    """A linear ramp in front of any schedule.

    The rate reaches `schedule(0)` at step `warmup_steps`, and from there on is
    `schedule(step - warmup_steps)`.

    Args:
        schedule: A constant rate or any Keras schedule.
        warmup_steps: The length of the ramp. With 0 there is none.
        initial_learning_rate: The rate at step 0.

    Example:
        >>> schedule = toe.LinearWarmup(1.0, warmup_steps=4)
        >>> schedule([0, 1, 4, 100]).numpy().tolist()
        [0.0, 0.25, 1.0, 1.0]
    """

    def __init__(
        self,
        schedule: float | LearningRateSchedule,
        warmup_steps: int,
        initial_learning_rate: float = 0.0,
    ) -> None:
        self.schedule = check_schedule("schedule", schedule)
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps)
        self.initial_learning_rate = _checks.real(
            "initial_learning_rate", initial_learning_rate, at_least=0
        )

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        # During the ramp this is schedule(0), the rate that the ramp aims at.
        rate = evaluate(self.schedule, _since(step, self.warmup_steps))
        if not self.warmup_steps:
            return rate
        done, total = float64(step), float64(self.warmup_steps)
        ramp = (rate * done + self.initial_learning_rate * (total - done)) / total
        return tf.where(done < total, ramp, rate)

    def get_config(self) -> Config:
        """Return the constructor's arguments in a form that Keras can save."""
        return {
            "schedule": serialized(self.schedule),
            "warmup_steps": self.warmup_steps,
            "initial_learning_rate": self.initial_learning_rate,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Rebuild a schedule from the result of `get_config`."""
        schedule = keras.saving.deserialize_keras_object(config["schedule"])
        return cls(**{**config, "schedule": schedule})


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class SequentialSchedule(Schedule):
    """Several schedules, one after another, each from its own step 0.

    Args:
        schedules: The parts, each a constant rate or any Keras schedule.
        boundaries: The increasing steps at which the second and later parts
            start, so one fewer than `schedules`. The last part never ends.

    Example:
        >>> schedule = toe.SequentialSchedule([1.0, toe.LinearWarmup(0.5, 2)], [3])
        >>> schedule([2, 3, 4, 5]).numpy().tolist()
        [1.0, 0.0, 0.25, 0.5]
    """

    def __init__(
        self,
        schedules: Sequence[float | LearningRateSchedule],
        boundaries: Sequence[int],
    ) -> None:
        self.schedules = [
            check_schedule(f"schedules[{i}]", part)
            for i, part in enumerate(_as_list("schedules", schedules))
        ]
        self.boundaries = [
            _checks.integer(f"boundaries[{i}]", boundary, at_least=1)
            for i, boundary in enumerate(_as_list("boundaries", boundaries))
        ]
        if len(self.schedules) != len(self.boundaries) + 1:
            raise ValueError(
                "`schedules` must have one more entry than `boundaries`, which holds "
                "the first step of every part but the first. Received: "
                f"{len(self.schedules)} schedules and {len(self.boundaries)} boundaries"
            )
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(
                "`boundaries` must increase: they count from the start of training, "
                f"and are not lengths. Received: boundaries={self.boundaries}"
            )

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        # All parts are evaluated, so each is held within its own range of steps.
        starts = [0, *self.boundaries]
        rate = evaluate(self.schedules[-1], _since(step, starts[-1]))
        for i, end in reversed(list(enumerate(self.boundaries))):
            before_end = step < end
            own = tf.where(before_end, _since(step, starts[i]), tf.zeros_like(step))
            rate = tf.where(before_end, evaluate(self.schedules[i], own), rate)
        return rate

    def get_config(self) -> Config:
        """Return the constructor's arguments in a form that Keras can save."""
        return {
            "schedules": list(map(serialized, self.schedules)),
            "boundaries": list(self.boundaries),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Rebuild a schedule from the result of `get_config`."""
        schedules = keras.saving.deserialize_keras_object(config["schedules"])
        return cls(**{**config, "schedules": schedules})


def _since(step: tf.Tensor, start: int) -> tf.Tensor:
    return tf.maximum(step - start, tf.zeros([], step.dtype))


def _as_list(name: str, value: object) -> list[Nest]:
    scalar = getattr(value, "ndim", None) == 0
    unordered = isinstance(value, str | Mapping | Set)
    if scalar or unordered or not isinstance(value, Iterable):
        raise TypeError(f"`{name}` must be a list. Received: {name}={value!r}")
    return list(value)
