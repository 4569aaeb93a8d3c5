"""What the TFP solvers accept and refuse."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tests.tfp.problems import SOLVERS, solve
from tf_optim_extras.tfp import options as tfp_options

ESTIMATE = "initial_inverse_hessian_estimate"


@pytest.fixture(params=list(SOLVERS.values()))
def solver_class(request):
    return request.param


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"max_iterations": -1}, ValueError),
        ({"max_iterations": 2.5}, ValueError),
        ({"max_iterations": None}, TypeError),
        ({"tolerance": -1}, ValueError),
        ({"tolerance": np.nan}, ValueError),
        ({"trace_function": "yes"}, ValueError),
        ({"jit_compile": None}, ValueError),
        ({"verbose": "loud"}, ValueError),
        ({"jit_compile": True, "trace_function": False}, ValueError),
    ],
)
def test_bad_arguments(solver_class, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        solver_class(**arguments)


@pytest.mark.parametrize(
    ("method", "kwargs", "error", "text"),
    [
        ("bfgs", [1], TypeError, "`bfgs_kwargs` must be a dict"),
        ("bfgs", {"num_correction_pairs": 5}, ValueError, "does not take"),
        ("bfgs", {"validate_args": "no"}, TypeError, "True or False"),
        ("bfgs", {ESTIMATE: [1.0, 2.0]}, ValueError, "square"),
        ("bfgs", {ESTIMATE: -np.eye(2)}, ValueError, "positive definite"),
        ("bfgs", {ESTIMATE: [[1, 0.5], [0, 1]]}, ValueError, "symmetric"),
        ("lbfgs", {ESTIMATE: np.eye(2)}, ValueError, "does not take"),
        ("lbfgs", {"x_tol": 1}, ValueError, "'x_tolerance'"),
        ("lbfgs", {"x_tolerance": -1}, ValueError, "x_tolerance"),
        ("lbfgs", {"num_correction_pairs": 0}, ValueError, "at least 1"),
        ("lbfgs", {"stopping_condition": 1}, TypeError, "converged, failed"),
        ("lbfgs", {"initial_position": [0.0]}, ValueError, "model's weights"),
    ],
)
def test_bad_kwargs(method, kwargs, error, text):
    with pytest.raises(error, match=text):
        SOLVERS[method](50, 1e-8, kwargs)


@pytest.mark.parametrize("method", list(SOLVERS))
def test_every_option_of_tfp_is_known_with_its_default(method):
    import tensorflow_probability as tfp

    function = getattr(tfp.optimizer, f"{method}_minimize")
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    argument = f"{method}_kwargs"
    ours = tfp_options.resolve(argument, {}, 1e-8)
    theirs = tfp_options.resolve(argument, defaults, 1e-8)
    differing = {key for key in ours if ours[key] != theirs[key]}
    assert differing == {"x_tolerance", "f_relative_tolerance", "max_iterations"}


def test_ordinary_spellings(solver_class):
    kwargs = {"x_tolerance": tf.constant(0.5), "parallel_iterations": np.int64(2)}
    solver = solver_class(np.int32(7), tf.constant(0.25), kwargs, "AUTO", verbose=2)
    assert (solver.max_iterations, solver.tolerance) == (7, 0.25)
    assert solver.result is None


def fit(model):
    x, y = small_data()
    return tf.reduce_mean((model(x) - y) ** 2)


@pytest.mark.parametrize(
    ("loss", "args", "error", "text"),
    [
        ("mse", (), TypeError, "loss_func"),
        (fit, np.ones(3), TypeError, "args"),
        (lambda model: model(np.ones((4, 3))), (), ValueError, "scalar"),
        (lambda model: tf.constant(1.0), (), ValueError, "none of the variables"),
        (lambda model: 1 / 0, (), ZeroDivisionError, "division"),
    ],
)
def test_bad_loss_leaves_the_weights(solver_class, loss, args, error, text):
    model = small_model()
    before = flat_weights(model)
    with pytest.raises(error, match=text):
        solver_class().minimize(loss, model, args=args)
    np.testing.assert_array_equal(flat_weights(model), before)


def test_bad_models(solver_class):
    frozen = small_model()
    frozen.trainable = False
    bounded = keras.layers.Dense(1, kernel_constraint="non_neg")
    for model, text in [
        (keras.Sequential([keras.layers.Dense(1)]), "not built"),
        (frozen, "no trainable"),
        (keras.Sequential([keras.Input((3,)), bounded]), "constraint"),
    ]:
        with pytest.raises(ValueError, match=text):
            solver_class().minimize(fit, model)


def test_bounds_are_refused_in_favour_of_lbfgs(solver_class):
    x = tf.Variable([1.0, 2.0])
    with pytest.raises(ValueError, match=r"cannot honour bounds.* with `LBFGS`"):
        toe.minimize(lambda: x[0] ** 2, x, solver_class(), bounds=[(x, 1.5, None)])
    assert x.numpy().tolist() == [1, 2]
    model = small_model()
    model.compile(loss="mse")
    model.weights[0].constraint = toe.Bounds(0, 1)
    with pytest.raises(ValueError, match="with `LBFGS`"):
        toe.fit_full_batch(model, *small_data(), optimizer=solver_class())


def test_matrix_is_checked_before_the_loss_is_called():
    def loss(_):
        raise AssertionError

    with pytest.raises(ValueError, match="LBFGSOptimizer"):
        toe.BFGSOptimizer().minimize(loss, tf.Variable(tf.zeros([10**6])))
    x = tf.Variable([1.0, 2.0])
    with pytest.raises(ValueError, match="max_matrix_bytes=15"):
        toe.BFGSOptimizer(max_matrix_bytes=15).minimize(loss, x)
    with pytest.raises(ValueError, match=r"shape \(2, 2\)"):
        toe.BFGSOptimizer(bfgs_kwargs={ESTIMATE: np.eye(3)}).minimize(loss, x)
    with pytest.raises(ValueError, match="max_matrix_bytes"):
        toe.BFGSOptimizer(max_matrix_bytes=0)


def test_bad_callbacks():
    solver, model = toe.LBFGSOptimizer(), small_model()
    for callback in (None, lambda model: None, lambda model, info: None):
        with pytest.raises(TypeError, match="info_dict"):
            solver.register_callback(callback)
    solver.register_callback(lambda model, info_dict: None)
    with pytest.raises(ValueError, match="with callbacks"):
        tf.function(lambda: solver.minimize(fit, model))()


def test_compile_names_the_keras_optimizer(solver_class):
    with pytest.raises(ValueError, match=r"use the Keras optimizer `\S+\.LBFGS\(\)`"):
        small_model().compile(optimizer=solver_class(), loss="mse")


def test_pickle(solver_class):
    solver = solver_class(1, 1e-3, {"x_tolerance": 0}, False)
    x = solve(solver)
    restored = pickle.loads(pickle.dumps(solver))
    assert vars(restored) == vars(solver)
    np.testing.assert_array_equal(solve(restored), x)


@pytest.mark.slow
def test_tfp_is_not_imported_until_a_solver_runs():
    code = (
        "import sys, tf_optim_extras as toe; toe.LBFGSOptimizer(); "
        "assert 'tensorflow_probability' not in sys.modules"
    )
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root)
