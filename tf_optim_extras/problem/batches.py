"""A compiled model's loss as a sum over batches and replicas, if it is one.

The whole batch may not fit in memory, so it is never evaluated. But a loss that
is a sum of shares has the same value however the rows are divided. So two splits
of all the data are compared: the run's own, and one of shuffled rows in batches
of about half the size. Other weights are tried in a stateless scope, so the model's
own are never written.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Args, Nest, VariableBounds
from tf_optim_extras.data import Data, require_even
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem import keras_loss
from tf_optim_extras.problem.bounds import box_of, clipped
from tf_optim_extras.problem.keras_loss import per_batch, whole_loss
from tf_optim_extras.problem.objective import LOSS_SCALE, LossInfo, Objective, Sums
from tf_optim_extras.tensors import epsilon, nudged
from tf_optim_extras.variables import Layout

_ADVICE = (
    "Leave out `batch_size` and any `tf.distribute` strategy, or make the loss "
    "return one value per row and leave the reduction to Keras."
)
# Factors on the weights, which wake penalties that are zero at the start.
_FARTHER = (1, -4, 32, -1024)
# Two splits may differ by this many roundings of the loss and of the weights.
_ROUNDINGS = 16


class SplitLoss:
    """Gives each batch a share such that the shares add up to `whole_loss`.

    Keras losses are combined as their reduction demands. A term that arrives as
    a scalar (`add_loss`, a function that reduces by itself) is a sum or a mean,
    whichever the two splits agree on. A loss that is neither is refused. The
    current weights must be within the `bounds`, and no others outside are tried.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        batch_size: int,
        argument: str = "x",
        bounds: VariableBounds | None = None,
    ) -> None:
        if not data.is_dense:
            raise ValueError(
                "Sparse and ragged data cannot be split. Make it dense, or leave out "
                "`batch_size` and any `tf.distribute` strategy."
            )
        purpose = " to be split by `batch_size` or among replicas"
        require_even(data, argument, purpose)
        replicas = model.distribute_strategy.num_replicas_in_sync
        self._model, self._data = model, data
        self.batch_size = min(batch_size, -(-data.rows // replicas))
        self._random = np.random.default_rng(0)
        self._layout = Layout(model.trainable_variables)
        self._box = box_of(self._layout, bounds)
        keras_loss.whole_loss(model, data.cut(0, self.batch_size))  # Builds it.
        self._precision = max(
            keras_loss.precision(model, data.cut(0, self.batch_size)),
            self._layout.epsilon,
        )
        # Away from the start, where zero weights can make all rows alike.
        elsewhere = nudged(self._layout.read())
        #: `summed` and `totals` are those of `keras_loss.share`.
        self.summed, self.totals = self._classify(elsewhere)
        self.share = functools.partial(keras_loss.share, model, self.summed)

        share = self._anywhere(functools.partial(self.share, totals=self.totals))
        self._plain = per_batch(model, share)
        self._as_run = self._plain
        if replicas > 1:
            self._as_run = per_batch(model, _on_replica(model, share))
        with contextlib.suppress(tf.errors.OpError):  # Outside the loss's domain.
            self._compare(elsewhere)
        self._require_finite_batches()

    def value(self) -> float:
        """Return the loss of all rows at the current weights."""
        return float(self._each(self._plain, self._own(), None).sum())

    def verify(self) -> None:
        """Raise unless another split gives the same loss at the current weights."""
        self._compare(None)

    def _own(self) -> Iterator[Data]:
        return self._data.batches(self.batch_size)

    def _other(self) -> Iterator[Data]:
        rows = self._data.rows
        # Another number of batches, each of which brings at least two rows together.
        own = -(-rows // self.batch_size)
        batches = min(2 * own, rows // 2)
        if batches == own:
            batches = rows // 3
        order = self._random.permutation(rows)
        return map(self._data.take, np.array_split(order, max(batches, 1)))

    def _anywhere(self, function: Callable[[Data], Nest]) -> Callable[..., Nest]:
        """Let `function(batch)` take a point, or None for the current weights."""
        layout, box = self._layout, self._box

        def call(batch: Data, point: tf.Tensor | None) -> Nest:
            if point is None:
                return function(batch)
            parts = layout.unflatten(clipped(box, point))
            values = list(zip(layout.given, parts, strict=True))
            with keras.StatelessScope(values, collect_losses=True):
                return function(batch)

        return call

    def _each(
        self,
        function: Callable[..., Nest],
        batches: Iterator[Data],
        point: tf.Tensor | None,
    ) -> np.ndarray:
        return np.array([function(batch, point).numpy() for batch in batches], float)

    def _classify(self, elsewhere: tf.Tensor) -> tuple[tuple[bool, ...], tf.Tensor]:
        loss_parts = functools.partial(keras_loss.loss_parts, self._model)
        parts_at = per_batch(self._model, self._anywhere(loss_parts))

        def all_parts(
            batches: Iterator[Data], point: tf.Tensor | None
        ) -> list[np.ndarray]:
            found = [
                (batch.rows, *(part.numpy() for part in parts_at(batch, point)))
                for batch in batches
            ]
            if len({tuple(map(np.shape, row)) for row in found}) > 1:
                raise ValueError(
                    "The loss cannot be split: the model adds other losses on some "
                    f"batches than on others. {_ADVICE}"
                )
            return [np.array(column) for column in zip(*found, strict=True)]

        # Every row is evaluated outside XLA here, so a bad index is an error.
        own = all_parts(self._own(), None)
        summed = own[3][0] > 0
        undecided = ~summed
        for point in (None, *(factor * elsewhere for factor in _FARTHER)):
            if not undecided.any():
                break
            with contextlib.suppress(tf.errors.OpError):
                first = own if point is None else all_parts(self._own(), point)
                if not first[2][:, undecided].any():
                    continue
                is_sum, is_mean = _readings(first, all_parts(self._other(), point))
                summed |= undecided & is_sum
                undecided &= ~(is_sum | is_mean)
        # A term that was always zero counts as a mean, until `verify` objects.
        return tuple(summed.tolist()), scalar([self._data.rows, *own[1].sum(axis=0)])

    def _compare(self, point: tf.Tensor | None) -> None:
        own = self._each(self._as_run, self._own(), point)
        if not np.isfinite(own).all():
            return
        # A shuffle of few rows can repeat a batch by chance, and so hide its error.
        others = [
            self._each(self._plain, self._other(), point).sum()
            for _ in range(1 + 32 // self._data.rows)
        ]
        other = others[np.argmax(abs(own.sum() - others))]
        gap = abs(own.sum() - other)
        limit = _ROUNDINGS * self._precision * abs(own).sum()
        if not gap <= limit:
            limit += self._rounding(own, point)
        if not gap <= limit:
            raise ValueError(
                f"The loss cannot be split: it is {own.sum():.9g} when combined from "
                f"batches of {self.batch_size} rows, but {other:.9g} from other "
                "batches. It couples rows, is random, or has a term that is neither a "
                "sum nor a mean over rows (in an overridden `compute_loss`, no plain "
                f"mean). {_ADVICE}"
            )

    def _rounding(self, shares: np.ndarray, point: tf.Tensor | None) -> float:
        """Return how far rounding inside the model can move the shares.

        Near a perfect fit that is far more than the rounding of the loss itself.
        """
        point = self._layout.read() if point is None else point
        dtypes = {layer.compute_dtype for layer in _internals.all_layers(self._model)}
        dtypes = {d for d in dtypes if d and "float" in d} | {keras.config.floatx()}
        precision = max(map(epsilon, dtypes))
        signs = self._random.choice([-1, 1], point.shape[0])
        shaken = point * tf.constant(1 + _ROUNDINGS * precision * signs, point.dtype)
        moved = self._each(self._as_run, self._own(), shaken)
        return float(abs(moved - shares).sum())

    def _require_finite_batches(self) -> None:
        """Refuse a loss that only some batches make 0/0, as a masked mean can."""
        finite = np.isfinite(self._each(self._plain, self._own(), None))
        if finite.all() or len(finite) == 1:
            return
        bad = int(np.argmin(finite))
        batches = [bad, int(np.argmax(finite)) if finite.any() else 1]
        batch_of_row = np.arange(self._data.rows) // self.batch_size
        rows = np.flatnonzero(np.isin(batch_of_row, batches))
        if np.isfinite(self._plain(self._data.take(rows), None).numpy()):
            raise ValueError(
                "The loss cannot be split: it is not finite on the batch that starts "
                f"at row {bad * self.batch_size}, but it is with more rows. {_ADVICE}"
            )


def _readings(
    own: list[np.ndarray], other: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return which scalars two splits show to be sums, and which to be means."""
    with np.errstate(all="ignore"):
        sums, means = [], []
        for rows, _, scalars, _ in (own, other):
            sums.append(scalars.sum(axis=0))
            means.append(rows @ scalars / rows.sum())
        as_sum, as_mean = (abs(a - b) / (abs(a) + abs(b)) for a, b in (sums, means))
        return as_sum < as_mean, as_mean < as_sum


def _on_replica(
    model: keras.Model, function: Callable[..., Nest]
) -> Callable[..., Nest]:
    """Run `function` where the run will, since Keras scales some terms there."""
    strategy = model.distribute_strategy

    def call(*args: Nest) -> Nest:
        run = tf.autograph.experimental.do_not_convert(lambda: function(*args))
        return strategy.experimental_local_results(strategy.run(run))[0]

    return call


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
        return _Whole(
            lambda data: whole_loss(model, data), layout, (data,), identity, scale
        )
    args = shard(model.distribute_strategy, data), split.totals, count(data.rows)
    return _Batched(split, layout, args, identity, scale)


class _Whole(Objective):
    """Its one argument is all the rows."""

    is_direct = False


class _Batched(Objective):
    """Its arguments are the rows, `SplitLoss.totals`, and a limit on the batches."""

    is_direct = False

    def __init__(
        self,
        split: SplitLoss,
        layout: Layout,
        args: Args,
        identity: tuple[object, ...],
        loss_scale: float | None,
    ) -> None:
        identity += (split.batch_size, repr(split.summed))
        super().__init__(split.share, layout, args, identity, loss_scale)
        self._batch_size = split.batch_size

    def sample(self, args: Args) -> Args:
        return *args[:2], count(1)

    def forward(self, args: Args) -> Nest:
        data, totals, _ = args
        size = min(self._batch_size, data.rows)
        sizes = sorted({size, data.rows % size} - {0})
        return sum(self.loss_fn(data.cut(0, rows), totals) for rows in sizes)

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        data, totals, limit = args
        size = min(self._batch_size, max(data.rows, 1))
        whole_batches, rest = divmod(data.rows, size)
        learned = []

        def add(sums: Sums, batch: Data) -> Sums:
            part, info = self.differentiate(lambda: self.loss_fn(batch, totals))
            learned.append(info)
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

    def part(tensor: tf.Tensor) -> Nest:
        def rows(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            replica = context.replica_id_in_sync_group
            start, stop = (r * each + min(r, odd) for r in (replica, replica + 1))
            with tf.device(devices[replica % len(devices)]):
                return tf.identity(tensor[start:stop])

        return strategy.experimental_distribute_values_from_function(rows)

    return data.map(part)
