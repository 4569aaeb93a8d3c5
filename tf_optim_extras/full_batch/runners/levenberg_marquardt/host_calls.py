"""Calls the traced functions of an objective with NumPy arrays."""

import functools
from typing import Any
from weakref import WeakSet

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.runners.levenberg_marquardt import (
    linear_model,
    programs,
)
from tf_optim_extras.full_batch.runners.levenberg_marquardt.linear_model import (
    Dimensions,
)
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.full_batch.tracing.sharing import Closure

# The functions of closures that were said not to compile.
_announced: WeakSet[Any] = WeakSet()


def call(
    problem: Problem,
    closures: dict[str, Closure],
    dimensions: Dimensions,
    name: str,
    *arguments: Any,
) -> list[Any]:
    """Return the outputs of the closure `name`, as read-only arrays and scalars."""
    function, inputs = closures[name]
    fixed, args = (name, function, dimensions), (inputs, *map(tf.constant, arguments))
    run = functools.partial(
        programs.run,
        functools.partial(linear_model.apply, *fixed),
        args,
        [function],
        dimensions,
    )
    if name == "evaluate" or problem.mode == "eager":
        # The first call of a run is an evaluation, and settles the mode.
        outputs = problem.run(linear_model.apply, fixed, *args)
    elif (outputs := run(xla=problem.mode == "xla")) is None:
        outputs = run(xla=False)
        if function not in _announced:
            _announced.add(function)
            _checks.warn(
                "The Jacobian runs as a plain graph, because XLA cannot compile it. "
                "Pass jit_compile=False to ask for that."
            )
    # This reads a tensor's own memory, which `numpy()` would copy.
    return [np.asarray(memoryview(output))[()] for output in outputs]
