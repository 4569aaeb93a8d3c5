"""Digests of what a graph computes, whatever its nodes and functions are called."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_NAME_ATTRIBUTES = ("_class", "_gradient_op_type", "_user_specified_name")


def all_nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes of a `GraphDef`, and those of its branches and loop bodies."""
    return itertools.chain(graph.node, *(f.node_def for f in graph.library.function))


def functions_in(attribute: Any) -> Sequence[Any]:
    """Return the references to functions in a node's attribute."""
    return [attribute.func] if attribute.HasField("func") else attribute.list.func


def serialised(message: Any) -> bytes:
    """Return a protocol buffer as bytes that are equal if its content is."""
    return message.SerializeToString(deterministic=True)


def digest(parts: Iterable[Any]) -> bytes:
    """Hash a sequence of bytes and plain values."""
    total = hashlib.sha256()
    for part in parts:
        part = part if isinstance(part, bytes) else repr(part).encode()
        total.update(len(part).to_bytes(8, "little"))
        total.update(part)
    return total.digest()


def outline(
    graph: Any, ends: list[str], skip: Callable[[Any, str, bool], bool]
) -> bytes:
    """Digest a `GraphDef`, and the places in it of the tensors named in `ends`.

    An attribute is left out if `skip(node, name, is_at_top_level)`.
    """
    return _Outliner(graph, skip).outline(graph.node, [], ends, top=True)


class _Outliner:
    def __init__(self, graph: Any, skip: Callable[[Any, str, bool], bool]) -> None:
        self._library = {f.signature.name: f for f in graph.library.function}
        self._skip = skip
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
            self._done[name] = self.outline(function.node_def, arguments, ends, False)
        return self._done[name]
