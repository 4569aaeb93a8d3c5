"""A compiled model's loss, evaluated batch by batch and replica by replica."""

from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.data import Data
from tf_optim_extras.full_batch.objectives.compiled_loss import whole_loss
from tf_optim_extras.full_batch.objectives.objective import (
    LOSS_SCALE,
    Facts,
    Objective,
    Sums,
)
from tf_optim_extras.full_batch.objectives.splitting import SplitLoss
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.numerics.tensors import count, scalar


def model_objective(
    model: keras.Model, data: Data, split: SplitLoss | None, layout: Layout
) -> Objective:
    """Return the objective of `fit_full_batch`."""
    # `compile` makes a new loss tracker, which thus stands for the compiled loss.
    identity = (model, model.metrics[0])
    scale = None
    if any(layer.compute_dtype == "float16" for layer in _internals.all_layers(model)):
        scale = float(getattr(model.optimizer, "initial_scale", LOSS_SCALE))
    if split is None:
        return Objective(
            lambda data: whole_loss(model, data), layout, (data,), identity, scale
        )
    args = shard(model.distribute_strategy, data), split.totals, count(data.rows)
    return _Batched(split, layout, args, identity, scale)


class _Batched(Objective):
    """Its arguments are the rows, `SplitLoss.totals`, and a limit on the batches."""

    def __init__(
        self,
        split: SplitLoss,
        layout: Layout,
        args: tuple[Any, ...],
        identity: tuple[Any, ...],
        loss_scale: float | None,
    ) -> None:
        identity += (split.batch_size, repr(split.summed))
        super().__init__(split.share, layout, args, identity, loss_scale)
        self._batch_size = split.batch_size

    def sample(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return *args[:2], count(1)

    def forward(self, args: tuple[Any, ...]) -> Any:
        data, totals, _ = args
        size = min(self._batch_size, data.rows)
        sizes = sorted({size, data.rows % size} - {0})
        return sum(self.loss_fn(data.cut(0, rows), totals) for rows in sizes)

    def local(self, args: tuple[Any, ...]) -> tuple[Sums, Facts]:
        data, totals, limit = args
        size = min(self._batch_size, max(data.rows, 1))
        whole_batches, rest = divmod(data.rows, size)
        learned = []

        def add(sums: Sums, batch: Data) -> Sums:
            part, facts = self.differentiate(lambda: self.loss_fn(batch, totals))
            learned.append(facts)
            return tf.nest.map_structure(tf.add, sums, part)

        def add_next(index: tf.Tensor, sums: Sums) -> tuple[tf.Tensor, Sums]:
            def rows(tensor: tf.Tensor) -> tf.Tensor:
                others = [0] * (tensor.shape.rank - 1)
                begin = tf.stack([index * size, *others])
                shape = tf.constant([size, *tensor.shape[1:]], tf.int64)
                return tf.ensure_shape(
                    tf.slice(tensor, begin, shape), [size, *tensor.shape[1:]]
                )

            return index + 1, add(sums, data.map(rows))

        sums = scalar(0.0), tf.zeros([self.layout.size], self.layout.dtype), scalar([])
        if whole_batches == 1:
            sums = add(sums, data.cut(0, size))
        elif whole_batches:
            # One batch at a time, so that one batch's activations exist at a time.
            _, sums = tf.while_loop(
                lambda index, _: index < tf.minimum(limit, whole_batches),
                add_next,
                (count(0), sums),
                parallel_iterations=1,
            )
        if rest:
            sums = add(sums, data.cut(data.rows - rest, data.rows))
        return sums, learned[0]


def shard(strategy: tf.distribute.Strategy, data: Data) -> Data:
    """Give each replica a run of rows. The first ones get the odd rows."""
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return data
    if data.rows < replicas:
        raise ValueError(
            f"`x` has {data.rows} rows, too few for {replicas} replicas. Use more rows "
            "or fewer devices."
        )
    devices = strategy.extended.worker_devices
    each, odd = divmod(data.rows, replicas)

    def part(tensor: tf.Tensor) -> Any:
        def rows(context: Any) -> tf.Tensor:
            replica = context.replica_id_in_sync_group
            start, stop = (r * each + min(r, odd) for r in (replica, replica + 1))
            with tf.device(devices[replica % len(devices)]):
                return tf.identity(tensor[start:stop])

        return strategy.experimental_distribute_values_from_function(rows)

    return data.map(part)
