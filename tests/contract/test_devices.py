"""The drivers' loops are made of GPU ops, and on a GPU they run there."""

import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.contract.table import OPTIMIZERS, SOLVERS, compiled, each
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import small_data, small_model
from tf_optim_extras.full_batch import problem


class Traced(Exception):
    """Carries a loop's graph out of the driver, before it is run."""


@each(OPTIMIZERS + SOLVERS)
def test_the_whole_loop_is_made_of_gpu_ops(entry, monkeypatch):
    def trace(self, loop, fixed, args):
        raise Traced(problem._program(loop, fixed, False).get_concrete_function(*args))

    monkeypatch.setattr(problem.Problem, "_run", trace)
    optimizer = entry.make(**{"trace_function": True} if entry in SOLVERS else {})
    model = small_model(width=13)
    model.compile(loss="mse")
    with pytest.raises(Traced) as caught:
        toe.fit_full_batch(
            model, *small_data(), optimizer=optimizer, batch_size=20, jit_compile=False
        )
    assert {"While", "MatMul"} <= assert_runs_on_a_gpu(caught.value.args[0])


@pytest.mark.parametrize(
    "function", [tf.strings.as_string, lambda x: tf.py_function(abs, [x], x.dtype)]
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
