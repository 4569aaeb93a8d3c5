"""Minimising within bounds, against the optimality conditions and SciPy."""

import functools
import pickle

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests import hosted
from tests.bounded import BOUNDED
from tests.helpers import compile_options

KINDS = [toe.LBFGS, toe.SSBroyden]
slow = pytest.mark.slow


def inside_only(function, low, high):
    def checked(x):
        assert np.all((low <= x) & (x <= high))
        return function(x)

    return checked


@slow
@pytest.mark.parametrize(
    "make",
    [functools.partial(toe.LBFGS, history_size=10), toe.SSBroyden],
    ids=["LBFGS", "dense"],
)
def test_beside_l_bfgs_b(make):
    ratios = []
    for name, loss, start, low, high in BOUNDED:
        function = hosted.value_and_gradient(loss, len(start), "float64")
        peer = scipy.optimize.minimize(
            function,
            np.clip(start, low, high),
            jac=True,
            bounds=scipy.optimize.Bounds(low, high),
            options={"maxcor": 10, "gtol": 1e-8, "ftol": 0},
        )
        function = inside_only(function, low, high)
        ours, x = hosted.minimize(
            function,
            start,
            make(tolerance=1e-8),
            limits=(low, high),
            max_iterations=3000,
        )
        assert ours.success, name
        assert ours.loss <= peer.fun + 1e-9 * abs(peer.fun) + 1e-12, name
        gradient = function(x)[1]
        held = ((x == low) & (gradient > 0)) | ((x == high) & (gradient < 0))
        assert ours.gradient_norm == np.abs(gradient * ~held).max() < 1e-5, name
        ratios.append(ours.evaluations / peer.nfev)
    ratio = np.exp(np.log(ratios).mean())
    print(f"{ours.method}: {len(ratios)} problems, ratio {ratio:.3f}")
    assert len(ratios) >= 25
    assert ratio <= 1.1


def regression(columns=8, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(40, columns)), rng.normal(size=40)


def squares(a, y):
    return lambda w: (np.sum((a @ w - y) ** 2), 2 * (a @ w - y) @ a)


@slow
@pytest.mark.parametrize("method", [*KINDS, toe.BFGS, toe.SSBFGS])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_non_negative_least_squares_in_any_units(method, dtype):
    for seed in range(8):
        a, y = regression(seed=seed)
        units = 10 ** np.random.default_rng(seed).uniform(-seed / 2, seed / 2, 8)
        expected, _ = scipy.optimize.nnls(a, y)
        function = inside_only(squares(a / units, y), 0, np.inf)
        result, w = hosted.minimize(function, units, method(), dtype, (0, None))
        assert result.success, result
        np.testing.assert_array_equal(w == 0, expected == 0)
        precision = 1e-3 if dtype == "float32" else 1e-6
        np.testing.assert_allclose(w / units, expected, atol=precision)


@pytest.mark.parametrize("method", [toe.LBFGS, pytest.param(toe.SSBroyden, marks=slow)])
def test_each_kind_of_box_and_start_with_one_optimizer(method):
    (a, y), optimizer, inf = regression(), method(), np.inf
    fixed = np.arange(8) % 3 == 0
    for low, high, start in [
        (-0.05, inf, -0.05),  # One-sided, from the bound.
        (-inf, 0.02, 7),  # From outside.
        (5, 6, 5.5),  # The minimum is in a corner.
        (np.where(fixed, 0.3, -inf), np.where(fixed, 0.3, inf), 0),
        (-9, 9, 0),  # None is active.
    ]:
        low, high, start = np.broadcast_arrays(low, high, start, np.zeros(8))[:3]
        function = inside_only(squares(a, y), low, high)
        result, w = hosted.minimize(function, start, optimizer, limits=(low, high))
        wider = low, np.where(low == high, high + 1e-13, high)
        expected = scipy.optimize.lsq_linear(a, y, wider, method="bvls").x
        assert result.success
        np.testing.assert_allclose(w, expected, atol=1e-8)
    result, w = hosted.minimize(squares(a, y), w, optimizer, limits=(1, 1))
    assert (result.status, result.gradient_norm, set(w)) == ("converged", 0, {1})


@slow
def test_many_bounds_change_in_one_iteration():
    aim = np.random.default_rng(0).normal(size=100_000)
    x = tf.Variable(np.zeros(100_000))

    def loss():
        return tf.reduce_sum((x - aim) ** 2) + tf.reduce_sum((x[1:] - x[:-1]) ** 2)

    result = toe.minimize(
        loss, x, toe.LBFGS(history_size=5, tolerance=1e-8), bounds=[(x, 0, 0.5)]
    )
    assert result.success
    assert result.iterations < 40
    assert min(np.sum(x == 0), np.sum(x == 0.5)) > 10_000


