"""Rows of the Jacobian of one block of outputs, in one of four modes.

rows      Call the function on single rows of `args`. All the rows together cost
          about one gradient, but each output must depend on its own row alone.
columns   One pass over all the outputs for each unknown.
entries   One pass over all the outputs for each output.
unknown   For a function that hides its derivatives: NaN, which differences replace.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import tensorflow as tf

from tf_optim_extras._types import Args, Nest
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.residuals import GaussNewtonObjective
from tf_optim_extras.variables import dense

# The outputs that one vectorised group of whole passes may hold.
_OUTPUTS_AT_ONCE = 2**17


class JacobianMode(NamedTuple):
    """How to differentiate one block."""

    kind: Literal["rows", "columns", "entries", "unknown"]
    vectorised: bool
    #: For "rows", the place of a tensor in `row_tensors` that has the block's rows.
    leader: int = 0


class BlockPlan(NamedTuple):
    mode: JacobianMode
    size: int  # Its entries, on all replicas together.
    stride: int  # How many of them one part of the Jacobian holds.


def row_tensors(args: Args) -> list[tf.Tensor]:
    """Return the tensors in `args` that have a first axis."""
    return [leaf for leaf in tf.nest.flatten(args) if _has_rows(leaf)]


def jacobian_rows(
    objective: GaussNewtonObjective,
    args: Args,
    block: int,
    mode: JacobianMode,
    size: tf.Tensor,
    entries: tf.Tensor,
    expected_size: int,
) -> tf.Tensor:
    """Return the float64 gradients of some entries of a flattened block.

    Args:
        objective: gives the outputs, at the variables' present values.
        args: this replica's arguments.
        block: which of the outputs.
        mode: how to differentiate.
        size: how many entries the block has.
        entries: their indices, in a vector of known length.
        expected_size: about `size`, as a Python number.
    """
    unknowns = objective.layout.size
    group = max(_OUTPUTS_AT_ONCE // expected_size, 1) if mode.vectorised else 0

    def gradient(args: Args, entry: tf.Tensor) -> tf.Tensor:
        return objective.vjp_of(
            lambda: [objective.outputs(args)[block]],
            lambda output: _unit(entry, output),
        )

    def of_row(entry: tf.Tensor) -> tf.Tensor:
        rows = row_tensors(args)[mode.leader].shape[0]
        width = size // rows

        def cut(leaf: Nest) -> Nest:
            if _has_rows(leaf) and leaf.shape[0] == rows:
                return tf.gather(leaf, entry // width)[None]
            return leaf

        return gradient(tf.nest.map_structure(cut, args), entry % width)

    def column(index: tf.Tensor) -> tf.Tensor:
        times = jacobian_times(objective, lambda: [objective.outputs(args)[block]])
        return times(
            tf.cast(tf.range(count(unknowns)) == index, objective.layout.dtype)
        )

    if mode.kind == "unknown":
        matrix = tf.fill([entries.shape[0], unknowns], scalar(math.nan))
    elif mode.kind == "rows":
        matrix = _mapped(of_row, entries, entries.shape[0] * mode.vectorised)
    elif mode.kind == "entries":
        matrix = _mapped(lambda entry: gradient(args, entry), entries, group)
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


def _has_rows(leaf: Nest) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank)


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
