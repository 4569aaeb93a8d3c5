"""Which of a loss's arguments are fed to its trace, and which are part of it."""

from collections.abc import Hashable

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Args, Nest
from tf_optim_extras.data import to_tensor, with_plain_columns
from tf_optim_extras.variables import Layout


def as_tuple(args: object) -> Args:
    """Check the `args` argument."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"`args` must be a tuple of arguments for the loss, but it is a "
            f"{type(args).__name__}. Write a single argument as `args=(value,)`."
        )
    for leaf in tf.nest.flatten(args):
        _checks.unmasked("args", leaf)
    return tuple(args)


class Arguments:
    """Splits arguments into `tensors`, which are fed, and `fixed` values.

    Tensors, arrays and Python floats are fed. A Python float takes the
    variables' dtype; with `cast`, so do floating-point NumPy arrays, as they
    would beside a tensor in eager code. With `cast`, pandas objects count as arrays.
    """

    def __init__(self, args: Args, layout: Layout, cast: bool) -> None:
        self._given, self._layout, self.cast = args, layout, cast
        self._structure = with_plain_columns(args) if cast else args
        leaves = tf.nest.flatten(self._structure)
        self._fed = [_as_tensor(leaf, layout.dtype, cast) for leaf in leaves]
        self._leaves = leaves
        self.tensors = [tensor for tensor in self._fed if tensor is not None]
        self.fixed = [x for x, t in zip(leaves, self._fed, strict=True) if t is None]

    def with_cast(self, cast: bool) -> "Arguments":
        """Return them with this `cast`. Arrays are copied again only if it is new."""
        if cast == self.cast:
            return self
        return Arguments(self._given, self._layout, cast)

    def are_current(self) -> bool:
        """Whether nothing can have changed them. An array can change in place."""
        leaves = tf.nest.flatten(self._given)
        return len(leaves) == len(self._leaves) and all(
            now is before and not isinstance(now, np.ndarray)
            for now, before in zip(leaves, self._leaves, strict=True)
        )

    def signature(self) -> tuple[Hashable, ...]:
        """Return the nesting, shapes and dtypes, in hashable form."""
        places = [tensor is None for tensor in self._fed]
        nesting = repr(tf.nest.pack_sequence_as(self._structure, places))
        return nesting, *map(tf.type_spec_from_value, self.tensors)

    def packed(self, tensors: list[tf.Tensor] | None = None) -> Args:
        """Return the arguments, with `tensors` or its own for those that are fed."""
        feed = iter(self.tensors if tensors is None else tensors)
        leaves = [
            leaf if tensor is None else next(feed)
            for leaf, tensor in zip(self._leaves, self._fed, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._structure, leaves)


def _as_tensor(leaf: Nest, dtype: tf.DType, cast: bool) -> tf.Tensor | None:
    if isinstance(leaf, np.ndarray | np.generic):
        is_data = leaf.dtype != object
        return to_tensor(leaf, "args", dtype if cast else None) if is_data else None
    if isinstance(leaf, float):
        return tf.constant(leaf, dtype)
    if isinstance(leaf, keras.Variable | tf.Variable):
        return None
    fed = tf.is_tensor(leaf) or isinstance(leaf, tf.distribute.DistributedValues)
    return leaf if fed else None
