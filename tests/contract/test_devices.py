"""The drivers' loops are made of GPU ops, and on a GPU they run there."""

import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.contract.table import OPTIMIZERS, SOLVERS, compiled, each
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import regression, small_data, small_model
from tests.problem.spies import Traced, stop_at_the_first_program
from tf_optim_extras import devices
from tf_optim_extras.problem.graphs import all_nodes


@pytest.mark.slow
@each(OPTIMIZERS + SOLVERS)
def test_the_whole_loop_is_made_of_gpu_ops(entry, monkeypatch):
    stop_at_the_first_program(monkeypatch)
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    optimizer = entry.make(**{"trace_function": True} if entry in SOLVERS else {})
    model = small_model(width=13)
    model.compile(loss="mse")
    with pytest.raises(Traced) as caught:
        toe.fit_full_batch(
            model, *small_data(), optimizer=optimizer, batch_size=20, jit_compile=False
        )
    assert {"While", "MatMul"} <= assert_runs_on_a_gpu(caught.value.args[0])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "others"), [(toe.LBFGS, 0), (toe.SSBroyden, 1)])
def test_the_loops_that_xla_waits_for(method, others, monkeypatch):
    """One over iterations and one over trials. A dense method also folds its matrix."""
    stop_at_the_first_program(monkeypatch)
    model = small_model(width=13)
    with pytest.raises(Traced) as caught:
        toe.minimize(regression(model), model, method(), args=small_data())
    ops = [node.op for node in all_nodes(caught.value.args[0].graph.as_graph_def())]
    assert sum(op.endswith(("While", "If")) for op in ops) == 2 + others


@pytest.mark.parametrize(
    "function",
    [
        tf.strings.as_string,
        lambda x: tf.py_function(abs, [x], x.dtype),
        lambda x: tf.range(20) == tf.cast(x, tf.int32),
        lambda x: tf.while_loop(
            lambda y: y[0] < x,
            lambda y: [tf.dynamic_stitch([tf.range(20)], [y + 1])],
            [tf.zeros([20])],
        ),
    ],
)
def test_the_check_notices_host_ops(function):
    with pytest.raises(AssertionError):
        assert_runs_on_a_gpu(tf.function(function).get_concrete_function(tf.ones([])))


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
@each(OPTIMIZERS)
def test_state_and_work_are_placed_on_the_gpu(entry):
    model = compiled(entry, run_eagerly=False)
    model.optimizer.build(model.trainable_variables)
    gpu_bytes = tf.config.experimental.get_memory_info
    x, y = small_data(100_000)
    tf.config.experimental.reset_memory_stats("GPU:0")
    toe.fit_full_batch(model, x, y, optimizer=model.optimizer, max_iterations=5)
    assert gpu_bytes("GPU:0")["peak"] >= x.nbytes
    assert all("GPU" in v.value.device for v in model.optimizer.variables)
