"""Traces of losses, kept while the loss lives and checked before each reuse.

The check is exact: the loss must give the same `transcripts` or `fingerprints` again.
A small and plain loss is traced for data of any length, so that one trace serves all.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_optim_extras._types import Args, Concrete, Nest
from tf_optim_extras.casts import LossyCastError
from tf_optim_extras.data import NO_UNIT
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import (
    fingerprints,
    graphs,
    mistakes,
    programs,
    transcripts,
)
from tf_optim_extras.problem.arguments import Arguments, Form
from tf_optim_extras.problem.bounds import Box, clipped
from tf_optim_extras.problem.fingerprints import PYTHON_OPS, Fingerprint, forward_graph
from tf_optim_extras.problem.objective import LossInfo, Objective
from tf_optim_extras.problem.programs import AnyLength, Closure, Kernel
from tf_optim_extras.problem.transcripts import Transcript
from tf_optim_extras.tensors import epsilon, nudged

T = TypeVar("T")

#: The most unknowns of a small problem.
MOST_SMALL = 64
# The most numbers that its ops may compute. They take a millisecond or two.
_MOST_WORK = 2**19
# Computing this many takes as long as recording one op in a graph.
_WORK_PER_RECORDED_OP = 10**5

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

_ABOUT_DTYPES = re.compile(r"\b(u?int\d\d?|b?float\d*|double|half|bool)\b")
_ABOUT_OBJECTS = re.compile(r"NumPy array|numpy type|datetime|timedelta|\bstr(ing)?\b")


class Wishes(NamedTuple):
    """What a call asks of its trace."""

    compile_replicas: bool
    eager: bool
    fixed_loss: bool
    box: Box | None  # Outside it, the loss must not be evaluated.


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
    transcript: Transcript | None = None  # If that is the quicker check.
    #: Whether the longest axis of each argument has been left open.
    any_length: bool = False
    is_plain: bool = False  # See `Fingerprint`.
    is_quick_eagerly: bool = False  # Whether a call takes less than recording it.
    work: int = 0  # The numbers that the ops of the loss compute, if it has a graph.
    has_loops: bool = False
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
    #: The same, for what holds at any length of the data.
    general_notes: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def is_light(self) -> bool:
        """Whether XLA has little to gain on the loss. Loops are its best case."""
        return self.work <= _MOST_WORK and not self.has_loops

    def noted(self, key: Hashable, find: Callable[[], T], general: bool = False) -> T:
        """Return `find()`, or what it gave for this key before."""
        notes = self.general_notes if general else self.notes
        if key not in notes:
            notes[key] = find()
        return notes[key]


def of_any_length(arguments: Arguments) -> list[AnyLength]:
    """Return the fed tensors, for a program that leaves their lengths open."""
    return list(map(AnyLength, arguments.tensors, arguments.specs(any_length=True)))


def current(
    objective: Objective, given: Arguments, wishes: Wishes
) -> tuple[Trace, int]:
    """Return a trace of the objective as it is now, and the evaluations spent.

    `given` holds the objective's `args`. The weights are left as they were.
    """
    if wishes.eager:
        arguments = accepted(objective, given)
        _refuse_squares(objective, arguments, None)
        return _untraced(objective, arguments), 2
    identity, owners = _identity(objective, given, wishes.compile_replicas)
    key, spent = (identity, given.signature()), 0
    trace = programs.CACHE.get(key)
    if trace is not None and trace.concrete is None:
        seen, spent = _untraced(objective, accepted(objective, given)), 2
        if (seen.info, seen.form) != (trace.info, trace.form):
            trace = replace(trace, info=seen.info, form=seen.form, notes={})
        return programs.CACHE.put(key, trace, owners), spent
    known, general = trace, (identity, given.signature(any_length=True), "any length")
    if (found := known or programs.CACHE.get(general)) is not None:
        trace = _if_current(found, objective, given, wishes, is_new=known is None)
    if trace is None:
        trace, spent = _new_trace(objective, given, wishes)
    if trace is not known:
        if trace.any_length:
            programs.CACHE.put(general, trace, owners)
        programs.CACHE.put(key, trace, owners)
    return trace, spent


def _if_current(
    trace: Trace, objective: Objective, given: Arguments, wishes: Wishes, is_new: bool
) -> Trace | None:
    """Return the trace if it stands for the loss. `is_new` is said of the length."""
    arguments, old = given.in_form(trace.form), trace.fingerprint
    if wishes.fixed_loss and _integers(arguments) != trace.integers:
        return None
    if wishes.fixed_loss and not is_new:
        return trace
    if old is None and not wishes.fixed_loss:
        return None
    try:
        if is_new and not _may_leave_lengths_open(objective, arguments):
            return None
        now = trace.transcript and transcripts.take(objective, arguments)
        if not (now and trace.transcript and now.matches(trace.transcript)):
            again = objective, arguments, trace.any_length
            if old and not old.matches(fingerprints.take(*again, old.with_gradient)):
                return None
            if trace.any_length and not _agrees(trace, objective, arguments, wishes):
                return None
            trace = replace(trace, transcript=now) if now else trace
    except Exception:  # A real error comes again, eagerly.
        return None
    return _at_length_of(now, trace) if is_new and now else trace


def _at_length_of(transcript: Transcript, trace: Trace) -> Trace | None:
    """Return a trace of any length with the sizes of one call, if it suits that."""
    if _work(transcript.ops) > _MOST_WORK or mistakes.has_broadcast(transcript.ops):
        return None
    return replace(
        trace,
        transcript=transcript,
        work=_work(transcript.ops),
        widest_activation=_widest_activation(transcript.ops),
        notes={},
    )


def _agrees(
    trace: Trace, objective: Objective, arguments: Arguments, wishes: Wishes
) -> bool:
    """Whether a trace of any length gives the eager loss, at a point without zeros.

    It does not if Python has taken the unknown length, None, for a number.
    """
    layout, spec = objective.layout, tf.TensorSpec([objective.layout.size], tf.float64)
    assert trace.closure is not None
    closure = trace.closure.fed(of_any_length(arguments))
    evaluate = programs.Program(
        in_float64, [closure, layout.dtype], [spec], inline=True
    )
    start = layout.read()
    try:
        value = float(evaluate(scalar(clipped(wishes.box, nudged(start))))[1])
        wanted = float(objective.sketch(arguments.packed(), with_gradient=False)[0][0])
    finally:
        layout.write(start)
    precision = max(layout.epsilon, epsilon(trace.info.dtype))
    return abs(value - wanted) <= precision ** (2 / 3) * abs(wanted)


def _work(ops: Sequence[graphs.Op]) -> int:
    return sum(op.size for op in ops)


def _widest_activation(ops: Sequence[graphs.Op]) -> int:
    return max((op.size for op in ops if op.kind in _ACTIVATIONS), default=0)


def _integers(arguments: Arguments) -> list[int]:
    return [leaf for leaf in arguments.fixed if isinstance(leaf, int)]


def _new_trace(
    objective: Objective, given: Arguments, wishes: Wishes
) -> tuple[Trace, int]:
    """Run the loss eagerly, so that its errors have their own tracebacks, and trace it.

    That run takes no gradient. An eager one needs many times the memory of the
    compiled loop, and TensorFlow's allocators never give back what they once held.
    """
    untraceable: list[tuple[Arguments, str]] = []
    spent = 0
    for arguments in _forms_that_run(objective, given):
        outcome = _record(objective, arguments, wishes)
        spent += 1
        if isinstance(outcome, Trace):
            if not outcome.any_length:  # Such a trace has no square.
                _refuse_squares(objective, arguments, outcome.concrete)
            return outcome, spent
        untraceable.append((arguments, outcome))
    arguments, reason = untraceable[0]
    if NO_UNIT in reason:  # Older versions of TensorFlow let dates pass eagerly.
        raise _most_telling([TypeError(reason)], given.in_form(Form(frames=True)))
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


def accepted(objective: Objective, given: Arguments) -> Arguments:
    """Return the arguments in the first form in which the objective runs eagerly."""
    return next(_forms_that_run(objective, given))


def _forms_that_run(objective: Objective, given: Arguments) -> Iterator[Arguments]:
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


def _identity(
    objective: Objective, arguments: Arguments, compile_replicas: bool
) -> tuple[tuple[object, ...], list[object]]:
    """Return what tells objectives apart, and the objects whose ids are in that."""
    owners: list[object] = []
    for item in (*objective.identity, *objective.layout.variables, *arguments.fixed):
        # A bound method is a new object at each access.
        owners += [item.__self__, item.__func__] if inspect.ismethod(item) else [item]
    plain = (type(None), int, str, bytes)
    ids = ((type(o), o) if isinstance(o, plain) else id(o) for o in owners)
    return (*ids, compile_replicas), owners


def _record(objective: Objective, arguments: Arguments, wishes: Wishes) -> Trace | str:
    """Return the objective's trace, or the reason why it has none."""
    if _may_leave_lengths_open(objective, arguments):
        with contextlib.suppress(Exception):  # Then it needs to know the length.
            trace = _traced_loss(objective, arguments, wishes, any_length=True)
            if isinstance(trace, Trace):
                fitted = _at_length_of(transcripts.take(objective, arguments), trace)
                if fitted and _agrees(fitted, objective, arguments, wishes):
                    return fitted
    trace = _traced_loss(objective, arguments, wishes, any_length=False)
    if isinstance(trace, Trace) and trace.is_plain and trace.is_quick_eagerly:
        with contextlib.suppress(Exception):  # The fingerprint serves alone.
            return replace(trace, transcript=transcripts.take(objective, arguments))
    return trace


