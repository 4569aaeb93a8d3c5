import csv

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tests.problem.spies import recordings
from tf_optim_extras import UsageWarning

pytestmark = pytest.mark.usefixtures("float64")


def compiled(optimizer="adam", **options):
    model = small_model()
    model.compile(optimizer, **{"loss": "mse", **options})
    return model


class Penalty(keras.layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(0.01 * self.reduce(x * x))
        return x


def branched(loss):
    """Two inputs and outputs, with weights, regularisers and added losses."""
    keras.utils.set_random_seed(1)
    a, b = keras.Input((3,), name="a"), keras.Input((2,), name="b")
    hidden = keras.layers.Dense(
        4, "tanh", kernel_regularizer="l2", activity_regularizer="l2"
    )(keras.layers.Concatenate()([a, b]))
    hidden = Penalty(tf.reduce_mean)(Penalty(tf.reduce_sum)(hidden))
    outputs = {"p": keras.layers.Dense(2)(hidden), "q": keras.layers.Dense(3)(hidden)}
    model = keras.Model({"a": a, "b": b}, outputs)
    classes = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=2)
    model.compile(loss={"p": loss, "q": classes}, loss_weights={"p": 0.3, "q": 2.0})
    rng = np.random.default_rng(0)
    x = {"a": rng.normal(size=(23, 3)), "b": rng.normal(size=(23, 2))}
    y = {"p": rng.normal(size=(23, 2)), "q": rng.integers(3, size=23)}
    weights = {"p": rng.uniform(size=23), "q": rng.uniform(size=23)}
    return model, x, y, weights if isinstance(loss, keras.Loss) else None


def masked_mean_error():
    """Older Keras adds 1e-7 to a masked mean's divisor. A split uses the true one."""
    ones = keras.layers.Masking()(np.ones((1, 15, 1)))
    return abs(float(keras.losses.MeanAbsoluteError()(np.zeros((1, 15, 1)), ones)) - 1)


def first_step(model, x, y, **options):
    """Return the loss, and the gradient as a unit step of SGD shows it."""
    before = flat_weights(model)
    options |= {"optimizer": keras.optimizers.SGD(1.0), "jit_compile": False}
    loss = toe.fit_full_batch(model, x, y, max_iterations=1, **options).loss
    return loss, before - flat_weights(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_loss",
    [
        keras.losses.MeanSquaredError,
        lambda: keras.losses.MeanSquaredError("sum"),
        lambda: keras.losses.MeanSquaredError("mean_with_sample_weight"),
        lambda: lambda y, p: tf.reduce_mean((y - p) ** 2),
        lambda: lambda y, p: tf.reduce_sum((y - p) ** 2),
    ],
)
def test_batches_give_the_loss_and_gradient_of_one_whole_batch(make_loss):
    reference, x, y, weights = branched(make_loss())
    with tf.GradientTape() as tape:
        loss = reference.compute_loss(x, y, reference(x), weights)
    parts = tape.gradient(loss, reference.trainable_variables)
    for batch_size in (None, 5):
        model = branched(make_loss())[0]
        loss, gradient = first_step(
            model, x, y, sample_weight=weights, batch_size=batch_size
        )
        tolerance = 1e-12 + (10 * masked_mean_error() if batch_size else 0)
        expected = np.concatenate([np.ravel(part) for part in parts])
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=tolerance)
        logs = model.evaluate(x, y, 23, 0, weights, return_dict=True)
        assert loss == pytest.approx(logs["loss"], rel=tolerance)


@pytest.mark.slow
def test_masked_sequences_in_batches_under_xla():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 6, (14, 4)) * (np.arange(4) < rng.integers(1, 5, (14, 1)))
    y = rng.normal(size=(14, 4, 1))
    embedding = keras.layers.Embedding(6, 2, mask_zero=True)
    model = keras.Sequential([embedding, keras.layers.Dense(1)])  # Not yet built.
    model.compile(loss="mse")
    result = toe.fit_full_batch(model, x, y, batch_size=4, jit_compile=True)
    means = [y[x == token].mean() for token in range(6)]
    expected = np.mean((y[..., 0] - np.take(means, x))[x > 0] ** 2)
    assert result.success
    assert result.loss == pytest.approx(expected, rel=1e-10)


