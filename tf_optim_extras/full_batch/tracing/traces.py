"""Traces of losses, kept while the loss lives and checked before each reuse."""

import contextlib
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_optim_extras.data import has_pandas
from tf_optim_extras.full_batch.objectives.arguments import Arguments
from tf_optim_extras.full_batch.objectives.objective import Facts, Objective
from tf_optim_extras.full_batch.tracing import fingerprints, sharing
from tf_optim_extras.full_batch.tracing.fingerprints import Fingerprint
from tf_optim_extras.full_batch.tracing.recording import (
    trace_function as trace_function,
)
from tf_optim_extras.full_batch.tracing.recording import traced
from tf_optim_extras.full_batch.tracing.sharing import Closure

_CAPACITY = 16
# Ops that raise the user's own errors, and that XLA silently drops.
_ASSERTIONS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
# Ops that raise on an index out of range, which XLA silently clamps or ignores.
_INDEXING = (
    *("Gather", "ResourceGather", "ScatterNd", "TensorScatter", "UnsortedSegment"),
    "SparseSoftmaxCrossEntropy",
)
# Ops that a GPU may compute in TensorFloat-32.
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise", "CudnnRNN")
_UNSTEADY = (
    "It gives another graph each time, as when it draws NumPy or Python random "
    "numbers, and a trace would keep the first draw. Draw outside the loss, and pass "
    "the result in `args`"
)
# How gradients of branches and loops keep their values when traced outside XLA.
_TAPE_STORAGE = {"OptionalFromValue", "EmptyTensorList"}


@dataclass(frozen=True, eq=False)
class Trace:
    """What is known of an objective. It holds no reference to the user's function."""

    facts: Facts
    cast: bool  # See `Arguments`.
    concrete: Any = None  # None if the loss runs only eagerly.
    closure: Closure | None = None
    closure_for_xla: Closure | None = None
    why_not_xla: str | None = None
    why_not_graph: str | None = None
    fingerprint: Fingerprint | None = None  # None if the loss was promised fixed.
    has_indices: bool = False
    has_float16: bool = False
    has_float32_products: bool = False


_traces: OrderedDict[tuple[Any, ...], tuple[Trace, list[Any]]] = OrderedDict()


def current(
    objective: Objective,
    given: Arguments,
    compile_replicas: bool,
    eager: bool,
    fixed_loss: bool = False,
) -> tuple[Trace, int]:
    """Return a trace of the objective as it is now, and the evaluations spent.

    `given` holds the objective's `args`, not cast. The weights are left as they were.
    """
    if eager:
        return _untraced(objective, given)
    key, owners = _key(objective, given, compile_replicas)
    trace, spent = _traces.get(key, (None,))[0], 0
    if trace is not None and trace.concrete is None:
        seen, spent = _untraced(objective, given)
        if (seen.facts, seen.cast) != (trace.facts, trace.cast):
            trace = replace(trace, facts=seen.facts, cast=seen.cast)
    elif trace is None or not _is_current(trace, objective, given, fixed_loss):
        trace, spent = _new_trace(objective, given, compile_replicas, fixed_loss)
    _traces[key] = trace, [_watch(owner, key) for owner in owners]
    _traces.move_to_end(key)
    if len(_traces) > _CAPACITY:
        _traces.popitem(last=False)
    return trace, spent


def _is_current(
    trace: Trace, objective: Objective, given: Arguments, fixed_loss: bool
) -> bool:
    if fixed_loss or (old := trace.fingerprint) is None:
        return fixed_loss
    arguments = given.with_cast(trace.cast)
    try:
        return old.matches(fingerprints.take(objective, arguments, old.with_gradient))
    except Exception:  # A real error comes again, eagerly.
        return False


def _new_trace(
    objective: Objective, given: Arguments, compile_replicas: bool, fixed_loss: bool
) -> tuple[Trace, int]:
    """Run the loss eagerly, so that its errors have their own tracebacks, and trace it.

    That run takes no gradient. An eager one needs many times the memory of the
    compiled loop, and TensorFlow's allocators never give back what they once held.
    """
    _, arguments, spent = _eagerly(
        objective, given, lambda args: objective.sketch(args, with_gradient=False)
    )
    outcome = _record(objective, arguments, compile_replicas, fixed_loss)
    if not isinstance(outcome, Trace) and has_pandas(objective.args):
        # Eagerly, arithmetic of pandas on a variable works, but cuts the gradient.
        outcome = _record(
            objective, given.with_cast(True), compile_replicas, fixed_loss
        )
    if isinstance(outcome, Trace):
        return outcome, spent
    seen, more = _untraced(objective, arguments)
    return replace(seen, why_not_graph=outcome), spent + more


