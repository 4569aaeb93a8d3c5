"""The one reader of a compiled model's loss, whole or as a sum over batches."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Concrete, Nest
from tf_optim_extras.data import Data
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.tensors import epsilon


def whole_loss(model: keras.Model, data: Data, prediction: Nest = None) -> tf.Tensor:
    """Return what `model.evaluate` reports for `data` as one batch.

    A `prediction` stands in for the model's own.
    """
    if prediction is None:
        prediction = model(data.x, training=False)
    parameters = inspect.signature(model.compute_loss).parameters
    options = {"training": False} if "training" in parameters else {}
    loss = model.compute_loss(data.x, data.y, prediction, data.sample_weight, **options)
    # A loss with `reduction=None` is averaged by the metric that reports it.
    return tf.reduce_mean(loss) if len(getattr(loss, "shape", ())) else loss


def precision(model: keras.Model, batch: Data) -> float:
    """Return the epsilon of the losses. Each keeps the float type of its making."""
    dtypes = [keras.config.floatx()]

    def note(loss: keras.Loss, *arguments: Nest) -> tf.Tensor:
        dtypes.append(loss.dtype)
        return loss(*arguments)

    with _internals.compiled_losses_through(model, note):
        whole_loss(model, batch)
    return max(map(epsilon, dtypes))


def per_batch(model: keras.Model, function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Run `function(batch, ...)` eagerly at first, and traced if a size recurs."""
    calls: Counter[Hashable] = Counter()
    traces: dict[Hashable, Concrete] = {}

    def call(batch: Data, *args: Nest) -> Nest:
        key = batch.rows, tuple(arg is None for arg in args)
        calls[key] += 1
        if calls[key] == 4 and not model.run_eagerly:
            # The function has run eagerly, so its own errors have shown.
            with contextlib.suppress(Exception):
                traces[key] = programs.trace(lambda *a: function(*a), batch, *args)
        return traces.get(key, function)(batch, *args)

    return call


class Term:
    """One compiled loss on one batch, before its reduction divides it.

    Keras itself applies the masks and the sample weights, in a twin that only sums.
    """

    def __init__(
        self, loss: keras.Loss, y_true: Nest, y_pred: Nest, weights: tf.Tensor | None
    ) -> None:
        self._loss, self._pair, self._weights = loss, (y_true, y_pred), weights
        #: What the loss's own function gave. None if the loss bypasses that.
        self.values: tf.Tensor | None = None

        def call(y_true: Nest, y_pred: Nest) -> tf.Tensor:
            self.values = loss.call(y_true, y_pred)
            return self.values

        self.total = self._sum(call, weights)

    def _sum(
        self, call: Callable[..., tf.Tensor], weights: tf.Tensor | None
    ) -> tf.Tensor:
        # `copy.copy` would take a Keras object through a saved file.
        summing = object.__new__(type(self._loss))
        vars(summing).update(vars(self._loss), reduction="sum", call=call)
        return summing(*self._pair, weights)

    @property
    def is_averaged(self) -> bool:
        """Whether Keras's reduction is a mean over values that the loss gave it."""
        by_row = self.values is not None and self.values.shape.rank != 0
        return by_row and self._loss.reduction not in (None, "none", "sum")

    def divisor(self) -> tf.Tensor:
        """Return what a mean divides `total` by."""
        weighted = self._loss.reduction == "mean_with_sample_weight"
        ones = _internals.ones_with_mask(self.values)
        return self._sum(lambda *_: ones, self._weights if weighted else None)


class LossParts(NamedTuple):
    """The parts of a model's loss on one batch, as float64 vectors."""

    divisors: tf.Tensor  # Of the compiled losses that Keras averages.
    #: The other compiled losses, then `model.losses`. Each may be a sum or a mean.
    scalars: tf.Tensor
    declared: tf.Tensor  # For each of those, 1 if its reduction is "sum".


def loss_parts(model: keras.Model, batch: Data) -> LossParts:
    """Take the loss of `batch` apart."""
    divisors, scalars, declared = [], [], []

    def note(loss: keras.Loss, *arguments: Nest) -> tf.Tensor:
        if (term := Term(loss, *arguments)).is_averaged:
            divisors.append(term.divisor())
            return term.total
        value = loss(*arguments)
        scalars.append(tf.reduce_mean(value))
        declared.append(float(loss.reduction == "sum"))
        return value

    with _internals.compiled_losses_through(model, note):
        whole_loss(model, batch)
    extras = [tf.reduce_sum(extra) for extra in model.losses]
    parts = divisors, scalars + extras, declared + [0.0] * len(extras)
    return LossParts(*(tf.stack([*map(scalar, p)]) if p else scalar([]) for p in parts))


def scaled_up(
    model: keras.Model,
    summed: tuple[bool, ...],
    factor: float,
    sample: Data,
    prediction: Nest,
) -> tf.Tensor:
    """Estimate `whole_loss` of `factor` times the rows. For `summed`, see `share`."""
    kinds = iter(summed)

    def corrected(loss: keras.Loss, *arguments: Nest) -> tf.Tensor:
        is_sum = not Term(loss, *arguments).is_averaged and next(kinds)
        return loss(*arguments) * (factor if is_sum else 1.0)

    with _internals.compiled_losses_through(model, corrected):
        return whole_loss(model, sample, prediction)


def share(
    model: keras.Model,
    summed: tuple[bool, ...],
    batch: Data,
    totals: tf.Tensor,
    prediction: Nest = None,
) -> tf.Tensor:
    """Return the part of `whole_loss` that falls to `batch`.

    A batch's loss is weighted by its fraction of the rows. That is right for
    means over rows and, as the fractions add up to 1, for regularisers. Other
    terms are corrected.

    Args:
        model: the compiled model.
        summed: for each of `LossParts.scalars`, whether it is a sum over rows.
        batch: some rows of the data.
        totals: the rows of the data, then `LossParts.divisors` summed over it.
        prediction: as for `whole_loss`.
    """
    fraction = batch.rows / totals[0]
    kinds, places = iter(summed), iter(range(1, totals.shape[0]))

    def corrected(loss: keras.Loss, *arguments: Nest) -> tf.Tensor:
        if (term := Term(loss, *arguments)).is_averaged:
            value = term.total
            factor = tf.math.divide_no_nan(1 / fraction, totals[next(places)])
        else:
            value = loss(*arguments)
            factor = 1 / fraction if next(kinds) else scalar(1.0)
        return value * tf.cast(factor, value.dtype)

    with _internals.compiled_losses_through(model, corrected):
        loss = whole_loss(model, batch, prediction)
    part = loss * tf.cast(fraction, loss.dtype)
    # On a replica, Keras has divided the added losses by the number of replicas.
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    summed_extras = list(kinds)
    if replicas == 1 and not any(summed_extras):
        return part
    for extra, is_sum in zip(model.losses, summed_extras, strict=True):
        missing = (1.0 if is_sum else fraction) - fraction / replicas
        part += tf.cast(missing * scalar(tf.reduce_sum(extra)), loss.dtype)
    return part
