"""A compiled model's loss for `LevenbergMarquardt`, a batch of rows at a time."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras.data import Data
from tf_optim_extras.full_batch.objectives.batched import shard
from tf_optim_extras.full_batch.objectives.compiled_loss import whole_loss
from tf_optim_extras.full_batch.objectives.gauss_newton.base import (
    Expansion,
    GaussNewtonObjective,
    call_user,
)
from tf_optim_extras.full_batch.objectives.gauss_newton.compiled import (
    Head,
    read_losses,
    read_ridge,
)
from tf_optim_extras.full_batch.objectives.objective import Facts, Sums
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.tensors import count, scalar

# The most rows in one pass through the model.
_MOST_ROWS = 8192
_PROBE_ROWS = 16


class ModelOutputs(GaussNewtonObjective):
    """Its one argument is the data of `read_losses`."""

    rows_only = True

    def __init__(
        self, model: keras.Model, data: Data, batch_size: int, layout: Layout
    ) -> None:
        if not data.is_dense:
            raise ValueError(
                "LevenbergMarquardt takes the data row by row, so it cannot be sparse "
                "or ragged. Make it dense, or use `LBFGS`."
            )
        self._model, self._rows = model, min(batch_size, _MOST_ROWS)
        self.batch_size = batch_size if batch_size < data.rows else None
        probe = data.cut(0, min(_PROBE_ROWS, batch_size))
        self._heads: tuple[Head, ...]
        self._heads, rows = read_losses(model, data, self._rows)
        self.ridge = read_ridge(model, probe, layout)
        settings = repr((self._heads, self._rows, self.batch_size))
        penalty = None if self.ridge is None else self.ridge.tobytes()
        args = (shard(model.distribute_strategy, rows),)
        super().__init__(model, layout, args, (model, settings, penalty))
        self._dtype = self._compare_with_keras(probe)

    def _compare_with_keras(self, probe: Data) -> tf.DType:
        """Check the loss on a few rows. Return the least precise dtype in it."""
        model = self._model
        theirs = whole_loss(model, probe)
        leaves = keras.tree.flatten(model(probe.x, training=False))
        dtypes = [leaves[head.place].dtype for head in self._heads]
        rows = read_losses(model, probe, probe.rows)[1]
        ours = float(self.expand((rows,)).value + self._penalty()[0])
        precision = max(map(epsilon, (*dtypes, theirs.dtype))) ** 0.5
        # Keras clips probabilities, which shows where the loss is nearly zero.
        if (
            abs(ours - float(theirs))
            > precision * abs(ours)
            + 1e-4 * any(head.likelihood.kind != "squares" for head in self._heads)
            + precision**4
        ):
            raise ValueError(
                f"On {probe.rows} rows, Keras's loss is {float(theirs):.6g}, but the "
                f"sum of a term for each output is {ours:.6g}. Give the outputs and "
                "targets one shape, such as (rows, 1), or use `LBFGS`."
            )
        return max(dtypes, key=epsilon)

    def forward(self, args: tuple[Any, ...]) -> Any:
        (data,) = args
        batch = data.cut(0, self._division(data)[1])
        return self.expand((batch,)).value

    def outputs(self, args: tuple[Any, ...]) -> list[tf.Tensor]:
        leaves = keras.tree.flatten(call_user(self._model, args[0].x, training=False))
        return [head.likelihood.outputs(leaves[head.place]) for head in self._heads]

    def expand(self, args: tuple[Any, ...]) -> Expansion:
        (data,) = args
        values, slopes, weights = [], [], []
        for head, z, y, factors in zip(
            self._heads,
            self._all_outputs(data),
            data.y,
            data.sample_weight,
            strict=True,
        ):
            value, slope, weight = (factors * t for t in head.likelihood.terms(z, y))
            values.append(tf.reduce_sum(value))
            slopes.append(tf.reshape(slope, [-1]))
            weights.append(tf.reshape(weight, [-1]))
        return Expansion(tf.add_n(values), slopes, weights)

    def pull(self, args: tuple[Any, ...], vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        (data,) = args
        batches, size = self._division(data)
        if batches == 1:
            return super().pull(args, vectors)
        # The last batch is filled up with copies of the last row, which get zeros.
        padding = [[0, batches * size - data.rows], [0, 0]]
        by_batch = [
            tf.reshape(tf.pad(tf.reshape(v, [data.rows, -1]), padding), [batches, -1])
            for v in vectors
        ]

        def add(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = self.pull_back(
                lambda: self.outputs((_batch(data, index, size),)),
                [tf.gather(vector, index) for vector in by_batch],
            )
            return index + 1, total + scalar(part)

        start = count(0), tf.zeros([self.layout.size], tf.float64)
        return tf.while_loop(
            lambda index, _: index < batches, add, start, parallel_iterations=1
        )[1]

    def local(self, args: tuple[Any, ...]) -> tuple[Sums, Facts]:
        value, slopes, _ = self.expand(args)
        penalty, pull = self._penalty()
        replicas = self._model.distribute_strategy.num_replicas_in_sync
        gradient = 2 * (scalar(self.pull(args, slopes)) + pull / replicas)
        sums = (
            value + penalty / replicas,
            tf.cast(gradient, self.layout.dtype),
            scalar([]),
        )
        return sums, Facts(self._dtype, (), (True,) * len(self.layout.variables))

    def _penalty(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the L2 penalty, and half its gradient."""
        if self.ridge is None:
            return scalar(0.0), scalar(0.0)
        point = scalar(self.layout.read())
        return tf.reduce_sum(point * point * self.ridge), point * self.ridge

    def _division(self, data: Data) -> tuple[int, int]:
        """Return how many equal batches cover the rows, and their size."""
        batches = -(-data.rows // self._rows)
        return batches, -(-data.rows // batches)

    def _all_outputs(self, data: Data) -> list[tf.Tensor]:
        batches, size = self._division(data)
        if batches == 1:
            found = self.outputs((data,))
        else:
            stacked = tf.map_fn(
                lambda index: self.outputs((_batch(data, index, size),)),
                tf.range(count(batches)),
                parallel_iterations=1,
                fn_output_signature=[tf.float64] * len(self._heads),
            )
            found = [tf.reshape(z, [batches * size, -1])[: data.rows] for z in stacked]
        return [tf.reshape(z, y.shape) for z, y in zip(found, data.y, strict=True)]


def _batch(data: Data, index: tf.Tensor, size: int) -> Data:
    rows = tf.minimum(index * size + tf.range(count(size)), data.rows - 1)
    return data.map(lambda tensor: tf.gather(tensor, rows))
