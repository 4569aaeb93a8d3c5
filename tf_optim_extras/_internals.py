"""Every use of TensorFlow or Keras by the drivers that no public API covers.

`tests/test_internals.py` pins the behaviour of each.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Return a model's layers, those inside custom layers included."""
    return list(model._flatten_layers())


def take_restored_epoch(model: keras.Model) -> int:
    """Return and forget the epoch at which `BackupAndRestore` wants to resume."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch or 0


def mask_of(tensor: Any) -> tf.Tensor | None:
    """Return the mask that Keras has attached to a tensor."""
    return getattr(tensor, "_keras_mask", None)


def ones_with_mask(tensor: tf.Tensor) -> tf.Tensor:
    """Return ones with the shape and the Keras mask of `tensor`."""
    ones = tf.ones_like(tensor)
    ones._keras_mask = mask_of(tensor)
    return ones


@contextlib.contextmanager
def compiled_losses_through(
    model: keras.Model, wrapper: Callable[..., tf.Tensor]
) -> Iterator[None]:
    """Make `model.compute_loss` call `wrapper(loss, y_true, y_pred, weights)`.

    Keras alone knows which loss it pairs with which output, target and weight.
    The model must have computed its loss once.
    """
    compiled = model._compile_loss
    parts = compiled._flat_losses if compiled is not None and compiled.built else []
    originals = list(parts)
    parts[:] = [p._replace(loss=functools.partial(wrapper, p.loss)) for p in originals]
    try:
        yield
    finally:
        parts[:] = originals
