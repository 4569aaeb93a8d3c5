"""Functions of the rows of their arguments: some of the rows, or all in batches.

Tensors with equally long first axes are taken to be columns of one table, so they are
always cut together. A table is known by its length.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args, Nest
from tf_optim_extras.operations import count, scalar

#: The most rows in one pass through a network.
BATCH = 8192
_PROBE_ROWS = 24


def row_tensors(args: Args) -> list[tf.Tensor]:
    """Return the tensors in `args` that have a first axis."""
    return [leaf for leaf in tf.nest.flatten(args) if _has_rows(leaf)]


def take(args: Args, chosen: Mapping[int, tf.Tensor | np.ndarray]) -> Args:
    """Cut each table whose length is in `chosen` to the rows with those numbers."""

    def cut(leaf: Nest) -> Nest:
        if _has_rows(leaf) and leaf.shape[0] in chosen:
            return tf.gather(leaf, chosen[leaf.shape[0]])
        return leaf

    return tf.nest.map_structure(cut, args)


def _has_rows(leaf: Nest) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank)


def tables_of(
    function: Callable[[Args], Sequence[tf.Tensor]],
    args: Args,
    lengths: Sequence[int],
    precision: float,
) -> list[int | None] | None:
    """Return, for each result of `function`, the table whose rows it follows.

    A result follows a table if fewer rows in another order leave the values of each row
    as they were. One that uses none of the tables gets None. If any result does
    something else, or the function fails on a few rows, the answer is None.
    """
    random = np.random.default_rng(0)
    some = {n: random.choice(n, min(n, _PROBE_ROWS), replace=False) for n in lengths}

    def results(chosen: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        return [np.ravel(result) for result in function(take(args, chosen))]

    def is_same(found: np.ndarray, wanted: np.ndarray) -> bool:
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        return found.size == wanted.size and np.allclose(
            found, wanted.ravel(), 0, precision**0.5 * size, equal_nan=True
        )

    try:
        first = results(some)
        tables: list[int | None] = [None] * len(first)
        for length, rows in some.items():
            fewer = np.arange(len(rows))[::-2]
            pairs = zip(first, results(some | {length: rows[fewer]}), strict=True)
            for place, (before, after) in enumerate(pairs):
                if is_same(after, before):
                    continue
                if not is_same(after, before.reshape(len(rows), -1)[fewer]):
                    return None
                tables[place] = length
    except Exception:  # A real error comes again, with all the rows.
        return None
    return tables


class Batches:
    """Equal batches that cover a table. The last is filled up with its last row."""

    def __init__(self, args: Args, length: int, most: int | None = None) -> None:
        self._args, self._length = args, length
        self.count = -(-length // (most or BATCH))
        self.size = -(-length // self.count)

    def __getitem__(self, index: tf.Tensor | int) -> Args:
        if self.count == 1:
            return self._args
        rows = index * self.size + tf.range(count(self.size))
        return take(self._args, {self._length: tf.minimum(rows, self._length - 1)})

    def joined(self, function: Callable[[Args], Nest], first: Nest) -> Nest:
        """Join the rows that `function` gives, of which `first` has batch 0's."""
        if self.count == 1:
            return first
        others = tf.map_fn(
            lambda index: function(self[index]),
            tf.range(1, count(self.count)),
            parallel_iterations=1,
            fn_output_signature=tf.nest.map_structure(lambda t: t.dtype, first),
        )

        def join(first: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
            rest = tf.reshape(others, [(self.count - 1) * self.size, *first.shape[1:]])
            return tf.concat([first, rest], 0)[: self._length]

        return tf.nest.map_structure(join, first, others)

    def summed(
        self,
        function: Callable[[Args, list[tf.Tensor]], tf.Tensor],
        vectors: Sequence[tf.Tensor],
        size: int,
    ) -> tf.Tensor:
        """Add up the `size` numbers of `function(batch, its rows of each vector)`.

        The rows that fill up the last batch get zeros.
        """
        padding = [[0, self.count * self.size - self._length], [0, 0]]
        by_row = (tf.reshape(vector, [self._length, -1]) for vector in vectors)
        by_batch = [tf.reshape(tf.pad(v, padding), [self.count, -1]) for v in by_row]

        def add(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            own = [tf.gather(vector, index) for vector in by_batch]
            return index + 1, total + scalar(function(self[index], own))

        start = count(0), tf.zeros([size], tf.float64)
        return tf.while_loop(
            lambda index, _: index < self.count, add, start, parallel_iterations=1
        )[1]
