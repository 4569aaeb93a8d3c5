"""The one way to compile a function, and the one cache.

TensorFlow never frees what XLA has compiled: each new `tf.function` costs seconds, and
megabytes for good. So the user's code is traced apart from the loops around it, and
reduced to a `SharedGraph`, whose variables and data are inputs. Equal graphs are one
object, and a `Program` is compiled once for that object.
"""

import dataclasses
import functools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Concrete, GraphDef, Nest, NodeDef
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import graphs

T = TypeVar("T")
# A constant with more entries than this is large.
_MOST_KEPT = 2**16


class Cache:
    """Keeps the entries that were used last, each for as long as its owners live."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Any, list[object]]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        """Return an entry, or None."""
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: T, owners: Iterable[object] = ()) -> T:
        """Keep and return `value`. `owners` are the objects whose ids are in `key`."""
        self._entries[key] = value, [self._watch(owner, key) for owner in owners]
        self._entries.move_to_end(key)
        if len(self._entries) > self.capacity:
            self._entries.popitem(last=False)
        return value

    def _watch(self, owner: object, key: Hashable) -> object:
        """Drop the entry when `owner` dies, or else keep it alive, and its id taken."""
        try:
            return weakref.ref(owner, lambda _: self._entries.pop(key, None))
        except TypeError:
            return owner


#: Traces and shared graphs. Each holds what is learned of it or compiled for it.
CACHE = Cache(64)


def own_scope() -> AbstractContextManager[object]:
    """Copy TensorFlow's variable scope, for a trace that may fail.

    An error inside `tf.map_fn` leaves the scope changed, so that no strategy's
    `scope()` can be entered again.
    """
    scope = tf.compat.v1.get_variable_scope()
    return tf.compat.v1.variable_scope(scope, auxiliary_name_scope=False)


def needs_autograph(error: TypeError) -> bool:
    """Whether Python branched or looped on a tensor, or asked for its `len`."""
    is_operator = isinstance(error, tf.errors.OperatorNotAllowedInGraphError)
    return is_operator or "len is not well defined" in str(error)


def trace(function: Callable[..., Nest], *specs: Nest, xla: bool = False) -> Concrete:
    """Trace `function`. AutoGraph is slow, so it is used only where needed."""

    def call(*inputs: Nest) -> Nest:
        with own_scope():
            return function(*inputs)

    wrap = functools.partial(tf.function, call, jit_compile=xla or None)
    try:
        return wrap(autograph=False).get_concrete_function(*specs)
    except TypeError as error:
        if not needs_autograph(error):
            raise
        return wrap().get_concrete_function(*specs)


class Kernel:
    """The user's code as `kernel(arguments, inputs)`, which gives a list of tensors.

    It keeps the programs that are compiled around it, so they end when it does.
    """

    #: Whether it holds nothing of the user's, and so may serve other problems.
    is_shared = False

    def __init__(self, call: Callable[..., Sequence[tf.Tensor]]) -> None:
        self._call = call
        self.programs = Cache(32)

    def __call__(
        self, arguments: Sequence[tf.Tensor], inputs: Sequence[Nest]
    ) -> Sequence[tf.Tensor]:
        return self._call(arguments, inputs)


class Closure(NamedTuple):
    """A kernel with its inputs: the data, and the handles of variables."""

    kernel: Kernel
    inputs: list[Nest]

    def __call__(self, *arguments: tf.Tensor) -> Sequence[tf.Tensor]:
        return self.kernel(arguments, self.inputs)

    def fed(self, data: Sequence[Nest]) -> "Closure":
        """Return it with `data` before its inputs."""
        return Closure(self.kernel, [*data, *self.inputs])


class AnyLength(NamedTuple):
    """An input of a `Program`, with a `spec` that leaves its length open."""

    tensor: tf.Tensor
    spec: tf.TensorSpec


class SharedGraph(Kernel):
    """A graph that can be laid into another with any inputs.

    Args:
        graph: a `GraphDef`, which is changed.
        inputs: the names of the tensors to replace.
        outputs: the names of those to return.
        owner: the concrete function or its graph, if this is not to be shared.
    """

    def __init__(
        self,
        graph: GraphDef,
        inputs: list[str],
        outputs: list[str],
        owner: Concrete | tf.Graph | None = None,
    ) -> None:
        super().__init__(self._import)
        self._inputs, self._outputs, self._owner = inputs, outputs, owner
        self.is_shared = owner is None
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
            graphs.adopt_inner_functions(self._graph)

    def _import(
        self, arguments: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor]
    ) -> Sequence[tf.Tensor]:
        # An import cannot reach into an enclosing graph, as an op can.
        local = [tf.identity(tensor) for tensor in (*arguments, *inputs)]
        mapping = dict(zip(self._inputs, local, strict=True))
        return tf.graph_util.import_graph_def(self._graph, mapping, self._outputs)


def share(traced: Concrete) -> Closure:
    """Return a concrete function's graph, with its captures and constants as inputs.

    Large constants are always inputs, so that what is kept holds nobody's data.
    """
    graph = traced.graph.as_graph_def(add_shapes=True)
    graphs.release(graph)
    graphs.prune(graph, traced.graph)
    inputs = [tensor.name for tensor in traced.inputs]
    outputs = [tensor.name for tensor in traced.outputs]
    data = [node for node in graph.node if _is_data(node)]
    inner = (node for f in graph.library.function for node in f.node_def)
    calls_python = any("PyFunc" in node.op for node in graphs.all_nodes(graph))
    if calls_python or any(map(_is_large, inner)):
        # No input can stand for either, so this graph is not kept for others.
        own = SharedGraph(graph, inputs, outputs, traced)
        return Closure(own, list(traced.captured_inputs))
    digests = {
        place: graphs.digest([graphs.serialised(node.attr["value"])])
        for place, node in enumerate(data)
        if not _is_large(node)
    }
    key = graphs.graph_digest(
        graph,
        inputs + outputs,
        lambda node, key, top: top and key == "value" and _is_data(node),
    )

    # The graphs with this digest, each with the digests of the constants it has kept.
    none: list[tuple[dict[int, bytes], SharedGraph]] = []
    known = CACHE.get(key) or CACHE.put(key, none)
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
        match = kept, SharedGraph(graph, inputs, outputs)
        known.append(match)
    return Closure(match[1], [*traced.captured_inputs, *values])


def _size(constant: NodeDef) -> int:
    return math.prod(d.size for d in constant.attr["value"].tensor.tensor_shape.dim)


def _is_large(node: NodeDef) -> bool:
    """Whether a node is a large constant, and not one number repeated."""
    if node.op != "Const" or _size(node) <= _MOST_KEPT:
        return False
    return node.attr["value"].ByteSize() > _MOST_KEPT


def _is_data(node: NodeDef) -> bool:
    """Whether a node is a constant, and not a shape or an axis."""
    if node.op != "Const":
        return False
    dtype = tf.as_dtype(node.attr["value"].tensor.dtype)
    if dtype.is_integer or dtype.is_bool:
        return _size(node) > 8
    return dtype.is_floating or dtype.is_complex


@dataclass(eq=False)
class _Compiled:
    """What a `Program` runs. It holds none of the program's inputs."""

    concrete: Concrete
    has_run: bool = False
    #: If XLA could not compile it: the error, and the plain graph in its place.
    refusal: str | None = None
    fallback: Concrete | None = None

    @functools.cached_property
    def call_inline(self) -> Callable[[list[tf.Tensor]], list[tf.Tensor]]:
        """TensorFlow runs a single eager op in the caller's thread, a call included."""
        name, captured = self.concrete.name, self.concrete.captured_inputs
        dtypes = [output.dtype for output in self.concrete.outputs]
        return lambda tensors: tf.raw_ops.StatefulPartitionedCall(
            args=tensors + captured, Tout=dtypes, f=name.decode()
        )


