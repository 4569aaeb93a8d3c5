"""Traces of losses, kept while the loss lives and checked before each reuse.

The check is exact. The loss is traced again, which is cheap without its gradient, and
the two graphs are compared: every op, every constant and every captured variable.
Nothing is evaluated, so no change can drown in rounding, and no weight is touched.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Args, Concrete, Nest, NodeDef
from tf_optim_extras.casts import LossyCastError
from tf_optim_extras.problem import graphs, mistakes, programs
from tf_optim_extras.problem.arguments import Arguments, Form
from tf_optim_extras.problem.objective import LossInfo, Objective
from tf_optim_extras.problem.programs import Closure, Kernel

T = TypeVar("T")


# Ops that raise the user's own errors, and that XLA silently drops.
_ASSERTIONS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
# Ops that raise on an index out of range, which XLA silently clamps or ignores.
_INDEXING = (
    *("Gather", "ResourceGather", "ScatterNd", "TensorScatter", "UnsortedSegment"),
    "SparseSoftmaxCrossEntropy",
)
# Ops that a GPU may compute in TensorFloat-32.
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "Depthwise", "CudnnRNN")
_ACTIVATIONS = {"Tanh", "Sigmoid", "Softplus", "Relu", "LeakyRelu", "Elu", "Selu"}
_UNSTEADY = (
    "It gives another graph each time, as when it draws NumPy or Python random "
    "numbers, and a trace would keep the first draw. Draw outside the loss, and pass "
    "the result in `args`"
)
# How gradients of branches and loops keep their values when traced outside XLA.
_TAPE_STORAGE = {"OptionalFromValue", "EmptyTensorList"}

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_ABOUT_DTYPES = re.compile(r"\b(u?int\d\d?|b?float\d*|double|half|bool)\b")
_ABOUT_OBJECTS = re.compile(r"NumPy array|numpy type|datetime|timedelta|\bstr(ing)?\b")


class Fingerprint(NamedTuple):
    """All that determines a traced loss."""

    digest: bytes
    captures: list[tf.Tensor]  # The handles of variables, and eager tensors.
    functions: list[object]  # Those that `tf.py_function` and its like call.
    with_gradient: bool
    #: Whether workers talk in it. Each trace numbers their messages anew.
    collective: bool

    def has_the_values_of(self, other: "Fingerprint") -> bool:
        """Whether the two are equal, except perhaps in their Python functions."""
        return self.digest == other.digest and all(
            map(_same, self.captures, other.captures)
        )

    def matches(self, other: "Fingerprint") -> bool:
        """Whether a trace of one may stand for the other."""
        return self.has_the_values_of(other) and self.functions == other.functions


@dataclass(frozen=True, eq=False)
class Trace:
    """What is known of an objective. It holds no reference to the user's function."""

    info: LossInfo
    form: Form  # Of the arguments.
    concrete: Concrete | None = None  # None if the loss runs only eagerly.
    closure: Closure | None = None
    closure_for_xla: Closure | None = None
    why_not_xla: str | None = None
    why_not_graph: str | None = None
    fingerprint: Fingerprint | None = None  # None if the loss was promised fixed.
    #: Those in `args` that are part of the trace. The key lacks any in a list.
    integers: list[int] = field(default_factory=list)
    #: Whether code outside TensorFlow computes a part for which it gives no gradient.
    may_be_cut: bool = False
    has_indices: bool = False
    has_float16: bool = False
    has_float32_products: bool = False
    has_products: bool = True  # Of matrices. Without a graph, it may have.
    widest_activation: int = 0  # The most numbers that one is applied to.
    #: What later calls need not find again, such as the traces of derivatives.
    notes: dict[Hashable, Any] = field(default_factory=dict)

    def noted(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return `find()`, or what it gave for this key before."""
        if key not in self.notes:
            self.notes[key] = find()
        return self.notes[key]


def current(
    objective: Objective,
    given: Arguments,
    compile_replicas: bool,
    eager: bool,
    fixed_loss: bool = False,
) -> tuple[Trace, int]:
    """Return a trace of the objective as it is now, and the evaluations spent.

    `given` holds the objective's `args`. The weights are left as they were.
    """
    if eager:
        arguments = next(_accepted(objective, given))
        _refuse_squares(objective, arguments, None)
        return _untraced(objective, arguments), 2
    key, owners = _key(objective, given, compile_replicas)
    trace, spent = programs.CACHE.get(key), 0
    if trace is not None and trace.concrete is None:
        seen, spent = _untraced(objective, next(_accepted(objective, given))), 2
        if (seen.info, seen.form) != (trace.info, trace.form):
            trace = replace(trace, info=seen.info, form=seen.form, notes={})
    elif trace is None or not _is_current(trace, objective, given, fixed_loss):
        trace, spent = _new_trace(objective, given, compile_replicas, fixed_loss)
    return programs.CACHE.put(key, trace, owners), spent


def _is_current(
    trace: Trace, objective: Objective, given: Arguments, fixed_loss: bool
) -> bool:
    arguments = given.in_form(trace.form)
    if fixed_loss or (old := trace.fingerprint) is None:
        return fixed_loss and _integers(arguments) == trace.integers
    try:
        return old.matches(_fingerprint(objective, arguments, old.with_gradient))
    except Exception:  # A real error comes again, eagerly.
        return False


def _integers(arguments: Arguments) -> list[int]:
    return [leaf for leaf in arguments.fixed if isinstance(leaf, int)]


def _new_trace(
    objective: Objective, given: Arguments, compile_replicas: bool, fixed_loss: bool
) -> tuple[Trace, int]:
    """Run the loss eagerly, so that its errors have their own tracebacks, and trace it.

    That run takes no gradient. An eager one needs many times the memory of the
    compiled loop, and TensorFlow's allocators never give back what they once held.
    """
    untraceable: list[tuple[Arguments, str]] = []
    spent = 0
    for arguments in _accepted(objective, given):
        outcome = _record(objective, arguments, compile_replicas, fixed_loss)
        spent += 1
        if isinstance(outcome, Trace):
            _refuse_squares(objective, arguments, outcome.concrete)
            return outcome, spent
        untraceable.append((arguments, outcome))
    arguments, reason = untraceable[0]
    _refuse_squares(objective, arguments, None)
    seen = _untraced(objective, arguments)
    return replace(seen, why_not_graph=reason, may_be_cut=True), spent + 1


def _untraced(objective: Objective, arguments: Arguments) -> Trace:
    """Return what an eager evaluation with its gradient shows."""
    point = objective.layout.read()
    try:
        info = objective.evaluate(point, objective.sample(arguments.packed()))[1]
    finally:
        objective.layout.write(point)
    # Without a graph to look at, any float32 weight may be part of a product.
    single = any(v.dtype == tf.float32 for v in objective.layout.variables)
    return Trace(info, arguments.form, has_float32_products=single)


def _accepted(objective: Objective, given: Arguments) -> Iterator[Arguments]:
    """For each way to hold the data, yield them in the first dtypes that run eagerly.

    If none does, raise the error that says most.
    """
    errors: list[Exception] = []
    start, has_run = objective.layout.read(), False
    for held in given.candidates():
        for arguments in held:
            try:
                objective.sketch(arguments.packed(), with_gradient=False)
            except Exception as error:
                if arguments.form.lists:  # Data left as lists fail in misleading ways.
                    errors.append(error)
                continue
            finally:
                objective.layout.write(start)
            has_run = True
            yield arguments
            break
    if not has_run:
        raise _most_telling(errors, given.in_form(Form(frames=True)))


def _most_telling(errors: list[Exception], arguments: Arguments) -> Exception:
    """Prefer an error that is not about dtypes, and then a cast that was refused."""
    error = min(
        errors,
        key=lambda error: (
            bool(_ABOUT_DTYPES.search(str(error))),
            not isinstance(error, LossyCastError),
        ),
    )
    others = arguments.not_numbers()
    if others and _ABOUT_OBJECTS.search(str(error)):
        refusal = TypeError(
            f"The function seems to compute with {' or '.join(others)}, which holds no "
            "numbers. Convert it first. For dates, subtract the first and divide by a "
            'unit, such as `np.timedelta64(1, "D")`.'
        )
        refusal.__cause__ = error
        return refusal
    return error


def _refuse_squares(
    objective: Objective, arguments: Arguments, concrete: Concrete | None
) -> None:
    """Raise if the loss broadcasts a column against a vector by mistake."""
    if objective.strategy is not None:
        return
    if concrete is not None and mistakes.may_broadcast(concrete):
        graph, _, outputs = forward_graph(objective, arguments)
        mistakes.refuse_squares(graph, outputs, objective.has_residuals)
    if objective.has_residuals and (concrete is None or graphs.calls_others(concrete)):
        blocks = objective.results(arguments.packed())
        mistakes.refuse_square_blocks(blocks, arguments.tensors)


def refuse_rounding(objective: Objective, arguments: Arguments, trace: Trace) -> None:
    """Raise if the loss itself rounds data to a float32 that destroys them."""
    in_float32 = any(v.dtype == tf.float32 for v in objective.layout.variables)
    if not in_float32 or trace.concrete is None or objective.strategy is not None:
        return

    def rounded() -> list[bool]:
        inputs = forward_graph(objective, arguments)[1]
        return [isinstance(t, tf.Tensor) and mistakes.is_rounded(t) for t in inputs]

    for place, error in mistakes.fragile(arguments).items():
        if trace.noted("rounded", rounded)[place]:
            raise error


def forward_graph(
    objective: Objective, arguments: Arguments
) -> tuple[tf.Graph, list[tf.Tensor], list[tf.Tensor]]:
    """Return a graph of `objective.results` to look at, its inputs and its outputs."""
    inputs: list[tf.Tensor] = []

    def call(fed: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs[:] = fed
        return objective.results(arguments.packed(fed))

    graph, outputs = _graph_of(call, arguments.tensors)
    graphs.release(graph.as_graph_def())
    return graph, inputs, outputs


def _key(
    objective: Objective, arguments: Arguments, compile_replicas: bool
) -> tuple[tuple[object, ...], list[object]]:
    """Return the objective's key in the cache, and the objects whose ids are in it."""
    owners: list[object] = []
    for item in (*objective.identity, *objective.layout.variables, *arguments.fixed):
        # A bound method is a new object at each access.
        owners += [item.__self__, item.__func__] if inspect.ismethod(item) else [item]
    plain = (type(None), int, str, bytes)
    ids = ((type(o), o) if isinstance(o, plain) else id(o) for o in owners)
    return (*ids, compile_replicas, arguments.signature()), owners


def _record(
    objective: Objective, arguments: Arguments, compile_replicas: bool, fixed_loss: bool
) -> Trace | str:
    """Return the objective's trace, or the reason why it has none."""
    learned = []

    def evaluate(objective: Objective, point: tf.Tensor, args: Args) -> list[tf.Tensor]:
        found, info = objective.evaluate(point, args, compile_replicas)
        learned.append(info)
        return list(found)

    point = tf.TensorSpec([objective.layout.size], objective.layout.dtype)
    try:
        before = None if fixed_loss else _fingerprint(objective, arguments)
        concrete = traced(evaluate, objective, [point], arguments)
        if before is not None and not before.collective:
            after = _fingerprint(objective, arguments, before.with_gradient)
            if not after.has_the_values_of(before):
                return _UNSTEADY
    except Exception as error:
        # Only the text: a traceback would keep the user's objects alive.
        return str(error) or type(error).__name__
    info, by_dtype = learned[-1], graphs.op_types(concrete)
    ops = set().union(*by_dtype.values())
    closure = for_xla = bind(concrete, objective)
    if ops & _TAPE_STORAGE and objective.strategy is None:
        # If this fails, so will compiling, which then says why.
        with contextlib.suppress(Exception):
            again = traced(evaluate, objective, [point], arguments, xla=True)
            for_xla = bind(again, objective)
    return Trace(
        info,
        arguments.form,
        concrete,
        closure,
        for_xla,
        "XLA would skip the assertions in it" if ops & _ASSERTIONS else None,
        fingerprint=before,
        integers=_integers(arguments),
        may_be_cut=not ops.isdisjoint(_PYTHON_OPS) and not _has_own_gradient(concrete),
        has_indices=any(op.startswith(_INDEXING) for op in ops),
        has_products=any(op.startswith(_PRODUCTS) for op in ops),
        widest_activation=graphs.largest_output(concrete, ops & _ACTIVATIONS),
        has_float16=bool(by_dtype[tf.float16]),
        has_float32_products=any(
            op.startswith(_PRODUCTS) for op in by_dtype[tf.float32]
        ),
    )


def _has_own_gradient(concrete: Concrete) -> bool:
    return _uses_users_gradient(graphs.all_nodes(concrete.graph.as_graph_def()))


def _uses_users_gradient(nodes: Iterable[NodeDef]) -> bool:
    custom = filter(None, map(_internals.custom_gradient_of, nodes))
    return not all(map(_internals.is_tensorflows_gradient, custom))


def bind(concrete: Concrete, objective: Objective) -> Closure:
    """Prepare a concrete function of `(*arguments, inputs)` for use in a loop."""
    if objective.strategy is None:
        return programs.share(concrete)

    # A distributed graph is tied to its devices and collectives.
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Nest]) -> Nest:
        return concrete(*arguments, list(inputs))

    return Closure(Kernel(call), [])


