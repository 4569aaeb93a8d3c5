"""The exact test of whether a loss still is what it was when it was traced.

The loss is traced again, which is cheap without its gradient, and the two graphs
are compared: every op, every constant and every captured variable. Nothing is
evaluated, so no change can drown in rounding, and the weights are not touched.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.full_batch.objectives.arguments import Arguments
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.tracing import outlines
from tf_optim_extras.full_batch.tracing.recording import release, trace_function

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Fingerprint(NamedTuple):
    """All that determines a traced loss."""

    digest: bytes
    captures: list[tf.Tensor]  # The handles of variables, and eager tensors.
    functions: list[Any]  # Those that `tf.py_function` and its like call.
    with_gradient: bool
    #: Whether workers talk in it. Each trace numbers their messages anew.
    collective: bool

    def has_the_values_of(self, other: "Fingerprint") -> bool:
        """Whether the two are equal, except perhaps in their Python functions."""
        return self.digest == other.digest and all(
            map(_same, self.captures, other.captures)
        )

    def matches(self, other: "Fingerprint") -> bool:
        """Whether a trace of one may stand for the other."""
        return self.has_the_values_of(other) and self.functions == other.functions


def take(
    objective: Objective, arguments: Arguments, with_gradient: bool = False
) -> Fingerprint:
    """Return the fingerprint of the loss as it is now."""
    names = []

    def call(fed: list[Any]) -> list[tf.Tensor]:
        tensors, term_names = objective.sketch(arguments.packed(fed), with_gradient)
        names.append(term_names)
        return tensors

    graph, outputs = _graph_of(call, arguments.tensors)
    definition = graph.as_graph_def()
    nodes = list(outlines.all_nodes(definition))
    custom = filter(None, map(_internals.custom_gradient_of, nodes))
    users_gradient = not all(map(_internals.is_tensorflows_gradient, custom))
    release(definition)
    if users_gradient and not with_gradient:
        # Such a gradient is the user's code too, and the forward graph lacks it.
        return take(objective, arguments, with_gradient=True)
    ends = [tensor.name for tensor in (*graph.internal_captures, *outputs)]
    outline = outlines.outline(
        definition, ends, lambda node, key, _: key == "token" and node.op in _PYTHON_OPS
    )
    tokens = [node.attr["token"].s for node in nodes if node.op in _PYTHON_OPS]
    return Fingerprint(
        outlines.digest([outline, names[-1]]),
        list(graph.external_captures),
        [_internals.python_function_of(token.decode()) for token in tokens],
        with_gradient,
        any(node.op.startswith("Collective") for node in nodes),
    )


def _graph_of(
    function: Callable[[list[Any]], list[tf.Tensor]], fed: list[Any]
) -> tuple[Any, list[tf.Tensor]]:
    if all(isinstance(tensor, tf.Tensor) for tensor in fed):
        # This takes a half to two thirds of the time of a `tf.function`.
        graph = _internals.function_graph()
        needs_autograph = tf.errors.OperatorNotAllowedInGraphError
        with contextlib.suppress(needs_autograph), graph.as_default():
            inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in fed]
            return graph, function(inputs)
    concrete = trace_function(function, list(map(tf.type_spec_from_value, fed)))
    return concrete.graph, concrete.outputs


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if old.dtype != new.dtype or old.dtype in (tf.resource, tf.variant):
        return False
    return np.array_equal(old.numpy(), new.numpy(), equal_nan=old.dtype.is_floating)
