"""One compiled loop for all problems that differ only in their data.

TensorFlow never frees what XLA has compiled: each new `tf.function` costs
seconds, and megabytes for good. So a traced function is reduced to a
`Blueprint`, its graph with the variables and the differing constants turned
into inputs. Loops are built around blueprints, and equal graphs share one.
"""

import hashlib
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

_CAPACITY = 32
_NAME_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")
_serial_numbers = itertools.count()


class Bound(NamedTuple):
    """A function with inputs of its own: `function(arguments, inputs)` gives a list.

    The function is hashable, and equal only where its computation is.
    """

    function: Callable[[Sequence[tf.Tensor], Sequence[Any]], Sequence[tf.Tensor]]
    inputs: list[Any]


class Blueprint:
    """A graph that can be laid into another with any inputs."""

    def __init__(self, graph: Any, inputs: list[str], outputs: list[str]) -> None:
        self._graph, self._inputs, self._outputs = graph, inputs, outputs
        # An import keeps the nodes that it replaces, and TensorFlow 2.18 cannot
        # compile a loop with a placeholder in it, even an unused one.
        replaced = {name.partition(":")[0] for name in inputs}
        for node in graph.node:
            if node.name in replaced:
                node.op = "Const"
                node.ClearField("attr")
                node.attr["dtype"].type = tf.float32.as_datatype_enum
                node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0.0))
        if graph.library.function:
            _adopt_inner_functions(graph)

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


def share(traced: Any) -> Bound:
    """Return a concrete function's blueprint, with its captures and constants."""
    graph = traced.graph.as_graph_def(add_shapes=True)
    inputs = [tensor.name for tensor in traced.inputs]
    outputs = [tensor.name for tensor in traced.outputs]
    data = [node for node in graph.node if _is_data(node)]
    digests = dict(enumerate(_digest([_bytes(node.attr["value"])]) for node in data))
    outline = _Outliner(graph).outline(graph.node, [], inputs + outputs, top=True)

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
    return Bound(match[1], [*traced.captured_inputs, *values])


def op_types(traced: Any) -> set[str]:
    """Return the types of all ops in a concrete function, at any depth."""
    return {node.op for node in _all_nodes(traced.graph.as_graph_def())}


def _adopt_inner_functions(graph: Any) -> None:
    """Register a graph's branches and loop bodies under names of their own.

    TensorFlow forgets the originals when their trace dies, and a loop that
    calls a forgotten function crashes the process.
    """
    names = {function.signature.name for function in graph.library.function}
    suffix = f"_shared_{next(_serial_numbers)}"
    for function in graph.library.function:
        function.signature.name += suffix
    for node in _all_nodes(graph):
        if node.op in names:
            node.op += suffix
        for value in node.attr.values():
            for called in _functions_in(value):
                called.name += suffix
    library = type(graph)(library=graph.library, versions=graph.versions)
    # An import alone registers nothing; this wrapper does.
    tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(library), [])


def _all_nodes(graph: Any) -> Iterator[Any]:
    return itertools.chain(graph.node, *(f.node_def for f in graph.library.function))


def _functions_in(attribute: Any) -> Sequence[Any]:
    return [attribute.func] if attribute.HasField("func") else attribute.list.func


def _is_data(node: Any) -> bool:
    """Whether a node is a constant, and not a shape or an axis."""
    if node.op != "Const":
        return False
    tensor = node.attr["value"].tensor
    dtype = tf.as_dtype(tensor.dtype)
    size = math.prod(dim.size for dim in tensor.tensor_shape.dim)
    return dtype.is_floating or ((dtype.is_integer or dtype.is_bool) and size > 8)


def _bytes(message: Any) -> bytes:
    return message.SerializeToString(deterministic=True)


def _digest(parts: Iterable[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        part = part if isinstance(part, bytes) else repr(part).encode()
        digest.update(len(part).to_bytes(8, "little") + part)
    return digest.digest()


class _Outliner:
    """Digests what a graph computes, leaving out names and top-level data."""

    def __init__(self, graph: Any) -> None:
        self._library = {f.signature.name: f for f in graph.library.function}
        self._done: dict[str, bytes] = {}

    def outline(
        self, nodes: Sequence[Any], arguments: list[str], ends: list[str], top: bool
    ) -> bytes:
        names = [*arguments, *(node.name for node in nodes)]
        places = {name: place for place, name in enumerate(names)}

        def edge(reference: str) -> tuple[bool, int, str]:
            name, _, port = reference.lstrip("^").partition(":")
            return reference.startswith("^"), places[name], port

        parts: list[Any] = [[edge(end) for end in ends]]
        for node in nodes:
            edges = [edge(reference) for reference in node.input]
            parts += [self._function(node.op), node.device]
            parts += [[e for e in edges if not e[0]], sorted(e for e in edges if e[0])]
            for key, value in sorted(node.attr.items()):
                if key in _NAME_ATTRIBUTES or (
                    top and key == "value" and _is_data(node)
                ):
                    continue
                called = _functions_in(value)
                parts += [
                    key,
                    [self._function(f.name) for f in called] or _bytes(value),
                ]
        return _digest(parts)

    def _function(self, name: str) -> bytes | str:
        function = self._library.get(name)
        if function is None:
            return name
        if name not in self._done:
            signature = function.signature
            arguments = [argument.name for argument in signature.input_arg]
            ends = [function.ret[output.name] for output in signature.output_arg]
            self._done[name] = self.outline(function.node_def, arguments, ends, False)
        return self._done[name]
