"""Traces of losses, kept while the loss lives and checked before each reuse."""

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


@dataclass
class Trace:
    """An objective's graph. It holds no reference to the user's function."""

    concrete: Any = None  # None if the loss runs only eagerly.
    bound: Bound | None = None
    cast: bool = False
    why_not_xla: str | None = None
    why_not_graph: Exception | None = None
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
    trace.concrete = trace.bound = trace.why_not_graph = None
    for cast in (False, True):
        try:
            trace.concrete = _concrete(objective, cast)
        except Exception as error:
            # Its traceback would keep the user's objects alive.
            trace.why_not_graph = trace.why_not_graph or error.with_traceback(None)
            continue
        trace.cast, trace.why_not_graph = cast, None
        trace.bound = bind(trace.concrete, objective)
        if sharing.has_assertions(trace.concrete):
            trace.why_not_xla = "XLA would skip the assertions in it"
        return


def _concrete(objective: Objective, cast: bool) -> Any:
    arguments = Arguments(objective.args, objective.layout, cast)
    specs = (
        tf.TensorSpec([objective.layout.size], objective.layout.dtype),
        list(map(tf.type_spec_from_value, arguments.tensors)),
    )

    def evaluate(point: tf.Tensor, tensors: list[Any]) -> list[tf.Tensor]:
        return list(objective.evaluate(point, arguments.packed(tensors)))

    try:
        return tf.function(evaluate, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        # AutoGraph is slow, and is needed only for `if` or `for` on a tensor.
        return tf.function(evaluate).get_concrete_function(*specs)


def bind(concrete: Any, objective: Objective) -> Bound:
    """Prepare a concrete function of `(*arguments, inputs)` for use in a loop."""
    if objective.strategy is None:
        return sharing.share(concrete)

    # A distributed graph is tied to its devices and collectives.
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        return concrete(*arguments, list(inputs))

    return Bound(call, [])
