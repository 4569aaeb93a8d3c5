import _thread
import signal
import sys
import threading
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, regression, small_data, small_model
from tf_optim_extras.drivers.loop import drive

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

    thread = threading.Thread(target=press)
    yield thread.start
    finished.set()
    thread.join()


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 16])
def test_no_check_ever_shows_weights_that_the_run_has_not_accepted(batch_size):
    """So an interrupt in a check, wherever it lands, finds nothing to put back."""
    model, seen = small_model(), []
    kernel = model.layers[0].kernel.value

    def loss(y, p):
        with tf.init_scope():
            seen.append(kernel.numpy())
        return tf.reduce_mean((y - p) ** 2)

    model.compile(loss=loss)
    start = model.get_weights()[0]
    for _ in range(2):  # The second call checks the trace of the first.
        options = {"batch_size": batch_size, "jit_compile": False}
        toe.fit_full_batch(model, *small_data(), max_iterations=0, **options)
    assert len(seen) > 3
    np.testing.assert_array_equal(seen, [start] * len(seen))


@pytest.mark.slow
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


def interrupted(run, hook, counts, moment):
    """Press Ctrl-C at the event `moment` of `hook`, among frames for which `counts`.

    Returns the number of such events before the press, or in all.
    """
    seen = 0

    def notice(frame, *_):
        nonlocal seen
        if not counts(frame):
            return None
        seen += 1
        if seen == moment:
            hook(None)
            signal.raise_signal(signal.SIGINT)
        return notice

    tracer = sys.gettrace()
    try:
        hook(notice)
        run()
    except KeyboardInterrupt:
        pass
    finally:
        hook(None)
        sys.settrace(tracer)
    return seen


@pytest.mark.slow
def test_ctrl_c_on_any_line_of_a_runs_end_leaves_an_accepted_point(request):
    tf.config.run_functions_eagerly(True)
    request.addfinalizer(lambda: tf.config.run_functions_eagerly(False))
    x, sgd = tf.Variable(1.0), keras.optimizers.SGD(1.5)

    def run():
        # The first step ends at 0.25, and the second outside the loss's domain.
        x.assign(1)
        assert toe.minimize(lambda: tf.sqrt(x), x, sgd).status == "non_finite"

    def counts(frame):
        return frame.f_code.co_name in ("run_to", "uninterrupted", "show")

    left = set()
    for moment in range(interrupted(run, sys.settrace, counts, 0)):
        interrupted(run, sys.settrace, counts, moment + 1)
        left.add(float(x))
    assert left == {1, 0.25}