def traced(
    function: Callable[..., Nest],
    objective: Objective,
    specs: Sequence[tf.TensorSpec],
    arguments: Arguments,
    xla: bool = False,
) -> Concrete:
    """Trace `function(objective, *tensors, args)`, with the fed `args` as a list."""

    def call(*inputs: Nest) -> Nest:
        return function(objective, *inputs[:-1], arguments.packed(inputs[-1]))

    fed = list(map(tf.type_spec_from_value, arguments.tensors))
    return programs.trace(call, *specs, fed, xla=xla)


def _fingerprint(
    objective: Objective, arguments: Arguments, with_gradient: bool = False
) -> Fingerprint:
    """Return the fingerprint of the loss as it is now."""
    names = []

    def call(fed: list[tf.Tensor]) -> list[tf.Tensor]:
        tensors, term_names = objective.sketch(arguments.packed(fed), with_gradient)
        names.append(term_names)
        return tensors

    graph, outputs = _graph_of(call, arguments.tensors)
    definition = graph.as_graph_def()
    nodes = list(graphs.all_nodes(definition))
    users_gradient = _uses_users_gradient(nodes)
    graphs.release(definition)
    if users_gradient and not with_gradient:
        # Such a gradient is the user's code too, and the forward graph lacks it.
        return _fingerprint(objective, arguments, with_gradient=True)
    ends = [tensor.name for tensor in (*graph.internal_captures, *outputs)]
    structure = graphs.graph_digest(
        definition, ends, lambda node, key, _: key == "token" and node.op in _PYTHON_OPS
    )
    tokens = [node.attr["token"].s for node in nodes if node.op in _PYTHON_OPS]
    return Fingerprint(
        graphs.digest([structure, names[-1]]),
        list(graph.external_captures),
        [_internals.python_function_of(token.decode()) for token in tokens],
        with_gradient,
        any(node.op.startswith("Collective") for node in nodes),
    )


def _graph_of(
    function: Callable[[list[tf.Tensor]], list[tf.Tensor]], fed: list[tf.Tensor]
) -> tuple[tf.Graph, list[tf.Tensor]]:
    if all(isinstance(tensor, tf.Tensor) for tensor in fed):
        # This takes a half to two thirds of the time of a `tf.function`.
        graph = _internals.function_graph()
        # What needs AutoGraph is tried with it below, and other errors come again.
        unless_autograph = contextlib.suppress(TypeError)
        with unless_autograph, graph.as_default(), programs.own_scope():
            inputs = [tf.compat.v1.placeholder(t.dtype, t.shape) for t in fed]
            return graph, function(inputs)
    concrete = programs.trace(function, list(map(tf.type_spec_from_value, fed)))
    return concrete.graph, concrete.outputs


def _same(old: tf.Tensor, new: tf.Tensor) -> bool:
    if old is new:
        return True
    if old.dtype != new.dtype or old.dtype in (tf.resource, tf.variant):
        return False
    return np.array_equal(old.numpy(), new.numpy(), equal_nan=old.dtype.is_floating)
