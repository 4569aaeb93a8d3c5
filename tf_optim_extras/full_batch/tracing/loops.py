"""Loops as TensorFlow programs that cost little to call."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim_extras import _internals


class Program:
    """`loop(*fixed, *args)` as a `tf.function` of `args`.

    `fixed` must determine the shapes and dtypes in `args`.
    """

    def __init__(
        self, loop: Callable[..., Any], fixed: tuple[Hashable, ...], jit_compile: bool
    ) -> None:
        # A partial has no code object, by which TensorFlow would count the traces
        # of different programs as retraces of one.
        self.function = tf.function(
            functools.partial(loop, *fixed), jit_compile=jit_compile, autograph=False
        )
        self._traces: dict[Hashable, Any] = {}

    def call_directly(self, args: Sequence[Any]) -> Any:
        """Do what `function(*args)` does, for `args` that no strategy distributes.

        A `tf.function` spends a millisecond on the types of an optimizer's state.
        """
        tensors, kinds = [], []
        for leaf in tf.nest.flatten(args):
            if isinstance(leaf, tf.Tensor):
                tensors.append(leaf)
                kinds.append(tf.Tensor)
            elif isinstance(leaf, tf.Variable):
                tensors.append(leaf.handle)
                kinds.append(tf.Variable)
            else:
                kinds.append(leaf)
        if (traced := self._traces.get(key := tuple(kinds))) is None:
            traced = self._traces[key] = self.function.get_concrete_function(*args)
        outputs = _internals.call_flat(traced, tensors)
        return tf.nest.pack_sequence_as(traced.structured_outputs, outputs)


def cache() -> Callable[..., Program]:
    """Return a function that gives one `Program` for equal arguments."""
    return functools.lru_cache(maxsize=64)(Program)
