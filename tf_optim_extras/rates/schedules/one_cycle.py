"""The one-cycle policy (Smith and Topin, arXiv:1708.07120)."""

import math

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.rates.schedules.base import Schedule, float64
from tf_optim_extras.rates.schedules.momentum import Cycle, CycleMomentum


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class OneCycleLearningRate(Cycle):
    """One rise to a maximum, then a fall to far below the starting rate.

    The rates are those of `torch.optim.lr_scheduler.OneCycleLR`. From step
    `total_steps - 1` on, the last one is held. `momentum` gives the momentum
    that goes with them. In `fit`, `OneCycleScheduler` sets both and counts the steps.

    Args:
        maximal_learning_rate: The rate at the peak.
        total_steps: The number of updates in the whole run.
        pct_start: The fraction of the run spent rising, in [0, 1].
        anneal_strategy: The shape of each phase, `"cos"` or `"linear"`.
        div_factor: The first rate is `maximal_learning_rate / div_factor`.
        final_div_factor: The last rate is the first over `final_div_factor`.
        three_phase: Whether to fall back to the first rate as fast as the rate
            rose, and only then to the last.

    Example:
        >>> schedule = toe.OneCycleLearningRate(0.1, total_steps=100)
        >>> [f"{rate:.0e}" for rate in schedule([0, 29, 99, 500])]
        ['4e-03', '1e-01', '4e-07', '4e-07']
    """

    def __init__(
        self,
        maximal_learning_rate: float,
        total_steps: int,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        self.maximal_learning_rate = _checks.real(
            "maximal_learning_rate", maximal_learning_rate, above=0
        )
        self.total_steps = _checks.integer("total_steps", total_steps, at_least=1)
        self.pct_start = _checks.real("pct_start", pct_start, at_least=0, at_most=1)
        self.anneal_strategy = _checks.choice(
            "anneal_strategy", anneal_strategy, ("cos", "linear")
        )
        # These two bounds keep the first and last rates from passing the maximum.
        self.div_factor = _checks.real("div_factor", div_factor, at_least=1)
        self.final_div_factor = _checks.real(
            "final_div_factor", final_div_factor, at_least=1 / self.div_factor
        )
        if not isinstance(three_phase, int | np.bool_) or three_phase not in (0, 1):
            raise ValueError(
                "`three_phase` must be True or False. "
                f"Received: three_phase={three_phase!r}"
            )
        self.three_phase = bool(three_phase)

    def momentum(
        self, base_momentum: float = 0.85, max_momentum: float = 0.95
    ) -> Schedule:
        """Return the momentum of PyTorch's `OneCycleLR`, for `ScheduledOptimizer`.

        Args:
            base_momentum: The momentum at the peak of the rate.
            max_momentum: The momentum at the start and the end.
        """
        return CycleMomentum(self, base_momentum, max_momentum)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        peak = self.maximal_learning_rate
        first = peak / self.div_factor
        return self._through(step, first, peak, first / self.final_div_factor)

    def _height(self, step: tf.Tensor) -> tf.Tensor:
        return self._through(step, 0.0, 1.0, 0.0)

    def _weight(self, fraction: tf.Tensor) -> tf.Tensor:
        if self.anneal_strategy == "linear":
            return fraction
        # (1 - cos(πf)) / 2, without the cancellation near f = 0.
        return tf.square(tf.sin(math.pi / 2 * fraction))

    def _through(
        self, step: tf.Tensor, first: float, peak: float, last: float
    ) -> tf.Tensor:
        """The curve whose phases run between these three values."""
        step = tf.minimum(float64(step), float64(self.total_steps - 1))
        peak_step = self.pct_start * self.total_steps - 1
        corners = [(0.0, first), (peak_step, peak)]
        if self.three_phase:
            corners.append((2 * peak_step, first))
        corners.append((self.total_steps - 1.0, last))
        rate = float64(last)
        # Backwards, so that a step belongs to the first phase that reaches it.
        for i in reversed(range(len(corners) - 1)):
            (begin, begin_rate), (end, end_rate) = corners[i : i + 2]
            within = float64(end_rate)
            if end > begin:
                within *= self._weight((step - begin) / (end - begin))
                within += begin_rate * self._weight((end - step) / (end - begin))
            rate = tf.where(step <= float64(end), within, rate)
        return rate

    def get_config(self) -> Config:
        """Return the constructor's arguments."""
        return {
            "maximal_learning_rate": self.maximal_learning_rate,
            "total_steps": self.total_steps,
            "pct_start": self.pct_start,
            "anneal_strategy": self.anneal_strategy,
            "div_factor": self.div_factor,
            "final_div_factor": self.final_div_factor,
            "three_phase": self.three_phase,
        }
