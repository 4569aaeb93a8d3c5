"""Fingerprints: the exact test of whether a loss is what it was when it was traced.

The loss is traced again, which is cheap without its gradient, and the two graphs are
compared: every op, every constant and every captured variable. Nothing is evaluated, so
no change can drown in rounding, and no weight is touched.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import NodeDef
from tf_optim_extras.problem import graphs, programs
from tf_optim_extras.problem.arguments import Arguments
from tf_optim_extras.problem.objective import Objective

PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


class Fingerprint(NamedTuple):
    """All that determines a traced loss."""

    digest: bytes
    captures: list[tf.Tensor]  # The handles of variables, and eager tensors.
    functions: list[object]  # Those that `tf.py_function` and its like call.
    with_gradient: bool
    #: Whether workers talk in it. Each trace numbers their messages anew.
    collective: bool
    #: Whether an eager call shows all that the graph does: see `transcripts`.
    is_plain: bool

    def has_the_values_of(self, other: "Fingerprint") -> bool:
        """Whether the two are equal, except perhaps in their Python functions."""
        return self.digest == other.digest and all(
            map(_same, self.captures, other.captures)
        )

    def matches(self, other: "Fingerprint") -> bool:
        """Whether a trace of one may stand for the other."""
        return self.has_the_values_of(other) and self.functions == other.functions


def take(
    objective: Objective,
    arguments: Arguments,
    any_length: bool,
    with_gradient: bool = False,
) -> Fingerprint:
    """Return the fingerprint of the loss as it is now."""
    names = []

    def call(fed: list[tf.Tensor]) -> list[tf.Tensor]:
        tensors, term_names = objective.sketch(arguments.packed(fed), with_gradient)
        names.append(term_names)
        return tensors

    graph, outputs = _graph_of(call, arguments.specs(any_length))
    definition = graph.as_graph_def()
    nodes = list(graphs.all_nodes(definition))
    users_gradient = uses_users_gradient(nodes)
    graphs.release(definition)
    if users_gradient and not with_gradient:
        # Such a gradient is the user's code too, and the forward graph lacks it.
        return take(objective, arguments, any_length, with_gradient=True)
    ends = [tensor.name for tensor in (*graph.internal_captures, *outputs)]
    structure = graphs.graph_digest(
        definition, ends, lambda node, key, _: key == "token" and node.op in PYTHON_OPS
    )
    tokens = [node.attr["token"].s for node in nodes if node.op in PYTHON_OPS]
    return Fingerprint(
        graphs.digest([structure, names[-1]]),
        list(graph.external_captures),
        [_internals.python_function_of(token.decode()) for token in tokens],
        with_gradient,
        any(node.op.startswith("Collective") for node in nodes),
        not with_gradient and graphs.is_plain(graph),
    )


def forward_graph(
    objective: Objective, arguments: Arguments
) -> tuple[tf.Graph, list[tf.Tensor], list[tf.Tensor]]:
    """Return a graph of `objective.results` to look at, its inputs and its outputs."""
    inputs: list[tf.Tensor] = []

    def call(fed: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs[:] = fed
        return objective.results(arguments.packed(fed))

    graph, outputs = _graph_of(call, arguments.specs())
    graphs.release(graph.as_graph_def())
    return graph, inputs, outputs


def uses_users_gradient(nodes: Iterable[NodeDef]) -> bool:
    """Whether a custom gradient among the nodes is not TensorFlow's own."""
    custom = filter(None, map(_internals.custom_gradient_of, nodes))
    return not all(map(_internals.is_tensorflows_gradient, custom))


def _graph_of(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]], specs: list[tf.TypeSpec]
) -> tuple[tf.Graph, list[tf.Tensor]]:
    if all(isinstance(spec, tf.TensorSpec) for spec in specs):
        # This takes a half to two thirds of the time of a `tf.function`.
        graph = _internals.function_graph()
        # What needs AutoGraph is tried with it below, and other errors come again.
        unless_autograph = contextlib.suppress(TypeError)
        with unless_autograph, graph.as_default(), programs.own_scope():
            inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in specs]
            return graph, function(inputs)
    concrete = programs.trace(function, specs)
    return concrete.graph, concrete.outputs


def _same(old: tf.Tensor, new: tf.Tensor) -> bool:
    if old is new:
        return True
    if old.dtype != new.dtype or old.dtype in (tf.resource, tf.variant):
        return False
    return np.array_equal(old.numpy(), new.numpy(), equal_nan=old.dtype.is_floating)
