"""Whole line searches in each step of a stock `model.fit`."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]

X, Y = small_data()
TOKENS = np.random.default_rng(0).integers(0, 5, (len(X), 4))


def fit(model, x=X, y=Y, epochs=2, **options):
    return model.fit(x, y, batch_size=len(X), epochs=epochs, verbose=0, **options)


def two_outputs():
    inputs = keras.Input((3,))
    bounded = {"kernel_constraint": toe.Bounds(-0.3, 0.3), "bias_regularizer": "l2"}
    hidden = layers.Dense(4, "tanh", **bounded)(inputs)
    model = keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(1)(hidden)])
    weights = [np.linspace(0, 2, len(X))] * 2
    return model, ["mse", "huber"], X, [Y, Y**2], {"sample_weight": weights}


def masked_recurrent():
    stack = [layers.Embedding(5, 2, mask_zero=True), layers.LSTM(3)]
    model = keras.Sequential([*stack, layers.Dense(1, "sigmoid")])
    model(TOKENS)
    options = {"class_weight": {0: 1.0, 1: 3.0}}
    return model, "binary_crossentropy", TOKENS, 1.0 * (Y > 0), options


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = small_model()

    def call(self, x):
        return self.inner(x)

    def loss_of(self, x, y):
        return tf.reduce_mean((self(x) - y) ** 2)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(*data)
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights, loss=loss)
        return {"loss": loss}


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("make", [two_outputs, masked_recurrent])
def test_epochs_equal_those_of_fit_full_batch(make, jit_compile):
    ends = []
    for train in (keras.Model, toe):
        keras.utils.set_random_seed(0)
        model, loss, x, y, options = make()
        model.compile(toe.LBFGS(), loss, jit_compile=jit_compile)
        options |= {"batch_size": len(X), "epochs": 3, "initial_epoch": 1, "verbose": 0}
        if train is toe:
            toe.fit_full_batch(model, x, y, jit_compile=False, **options)
        else:
            model.fit(x, y, **options)
        assert model.history.epoch == [1, 2]
        assert model.optimizer.iterations.numpy() == 20
        ends.append(flat_weights(model))
    np.testing.assert_allclose(*ends, atol=1e-7)


def test_a_custom_train_step_runs_whole_searches():
    model, reference = OwnStep(), small_model()
    model.compile(toe.BFGS())
    reference.compile(toe.BFGS(), "mse")
    fit(model)
    toe.fit_full_batch(reference, X, Y, epochs=2, jit_compile=False)
    np.testing.assert_allclose(flat_weights(model), flat_weights(reference), atol=1e-8)


def test_a_step_that_calls_python_falls_back_and_says_so_once():
    class InPython(OwnStep):
        def loss_of(self, x, y):
            mean = tf.py_function(tf.reduce_mean, [(self(x) - y) ** 2], tf.float64)
            return tf.reshape(mean, [])

    model = InPython()
    model.compile(toe.LBFGS())
    with pytest.warns(toe.UsageWarning, match="one evaluation.*PyFunc") as caught:
        fit(model, epochs=8)
    assert sum(w.category is toe.UsageWarning for w in caught) == 1
    assert model.optimizer.result.evaluations == 8
    assert model.optimizer.result.iterations > 2


@pytest.mark.parametrize("jit_compile", [False, True])
def test_batch_statistics_move_once_in_a_step(jit_compile):
    norm = layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(2), norm, layers.Dense(1)]
    )
    model.compile(toe.LBFGS(), "mse", jit_compile=jit_compile)
    mean = np.mean(model.layers[0](X), 0)
    fit(model, epochs=1)
    np.testing.assert_allclose(norm.moving_mean, mean / 2, atol=1e-12)
    loss = np.mean((model(X, training=True) - Y) ** 2)
    assert model.optimizer.result.loss == pytest.approx(loss, rel=1e-9)


def test_badly_scaled_columns_are_rescaled_and_later_steps_evaluate_nothing():
    x, model = X * [1e-7, 1, 1e7], keras.Sequential([layers.Dense(1)])
    model.compile(toe.LBFGS(), "mse")
    fit(model, x, epochs=12)
    result = model.optimizer.result
    best = np.linalg.lstsq(np.c_[X, np.ones(len(X))], Y)[1][0] / len(X)
    assert result.success
    assert result.loss == pytest.approx(best, rel=1e-9)
    counts = []
    note = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(model.optimizer.result.evaluations)
    )
    fit(model, x, epochs=12, callbacks=[note])
    assert counts[-1] == counts[-5]


def test_stock_callbacks_see_accepted_points(tmp_path):
    def run(*more):
        model = small_model()
        model.compile(toe.LBFGS(), "mse")
        fit(model, epochs=4, validation_data=(X, Y), shuffle=False, callbacks=more)
        return model

    model = run(
        callbacks.EarlyStopping("loss", patience=1),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
    )
    accepted = model.optimizer.result.history["loss"][9::10]
    with (tmp_path / "log.csv").open() as file:
        logged = np.array(
            [[row["loss"], row["val_loss"]] for row in csv.DictReader(file)], float
        )
    np.testing.assert_allclose(logged[:, 1], accepted, rtol=1e-9)
    np.testing.assert_allclose(logged[1:, 0], accepted[:-1], rtol=1e-9)
    saved = keras.models.load_model(tmp_path / "2.keras")
    assert np.mean((saved(X) - Y) ** 2) == pytest.approx(accepted[1], rel=1e-9)

    backup = callbacks.BackupAndRestore(tmp_path / "backup")
    crash = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 1))
    with pytest.raises(ZeroDivisionError):
        run(backup, crash)
    np.testing.assert_array_equal(flat_weights(run(backup)), flat_weights(model))


def test_terminate_on_nan_never_sees_a_rejected_trial():
    half = keras.initializers.Constant(0.5)
    layer = layers.Dense(1, kernel_initializer="zeros", bias_initializer=half)
    model = keras.Sequential([layer])
    model.compile(toe.LBFGS(), "poisson")
    y = np.full_like(Y, 0.1)
    assert (
        len(fit(model, X / 10, y, 4, callbacks=[callbacks.TerminateOnNaN()]).epoch) == 4
    )
    assert layer.bias.numpy() == pytest.approx(0.1, abs=1e-5)


def test_train_on_batch_refuses_mini_batches_too():
    model = small_model()
    model.compile(toe.LBFGS(), "mse")
    before = flat_weights(model)
    model.train_on_batch(X[:24], Y[:24])
    with pytest.raises(ValueError, match="batch_size"):
        model.train_on_batch(X[24:], Y[24:])
    np.testing.assert_array_equal(flat_weights(model), before)
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("as_dataset", [False, True])
def test_rprop_warns_once_of_mini_batches(as_dataset):
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X))

    def train(size):
        if not as_dataset:
            return model.fit(X, Y, batch_size=size, epochs=2, verbose=0)
        batches = rows.batch(size).repeat()
        return model.fit(batches, steps_per_epoch=5, verbose=0, shuffle=False)

    model = small_model()
    model.compile(toe.IRpropMinus(), "mse")
    train(len(X))
    with pytest.warns(toe.UsageWarning, match=r"mini-batches.*batch_size") as caught:
        train(10)
    assert sum(w.category is toe.UsageWarning for w in caught) == 1


def test_fit_full_batch_takes_the_other_keywords_of_fit():
    model, rows = small_model(), tf.data.Dataset.from_tensors((X, Y)).repeat()
    model.compile(toe.LBFGS(iterations_per_step=2), "mse")
    steps = {"steps_per_epoch": 3, "validation_steps": 1, "validation_freq": 2}
    result = toe.fit_full_batch(
        model, rows, validation_data=rows, epochs=6, initial_epoch=2, **steps
    )
    logs = model.history.history
    assert (result.iterations, model.history.epoch) == (8, [2, 3, 4, 5])
    np.testing.assert_allclose(logs["val_loss"], logs["loss"][1::2])
