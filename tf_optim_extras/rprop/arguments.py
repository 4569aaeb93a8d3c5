"""Checks of what the Rprop optimizers are given."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Gradient, Rate, Variable
from tf_optim_extras.variables import backing, dense

# Keras ignores some bad values of these, and trains to NaN with others.
_KERAS_OPTIONS: dict[str, Callable[[str, object], float]] = {
    "weight_decay": partial(_checks.real, at_least=0),
    "clipnorm": partial(_checks.real, above=0),
    "clipvalue": partial(_checks.real, above=0),
    "global_clipnorm": partial(_checks.real, above=0),
    "ema_momentum": partial(_checks.real, at_least=0, at_most=1),
    "ema_overwrite_frequency": partial(_checks.integer, at_least=1),
    "loss_scale_factor": partial(_checks.real, above=0),
    "gradient_accumulation_steps": partial(_checks.integer, at_least=2),
}


@dataclasses.dataclass(frozen=True)
class StepSizes:
    step_inc: float
    step_dec: float
    step_init: float
    step_min: float
    step_max: float


def step_sizes(
    inc: float, dec: float, init: float, low: float, high: float
) -> StepSizes:
    """Return the five step-size arguments as floats."""
    sizes = StepSizes(
        _checks.real("step_inc", inc, above=1),
        _checks.real("step_dec", dec, above=0, below=1),
        _checks.real("step_init", init, above=0),
        _checks.real("step_min", low, above=0),
        _checks.real("step_max", high, above=0),
    )
    if not sizes.step_min <= sizes.step_init <= sizes.step_max:
        raise ValueError(
            "The step sizes must satisfy `step_min` <= `step_init` <= `step_max`. "
            f"Received: step_min={sizes.step_min!r}, step_init={sizes.step_init!r}, "
            f"step_max={sizes.step_max!r}"
        )
    return sizes


def learning_rate(value: Rate) -> Rate:
    """Return a schedule or function as it is, and a number as a float."""
    _checks.not_legacy("learning_rate", value)
    if isinstance(value, tf.Variable | keras.Variable):
        raise TypeError(
            "`learning_rate` must be a number, a schedule or a function, but it is "
            "a variable. To follow its value, pass `lambda: variable`."
        )
    return value if callable(value) else _checks.real("learning_rate", value, above=0)


def keras_options(options: dict[str, object]) -> dict[str, object]:
    """Return the options of Keras's base optimizer, with plain Python numbers."""
    return options | {
        name: check(name, options[name])
        for name, check in _KERAS_OPTIONS.items()
        if options.get(name) is not None
    }


def step_dtype(variable: Variable, sizes: StepSizes) -> tf.DType:
    """Return the dtype of a variable's step sizes. Half precision is too coarse."""
    dtype = tf.as_dtype(variable.dtype)
    if not dtype.is_floating:
        advice = "Leave it out, or make it a float."
        if dtype.is_complex:
            advice = "Train its real and imaginary parts as two variables."
        raise TypeError(
            f"Rprop trains floating-point variables, but `{variable.name}` has dtype "
            f"{dtype.name}. {advice}"
        )
    dtype = tf.float64 if dtype == tf.float64 else tf.float32
    info = np.finfo(dtype.name)
    if sizes.step_min < float(info.tiny) or sizes.step_max > float(info.max):
        raise ValueError(
            f"For `{variable.name}`, `step_min` and `step_max` must lie in "
            f"{dtype.name}'s range, {info.tiny:.1e} to {info.max:.1e}. "
            f"Received: step_min={sizes.step_min!r}, step_max={sizes.step_max!r}"
        )
    return dtype


def gradients(
    grads: Sequence[Gradient], variables: Sequence[Variable]
) -> list[tf.Tensor | None]:
    """Return one dense gradient, or `None`, for each variable."""
    if not variables:
        raise ValueError(
            "There is nothing to train: the list of variables is empty. Build the "
            "model first, and leave at least one layer trainable."
        )
    if len(grads) != len(variables):
        raise ValueError(
            f"`apply` needs one gradient per variable, but it received {len(grads)} "
            f"for {len(variables)}. Take the gradients for the same list."
        )
    if len({id(backing(variable)) for variable in variables}) < len(variables):
        raise ValueError(
            "A variable appears twice in the list, so it would move twice. List "
            "shared weights once."
        )
    return [
        None if grad is None else _gradient(grad, variable)
        for grad, variable in zip(grads, variables, strict=True)
    ]


def _gradient(grad: Gradient, variable: Variable) -> tf.Tensor:
    if not tf.is_tensor(grad):
        grad = tf.convert_to_tensor(grad, dtype_hint=tf.as_dtype(variable.dtype))
    grad = dense(grad)
    if not grad.shape.is_compatible_with(variable.shape) or not grad.dtype.is_floating:
        raise ValueError(
            f"The gradient of `{variable.name}` must be floating-point and of shape "
            f"{tuple(variable.shape)}, but it is {grad.dtype.name} and of shape "
            f"{grad.shape}. List gradients and variables in the same order."
        )
    if grad.shape.is_fully_defined():
        return grad
    return tf.ensure_shape(grad, variable.shape)
