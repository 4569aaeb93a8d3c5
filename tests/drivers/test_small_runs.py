"""A small problem's first iterations run in NumPy, and the rest under XLA."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests.problem.spies import compilations
from tf_optim_extras.drivers import chunks
from tf_optim_extras.problem import traces

METHODS = [toe.LBFGS, toe.BFGS, toe.SSBFGS, toe.SSBroyden]
START = np.resize([-1.2, 1.0], 12)


def valley(x):
    return tf.reduce_sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def run(optimizer, budgets, start=START, high=None, **options):
    x, losses = tf.Variable(start), []
    options["bounds"] = [(x, None, high)]
    for budget in budgets:
        result = toe.minimize(
            lambda: valley(x), x, optimizer, max_iterations=budget, **options
        )
        losses += result.history["loss"]
    return x.numpy(), losses


def in_xla(programs):
    return [p for p in programs if "_XlaMustCompile" in p.function_def.attr]


@pytest.mark.parametrize("make", METHODS)
def test_a_short_run_finds_the_minimum_with_no_loop_traced(make, monkeypatch):
    monkeypatch.setattr(chunks, "_steps", lambda *_: pytest.fail("It was traced."))
    compiled = compilations(monkeypatch)
    x, losses = run(make(), [1000])
    assert losses[-1] == pytest.approx(scipy.optimize.rosen(x), abs=1e-25)
    np.testing.assert_allclose(x, 1, atol=1e-10)
    assert not in_xla(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("high", [None, 0.7])
@pytest.mark.parametrize("make", [toe.LBFGS, toe.SSBroyden])
def test_numpy_takes_the_steps_of_a_graph(make, high, dtype, monkeypatch):
    start = START.astype(dtype)
    found = run(make(), [12], start, high)
    monkeypatch.setattr(traces, "MOST_SMALL", 0)
    expected = run(make(), [12], start, high, jit_compile=False)
    assert found[0].dtype == dtype
    for ours, theirs in zip(found, expected, strict=True):
        rounding = 1e4 * np.finfo(dtype).eps
        np.testing.assert_allclose(ours, theirs, rounding, rounding)


@pytest.mark.slow
@pytest.mark.parametrize("make", [toe.LBFGS, toe.SSBroyden])
def test_a_run_has_the_same_bits_wherever_it_is_cut(make, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "UNCOMPILED", 10)
    loops, compiled = [], chunks.Chunks._compiled
    monkeypatch.setattr(
        chunks.Chunks, "_compiled", lambda *a: loops.append(None) or compiled(*a)
    )
    run(make(), [10])
    assert not loops
    whole = run(make(), [30])
    assert loops
    for budgets in ([9, 21], [10, 20], [11, 19], [9, 1, 0, 1, 19]):
        np.testing.assert_equal(run(make(), budgets), whole)
    np.testing.assert_equal(run(make(), [30], callbacks=[id], report_every=5), whole)

    first, second, path = make(), make(), tmp_path / "run.weights.h5"
    x, y = tf.Variable(START), tf.Variable(0 * START)
    toe.minimize(lambda: valley(x), x, first, max_iterations=10)
    toe.save_state(path, x, first)
    toe.load_state(path, y, second)
    toe.minimize(lambda: valley(y), y, second, max_iterations=20)
    np.testing.assert_array_equal(y, whole[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unknowns", "rows", "jit_compile"),
    [(65, 10, "auto"), (2, 10**6, "auto"), (2, 10, True)],
)
def test_xla_is_used_at_once_if_it_pays_or_is_demanded(
    unknowns, rows, jit_compile, monkeypatch
):
    monkeypatch.setattr(chunks.Chunks, "_in_numpy", lambda *_: pytest.fail("NumPy."))
    x = tf.Variable(np.zeros(unknowns))

    def loss(y):
        return tf.reduce_mean((tf.reduce_sum(x) - y) ** 2)

    options = {"max_iterations": 3, "jit_compile": jit_compile}
    toe.minimize(loss, x, args=(np.full(rows, 2.0),), **options)
    assert np.sum(x) == pytest.approx(2)


def test_an_error_keeps_the_iterations_before_it():
    x, optimizer, calls = tf.Variable(START), toe.LBFGS(), []

    def loss():
        calls.append(x.numpy())
        if len(calls) > 150:
            raise OverflowError
        return valley(x)

    with pytest.raises(OverflowError), pytest.warns(match="eagerly"):
        toe.minimize(loss, x, optimizer)
    assert optimizer.result.iterations > 10
    assert optimizer.result.loss == pytest.approx(scipy.optimize.rosen(x.numpy()))
