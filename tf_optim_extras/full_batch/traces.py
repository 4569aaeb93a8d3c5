"""Traces of losses, kept while the loss lives and checked before each reuse."""

import contextlib
import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_optim_extras.full_batch import sharing
from tf_optim_extras.full_batch.arguments import Arguments
from tf_optim_extras.full_batch.objective import Objective
from tf_optim_extras.full_batch.sharing import Bound

_CAPACITY = 16
# Ops that raise the user's own errors, and that XLA silently drops.
_ASSERTIONS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
# How gradients of branches and loops keep their values when traced outside XLA.
_TAPE_STORAGE = {"OptionalFromValue", "EmptyTensorList"}


@dataclass
class Trace:
    """An objective's graph. It holds no reference to the user's function."""

    concrete: Any = None  # None if the loss runs only eagerly.
    bound: Bound | None = None
    bound_for_xla: Bound | None = None
    cast: bool = False  # See `Arguments`.
    why_not_xla: str | None = None
    why_not_graph: str | None = None
    announced: bool = False
    #: Iterations that fit in one chunk, by optimizer class and mode.
    chunks: dict[Any, int] = field(default_factory=dict)


_traces: OrderedDict[tuple[Any, ...], tuple[Trace, list[Any]]] = OrderedDict()


def cached(objective: Objective) -> Trace:
    """Return the objective's trace, which is empty the first time."""
    arguments = Arguments(objective.args, objective.layout, cast=False)
    owners: list[Any] = []
    for item in (*objective.identity, *objective.layout.variables, *arguments.fixed):
        # A bound method is a new object at each access.
        owners += [item.__self__, item.__func__] if inspect.ismethod(item) else [item]
    plain = (type(None), int, str, bytes)
    key = (
        *((type(o), o) if isinstance(o, plain) else id(o) for o in owners),
        objective.compile_replicas,
        arguments.signature(),
    )
    if key not in _traces:
        _traces[key] = Trace(), [_watch(owner, key) for owner in owners]
    _traces.move_to_end(key)
    if len(_traces) > _CAPACITY:
        _traces.popitem(last=False)
    return _traces[key][0]


def _watch(owner: Any, key: tuple[Any, ...]) -> Any:
    """Drop the trace when `owner` dies, or else keep it alive: its id is in the key."""
    traces = _traces
    try:
        return weakref.ref(owner, lambda _: traces.pop(key, None))
    except TypeError:
        return owner


def record(objective: Objective, trace: Trace) -> None:
    """Trace the objective into `trace`, or note why that cannot be done."""
    trace.concrete = trace.bound = trace.bound_for_xla = None
    try:
        trace.concrete = _concrete(objective, trace.cast, jit_compile=False)
    except Exception as error:
        # Only the text: a traceback would keep the user's objects alive.
        trace.why_not_graph = str(error) or type(error).__name__
        return
    trace.bound = trace.bound_for_xla = bind(trace.concrete, objective)
    ops = sharing.op_types(trace.concrete)
    if ops & _ASSERTIONS:
        trace.why_not_xla = "XLA would skip the assertions in it"
    if ops & _TAPE_STORAGE and objective.strategy is None:
        # If this fails, so will compiling, which then says why.
        with contextlib.suppress(Exception):
            for_xla = _concrete(objective, trace.cast, jit_compile=True)
            trace.bound_for_xla = bind(for_xla, objective)


def _concrete(objective: Objective, cast: bool, jit_compile: bool) -> Any:
    arguments = Arguments(objective.args, objective.layout, cast)
    specs = (
        tf.TensorSpec([objective.layout.size], objective.layout.dtype),
        list(map(tf.type_spec_from_value, arguments.tensors)),
    )

    def evaluate(point: tf.Tensor, tensors: list[Any]) -> list[tf.Tensor]:
        return list(objective.evaluate(point, arguments.packed(tensors)))

    return trace_function(evaluate, *specs, jit_compile=jit_compile)


def trace_function(
    function: Callable[..., Any], *specs: Any, jit_compile: bool = False
) -> Any:
    """Trace `function`. AutoGraph is slow, so it is used only where needed."""
    traced = functools.partial(tf.function, function, jit_compile=jit_compile or None)
    try:
        return traced(autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        return traced().get_concrete_function(*specs)


def bind(concrete: Any, objective: Objective) -> Bound:
    """Prepare a concrete function of `(*arguments, inputs)` for use in a loop."""
    if objective.strategy is None:
        return sharing.share(concrete)

    # A distributed graph is tied to its devices and collectives.
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        return concrete(*arguments, list(inputs))

    return Bound(call, [])
