"""Rprop in the drivers: it retreats into the loss's domain, and knows when to ask.

Its steps say only that it can do no more. The test of a minimum says the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras._types import Optimizer, Variable
from tf_optim_extras.problem.bounds import constrained, has_other_constraint
from tf_optim_extras.problem.objective import LossInfo
from tf_optim_extras.rprop.rule import FLIPPED
from tf_optim_extras.tensors import Evaluation, dot, epsilon, without
from tf_optim_extras.variables import Layout, backing

# Updates between two tests.
_PERIOD = 50
# At a minimum, steps hover up to this far above their floor.
_HOVER = 32
_DWARFED = 200


class RpropControl(NamedTuple):
    """A `gradient_step.StepControl`."""

    optimizer: Optimizer
    #: Gives a variable's step sizes and trends.
    slots: Callable[[Variable], tuple[tf.Variable, tf.Variable]]
    steps: list[tf.Variable]

    def retreat(self, layout: Layout, point: tf.Tensor, trial: tf.Tensor) -> tf.Tensor:
        """Halve the move, and all step sizes down to `step_min`."""
        for step in self.steps:
            step.assign(tf.maximum(step / 2, self.optimizer.step_min))
        halfway = point + (trial - point) / 2
        # Half of the last bit may round up again.
        return constrained(layout, tf.where(halfway == trial, point, halfway))

    def has_settled(
        self, layout: Layout, before: Evaluation, after: tf.Tensor, info: LossInfo
    ) -> tf.Tensor:
        """Whether the steps above their floor cannot change the loss beyond rounding.

        The gradient of `before` is the projected one.
        """
        optimizer, pairs = (
            self.optimizer,
            zip(layout.given, info.connected, strict=True),
        )
        slots = [self.slots(v) if is_used else (None, None) for v, is_used in pairs]
        steps, trends = map(layout.flatten, zip(*slots, strict=True))
        rate = tf.cast(optimizer.learning_rate, steps.dtype)
        rounding = _HOVER * layout.epsilon * tf.abs(after)
        lost = (steps * rate <= rounding) & (steps < optimizer.step_max) & (rate > 0)
        resting = lost | (steps <= _HOVER * optimizer.step_min)
        # Beside an unknown in huge units, even the longest step is too short.
        longest = optimizer.step_max * rate
        resting |= (_DWARFED * longest < tf.abs(after)) & (rate > 0)
        if any(map(has_other_constraint, layout.given)):
            flags = [
                tf.fill(v.shape, float(has_other_constraint(v))) for v in layout.given
            ]
            held = (layout.flatten(flags) > 0) & (
                tf.abs(after - before.point) <= rounding
            )
            resting |= held & (trends != FLIPPED) & (rate > 0)
        gain = dot(
            tf.abs(before.gradient), without(resting, steps * tf.maximum(rate, 1))
        )
        precision = max(layout.epsilon, epsilon(info.dtype))
        due = backing(optimizer.iterations) % _PERIOD == 0
        return due & (gain <= precision * tf.abs(before.value))
