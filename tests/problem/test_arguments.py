"""Data as people hold it gives the result of clean data, or a message that says why."""

import decimal

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tf_optim_extras as toe

X = np.arange(40)
Y = 2 * X + 1 + np.random.default_rng(0).normal(0, 0.5, 40)
LINE, LINE_MATRIX = np.polyfit(X, Y, 1, cov=True)
TIMES = 1.7e9 + np.linspace(0, 300, 40)
QUICK = {"jit_compile": False}


def unknowns(*start, dtype="float64"):
    return tf.Variable(np.array(start, dtype))


def solve(driver, misfit, p, *args, **options):
    options = QUICK | {"args": args} | options
    if driver == "least_squares":
        return toe.least_squares(misfit, p, **options)
    return toe.minimize(lambda *a: tf.reduce_mean(misfit(*a) ** 2), p, **options)


each_driver = pytest.mark.parametrize("driver", ["least_squares", "minimize"])


@pytest.mark.parametrize(
    "held",
    [
        *(np.ndarray.tolist, tuple, pd.Series, lambda x: x.astype(object)),
        lambda x: pd.Series(x).convert_dtypes(),
        lambda x: pd.Series([decimal.Decimal(str(value)) for value in x]),
        lambda x: x.astype("uint8" if x is X else "float64"),
    ],
)
def test_any_container_gives_the_line_and_its_errors(held):
    p = unknowns(1, 1)

    def misfit(x, y):
        return p[0] * (2 * x) / 2 + p[1] - y  # A list would be repeated.

    assert solve("least_squares", misfit, p, held(X), held(Y)).success
    found = toe.covariance(misfit, p, kind="residuals", args=(held(X), held(Y)))
    np.testing.assert_allclose(p, LINE, rtol=1e-9)
    np.testing.assert_allclose(found.matrix, LINE_MATRIX, rtol=1e-7)


def test_integers_are_numbers_even_where_keras_would_take_them_as_they_are(mode):
    slope, level = (keras.Variable(0.0, dtype="float64") for _ in range(2))

    def misfit(x, y):
        return slope * (x - tf.reduce_mean(x)) + level - y

    tf.config.run_functions_eagerly(mode == "eager")
    try:
        solve("least_squares", misfit, [slope, level], X, Y, jit_compile=mode == "xla")
    finally:
        tf.config.run_functions_eagerly(False)
    assert level.numpy() == pytest.approx(Y.mean())


@each_driver
def test_a_frame_with_indices_numbers_and_columns_of_no_use(driver):
    frame = pd.DataFrame({"g": X % 2, "h": X % 3, "n": X, "kept": X > 4, "id": X})
    frame = frame.assign(day=pd.Timestamp("2024-01-01"), note="text", gap=np.nan)
    p = unknowns(0, 0, 0, 0, 0)

    def misfit(d):
        levels = tf.gather(p[:2], d["g"]) + tf.gather(tf.pad(p[2:4], [[1, 0]]), d["h"])
        return (levels + p[4] * d["kept"]) - d["n"]

    assert solve(driver, misfit, p, frame).success
    design = np.c_[np.eye(2)[X % 2], np.eye(3)[X % 3, 1:], X > 4]
    np.testing.assert_allclose(p, np.linalg.lstsq(design, X)[0], atol=1e-6)


def test_lists_that_are_no_data_stay_lists():
    p = unknowns(0, 0, 0)

    def misfit(powers):
        return sum(p[k] * X**k for k in powers) - Y

    for powers in ([1, 0], [2, 0]):
        solve("least_squares", misfit, p, powers, fixed_loss=True)
        best = np.linalg.lstsq(X[:, None] ** np.array(powers), Y)[0]
        np.testing.assert_allclose(p.numpy()[powers], best)


def test_bytes_keep_their_meaning_as_an_image():
    p = unknowns(0)
    image = np.full((2, 2, 1), 51, "uint8")
    solve(
        "minimize", lambda x: p - tf.image.convert_image_dtype(x, "float64"), p, image
    )
    assert p.numpy() == pytest.approx(0.2)


def test_the_users_own_error_is_not_hidden_by_one_about_dtypes():
    p = unknowns(0, 0)
    with pytest.raises(ZeroDivisionError):
        solve(
            "minimize", lambda g, y: tf.gather(p, g) - y + 1 / 0, p, X % 2, X.tolist()
        )


def test_dates_in_use_are_named():
    p, frame = unknowns(0), pd.DataFrame({"day": pd.date_range("2024", periods=40)})
    with pytest.raises(TypeError, match=r"args\[0\]\['day'\].*datetime"):
        solve("least_squares", lambda d, y: p * d["day"] - y, p, frame, Y)
    with pytest.raises(ValueError, match="dates"):
        toe.fit_full_batch(one_layer(), frame, Y)


def one_layer():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    return model


@each_driver
@pytest.mark.parametrize(
    "x", [TIMES, TIMES.astype(int), TIMES.tolist(), 1e-50 * X, 1e40 * X], ids=type
)
def test_data_that_float32_would_destroy_are_refused(driver, x):
    p = unknowns(0, 1, dtype="float32")
    with pytest.raises(ValueError, match=r"args\[0\].*float64"):
        solve(driver, lambda x, y: p[0] * (x - 1.7e9) + p[1] - y, p, x, Y)
    assert p.numpy().tolist() == [0, 1]


