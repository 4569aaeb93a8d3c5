"""Rows of the Jacobian of blocks of outputs, in one of four modes.

rows      Call the function on the rows of `args` that the outputs belong to. All the
          rows together cost about one gradient, but each output must depend on its
          own row alone. Layers give their `layer_factors`, and other variables take a
          vectorised map.
columns   One pass over all the outputs for each unknown.
entries   One pass over all the outputs for each output.
unknown   For a function that hides its derivatives: NaN, which differences replace.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import tensorflow as tf

from tf_optim_extras._types import Args, Gradient
from tf_optim_extras.gauss_newton import layer_factors
from tf_optim_extras.gauss_newton.layer_factors import LayerFactors, Piece
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.residuals import GaussNewtonObjective
from tf_optim_extras.problem.rows import row_tensors, take
from tf_optim_extras.variables import Layout, dense

# The outputs that one vectorised group of whole passes may hold.
_OUTPUTS_AT_ONCE = 2**17


class JacobianMode(NamedTuple):
    """How to differentiate one block."""

    kind: Literal["rows", "columns", "entries", "unknown"]
    vectorised: bool
    #: For "rows", the place of a tensor in `row_tensors` that has the block's rows.
    leader: int = 0
    #: For "rows", whether to look for layers.
    layered: bool = False


class BlockPlan(NamedTuple):
    mode: JacobianMode
    size: int  # Its entries, on all replicas together.
    stride: int  # How many of them one part of the Jacobian holds.


class Wanted(NamedTuple):
    """Some entries of a flattened block."""

    block: int
    plan: BlockPlan
    size: tf.Tensor  # Of the block, on this replica.
    entries: tf.Tensor  # Their indices, in a vector of known length.


def jacobian_rows(
    objective: GaussNewtonObjective, args: Args, wanted: Sequence[Wanted]
) -> list[Piece]:
    """Return the float64 gradients of the entries, at the variables' present values."""

    def together(each: Wanted) -> object:
        """Layered blocks on the same rows share one pass."""
        return each.plan.mode if each.plan.mode.layered else each.block

    runs = []
    for _, group in itertools.groupby(wanted, together):
        first, *others = group
        if first.plan.mode.kind == "rows":
            runs.append(_by_row(objective, args, [first, *others]))
        else:
            runs.append([_by_whole_passes(objective, args, first)])
    if not all(each.plan.mode.layered for each in wanted):
        runs = [[layer_factors.as_matrix(run)] for run in runs]
    return list(map(layer_factors.stacked, zip(*runs, strict=True)))


