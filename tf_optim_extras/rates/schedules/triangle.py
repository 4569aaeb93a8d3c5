"""The triangular wave behind the cyclical schedules, and its form as a function."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import TensorLike
from tf_optim_extras.rates.schedules.base import (
    as_step,
    check_name,
    check_order,
    float64,
    is_tensor,
)

MODES = ("triangular", "triangular2", "exp_range")


def wave(
    step: tf.Tensor, up: tf.Tensor | float, down: float | None = None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the wave's height in [0, 1] and the 1-based cycle at `step`.

    The wave rises for `up` steps and falls for `down`, by default as many.
    `up` may be a tensor only where `down` is None.
    """
    lost = 0.0 if down is None else math.fsum([up, down, -(up + down)])
    up, down = float64(up), float64(up if down is None else down)
    period = up + down
    # A floating-point remainder is exact, however large the step.
    phase = tf.math.floormod(step, period)
    finished = tf.round((step - phase) / period)
    if lost:
        # `up + down` was rounded, and every finished cycle repeats that error.
        phase -= finished * lost
        carry = tf.floor(phase / period)
        phase, finished = phase - carry * period, finished + carry
    height = tf.minimum(phase / up, (period - phase) / down)
    return tf.maximum(height, float64(0.0)), finished + 1.0


def decay(mode: str, z: tf.Tensor, gamma: TensorLike) -> tf.Tensor:
    """Return the factor on the amplitude for one of `MODES`."""
    if mode == "triangular2":
        return tf.pow(float64(2.0), 1.0 - z)
    if mode == "exp_range":
        return tf.pow(float64(gamma), z)
    return float64(1.0)


def check_gamma(gamma: object) -> float:
    """Return a decay factor. Above 1 the rate would grow until it overflowed."""
    return _checks.real("gamma", gamma, above=0, at_most=1)


def cyclic_learning_rate(
    global_step: TensorLike,
    learning_rate: TensorLike = 0.01,
    max_lr: TensorLike = 0.1,
    step_size: TensorLike = 20.0,
    gamma: TensorLike = 0.99994,
    mode: str = "triangular",
    name: str | None = None,
) -> tf.Tensor | Callable[[], tf.Tensor]:
    """The rate of `CyclicalLearningRate` at a step that you count yourself.

    This is for custom loops. Nothing in `model.fit` advances your own step
    variable, so there the rate would never change: give the optimizer a
    `CyclicalLearningRate` instead, which is also saved with the model.

    Args:
        global_step: The 0-based step, usually a variable.
        learning_rate: The rate at the start and end of each cycle.
        max_lr: The rate at the peak, before scaling.
        step_size: Steps from a trough to a peak. It may be fractional.
        gamma: The amplitude's decay per step under `"exp_range"`, in (0, 1].
        mode: `"triangular"`, `"triangular2"` or `"exp_range"`.
        name: The name of the tensor, and the scope of its ops.

    Returns:
        In a graph, a tensor of `learning_rate`'s dtype (`keras.config.floatx()`
        for a Python number). Eagerly, a function of no arguments that reads
        `global_step` afresh and returns that tensor. Keras optimizers accept
        the function as their learning rate.

    Example:
        >>> step = tf.Variable(0)
        >>> rate = toe.cyclic_learning_rate(step, 0.5, 1.5, step_size=4)
        >>> _ = step.assign(3)
        >>> float(rate())
        1.25
    """
    # JAX would compile the first rate into its step, and PyTorch cannot read it.
    _checks.tensorflow_backend("`cyclic_learning_rate`")
    if global_step is None:
        raise ValueError(
            "`global_step` must be the step variable of your own training loop. "
            "`model.fit` advances no such variable: there, pass a schedule such as "
            "`CyclicalLearningRate` or `TriangularCyclicalLearningRate` as the "
            "optimizer's `learning_rate`. Received: global_step=None"
        )
    as_step(global_step, "global_step")
    mode = _checks.choice("mode", mode, MODES)
    scope = check_name(name) or "learning_rate"
    low = _setting("learning_rate", learning_rate, at_least=0)
    high = _setting("max_lr", max_lr, above=0)
    up = _setting("step_size", step_size, above=0)
    factor = _setting("gamma", gamma, above=0, at_most=1)
    if isinstance(low, float) and isinstance(high, float):
        check_order("learning_rate", low, "max_lr", high)
    dtype = _float_dtype(learning_rate)

    def rate() -> tf.Tensor:
        with tf.name_scope(scope) as path:
            step = float64(as_step(global_step, "global_step"))
            height, cycle = wave(step, up)
            scale = decay(mode, step if mode == "exp_range" else cycle, factor)
            amplitude = float64(high) - float64(low)
            value = tf.cast(float64(low) + amplitude * height * scale, dtype)
            return tf.identity(value, name=path)

    return rate if tf.executing_eagerly() else rate()


def _setting(name: str, value: TensorLike, **bounds: float) -> TensorLike:
    """Return a checked float, or the tensor if only the graph knows its value."""
    if is_tensor(value) and not tf.executing_eagerly():
        tensor = tf.convert_to_tensor(value)
        value = tf.get_static_value(tensor)
        if value is None:
            if not tensor.shape.is_compatible_with([]):
                raise TypeError(
                    f"`{name}` must be a scalar. Received: shape {tensor.shape}"
                )
            return tensor
    return _checks.real(name, value, **bounds)


def _float_dtype(value: tf.Tensor) -> tf.DType:
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        dtype = tf.as_dtype(value.dtype)
        if dtype.is_floating:
            return dtype
    return tf.as_dtype(keras.config.floatx())