def test_a_loss_that_couples_rows_cannot_be_split():
    model = compiled(loss=lambda y, p: tf.math.reduce_std(y - p))
    before = flat_weights(model)
    with pytest.raises(ValueError, match=r"cannot be split.*batch_size"):
        toe.fit_full_batch(model, *small_data(), batch_size=10)
    np.testing.assert_array_equal(flat_weights(model), before)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return tuple(part[10 * index : 10 * index + 10] for part in small_data())


def dataset():
    return tf.data.Dataset.from_tensor_slices(small_data())


@pytest.mark.slow
@pytest.mark.parametrize(
    "spell",
    [
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (tf.constant(x), tf.constant(y)),
        lambda x, y: (pd.DataFrame(x), pd.Series(y[:, 0])),
        lambda x, y: (dataset().batch(7),),
        lambda x, y: (dataset().filter(lambda *_: True).batch(7),),
        lambda x, y: (Batches(),),
        lambda x, y: ((Batches()[i] for i in range(5)),),
    ],
)
def test_every_spelling_of_the_data_gives_the_same_run(spell):
    expected = toe.fit_full_batch(compiled(), *small_data(), max_iterations=5)
    result = toe.fit_full_batch(compiled(), *spell(*small_data()), max_iterations=5)
    assert result.history == expected.history


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "method"),
    [
        (keras.optimizers.Adam, "LBFGS"),
        (toe.IRpropMinus, "IRpropMinus"),
        (toe.BFGS, "BFGS"),
    ],
)
def test_the_models_own_optimizer_is_used_if_it_suits(own, method):
    model = compiled(own())
    result = toe.fit_full_batch(
        model, *small_data(), max_iterations=4, jit_compile=False
    )
    assert result.method == method
    assert model.optimizer.iterations.numpy() == (0 if method == "LBFGS" else 4)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 7])
def test_callbacks_see_accepted_points(tmp_path, batch_size):
    model = compiled(
        toe.LBFGS(), loss=keras.losses.MeanSquaredError("sum"), metrics=["mae"]
    )
    (x, y), (x_val, y_val) = small_data(), small_data(20, seed=1)
    result = toe.fit_full_batch(
        model,
        x,
        y,
        max_iterations=25,
        batch_size=batch_size,
        validation_data=(x_val, y_val),
        callbacks=[
            keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        ],
    )
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert len(rows) == len(result.history["val_loss"]) == 3
    for epoch, iteration in enumerate([10, 20, 25]):
        saved = keras.models.load_model(tmp_path / f"{epoch + 1}.keras")
        error = saved(x_val).numpy() - y_val
        loss = np.sum((saved(x).numpy() - y) ** 2)
        assert float(rows[epoch]["loss"]) == pytest.approx(loss)
        assert result.history["loss"][iteration - 1] == pytest.approx(loss)
        assert result.history["val_loss"][epoch] == pytest.approx(np.sum(error**2))
        assert float(rows[epoch]["val_mae"]) == pytest.approx(np.abs(error).mean())


def test_early_stopping_restores_and_the_result_follows():
    model, (x, y) = compiled(), small_data()
    stop = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    result = toe.fit_full_batch(model, x, y, validation_data=(x, -y), callbacks=[stop])
    assert result.status == "stopped"
    assert result.loss == result.history["loss"][10 * stop.best_epoch + 9]
    assert result.loss == pytest.approx(model.evaluate(x, y, 48, 0))


def test_backup_and_restore_finishes_the_same_run(tmp_path):
    def run(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        toe.fit_full_batch(
            model, *small_data(), max_iterations=40, callbacks=[backup, *callbacks]
        )
        return flat_weights(model)

    unbroken = run(compiled(toe.LBFGS()))
    crash = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: 1 / (epoch - 2)
    )
    with pytest.raises(ZeroDivisionError):
        run(compiled(toe.LBFGS()), crash)
    np.testing.assert_array_equal(run(compiled(toe.LBFGS())), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 7])
