"""Chooses how each block is differentiated, and how much of J is held at a time."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple, cast

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Args
from tf_optim_extras.gauss_newton import by_rows
from tf_optim_extras.gauss_newton.jacobians import (
    BlockPlan,
    JacobianMode,
    Wanted,
    jacobian_rows,
)
from tf_optim_extras.gauss_newton.layer_factors import Piece, column_sums, weighted
from tf_optim_extras.gauss_newton.systems import MOST_FOR_QR, Vector
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem import graphs
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import FEW_PASSES, GaussNewtonObjective
from tf_optim_extras.problem.rows import row_tensors

#: The largest Jacobian with more rows than columns that is held whole.
WHOLE_BYTES = 2**28
#: The size of the parts of a larger one.
PART_BYTES = 2**25
# Whole passes times outputs, from which the lack of rows is worth a warning.
_SLOW = 10**5
# Up to this many unknowns, JᵀJ is quick to factorise. It suits an L2 penalty best.
_MOST_FOR_RIDGE = 2048
# The entries of each block whose Jacobian is traced to see its form.
_GLIMPSE = 11


class JacobianPlan(NamedTuple):
    blocks: tuple[BlockPlan, ...]
    parts: int
    #: Whether only JᵀJ is kept.
    normal: bool
    sharded: bool
    #: Whether some modes have not been verified, and may even fail to run.
    is_guess: bool

    @property
    def rows(self) -> int:
        """The number of residuals."""
        return sum(block.size for block in self.blocks)


class Survey(NamedTuple):
    """What the graph shows of a problem, without any derivative being computed."""

    sizes: list[int]  # Of the blocks.
    rows: list[int]  # Of each tensor in `row_tensors`.
    varying: bool  # Whether the graph leaves a block's size open.
    #: For each block, the longest of those tensors whose rows it may follow.
    leaders: list[int | None]
    #: At least the numbers that a row of J takes. See `by_rows.breadths`.
    breadth: int


class _Structure(NamedTuple):
    survey: Survey
    modes: list[JacobianMode]
    is_guess: bool = False


def survey(problem: Problem, max_bytes: int) -> Survey:
    """Return the survey that is kept with the trace. The weights stay as they were."""
    known = problem.trace.notes.get(key := ("survey", max_bytes))
    # Without a graph to look at, the sizes may vary too.
    if known is None or known.varying or problem.mode == "eager":
        with _weights_kept(problem) as start:
            known = problem.trace.notes[key] = _survey(problem, start, max_bytes)
    return known


@contextlib.contextmanager
def _weights_kept(problem: Problem) -> Iterator[tf.Tensor]:
    start = problem.layout.read()
    try:
        yield start
    finally:
        problem.layout.write(start)


def plan_jacobian(
    problem: Problem, max_bytes: int, at: Vector | None = None
) -> JacobianPlan:
    """Return a plan. The weights are left as they were.

    A plan is kept with the trace, and whoever uses it checks each Jacobian against the
    gradient. So layer factors are first taken on trust, which saves tracing them twice.
    With `at`, each mode is verified anew at that point.
    """
    known, found = problem.trace.notes.get("jacobian"), survey(problem, max_bytes)
    if known is None or known.survey != found or at is not None:
        with _weights_kept(problem) as start:
            new = _learn(problem, found, start, max_bytes, at)
        if known is None or known.modes != new.modes:
            _warn_if_slow(new, problem.layout.size)
        known = problem.trace.notes["jacobian"] = new
    return _divide(cast(GaussNewtonObjective, problem.objective), known, max_bytes)


def plan_by_columns(problem: Problem, sizes: list[int], max_bytes: int) -> JacobianPlan:
    """Return the plan for blocks of these sizes, with a pass for each unknown."""
    found = Survey(_unless_empty(sizes), [], True, [], problem.layout.size)
    known = _Structure(found, [JacobianMode("columns", True)] * len(sizes))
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


def refuse_beyond(max_bytes: int, rows: int, columns: int, unknowns: int) -> None:
    """Raise if a float64 matrix of this shape is too large."""
    if 8 * rows * columns > max_bytes:
        raise ValueError(
            f"The linear algebra needs a {rows:,} × {columns:,} matrix of "
            f"{8 * rows * columns:,} bytes for {unknowns:,} unknowns, but "
            f"max_matrix_bytes={max_bytes:,}. Use `LBFGS`, whose memory grows only "
            "linearly, or raise `max_matrix_bytes`. Or pass a small `rows`, if each "
            "residual depends on one row of the data."
        )


def _divide(
    objective: GaussNewtonObjective, known: _Structure, max_bytes: int
) -> JacobianPlan:
    """Decide between the whole Jacobian and parts of it."""
    sizes, modes = known.survey.sizes, known.modes
    unknowns, rows = objective.layout.size, sum(sizes)
    sharded = objective.is_sharded(objective.args)
    replicas = (
        objective.strategy.num_replicas_in_sync if objective.strategy and sharded else 1
    )
    is_wide = unknowns > max(rows, _MOST_FOR_RIDGE)
    normal = sharded or (objective.ridge is not None and not is_wide)
    parts = 1
    # A pass by column gives all of a block's rows, however few are wanted.
    pairs = list(zip(modes, sizes, strict=True))
    by_column = sum(size for mode, size in pairs if mode.kind == "columns")
    if 8 * by_column * unknowns > PART_BYTES:
        refuse_beyond(max_bytes, rows // replicas, unknowns, unknowns)
    elif normal or (
        rows > unknowns and 8 * rows * unknowns > min(WHOLE_BYTES, max_bytes)
    ):
        parts = -(-8 * rows * unknowns // (replicas * min(PART_BYTES, max_bytes)))
    if objective.batch_size is not None and (normal or rows > unknowns):
        parts = max(
            parts, -(-known.survey.rows[0] // (replicas * objective.batch_size))
        )
    normal = normal or parts > 1
    if normal or rows >= unknowns:
        refuse_beyond(max_bytes, unknowns, unknowns, unknowns)
    else:
        is_layered = all(mode.layered for mode in modes) and unknowns > MOST_FOR_QR
        breadth = known.survey.breadth if is_layered else unknowns
        refuse_beyond(max_bytes, rows, max(rows, breadth), unknowns)
    blocks = (
        BlockPlan(mode, size, -(-size // (parts * replicas))) for mode, size in pairs
    )
    return JacobianPlan(tuple(blocks), parts, normal, sharded, known.is_guess)


def _survey(problem: Problem, start: tf.Tensor, max_bytes: int) -> Survey:
    objective, unknowns = (
        cast(GaussNewtonObjective, problem.objective),
        problem.layout.size,
    )
    sizes, rows, varying, reads = (
        found.tolist() for found in _run(problem, _shapes, (), [start])[0]
    )

    def leader(size: int, read: list[int]) -> int | None:
        lengths = [
            n for n, r in zip(rows, read, strict=True) if r and n and size % n == 0
        ]
        return rows.index(max(lengths)) if lengths else None

    leaders = list(map(leader, _unless_empty(sizes), reads))
    if objective.rows_only:
        leaders = [0] * len(sizes)
    found = Survey(sizes, rows, bool(varying), leaders, unknowns)
    modes = [mode for mode in _guesses(problem, found) if mode is not None]
    # It takes a trace, and for a small J the number of unknowns is near enough.
    is_large = 8 * min(sum(sizes), unknowns) * unknowns > min(
        WHOLE_BYTES / 2, max_bytes
    )
    if is_large and len(modes) == len(sizes):
        with contextlib.suppress(Exception):  # Then the modes are tried in turn.
            blocks = tuple(map(BlockPlan, modes, sizes, sizes))
            shapes = _run(problem, _piece_shapes, (blocks,), [start])[0]
            box = problem.box and problem.box.on_host()
            breadths = by_rows.breadths([shape.tolist() for shape in shapes], box)
            found = found._replace(breadth=sum(breadths))
    return found


def _may_be_layered(problem: Problem) -> bool:
    has_kernel = any(variable.shape.rank == 2 for variable in problem.layout.variables)
    has_graph = problem.mode != "eager" and not problem.is_opaque
    return has_graph and has_kernel and problem.trace.has_products


def _guesses(problem: Problem, found: Survey) -> list[JacobianMode | None]:
    """Return the layered mode of each block that seems to have one."""
    return [
        JacobianMode("rows", True, leader, layered=True)
        if leader is not None and _may_be_layered(problem)
        else None
        for leader in found.leaders
    ]


def _learn(
    problem: Problem, found: Survey, start: tf.Tensor, max_bytes: int, at: Vector | None
) -> _Structure:
    objective = cast(GaussNewtonObjective, problem.objective)
    if problem.is_opaque:
        return _Structure(found, [JacobianMode("unknown", False)] * len(found.sizes))
    guesses = _guesses(problem, found)
    first = _Structure(found, [mode or JacobianMode("rows", True) for mode in guesses])
    plan = _divide(objective, first, max_bytes)
    # Zero weights can hide how rows are coupled, and so can any one point.
    points = [problem.near(start), start if at is None else scalar(at)]
    modes = [
        guess
        if guess and at is None
        else _first_sound(problem, block, plan.blocks[block], found, points, max_bytes)
        for block, guess in enumerate(guesses)
    ]
    return _Structure(found, modes, at is None and any(guesses))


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
    known: Survey,
    points: list[tf.Tensor],
    max_bytes: int,
) -> JacobianMode:
    """Return a mode that agrees with the gradient, wherever that is finite."""
    layout, precision = problem.layout, problem.epsilon**0.5
    cause = None
    guess = [draft.mode] * draft.mode.layered
    for mode in [*guess, *_modes(problem, draft.size, known.rows)]:
        if mode.kind == "columns" and 8 * draft.size * layout.size > PART_BYTES:
            refuse_beyond(max_bytes, draft.size, layout.size, layout.size)
        if not mode.layered and draft.stride < layout.size:
            refuse_beyond(max_bytes, draft.stride, layout.size, layout.size)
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
    for size, mode in zip(known.survey.sizes, known.modes, strict=True):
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
    """Return the first three fields of `Survey`, and what tensors each block reads."""

    def share(args: Args) -> list[tf.Tensor]:
        slopes, tensors = objective.expand(args).slopes, row_tensors(args)
        reads = [graphs.reads(slope, tensors) for slope in slopes]
        return [
            tf.stack([tf.size(slope, tf.int64) for slope in slopes]),
            tf.constant([t.shape[0] for t in tensors], tf.int64),
            count(sum(slope.shape[0] is None for slope in slopes)),
            tf.constant(reads, tf.int64),
        ]

    objective.move_to(point)
    return objective.summed(share, args)


def _piece_shapes(
    blocks: tuple[BlockPlan, ...],
    objective: GaussNewtonObjective,
    _: tf.Tensor,
    args: Args,
) -> list[tf.Tensor]:
    """Return the shape of each piece of J, as `by_rows.breadths` takes it."""
    entries = tf.zeros([_GLIMPSE], tf.int64)
    wanted = [Wanted(i, plan, plan.size, entries) for i, plan in enumerate(blocks)]
    pieces = jacobian_rows(objective, args, wanted)
    return [tf.constant(by_rows.shape_of(piece), tf.int64) for piece in pieces]


def _verification(
    block: int,
    plan: BlockPlan,
    objective: GaussNewtonObjective,
    point: tf.Tensor,
    args: Args,
) -> list[tf.Tensor]:
    """Return vᵀJ from a mode's Jacobian, vᵀJ from a gradient, and |v|ᵀ|J|."""
    direction = scalar(np.random.default_rng(0).normal(size=plan.stride))

    def times(vector: tf.Tensor, pieces: list[Piece]) -> tf.Tensor:
        return tf.concat([column_sums(weighted(piece, vector)) for piece in pieces], 0)

    def share(args: Args) -> list[tf.Tensor]:
        vectors = list(map(tf.zeros_like, objective.expand(args).slopes))
        size = tf.size(vectors[block], tf.int64)
        # Entries from all over the block, if it has more than one part.
        entries = tf.range(count(plan.stride)) * size // plan.stride
        pieces = jacobian_rows(objective, args, [Wanted(block, plan, size, entries)])
        vectors[block] = tf.math.unsorted_segment_sum(direction, entries, size)
        return [
            times(direction, pieces),
            scalar(objective.vjp(args, vectors)),
            times(tf.abs(direction), tf.nest.map_structure(tf.abs, pieces)),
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
