"""What "converged" promises, for each method: minima of all kinds, and only those."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe

pytestmark = pytest.mark.slow

T = np.linspace(0, 1, 30)
NOISE = 0.01 * np.cos(90 * T)
LINE, DECAY = 3 * T + NOISE, 3 * np.exp(-2.5 * T) + NOISE
ONES, ZEROS = np.ones(3), np.zeros(3)


def best_line(*columns, y=LINE):
    return np.linalg.lstsq(np.transpose(columns), y)[1][0] / len(y)


# Residuals of three unknowns, the start, and the lowest loss.
MINIMA = {
    "a product": (lambda a, b, c: a * b * T + c - LINE, ONES, best_line(T, T**0)),
    "a sum": (lambda a, b, c: (a + b + c) * T - LINE, ONES, best_line(T)),
    "a factor and an exponent": (
        lambda a, b, c: a * tf.exp(b) * T + c - LINE,
        ONES,
        best_line(T, T**0),
    ),
    "in parallel": (
        lambda a, b, c: T / (1 / a + 1 / b) + c - LINE,
        ONES,
        best_line(T, T**0),
    ),
    "unused": (lambda a, b, c: (a + 0 * b) * T - LINE, ONES, best_line(T)),
    "quartic": (lambda a, b, c: tf.stack([(a - 2) ** 2, b * b, c - 3]), ONES, 0),
    "lifted quartic": (
        lambda a, b, c: tf.stack([(a - 2) ** 2, b * b, c - 3, 0 * c + 1]),
        ONES,
        1 / 4,
    ),
    "all at 0": (lambda a, b, c: tf.stack([a + b, 3 * (b - c), 10 * c]), ONES, 0),
    "exact": (lambda a, b, c: a * tf.exp(-b * T) + c - 3 * np.exp(-2 * T), ONES, 0),
    "exact, with a product": (lambda a, b, c: a * b * T + c - 3 * T, ONES, 0),
    "a dead zone": (
        lambda a, b, c: tf.stack([tf.nn.relu(3 - a), b - 2, c, 0 * c + 1]),
        [5, 1, 1],
        1 / 4,
    ),
    "from a saddle": (lambda a, b, c: a * b * T + c - LINE, ZEROS, best_line(T, T**0)),
    "from a maximum": (
        lambda a, b, c: tf.stack([a, 2 * a * a - 2, b, c]),
        ZEROS,
        15 / 64,
    ),
    "from a frequency of 0": (
        lambda a, b, c: a * tf.sin(b * T) - 2 * np.sin(3 * T),
        ZEROS,
        0,
    ),
    "from a plateau": (
        lambda a, b, c: a * tf.exp(-b * (T + 1)) - 3 * np.exp(-2 * (T + 1)),
        [1, 1e4, 1],
        0,
    ),
    "from equal terms": (
        lambda a, b, c: (
            tf.exp(-a * 4 * T) + tf.exp(-b * 4 * T) - np.exp(-T) - np.exp(-9 * T)
        ),
        ONES,
        0,
    ),
}
# Residuals whose lowest loss is at infinity, and an unknown that goes there.
NO_MINIMA = {
    "a tail": (lambda a, b, c: tf.stack([a - 2, tf.exp(-b) + 1, c]), "1"),
    "a slow tail": (lambda a, b, c: tf.stack([a - 2, b, 1 / (1 + c * c) + 1]), "2"),
    "a step": (
        lambda a, b, c: (
            a * tf.sigmoid(b * (T - 0.51)) - (T > 0.5) * 1.0 + (T - 0.5) / 9
        ),
        "1",
    ),
}
METHODS = {
    "LevenbergMarquardt": toe.LevenbergMarquardt,
    "LBFGS": toe.LBFGS,
    "SSBroyden": toe.SSBroyden,
    "IRpropMinus": toe.IRpropMinus,
    "LBFGSOptimizer": functools.partial(toe.LBFGSOptimizer, 200),
    "BFGSOptimizer": functools.partial(toe.BFGSOptimizer, 200),
}
FUNCTIONS = [entry[0] for entry in (*MINIMA.values(), *NO_MINIMA.values())]


@functools.cache
def posed(dtype):
    """One function for all the problems, so that each method is traced once."""
    p = tf.Variable(np.ones(3, dtype), name="p")

    def residuals(index):
        def padded(function):
            r = function(*tf.unstack(p))
            # The mean square stays as it is.
            return tf.pad(r * (30 / r.shape[0]) ** 0.5, [[0, 30 - r.shape[0]]])

        return tf.switch_case(index, [functools.partial(padded, f) for f in FUNCTIONS])

    return p, residuals


def solve(function, start, method, dtype):
    p, residuals = posed(dtype)
    p.assign(np.asarray(start, dtype))
    args = (tf.constant(FUNCTIONS.index(function)),)
    options = {"args": args, "jit_compile": False, "fixed_loss": True}
    if method == "LevenbergMarquardt":  # A Jacobian through all branches is slow.
        return toe.least_squares(lambda: function(*tf.unstack(p)), p, jit_compile=False)
    return toe.least_squares(residuals, p, METHODS[method](), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", METHODS)
def test_minima_converge_and_what_is_none_stalls(method, dtype):
    close, wrong = 1e-4 if dtype == "float32" else 1e-10, {}
    for name, (function, start, best) in MINIMA.items():
        result = solve(function, start, method, dtype)
        if not (result.success and result.loss <= best + close * (best + close)):
            wrong[name] = result
    for name, (function, unknown) in NO_MINIMA.items():
        result = solve(function, ONES, method, dtype)
        if result.status != "stalled" or f"'p'[{unknown}]" not in result.message:
            wrong[name] = result
    assert not wrong, "\n".join(f"{name}: {result}" for name, result in wrong.items())


@pytest.mark.parametrize("method", [toe.LBFGS, toe.IRpropMinus])
@pytest.mark.parametrize("level", [0, 1])
def test_a_parabola_in_years_in_float32(method, level):
    years = np.arange(1990, 2021, dtype="float32")
    z, p = (years - 2005) / 15, tf.Variable([0.0, 0.0, 0.0])
    y = level + z + z * z

    def loss():
        return tf.reduce_mean((p[0] + p[1] * years + p[2] * years * years - y) ** 2)

    result = toe.minimize(loss, p, method(), jit_compile=False)
    assert not result.success or result.loss < 1e-3  # A straight line's is 0.1.


def test_a_decay_that_runs_off_comes_back_from_beyond_infinity():
    x = np.array([0.05, 0.1, 0.2, 0.5, 0.7, 1, 2])
    p, y = tf.Variable([-1e6, -7e3, 1e6], dtype="float64"), 340 * np.exp(-x / 0.9) + 35
    result = toe.least_squares(lambda: p[0] * tf.exp(-x / p[1]) + p[2] - y, p)
    assert result.success
    np.testing.assert_allclose(p, [340, 0.9, 35], rtol=1e-9)


@pytest.mark.parametrize("method", [toe.LBFGS, toe.LevenbergMarquardt])
def test_a_run_off_is_named(method):
    p = tf.Variable([1.0, 1.0], dtype="float64", name="p")
    # Only infinite unknowns give a straight line, on either side of infinity.
    y = 3 * T + 0.01 * (T**3 - 0.6 * T)
    result = toe.least_squares(
        lambda: p[0] * tf.tanh(T / p[1]) - y, p, method(), jit_compile=False
    )
    assert result.status == "stalled"
    assert "'p'[" in result.message


def test_a_call_without_a_budget_moves_nothing_off_a_saddle():
    p = tf.Variable([0.0, 0.0], dtype="float64")
    result = toe.minimize(lambda: (p[0] * p[1] - 1) ** 2, p, max_iterations=0)
    assert (result.status, result.iterations) == ("max_iterations", 0)
    np.testing.assert_array_equal(p, 0)


def test_the_optimizers_own_result_is_the_tested_one():
    p, optimizer = tf.Variable(1.0, dtype="float64"), toe.LBFGS()
    result = toe.minimize(lambda: 1 + tf.exp(-p), p, optimizer, jit_compile=False)
    assert result.status == optimizer.result.status == "stalled"


def test_a_network_of_zeros_is_no_success_in_model_fit():
    layers = [
        keras.layers.Dense(size, "tanh", False, kernel_initializer="zeros")
        for size in (3, 1)
    ]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(toe.LBFGS(), "mse")
    model.fit(T, T / 2, epochs=3, verbose=0)
    assert model.optimizer.result.status == "stalled"
    assert toe.fit_full_batch(model, T, T / 2, max_iterations=50).loss < 1e-3


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("method", [toe.LBFGS, toe.BFGS])
def test_redundant_weights_of_a_softmax_converge_and_do_not_drift(method, dtype):
    w = tf.Variable(np.zeros((3, 3), dtype))

    def loss(x, y):
        return -tf.reduce_mean(y * tf.math.log(tf.nn.softmax(x @ w)))

    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = np.c_[rng.normal(size=(60, 2)), np.ones(60)]
        y = np.eye(3)[np.argmax(x / 2 + rng.gumbel(size=(60, 3)), 1)]
        w.assign(rng.normal(size=(3, 3)).astype(dtype))
        result = toe.minimize(loss, w, method(), args=(x, y), fixed_loss=True)
        assert result.success, (seed, result)
        assert np.abs(w).max() < 10, (seed, w)
