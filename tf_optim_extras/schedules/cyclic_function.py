"""The cyclical learning rate as a function of a step variable."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.schedules import triangle
from tf_optim_extras.schedules.base import as_step, check_name, float64, is_tensor


def cyclic_learning_rate(
    global_step: Any,
    learning_rate: Any = 0.01,
    max_lr: Any = 0.1,
    step_size: Any = 20.0,
    gamma: Any = 0.99994,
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
    mode = _checks.choice("mode", mode, triangle.MODES)
    scope = check_name(name) or "learning_rate"
    low = _setting("learning_rate", learning_rate, at_least=0)
    high = _setting("max_lr", max_lr, above=0)
    up = _setting("step_size", step_size, above=0)
    factor = _setting("gamma", gamma, above=0, at_most=1)
    if isinstance(low, float) and isinstance(high, float):
        triangle.check_order("learning_rate", low, "max_lr", high)
    dtype = _float_dtype(learning_rate)

    def rate() -> tf.Tensor:
        with tf.name_scope(scope) as path:
            step = float64(as_step(global_step, "global_step"))
            height, cycle = triangle.wave(step, up)
            scale = triangle.decay(mode, step if mode == "exp_range" else cycle, factor)
            amplitude = float64(high) - float64(low)
            value = tf.cast(float64(low) + amplitude * height * scale, dtype)
            return tf.identity(value, name=path)

    return rate if tf.executing_eagerly() else rate()


def _setting(name: str, value: Any, **bounds: float) -> Any:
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


def _float_dtype(value: Any) -> tf.DType:
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        dtype = tf.as_dtype(value.dtype)
        if dtype.is_floating:
            return dtype
    return tf.as_dtype(keras.config.floatx())
