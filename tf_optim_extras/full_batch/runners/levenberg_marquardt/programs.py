"""Runs traced functions that take less time than a `tf.function` takes to call.

An iteration on the host makes a dozen such calls, and a whole curve fit may be one.
Unlike `Problem.run`, these do not look at the types of their arguments each time.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim_extras import _internals

# By the function of a closure, and for as long as that lives.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def run(
    function: Callable[..., Any],
    args: Sequence[Any],
    owners: Sequence[Any],
    settings: Hashable,
    xla: bool,
) -> Sequence[tf.Tensor] | None:
    """Return the flat outputs of `function(*args)`, or None if XLA cannot compile it.

    Args:
        function: what to trace, the first time.
        args: a nest of tensors, variables' handles and None.
        owners: the functions of the closures that `function` calls.
        settings: all else that determines the trace.
        xla: whether to compile.
    """
    known = _programs.setdefault(owners[0], {})
    key = *map(weakref.ref, owners), settings, xla
    is_new = key not in known
    if is_new:
        traced = tf.function(function, jit_compile=xla, autograph=False)
        program = traced.get_concrete_function(*args)
    elif (program := known[key]) is None:
        return None
    tensors = tf.nest.flatten(args, expand_composites=True)
    try:
        outputs = _internals.call_flat(program, [t for t in tensors if t is not None])
    except tf.errors.OpError:
        if not (is_new and xla):
            raise
        program = outputs = None
    known[key] = program
    return outputs
