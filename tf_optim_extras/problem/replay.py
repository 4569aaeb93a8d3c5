"""Evaluates a training step's loss and gradient again, at other weights.

While a step is traced, the ops between the weights and those tensors are in its graph.
Copies of them can be laid into a loop. They hold none of the step's side effects, such
as updates of metrics or batch statistics, since no loss is computed from those.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_optim_extras._types import GraphDef, Nest
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import graphs
from tf_optim_extras.problem.programs import Closure, Kernel, SharedGraph
from tf_optim_extras.variables import Layout

_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign")
# Ops that would not give the same result again, or not without harm.
_UNREPEATABLE = (
    *_WRITES,
    *("Random", "Truncated", "Multinomial", "Rng", "Collective", "Iterator"),
    *("PyFunc", "EagerPyFunc"),
)


class NoReplayError(Exception):
    """The step's graph cannot be evaluated again. The text says why."""


def replayed(layout: Layout, loss: tf.Tensor, gradient: tf.Tensor) -> Closure:
    """Return what `Loss.closure` is, from two tensors of the graph that is traced."""
    graph, strategy = loss.graph, tf.distribute.get_strategy()
    # XLA would take a second capture of a variable for another variable.
    handles = [
        [
            tf.convert_to_tensor(copy.handle)
            for copy in strategy.experimental_local_results(variable)
        ]
        for variable in layout.variables
    ]
    ends = [scalar(loss), gradient]
    ops, inputs = _between(graph, tf.nest.flatten(handles), ends)
    names = [f"replayed_input_{place}" for place in range(len(inputs))]
    definition = _copied(
        graph, ops, dict(zip((t.name for t in inputs), names, strict=True))
    )
    _require_repeatable(definition)
    shared = SharedGraph(
        definition, [f"{name}:0" for name in names], [t.name for t in ends], graph
    )

    def call(arguments: Sequence[tf.Tensor], _: Sequence[Nest]) -> list[tf.Tensor]:
        parts = layout.unflatten(arguments[0])
        writes = [
            tf.raw_ops.AssignVariableOp(resource=handle, value=part)
            for copies, part in zip(handles, parts, strict=True)
            for handle in copies
        ]
        # Nothing else orders the copied reads after these.
        with tf.control_dependencies(writes):
            fed = list(map(tf.identity, inputs))
        point = layout.flatten(parts) if layout.rounds else arguments[0]
        return [point, *shared([], fed), scalar([])]

    return Closure(Kernel(call), [])


def _between(
    graph: tf.Graph, handles: list[tf.Tensor], ends: list[tf.Tensor]
) -> tuple[list[tf.Operation], list[tf.Tensor]]:
    """Return the ops to copy, and the tensors that they take from the step.

    Those are its data, and what it has read from other variables or drawn at random.
    The arithmetic on them is copied too, since XLA must see which shapes are constant.
    """
    moving = {handle.op.name for handle in handles}
    overwritten: set[str] = set()
    stale: set[str] = set()
    for op in graph.get_operations():
        sources = {tensor.op.name for tensor in op.inputs}
        if op.type.startswith(_WRITES) and sources & moving:
            overwritten |= {op.inputs[0].op.name} - moving
        elif sources & overwritten:
            stale.add(op.name)
        if sources & moving:
            moving.add(op.name)
    if not all(tensor.op.name in moving for tensor in ends):
        raise NoReplayError("its loss or gradient is not computed from the weights")
    wanted: set[str] = set()
    inputs: dict[str, tf.Tensor] = {}
    pending = list(ends)
    while pending:
        op = (tensor := pending.pop()).op
        if op.name in stale:
            raise NoReplayError("its loss or gradient passes through a variable")
        if op.type == "Placeholder" or (
            op.op_def.is_stateful and op.name not in moving
        ):
            inputs[tensor.name] = tensor
        elif op.name not in wanted:
            wanted.add(op.name)
            pending += op.inputs
    ops = [op for op in graph.get_operations() if op.name in wanted]
    return ops, list(inputs.values())


def _copied(
    graph: tf.Graph, ops: list[tf.Operation], inputs: dict[str, str]
) -> GraphDef:
    """Return a `GraphDef` of the ops, with a new node for each of the `inputs`."""
    whole = graph.as_graph_def(add_shapes=True)
    nodes = {node.name: node for node in whole.node}
    part = type(whole)(versions=whole.versions)
    for name in inputs.values():
        part.node.add(name=name)
    for op in ops:
        part.node.append(nodes[op.name])
        node = part.node[-1]
        node.input[:] = [inputs.get(tensor.name, tensor.name) for tensor in op.inputs]
        node.attr.pop("_class", None)
    part.library.function.extend(graphs.functions_called(whole, part.node))
    return part


def _require_repeatable(graph: GraphDef) -> None:
    for node in graphs.all_nodes(graph):
        if node.op.startswith(_UNREPEATABLE):
            raise NoReplayError(f"its loss or gradient involves the op {node.op}")