def _untraced(objective: Objective, given: Arguments) -> tuple[Trace, int]:
    """Return what an eager evaluation with its gradient shows."""
    point = objective.layout.read()
    (_, facts), arguments, spent = _eagerly(
        objective, given, lambda args: objective.evaluate(point, objective.sample(args))
    )
    # Without a graph to look at, any float32 weight may be part of a product.
    single = any(v.dtype == tf.float32 for v in objective.layout.variables)
    return Trace(facts, arguments.cast, has_float32_products=single), spent


def _eagerly(
    objective: Objective, given: Arguments, run: Callable[[Any], Any]
) -> tuple[Any, Arguments, int]:
    """Call `run(args)`, and again with arrays in the weights' dtype if that fails.

    Returns its result, the arguments that worked, and the number of calls.
    """
    start = objective.layout.read()
    try:
        return run(given.packed()), given, 1
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        cast = given.with_cast(True)
        if cast.signature() == given.signature():
            raise
        return run(cast.packed()), cast, 2
    finally:
        objective.layout.write(start)


def _key(
    objective: Objective, arguments: Arguments, compile_replicas: bool
) -> tuple[Any, list[Any]]:
    """Return the objective's key in the cache, and the objects whose ids are in it."""
    owners: list[Any] = []
    for item in (*objective.identity, *objective.layout.variables, *arguments.fixed):
        # A bound method is a new object at each access.
        owners += [item.__self__, item.__func__] if inspect.ismethod(item) else [item]
    plain = (type(None), int, str, bytes)
    ids = ((type(o), o) if isinstance(o, plain) else id(o) for o in owners)
    return (*ids, compile_replicas, arguments.signature()), owners


def _watch(owner: Any, key: tuple[Any, ...]) -> Any:
    """Drop the trace when `owner` dies, or else keep it alive: its id is in the key."""
    traces = _traces
    try:
        return weakref.ref(owner, lambda _: traces.pop(key, None))
    except TypeError:
        return owner


def _record(
    objective: Objective, arguments: Arguments, compile_replicas: bool, fixed_loss: bool
) -> Trace | str:
    """Return the objective's trace, or the reason why it has none."""
    learned, cast = [], arguments.cast

    def evaluate(objective: Objective, point: tf.Tensor, args: Any) -> list[tf.Tensor]:
        found, facts = objective.evaluate(point, args, compile_replicas)
        learned.append(facts)
        return list(found)

    point = tf.TensorSpec([objective.layout.size], objective.layout.dtype)
    try:
        before = None if fixed_loss else fingerprints.take(objective, arguments)
        concrete = traced(evaluate, objective, [point], cast)
        if before is not None and not before.collective:
            after = fingerprints.take(objective, arguments, before.with_gradient)
            if not after.has_the_values_of(before):
                return _UNSTEADY
    except Exception as error:
        # Only the text: a traceback would keep the user's objects alive.
        return str(error) or type(error).__name__
    facts, by_dtype = learned[-1], sharing.op_types(concrete)
    ops = set().union(*by_dtype.values())
    closure = for_xla = bind(concrete, objective)
    if ops & _TAPE_STORAGE and objective.strategy is None:
        # If this fails, so will compiling, which then says why.
        with contextlib.suppress(Exception):
            again = traced(evaluate, objective, [point], cast, jit_compile=True)
            for_xla = bind(again, objective)
    return Trace(
        facts,
        cast,
        concrete,
        closure,
        for_xla,
        "XLA would skip the assertions in it" if ops & _ASSERTIONS else None,
        fingerprint=before,
        has_indices=any(op.startswith(_INDEXING) for op in ops),
        has_float16=bool(by_dtype[tf.float16]),
        has_float32_products=any(
            op.startswith(_PRODUCTS) for op in by_dtype[tf.float32]
        ),
    )


def bind(concrete: Any, objective: Objective) -> Closure:
    """Prepare a concrete function of `(*arguments, inputs)` for use in a loop."""
    if objective.strategy is None:
        return sharing.share(concrete)

    # A distributed graph is tied to its devices and collectives.
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        return concrete(*arguments, list(inputs))

    return Closure(call, [])
