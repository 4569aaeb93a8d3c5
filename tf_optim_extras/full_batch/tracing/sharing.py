"""One compiled loop for all problems that differ only in their data.

TensorFlow never frees what XLA has compiled: each new `tf.function` costs
seconds, and megabytes for good. So a traced function is reduced to a
`Blueprint`, its graph with the variables and the differing constants turned
into inputs. Loops are built around blueprints, and equal graphs share one.
Large constants are always inputs, so that what is kept holds nobody's data.
"""

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.full_batch.tracing import outlines
from tf_optim_extras.full_batch.tracing.outlines import all_nodes, functions_in
from tf_optim_extras.full_batch.tracing.recording import release

_CAPACITY = 32
# A constant with more entries than this is large.
_MOST_KEPT = 2**16
_serial_numbers = itertools.count()


class Closure(NamedTuple):
    """A function with inputs of its own: `function(arguments, inputs)` gives a list.

    The function is hashable, and equal only where its computation is.
    """

    function: Callable[[Sequence[tf.Tensor], Sequence[Any]], Sequence[tf.Tensor]]
    inputs: list[Any]


class Blueprint:
    """A graph that can be laid into another with any inputs.

    Args:
        graph: a `GraphDef`, which is changed.
        inputs: the names of the tensors to replace.
        outputs: the names of those to return.
        owner: the concrete function, if the blueprint is to live no longer.
    """

    def __init__(
        self, graph: Any, inputs: list[str], outputs: list[str], owner: Any = None
    ) -> None:
        self._inputs, self._outputs, self.owner = inputs, outputs, owner
        # An import keeps the nodes that it replaces, and TensorFlow 2.18 cannot
        # compile a loop with a placeholder in it, even an unused one.
        replaced = {name.partition(":")[0] for name in inputs}
        for node in graph.node:
            if node.name in replaced:
                node.op = "Const"
                node.ClearField("attr")
                node.attr["dtype"].type = tf.float32.as_datatype_enum
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0.0))
        # A message gives back the memory of cleared fields only when it dies.
        self._graph = type(graph).FromString(graph.SerializeToString())
        if graph.library.function and owner is None:
            _adopt_inner_functions(self._graph)

    def __call__(
        self, arguments: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> Sequence[tf.Tensor]:
        # An import cannot reach into an enclosing graph, as an op can.
        local = [tf.identity(tensor) for tensor in (*arguments, *inputs)]
        mapping = dict(zip(self._inputs, local, strict=True))
        return tf.graph_util.import_graph_def(self._graph, mapping, self._outputs)


# By outline: blueprints, each with the digests of the constants it has kept.
_blueprints: OrderedDict[bytes, list[tuple[dict[int, bytes], Blueprint]]] = (
    OrderedDict()
)


def share(traced: Any) -> Closure:
    """Return a concrete function's blueprint, with its captures and constants."""
    graph = traced.graph.as_graph_def(add_shapes=True)
    release(graph)
    inputs = [tensor.name for tensor in traced.inputs]
    outputs = [tensor.name for tensor in traced.outputs]
    data = [node for node in graph.node if _is_data(node)]
    inner = (node for f in graph.library.function for node in f.node_def)
    calls_python = any("PyFunc" in node.op for node in all_nodes(graph))
    if calls_python or any(map(_is_large, inner)):
        # No input can stand for either, so this graph is not kept for others.
        own = Blueprint(graph, inputs, outputs, traced)
        return Closure(own, list(traced.captured_inputs))
    digests = {
        place: outlines.digest([outlines.serialised(node.attr["value"])])
        for place, node in enumerate(data)
        if not _is_large(node)
    }
    outline = outlines.outline(
        graph,
        inputs + outputs,
        lambda node, key, top: top and key == "value" and _is_data(node),
    )

    known = _blueprints.setdefault(outline, [])
    _blueprints.move_to_end(outline)
    if len(_blueprints) > _CAPACITY:
        _blueprints.popitem(last=False)
    match = next(
        (entry for entry in known if entry[0].items() <= digests.items()), None
    )
    # Constants stay in the graph until they are seen to vary: XLA makes use of them.
    kept = dict(known[-1][0].items() & digests.items()) if known else digests
    kept = match[0] if match else kept
    varying = [node for i, node in enumerate(data) if i not in kept]
    values = [tf.constant(tf.make_ndarray(n.attr["value"].tensor)) for n in varying]
    if match is None:
        inputs += [f"{node.name}:0" for node in varying]
        match = kept, Blueprint(graph, inputs, outputs)
        known.append(match)
    return Closure(match[1], [*traced.captured_inputs, *values])


def is_shared(closure: Closure) -> bool:
    """Whether loops around `closure` may outlive its trace."""
    return isinstance(closure.function, Blueprint) and closure.function.owner is None


def op_types(traced: Any) -> dict[tf.DType | None, set[str]]:
    """Return the types of a concrete function's ops, at any depth, by their dtype."""
    found = defaultdict(set)
    for node in all_nodes(traced.graph.as_graph_def()):
        number = node.attr["T"].type if "T" in node.attr else 0
        found[tf.as_dtype(number) if number else None].add(node.op)
    return found


def _adopt_inner_functions(graph: Any) -> None:
    """Register a graph's branches and loop bodies under names of their own.

    TensorFlow forgets the originals when their trace dies, and a loop that
    calls a forgotten function crashes the process.
    """
    names = {function.signature.name for function in graph.library.function}
    suffix = f"_shared_{next(_serial_numbers)}"
    for function in graph.library.function:
        function.signature.name += suffix
    for node in all_nodes(graph):
        if node.op in names:
            node.op += suffix
        for value in node.attr.values():
            for called in functions_in(value):
                called.name += suffix
    library = type(graph)(library=graph.library, versions=graph.versions)
    # An import alone registers nothing; this wrapper does.
    tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(library), [])


def _size(constant: Any) -> int:
    return math.prod(d.size for d in constant.attr["value"].tensor.tensor_shape.dim)


def _is_large(node: Any) -> bool:
    """Whether a node is a large constant, and not one number repeated."""
    if node.op != "Const" or _size(node) <= _MOST_KEPT:
        return False
    return node.attr["value"].ByteSize() > _MOST_KEPT


def _is_data(node: Any) -> bool:
    """Whether a node is a constant, and not a shape or an axis."""
    if node.op != "Const":
        return False
    dtype = tf.as_dtype(node.attr["value"].tensor.dtype)
    if dtype.is_integer or dtype.is_bool:
        return _size(node) > 8
    return dtype.is_floating or dtype.is_complex
