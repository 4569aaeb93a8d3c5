"""Whether, and how, a compiled model's loss can be summed over batches.

The whole batch may not fit in memory, so it is never evaluated. But a loss that
is a sum of shares has the same value however the rows are divided. So two splits
of all the data are compared: the run's own, and one of shuffled rows in batches
of about half the size. Other weights are tried in a stateless scope, so the model's
own are never written.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.constraints import box_of
from tf_optim_extras.data import Data, require_even
from tf_optim_extras.full_batch.objectives import compiled_loss
from tf_optim_extras.full_batch.objectives.compiled_loss import per_batch
from tf_optim_extras.numerics.box import clipped
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.tensors import nudged, scalar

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
        bounds: Any = None,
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
        compiled_loss.whole_loss(model, data.cut(0, self.batch_size))  # Builds it.
        # Away from the start, where zero weights can make all rows alike.
        elsewhere = nudged(self._layout.read())
        #: `summed` and `totals` are those of `compiled_loss.share`.
        self.summed, self.totals = self._classify(elsewhere)
        self.share = functools.partial(compiled_loss.share, model, self.summed)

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

    def _anywhere(self, function: Callable[[Data], Any]) -> Callable[..., Any]:
        """Let `function(batch)` take a point, or None for the current weights."""
        layout, box = self._layout, self._box

        def call(batch: Data, point: tf.Tensor | None) -> Any:
            if point is None:
                return function(batch)
            parts = layout.unflatten(clipped(box, point))
            values = list(zip(layout.given, parts, strict=True))
            with keras.StatelessScope(values, collect_losses=True):
                return function(batch)

        return call

    def _each(
        self, function: Callable[..., Any], batches: Iterator[Data], point: Any
    ) -> np.ndarray:
        return np.array([function(batch, point).numpy() for batch in batches], float)

    def _classify(self, elsewhere: tf.Tensor) -> tuple[tuple[bool, ...], tf.Tensor]:
        survey = functools.partial(compiled_loss.survey, self._model)
        survey_at = per_batch(self._model, self._anywhere(survey))

        def surveys(batches: Iterator[Data], point: Any) -> list[np.ndarray]:
            found = [
                (batch.rows, *(part.numpy() for part in survey_at(batch, point)))
                for batch in batches
            ]
            if len({tuple(map(np.shape, row)) for row in found}) > 1:
                raise ValueError(
                    "The loss cannot be split: the model adds other losses on some "
                    f"batches than on others. {_ADVICE}"
                )
            return [np.array(column) for column in zip(*found, strict=True)]

        # Every row is evaluated outside XLA here, so a bad index is an error.
        own = surveys(self._own(), None)
        summed = own[3][0] > 0
        undecided = ~summed
        for point in (None, *(factor * elsewhere for factor in _FARTHER)):
            if not undecided.any():
                break
            with contextlib.suppress(tf.errors.OpError):
                first = own if point is None else surveys(self._own(), point)
                if not first[2][:, undecided].any():
                    continue
                is_sum, is_mean = _readings(first, surveys(self._other(), point))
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
        precision = max(epsilon(keras.config.floatx()), self._layout.epsilon)
        limit = _ROUNDINGS * precision * abs(own).sum()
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


def _on_replica(model: keras.Model, function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` where the run will, since Keras scales some terms there."""
    strategy = model.distribute_strategy

    def call(*args: Any) -> Any:
        run = tf.autograph.experimental.do_not_convert(lambda: function(*args))
        return strategy.experimental_local_results(strategy.run(run))[0]

    return call