def test_a_cached_trace_checks_new_data_and_so_does_a_layers_own_cast():
    model, y = one_layer(), Y[:, None].astype("float32")

    def misfit(x, y):
        return model(x) - y

    solve("least_squares", misfit, model, 1.0 * X[:, None], y, fixed_loss=True)
    with pytest.raises(ValueError, match="float64"):
        solve("least_squares", misfit, model, TIMES[:, None], y, fixed_loss=True)


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_fit_full_batch_refuses_them_too(dtype, batch_size):
    with pytest.raises(ValueError, match=r"`x` varies by only 300.*float64"):
        toe.fit_full_batch(
            one_layer(), TIMES.astype(dtype)[:, None], Y, batch_size=batch_size
        )


def test_data_that_survive_are_taken():
    p = unknowns(0, 1, dtype="float32")

    def own_cast(t, y):
        return p[0] * tf.cast(t - 1.7e9, "float32") + p[1] - tf.cast(y, "float32")

    solve("least_squares", own_cast, p, TIMES, Y)
    np.testing.assert_allclose(p, np.polyfit(TIMES - 1.7e9, Y, 1), rtol=1e-4)
    ones = np.sin(X) ** 2 + np.cos(X) ** 2
    args = 2000.0 + X, ones, Y
    solve("least_squares", lambda t, c, y: p[0] * (t - 2000) + p[1] * c - y, p, *args)
    np.testing.assert_allclose(p, LINE, rtol=1e-4)


def test_a_frame_of_two_kinds_of_integers_keeps_its_digits():
    frame = pd.DataFrame({"time": 1_700_000_000 + X, "flag": (X % 2).astype("int32")})
    inputs = keras.Input((2,), dtype="int64")
    elapsed = keras.ops.cast(inputs[:, :1] - 1_700_000_000, "float32")
    model = keras.Model(inputs, keras.layers.Dense(1)(elapsed))
    model.compile(loss="mse")
    assert toe.fit_full_batch(model, frame, X / 2, **QUICK).loss < 1e-6


@each_driver
def test_a_missing_value_is_named_by_its_argument_and_row(driver):
    p, y = unknowns(1), np.where(X % 20 == 17, np.nan, Y)
    data = {"x": X, "y": y, "unused": y}
    result = solve(driver, lambda d: p * d["x"] - d["y"], p, data)
    assert result.status == "non_finite"
    assert result.message.endswith("`args[0]['y']` has nan in row 17 and 1 more.")
    assert "unused" not in result.message


def test_also_by_covariance_and_fit_full_batch():
    p, y = unknowns(1), np.where(X == 17, np.nan, Y)
    with pytest.raises(ValueError, match=r"`args\[0\]` has nan in row 17"):
        toe.covariance(lambda y: p - y, p, kind="residuals", args=(y,))
    result = toe.fit_full_batch(one_layer(), X[:, None], y, **QUICK)
    assert "`y` has nan in row 17" in result.message


W = tf.Variable(np.ones((1, 1)))
COLUMN = X[:, None] / 40


@pytest.mark.parametrize(
    ("driver", "misfit", "args"),
    [
        ("least_squares", lambda x, y: x @ W - y, (COLUMN, Y)),
        ("least_squares", lambda x, y: (y - W * x[:, None]) / y, (X, Y)),
        ("least_squares", lambda x: x @ W - tf.sin(x[:, 0]), (COLUMN,)),
        ("least_squares", lambda: {"a": tf.reshape(COLUMN @ W - Y, [-1])}, ()),
        ("least_squares", lambda x, y: np.dot(x, W.numpy()) - y, (COLUMN, Y)),
        ("least_squares", tf.function(lambda x, y: x @ W - y), (COLUMN, Y)),
        ("minimize", lambda x, y: x @ W - y, (COLUMN, Y)),
        ("minimize", lambda x, y: tf.reduce_sum((x @ W - y) ** 2, 1), (COLUMN, Y)),
    ],
)
def test_a_column_minus_a_vector_is_refused(driver, misfit, args):
    with pytest.raises(ValueError, match=r"\(40, 1\).*\(40,\)"):
        solve(driver, misfit, W, *args)


@pytest.mark.parametrize(
    ("misfit", "args"),
    [
        (lambda p, x: p * (x[:, None] - x) - 3 * (x[:, None] - x), (X,)),
        (lambda p, x, y, z: p * x * y - z, (COLUMN, Y, 3 * COLUMN * Y)),
        (lambda p, x, y: (p - 3) * x * y[None, :], (COLUMN, Y)),
        (lambda p, x, c: (p - 3) * tf.linalg.matvec((x - c) ** 2, c), (COLUMN, Y)),
        (
            lambda p, x, c: p * tf.reduce_sum(x * c, 1) - 3 * COLUMN[:, 0] * Y.sum(),
            (COLUMN, Y),
        ),
    ],
)
@each_driver
def test_a_square_on_purpose_is_fitted(driver, misfit, args):
    p = unknowns(1)
    solve(driver, lambda *a: misfit(p, *a), p, *args)
    assert p.numpy() == pytest.approx(3)
