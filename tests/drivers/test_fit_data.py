"""`fit_full_batch` takes the data and the models that `fit` and `evaluate` take."""

import collections
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras import UsageWarning

X, Y = small_data(12)
Pair = collections.namedtuple("Pair", "a b")


def compiled(model=None, **options):
    model = model or small_model()
    model.compile(**{"optimizer": "sgd", "loss": "mse", "run_eagerly": True} | options)
    return model


def loss_of(model, *data, **options):
    return toe.fit_full_batch(model, *data, max_iterations=0, **options).loss


def error(model, x=X, y=Y):
    return (model(x).numpy() - y) ** 2


class Joining(keras.Model):
    def __init__(self, join):
        super().__init__()
        self.dense, self.join = keras.layers.Dense(1), join

    def call(self, inputs):
        return self.join(self.dense, inputs)


def test_nullable_and_categorical_columns():
    frame = pd.DataFrame(
        {
            "a": pd.array(X[:, 0], "Float64"),
            "b": pd.array(np.arange(12), "Int64"),
            "c": pd.Categorical(10 * (X[:, 2] > 0)),
        }
    )
    x = np.c_[X[:, 0], np.arange(12), 10 * (X[:, 2] > 0)]
    model, y = compiled(), Y > 0
    labels = pd.array(y[:, 0], "boolean")
    for spelled in (pd.Series(labels), pd.Categorical(1 * y[:, 0]), 1 * labels):
        expected = error(model, x, y).mean()
        assert loss_of(model, frame, spelled) == pytest.approx(expected, rel=1e-5)
    frame.loc[3, "b"] = pd.NA
    assert toe.fit_full_batch(model, frame, Y).status == "non_finite"


def test_named_tuples_keep_their_fields():
    model = compiled(Joining(lambda dense, pair: dense(pair.a) + pair.b))
    expected = model.evaluate(Pair(X, 2 * Y), Y, verbose=0)
    for size in (None, 5):
        found = loss_of(model, Pair(X, 2 * Y), Y, batch_size=size)
        assert found == pytest.approx(expected, rel=1e-5)


class Loader:
    """No iterator, and every batch is a view of the same memory."""

    def __init__(self, wrap):
        self.wrap = wrap

    def __iter__(self):
        memory = np.zeros(64, "float32")
        memory = memory[-memory.ctypes.data % 64 // 4 :]  # A tensor can share this.
        x, y = memory[:12].reshape(4, 3), memory[16:20].reshape(4, 1)
        for start in range(0, 12, 4):
            x[:], y[:] = X[start : start + 4], Y[start : start + 4]
            yield self.wrap(x), self.wrap(y)


@pytest.mark.parametrize("wrap", [np.asarray, tf.convert_to_tensor])
def test_a_loader_that_refills_one_buffer(wrap):
    model = compiled()
    assert loss_of(model, Loader(wrap)) == pytest.approx(error(model).mean(), rel=1e-5)


def test_inputs_with_unequal_rows_work_unless_they_must_be_cut():
    model = compiled(Joining(lambda f, x: f(x[0]) @ tf.transpose(f(x[1]))))
    x, y = (X[:5], X), Y[:5] @ Y.T
    dataset = tf.data.Dataset.from_tensors((x, y))
    expected = pytest.approx(model.evaluate(dataset, verbose=0), rel=1e-5)
    assert loss_of(model, dataset) == expected
    assert loss_of(model, x, y) == expected
    result = toe.fit_full_batch(model, x, y, validation_data=dataset, max_iterations=2)
    assert result.history["val_loss"] == [pytest.approx(result.loss, rel=1e-5)]
    for data, options in [
        (dataset, {"batch_size": 4}),
        (dataset, {"validation_split": 0.5}),
        (dataset.repeat(2), {}),
    ]:
        with pytest.raises(ValueError, match="equally many rows"):
            loss_of(model, data, **options)


def test_a_float64_dataset_is_not_rounded():
    shift = keras.layers.Lambda(lambda t: t - 1e9, dtype="float64")
    dense = keras.layers.Dense(1, kernel_initializer="ones")
    model = compiled(
        keras.Sequential([keras.Input((1,), dtype="float64"), shift, dense])
    )
    dataset = tf.data.Dataset.from_tensors((np.array([[1e9 + 3]]), np.ones((1, 1))))
    assert loss_of(model, dataset) == 4


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_loss_without_reduction_is_averaged_as_in_evaluate(batch_size):
    model = compiled(loss=keras.losses.MeanSquaredError(reduction=None))
    weights = np.arange(12.0)
    expected = model.evaluate(X, Y, 12, 0, weights)
    found = loss_of(model, X, Y, sample_weight=weights, batch_size=batch_size)
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weight_and_validation_split_equal_those_of_fit(one_hot):
    labels = np.arange(12) % 3
    y = np.eye(3)[labels] if one_hot else labels
    name = "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    options = {"class_weight": {0: 0.5, 2: 4.0}, "validation_split": 0.3}
    models = [
        compiled(keras.Sequential([keras.Input((3,)), layer]), loss=name)
        for layer in (keras.layers.Dense(3, "softmax") for _ in range(2))
    ]
    models[1].set_weights(models[0].get_weights())
    expected = models[0].fit(X, y, 12, epochs=2, verbose=0, **options).history
    result = toe.fit_full_batch(
        models[1], X, y, optimizer=models[1].optimizer, max_iterations=2, **options
    )
    np.testing.assert_allclose(*map(flat_weights, models), atol=1e-6)
    assert result.history["val_loss"] == pytest.approx(expected["val_loss"][1:])


MASKED = np.ma.masked_greater(Y, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": MASKED}, "`y` holds a masked array"),
        ({"validation_data": (X, MASKED)}, "`validation_data` holds a masked"),
        ({"x": [(X, MASKED)].__iter__(), "y": None}, "masked array"),
        ({"x": pd.DataFrame({"a": X[:, 0], "b": ["u"] * 12})}, "Encode"),
        ({"class_weight": [1, 2]}, "must be a dict"),
        ({"class_weight": {"0": 2}}, "class numbers"),
        ({"class_weight": {0: np.nan}}, "finite"),
        ({"class_weight": {0: 2}, "sample_weight": Y}, "cannot be combined"),
        ({"class_weight": {0: 2}, "y": [Y, Y]}, "one dense array"),
        ({"validation_split": 1.0}, "below 1"),
        ({"validation_split": 0.99}, "leaves 0 of 12"),
    ],
)
def test_bad_data_is_refused(change, message):
    model = compiled()
    before = flat_weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        toe.fit_full_batch(model, **{"x": X, "y": Y} | change)
    np.testing.assert_array_equal(flat_weights(model), before)