def test_nan_in_the_data_leaves_the_weights_untouched(batch_size):
    model, (x, y) = compiled(), small_data()
    before, x[5, 1] = flat_weights(model), np.nan
    result = toe.fit_full_batch(model, x, y, batch_size=batch_size)
    assert (result.status, result.iterations) == ("non_finite", 0)
    np.testing.assert_array_equal(flat_weights(model), before)


@pytest.mark.slow
def test_a_second_call_reuses_the_trace_until_the_loss_changes(monkeypatch):
    model, traces = compiled(loss=lambda y, p: (y - p) ** 2), recordings(monkeypatch)
    for seed in range(2):
        toe.fit_full_batch(
            model, *small_data(seed=seed), max_iterations=2, jit_compile=False
        )
    assert len(traces) == 1
    model.compile(loss="mae")
    result = toe.fit_full_batch(
        model, *small_data(), max_iterations=0, jit_compile=False
    )
    assert result.loss == pytest.approx(model.evaluate(*small_data(), 48, 0))


@pytest.mark.slow
def test_inference_mode_is_used_and_named_once():
    layers = (
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dropout(0.5, name="drop"),
    )
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.compile(loss="mse")
    with pytest.warns(UsageWarning, match="norm.*drop") as warned:
        result = toe.fit_full_batch(model, *small_data(), jit_compile=False)
    assert len(warned) == 1
    assert result.loss == pytest.approx(model.evaluate(*small_data(), 48, 0))
    np.testing.assert_array_equal(layers[0].moving_mean, 0)


def test_float64_weights_with_a_float32_loss_say_how_to_mend_it():
    model = small_model()
    keras.config.set_floatx("float32")
    model.compile(loss="mse")
    with pytest.warns(UsageWarning, match="set_floatx"):
        toe.fit_full_batch(model, *small_data(), max_iterations=1, jit_compile=False)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    model = OwnStep([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    return model


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"x": dataset().batch(4).repeat(), "y": None}, ValueError, "endless"),
        (lambda: {"x": dataset().batch(4).take(0), "y": None}, ValueError, "empty"),
        (lambda: {"x": dataset(), "y": None}, ValueError, "equally many rows"),
        (lambda: {"x": dataset().batch(4)}, ValueError, "must be None"),
        (lambda: {"x": np.ones((0, 3)), "y": np.ones((0, 1))}, ValueError, "empty"),
        (lambda: {"y": np.ones((47, 1))}, ValueError, r"\[48\].*\[47\]"),
        (lambda: {"sample_weight": np.ones(3)}, ValueError, "equally many rows"),
        (
            lambda: {"validation_data": (np.ones((2, 3)), [1.0])},
            ValueError,
            "validation_data",
        ),
        (lambda: {"model": small_model()}, ValueError, "not compiled"),
        (lambda: {"model": own_step()}, ValueError, "train_step.*minimize"),
        (lambda: {"model": keras.layers.Dense(1)}, TypeError, "minimize"),
        (lambda: {"batch_size": 0}, ValueError, "`batch_size`"),
        (lambda: {"callbacks": [print]}, TypeError, "LambdaCallback"),
        (
            lambda: {"callbacks": [keras.callbacks.ReduceLROnPlateau()]},
            ValueError,
            "own optimizer",
        ),
    ],
)
def test_bad_input_is_refused_before_any_change(change, error, message, tmp_path):
    model, (x, y) = compiled(), small_data()
    before, log = flat_weights(model), keras.callbacks.CSVLogger(tmp_path / "log.csv")
    with pytest.raises(error, match=message):
        toe.fit_full_batch(
            **{"model": model, "x": x, "y": y, "callbacks": [log]} | change()
        )
    np.testing.assert_array_equal(flat_weights(model), before)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_endless_generator_is_refused():
    def endless():
        while True:
            yield np.ones((1, 3)), np.ones((1, 1))

    with pytest.raises(ValueError, match="endless"):
        toe.fit_full_batch(compiled(), endless())
