"""`batch_size` leaves the loss that of one whole batch, or the call is refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights
from tf_optim_extras.data import load
from tf_optim_extras.problem.batches import SplitLoss

X = np.sort(np.random.default_rng(0).normal(size=(60, 1)), 0).astype("float32")


def line(loss, *more, start=0.5):
    initializer = keras.initializers.Constant(start)
    dense = keras.layers.Dense(1, kernel_initializer=initializer)
    model = keras.Sequential([keras.Input((1,)), dense, *more])
    model.compile(loss=loss)
    return model


class Added(keras.layers.Layer):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def call(self, x):
        self.add_loss(self.term(x))
        return x


def masked_mean(target, output):
    known = tf.cast(target != -999, output.dtype)
    return tf.reduce_sum(known * (target - output) ** 2) / tf.reduce_sum(known)


def hidden(*rows):
    y = 2 * abs(X)
    y[np.r_[rows]] = -999
    return y


def centred(x):
    return x - tf.reduce_mean(x)


COUPLED = {
    "dice": lambda: (line("dice", keras.layers.Activation("sigmoid")), 1.0 * (X > 1)),
    "masked late": lambda: (line(masked_mean), hidden(slice(45, 58))),
    "a batch all masked": lambda: (line(masked_mean), hidden(slice(20, 40))),
    "root": lambda: (line(lambda y, p: tf.reduce_mean((y - p) ** 2) ** 0.5), X**2),
    "largest": lambda: (line(lambda y, p: tf.reduce_max(abs(y - p))), X**2),
    "by row, but coupled": lambda: (line(lambda y, p: centred(y - p) ** 2), X**2),
    "in the model": lambda: (line("mse", keras.layers.Lambda(centred), start=0), X),
    "added": lambda: (line("mse", Added(tf.math.reduce_variance)), X),
}


@pytest.mark.parametrize("kind", COUPLED)
def test_a_loss_that_couples_rows_is_refused_before_the_run(kind):
    model, y = COUPLED[kind]()
    began = keras.callbacks.LambdaCallback(on_train_begin=pytest.fail)
    before = flat_weights(model)
    with pytest.raises(ValueError, match=r"cannot be split.*batch_size"):
        toe.fit_full_batch(model, X, y, batch_size=20, callbacks=[began])
    np.testing.assert_array_equal(flat_weights(model), before)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [np.sum, np.mean])
def test_a_penalty_that_starts_at_zero_is_classified(reduce):
    def penalty(p):
        return getattr(tf, f"reduce_{reduce.__name__}")(tf.nn.relu(p - 3) ** 2)

    model = line("mse", Added(penalty), start=0.0)
    result = toe.fit_full_batch(model, X, 5 * X, batch_size=25, jit_compile=False)
    p = model(X).numpy()
    excess = reduce(np.maximum(p - 3, 0) ** 2)
    assert excess > 0.1
    assert result.loss == pytest.approx(np.mean((p - 5 * X) ** 2) + excess, rel=1e-5)


@pytest.mark.slow
def test_a_coupling_that_shows_only_after_training_undoes_the_run():
    def spread_near_the_goal(p):
        near = tf.nn.relu(1 - abs(model.layers[0].bias[0] - 50))
        return 0.1 * near * tf.math.reduce_variance(p)

    model = line("mse", Added(lambda p: 0 * p))
    model.layers[1].term = spread_near_the_goal
    before = flat_weights(model)
    with pytest.raises(ValueError, match="starting weights again"):
        toe.fit_full_batch(model, X, X + 50, batch_size=20, jit_compile=False)
    np.testing.assert_array_equal(flat_weights(model), before)


def test_a_last_row_that_is_alone_in_its_batch_is_compared_with_others():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    model.compile(loss=masked_mean)
    y = np.array([[1, -999]] * 4 + [[5, 5]], "float32")
    with pytest.raises(ValueError, match="cannot be split"):
        toe.fit_full_batch(model, X[:5], y, batch_size=2)


@pytest.mark.slow
def test_rounding_at_a_perfect_float32_fit_is_not_taken_for_coupling():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(90, 40)) + 300).astype("float32")
    exact = rng.normal(size=(40, 1))
    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(1)])
    model.set_weights([exact, np.zeros(1)])
    model.compile(loss="mse")
    for size in (1, 2, 89):
        result = toe.fit_full_batch(
            model, x, x @ exact, batch_size=size, max_iterations=0, jit_compile=False
        )
        assert 0 < result.loss < 1e-5


def test_a_bad_index_in_a_middle_batch_is_an_error():
    x = np.arange(60)[:, None] % 10
    x[30] = 57
    layers = [keras.layers.Embedding(10, 1), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((1,), dtype="int32"), *layers])
    model.compile(loss="mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="57"):
        toe.fit_full_batch(model, x, X, batch_size=5)


def test_the_checks_never_write_the_weights(monkeypatch):
    model = line("mse", Added(lambda p: tf.reduce_sum(tf.nn.relu(p - 9))))
    for variable in model.weights:
        monkeypatch.setattr(variable.value, "assign", pytest.fail)
    assert SplitLoss(model, load(X, X, None, "x"), 20).summed == (True,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scale", "slope", "options"),
    [
        (1e-3, 1e-2, {}),  # Without scaling, every gradient is 0.
        (1e-3, 1e-2, {"batch_size": 4000, "jit_compile": False}),
        (30.0, 2.0, {"jit_compile": False}),  # With the first scale, it overflows.
    ],
)
def test_float16_gradients_neither_vanish_nor_overflow(scale, slope, options):
    keras.config.set_dtype_policy("mixed_float16")
    x = scale * np.linspace(-1, 1, 10_000, dtype="float32")[:, None]
    model = line("mse", start=0.0)
    options = {"max_iterations": 0, "optimizer": toe.LBFGS(tolerance=0)} | options
    result = toe.fit_full_batch(model, x, slope * x, **options)
    assert result.gradient_norm == pytest.approx(2 * slope * np.mean(x**2), rel=0.05)
