"""Activations whose derivatives are cheap."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import TensorLike


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
def tanh(x: TensorLike) -> tf.Tensor:
    """Return the values of `tf.tanh`, with the derivative taken as 1 − y².

    Recent versions of TensorFlow differentiate a float64 `tanh` through an
    exponential. That keeps the tiny slope of a saturated unit, which is 0 here, but
    it slows a network by about a third. The drivers use this function for the
    `"tanh"` of the layers that they are given. Use it yourself in place of `tf.tanh`,
    and in `model.fit`.

    Example:

    >>> layer = keras.layers.Dense(20, activation=toe.tanh)
    >>> round(float(toe.tanh(tf.constant(0.5, "float64"))), 6)
    0.462117
    """
    _checks.tensorflow_backend("`tanh`")
    return tf.raw_ops.Tanh(x=tf.convert_to_tensor(x))


@contextlib.contextmanager
def plain_tanh(
    layers: Sequence[keras.Layer],
    stock: Callable[[tf.Tensor], tf.Tensor] = keras.activations.tanh,
) -> Iterator[None]:
    """Make the layers whose activation is the `stock` tanh use ours for a while."""
    # In float32 the two are the same, and recurrent layers need Keras's for cuDNN.
    precise = (vars(layer) for layer in layers if layer.compute_dtype == "float64")
    chosen = [own for own in precise if own.get("activation") is stock]
    try:
        for attributes in chosen:
            attributes["activation"] = _in_place_of_tanh
        yield
    finally:
        for attributes in chosen:
            attributes["activation"] = stock


def _in_place_of_tanh(x: TensorLike) -> tf.Tensor:
    return tanh(x) if isinstance(x, tf.Tensor) else keras.activations.tanh(x)
