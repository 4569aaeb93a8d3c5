"""The Transformer's schedule (Vaswani et al. 2017, arXiv:1706.03762)."""

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.rates.schedules.base import Schedule, float64


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class InverseSqrtDecay(Schedule):
    """A linear rise from 0, then a fall with the inverse square root of the step.

    At step t, with W = `warmup_steps`:

        rate = maximal * min(t / W, sqrt(W / t))

    Args:
        maximal_learning_rate: The rate at step `warmup_steps`. The Transformer's
            is `(width * warmup_steps) ** -0.5`.
        warmup_steps: The length of the rise, at least 1.

    Example:
        >>> schedule = toe.InverseSqrtDecay(1.0, warmup_steps=4)
        >>> schedule([0, 2, 4, 16, 64]).numpy().tolist()
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """

    def __init__(self, maximal_learning_rate: float, warmup_steps: int) -> None:
        self.maximal_learning_rate = _checks.real(
            "maximal_learning_rate", maximal_learning_rate, above=0
        )
        self.warmup_steps = _checks.integer("warmup_steps", warmup_steps, at_least=1)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        progress, one = float64(step) / float64(self.warmup_steps), float64(1.0)
        shape = tf.minimum(progress, one) / tf.sqrt(tf.maximum(progress, one))
        return self.maximal_learning_rate * shape

    def get_config(self) -> Config:
        """Return the constructor's arguments."""
        return {
            "maximal_learning_rate": self.maximal_learning_rate,
            "warmup_steps": self.warmup_steps,
        }