def test_float8_state_is_refused():
    model = small_model()
    model.quantize("float8")
    with pytest.raises(ValueError, match="float8 state"):
        loss_of(compiled(model), X, Y)


class Noisy(keras.layers.Layer):
    def call(self, x, training=False):
        return tf.nn.dropout(x, 0.5) if training else x


class Scaled(keras.layers.Layer):
    def call(self, x, training=False):
        return x * (2.0 if training else 1.0)


def frozen_normalisation():
    return keras.layers.BatchNormalization(trainable=False)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: keras.layers.SpectralNormalization(keras.layers.Dense(1)), "Spectral"),
        (lambda: keras.layers.SimpleRNN(1, recurrent_dropout=0.5), "SimpleRNN"),
        (lambda: keras.layers.RandomFlip(), "RandomFlip"),
        (lambda: keras.Sequential([Noisy()]), r"affects \w+ \(Noisy\)\.$"),
        (Scaled, "Scaled"),
        (lambda: keras.layers.SimpleRNN(1), None),
        (lambda: keras.layers.Dropout(0.0), None),
        (frozen_normalisation, None),
    ],
)
def test_the_layers_that_act_in_training_are_named(make, named):
    shape = (3, 1, 1) if named == "RandomFlip" else (3, 1)
    layers = make(), keras.layers.Flatten(), keras.layers.Dense(1)
    model = compiled(keras.Sequential([keras.Input(shape), *layers]))
    before = flat_weights(model)
    strict = warnings.catch_warnings(action="error", category=UsageWarning)
    with pytest.warns(UsageWarning, match=named) if named else strict:
        loss_of(model, X.reshape(-1, *shape), Y)
    np.testing.assert_array_equal(flat_weights(model), before)


def test_dropout_is_named_also_in_a_model_that_cannot_be_traced():
    model = Joining(lambda dense, x: model.drop(dense(x.numpy())))
    model.drop = keras.layers.Dropout(0.5, name="drop")
    with pytest.warns(UsageWarning, match=r"affects drop \(Dropout\)\.$"):
        loss_of(compiled(model), X, Y)
