"""A method that the package has never heard of gets all that the drivers offer."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.solver.toy import Toy

A = np.array([[3.0, 1.0], [1.0, 2.0]])
B = np.array([1.0, -4.0])


def quadratic():
    x = tf.Variable([5.0, 5.0], dtype="float64")

    def loss():
        misfit = tf.linalg.matvec(A, x) - B
        return 1 + tf.reduce_sum(misfit**2), {"first": x[0]}

    return loss, x


def test_it_converges_by_the_shared_test_of_a_minimum(mode):
    loss, x = quadratic()
    tf.config.run_functions_eagerly(mode == "eager")
    try:
        result = toe.minimize(loss, x, Toy(), jit_compile=mode == "xla")
    finally:
        tf.config.run_functions_eagerly(False)
    assert (result.method, result.status) == ("Toy", "converged")
    np.testing.assert_allclose(x, np.linalg.solve(A, B), rtol=1e-12)
    assert (result.history["loss"][-1], result.history["first"][-1]) == (1, x[0])


def test_a_wrong_gradient_is_a_stall():
    x = tf.Variable([5.0, 5.0], dtype="float64")

    def loss():
        square = tf.reduce_sum(x * x)
        return tf.stop_gradient(2 * square) - square

    result = toe.minimize(loss, x, Toy(), jit_compile=False)
    assert (result.status, result.loss) == ("stalled", 50)


@pytest.mark.parametrize("through", ["save_state", "pickle", "checkpoint", "callback"])
def test_it_resumes_exactly(through, tmp_path):
    (loss, x), first, second = quadratic(), Toy(), Toy()

    def run(optimizer, iterations, **options):
        options |= {"max_iterations": iterations, "jit_compile": False}
        return toe.minimize(loss, x, optimizer, **options).history["loss"]

    whole = run(Toy(), 12)
    x.assign([5.0, 5.0])
    if through == "callback":
        assert run(first, 12, callbacks=[id], report_every=5) == whole
        return
    assert run(first, 5) == whole[:5]
    if through == "save_state":
        toe.save_state(tmp_path / "run.weights.h5", x, first)
        x.assign([0.0, 0.0])
        toe.load_state(tmp_path / "run.weights.h5", x, second)
    elif through == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        path = tf.train.Checkpoint(optimizer=first).write(tmp_path / "run")
        tf.train.Checkpoint(optimizer=second).read(path)
    assert run(second, 7) == whole[5:]
    assert second.iterations.numpy() == 12
