"""A compiled model's loss as Σ factor·likelihood(output, target) + Σ ridge·x²."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Args, Nest
from tf_optim_extras.data import Data
from tf_optim_extras.gauss_newton.likelihoods import Likelihood, likelihood_of
from tf_optim_extras.problem.batches import shard
from tf_optim_extras.problem.keras_loss import Term, whole_loss
from tf_optim_extras.problem.objective import LossInfo, Sums
from tf_optim_extras.problem.residuals import Expansion, GaussNewtonObjective, call_user
from tf_optim_extras.tensors import count, epsilon, scalar
from tf_optim_extras.variables import Layout, backing

_ADVICE = "Write the residuals for `least_squares`, or use `LBFGS`."

# The most rows in one pass through the model.
_MOST_ROWS = 8192
_PROBE_ROWS = 16


class OutputLoss(NamedTuple):
    """One compiled loss, and the place of its output in the flattened prediction."""

    likelihood: Likelihood
    place: int


class _Reading(NamedTuple):
    """One compiled loss on one batch."""

    head: OutputLoss
    targets: tf.Tensor
    factors: tf.Tensor  # Before the reduction divides them.
    divisor: float | None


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
        self._heads: tuple[OutputLoss, ...]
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

    def forward(self, args: Args) -> Nest:
        (data,) = args
        batch = data.cut(0, self._division(data)[1])
        return self.expand((batch,)).value

    def outputs(self, args: Args) -> list[tf.Tensor]:
        leaves = keras.tree.flatten(call_user(self._model, args[0].x, training=False))
        return [head.likelihood.outputs(leaves[head.place]) for head in self._heads]

    def expand(self, args: Args) -> Expansion:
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

    def vjp(self, args: Args, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        (data,) = args
        batches, size = self._division(data)
        if batches == 1:
            return super().vjp(args, vectors)
        # The last batch is filled up with copies of the last row, which get zeros.
        padding = [[0, batches * size - data.rows], [0, 0]]
        by_batch = [
            tf.reshape(tf.pad(tf.reshape(v, [data.rows, -1]), padding), [batches, -1])
            for v in vectors
        ]

        def add(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            part = self.vjp_of(
                lambda: self.outputs((_batch(data, index, size),)),
                [tf.gather(vector, index) for vector in by_batch],
            )
            return index + 1, total + scalar(part)

        start = count(0), tf.zeros([self.layout.size], tf.float64)
        return tf.while_loop(
            lambda index, _: index < batches, add, start, parallel_iterations=1
        )[1]

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        value, slopes, _ = self.expand(args)
        penalty, slope = self._penalty()
        replicas = self._model.distribute_strategy.num_replicas_in_sync
        gradient = 2 * (scalar(self.vjp(args, slopes)) + slope / replicas)
        sums = (
            value + penalty / replicas,
            tf.cast(gradient, self.layout.dtype),
            scalar([]),
        )
        return sums, LossInfo(self._dtype, (), (True,) * len(self.layout.variables))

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


def read_losses(
    model: keras.Model, data: Data, batch_size: int
) -> tuple[tuple[OutputLoss, ...], Data]:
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

    def note(*arguments: Nest) -> tf.Tensor:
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
        reading = _reading(
            OutputLoss(likelihood, places[0]), loss, y_true, y_pred, weights
        )
        readings.append(reading._replace(factors=reading.factors * scalar(loss_weight)))
    return readings


def _reading(
    head: OutputLoss, loss: keras.Loss, y_true: Nest, y_pred: tf.Tensor, weights: Nest
) -> _Reading:
    term = Term(loss, y_true, y_pred, weights)
    factors = scalar(term.factors())
    divisor = None if loss.reduction == "sum" else float(term.divisor())
    shape = y_pred.shape
    if factors.shape.rank == 0:  # Outputs without a last axis are averaged over rows.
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
