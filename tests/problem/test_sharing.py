"""Shared graphs compute what their traces do, and are equal only where those are."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.problem.spies import compilations, problems
from tf_optim_extras.problem import programs

X = np.array([[1.0, -2.0], [3.0, 4.0]], "float32")
LARGE = 2**17


@pytest.fixture(autouse=True)
def _no_earlier_graphs(monkeypatch):
    monkeypatch.setattr(programs, "CACHE", programs.Cache(16))


def shared(function):
    traced = tf.function(lambda x: [function(x)], autograph=False)
    return programs.share(traced.get_concrete_function(tf.TensorSpec(X.shape)))


def run(closure, jit_compile=False):
    program = programs.Program(
        lambda f, x: f(x), [closure, tf.constant(X)], xla=jit_compile
    )
    return program()[0].numpy()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_variables_are_inputs_and_names_do_not_count(jit_compile):
    first, second = tf.Variable(2.0, name="first"), tf.Variable(5.0, name="second")
    a = shared(lambda x: tf.multiply(x, first, name="one"))
    b = shared(lambda x: tf.multiply(x, second, name="two"))
    assert a.kernel is b.kernel
    second.assign(7.0)
    np.testing.assert_array_equal(run(a, jit_compile), 2 * X)
    np.testing.assert_array_equal(run(b, jit_compile), 7 * X)


def test_a_constant_becomes_an_input_once_it_is_seen_to_vary():
    closures = [shared(lambda x, k=k: x * k + 1.0) for k in (2.0, 3.0, 4.0, 2.0)]
    assert [len(closure.inputs) for closure in closures] == [0, 1, 1, 0]
    assert closures[1].kernel is closures[2].kernel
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
    assert shared(branch(3.0)).kernel is closures[-1].kernel


def test_a_large_constant_is_an_input_from_the_start():
    data = np.arange(LARGE, dtype="float32")
    closure = shared(lambda x: x * tf.reduce_max(data))
    assert closure.kernel._graph.ByteSize() < 2000
    np.testing.assert_array_equal(run(closure), X * (LARGE - 1))


@pytest.mark.slow
def test_a_large_constant_in_an_inner_function_dies_with_the_loss(monkeypatch):
    used = problems(monkeypatch)
    w, data = tf.Variable(0.0), np.linspace(0, 1, LARGE, dtype="float32")
    loss = tf.function(lambda: tf.reduce_mean((w - data) ** 2))
    toe.minimize(loss, w, jit_compile=False)
    assert float(w) == pytest.approx(0.5, abs=1e-3)
    graph = weakref.ref(used.pop().loss.closure.kernel)
    del loss
    gc.collect()
    assert graph() is None


def test_the_oldest_graph_is_dropped(monkeypatch):
    monkeypatch.setattr(programs, "CACHE", programs.Cache(2))
    sine, cosine = shared(tf.sin).kernel, shared(tf.cos).kernel
    shared(tf.sin), shared(tf.exp)
    assert shared(tf.sin).kernel is sine
    assert shared(tf.cos).kernel is not cosine


def doubled(x, factor, *_):
    return 2 * x * factor


def test_a_program_is_traced_again_only_for_another_pattern(monkeypatch):
    traced = compilations(monkeypatch)

    def call(*args):
        return programs.Program(doubled, args)().numpy().tolist(), len(traced)

    one, two = tf.ones([1], tf.float64), tf.ones([2], tf.float64)
    assert call(one, 1.5) == ([3], 1)
    assert call(3 * one, 0.1) == ([6 * 0.1], 1)  # Floats are inputs, in float64.
    assert call(two, 1.5) == ([3, 3], 2)
    assert call(one, 2) == ([4], 3)
    assert call(one, 3) == ([6], 4)
    assert call(one, 1.5) == ([3], 4)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    try:
        assert call(one, 1.5) == ([3], 5)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(False)


def test_a_variable_may_stand_twice_in_a_program_under_xla():
    def add_and_read(first, second):
        first.assign_add(1.0)
        return second + 0

    v, w = tf.Variable(1.0), tf.Variable(5.0)
    assert programs.Program(add_and_read, [v, v], xla=True, insist=True)() == 2
    assert programs.Program(add_and_read, [v, w], xla=True, insist=True)() == 5


def test_mirrored_variables_are_never_taken_for_each_other(strategy):
    def add(variable):
        return variable.assign_add(1.0) + 0

    with strategy.scope():
        v, w = tf.Variable(1.0), tf.Variable(5.0)
    for variable in (v, w, w):
        programs.Program(add, [variable])()
    assert (v.numpy(), w.numpy()) == (2, 7)


def test_what_xla_refuses_runs_as_a_graph_unless_it_is_insisted_on():
    def in_python(x):
        return tf.numpy_function(np.negative, [x], x.dtype)

    program = programs.Program(in_python, [2.0], xla=True)
    assert (program(), program()) == (-2, -2)
    assert "PyFunc" in program.refusal
    with pytest.raises(tf.errors.InvalidArgumentError):
        programs.Program(in_python, [2.0], xla=True, insist=True)()
