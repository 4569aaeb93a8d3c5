"""Traced graphs as data: their nodes, digests and inner functions."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Concrete, GraphDef, NodeDef

_NAME_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_serial_numbers = itertools.count()


class Op(NamedTuple):
    """An op of a graph or of an eager call, with its shapes. An unknown axis is −1."""

    kind: str
    inputs: Sequence[Sequence[int]]
    outputs: Sequence[Sequence[int]]

    @property
    def size(self) -> int:
        """The entries in those of its outputs whose shapes are known."""
        return sum(math.prod(shape) for shape in self.outputs if -1 not in shape)


def all_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    """Yield the nodes of a `GraphDef`, and those of its branches and loop bodies."""
    return itertools.chain(graph.node, *(f.node_def for f in graph.library.function))


def functions_in(
    attribute: tf.compat.v1.AttrValue,
) -> Sequence[tf.compat.v1.NameAttrList]:
    """Return the references to functions in a node's attribute."""
    return [attribute.func] if attribute.HasField("func") else attribute.list.func


def functions_called(graph: GraphDef, nodes: Iterable[NodeDef]) -> list[object]:
    """Return the functions of a graph's library that some nodes call, at any depth."""
    library = {function.signature.name: function for function in graph.library.function}
    called, pending = [], list(nodes)
    while pending:
        node = pending.pop()
        names = [f.name for value in node.attr.values() for f in functions_in(value)]
        for name in (node.op, *names):
            if name in library:
                called.append(library.pop(name))
                pending += called[-1].node_def
    return called


def serialised(message: tf.compat.v1.AttrValue) -> bytes:
    """Return a protocol buffer as bytes that are equal if its content is."""
    return message.SerializeToString(deterministic=True)


def digest(parts: Iterable[object]) -> bytes:
    """Hash a sequence of bytes and plain values."""
    total = hashlib.sha256()
    for part in parts:
        part = part if isinstance(part, bytes) else repr(part).encode()
        total.update(len(part).to_bytes(8, "little"))
        total.update(part)
    return total.digest()


def graph_digest(
    graph: GraphDef, ends: list[str], skip: Callable[[NodeDef, str, bool], bool]
) -> bytes:
    """Digest a `GraphDef`, and the places in it of the tensors named in `ends`.

    An attribute is left out if `skip(node, name, is_at_top_level)`.
    """
    return _Digester(graph, skip).graph_digest(graph.node, [], ends, top=True)


class _Digester:
    def __init__(
        self, graph: GraphDef, skip: Callable[[NodeDef, str, bool], bool]
    ) -> None:
        self._library = {f.signature.name: f for f in graph.library.function}
        self._skip = skip
        self._done: dict[str, bytes] = {}

    def graph_digest(
        self, nodes: Sequence[NodeDef], arguments: list[str], ends: list[str], top: bool
    ) -> bytes:
        names = [*arguments, *(node.name for node in nodes)]
        places = {name: place for place, name in enumerate(names)}

        def edge(reference: str) -> tuple[bool, int, str]:
            name, _, port = reference.lstrip("^").partition(":")
            return reference.startswith("^"), places[name], port

        parts: list[object] = [[edge(end) for end in ends]]
        for node in nodes:
            edges = [edge(reference) for reference in node.input]
            parts += [self._function(node.op), node.device]
            parts += [[e for e in edges if not e[0]], sorted(e for e in edges if e[0])]
            for key, value in sorted(node.attr.items()):
                if key not in _NAME_ATTRIBUTES and not self._skip(node, key, top):
                    called = [self._function(f.name) for f in functions_in(value)]
                    parts += [key, called or serialised(value)]
        return digest(parts)

    def _function(self, name: str) -> bytes | str:
        function = self._library.get(name)
        if function is None:
            return name
        if name not in self._done:
            signature = function.signature
            arguments = [argument.name for argument in signature.input_arg]
            ends = [function.ret[output.name] for output in signature.output_arg]
            self._done[name] = self.graph_digest(
                function.node_def, arguments, ends, False
            )
        return self._done[name]


def release(graph: GraphDef) -> None:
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


def prune(definition: GraphDef, graph: tf.Graph) -> None:
    """Remove the nodes that have no effect, as many of a gradient's have not."""
    inputs = {node.name: [*node.input, *_placed_with(node)] for node in definition.node}
    pending = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
    pending += [op.name for op in graph.get_operations() if op.op_def.is_stateful]
    needed = set()
    while pending:
        if (name := pending.pop().lstrip("^").partition(":")[0]) not in needed:
            needed.add(name)
            pending += inputs.get(name, ())  # It may be placed with an outer node.
    for place in reversed(range(len(definition.node))):
        if definition.node[place].name not in needed:
            del definition.node[place]


def _placed_with(node: NodeDef) -> list[str]:
    """Name the nodes whose device it shares. An import fails without them."""
    places = node.attr["_class"].list.s if "_class" in node.attr else ()
    return [place.decode().removeprefix("loc:@") for place in places]


def reads(result: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[bool]:
    """Return which of `tensors` a result is computed from. Eagerly, any may be."""
    if tf.executing_eagerly():
        return [True] * len(tensors)
    seen, pending = set(), [result]
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            pending += tensor.op.inputs
    return [id(tensor) in seen for tensor in tensors]


def op_types(traced: Concrete) -> dict[tf.DType | None, set[str]]:
    """Return the types of a concrete function's ops, at any depth, by their dtype."""
    found = defaultdict(set)
    for node in all_nodes(traced.graph.as_graph_def()):
        number = node.attr["T"].type if "T" in node.attr else 0
        found[tf.as_dtype(number) if number else None].add(node.op)
    return found


def calls_others(traced: Concrete) -> bool:
    """Whether a part of it is in another `tf.function`, or in Python."""
    kinds = {op.type for op in traced.graph.get_operations()}
    return any("PartitionedCall" in kind or "PyFunc" in kind for kind in kinds)


def ops_in(traced: Concrete) -> list[Op]:
    """Return a concrete function's ops, at any depth, but for their inputs."""
    return [
        Op(node.op, [], [[d.size for d in s.dim] for s in _output_shapes(node)])
        for node in all_nodes(traced.graph.as_graph_def(add_shapes=True))
    ]


def _output_shapes(node: NodeDef) -> Sequence[tf.compat.v1.AttrValue]:
    return node.attr["_output_shapes"].list.shape


def is_plain(graph: tf.Graph) -> bool:
    """Whether it has no branch, loop, call or state, but for reading variables."""
    return all(
        op.type in _READS
        or not (
            op.op_def.is_stateful
            or "PyFunc" in op.type
            or any("func" in attribute.type for attribute in op.op_def.attr)
        )
        for op in graph.get_operations()
    )


def adopt_inner_functions(graph: GraphDef) -> None:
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
