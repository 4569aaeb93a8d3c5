"""Reads a compiled model's loss as Σ factor·likelihood(output, target) + Σ ridge·x²."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.data import Data
from tf_optim_extras.full_batch.objectives.compiled_loss import whole_loss
from tf_optim_extras.full_batch.objectives.gauss_newton.likelihoods import (
    Likelihood,
    likelihood_of,
)
from tf_optim_extras.numerics.flatten import Layout, backing
from tf_optim_extras.numerics.tensors import scalar

_ADVICE = "Write the residuals for `least_squares`, or use `LBFGS`."


class Head(NamedTuple):
    """One compiled loss, and the place of its output in the flattened prediction."""

    likelihood: Likelihood
    place: int


class _Reading(NamedTuple):
    """One compiled loss on one batch."""

    head: Head
    targets: tf.Tensor
    factors: tf.Tensor  # Before the reduction divides them.
    divisor: float | None


class _Tap(keras.losses.Loss):
    """Sums given values as Keras sums a loss: with its masks and sample weights."""

    def __init__(self, values: tf.Tensor) -> None:
        super().__init__(name="tap", reduction="sum", dtype=values.dtype.name)
        self._values = values

    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        return self._values


def read_losses(
    model: keras.Model, data: Data, batch_size: int
) -> tuple[tuple[Head, ...], Data]:
    """Return the heads, and the data with each head's targets and factors.

    A factor, in the place of the sample weight, is all that multiplies an output's
    term: loss weight, sample weight, mask and reduction.
    """
    if getattr(model.compute_loss, "__func__", None) is not keras.Model.compute_loss:
        raise ValueError(
            "LevenbergMarquardt cannot see the terms of a model that overrides "
            f"`compute_loss`. {_ADVICE}"
        )
    whole_loss(model, data.cut(0, batch_size))  # Keras pairs losses and outputs here.
    heads, targets, factors = [], [], []
    batches = [_read(model, batch) for batch in data.batches(batch_size)]
    for readings in zip(*batches, strict=True):
        divisors = [reading.divisor for reading in readings]
        divisor = 1.0 if None in divisors else sum(d or 0.0 for d in divisors)
        heads.append(readings[0].head)
        targets.append(tf.concat([reading.targets for reading in readings], 0))
        joined = tf.concat([reading.factors for reading in readings], 0)
        factors.append(tf.math.divide_no_nan(joined, scalar(divisor)))
        if tf.reduce_any(factors[-1] < 0):
            raise ValueError(
                "LevenbergMarquardt needs sample and loss weights of at least 0, but "
                "some are negative. Set them to 0, or use `LBFGS`."
            )
    if not heads:
        raise ValueError(
            "LevenbergMarquardt needs a loss in `model.compile`, such as "
            f'`loss="mse"`, but the model has none. {_ADVICE}'
        )
    return tuple(heads), Data(data.x, targets, factors)


def _read(model: keras.Model, batch: Data) -> list[_Reading]:
    prediction = model(batch.x, training=False)
    leaves = keras.tree.flatten(prediction)
    calls, stand_ins = [], []

    def note(*arguments: Any) -> tf.Tensor:
        calls.append(arguments)
        stand_ins.append(tf.zeros([], keras.config.floatx()))
        tape.watch(stand_ins[-1])
        return stand_ins[-1]

    with (
        _internals.compiled_losses_through(model, note),
        tf.GradientTape(watch_accessed_variables=False) as tape,
    ):
        total = model.compute_loss(batch.x, batch.y, prediction, batch.sample_weight)
    loss_weights = tape.gradient(total, stand_ins) if stand_ins else []
    readings = []
    for (loss, y_true, y_pred, weights), loss_weight in zip(
        calls, loss_weights, strict=True
    ):
        likelihood = likelihood_of(loss)
        places = [place for place, leaf in enumerate(leaves) if leaf is y_pred]
        if not places or y_pred.shape[:1] != [batch.rows]:
            raise ValueError(
                f"LevenbergMarquardt needs the loss {loss.name!r} to take one output "
                f"of the model, with a row for each row of the data. {_ADVICE}"
            )
        reading = _reading(Head(likelihood, places[0]), loss, y_true, y_pred, weights)
        readings.append(reading._replace(factors=reading.factors * scalar(loss_weight)))
    return readings


def _reading(
    head: Head, loss: keras.Loss, y_true: Any, y_pred: tf.Tensor, weights: Any
) -> _Reading:
    values = loss.call(tf.cast(y_true, y_pred.dtype), y_pred)
    ones = _internals.ones_with_mask(values)
    tap = _Tap(ones)
    with tf.GradientTape() as tape:
        tape.watch(ones)
        total = tap(y_true, y_pred, weights)
    factors = scalar(tape.gradient(total, ones))
    divisor: float | None = None
    if loss.reduction != "sum":
        counted = weights if loss.reduction == "mean_with_sample_weight" else None
        divisor = float(tap(y_true, y_pred, counted))
    shape = y_pred.shape
    if ones.shape.rank == 0:  # Outputs without a last axis are averaged over rows.
        factors = tf.fill(shape[:1], factors)
        divisor = None if divisor is None else divisor * shape[0]
    factors = tf.reshape(
        factors, [*factors.shape, *[1] * (shape.rank - factors.shape.rank)]
    )
    if not head.likelihood.has_classes:
        factors *= factors.shape.num_elements() / shape.num_elements()
    return _Reading(head, head.likelihood.targets(y_true, shape), factors, divisor)


def read_ridge(model: keras.Model, probe: Data, layout: Layout) -> np.ndarray | None:
    """Return each weight's L2 factor, or None. Refuse all other added losses."""
    factors = {}
    for variable in model.trainable_weights:
        if (regularizer := variable.regularizer) is None:
            continue
        stock = type(regularizer) in (keras.regularizers.L2, keras.regularizers.L1L2)
        if not stock or vars(regularizer).get("l1"):
            name = getattr(regularizer, "__name__", type(regularizer).__name__)
            raise ValueError(
                f"LevenbergMarquardt takes only L2 regularisers, but {variable.path!r} "
                f"has {name}. Use `keras.regularizers.L2`, or `LBFGS`."
            )
        factors[id(backing(variable))] = float(regularizer.l2)
    whole_loss(model, probe)
    if len(model.losses) > len(factors):
        raise ValueError(
            "LevenbergMarquardt has no Gauss-Newton matrix for a term from `add_loss` "
            f"or an `activity_regularizer`, and the model has one. {_ADVICE}"
        )
    if not any(factors.values()):
        return None
    return np.repeat([factors.get(id(v), 0.0) for v in layout.variables], layout.sizes)
