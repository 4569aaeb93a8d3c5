"""Errors that the loss raises at a point where the optimizer has taken it.

A TFP distribution with `validate_args=True` raises outside its domain, where it would
otherwise give NaN. Both mean that the step was too long. A graph cannot catch an
error, so such a loss is called through Python. Other errors are the user's to see.
"""

import math
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import tensorflow as tf

from tf_optim_extras.full_batch.objectives.arguments import Arguments
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.tracing.sharing import Closure
from tf_optim_extras.full_batch.tracing.traces import Trace

_TFP = "tensorflow_probability"
_ADVICE = (
    "This error came from a trial point: weights that the optimizer tried, and has "
    "replaced by accepted ones. If the loss is undefined there, pass `bounds`, "
    "or let it return NaN or infinity, which makes the optimizer take a shorter step."
)
_calls: WeakKeyDictionary[Trace, Callable[..., Any] | None] = WeakKeyDictionary()


def explain(error: Exception) -> NoReturn:
    """Raise `error`, saying that it came from a trial point."""
    if isinstance(error, tf.errors.OpError):
        message = f"{error.message}\n\n{_ADVICE}"
        raise type(error)(error.node_def, error.op, message) from None
    error.add_note(_ADVICE)
    raise error


def guarded(evaluator: Closure, trace: Trace, objective: Objective) -> Closure:
    """Make an evaluator outside XLA give NaN where TFP refuses its arguments."""
    terms = len(trace.facts.term_names)
    if trace.concrete is None:
        return evaluator._replace(function=_catching(evaluator.function, terms))
    if trace not in _calls:
        validates = trace.why_not_xla is not None and _has_tfp_checks(trace.concrete)
        _calls[trace] = _through_python(trace.concrete, terms) if validates else None
    if (call := _calls[trace]) is None:
        return evaluator
    fed = Arguments(objective.args, objective.layout, trace.cast).tensors
    return Closure(call, tf.nest.flatten(fed, expand_composites=True))


def _has_tfp_checks(concrete: Any) -> bool:
    checks = (
        op for op in concrete.graph.get_operations() if op.type in ("Assert", "If")
    )
    return any(_TFP in frame.filename for op in checks for frame in op.traceback)


def _through_python(concrete: Any, terms: int) -> Callable[..., Any]:
    args = concrete.structured_input_signature[0][-1]

    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        fed = tf.nest.pack_sequence_as(args, inputs, expand_composites=True)
        return concrete(*arguments, fed)

    safely = _catching(call, terms)
    return lambda arguments, inputs: tf.py_function(
        lambda point, *fed: safely([point], list(fed)),
        [*arguments, *inputs],
        [output.dtype for output in concrete.outputs],
    )


def _catching(function: Callable[..., Any], terms: int) -> Callable[..., Any]:
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        try:
            return function(arguments, inputs)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            if not _is_from_tfp(error):
                raise
        (point,) = arguments
        nans = tf.constant(math.nan, tf.float64, [1 + terms])
        return [point, nans[0], point * math.nan, nans[1:]]

    return call


def _is_from_tfp(error: Exception) -> bool:
    """Whether TFP made the check. A graph's error quotes where its op was defined."""
    files = re.findall(r'File "(.*?)"', "".join(traceback.format_exception(error)))
    folders = [set(re.split(r"[/\\]", file)) for file in files]
    callers = [path for path in folders if not path & {"tensorflow", "keras"}]
    return _TFP in callers[-1]
