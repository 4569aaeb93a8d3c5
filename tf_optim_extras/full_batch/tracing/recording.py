"""Tracing functions of an objective, with its `args` as inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.full_batch.objectives.arguments import Arguments
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.tracing.outlines import functions_in


def traced(
    function: Callable[..., Any],
    objective: Objective,
    specs: Sequence[tf.TensorSpec],
    cast: bool,
    jit_compile: bool = False,
) -> Any:
    """Trace `function(objective, *tensors, args)`, with the fed `args` as a list."""
    arguments = Arguments(objective.args, objective.layout, cast)

    def call(*inputs: Any) -> Any:
        return function(objective, *inputs[:-1], arguments.packed(inputs[-1]))

    fed = list(map(tf.type_spec_from_value, arguments.tensors))
    return trace_function(call, *specs, fed, jit_compile=jit_compile)


def release(graph: Any) -> None:
    """Let the graph of this `GraphDef` be freed. It cannot be differentiated again."""
    library = {function.signature.name: function for function in graph.library.function}
    nodes = list(graph.node)
    while nodes:
        node = nodes.pop()
        name = _internals.custom_gradient_of(node)
        if name is not None and name.startswith("CustomGradient"):
            _internals.forget_gradient(name)
        # Branches and loop bodies belong to the graph. A function that it calls may
        # be the user's, and be differentiated later.
        elif node.op.removeprefix("Stateless") in ("If", "While", "Case"):
            for value in node.attr.values():
                for called in functions_in(value):
                    nodes += library[called.name].node_def


def trace_function(
    function: Callable[..., Any], *specs: Any, jit_compile: bool = False
) -> Any:
    """Trace `function`. AutoGraph is slow, so it is used only where needed."""
    wrap = functools.partial(tf.function, function, jit_compile=jit_compile or None)
    try:
        return wrap(autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        return wrap().get_concrete_function(*specs)
