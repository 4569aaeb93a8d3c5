"""`LevenbergMarquardt` in `fit_full_batch`."""

import pathlib
import sys

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf
from keras import layers, losses
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import tf_optim_extras as toe
from tests.gauss_newton.worker import fitted
from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras.data import load
from tf_optim_extras.gauss_newton.keras_model import ModelOutputs
from tf_optim_extras.variables import Layout

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 3))
SCORES = X @ RNG.normal(size=(3, 3)) / 2
CLASSES = np.argmax(SCORES + RNG.gumbel(size=(90, 3)), 1)
COUNTS = RNG.poisson(np.exp(SCORES[:, :1])).astype(float)
WEIGHTS = RNG.uniform(0, 2, 90)
ONES = np.c_[X, np.ones(90)]


def linear(loss, units=1, activation=None, **options):
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(units, activation, **options)]
    )
    model.compile(toe.LevenbergMarquardt(), loss)
    return model


def fit(model, x, y, **options):
    result = toe.fit_full_batch(model, x, y, **{"jit_compile": False} | options)
    expected = model.evaluate(
        x, y, sample_weight=options.get("sample_weight"), batch_size=len(x), verbose=0
    )
    assert result.method == "LevenbergMarquardt"
    assert result.loss == pytest.approx(expected, rel=1e-6)
    return result


def test_weighted_ridge_regression_matches_the_closed_form():
    model = linear("mse", kernel_regularizer=keras.regularizers.L2(0.25))
    assert fit(model, X, COUNTS, sample_weight=WEIGHTS).success
    gram = ONES.T * WEIGHTS @ ONES / 90 + np.diag([0.25, 0.25, 0.25, 0])
    expected = np.linalg.solve(gram, ONES.T * WEIGHTS @ COUNTS[:, 0] / 90)
    np.testing.assert_allclose(flat_weights(model), expected, atol=1e-10)


@slow
def test_unscaled_columns_in_float32():
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    x, model = X * [1e5, 1, 1e-4] + [3e5, 0, 0], linear("mse")
    result = fit(model, x, COUNTS[:, 0], jit_compile=True)
    assert result.success
    assert result.loss == pytest.approx(np.linalg.lstsq(ONES, COUNTS)[1] / 90, rel=1e-5)


@slow
@pytest.mark.parametrize(
    ("loss", "units", "activation", "y"),
    [
        ("binary_crossentropy", 1, "sigmoid", CLASSES == 0),
        ("sparse_categorical_crossentropy", 3, "softmax", CLASSES),
    ],
)
def test_logistic_regression_matches_scikit_learn(loss, units, activation, y):
    model = linear(loss, units, activation)
    result = fit(model, X, y.astype(float), sample_weight=WEIGHTS)
    reference = LogisticRegression(C=np.inf, tol=1e-12).fit(X, y, WEIGHTS)
    assert result.success
    assert result.iterations < 20
    expected = reference.predict_proba(X)[:, -units:]
    np.testing.assert_allclose(model(X), expected, atol=1e-6)


def test_a_saturated_sigmoid_keeps_its_logits():
    model = linear("binary_crossentropy", activation="sigmoid")
    model.set_weights([np.zeros((3, 1)), np.array([60.0])])
    result = fit(model, X, np.zeros(90), max_iterations=0)
    assert result.loss == pytest.approx(60)


@slow
def test_poisson_regression_matches_scikit_learn():
    model = linear("poisson", activation="exponential")
    assert fit(model, X, COUNTS).success
    reference = PoissonRegressor(alpha=0, tol=1e-12).fit(X, COUNTS[:, 0])
    np.testing.assert_allclose(model(X)[:, 0], reference.predict(X), rtol=1e-5)


@slow
def test_huber_regression_matches_scipy():
    model = linear(losses.Huber(0.25))
    assert fit(model, X, COUNTS).success
    expected = scipy.optimize.least_squares(
        lambda b: ONES @ b - COUNTS[:, 0],
        np.zeros(4),
        loss="huber",
        f_scale=0.25,
        ftol=1e-15,
        xtol=1e-15,
    )
    np.testing.assert_allclose(flat_weights(model), expected.x, atol=1e-6)


def two_heads():
    inputs = keras.Input((3,))
    hidden = layers.Dense(4, "tanh", bias_regularizer="l2", bias_initializer="ones")(
        inputs
    )
    outputs = {"b": layers.Dense(3)(hidden), "a": layers.Dense(3)(hidden)}
    model = keras.Model(inputs, outputs)
    loss = {
        "a": losses.MeanSquaredError(reduction="sum"),
        "b": losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.125),
    }
    model.compile(loss=loss, loss_weights={"a": 0.25, "b": 3.0})
    return (
        model,
        X,
        {"a": SCORES, "b": np.eye(3)[CLASSES]},
        {"a": WEIGHTS, "b": 2 - WEIGHTS},
    )


def masked_sequences():
    stack = [layers.Embedding(3, 2, mask_zero=True), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *stack])
    model.compile(loss=losses.SparseCategoricalCrossentropy(ignore_class=1))
    return model, CLASSES.reshape(18, 5), CLASSES[::-1].reshape(18, 5), None


class Subclassed(keras.Model):
    def __init__(self, ending):
        super().__init__()
        self.dense, self.ending = layers.Dense(3), ending

    def call(self, x):
        return self.ending(self.dense(x))


def subclassed(ending, loss, y, weights=None):
    model = Subclassed(ending)
    model(X)
    model.compile(loss=loss)
    return model, X, y, weights


