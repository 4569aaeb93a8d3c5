"""A run changes no setting of the process, and its counts do not follow the clock."""

import itertools
import time

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
import threadpoolctl

import tf_optim_extras as toe

pytestmark = pytest.mark.slow


def test_a_constraint_sees_the_users_epsilon():
    seen = set()

    class Watched(keras.constraints.MaxNorm):
        def __call__(self, w):
            seen.add(keras.config.epsilon())
            return super().__call__(w)

    w = keras.Variable([0.1, 0.2], dtype="float64")
    w.constraint = Watched(1.0)
    result = toe.minimize(
        lambda: tf.reduce_sum((w - np.array([3.0, 4.0])) ** 2), w, toe.IRpropMinus()
    )
    assert result.success
    np.testing.assert_allclose(w.numpy(), [0.6, 0.8], atol=1e-6)
    assert seen == {keras.config.epsilon()}


def test_blas_keeps_its_threads_even_during_a_product(monkeypatch):
    def threads():
        return tuple(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

    def watched(*args, **keywords):
        seen.add(threads())
        return product(*args, **keywords)

    seen, product = set(), scipy.linalg.blas.dsyrk
    monkeypatch.setattr(scipy.linalg.blas, "dsyrk", watched)
    w, a = tf.Variable(np.zeros(80)), np.random.default_rng(0).normal(size=(200, 80))
    with threadpoolctl.threadpool_limits(2, "blas"):
        options = {"args": (a,), "max_iterations": 2, "jit_compile": False}
        toe.least_squares(lambda a: tf.linalg.matvec(a, w) - 1, w, **options)
        assert seen == {threads()}


def test_a_slow_and_a_fast_machine_give_one_result(monkeypatch):
    x = tf.Variable([-1.2, 1.0], dtype="float64")

    def loss():
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + 1

    def run(seconds):
        x.assign([-1.2, 1.0])
        clock = itertools.count(time.perf_counter(), seconds)
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: next(clock))
            return toe.minimize(loss, x, jit_compile=False)

    run(1.0)  # It traces, which takes an evaluation.
    assert run(10.0) == run(1e-6)
