"""Cyclical learning rates (Smith 2017, arXiv:1506.01186)."""

from typing import Self

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config
from tf_optim_extras.rates.schedules import scale_function, triangle
from tf_optim_extras.rates.schedules.base import (
    Schedule,
    check_name,
    check_order,
    float64,
)
from tf_optim_extras.rates.schedules.momentum import Cycle, CycleMomentum
from tf_optim_extras.rates.schedules.scale_function import ScaleFunction


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class CyclicalLearningRate(Cycle):
    """A rate that climbs linearly to a maximum and back, again and again.

    At step t, with S = `step_size`:

        c = floor(1 + t / 2S)
        x = |(t mod 2S) / S - 1|
        rate = initial + (maximal - initial) * (1 - x) * scale(z)

    Args:
        initial_learning_rate: The rate at the start and end of each cycle.
        maximal_learning_rate: The rate at the peak, before scaling.
        step_size: Steps from a trough to a peak. It may be fractional.
        scale_fn: Your own scale(z), in place of `mode`. It works elementwise on a
            float64 tensor, or a float32 one if it holds such tensors itself. To save
            it with a model, register it with
            `keras.saving.register_keras_serializable`. Otherwise a file needs
            `custom_objects`, or for a lambda `safe_mode=False`. A lambda that uses a
            global name, such as `tf`, cannot be saved.
        scale_mode: `"cycle"` for z = c, or `"iterations"` for z = t.
        name: The name scope of the ops.
        step_size_down: Steps from a peak to a trough. By default `step_size`.
        mode: `"triangular"` for a scale of 1, `"triangular2"` for 2^(1 - z), or
            `"exp_range"` for gamma^t, whatever `scale_mode` says.
        gamma: The decay per step under `"exp_range"`, in (0, 1].

    Example:
        >>> schedule = toe.CyclicalLearningRate(0.0, 1.0, 2, mode="triangular2")
        >>> schedule([0, 1, 2, 3, 4, 5, 6]).numpy().tolist()
        [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5]
        >>> optimizer = keras.optimizers.SGD(schedule)
    """

    #: The arguments that `get_config` holds besides those all four classes take.
    _own_arguments: tuple[str, ...] = ("scale_fn", "mode", "gamma")

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_fn: ScaleFunction | None = None,
        scale_mode: str = "cycle",
        name: str | None = None,
        *,
        step_size_down: float | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
    ) -> None:
        low = _checks.real("initial_learning_rate", initial_learning_rate, at_least=0)
        high = _checks.real("maximal_learning_rate", maximal_learning_rate, above=0)
        check_order("initial_learning_rate", low, "maximal_learning_rate", high)
        self.initial_learning_rate, self.maximal_learning_rate = low, high
        self.step_size = _checks.real("step_size", step_size, above=0)
        if step_size_down is not None:
            step_size_down = _checks.real("step_size_down", step_size_down, above=0)
        self.step_size_down = step_size_down
        self.scale_mode = _checks.choice(
            "scale_mode", scale_mode, ("cycle", "iterations")
        )
        self.name = check_name(name)
        self.mode = _checks.choice("mode", mode, triangle.MODES)
        self.gamma = triangle.check_gamma(gamma)
        if scale_fn is not None and self.mode != "triangular":
            raise ValueError(
                "Pass `mode` or `scale_fn`, not both: each says how the amplitude "
                f"decays. Received: mode={mode!r}, scale_fn={scale_fn!r}"
            )
        if self.gamma != 1 and self.mode != "exp_range":
            raise ValueError(
                "`gamma` acts only with mode='exp_range'. Pass that mode, or leave "
                f"`gamma` out. Received: gamma={self.gamma!r}, mode={mode!r}"
            )
        self.scale_fn = scale_fn
        if scale_fn is not None:
            self._scale_dtype = scale_function.argument_dtype(scale_fn)

    def _scales_by_cycle(self) -> bool:
        return self.scale_mode == "cycle" and self.mode != "exp_range"

    def momentum(
        self, base_momentum: float = 0.8, max_momentum: float = 0.9
    ) -> Schedule:
        """Return the momentum of PyTorch's `CyclicLR`, for `ScheduledOptimizer`.

        Args:
            base_momentum: The momentum at a peak of the rate, before scaling.
            max_momentum: The momentum at the start and end of each cycle.
        """
        return CycleMomentum(self, base_momentum, max_momentum)

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        low, high = self.initial_learning_rate, self.maximal_learning_rate
        height, scale = self._wave_and_scale(step)
        return low + (high - low) * height * scale

    def _height(self, step: tf.Tensor) -> tf.Tensor:
        height, scale = self._wave_and_scale(step)
        return height * scale

    def _wave_and_scale(self, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        step = float64(step)
        height, cycle = triangle.wave(step, self.step_size, self.step_size_down)
        z = cycle if self._scales_by_cycle() else step
        if self.scale_fn is None:
            scale = triangle.decay(self.mode, z, self.gamma)
        else:
            scale = float64(self.scale_fn(tf.cast(z, self._scale_dtype)))
        return height, scale

    def get_config(self) -> Config:
        """Return the constructor's arguments in a form that Keras can save."""
        shared = (
            "initial_learning_rate",
            "maximal_learning_rate",
            "step_size",
            "scale_mode",
            "name",
            "step_size_down",
        )
        config = {key: getattr(self, key) for key in shared + self._own_arguments}
        if config.get("scale_fn") is not None:
            config["scale_fn"] = scale_function.serialize(config["scale_fn"])
        return config

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Rebuild a schedule from the result of `get_config`."""
        config = dict(config)
        if "scale_fn" in config:
            config["scale_fn"] = scale_function.deserialize(config["scale_fn"])
        return cls(**config)


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class TriangularCyclicalLearningRate(CyclicalLearningRate):
    """A `CyclicalLearningRate` whose cycles all have the same height.

    Args:
        initial_learning_rate: The rate at the start and end of each cycle.
        maximal_learning_rate: The rate at each peak.
        step_size: Steps from a trough to a peak. It may be fractional.
        scale_mode: `"cycle"` or `"iterations"`. Both give the same rates here.
        name: The name scope of the ops.
        step_size_down: Steps from a peak to a trough. By default `step_size`.

    Example:
        >>> schedule = toe.TriangularCyclicalLearningRate(0.5, 1.5, 2)
        >>> schedule([0, 1, 2, 3, 4, 5, 6]).numpy().tolist()
        [0.5, 1.0, 1.5, 1.0, 0.5, 1.0, 1.5]
    """

    _own_arguments = ()

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "cycle",
        name: str | None = None,
        *,
        step_size_down: float | None = None,
    ) -> None:
        super().__init__(
            initial_learning_rate,
            maximal_learning_rate,
            step_size,
            scale_mode=scale_mode,
            name=name,
            step_size_down=step_size_down,
        )


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class Triangular2CyclicalLearningRate(CyclicalLearningRate):
    """A `CyclicalLearningRate` whose amplitude halves after each cycle.

    Args:
        initial_learning_rate: The rate at the start and end of each cycle.
        maximal_learning_rate: The rate at the first peak.
        step_size: Steps from a trough to a peak. It may be fractional.
        scale_mode: `"cycle"`, or `"iterations"` to halve at every step.
        name: The name scope of the ops.
        step_size_down: Steps from a peak to a trough. By default `step_size`.

    Example:
        >>> schedule = toe.Triangular2CyclicalLearningRate(0.5, 1.5, 2)
        >>> schedule([2, 6, 10]).numpy().tolist()
        [1.5, 1.0, 0.75]
    """

    _own_arguments = ()

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "cycle",
        name: str | None = None,
        *,
        step_size_down: float | None = None,
    ) -> None:
        super().__init__(
            initial_learning_rate,
            maximal_learning_rate,
            step_size,
            scale_mode=scale_mode,
            name=name,
            step_size_down=step_size_down,
            mode="triangular2",
        )


@keras.saving.register_keras_serializable(package="tf_optim_extras")
class ExponentialCyclicalLearningRate(CyclicalLearningRate):
    """A `CyclicalLearningRate` whose amplitude is multiplied by gamma^z.

    Args:
        initial_learning_rate: The rate at the start and end of each cycle.
        maximal_learning_rate: The rate at the peak, before scaling.
        step_size: Steps from a trough to a peak. It may be fractional.
        scale_mode: z is the step under `"iterations"`, and the cycle, counted
            from 1, under `"cycle"`.
        gamma: The decay factor, in (0, 1].
        name: The name scope of the ops.
        step_size_down: Steps from a peak to a trough. By default `step_size`.

    Example:
        >>> schedule = toe.ExponentialCyclicalLearningRate(0.0, 1.0, 1, gamma=0.5)
        >>> schedule([0, 1, 2, 3]).numpy().tolist()
        [0.0, 0.5, 0.0, 0.125]
    """

    _own_arguments = ("gamma",)

    def __init__(
        self,
        initial_learning_rate: float,
        maximal_learning_rate: float,
        step_size: float,
        scale_mode: str = "iterations",
        gamma: float = 1.0,
        name: str | None = None,
        *,
        step_size_down: float | None = None,
    ) -> None:
        super().__init__(
            initial_learning_rate,
            maximal_learning_rate,
            step_size,
            scale_mode=scale_mode,
            name=name,
            step_size_down=step_size_down,
            mode="exp_range",
            gamma=gamma,
        )

    def _scales_by_cycle(self) -> bool:
        return self.scale_mode == "cycle"
