import _thread
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, regression, small_data, small_model
from tf_optim_extras.full_batch.driver import drive

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def ctrl_c():
    """Press Ctrl-C once the main thread has entered the driver."""
    finished = threading.Event()

    def press():
        # Not earlier: a bare `except` in Keras's eager call can swallow it.
        while not finished.wait(0.3):
            frame = sys._current_frames()[threading.main_thread().ident]
            if any(f.f_code is drive.__code__ for f, _ in traceback.walk_stack(frame)):
                _thread.interrupt_main()
                return

    # A shell's background job starts with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=press)
    yield thread.start
    finished.set()
    thread.join()
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_leaves_a_point_that_a_later_call_continues_from(ctrl_c):
    model, optimizer = small_model(width=20), toe.LBFGS(tolerance=0)
    arguments = regression(model), model, optimizer
    toe.minimize(*arguments, args=small_data(1000), max_iterations=1)
    ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        toe.minimize(*arguments, args=small_data(1000), max_iterations=10**5)
    toe.minimize(*arguments, args=small_data(1000), max_iterations=5)
    unbroken = small_model(width=20)
    toe.minimize(
        regression(unbroken),
        unbroken,
        toe.LBFGS(tolerance=0),
        args=small_data(1000),
        max_iterations=optimizer.result.iterations,
    )
    np.testing.assert_array_equal(flat_weights(model), flat_weights(unbroken))


def test_no_numpy_ufunc_is_given_a_tensor(monkeypatch):
    """NumPy crashes if Ctrl-C lands in its lookup of a tensor's `__array_wrap__`."""
    callers, look_up = set(), tf.Tensor.__getattr__

    def spy(tensor, name):
        if name == "__array_wrap__":
            frame = sys._getframe(1)
            callers.add((frame.f_globals["__name__"], frame.f_lineno))
        return look_up(tensor, name)

    monkeypatch.setattr(tf.Tensor, "__getattr__", spy)
    np.isfinite(tf.ones([]))
    assert callers, "The spy sees nothing."

    model, (x, y) = small_model(), small_data()
    loss, solver = regression(model), toe.LBFGSOptimizer(max_iterations=2)
    model.compile(toe.LBFGS(), "mse")
    for _ in range(2):  # The second round checks the traces of the first.
        toe.minimize(loss, model, args=(x, y), max_iterations=2)
        toe.fit_full_batch(model, x, y, batch_size=len(x) // 2, max_iterations=2)
        solver.minimize(lambda model: loss(x, y), model)
    assert not [at for at in callers if at[0].startswith("tf_optim_extras")]
