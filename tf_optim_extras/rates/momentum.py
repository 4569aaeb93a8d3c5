"""A momentum that can change after tracing, for optimizers that expect a float."""

import numbers

import keras
import tensorflow as tf

from tf_optim_extras._types import Optimizer


class MomentumVariable(keras.Variable):
    """Stands in for an optimizer's `momentum` or `beta_1`.

    `SGD` and `RMSprop` ask in Python whether their momentum is 0, which a graph
    cannot answer. This says no: with a value of 0, their other path is right too.
    """

    #: How often its value has been asked for, and whether a training step has.
    reads, was_read = 0, False

    def __init__(self, value: float, dtype: str) -> None:
        start = tf.constant(value, dtype)
        super().__init__(start, trainable=False, autocast=False, name="momentum")

    def get(self) -> float:
        """Return the shortest decimal that rounds to it: 0.9, not 0.89999998."""
        return float(str(self.numpy()))

    @property
    def value(self) -> tf.Variable:
        """The variable behind it, through which all arithmetic goes."""
        self.reads += 1
        return super().value

    def __eq__(self, other: object) -> bool | tf.Tensor:
        return False if _is_zero(other) else super().__eq__(other)

    def __ne__(self, other: object) -> bool | tf.Tensor:
        return True if _is_zero(other) else super().__ne__(other)

    def __gt__(self, other: object) -> bool | tf.Tensor:
        return True if _is_zero(other) else super().__gt__(other)


def _is_zero(value: object) -> bool:
    return isinstance(value, numbers.Real) and value == 0


def attribute_of(optimizer: Optimizer) -> str | None:
    """Return the name of the optimizer's momentum, if it has one that may vary."""
    # This one undoes its last step with `beta_1`, which must therefore stay.
    if isinstance(optimizer, getattr(keras.optimizers, "ScheduleFreeAdamW", ())):
        return None
    names = [name for name in ("momentum", "beta_1") if name in vars(optimizer)]
    return names[0] if names else None


def obstacle(optimizer: Optimizer) -> str | None:
    """Return why the optimizer's momentum cannot vary, or None if it can."""
    name, attribute = type(optimizer).__name__, attribute_of(optimizer)
    if attribute is None:
        return f"{name} has no `momentum` or `beta_1` that can vary"
    if attribute == "momentum" and optimizer.momentum == 0:
        return (
            f"{name} has `momentum=0`, and so keeps no velocities. Construct it with "
            "`momentum=0.9`"
        )
    return None
