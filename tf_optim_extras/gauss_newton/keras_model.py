"""A compiled model's loss as a function of its outputs, plus Σ ridge·x²."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Args, Nest, VariableBounds
from tf_optim_extras.data import Data
from tf_optim_extras.gauss_newton.loss_curvature import Head
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.batches import SplitLoss, shard
from tf_optim_extras.problem.keras_loss import scaled_up, whole_loss
from tf_optim_extras.problem.objective import LossInfo, Sums
from tf_optim_extras.problem.residuals import Expansion, GaussNewtonObjective, call_user
from tf_optim_extras.problem.rows import BATCH, Batches
from tf_optim_extras.tensors import epsilon
from tf_optim_extras.variables import Layout, backing

_ADVICE = "Write the residuals for `least_squares`, or use `LBFGS`."

_PROBE_ROWS = 16
# The rows on which a loss shows whether it is a sum or a mean over them.
_SPLIT_ROWS = 256


class _Prediction(NamedTuple):
    """A flattened prediction, with what Keras attaches to each output by its place."""

    outputs: list[tf.Tensor]
    logits: dict[int, tf.Tensor]
    masks: dict[int, tf.Tensor]

    @classmethod
    def of(cls, prediction: Nest) -> "_Prediction":
        """Take a prediction apart. Half precision gets the dtype of Keras's loss."""
        found = cls([], {}, {})
        for place, output in enumerate(keras.tree.flatten(prediction)):
            if (mask := _internals.mask_of(output)) is not None:
                found.masks[place] = mask
            if output.dtype in (tf.float16, tf.bfloat16):
                output = tf.cast(output, keras.config.floatx())
            if (logits := _internals.logits_of(output)) is not None:
                found.logits[place] = logits
            found.outputs.append(output)
        return found

    def read_by(self, head: Head) -> tf.Tensor:
        return self.logits[head.place] if head.is_attached else self.outputs[head.place]

    def detached(self) -> "_Prediction":
        """Return copies that are independent of each other, and of the weights."""
        return tf.nest.map_structure(lambda t: tf.identity(tf.stop_gradient(t)), self)

    def packed(self, structure: Nest) -> Nest:
        """Return it as the model would. This attaches to its own tensors."""
        for place, output in enumerate(self.outputs):
            _internals.attach(output, self.logits.get(place), self.masks.get(place))
        return keras.tree.pack_sequence_as(structure, self.outputs)


