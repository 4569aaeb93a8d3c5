"""What a GPU needs of the drivers, tested on logical CPUs and by emulation."""

import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, regression, small_data, small_model
from tests.problem import spies
from tf_optim_extras import _internals, devices, tensors
from tf_optim_extras.gauss_newton.algebra import TensorFlowAlgebra

slow = pytest.mark.slow
METHODS = [toe.LBFGS, toe.SSBroyden, toe.IRpropPlus, toe.LevenbergMarquardt]


@pytest.fixture
def problems(monkeypatch):
    """The problems that the drivers have run."""
    return spies.problems(monkeypatch)


@pytest.fixture
def ampere(monkeypatch):
    """Makes TensorFlow report a GPU with TensorFloat-32 switched on."""
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    details = {"compute_capability": (8, 0)}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    yield details
    tf.config.experimental.enable_tensor_float_32_execution(False)


def ten_bits(x):
    """Round as TensorFloat-32 does. The gradient passes through."""
    rounded = tf.bitcast((tf.bitcast(x, tf.int32) + 2**12) // 2**13 * 2**13, tf.float32)
    return x + tf.stop_gradient(rounded - x)


def linear_fit(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(dtype) for shape in ((40, 6), (40, 1)))
    return tf.Variable(np.zeros((6, 1), dtype)), a, b


@slow
@pytest.mark.parametrize("method", METHODS)
def test_state_and_loops_are_on_the_weights_device(method, problems):
    with tf.device("CPU:1"):
        model, optimizer = small_model(), method()
    own = len(optimizer.variables)
    model.compile(optimizer, "mse")
    toe.fit_full_batch(model, *small_data(), max_iterations=3)
    assert len(optimizer.variables) > own
    assert all(v.value.device.endswith("CPU:1") for v in optimizer.variables)
    assert problems[-1].mode == "xla"  # It would warn of variables on other devices.
    twin = small_model()
    twin.compile(method(), "mse")
    toe.fit_full_batch(twin, *small_data(), max_iterations=3)
    np.testing.assert_allclose(flat_weights(model), flat_weights(twin), atol=1e-5)


@pytest.mark.parametrize("deficient", [False, True])
def test_the_triangular_factor_on_a_gpu(deficient):
    matrix = np.random.default_rng(0).normal(size=(30, 7)) * np.logspace(-8, 8, 7)
    if deficient:
        matrix[:, 2], matrix[:, 4] = 0, matrix[:, 3]
    upper = TensorFlowAlgebra().triangle(tf.constant(matrix)).numpy()
    assert np.array_equal(upper, np.triu(upper))
    lengths = np.linalg.norm(matrix, axis=0)
    error = np.abs(upper.T @ upper - matrix.T @ matrix)
    assert (error <= 1e-14 * np.outer(lengths, lengths)).all()


def test_rprops_state_follows_each_variable():
    variables = []
    for place in (1, 0):
        with tf.device(f"CPU:{place}"):
            variables.append(tf.Variable([1.0, 2.0]))
    optimizer = toe.IRpropMinus()
    optimizer.build(variables)
    places = [v.value.device[-1] for v in optimizer.variables if v.shape == (2,)]
    assert places == list("1010")


def test_a_sum_over_replicas_stays_on_the_first_one(strategy, monkeypatch):
    values = strategy.run(lambda: tf.ones([3]))
    extended = type(strategy.extended)
    turned = strategy.extended.worker_devices[::-1]
    monkeypatch.setattr(extended, "worker_devices", turned)
    total = devices.summed(strategy, values)
    assert total.numpy().tolist() == [2, 2, 2]
    assert total.device.endswith("CPU:1")
    assert strategy.reduce("sum", values, None).device.endswith("CPU:0")


@slow
@pytest.mark.parametrize("method", [toe.LBFGS, toe.SSBroyden])
def test_the_engine_has_no_float32_product_on_a_gpu(method, ampere, monkeypatch):
    matmul = tf.matmul

    def checked(a, b, **options):
        assert a.dtype != tf.float32
        return matmul(a, b, **options)

    monkeypatch.setattr(tf, "matmul", checked)
    monkeypatch.setattr(tf.linalg, "matvec", lambda a, b: checked(a, b[:, None])[:, 0])
    w, target = tf.Variable(tf.zeros([37])), tf.range(37.0)
    # This loss has no product, so it needs no warning either.
    result = toe.minimize(
        lambda: tf.reduce_sum((1 + target) * (w - target) ** 2), w, method()
    )
    assert result.status == "converged"
    np.testing.assert_allclose(w, target, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 5, 1), (1, 5, 4), (3, 5, 1), (3, 5, 4)])
