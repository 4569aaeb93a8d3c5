"""Chooses how each block is differentiated, and how much of J is held at a time."""

from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple, cast

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Args
from tf_optim_extras.gauss_newton.jacobians import (
    BlockPlan,
    JacobianMode,
    jacobian_rows,
    row_tensors,
)
from tf_optim_extras.gauss_newton.systems import Vector
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import FEW_PASSES, GaussNewtonObjective

#: The largest Jacobian with more rows than columns that is held whole.
WHOLE_BYTES = 2**28
#: The size of the parts of a larger one.
PART_BYTES = 2**25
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


class _Structure(NamedTuple):
    sizes: list[int]
    rows: list[int]
    varying: bool
    modes: list[JacobianMode]


def plan_jacobian(
    problem: Problem, max_bytes: int, at: Vector | None = None
) -> JacobianPlan:
    """Return a plan. The weights are left as they were.

    A plan is kept with the trace, and whoever uses it checks each Jacobian against the
    gradient. With `at`, each mode is verified anew at that point.
    """
    known = problem.trace.notes.get("jacobian")
    # Without a graph to look at, the sizes may vary too.
    if known is None or known.varying or problem.mode == "eager" or at is not None:
        start = problem.layout.read()
        try:
            known = problem.trace.notes["jacobian"] = _learn(
                problem, start, max_bytes, known, at
            )
        finally:
            problem.layout.write(start)
    return _divide(cast(GaussNewtonObjective, problem.objective), known, max_bytes)


def plan_by_columns(problem: Problem, sizes: list[int], max_bytes: int) -> JacobianPlan:
    """Return the plan for blocks of these sizes, with a pass for each unknown."""
    modes = [JacobianMode("columns", True)] * len(sizes)
    known = _Structure(_unless_empty(sizes), [], True, modes)
    return _divide(cast(GaussNewtonObjective, problem.objective), known, max_bytes)


def _unless_empty(sizes: list[int]) -> list[int]:
    if 0 in sizes:
        raise ValueError(
            f"The blocks of residuals have the sizes {sizes}, but none may be empty. "
            "Check the data, or leave the block out."
        )
    return sizes


def has_layers(problem: Problem) -> bool:
    """Whether the function multiplies by several matrices of unknowns."""
    matrices = sum(variable.shape.rank > 1 for variable in problem.layout.variables)
    return matrices > 1 and problem.trace.has_products


def is_network(problem: Problem, rows: int) -> bool:
    """Whether the function has a hidden layer, and so is no curve with own units.

    An activation of more numbers than there are residuals shows one too.
    """
    return has_layers(problem) or problem.trace.widest_activation > rows


def refuse_beyond(max_bytes: int, rows: int, columns: int) -> None:
    """Raise if a float64 matrix of this shape is too large."""
    if 8 * rows * columns > max_bytes:
        raise ValueError(
            f"The linear algebra needs a {rows:,} × {columns:,} matrix of "
            f"{8 * rows * columns:,} bytes for {columns:,} unknowns, but "
            f"max_matrix_bytes={max_bytes:,}. Use `LBFGS`, whose memory grows only "
            "linearly, or raise `max_matrix_bytes`."
        )


