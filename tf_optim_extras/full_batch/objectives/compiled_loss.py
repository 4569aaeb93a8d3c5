"""A compiled model's loss, whole or as a sum over batches."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.data import Data
from tf_optim_extras.numerics.tensors import scalar


def whole_loss(model: keras.Model, data: Data) -> tf.Tensor:
    """Return what `model.evaluate` reports for `data` as one batch."""
    prediction = model(data.x, training=False)
    parameters = inspect.signature(model.compute_loss).parameters
    options = {"training": False} if "training" in parameters else {}
    loss = model.compute_loss(data.x, data.y, prediction, data.sample_weight, **options)
    # A loss with `reduction=None` is averaged by the metric that reports it.
    return tf.reduce_mean(loss) if len(getattr(loss, "shape", ())) else loss


def per_batch(model: keras.Model, function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function(batch, ...)` eagerly at first, and traced if a size recurs."""
    calls: Counter[Any] = Counter()
    traces: dict[Any, Any] = {}

    def call(batch: Data, *args: Any) -> Any:
        key = batch.rows, tuple(arg is None for arg in args)
        calls[key] += 1
        if calls[key] == 4 and not model.run_eagerly:
            # The function has run eagerly, so its own errors have shown.
            with contextlib.suppress(Exception):
                traced = tf.function(lambda *a: function(*a), autograph=False)
                traces[key] = traced.get_concrete_function(batch, *args)
        return traces.get(key, function)(batch, *args)

    return call


class _Term(NamedTuple):
    """One compiled loss on one batch."""

    total: tf.Tensor  # Before the reduction divides it.
    divisor: tf.Tensor | None  # None if Keras does not average the loss.


def _measure(loss: keras.Loss, y_true: Any, y_pred: Any, weights: Any) -> _Term:
    if loss.reduction in (None, "none", "sum"):
        return _Term(loss(y_true, y_pred, weights), None)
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
    if loss.reduction != "mean_with_sample_weight":
        weights = None
    summing.call = lambda *_: _internals.ones_with_mask(seen[0])
    return _Term(total, summing(y_true, y_pred, weights))


class Survey(NamedTuple):
    """The parts of a model's loss on one batch, as float64 vectors."""

    divisors: tf.Tensor  # Of the compiled losses that Keras averages.
    #: The other compiled losses, then `model.losses`. Each may be a sum or a mean.
    scalars: tf.Tensor
    declared: tf.Tensor  # For each of those, 1 if its reduction is "sum".


def survey(model: keras.Model, batch: Data) -> Survey:
    """Take the loss of `batch` apart."""
    divisors, scalars, declared = [], [], []

    def note(loss: keras.Loss, *arguments: Any) -> tf.Tensor:
        term = _measure(loss, *arguments)
        if term.divisor is None:
            scalars.append(tf.reduce_mean(term.total))
            declared.append(float(loss.reduction == "sum"))
        else:
            divisors.append(term.divisor)
        return term.total

    with _internals.compiled_losses_through(model, note):
        whole_loss(model, batch)
    extras = [tf.reduce_sum(extra) for extra in model.losses]
    parts = divisors, scalars + extras, declared + [0.0] * len(extras)
    return Survey(*(tf.stack([*map(scalar, p)]) if p else scalar([]) for p in parts))


def share(
    model: keras.Model, summed: tuple[bool, ...], batch: Data, totals: tf.Tensor
) -> tf.Tensor:
    """Return the part of `whole_loss` that falls to `batch`.

    A batch's loss is weighted by its fraction of the rows. That is right for
    means over rows and, as the fractions add up to 1, for regularisers. Other
    terms are corrected.

    Args:
        model: the compiled model.
        summed: for each of `Survey.scalars`, whether it is a sum over rows.
        batch: some rows of the data.
        totals: the rows of the data, then `Survey.divisors` summed over it.
    """
    fraction = batch.rows / totals[0]
    kinds, places = iter(summed), iter(range(1, totals.shape[0]))

    def corrected(loss: keras.Loss, *arguments: Any) -> tf.Tensor:
        term = _measure(loss, *arguments)
        if term.divisor is not None:
            factor = tf.math.divide_no_nan(1 / fraction, totals[next(places)])
        else:
            factor = 1 / fraction if next(kinds) else scalar(1.0)
        return term.total * tf.cast(factor, term.total.dtype)

    with _internals.compiled_losses_through(model, corrected):
        loss = whole_loss(model, batch)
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
