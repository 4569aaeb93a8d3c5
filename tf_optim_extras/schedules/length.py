"""How long a schedule lasts, for those that come to rest."""

import math
from typing import Any

from keras.optimizers import schedules

from tf_optim_extras.schedules.composite import LinearWarmup, SequentialSchedule
from tf_optim_extras.schedules.momentum import CycleMomentum
from tf_optim_extras.schedules.one_cycle import OneCycleLearningRate


def constant_from(schedule: Any) -> float:
    """Return a step from which the value no longer changes, or infinity."""
    # A subclass may compute anything, so only these very classes are known.
    kind = type(schedule)
    if kind is float:
        return 0
    if kind is OneCycleLearningRate:
        return schedule.total_steps - 1
    if kind is CycleMomentum:
        return constant_from(schedule.cycle)
    if kind is LinearWarmup:
        return schedule.warmup_steps + constant_from(schedule.schedule)
    if kind is SequentialSchedule:
        return [0, *schedule.boundaries][-1] + constant_from(schedule.schedules[-1])
    if kind is schedules.CosineDecay:
        warmup = 0 if schedule.warmup_target is None else schedule.warmup_steps
        return math.ceil(warmup + schedule.decay_steps)
    if kind is schedules.PolynomialDecay and not schedule.cycle:
        return math.ceil(schedule.decay_steps)
    if kind is schedules.PiecewiseConstantDecay and len(schedule.boundaries):
        return math.floor(schedule.boundaries[-1]) + 1
    return math.inf