def test_products_on_a_gpu_equal_numpys(shape, ampere):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(size, np.float32) for size in (shape[:2], shape[1:]))
    found = tensors.matmul(tf.constant(a), tf.constant(b))
    assert found.dtype == tf.float32
    np.testing.assert_allclose(found, a.astype(float) @ b, atol=1e-6)


@slow
@pytest.mark.parametrize(
    "method", [toe.LBFGS, toe.LevenbergMarquardt, toe.BFGSOptimizer]
)
def test_tf32_gets_one_warning_and_no_claim_of_a_minimum(method, ampere):
    w, a, b = linear_fit("float32")
    with pytest.warns(toe.UsageWarning, match="TensorFloat-32") as caught:
        result = toe.least_squares(
            lambda a, b: ten_bits(a) @ ten_bits(w) - b,
            w,
            method(),
            args=(a, b),
            callbacks=[lambda _: False],
            report_every=2,
        )
    assert len([w for w in caught if w.category is toe.UsageWarning]) == 1
    assert np.abs(w - np.linalg.lstsq(a, b)[0]).max() > 1e-5  # It is no minimum.
    assert result.status == "stalled"
    assert "enable_tensor_float_32_execution(False)" in result.message


@slow
def test_tf32_in_model_fit(ampere):
    _, a, b = linear_fit("float32")
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    model.compile(
        toe.LBFGS(tolerance=0), "mse", steps_per_execution=50, jit_compile=False
    )
    rows = tf.data.Dataset.from_tensors((a, b)).repeat()
    with pytest.warns(toe.UsageWarning, match="TensorFloat-32") as caught:
        model.fit(rows, steps_per_epoch=400, shuffle=False, verbose=0)
    assert len([w for w in caught if w.category is toe.UsageWarning]) == 1
    assert "TensorFloat-32" in model.optimizer.result.message


@slow
@pytest.mark.parametrize(("dtype", "capability"), [("float64", 8), ("float32", 7)])
def test_runs_that_tf32_does_not_reach_are_left_alone(dtype, capability, ampere):
    ampere["compute_capability"] = capability, 5
    w, a, b = linear_fit(dtype)
    assert toe.least_squares(lambda a, b: a @ w - b, w, args=(a, b)).success


@pytest.mark.parametrize("reason", ["determinism", "plug-in", "layer"])
def test_auto_declines_xla_where_keras_does(reason, problems, monkeypatch):
    model = small_model()
    if reason == "layer":
        model.layers[0].supports_jit = False
    elif reason == "plug-in":
        monkeypatch.setattr(devices, "has_xla", lambda: False)
    else:
        monkeypatch.setattr(_internals, "ops_are_deterministic", lambda: True)
    toe.minimize(regression(model), model, args=small_data(), max_iterations=1)
    assert problems[-1].mode == "graph"


@slow
def test_op_determinism_is_noticed():
    code = (
        "import tensorflow as tf; from tf_optim_extras import devices;"
        "assert devices.suits_xla([]);"
        "tf.config.experimental.enable_op_determinism();"
        "assert not devices.suits_xla([])"
    )
    root = pathlib.Path(toe.__file__).parents[1]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root)
