"""Refuses a likelihood that is a mean over rows, whose errors would be √n too large."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Nest
from tf_optim_extras.problem import fingerprints, graphs
from tf_optim_extras.problem.mistakes import size_of
from tf_optim_extras.problem.problem import Problem

_LINEAR = {"Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "IdentityN", "Cast"}
_LINEAR |= {"Reshape", "Squeeze", "Sum", "Mean", "SelectV2"}
_QUOTIENTS = {"RealDiv", "DivNoNan"}


def require_a_sum(problem: Problem) -> None:
    """Raise if the objective's largest reduction divides by the number of its terms."""
    concrete = problem.trace.concrete
    if concrete is None or graphs.calls_others(concrete):
        rows = _rows_if_doubling_changes_nothing(problem)
    else:
        rows = problem.trace.noted("mean", lambda: _rows_of_mean(problem))
    if rows:
        raise ValueError(
            'With kind="likelihood", `fn` must give the sum of the negative '
            f"log-likelihoods, but it gives a mean over {rows:,} of them. The errors "
            f"would be {math.sqrt(rows):.3g} times too large. Use `tf.reduce_sum`, or "
            'reduction="sum" in a Keras loss. If the divisor is no count, divide '
            "inside the sum."
        )


def _rows_of_mean(problem: Problem) -> int:
    (output,) = fingerprints.forward_graph(problem.objective, problem.arguments)[2]
    found = list(_reductions(output, (), ()))
    rows = max((rows for rows, _ in found), default=0)
    return rows if all(is_mean for n, is_mean in found if n == rows) else 0


def _reductions(
    tensor: tf.Tensor, factors: tuple[float, ...], divisors: tuple[float, ...]
) -> Iterator[tuple[int, bool]]:
    """Yield the size of each reduction of which a scalar is a linear combination.

    With each comes whether it is a mean, given the constants on the way to it.
    """
    op = tensor.op
    if op.type in ("Sum", "Mean") and (n := size_of(op.inputs[0])) > 1:
        is_divided = op.type == "Mean" or any(d in (n, 2 * n) for d in divisors)
        yield n, is_divided and not any(f in (n, n / 2) for f in factors)
    elif op.type == "Mul":
        for term, other in (op.inputs, op.inputs[::-1]):
            factor = _constant(other)
            inverse = round(1 / factor, 2) if factor else math.nan
            yield from _reductions(term, (*factors, factor), (*divisors, inverse))
    elif op.type in _QUOTIENTS:
        yield from _reductions(
            op.inputs[0], factors, (*divisors, _constant(op.inputs[1]))
        )
    elif op.type in _LINEAR:
        for term in op.inputs:
            yield from _reductions(term, factors, divisors)


def _constant(tensor: tf.Tensor) -> float:
    """Return the size of a scalar that the shapes alone decide, or NaN."""
    op = tensor.op
    if op.type in ("Cast", "Identity", "Neg"):
        return _constant(op.inputs[0])
    if op.type == "Mul":
        return math.prod(map(_constant, op.inputs))
    value = tf.get_static_value(op.inputs[0] if op.type == "Prod" else tensor)
    return math.nan if value is None else abs(float(np.prod(value)))


def _rows_if_doubling_changes_nothing(problem: Problem) -> int:
    """Without a graph to read, give the function each row of `args` twice."""
    args = problem.arguments.packed()
    shapes = [t.shape for t in problem.arguments.tensors if isinstance(t, tf.Tensor)]
    rows = max((shape[0] for shape in shapes if shape.rank), default=0)

    def doubled(leaf: Nest) -> Nest:
        has_rows = isinstance(leaf, tf.Tensor) and leaf.shape[:1] == [rows]
        return tf.concat([leaf, leaf], 0) if has_rows else leaf

    with contextlib.suppress(Exception):  # The function takes only this many rows.
        once, twice = (
            float(problem.objective.results(given)[0])
            for given in (args, tf.nest.map_structure(doubled, args))
        )
        if rows > 1 and abs(twice - once) < math.sqrt(problem.epsilon) * abs(once):
            return rows
    return 0