class Program:
    """`function(*args, *tensors)`, compiled once for all `args` of one pattern.

    Tensors, variables and floats in `args` are inputs, of which only the dtypes and
    shapes count. Tuples, lists and dataclasses are looked into. All else is part of
    the program, and must be hashable. So must `function`, which returns tensors.

    Args:
        function: what to compile.
        args: its first arguments, which are the same in each call.
        specs: the shapes and dtypes of the tensors that each call adds.
        xla: whether to compile with XLA.
        insist: raise if XLA cannot, where otherwise a plain graph would run.
        inline: run a graph in the calling thread, op after op. Waking TensorFlow's
            threads takes longer than a small graph does.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        args: Sequence[Nest],
        specs: Sequence[tf.TensorSpec] = (),
        xla: bool = False,
        insist: bool = False,
        inline: bool = False,
    ) -> None:
        self._function, self._specs = function, specs
        self._xla, self._insist, self._inline = xla, insist, inline
        self._inputs = inputs = _Inputs()
        self._pattern = inputs.take(tuple(args))
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        key = function, self._pattern, tuple(specs), xla, tf32
        # A kernel that is not shared holds the user's data, and so then does this.
        owner = min(inputs.kernels, key=attrgetter("is_shared"), default=None)
        cache = CACHE if owner is None else owner.programs
        self._compiled = cache.get(key) or cache.put(key, _Compiled(self._trace(xla)))

    @property
    def refusal(self) -> str | None:
        """XLA's error, if a call has found that it cannot compile this."""
        return self._compiled.refusal

    def _trace(self, xla: bool) -> Concrete:
        function, pattern = self._function, self._pattern

        def call(values: list[Nest], *tensors: tf.Tensor) -> Nest:
            return function(*_filled(pattern, values), *tensors)

        return trace(call, self._inputs.values, *self._specs, xla=xla)

    def __call__(self, *tensors: tf.Tensor) -> Nest:
        compiled, flat = self._compiled, [*self._inputs.tensors, *tensors]
        concrete = (not self._insist and compiled.fallback) or compiled.concrete
        try:
            if self._inline:
                outputs = compiled.call_inline(flat)
            else:
                outputs = _internals.call_flat(concrete, flat)
        except tf.errors.OpError as error:
            if not self._xla or self._insist or compiled.has_run:
                raise
            concrete = self._trace(xla=False)
            outputs = _internals.call_flat(concrete, flat)
            compiled.refusal, compiled.fallback = error.message, concrete
        compiled.has_run = True
        structure = concrete.structured_outputs
        if type(structure) is list:
            return outputs
        return tf.nest.pack_sequence_as(structure, outputs)


