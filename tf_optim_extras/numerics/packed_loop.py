"""A `tf.while_loop` for a state with many scalars.

XLA gives each scalar that a loop carries a kernel of its own, and often a copy.
On a small model these cost more than the optimizer's arithmetic. Carried as one
vector, they share a kernel.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim_extras import _internals


def while_loop(
    go_on: Callable[..., tf.Tensor],
    body: Callable[..., tuple[Any, ...]],
    start: tuple[Any, ...],
) -> tuple[Any, ...]:
    """Run a loop, one trip at a time. Its scalars must be exact in float64."""
    if not _internals.in_xla():
        return tf.while_loop(go_on, body, start, parallel_iterations=1)
    leaves = tf.nest.flatten(start)
    is_scalar = [leaf.shape.rank == 0 for leaf in leaves]

    def pack(state: tuple[Any, ...]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        parts = list(zip(tf.nest.flatten(state), is_scalar, strict=True))
        scalars = [part for part, chosen in parts if chosen]
        return _joined(scalars), [part for part, chosen in parts if not chosen]

    def unpack(vector: tf.Tensor, rest: list[tf.Tensor]) -> tuple[Any, ...]:
        scalars, others = iter(tf.unstack(vector)), iter(rest)
        parts = [
            tf.cast(next(scalars), leaf.dtype) if chosen else next(others)
            for leaf, chosen in zip(leaves, is_scalar, strict=True)
        ]
        return tf.nest.pack_sequence_as(start, parts)

    end = tf.while_loop(
        lambda *packed: go_on(*unpack(*packed)),
        lambda *packed: pack(body(*unpack(*packed))),
        pack(start),
        parallel_iterations=1,
    )
    return unpack(*end)


def _joined(scalars: list[tf.Tensor]) -> tf.Tensor:
    """Stack scalars as float64. XLA fuses these selects, but not a `tf.stack`."""
    places = range(len(scalars))
    vector = tf.zeros([len(scalars)], tf.float64)
    for place, value in enumerate(scalars):
        here = [other == place for other in places]
        vector = tf.where(here, tf.cast(value, tf.float64), vector)
    return vector