def _may_leave_lengths_open(objective: Objective, arguments: Arguments) -> bool:
    if not (arguments.form.lists and _is_direct(objective, arguments)):
        return False
    longest = max(map(mistakes.size_of, arguments.tensors), default=0)
    return 1 < longest <= _MOST_WORK and objective.layout.size <= MOST_SMALL


def _is_direct(objective: Objective, arguments: Arguments) -> bool:
    """Whether it is the user's function of dense tensors, on one device."""
    is_dense = all(isinstance(tensor, tf.Tensor) for tensor in arguments.tensors)
    return objective.is_direct and objective.strategy is None and is_dense


def _traced_loss(
    objective: Objective, arguments: Arguments, wishes: Wishes, any_length: bool
) -> Trace | str:
    learned = []

    def evaluate(objective: Objective, point: tf.Tensor, args: Args) -> list[tf.Tensor]:
        found, info = objective.evaluate(point, args, wishes.compile_replicas)
        learned.append(info)
        return list(found)

    point = tf.TensorSpec([objective.layout.size], objective.layout.dtype)
    is_direct = _is_direct(objective, arguments)
    take = functools.partial(fingerprints.take, objective, arguments, any_length)
    try:
        before = take() if is_direct or not wishes.fixed_loss else None
        is_plain = is_direct and before is not None and before.is_plain
        if any_length and not is_plain:
            return "It is not plain."
        concrete = traced(evaluate, objective, [point], arguments, False, any_length)
        before = None if wishes.fixed_loss else before
        if before and not before.collective:
            after = take(before.with_gradient)
            if not after.has_the_values_of(before):
                return _UNSTEADY
    except Exception as error:
        # Only the text: a traceback would keep the user's objects alive.
        return str(error) or type(error).__name__
    info, by_dtype = learned[-1], graphs.op_types(concrete)
    ops, sized = set().union(*by_dtype.values()), graphs.ops_in(concrete)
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
        any_length=any_length,
        is_plain=is_plain,
        is_quick_eagerly=_work(sized) <= _WORK_PER_RECORDED_OP * len(sized),
        work=_work(sized) // 3,  # A gradient adds about twice as much.
        has_loops=any(op.endswith("While") for op in ops),
        may_be_cut=not ops.isdisjoint(PYTHON_OPS) and not _has_own_gradient(concrete),
        has_indices=any(op.startswith(_INDEXING) for op in ops),
        has_products=any(op.startswith(_PRODUCTS) for op in ops),
        widest_activation=_widest_activation(sized),
        has_float16=bool(by_dtype[tf.float16]),
        has_float32_products=any(
            op.startswith(_PRODUCTS) for op in by_dtype[tf.float32]
        ),
    )


def _has_own_gradient(concrete: Concrete) -> bool:
    nodes = graphs.all_nodes(concrete.graph.as_graph_def())
    return fingerprints.uses_users_gradient(nodes)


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
    any_length: bool = False,
) -> Concrete:
    """Trace `function(objective, *tensors, args)`, with the fed `args` as a list."""

    def call(*inputs: Nest) -> Nest:
        return function(objective, *inputs[:-1], arguments.packed(inputs[-1]))

    return programs.trace(call, *specs, arguments.specs(any_length), xla=xla)


def in_float64(closure: Closure, dtype: tf.DType, point: tf.Tensor) -> list[tf.Tensor]:
    """Evaluate a trace's closure, from and to float64."""
    return list(map(scalar, closure(tf.cast(point, dtype))))