class _Inputs:
    """Takes the inputs out of a program's arguments, and leaves a hashable pattern.

    In a pattern, a container is `(type, *parts)` and an input is `(place, *its type)`.
    """

    def __init__(self) -> None:
        self.values: list[Nest] = []
        self.tensors: list[tf.Tensor] = []  # The same, as `call_flat` takes them.
        self.kernels: list[Kernel] = []
        self._places: dict[int, int] = {}

    def take(self, item: Nest) -> Nest:
        if type(item) is AnyLength:
            return self._place(item.spec, [item.tensor]), item.spec
        if isinstance(item, tuple | list):
            return type(item), *map(self.take, item)
        if isinstance(item, float):
            item = scalar(item)
        if isinstance(item, tf.Tensor):
            if item.dtype == tf.resource:
                return (self._place_once(item, item),)
            return self._place(item, [item]), item.dtype.name, *item.shape.as_list()
        if isinstance(item, tf.Variable):
            if getattr(item, "distribute_strategy", None) is not None:
                return item.ref()  # As an input, it can be taken for another.
            place = self._place_once(item, item.handle)
            return place, tf.Variable, item.dtype.name, *item.shape.as_list()
        if dataclasses.is_dataclass(item):
            return type(item), *map(self.take, vars(item).values())
        if tf.is_tensor(item) or isinstance(item, tf.distribute.DistributedValues):
            parts = tf.nest.flatten(item, expand_composites=True)
            return self._place(item, parts), tf.type_spec_from_value(item)
        if isinstance(item, Kernel):
            self.kernels.append(item)
        return item

    def _place(self, value: Nest, tensors: list[tf.Tensor]) -> int:
        self.values.append(value)
        self.tensors += tensors
        return len(self.values) - 1

    def _place_once(self, value: Nest, handle: tf.Tensor) -> int:
        """XLA refuses a variable that is passed twice."""
        if id(value) not in self._places:
            self._places[id(value)] = self._place(value, [handle])
        return self._places[id(value)]


def _filled(pattern: Nest, values: Sequence[Nest]) -> Nest:
    """Undo `_Inputs.take`."""
    if not isinstance(pattern, tuple):
        return pattern.deref() if hasattr(pattern, "deref") else pattern
    head, *rest = pattern
    if isinstance(head, int):
        return values[head]
    parts = [_filled(part, values) for part in rest]
    return head(parts) if head in (tuple, list) else head(*parts)