class ModelOutputs(GaussNewtonObjective):
    """The model runs in batches, and Keras then takes the loss of all its outputs.

    Its arguments are the data and, among replicas, `SplitLoss.totals`.
    """

    rows_only, is_direct = True, False

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        batch_size: int,
        split: SplitLoss | None,
        layout: Layout,
        bounds: VariableBounds | None = None,
    ) -> None:
        self._bounds = bounds
        _require_plain(model, data)
        self._model, self._rows = model, min(batch_size, BATCH)
        self.batch_size = batch_size if batch_size < data.rows else None
        probe = data.cut(0, min(_PROBE_ROWS, batch_size))
        self.ridge = read_ridge(model, probe, layout)
        self._structure, self._heads, self._dtype = _read_heads(model, probe)
        strategy = model.distribute_strategy
        args: Args = (data,)
        self._split = split if strategy.num_replicas_in_sync > 1 else None
        if self._split is not None:
            args = (shard(strategy, data), self._split.totals)
        summed = self._summed = split and split.summed
        settings = repr((self._heads, self._rows, self.batch_size, summed))
        penalty = None if self.ridge is None else self.ridge.tobytes()
        # `compile` makes a new loss tracker, which thus stands for the compiled loss.
        identity = model, model.metrics[0], settings, penalty
        super().__init__(model, layout, args, identity)

    def forward(self, args: Args) -> Nest:
        batch = args[0].cut(0, self._batches(args[0]).size)
        return self._loss((batch, *args[1:]), self._predict(batch).detached())

    def outputs(self, args: Args) -> list[tf.Tensor]:
        prediction = self._predict(args[0])
        return [head.outputs(prediction.read_by(head)) for head in self._heads]

    def _predict(self, batch: Data) -> _Prediction:
        return _Prediction.of(call_user(self._model, batch.x, training=False))

    def _loss(self, args: Args, prediction: _Prediction) -> tf.Tensor:
        packed = prediction.packed(self._structure)
        if self.inflation is not None:
            factor, summed = self.inflation[0], self._summed or ()
            return scaled_up(self._model, summed, factor, args[0], packed)
        if self._split is None:
            return whole_loss(self._model, args[0], packed)
        return self._split.share(args[0], args[1], packed)

    def can_sample(self) -> bool:
        if self._summed is not None:
            return True
        data = self.args[0]
        rows = np.random.default_rng(0).permutation(data.rows)[:_SPLIT_ROWS]
        try:
            split = SplitLoss(
                self._model, data.take(rows), -(-len(rows) // 2), bounds=self._bounds
            )
        except (ValueError, tf.errors.OpError):  # The loss couples the rows.
            return False
        self._summed = split.summed
        return True

    def expand(self, args: Args) -> Expansion:
        return self._expand(args)[0]

    def _expand(self, args: Args) -> tuple[Expansion, tf.Tensor]:
        """Also return the gradient that does not pass through the outputs."""
        prediction, heads = self._predict_all(args[0]).detached(), self._heads
        tensors, variables = list(map(prediction.read_by, heads)), self.layout.variables
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            outer.watch(tensors)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([tensors, variables])
                loss = self._loss(args, prediction)
            gradients, direct = tape.gradient(loss, [tensors, variables])
            gradients = list(map(tf.convert_to_tensor, gradients))
        directions = list(map(Head.direction, heads, tensors))
        products = outer.gradient(gradients, tensors, directions, "zero")
        value, y = scalar(loss), keras.tree.flatten(args[0].y)
        slopes, weights = [], []
        for head, tensor, gradient, product in zip(
            heads, tensors, gradients, products, strict=True
        ):
            target = None if head.target is None else y[head.target]
            slope, weight = head.expansion(tensor, gradient, product, target, value)
            slopes.append(tf.reshape(slope, [-1]))
            weights.append(tf.reshape(weight, [-1]))
        return Expansion(value, slopes, weights), self.layout.flatten(direct)

    def vjp(self, args: Args, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        if (batches := self._batches(args[0])).count == 1:
            return super().vjp(args, vectors)
        return batches.summed(super().vjp, vectors, self.layout.size)

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        (value, slopes, _), direct = self._expand(args)
        gradient = tf.cast(2 * self.vjp(args, slopes), direct.dtype) + direct
        connected = (True,) * len(self.layout.variables)
        return (value, gradient, scalar([])), LossInfo(self._dtype, (), connected)

    def _batches(self, data: Data) -> Batches:
        return Batches((data,), data.rows, self._rows)

    def _predict_all(self, data: Data) -> _Prediction:
        batches = self._batches(data)
        first = self._predict(data.cut(0, batches.size))
        return batches.joined(lambda args: self._predict(args[0]), first)


def _require_plain(model: keras.Model, data: Data) -> None:
    if not data.is_dense:
        raise ValueError(
            "LevenbergMarquardt takes the data row by row, so it cannot be sparse "
            "or ragged. Make it dense, or use `LBFGS`."
        )
    if getattr(model.compute_loss, "__func__", None) is not keras.Model.compute_loss:
        raise ValueError(
            "LevenbergMarquardt cannot see the terms of a model that overrides "
            f"`compute_loss`. {_ADVICE}"
        )
    if model.loss is None:
        raise ValueError(
            "LevenbergMarquardt needs a loss in `model.compile`, such as "
            f'`loss="mse"`, but the model has none. {_ADVICE}'
        )
    weights = keras.tree.flatten(data.sample_weight)
    if any(w is not None and np.any(np.asarray(w) < 0) for w in weights):
        raise ValueError(
            "LevenbergMarquardt needs sample weights of at least 0, but some are "
            "negative. Set them to 0, or use `LBFGS`."
        )


def _read_heads(
    model: keras.Model, probe: Data
) -> tuple[Nest, tuple[Head, ...], tf.DType]:
    """Return the prediction's nesting, what the loss reads, and the coarsest dtype."""
    given = model(probe.x, training=False)
    structure = keras.tree.map_structure(lambda _: 0, given)
    prediction = _Prediction.of(given).detached()
    candidates = [Head(place, False) for place in range(len(prediction.outputs))]
    candidates += [Head(place, True) for place in prediction.logits]
    candidates = [h for h in candidates if prediction.read_by(h).dtype.is_floating]
    tensors, y = list(map(prediction.read_by, candidates)), keras.tree.flatten(probe.y)
    calls: dict[int, list[tuple[keras.Loss, Nest]]] = {}

    def note(loss: keras.Loss, y_true: Nest, y_pred: Nest, weights: Nest) -> tf.Tensor:
        for output in keras.tree.flatten(y_pred):
            calls.setdefault(id(output), []).append((loss, y_true))
        return loss(y_true, y_pred, weights)

    with _internals.compiled_losses_through(model, note), tf.GradientTape() as tape:
        tape.watch(tensors)
        loss = whole_loss(model, probe, prediction.packed(structure))
    heads = []
    for head, tensor, gradient in zip(
        candidates, tensors, tape.gradient(loss, tensors), strict=True
    ):
        if gradient is None:
            continue
        if tensor.shape[:1] != [probe.rows]:
            raise ValueError(
                "LevenbergMarquardt needs each output of the model to have a row for "
                f"each row of the data. {_ADVICE}"
            )
        (first, y_true), *more = calls[id(prediction.outputs[head.place])]
        for place, target in enumerate([] if head.is_attached else y):
            if target is y_true and tf.size(target) == tf.size(tensor):
                head = head._replace(target=place)
        heads.append(head if more else head.of_loss(first))
    if not heads:
        raise ValueError(
            "The compiled loss has no gradient with respect to the model's outputs. "
            "Compute it with TensorFlow or Keras ops."
        )
    outputs = keras.tree.flatten(given)
    dtypes = [loss.dtype, *(outputs[head.place].dtype for head in heads)]
    return structure, tuple(heads), max(dtypes, key=epsilon)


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