@slow
@pytest.mark.parametrize(
    "make",
    [
        two_heads,
        masked_sequences,
        lambda: subclassed(lambda z: z[:, 0], "mse", COUNTS[:, 0]),
        lambda: subclassed(tf.sigmoid, "binary_crossentropy", np.eye(3)[CLASSES]),
        lambda: subclassed(tf.exp, "categorical_crossentropy", np.eye(3)[CLASSES]),
        lambda: subclassed(
            tf.tanh, losses.Huber(reduction="mean_with_sample_weight"), SCORES, WEIGHTS
        ),
    ],
)
def test_the_loss_and_gradient_are_those_of_keras(make):
    model, x, y, weights = make()
    data, layout = load(x, y, weights, "x"), Layout(model.trainable_weights)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(data.x, data.y, model(data.x), data.sample_weight)
    gradient = layout.flatten(tape.gradient(loss, layout.variables))
    objective = ModelOutputs(model, data, 7 if data.rows < 20 else 40, None, layout)
    found = objective.evaluate(layout.read(), objective.args)[0]
    np.testing.assert_allclose(found.value, loss, rtol=1e-7)
    np.testing.assert_allclose(found.gradient, gradient, atol=1e-7)


@slow
@pytest.mark.parametrize("make", [two_heads, masked_sequences])
def test_several_outputs_and_masks_train(make):
    model, x, y, weights = make()
    options = {"sample_weight": weights, "jit_compile": False, "max_iterations": 30}
    start = model.get_weights()
    slower = toe.fit_full_batch(model, x, y, optimizer=toe.LBFGS(), **options)
    model.set_weights(start)
    result = toe.fit_full_batch(
        model, x, y, optimizer=toe.LevenbergMarquardt(), **options
    )
    assert result.loss <= slower.loss * (1 + 1e-6)


@slow
@pytest.mark.parametrize("place", ["host", "device"])
def test_batches_and_a_saved_model_change_no_step(place, request, tmp_path):
    def compiled():
        model = small_model(width=8)
        model.compile(toe.LevenbergMarquardt(), "mse")
        return model

    whole, model, data = compiled(), compiled(), small_data(101)
    fit(whole, *data, max_iterations=8)
    if place == "device":
        request.getfixturevalue("on_device")
    options = {"batch_size": 30, "max_iterations": 4, "jit_compile": False}
    toe.fit_full_batch(model, *data, **options)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        toe.fit_full_batch(each, *data, **options)
    np.testing.assert_array_equal(flat_weights(loaded), flat_weights(model))
    np.testing.assert_allclose(flat_weights(model), flat_weights(whole), atol=1e-8)
    assert loaded.optimizer.iterations.numpy() == 8


@slow
def test_a_non_negative_kernel_matches_nnls():
    model = linear("mse", use_bias=False, kernel_constraint="non_neg")
    y = X @ [1.0, -2.0, 0.5] + COUNTS[:, 0]
    assert fit(model, X, y).success
    expected = scipy.optimize.nnls(X, y)[0]
    assert 0 in expected
    np.testing.assert_allclose(flat_weights(model), expected, rtol=1e-9)


@slow
def test_replicas_and_workers_match_one_device(
    strategy, example, tmp_path, monkeypatch
):
    expected = fitted(tf.distribute.get_strategy())
    np.testing.assert_allclose(fitted(strategy), expected, atol=1e-9)
    two_workers = example("two_workers")
    monkeypatch.setenv(
        "PYTHONPATH", str(pathlib.Path(__file__).parents[2]), prepend=":"
    )
    command = [sys.executable, "-m", "tests.gauss_newton.worker", str(tmp_path)]
    assert two_workers.supervise(two_workers.start_workers(command), 200)
    first, second = (np.load(tmp_path / f"{index}.npy") for index in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, expected, atol=1e-9)


@slow
def test_replicas_match_one_device_in_tensorflow_ops(strategy, request):
    expected = fitted(tf.distribute.get_strategy())
    request.getfixturevalue("on_device")
    np.testing.assert_allclose(fitted(strategy), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "layer", "options", "words"),
    [
        ("mae", {}, {}, "loss 'm(ae|ean_absolute_error)'"),
        # The class `L1` of Keras 3.10 fails in float64.
        (
            "mse",
            {"kernel_regularizer": keras.regularizers.L1L2(0.1)},
            {},
            "only L2.*has L1",
        ),
        ("mse", {"activity_regularizer": "l2"}, {}, "activity_regularizer"),
        ("mse", {"kernel_constraint": "max_norm"}, {}, "constraint"),
        ("mse", {}, {"sample_weight": WEIGHTS - 1}, "negative"),
    ],
)
def test_other_losses_are_refused(loss, layer, options, words):
    model = linear(loss, **layer)
    start = model.get_weights()
    with pytest.raises(ValueError, match=words):
        toe.fit_full_batch(model, X, COUNTS, **options)
    np.testing.assert_equal(model.get_weights(), start)


@slow
def test_a_large_system_and_coupled_rows_are_refused():
    model = subclassed(lambda z: z - tf.reduce_mean(z, 0), "mse", SCORES)[0]
    with pytest.raises(ValueError, match=r"12 × 12.*LBFGS"):
        fit(model, X, SCORES, optimizer=toe.LevenbergMarquardt(max_matrix_bytes=1000))
    with pytest.raises(ValueError, match="couples the rows"):
        fit(model, X, SCORES, optimizer=toe.LevenbergMarquardt())
