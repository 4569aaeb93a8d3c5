"""Blueprints compute what their traces do, and are equal only where those are."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tf_optim_extras.full_batch.tracing import sharing
from tf_optim_extras.full_batch.tracing.problem import Problem

X = np.array([[1.0, -2.0], [3.0, 4.0]], "float32")
LARGE = 2**17


@pytest.fixture(autouse=True)
def _no_earlier_blueprints(monkeypatch):
    monkeypatch.setattr(sharing, "_blueprints", type(sharing._blueprints)())


def shared(function):
    traced = tf.function(lambda x: [function(x)], autograph=False)
    return sharing.share(traced.get_concrete_function(tf.TensorSpec(X.shape)))


def run(closure, jit_compile=False):
    call = tf.function(
        lambda x, inputs: closure.function([x], inputs), jit_compile=jit_compile
    )
    return call(tf.constant(X), closure.inputs)[0].numpy()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_variables_are_inputs_and_names_do_not_count(jit_compile):
    first, second = tf.Variable(2.0, name="first"), tf.Variable(5.0, name="second")
    a = shared(lambda x: tf.multiply(x, first, name="one"))
    b = shared(lambda x: tf.multiply(x, second, name="two"))
    assert a.function is b.function
    second.assign(7.0)
    np.testing.assert_array_equal(run(a, jit_compile), 2 * X)
    np.testing.assert_array_equal(run(b, jit_compile), 7 * X)


def test_a_constant_becomes_an_input_once_it_is_seen_to_vary():
    closures = [shared(lambda x, k=k: x * k + 1.0) for k in (2.0, 3.0, 4.0, 2.0)]
    assert [len(closure.inputs) for closure in closures] == [0, 1, 1, 0]
    assert closures[1].function is closures[2].function
    for closure, k in zip(closures, (2, 3, 4, 2), strict=True):
        np.testing.assert_array_equal(run(closure), k * X + 1)


@pytest.mark.slow
def test_graphs_that_compute_different_things_are_not_confused():
    def branch(k):
        return lambda x: tf.cond(x[0, 0] > 0, lambda: x * k, lambda: x)

    cases = [
        (lambda x: tf.reduce_sum(x, 0), X.sum(0)),
        (lambda x: tf.reduce_sum(x, 1), X.sum(1)),
        (lambda x: tf.matmul(x, x), X @ X),
        (lambda x: tf.matmul(x, x, transpose_a=True), X.T @ X),
        (lambda x: x - tf.abs(x), X - abs(X)),
        (lambda x: tf.abs(x) - x, abs(X) - X),
        (lambda x: tf.unstack(x)[0], X[0]),
        (lambda x: tf.unstack(x)[1], X[1]),
        (branch(2.0), 2 * X),
        (branch(3.0), 3 * X),
    ]
    closures = [shared(function) for function, _ in cases]
    gc.collect()  # The branches must outlive their traces.
    for closure, (_, expected) in zip(closures, cases, strict=True):
        np.testing.assert_array_equal(run(closure), expected)
    assert shared(branch(3.0)).function is closures[-1].function


def test_a_large_constant_is_an_input_from_the_start():
    data = np.arange(LARGE, dtype="float32")
    closure = shared(lambda x: x * tf.reduce_max(data))
    assert closure.function._graph.ByteSize() < 2000
    np.testing.assert_array_equal(run(closure), X * (LARGE - 1))


@pytest.mark.slow
def test_a_large_constant_in_an_inner_function_dies_with_the_loss(monkeypatch):
    used, run_loop = [], Problem._run

    def spy(problem, *args):
        used.append(weakref.ref(problem.evaluator.function))
        return run_loop(problem, *args)

    monkeypatch.setattr(Problem, "_run", spy)
    w, data = tf.Variable(0.0), np.linspace(0, 1, LARGE, dtype="float32")
    loss = tf.function(lambda: tf.reduce_mean((w - data) ** 2))
    toe.minimize(loss, w, jit_compile=False)
    assert float(w) == pytest.approx(0.5, abs=1e-3)
    del loss
    gc.collect()
    assert [blueprint() for blueprint in used] == [None] * max(len(used), 1)


def test_the_oldest_blueprint_is_dropped(monkeypatch):
    monkeypatch.setattr(sharing, "_CAPACITY", 2)
    sine, cosine = shared(tf.sin).function, shared(tf.cos).function
    shared(tf.sin), shared(tf.exp)
    assert shared(tf.sin).function is sine
    assert shared(tf.cos).function is not cosine