@slow
@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_infinite_slope_on_a_bound(method, dtype):
    def roots(x):  # The first weight's minimum is on its bound, the second's near it.
        return x[0] ** 0.5 - x[1] ** 0.5 + 50 * x[1], [0.5, -0.5] / x**0.5 + [0, 50]

    function = inside_only(roots, 0, np.inf)
    result, x = hosted.minimize(function, [1, 1], method(), dtype, (0, None))
    assert result.success, result
    np.testing.assert_allclose(x, [0, 1e-4], rtol=1e-3)


def linear(optimizer, constraint, mode="graph"):
    start = keras.initializers.Constant(-0.1)
    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer=start, kernel_constraint=constraint
    )
    model = keras.Sequential([keras.Input((8,)), layer])
    model.compile(optimizer, "mse", **compile_options(mode))
    return model


def assert_is_nnls(model):
    expected, found = (
        scipy.optimize.nnls(*regression())[0],
        model.get_weights()[0][:, 0],
    )
    np.testing.assert_allclose(found, expected, atol=1e-7)
    np.testing.assert_array_equal(found == 0, expected == 0)


@slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("method", "mode", "constraint"),
    [
        (toe.LBFGS, "eager", keras.constraints.NonNeg()),
        pytest.param(toe.LBFGS, "xla", toe.Bounds(0), marks=slow),
        pytest.param(toe.BFGS, "graph", toe.Bounds(np.zeros((8, 1)), 9), marks=slow),
    ],
)
def test_constraints_are_bounds_in_model_fit(method, mode, constraint):
    model, data = linear(method(tolerance=1e-8), constraint, mode), regression()
    model.fit(tf.data.Dataset.from_tensors(data).repeat(30), verbose=0, shuffle=False)
    assert model.optimizer.result.success
    assert_is_nnls(model)


@slow
@pytest.mark.usefixtures("float64")
def test_under_a_mirrored_strategy(strategy):
    with strategy.scope():
        driven, stepped = (linear(toe.LBFGS(), toe.Bounds(0)) for _ in range(2))
        plain = linear(toe.SSBroyden(), None)
    toe.fit_full_batch(driven, *regression())
    toe.fit_full_batch(plain, *regression(), bounds=[(plain.weights[0], 0, None)])
    stepped.fit(*regression(), batch_size=40, epochs=30, verbose=0)
    for model in (driven, plain, stepped):
        assert_is_nnls(model)


@slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("method", KINDS)
def test_a_saved_model_keeps_its_bounds_and_resumes_exactly(method, tmp_path):
    whole, first = (linear(method(), toe.Bounds(0, [[None]] * 8)) for _ in range(2))
    expected = toe.fit_full_batch(whole, *regression()).history["loss"]
    toe.fit_full_batch(first, *regression(), max_iterations=3)
    first.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for model in (loaded, pickle.loads(pickle.dumps(first))):
        assert toe.fit_full_batch(model, *regression()).history["loss"] == expected[3:]
        assert_is_nnls(model)


def test_bounds_clip_the_updates_of_any_keras_optimizer():
    x = keras.Variable([0.5, 0.5, 0.5])
    x.constraint = toe.Bounds([0, None, 0.1], 1)
    keras.optimizers.SGD(1.0).apply([tf.constant([2.0, 2.0, -2.0])], [x])
    np.testing.assert_array_equal(x, [0, -1.5, 1])


X, OTHER = tf.Variable([5.0, 6.0]), tf.Variable(1.0)


@pytest.mark.parametrize("optimizer", [toe.LBFGS, toe.IRpropMinus])
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ([(X, 2, 1)], "2 is above 1"),
        ([(X, 0, 1), (X, 2, 3)], "2 is above 1"),
        ([(X, [0, np.nan], 1)], "NaN"),
        ([(X, np.inf, None)], "inf"),
        ([(X, [0, 0, 0], None)], r"shape \(3,\).*broadcast"),
        ([(X, 0, 1), (OTHER, 0, 1)], "not being trained"),
        ([(X, "0", 1)], "must be a number"),
        ((X, 0, 1), "list of"),
        ([(0, 1), (0, 1)], "list of"),
    ],
)
def test_bad_bounds_are_refused_and_move_nothing(optimizer, bounds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        toe.minimize(lambda: tf.reduce_sum(X**2), X, optimizer(), bounds=bounds)
    np.testing.assert_array_equal(X, [5, 6])


def test_a_loss_that_fails_leaves_the_start_outside_the_box():
    with pytest.raises(KeyError):
        toe.minimize(lambda: {}["loss"], X, bounds=[(X, 0, 1)])
    np.testing.assert_array_equal(X, [5, 6])
