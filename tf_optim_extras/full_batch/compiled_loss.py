"""A compiled model's loss, whole or as a sum over batches."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.full_batch.data import Data
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.tensors import nudged, scalar

_PROBE_ROWS = 16


def whole_loss(model: keras.Model, data: Data) -> tf.Tensor:
    """Return what `model.evaluate` reports for `data` as one batch."""
    prediction = model(data.x, training=False)
    parameters = inspect.signature(model.compute_loss).parameters
    options = {"training": False} if "training" in parameters else {}
    return model.compute_loss(data.x, data.y, prediction, data.sample_weight, **options)


class _Term(NamedTuple):
    """One compiled loss on one batch."""

    total: tf.Tensor  # Before the reduction divides it.
    divisor: tf.Tensor | None  # None if the loss reduces by itself.
    per_row: bool = True  # Whether the divisor is proportional to the rows.
    summed: bool = False  # Whether the reduction is declared to be a sum.


def _measure(loss: keras.Loss, y_true: Any, y_pred: Any, weights: Any) -> _Term:
    seen = []

    def call(y_true: Any, y_pred: Any) -> tf.Tensor:
        seen.append(loss.call(y_true, y_pred))
        return seen[-1]

    # `copy.copy` would take a Keras object through a saved file.
    summing = object.__new__(type(loss))
    vars(summing).update(vars(loss), reduction="sum", call=call)
    total = summing(y_true, y_pred, weights)
    if not seen or seen[0].shape.rank == 0:
        return _Term(loss(y_true, y_pred, weights), None)
    if loss.reduction == "sum":
        return _Term(total, None, summed=True)
    if loss.reduction != "mean_with_sample_weight":
        weights = None
    summing.call = lambda *_: _internals.ones_with_mask(seen[0])
    uneven = (weights, _internals.mask_of(y_pred), _internals.mask_of(seen[0]))
    return _Term(
        total, summing(y_true, y_pred, weights), all(u is None for u in uneven)
    )


class SplitLoss:
    """Gives each batch a share such that the shares add up to `whole_loss`.

    A batch's loss is weighted by its fraction of the rows. That is right for
    means over rows and, as the fractions add up to 1, for regularisers. The
    other terms are corrected: Keras losses by their reduction, and those that
    arrive as a scalar (`add_loss`, a function that reduces by itself) according
    to whether they double with the rows.
    """

    def __init__(self, model: keras.Model, data: Data) -> None:
        self._model = model
        probe = data.cut(0, _PROBE_ROWS)
        layout = Layout(model.trainable_variables)
        start = layout.read()
        try:
            # Away from zero weights, where a term can vanish and show nothing.
            layout.write(nudged(start))
            if not self._learn(probe):
                layout.write(start)
                self._learn(probe)
        finally:
            layout.write(start)

    def _learn(self, probe: Data) -> bool:
        """Classify the terms, and check the split. False if the loss is not finite."""
        whole = whole_loss(self._model, probe)
        once = self._inspect(probe)
        twice = self._inspect(probe.map(lambda tensor: tf.concat([tensor] * 2, 0)))

        def is_sum(one: tf.Tensor, two: tf.Tensor) -> bool:
            return bool(abs(two - 2 * one) < abs(two - one))

        self._summed = tuple(
            term.summed or is_sum(term.total, other.total)
            for term, other in zip(once[0], twice[0], strict=True)
        )
        self._summed_extras = tuple(map(is_sum, once[1], twice[1]))
        if not np.isfinite(float(whole)):
            return False
        size = -(-probe.rows // 3)
        totals = self.totals(probe, size)
        strategy = self._model.distribute_strategy
        on_replica = tf.autograph.experimental.do_not_convert(
            lambda: tf.stack(
                [self.share(batch, totals) for batch in probe.batches(size)]
            )
        )
        shares = strategy.experimental_local_results(strategy.run(on_replica))[
            0
        ].numpy()
        dtypes = whole.dtype, self._model.compute_dtype
        limit = max(map(epsilon, dtypes)) ** 0.5 * sum(map(abs, shares))
        if abs(sum(shares) - float(whole)) > limit:
            raise ValueError(
                f"The loss cannot be split: on {probe.rows} rows it is "
                f"{float(whole):.6g}, but {sum(shares):.6g} when combined from "
                "batches. It couples rows, is random, or has a term in an overridden "
                "`compute_loss` that is no plain mean. Leave out `batch_size` and any "
                "`tf.distribute` strategy, or make the loss return one value per row."
            )
        return True

    @property
    def signature(self) -> str:
        """What `share` does, apart from the model."""
        return repr((self._summed, self._summed_extras))

    def _through(self, wrapper: Callable[..., Any], batch: Data) -> tf.Tensor:
        with _internals.compiled_losses_through(self._model, wrapper):
            return whole_loss(self._model, batch)

    def _inspect(self, batch: Data) -> tuple[list[_Term], list[tf.Tensor]]:
        terms = []

        def note(loss: keras.Loss, *arguments: Any) -> tf.Tensor:
            terms.append(_measure(loss, *arguments))
            return terms[-1].total

        self._through(note, batch)
        return terms, [tf.reduce_sum(extra) for extra in self._model.losses]

    def totals(self, data: Data, batch_size: int) -> tf.Tensor:
        """Return the rows of `data`, then each compiled loss's divisor over it."""
        counts = []
        for batch in data.batches(batch_size):
            terms = self._inspect(batch)[0]
            counts.append(
                [0.0 if t.divisor is None else float(t.divisor) for t in terms]
            )
            if all(term.per_row for term in terms):
                counts = [[count / batch.rows * data.rows for count in counts[0]]]
                break
        return scalar([data.rows, *np.sum(counts, axis=0)])

    def share(self, batch: Data, totals: tf.Tensor) -> tf.Tensor:
        """Return the part of the whole loss that falls to `batch`."""
        fraction = batch.rows / totals[0]
        places = iter(range(len(self._summed)))

        def corrected(loss: keras.Loss, *arguments: Any) -> tf.Tensor:
            term, place = _measure(loss, *arguments), next(places)
            if term.divisor is not None:
                factor = tf.math.divide_no_nan(1 / fraction, totals[1 + place])
            else:
                factor = 1 / fraction if self._summed[place] else scalar(1.0)
            return term.total * tf.cast(factor, term.total.dtype)

        loss = self._through(corrected, batch)
        share = loss * tf.cast(fraction, loss.dtype)
        # On a replica, Keras has divided the added losses by the number of replicas.
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        if replicas == 1 and not any(self._summed_extras):
            return share
        for extra, summed in zip(self._model.losses, self._summed_extras, strict=True):
            missing = (1.0 if summed else fraction) - fraction / replicas
            share += tf.cast(missing * scalar(tf.reduce_sum(extra)), loss.dtype)
        return share
