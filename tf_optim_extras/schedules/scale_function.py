"""Checking and saving the `scale_fn` of a cyclical schedule."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.schedules.base import float64

_HOW_TO_SAVE = (
    "Define it with `def`, decorate it with "
    "`@keras.saving.register_keras_serializable()`, and import it before loading. "
    "`model.save_weights` works with any `scale_fn`."
)


def argument_dtype(scale_fn: Callable[..., Any]) -> str:
    """Try `scale_fn` at 1, and return the most precise dtype that it accepts.

    Functions written for tensorflow-addons may hold float32 tensors, which
    TensorFlow does not mix with float64.
    """
    _checks.function("scale_fn", scale_fn, "scale_fn(cycle_or_step)")
    with tf.init_scope():
        dtype = "float64"
        try:
            # Only a traced call is as strict about dtypes as training will be.
            scale = _traced_at_one(scale_fn, dtype)
        except (TypeError, ValueError):
            dtype = "float32"
            try:
                scale = _traced_at_one(scale_fn, dtype)
            except Exception as error:
                error.add_note(
                    "`scale_fn` must take one float tensor and return a number or a "
                    "tensor, using only arithmetic and TensorFlow or Keras ops."
                )
                raise
        _checks.real("scale_fn(1)", scale, at_least=0)
    return dtype


def _traced_at_one(scale_fn: Callable[..., Any], dtype: str) -> tf.Tensor:
    traced = tf.function(lambda z: float64(scale_fn(z)))
    one = tf.ones([], dtype)
    return traced.get_concrete_function(one)(one)


def serialize(scale_fn: Callable[..., Any]) -> Any:
    """Return the Keras config of `scale_fn`, or say how to make it saveable."""
    if inspect.isfunction(scale_fn) and scale_fn.__name__ == "<lambda>":
        # Keras would save the bytecode alone, which then fails once loaded.
        names = sorted(inspect.getclosurevars(scale_fn).globals)
        if names:
            raise ValueError(
                "`scale_fn` cannot be saved: it is a lambda that uses the global "
                f"names {names}. {_HOW_TO_SAVE}"
            )
    try:
        return keras.saving.serialize_keras_object(scale_fn)
    except (TypeError, OSError) as error:
        raise ValueError(
            f"`scale_fn` cannot be saved: Keras cannot serialize {scale_fn!r}. "
            f"{_HOW_TO_SAVE}"
        ) from error
