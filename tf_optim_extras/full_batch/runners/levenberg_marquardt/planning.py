"""Chooses how each block is differentiated, and how much of J is held at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.objectives.gauss_newton import pieces
from tf_optim_extras.full_batch.objectives.gauss_newton.jacobians import Route
from tf_optim_extras.full_batch.objectives.gauss_newton.pieces import BlockPlan
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.flatten import epsilon
from tf_optim_extras.numerics.tensors import nudged, scalar

#: The largest Jacobian with more rows than columns that is held whole.
WHOLE_BYTES = 2**28
#: The size of the parts of a larger one.
PART_BYTES = 2**25
# Up to this many unknowns, passes by column cost no more than a pass by row.
_FEW_COLUMNS = 8
# Whole passes times outputs, from which the lack of rows is worth a warning.
_SLOW = 10**5


class JacobianPlan(NamedTuple):
    blocks: tuple[BlockPlan, ...]
    parts: int
    #: Whether only JᵀJ is kept.
    normal: bool
    sharded: bool

    @property
    def rows(self) -> int:
        """The number of residuals."""
        return sum(block.size for block in self.blocks)


class _Known(NamedTuple):
    sizes: list[int]
    rows: list[int]
    varying: bool
    routes: list[Route]


_known: WeakKeyDictionary[Any, _Known] = WeakKeyDictionary()


def plan_jacobian(problem: Problem, box: Box | None, max_bytes: int) -> JacobianPlan:
    """Return a verified plan. The weights are left as they were."""
    objective: Any = problem.objective
    known = _known.get(problem.trace)
    if known is None or known.varying:
        start = objective.layout.read()
        try:
            known = _learn(problem, start, box, max_bytes, known)
        finally:
            objective.layout.write(start)
    return _divide(objective, known, max_bytes)


def refuse_beyond(max_bytes: int, rows: int, columns: int) -> None:
    """Raise if a float64 matrix of this shape is too large."""
    if 8 * rows * columns > max_bytes:
        raise ValueError(
            f"The linear algebra needs a {rows:,} × {columns:,} matrix of "
            f"{8 * rows * columns:,} bytes for {columns:,} unknowns, but "
            f"max_matrix_bytes={max_bytes:,}. Use `LBFGS`, whose memory grows only "
            "linearly, or raise `max_matrix_bytes`."
        )


def _divide(objective: Any, known: _Known, max_bytes: int) -> JacobianPlan:
    """Decide between the whole Jacobian and parts of it."""
    unknowns, rows = objective.layout.size, sum(known.sizes)
    sharded = objective.is_sharded(objective.args)
    replicas = objective.strategy.num_replicas_in_sync if sharded else 1
    normal = sharded or objective.ridge is not None
    parts = 1
    # A pass by column gives all of a block's rows, however few are wanted.
    by_column = sum(
        size
        for size, route in zip(known.sizes, known.routes, strict=False)
        if route.kind == "columns"
    )
    if 8 * by_column * unknowns > PART_BYTES:
        refuse_beyond(max_bytes, rows // replicas, unknowns)
    elif normal or (
        rows > unknowns and 8 * rows * unknowns > min(WHOLE_BYTES, max_bytes)
    ):
        parts = -(-8 * rows * unknowns // (replicas * min(PART_BYTES, max_bytes)))
    if objective.batch_size is not None and (normal or rows > unknowns):
        parts = max(parts, -(-known.rows[0] // (replicas * objective.batch_size)))
    normal = normal or parts > 1
    refuse_beyond(max_bytes, unknowns if normal else min(rows, unknowns), unknowns)
    routes = known.routes or [Route("rows", True)] * len(known.sizes)
    blocks = (
        BlockPlan(route, size, -(-size // (parts * replicas)))
        for route, size in zip(routes, known.sizes, strict=True)
    )
    return JacobianPlan(tuple(blocks), parts, normal, sharded)


def _learn(
    problem: Problem, start: tf.Tensor, box: Box | None, max_bytes: int, old: Any
) -> _Known:
    objective: Any = problem.objective
    sizes, rows, varying = (
        found.tolist() for found in _run(problem, pieces.shapes, [scalar(start)])[0]
    )
    if old is not None and old.sizes == sizes:
        return old
    if 0 in sizes:
        raise ValueError(
            f"The blocks of residuals have the sizes {sizes}, but none may be empty. "
            "Check the data, or leave the block out."
        )
    known = _Known(sizes, rows, bool(varying), [])
    drafts = _divide(objective, known, max_bytes).blocks
    # Zero weights can hide how rows are coupled, and so can any one point.
    points = [scalar(nudged(start)), scalar(start)]
    if box is not None:
        points = [tf.clip_by_value(point, *box) for point in points]
    verified = [
        _first_sound(problem, block, draft, known, points, max_bytes)
        for block, draft in enumerate(drafts)
    ]
    known = known._replace(routes=[route for route, _ in verified])
    if all(certain for _, certain in verified):
        _known[problem.trace] = known
    _warn_if_slow(known, objective.layout.size)
    return known


def _routes(problem: Problem, size: int, rows: list[int]) -> Iterator[Route]:
    """Yield the routes that might work for a block, the cheapest first."""
    objective: Any = problem.objective
    unknowns = objective.layout.size
    # A vectorised map traces its function, so eager runs cannot use one.
    styles = [False] if problem.mode == "eager" else [True, False]
    if objective.rows_only:
        yield from (Route("rows", vectorised) for vectorised in styles)
        return
    lengths = sorted({n for n in rows if n > 1 and size % n == 0}, reverse=True)
    leaders = [rows.index(length) for length in lengths]
    whole: Any = ["columns", "entries"] if unknowns < size else ["entries"]
    for vectorised in styles:
        by_row = [Route("rows", vectorised, leader) for leader in leaders]
        cheapest, *others = (Route(kind, vectorised) for kind in whole)
        if min(unknowns, size) <= _FEW_COLUMNS or not vectorised:
            yield from (cheapest, *by_row)
        else:
            yield from (*by_row, cheapest)
    for vectorised in styles:
        yield from (route._replace(vectorised=vectorised) for route in others)


def _first_sound(
    problem: Problem,
    block: int,
    draft: BlockPlan,
    known: _Known,
    points: list[tf.Tensor],
    max_bytes: int,
) -> tuple[Route, bool]:
    """Return a route that agrees with the gradient, and whether that was finite."""
    layout = problem.objective.layout
    precision = max(layout.epsilon, epsilon(problem.facts.dtype)) ** 0.5
    cause = None
    for route in _routes(problem, draft.size, known.rows):
        if route.kind == "columns" and 8 * draft.size * layout.size > PART_BYTES:
            refuse_beyond(max_bytes, draft.size, layout.size)
        check = pieces.Verification(block, draft._replace(route=route))
        try:
            results = _run(problem, check, points)
        except Exception as error:  # The loss has run, so the route is to blame.
            cause = error
            continue
        finite = [r for r in results if np.isfinite(r[1]).all()]
        if all(
            (abs(found - wanted) <= precision * (size + precision * size.max())).all()
            for found, wanted, size in finite
        ):
            return route, bool(finite)
    raise ValueError(
        "No Jacobian agrees with the gradient. The outputs are random, or come from a "
        "compiled model that couples the rows of a batch. Remove dropout and sampling; "
        "for coupled rows, use `least_squares` or `LBFGS`."
    ) from cause


def _run(problem: Problem, function: Any, points: list[tf.Tensor]) -> list[Any]:
    """Call a function of the objective at each point where it is defined.

    It runs as a plain graph: compiling would take longer than the calls.
    """
    closure = problem.derive(function, tf.TensorSpec.from_tensor(points[0]))

    def call(point: tf.Tensor) -> Any:
        return closure.function([point], closure.inputs)

    if problem.mode != "eager":
        call = tf.function(call, autograph=False).get_concrete_function(points[0])
    results = []
    for point in points:
        try:
            results.append([part.numpy() for part in call(point)])
        except tf.errors.OpError:
            if point is points[-1]:
                raise
    return results


def _warn_if_slow(known: _Known, unknowns: int) -> None:
    for size, route in zip(known.sizes, known.routes, strict=True):
        passes = unknowns if route.kind == "columns" else size
        if route.kind != "rows" and passes > 64 and passes * size > _SLOW:
            _checks.warn(
                f"The Jacobian of {size:,} residuals takes {passes:,} passes over all "
                "of them, where one could do. Pass the data in `args`, and let row i "
                "of each block depend only on row i of the data. Give residuals on "
                "different points a block each, in a dict."
            )
            return
