"""Variables as one vector, and back."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def backing(variable: Any) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras or TF variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def dense(gradient: Any) -> tf.Tensor:
    """Return a gradient as a tensor. Repeated sparse indices are summed."""
    is_dense = isinstance(gradient, tf.Tensor)
    return gradient if is_dense else tf.convert_to_tensor(gradient)


class Layout:
    """The place of each variable in a flat vector: in order, each row-major.

    The vector is float64 if any variable is, and otherwise float32.

    Args:
        variables: distinct floating-point Keras or TF variables.
    """

    def __init__(self, variables: Sequence[Any]) -> None:
        #: The variables as given. `variables` has the `tf.Variable` behind each.
        self.given = list(variables)
        self.variables = [backing(variable) for variable in variables]
        self.sizes = [math.prod(variable.shape) for variable in self.variables]
        self.size = sum(self.sizes)
        self._flat_shapes = [tf.TensorShape([size]) for size in self.sizes]
        dtypes = {variable.dtype for variable in self.variables}
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        #: The machine epsilon of the least precise variable.
        self.epsilon = max(map(epsilon, dtypes))

    def flatten(self, parts: Sequence[Any]) -> tf.Tensor:
        """Join one tensor per variable. `None` counts as zeros."""
        flat = [
            tf.zeros(shape, self.dtype)
            if part is None
            else _conformed(dense(part), shape, self.dtype)
            for part, shape in zip(parts, self._flat_shapes, strict=True)
        ]
        return self._join(flat)

    def _join(self, parts: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat(parts, 0)

    def unflatten(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """Split `vector` into tensors with the variables' shapes and dtypes."""
        parts = tf.split(vector, self.sizes)
        return [
            _conformed(part, variable.shape, variable.dtype)
            for part, variable in zip(parts, self.variables, strict=True)
        ]

    def read(self) -> tf.Tensor:
        """Return the variables' values."""
        return self.flatten([variable.value() for variable in self.variables])

    def write(self, vector: tf.Tensor) -> None:
        """Assign `vector` to the variables."""
        for variable, part in zip(self.variables, self.unflatten(vector), strict=True):
            variable.assign(part)


def _conformed(tensor: tf.Tensor, shape: Any, dtype: tf.DType) -> tf.Tensor:
    """Reshape and cast. Eagerly, the wrapper around an op takes most of its time."""
    if tensor.shape != shape:
        sizes = tf.constant(tuple(shape), tf.int64)
        tensor = tf.raw_ops.Reshape(tensor=tensor, shape=sizes)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def epsilon(dtype: tf.DType) -> float:
    """Return the distance from 1 to the next number of a floating-point dtype."""
    bits = {tf.float64: 52, tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
    return 2.0 ** -bits[tf.as_dtype(dtype)]
