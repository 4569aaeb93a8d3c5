"""Generated losses, reductions, masks and weights, against `evaluate` and `LBFGS`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

import tf_optim_extras as toe

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]

ROWS, STEPS, CLASSES = 40, 3, 3
REDUCTIONS = "sum_over_batch_size", "sum", "mean_with_sample_weight", None


class LargeTargetsCountMore(losses.MeanSquaredError):
    def __call__(self, y_true, y_pred, sample_weight=None):
        weights = 1 + 9 * tf.cast(y_true[..., 0] > 0.5, y_pred.dtype)
        return super().__call__(y_true, y_pred, weights)


class WithAPenalty(losses.CategoricalCrossentropy):
    def call(self, y_true, y_pred):
        return super().call(y_true, y_pred) + tf.reduce_sum(y_pred**2, -1) / 8


class Quartic(keras.Loss):
    def call(self, y_true, y_pred):
        return tf.reduce_mean((y_true - y_pred) ** 4, -1)


def smoothed_sparse(**options):
    kind = losses.SparseCategoricalCrossentropy
    if "label_smoothing" in inspect.signature(kind).parameters:
        options["label_smoothing"] = 0.25
    return kind(**options)


def probabilities(z):
    """A softmax without the logits that Keras attaches to its own."""
    return tf.exp(z) / tf.reduce_sum(tf.exp(z), -1, keepdims=True)


#: The loss, its options, the last activation and the kind of targets.
LOSSES = [
    (losses.MeanSquaredError, {}, None, "real"),
    (losses.Huber, {"delta": 0.5}, None, "real"),
    (losses.LogCosh, {}, None, "real"),
    (LargeTargetsCountMore, {}, None, "real"),
    (Quartic, {}, None, "real"),
    (losses.Poisson, {}, "exponential", "counts"),
    (losses.BinaryCrossentropy, {"label_smoothing": 0.25}, "sigmoid", "one-hot"),
    (losses.BinaryCrossentropy, {"from_logits": True}, None, "one-hot"),
    (losses.BinaryFocalCrossentropy, {}, "sigmoid", "one-hot"),
    (losses.CategoricalCrossentropy, {"label_smoothing": 0.25}, "softmax", "one-hot"),
    (losses.CategoricalCrossentropy, {}, probabilities, "one-hot"),
    (WithAPenalty, {"from_logits": True}, None, "one-hot"),
    (losses.KLDivergence, {}, "softmax", "one-hot"),
    (losses.SparseCategoricalCrossentropy, {"ignore_class": 2}, "softmax", "labels"),
    (smoothed_sparse, {"from_logits": True}, None, "labels"),
]


def drawn(seed):
    rng = np.random.default_rng(seed)
    kind, options, activation, targets = LOSSES[seed % len(LOSSES)]
    is_masked, is_weighted, is_batched = rng.random(3) < 0.5
    shape = (ROWS, STEPS) if is_masked else (ROWS,)
    x = rng.normal(size=(*shape, 2))
    scores = x @ rng.normal(size=(2, CLASSES)) / 2
    labels = np.argmax(scores + rng.gumbel(size=scores.shape), -1)
    y = {
        "real": rng.normal(scores),
        "counts": rng.poisson(np.exp(scores)).astype(float),
        "one-hot": np.eye(CLASSES)[labels],
        "labels": labels,
    }[targets]
    # A penalty gives a minimum to a class that is ignored. Keras can add one only to
    # a loss that is reduced.
    reduction = REDUCTIONS[rng.integers(len(REDUCTIONS) - ("ignore_class" in options))]
    penalty = reduction and "l2"
    penalties = dict.fromkeys(["kernel_regularizer", "bias_regularizer"], penalty)
    stack = [layers.Dense(CLASSES, activation, **penalties)]
    if is_masked:
        x[rng.random(shape) < 0.3] = 0
        stack.insert(0, layers.Masking())
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    model.compile(loss=kind(reduction=reduction, **options), jit_compile=False)
    weights = rng.uniform(0, 2, shape) if is_weighted else None
    # A loss that reduces by its own weights cannot be split.
    can_split = is_batched and kind is not LargeTargetsCountMore and reduction
    return model, x, y, weights, 16 if can_split else None


def test_the_minimum_is_that_of_what_keras_evaluates(whole):
    iterations = []
    for seed in range(len(LOSSES) * (8 if whole else 1)):
        model, x, y, weights, batch_size = drawn(seed)
        options = {"sample_weight": weights, "jit_compile": seed % 8 == 0}
        result = toe.fit_full_batch(
            model,
            x,
            y,
            optimizer=toe.LevenbergMarquardt(),
            batch_size=batch_size,
            **options,
        )
        evaluated = model.evaluate(x, y, ROWS, 0, weights)
        options["jit_compile"] = False
        further = toe.fit_full_batch(model, x, y, optimizer=toe.LBFGS(), **options)
        assert result.success, (seed, result)
        assert result.loss == pytest.approx(evaluated, rel=1e-6), seed
        assert result.loss == pytest.approx(further.loss, rel=1e-9), seed
        assert np.abs(model.get_weights()[0]).max() < 100, seed
        iterations.append(result.iterations)
    print(f"{len(iterations)} losses, iterations: {iterations}")
    assert np.median(iterations) < 20


def test_classes_on_another_axis_and_labels_that_are_counts():
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=(ROWS, 2)), rng.poisson(2, (ROWS, 3, 2)).astype(float)
    stack = [layers.Dense(6, kernel_regularizer="l2"), layers.Reshape((3, 2))]
    model = keras.Sequential([keras.Input((2,)), *stack])
    loss = losses.CategoricalCrossentropy(from_logits=True, axis=1)
    model.compile(toe.LevenbergMarquardt(), loss)
    result = toe.fit_full_batch(model, x, counts, jit_compile=False)

    def written_out():
        terms = -counts * tf.nn.log_softmax(model(x), 1)
        return tf.reduce_mean(tf.reduce_sum(terms, 1)) + sum(model.losses)

    assert result.success
    # Rounding decides how many more steps polish the weights.
    assert result.history["loss"][11] == pytest.approx(result.loss, rel=1e-14)
    assert result.loss == pytest.approx(toe.minimize(written_out, model).loss, rel=1e-9)
