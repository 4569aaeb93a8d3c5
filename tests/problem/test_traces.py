"""A cached trace is used exactly as long as the loss is unchanged."""

import gc
import random
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.problem.spies import recordings
from tf_optim_extras import UsageWarning
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.variables import Layout


def problem_of(loss, w, *args, **options):
    return Problem(Objective(loss, Layout([w]), args), False, **options)


def gradient(problem):
    return problem.evaluate(problem.layout.read().numpy()).gradient


def scaled_backwards(w, factor):
    return tf.custom_gradient(lambda w: (w + 0, lambda g: g * factor))(w + 0)


def in_a_branch(w, factor):
    return tf.cond(w > 0, lambda: w * factor, lambda: w + 0)


def in_a_loop(w, factor):
    return tf.while_loop(lambda i, _: i < 1, lambda i, v: (i + 1, v * factor), (0, w))[
        1
    ]


def needing_autograph(w, factor):
    if w > 0:
        return w * factor
    return w + 0


def through_python(w, factor):
    return w * tf.ensure_shape(tf.numpy_function(factor, [], tf.float32), [])


#: How a loss with the gradient k is written, and how k is held.
LOSSES = {
    "number": (lambda w, k: 1e12 + w * k, float),
    "array": (lambda w, k: w * k[7], lambda k: np.full(300, k, "float32")),
    "tensor": (lambda w, k: w * k[7], lambda k: tf.fill([300], k)),
    "variable": (lambda w, k: w * k, tf.Variable),
    "op": (lambda w, k: k(w, w * 0.25), {0.75: tf.subtract, 1.25: tf.add}.get),
    "branch": (in_a_branch, float),
    "loop": (in_a_loop, float),
    "autograph": (needing_autograph, float),
    "function": (lambda w, k: k(w), lambda k: tf.function(lambda w: w * k)),
    "custom gradient": (scaled_backwards, float),
    "Python function": (through_python, lambda k: lambda: np.float32(k)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
def test_a_trace_is_kept_until_anything_in_the_loss_changes(kind):
    formula, hold = LOSSES[kind]
    w, held = tf.Variable(1.0), [hold(0.75)]

    def loss():
        return formula(w, held[0])

    first, second = problem_of(loss, w), problem_of(loss, w)
    assert second.trace is first.trace
    assert (second.mode, gradient(second)) == ("graph", 0.75)
    held[0] = hold(1.25)
    second.refresh()
    assert gradient(second) == 1.25


@pytest.mark.slow
def test_a_change_far_below_the_rounding_of_the_loss_is_seen():
    large, small, goal = tf.Variable(1.0), tf.Variable(0.0), []

    def loss():
        return (large - 1e6) ** 2 + (small - goal[-1]) ** 2

    for value in (1.0, 2.0):
        goal.append(value)
        toe.minimize(loss, [large, small], jit_compile=False)
    assert float(small) == pytest.approx(2, abs=0.05)


def test_an_equal_tensor_keeps_the_trace_and_a_renamed_term_does_not():
    w, now = tf.Variable(1.0), {"name": "a", "data": tf.ones(300)}

    def loss():
        return w * now["data"][0], {now["name"]: w + 0}

    first = problem_of(loss, w).trace
    now["data"] = tf.ones(300)
    assert problem_of(loss, w).trace is first
    now["name"] = "b"
    assert problem_of(loss, w).info.term_names == ("b",)


def test_a_check_neither_evaluates_nor_writes(monkeypatch):
    w = tf.Variable(1.0)
    problem = problem_of(lambda: w * w, w)
    monkeypatch.setattr(Layout, "write", lambda *_: pytest.fail("It wrote."))
    before = problem.checks
    problem.refresh()
    assert problem.checks == before


def test_fixed_loss_runs_no_python_but_takes_new_args(monkeypatch):
    w, calls, recorded = tf.Variable(1.0), [], recordings(monkeypatch)

    def loss(k):
        calls.append(None)
        return w * k

    problem_of(loss, w, 2.0, fixed_loss=True)
    calls.clear()
    problem = problem_of(loss, w, 3.0, fixed_loss=True)
    problem.refresh()
    assert (calls, gradient(problem)) == ([], 3)
    problem_of(loss, w, 3.0)  # Nothing is known of that trace, so it is not trusted.
    assert len(recorded) == 2


@pytest.mark.parametrize("source", ["generator", "global", "python", "tensors"])
def test_a_loss_that_draws_random_numbers_draws_anew_at_each_step(source):
    rng, w = np.random.default_rng(0), tf.Variable(0.0)
    tensors = [tf.fill([200], float(i)) for i in range(100)]
    draw = {
        "generator": rng.random,
        "global": np.random.rand,
        "python": random.random,
        "tensors": lambda: tensors[rng.integers(100)][0],
    }[source]

    def loss():
        return 0 * w + draw()

    with pytest.warns(UsageWarning, match="eagerly.*random"):
        result = toe.minimize(loss, w, keras.optimizers.SGD(), max_iterations=8)
    assert len(set(result.history["loss"])) > 5
    with pytest.raises(ValueError, match="random"):
        toe.minimize(loss, w, jit_compile=True)


@pytest.mark.filterwarnings("ignore:The loss runs eagerly")
@pytest.mark.parametrize("fixed_loss", [False, True])
def test_a_trace_that_fails_inside_map_fn_leaves_strategies_usable(
    strategy, fixed_loss
):
    with strategy.scope():
        before = tf.Variable(1.0)
    w = tf.Variable([0.0, 2.0])

    def loss():
        return tf.reduce_sum(tf.map_fn(lambda v: (v - 1) ** 2 + 0 * v.numpy(), 1 * w))

    assert toe.minimize(loss, w, fixed_loss=fixed_loss).success
    with strategy.scope():
        assert type(tf.Variable(1.0)) is type(before)


def test_variables_without_a_gradient_are_named_when_they_lose_it():
    a, b = tf.Variable(1.0, name="a"), keras.Variable([1.0, 2.0], name="log_sigma")
    using = [True]

    def loss():
        return a * a + (tf.reduce_sum(b) if using else 0.0)

    problem = Problem(Objective(loss, Layout([a, b]), ()), False)
    using.clear()
    with pytest.warns(UsageWarning, match=r"to 'log_sigma' of shape \(2,\), which"):
        problem.refresh()
    problem.refresh()  # Warnings are errors, so this shows that it is said once.


def test_a_variable_in_a_branch_not_yet_taken_is_trained():
    a, b = tf.Variable(0.0), tf.Variable(0.0)

    def loss():
        return (a - 2) ** 2 + tf.cond(a > 1, lambda: (b - 3) ** 2, lambda: 9.0)

    sgd = keras.optimizers.SGD(0.25)
    toe.minimize(loss, [a, b], sgd, max_iterations=30, jit_compile=False)
    assert float(b) == pytest.approx(3)


@pytest.mark.slow
def test_a_bad_index_in_new_args_is_an_error_under_xla():
    table = tf.Variable([1.0, 2.0])

    def loss(rows):
        return tf.reduce_sum(tf.gather(table, rows) ** 2)

    toe.minimize(loss, table, args=(np.array([0, 1]),), max_iterations=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        toe.minimize(loss, table, args=(np.array([0, 2]),))
    np.testing.assert_array_equal(table, [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("fixed_loss", [False, True])
def test_a_bad_index_from_a_callback_is_an_error_under_xla(fixed_loss):
    table, rows = tf.Variable([1.0, 2.0]), tf.Variable([0, 1])

    def spoil(_):
        rows.assign([0, 2])

    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        toe.minimize(
            lambda: tf.reduce_sum(tf.gather(table, rows) ** 4),
            table,
            callbacks=[spoil],
            report_every=1,
            fixed_loss=fixed_loss,
        )


@pytest.mark.slow
def test_masked_entries_in_args_are_refused():
    w = tf.Variable(0.0)

    def run(data):
        def loss(part):
            return tf.reduce_mean((w - part["y"]) ** 2)

        toe.minimize(loss, w, args=({"y": data},), jit_compile=False)

    with pytest.raises(ValueError, match="1 masked entries"):
        run(np.ma.masked_invalid([1.0, np.nan]))
    run(np.ma.masked_invalid([1.0, 2.0]))
    assert float(w) == pytest.approx(1.5)


@pytest.mark.slow
def test_a_trace_dies_with_its_loss_and_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(programs, "CACHE", programs.Cache(4))  # One is their graph.
    w = tf.Variable(1.0)
    losses = [lambda: w * w for _ in range(4)]
    kept = [weakref.ref(problem_of(loss, w).trace) for loss in losses]
    gc.collect()
    assert [trace() is None for trace in kept[:2]] == [True, False]
    losses.clear()
    gc.collect()
    assert all(trace() is None for trace in kept)


@pytest.mark.slow
def test_checks_leave_no_graphs_behind_and_spare_the_users_functions():
    w, graphs = tf.Variable(1.0, dtype="float64"), []
    inner = tf.function(lambda: scaled_backwards(w, 3.0))

    def loss():
        if tf.inside_function():
            graphs.append(weakref.ref(tf.compat.v1.get_default_graph()))
        branch = tf.cond(w > 0, lambda: scaled_backwards(w, 4.0), lambda: w + 0)
        return scaled_backwards(w, 2.0) + branch + inner()

    problem = problem_of(loss, w)
    graphs.clear()
    problem.refresh()
    gc.collect()
    assert [graph() for graph in graphs] == [None]
    assert gradient(problem) == 9
    assert gradient(problem_of(lambda: inner(), w)) == 3


def test_tensorflows_own_custom_gradients_need_no_backward_pass_in_a_check():
    w = tf.Variable(1.0, dtype="float64")
    problem = problem_of(lambda: tf.nn.silu(tf.tanh(w)), w)
    assert not problem.trace.fingerprint.with_gradient


def test_a_loss_that_can_be_traced_is_never_differentiated_eagerly():
    """An eager gradient sets the peak of memory, which TensorFlow then keeps."""
    w, modes = tf.Variable(1.0), []

    def backwards(upstream):
        modes.append(tf.executing_eagerly())
        return upstream

    problem_of(lambda: tf.custom_gradient(lambda w: (w + 0, backwards))(w + 0), w)
    assert set(modes) == {False}


def test_a_call_with_a_cached_trace_copies_its_arrays_once(monkeypatch):
    w, data, copies = tf.Variable(1.0), np.ones(5, "float32"), []
    convert = tf.convert_to_tensor

    def loss(data):
        return w * tf.reduce_sum(data)

    def spy(value, *args, **kwargs):
        copies.append(value is data)
        return convert(value, *args, **kwargs)

    problem_of(loss, w, data)
    monkeypatch.setattr(tf, "convert_to_tensor", spy)
    assert gradient(problem_of(loss, w, data)) == 5
    assert sum(copies) == 1
