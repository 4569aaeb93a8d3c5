"""A compiled model's loss, evaluated batch by batch and replica by replica."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras.full_batch.compiled_loss import SplitLoss, whole_loss
from tf_optim_extras.full_batch.data import Data
from tf_optim_extras.full_batch.objective import Objective, Sums
from tf_optim_extras.numerics.tensors import count, scalar


def model_objective(
    model: keras.Model,
    data: Data,
    batch_size: int,
    variables: Sequence[Any],
    stitch: bool,
) -> Objective:
    """Return the objective of `fit_full_batch`."""
    # `compile` makes a new loss tracker, which thus stands for the compiled loss.
    identity = (model, model.metrics[0])
    if batch_size >= data.rows and model.distribute_strategy.num_replicas_in_sync == 1:
        return Objective(
            lambda data: whole_loss(model, data), variables, (data,), identity, stitch
        )
    return _Batched(model, data, batch_size, variables, identity, stitch)


def split(model: keras.Model, data: Data) -> SplitLoss:
    """Return the model's loss in a form that can be summed over batches of `data`."""
    if not data.is_dense:
        raise ValueError(
            "Sparse and ragged data cannot be split. Make it dense, or leave out "
            "`batch_size` and any `tf.distribute` strategy."
        )
    return SplitLoss(model, data)


class _Batched(Objective):
    """Its arguments are the rows, `SplitLoss.totals`, and a limit on the batches."""

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        batch_size: int,
        variables: Sequence[Any],
        identity: tuple[Any, ...],
        stitch: bool,
    ) -> None:
        loss = split(model, data)
        shard = _shard(model.distribute_strategy, data)
        args = (shard, loss.totals(data, batch_size), count(data.rows))
        identity += (batch_size, loss.signature)
        super().__init__(loss.share, variables, args, identity, stitch)
        self._batch_size = batch_size

    def sample(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return *args[:2], count(1)

    def local(self, args: tuple[Any, ...]) -> Sums:
        data, totals, limit = args
        size = min(self._batch_size, max(data.rows, 1))
        whole_batches, rest = divmod(data.rows, size)

        def add(sums: Sums, batch: Data) -> Sums:
            part = self.differentiate(lambda: self.loss_fn(batch, totals))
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
        return add(sums, data.cut(data.rows - rest, data.rows)) if rest else sums


def _shard(strategy: tf.distribute.Strategy, data: Data) -> Data:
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
