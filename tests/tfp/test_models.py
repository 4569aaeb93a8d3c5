"""The TFP solvers on models: tracing, precision and unusual variables."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data
from tests.problem.spies import recordings
from tests.tfp.problems import MODES, START, direct_tfp, rosenbrock
from tf_optim_extras import UsageWarning
from tf_optim_extras.tfp import base as tfp_base

EAGER = MODES["eager"]


def linear_model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])


def least_squares(x, y):
    return np.linalg.lstsq(np.c_[x, np.ones(len(x))].astype(float), y[:, 0])[0]


def mse(model, x, y):
    return tf.reduce_mean((model(x) - y) ** 2)


@pytest.mark.slow
def test_float32_model_is_traced_once_and_never_on_stale_data(monkeypatch):
    model, (x, y), traces = linear_model(), small_data(), recordings(monkeypatch)
    shift = np.zeros_like(y)

    def loss(model, y):
        return mse(model, x, y + shift.copy())

    def check(y):
        solver = toe.LBFGSOptimizer()
        solver.minimize(loss, model, args=(y,))
        assert solver.result.status == "converged"
        expected = least_squares(x, y + shift)
        np.testing.assert_allclose(flat_weights(model), expected, atol=1e-3)

    check(y)
    check(2 * y)
    assert len(traces) == 1
    shift += 1
    check(y)
    assert len(traces) == 2

    solver = toe.LBFGSOptimizer(2)
    solver.register_callback(lambda model, info_dict: shift.fill(2))
    solver.minimize(loss, model, args=(3 * y,))
    assert solver.result.loss == pytest.approx(float(loss(model, 3 * y)), rel=1e-5)


@pytest.mark.slow
def test_inside_a_tf_function_the_result_is_of_the_last_run():
    x, solver = tf.Variable(START, dtype=tf.float64), toe.LBFGSOptimizer(3, **EAGER)

    def loss(x, factor):
        if factor > 0:  # Needs AutoGraph.
            factor = 1 / factor
        return factor * rosenbrock(x), {"first": x[0]}

    @tf.function
    def run(factor):
        return tf.identity(solver.minimize(loss, x, args=(factor,)))

    one, expected = tf.constant(1.0, tf.float64), direct_tfp("lbfgs", 3)
    graph = run.get_concrete_function(one).graph.as_graph_def()
    assert "DynamicStitch" in {node.op for node in graph.node}
    assert solver.result is None

    np.testing.assert_allclose(run(one), expected.position, rtol=1e-9)
    first = solver.result
    assert (first.status, first.iterations) == ("max_iterations", 3)
    assert first.loss == pytest.approx(float(expected.objective_value))
    assert first.evaluations == expected.num_objective_evaluations + 3
    assert first.history["first"][-1] == x.numpy()[0]
    assert len(first.history["loss"]) == 3

    run(one * np.nan)
    assert solver.result.status == "non_finite"
    solver.minimize(rosenbrock, x.assign([1.0, 1.0]))
    assert solver.result.status == "converged"
    x.assign(START)
    run(one)
    assert solver.result == first


@pytest.mark.slow
def test_made_and_run_inside_an_xla_function(float64):
    model, (x, y) = linear_model(), small_data()

    @tf.function(jit_compile=True)
    def run(y):
        toe.BFGSOptimizer(tolerance=1e-12).minimize(mse, model, args=(x, y))

    graph = run.get_concrete_function(y).graph.as_graph_def()
    assert "DynamicStitch" not in {node.op for node in graph.node}
    run(y)
    np.testing.assert_allclose(flat_weights(model), least_squares(x, y), atol=1e-6)


@pytest.mark.parametrize(
    ("budget", "options", "mode", "stitch"),
    [
        (999, {}, "graph", True),
        (1000, {}, "xla", False),
        (1, {"jit_compile": True}, "xla", False),
        (1000, {"jit_compile": False}, "graph", True),
        (1000, {"trace_function": False}, "eager", True),
    ],
)
def test_mode_follows_the_budget(monkeypatch, budget, options, mode, stitch):
    problems = []
    monkeypatch.setattr(tfp_base, "drive", lambda run, *_: problems.append(run.problem))
    toe.LBFGSOptimizer(budget, **options).minimize(rosenbrock, tf.Variable(START))
    assert problems[0].mode == mode
    ops = {
        op.type
        for op in tf.function(problems[0].objective.layout.read)
        .get_concrete_function()
        .graph.get_operations()
    }
    assert ("DynamicStitch" in ops) == stitch


def test_untraceable_loss_steps_down_unless_a_trace_is_demanded():
    def loss(x):
        return (x - 2) ** 2 + 0 * x.numpy()

    x = tf.Variable(0.0)
    with pytest.raises(ValueError, match="trace_function=False"):
        toe.LBFGSOptimizer(trace_function=True).minimize(loss, x)
    assert x.numpy() == 0
    with pytest.warns(UsageWarning, match="eagerly"):
        toe.LBFGSOptimizer().minimize(loss, x)
    assert x.numpy() == pytest.approx(2)


@pytest.mark.slow
def test_auto_steps_down_from_xla_and_warns_at_the_caller():
    def loss(x):
        return (x - tf.numpy_function(lambda: np.float32(2), [], tf.float32)) ** 2

    x = tf.Variable(0.0)
    with pytest.warns(UsageWarning, match="plain graph") as caught:
        toe.BFGSOptimizer(1000).minimize(loss, x)
    assert [w.filename for w in caught if w.category is UsageWarning] == [__file__]
    assert x.numpy() == pytest.approx(2)


@pytest.mark.filterwarnings("ignore:The loss has no gradient")
def test_mixed_dtypes_sparse_gradients_unused_and_frozen_variables():
    def run(watched):
        table, unused = tf.Variable([0.0, 5.0, 0.0]), tf.Variable([7.0])
        scalar, frozen = tf.Variable(0.0, dtype=tf.float64), keras.layers.Dense(1)
        frozen.build((None, 1))
        frozen.set_weights([np.ones((1, 1)), np.ones(1)])
        frozen.trainable = False

        def loss(_):
            rows = frozen(tf.gather(table, [0, 0, 2])[:, None])[:, 0]
            misfit = tf.reduce_sum((rows - [2.0, 3.2, 4.3]) ** 2)
            return tf.cast(misfit, tf.float64) + 3 * (scalar - 0.1) ** 2

        solver = toe.BFGSOptimizer(tolerance=1e-5, **EAGER)
        if watched:
            solver.register_callback(lambda model, info_dict: None)
        solver.minimize(loss, [table, unused, scalar, frozen, table])
        assert solver.result.success
        return np.r_[table, unused, scalar.numpy(), flat_weights(frozen)]

    plain = run(False)
    np.testing.assert_allclose(plain, [1.6, 5, 3.3, 7, 0.1, 1, 1], atol=1e-5)
    np.testing.assert_array_equal(run(True), plain)


def test_legacy_model():
    import tf_keras

    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(1)])
    x, y = small_data()
    toe.LBFGSOptimizer(tolerance=1e-5, **EAGER).minimize(mse, model, args=(x, y))
    np.testing.assert_allclose(flat_weights(model), least_squares(x, y), atol=2e-3)


def test_as_the_optimizer_of_fit_full_batch():
    model, (x, y) = linear_model(), small_data()
    model.compile("sgd", "mse")
    solver = toe.BFGSOptimizer(tolerance=1e-5, **EAGER)
    result = toe.fit_full_batch(model, x, y, optimizer=solver)
    assert (result.method, result.status) == ("BFGSOptimizer", "converged")
    np.testing.assert_allclose(flat_weights(model), least_squares(x, y), atol=2e-3)
