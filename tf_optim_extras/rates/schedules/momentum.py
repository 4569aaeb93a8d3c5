"""Momentum that falls as a cycle's rate rises (Smith 2018, arXiv:1803.09820)."""

from typing import Self

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.rates.schedules.base import Schedule, check_order, serialized


class Cycle(Schedule):
    """A schedule that a momentum can mirror."""

    def _height(self, step: tf.Tensor) -> tf.Tensor:
        """Return how far each step is up the cycle: 0 at the start, 1 at the peak."""
        raise NotImplementedError


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class CycleMomentum(Schedule):
    """What the `momentum` method of a cycle returns."""

    def __init__(self, cycle: Cycle, base_momentum: float, max_momentum: float) -> None:
        low = _checks.real("base_momentum", base_momentum, at_least=0, below=1)
        high = _checks.real("max_momentum", max_momentum, at_least=0, below=1)
        check_order("base_momentum", low, "max_momentum", high)
        self.cycle, self.base_momentum, self.max_momentum = cycle, low, high

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        span = self.max_momentum - self.base_momentum
        return self.max_momentum - span * self.cycle._height(step)

    def get_config(self) -> Config:
        """Return the constructor's arguments in a form that Keras can save."""
        return {
            "cycle": serialized(self.cycle),
            "base_momentum": self.base_momentum,
            "max_momentum": self.max_momentum,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Rebuild a schedule from the result of `get_config`."""
        cycle = keras.saving.deserialize_keras_object(config["cycle"])
        return cls(**{**config, "cycle": cycle})