def _by_row(
    objective: GaussNewtonObjective, args: Args, wanted: Sequence[Wanted]
) -> list[Piece]:
    """Give each entry a copy of its row. If layered, each variable gets a piece."""
    layout, mode = objective.layout, wanted[0].plan.mode
    length = row_tensors(args)[mode.leader].shape[0]
    widths = [each.size // length for each in wanted]
    pairs = list(zip(wanted, widths, strict=True))
    rows = tf.concat([each.entries // width for each, width in pairs], 0)
    # Each entry's place in a row of all the blocks, side by side.
    starts = list(itertools.accumulate(widths[:-1], initial=count(0)))
    places = tf.concat(
        [s + each.entries % w for s, (each, w) in zip(starts, pairs, strict=True)], 0
    )

    def gradients(
        variables: list[tf.Variable], rows: tf.Tensor, places: tf.Tensor
    ) -> list[Gradient]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for variable in variables:
                tape.watch(variable)
            outputs = objective.outputs(take(args, {length: rows}))
            own = [tf.reshape(outputs[w.block], [rows.shape[0], -1]) for w in wanted]
        seeds = [
            tf.cast(places[:, None] - start == _numbers(output), output.dtype)
            for output, start in zip(own, starts, strict=True)
        ]
        return tape.gradient(own, variables, seeds)

    def mapped(some: Layout) -> tf.Tensor:
        def one(index: tf.Tensor) -> tf.Tensor:
            row, place = (tf.gather(vector, index)[None] for vector in (rows, places))
            return some.flatten(gradients(some.variables, row, place))

        total = rows.shape[0]
        matrix = _mapped(one, tf.range(count(total)), total * mode.vectorised)
        return tf.ensure_shape(matrix, [total, some.size])

    if not mode.layered:
        return [mapped(layout)]
    found = zip(
        layout.variables, gradients(layout.variables, rows, places), strict=True
    )
    pieces = [
        _zeros(variable, rows.shape[0])
        if gradient is None
        else layer_factors.by_row(gradient, rows.shape[0])
        for variable, gradient in found
    ]
    if rest := [v for v, p in zip(layout.variables, pieces, strict=True) if p is None]:
        others = iter(tf.split(mapped(Layout(rest)), Layout(rest).sizes, 1))
    return [next(others) if piece is None else piece for piece in pieces]


def _numbers(matrix: tf.Tensor) -> tf.Tensor:
    """Number the columns."""
    return tf.range(tf.shape(matrix, tf.int64)[1])


def _zeros(variable: tf.Variable, rows: int) -> Piece:
    if variable.shape.rank == 2:
        return LayerFactors(
            *(tf.zeros([rows, 1, n], tf.float64) for n in variable.shape)
        )
    return tf.zeros([rows, variable.shape.num_elements()], tf.float64)


def _by_whole_passes(
    objective: GaussNewtonObjective, args: Args, wanted: Wanted
) -> tf.Tensor:
    unknowns, (block, (mode, size, _), _, entries) = objective.layout.size, wanted
    group = max(_OUTPUTS_AT_ONCE // size, 1) if mode.vectorised else 0

    def outputs() -> list[tf.Tensor]:
        return [objective.outputs(args)[block]]

    def gradient(entry: tf.Tensor) -> tf.Tensor:
        return objective.vjp_of(outputs, lambda output: _unit(entry, output))

    def column(index: tf.Tensor) -> tf.Tensor:
        axis = tf.cast(tf.range(count(unknowns)) == index, objective.layout.dtype)
        return jacobian_times(objective, outputs)(axis)

    if mode.kind == "unknown":
        matrix = tf.fill([entries.shape[0], unknowns], scalar(math.nan))
    elif mode.kind == "entries":
        matrix = _mapped(gradient, entries, group)
    else:
        columns = _mapped(column, tf.range(count(unknowns)), group)
        matrix = tf.gather(tf.transpose(columns), entries)
    return tf.ensure_shape(matrix, [entries.shape[0], unknowns])


def jacobian_times(
    objective: GaussNewtonObjective, compute: Callable[[], list[tf.Tensor]]
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return the function from d to Jd, for the outputs of `compute`.

    Jᵀv is linear in v, so its own reverse derivative gives J. Forward mode does not
    compile through the user's nested tapes.
    """
    seeds: list[tf.Tensor] = []
    with tf.GradientTape(watch_accessed_variables=False) as tape:

        def seed(output: tf.Tensor) -> tf.Tensor:
            seeds.append(tf.zeros_like(output))
            tape.watch(seeds[-1])
            return seeds[-1]

        product = objective.vjp_of(compute, seed)

    def times(direction: tf.Tensor) -> tf.Tensor:
        found = tape.gradient(product, seeds, direction, unconnected_gradients="zero")
        return tf.concat([scalar(dense(part)) for part in found], 0)

    return times


def _unit(index: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Return a vector like `like`, with a one at `index`."""
    if like.shape[0] == 1:
        return tf.ones_like(like)
    return tf.cast(tf.range(tf.size(like, tf.int64)) == index, like.dtype)


def _mapped(
    function: Callable[[tf.Tensor], tf.Tensor], indices: tf.Tensor, group: int
) -> tf.Tensor:
    """Stack `function(i)`, vectorised `group` at a time, or one by one if that is 0."""
    total = indices.shape[0]

    def one(index: tf.Tensor) -> tf.Tensor:
        return scalar(function(index))

    def several(indices: tf.Tensor) -> tf.Tensor:
        return tf.vectorized_map(one, indices, warn=False)

    def looped(body: Callable[[tf.Tensor], tf.Tensor], items: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(
            body, items, parallel_iterations=1, fn_output_signature=tf.float64
        )

    if group >= total:
        return several(indices)
    if not group:
        return looped(one, indices)
    groups = -(-total // group)
    group = -(-total // groups)
    padded = tf.pad(indices, [[0, groups * group - total]])
    stacked = looped(several, tf.reshape(padded, [groups, group]))
    return tf.reshape(stacked, [groups * group, -1])[:total]