def _divide(
    objective: GaussNewtonObjective, known: _Structure, max_bytes: int
) -> JacobianPlan:
    """Decide between the whole Jacobian and parts of it."""
    unknowns, rows = objective.layout.size, sum(known.sizes)
    sharded = objective.is_sharded(objective.args)
    replicas = (
        objective.strategy.num_replicas_in_sync if objective.strategy and sharded else 1
    )
    normal = sharded or objective.ridge is not None
    parts = 1
    # A pass by column gives all of a block's rows, however few are wanted.
    by_column = sum(
        size
        for size, mode in zip(known.sizes, known.modes, strict=False)
        if mode.kind == "columns"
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
    modes = known.modes or [JacobianMode("rows", True)] * len(known.sizes)
    blocks = (
        BlockPlan(mode, size, -(-size // (parts * replicas)))
        for mode, size in zip(modes, known.sizes, strict=True)
    )
    return JacobianPlan(tuple(blocks), parts, normal, sharded)


def _learn(
    problem: Problem,
    start: tf.Tensor,
    max_bytes: int,
    old: _Structure | None,
    at: Vector | None,
) -> _Structure:
    objective = cast(GaussNewtonObjective, problem.objective)
    sizes, rows, varying = (
        found.tolist() for found in _run(problem, _shapes, (), [start])[0]
    )
    if old is not None and old.sizes == sizes and at is None and not problem.is_opaque:
        return old
    known = _Structure(_unless_empty(sizes), rows, bool(varying), [])
    if problem.is_opaque:
        return known._replace(modes=[JacobianMode("unknown", False)] * len(sizes))
    drafts = _divide(objective, known, max_bytes).blocks
    # Zero weights can hide how rows are coupled, and so can any one point.
    points = [problem.near(start), start if at is None else scalar(at)]
    modes = [
        _first_sound(problem, block, draft, known, points, max_bytes)
        for block, draft in enumerate(drafts)
    ]
    known = known._replace(modes=modes)
    if old is None or old.modes != modes:
        _warn_if_slow(known, objective.layout.size)
    return known


def _modes(problem: Problem, size: int, rows: list[int]) -> Iterator[JacobianMode]:
    """Yield the modes that might work for a block, the cheapest first."""
    objective = cast(GaussNewtonObjective, problem.objective)
    unknowns = objective.layout.size
    # A vectorised map traces its function, so eager runs cannot use one.
    styles = [False] if problem.mode == "eager" else [True, False]
    if objective.rows_only:
        yield from (JacobianMode("rows", vectorised) for vectorised in styles)
        return
    lengths = sorted({n for n in rows if n > 1 and size % n == 0}, reverse=True)
    leaders = [rows.index(length) for length in lengths]
    whole: list[Literal["columns", "entries"]] = (
        ["columns", "entries"] if unknowns < size else ["entries"]
    )
    for vectorised in styles:
        by_row = [JacobianMode("rows", vectorised, leader) for leader in leaders]
        # A vectorised loop takes long to trace, and XLA cannot compile it.
        at_once = vectorised and not problem.trace.has_loops
        cheapest, *others = (JacobianMode(kind, at_once) for kind in whole)
        if min(unknowns, size) <= FEW_PASSES or not vectorised:
            yield from (cheapest, *by_row)
        else:
            yield from (*by_row, cheapest)
    for vectorised in styles:
        yield from (mode._replace(vectorised=vectorised) for mode in others)


def _first_sound(
    problem: Problem,
    block: int,
    draft: BlockPlan,
    known: _Structure,
    points: list[tf.Tensor],
    max_bytes: int,
) -> JacobianMode:
    """Return a mode that agrees with the gradient, wherever that is finite."""
    layout, precision = problem.layout, problem.epsilon**0.5
    cause = None
    for mode in _modes(problem, draft.size, known.rows):
        if mode.kind == "columns" and 8 * draft.size * layout.size > PART_BYTES:
            refuse_beyond(max_bytes, draft.size, layout.size)
        try:
            results = _run(
                problem, _verification, (block, draft._replace(mode=mode)), points
            )
        except Exception as error:  # The loss has run, so the mode is to blame.
            cause = error
            continue
        if all(agrees(result, precision) for result in results):
            return mode
    raise ValueError(
        "No Jacobian agrees with the gradient. The outputs are random, or come from a "
        "compiled model that couples the rows of a batch. Remove dropout and sampling; "
        "for coupled rows, use `least_squares` or `LBFGS`."
    ) from cause


def agrees(verification: list[Vector], precision: float) -> bool:
    """Compare vᵀJ from a Jacobian with vᵀJ from a gradient, given |v|ᵀ|J|."""
    found, wanted, size = verification
    finite = np.isfinite(wanted)
    if not finite.all():  # Its NaN can spread to other columns of a sound Jacobian.
        finite &= np.isfinite(found)
    found, wanted, size = found[finite], wanted[finite], size[finite]
    allowed = precision * (size + precision * size.max(initial=0))
    return bool((abs(found - wanted) <= allowed).all())


def _warn_if_slow(known: _Structure, unknowns: int) -> None:
    for size, mode in zip(known.sizes, known.modes, strict=True):
        passes = unknowns if mode.kind == "columns" else size
        if mode.kind != "rows" and passes > 64 and passes * size > _SLOW:
            _checks.warn(
                f"The Jacobian of {size:,} residuals takes {passes:,} passes over all "
                "of them, where one could do. Pass the data in `args`, and let row i "
                "of each block depend only on row i of the data. Give residuals on "
                "different points a tensor each, in a list or a dict."
            )
            return


def _shapes(
    objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return each block's size, each tensor's rows, and how many sizes can vary."""

    def share(args: Args) -> list[tf.Tensor]:
        slopes = objective.expand(args).slopes
        return [
            tf.stack([tf.size(slope, tf.int64) for slope in slopes]),
            tf.constant([t.shape[0] for t in row_tensors(args)], tf.int64),
            count(sum(slope.shape[0] is None for slope in slopes)),
        ]

    objective.move_to(point)
    return objective.summed(share, args)


def _verification(
    block: int,
    plan: BlockPlan,
    objective: GaussNewtonObjective,
    point: tf.Tensor,
    args: Args,
) -> list[tf.Tensor]:
    """Return vᵀJ from a mode's Jacobian, vᵀJ from a gradient, and |v|ᵀ|J|."""
    direction = scalar(np.random.default_rng(0).normal(size=plan.stride))

    def share(args: Args) -> list[tf.Tensor]:
        vectors = list(map(tf.zeros_like, objective.expand(args).slopes))
        size = tf.size(vectors[block], tf.int64)
        # Entries from all over the block, if it has more than one part.
        entries = tf.range(count(plan.stride)) * size // plan.stride
        rows = jacobian_rows(
            objective, args, block, plan.mode, size, entries, plan.size
        )
        vectors[block] = tf.math.unsorted_segment_sum(direction, entries, size)
        return [
            tf.linalg.matvec(rows, direction, transpose_a=True),
            scalar(objective.vjp(args, vectors)),
            tf.linalg.matvec(tf.abs(rows), tf.abs(direction), transpose_a=True),
        ]

    objective.move_to(point)
    return objective.summed(share, args)


def _run(
    problem: Problem,
    function: Callable[..., list[tf.Tensor]],
    settings: tuple[Hashable, ...],
    points: list[tf.Tensor],
) -> list[list[np.ndarray]]:
    """Call a function of the objective at each point where it is defined.

    It runs as a plain graph: compiling would take longer than the calls.
    """
    call = problem.derived(
        function, [problem.layout.size], settings=settings, xla=False
    )
    results = []
    for point in points:
        try:
            results.append([part.numpy() for part in call(point)])
        except tf.errors.OpError:
            if point is points[-1]:
                raise
    return results
