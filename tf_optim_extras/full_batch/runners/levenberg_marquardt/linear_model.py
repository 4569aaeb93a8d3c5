"""Joins the traced functions of an objective into the iteration's `Model`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.full_batch.objectives.gauss_newton import pieces
from tf_optim_extras.full_batch.runners.levenberg_marquardt.planning import JacobianPlan
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.full_batch.tracing.sharing import Closure
from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.least_squares import systems
from tf_optim_extras.numerics.least_squares.model import Model
from tf_optim_extras.numerics.least_squares.systems import Array, System
from tf_optim_extras.numerics.tensors import Evaluation, scalar

#: Calls one of the closures by name, with float64 arrays.
Call = Callable[..., Any]


class Dimensions(NamedTuple):
    """What a compiled loop depends on, besides its functions."""

    plan: JacobianPlan
    unknowns: int
    terms: int
    dtype: tf.DType  # Of the variables' flat vector.


def closures(problem: Problem, plan: JacobianPlan, on_host: bool) -> dict[str, Closure]:
    """Trace the functions that `model` will call."""
    point, rows, one = (
        tf.TensorSpec(shape, tf.float64)
        for shape in ([problem.objective.layout.size], [plan.rows], [])
    )
    of_plan = pieces.Pieces(plan.blocks)
    found = {"evaluate": problem.evaluator}
    if plan.normal:
        found["pulled_slopes"] = problem.derive(pieces.pulled_slopes, point, point)
    if plan.sharded or (plan.normal and not on_host):
        found["gram"] = problem.derive(_Method(of_plan, "gram"), point)
    else:
        found["slopes"] = problem.derive(_Method(of_plan, "slopes"), point)
        found["jacobian"] = problem.derive(
            _Method(of_plan, "jacobian"), point, rows, one
        )
    return found


@dataclass(frozen=True)
class _Method:
    """A bound method that is equal to another if their owners are."""

    owner: pieces.Pieces
    name: str

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self.owner, self.name)(*arguments)


def apply(
    name: str, function: Any, dimensions: Dimensions, inputs: Any, *arguments: Any
) -> list[tf.Tensor]:
    """Call a closure's function. Its outputs become float64, with known shapes."""
    plan, n = dimensions.plan, dimensions.unknowns
    shapes: Any = {
        "evaluate": ([n], [], [n], [dimensions.terms]),
        "pulled_slopes": ([], [n]),
        "gram": ([n, n],),
        "slopes": ([], [plan.rows], [plan.rows]),
        "jacobian": ([sum(block.stride for block in plan.blocks), n],),
    }[name]
    dtype = dimensions.dtype if name == "evaluate" else tf.float64
    tensors = [tf.cast(tf.convert_to_tensor(a), dtype) for a in arguments]
    outputs = function(tensors, inputs)
    return list(map(tf.ensure_shape, map(scalar, outputs), shapes))


def model(
    xp: Any,
    call: Call,
    has_gram: bool,
    plan: JacobianPlan,
    box: Box | None,
    ridge: Array,
) -> Model:
    """Return the problem, as the iteration sees it."""

    def parts(point: Array, roots: Array) -> Any:
        for part in range(plan.parts):
            yield call("jacobian", point, roots, xp.constant(float(part)))[0]

    def whole(at: Evaluation, fine: Array) -> System:
        _, slopes, roots = call("slopes", at.point)
        inverse = xp.where(roots > 0, 1 / roots, 0.0)

        def probe(trial: Array) -> tuple[Array, Array]:
            value, slopes, _ = call("slopes", trial)
            return value, slopes * inverse

        (jacobian,) = parts(at.point, roots)
        return systems.of_jacobian(xp, jacobian, slopes * inverse, probe, fine)

    def normal(at: Evaluation, _: Array) -> System:
        gram = None
        if has_gram:
            (gram,) = call("gram", at.point)
        else:
            for rows in parts(at.point, call("slopes", at.point)[2]):
                gram = xp.gram(rows, add_to=gram)
        return systems.NormalEquations(
            xp,
            gram,
            at.gradient / 2,
            lambda trial: call("pulled_slopes", at.point, trial),
            ridge,
        )

    return Model(
        xp,
        lambda point: Evaluation(*call("evaluate", point)),
        normal if plan.normal else whole,
        box,
    )
