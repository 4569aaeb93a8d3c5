"""Residuals on so many rows that a network's activations for all would not fit."""

import contextlib
import itertools

import tensorflow as tf

from tf_optim_extras._types import Args, Nest
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import rows, traces
from tf_optim_extras.problem.arguments import Arguments
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.objective import LossInfo, Sums
from tf_optim_extras.problem.residuals import Blocks, ResidualObjective
from tf_optim_extras.tensors import epsilon

# Batches are used beyond both of these.
_MOST_ROWS, _MOST_UNKNOWNS = 8 * rows.BATCH, 1000


def in_batches_if_large(
    objective: ResidualObjective, box: Box | None
) -> ResidualObjective:
    """Return one that takes the longest table in batches, if that helps and works."""
    layout = objective.layout
    if layout.size <= _MOST_UNKNOWNS or objective.strategy is not None:
        return objective
    given = Arguments(objective.args, layout)
    if max(given.lengths, default=0) <= _MOST_ROWS:
        return objective
    lengths = sorted({n for n in given.lengths if n > rows.BATCH})
    with contextlib.suppress(Exception):  # A real error comes again.
        args = traces.accepted(_InBatches(objective, lengths[-1], ()), given).packed()
        with objective.elsewhere(box):
            tables = rows.tables_of(objective.results, args, lengths, layout.epsilon)
        if tables and lengths[-1] in tables:
            follows = tuple(table == lengths[-1] for table in tables)
            return _InBatches(objective, lengths[-1], follows)
    return objective


class _InBatches(ResidualObjective):
    """`follows` says which sets of residuals belong to the table of this `length`."""

    is_direct = False

    def __init__(
        self, plain: ResidualObjective, length: int, follows: tuple[bool, ...]
    ) -> None:
        super().__init__(plain.loss_fn, plain.layout, plain.args, plain.robust)
        self.identity += (length, repr(follows))
        self._plain, self._length, self._follows = plain, length, follows

    def _own(self, args: Args) -> list[tf.Tensor]:
        """Return the sets that follow the table."""
        return list(itertools.compress(self._plain.results(args), self._follows))

    def forward(self, args: Args) -> Nest:
        return self._plain.forward(rows.Batches(args, self._length)[0])

    def blocks(self, args: Args) -> Blocks:
        if all(tensor.shape[0] != self._length for tensor in rows.row_tensors(args)):
            return self._plain.blocks(args)
        batches = rows.Batches(args, self._length)

        def by_row(sets: list[tf.Tensor]) -> list[tf.Tensor]:
            return [tf.reshape(part, [batches.size, -1]) for part in sets]

        first = self._plain.blocks(batches[0])
        flat = itertools.compress(itertools.chain(*first.values()), self._follows)
        whole = iter(batches.joined(lambda a: by_row(self._own(a)), by_row(list(flat))))
        follows = iter(self._follows)
        return {
            name: [next(whole) if next(follows) else part for part in sets]
            for name, sets in first.items()
        }

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        if self.inflation is not None:
            return super().local(args)
        blocks, batches = self.blocks(args), rows.Batches(args, self._length)
        sets = list(itertools.chain(*blocks.values()))
        (value, slopes, _), terms = self.expansion_of(blocks)
        sizes = [part.shape.num_elements() for part in sets]
        slopes = tf.split(2 * tf.concat(slopes, 0), sizes)
        own = list(itertools.compress(slopes, self._follows))
        gradient = batches.summed(
            lambda args, vectors: self.vjp_of(lambda: self._own(args), vectors),
            own,
            self.layout.size,
        )
        if others := [i for i, follows in enumerate(self._follows) if not follows]:

            def rest() -> list[tf.Tensor]:
                found = self._plain.results(batches[0])
                return [found[i] for i in others]

            gradient += scalar(self.vjp_of(rest, [slopes[i] for i in others]))
        sums = (
            value,
            tf.cast(gradient, self.layout.dtype),
            tf.stack(terms or scalar([])),
        )
        names = tuple(name for name in blocks if name is not None)
        dtype = max((part.dtype for part in sets), key=epsilon)
        return sums, LossInfo(dtype, names, (True,) * len(self.layout.variables))
