"""One trace of a small and plain function serves data of any length."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests.problem.spies import compilations, problems
from tf_optim_extras.problem import fingerprints, programs


def points(count, seed=0):
    x = np.linspace(0, 3, count)
    return x, 2 * np.exp(-1.3 * x) + np.random.default_rng(seed).normal(0, 0.05, count)


def decay(p):
    return lambda x, y: p[0] * tf.exp(-p[1] * x) - y


@pytest.mark.parametrize("fixed_loss", [False, True])
def test_a_new_length_is_fitted_with_no_new_graph(fixed_loss, monkeypatch):
    p = tf.Variable([1.0, 1.0], dtype="float64")
    misfit = decay(p)
    for count in (50, 7, 2000):
        p.assign([1.0, 1.0])
        data = points(count)
        assert toe.least_squares(misfit, p, args=data, fixed_loss=fixed_loss).success
        values, matrix = scipy.optimize.curve_fit(
            lambda x, a, b: a * np.exp(-b * x), *data, xtol=1e-15, ftol=1e-15
        )
        np.testing.assert_allclose(p, values, rtol=1e-7)
        if not fixed_loss:
            errors = toe.covariance(misfit, p, kind="residuals", args=data)
            np.testing.assert_allclose(errors.matrix, matrix, rtol=1e-5)
        monkeypatch.setattr(programs, "trace", lambda *_: pytest.fail("It traced."))
        monkeypatch.setattr(fingerprints, "take", lambda *_: pytest.fail("Recorded."))


LENGTHS = {
    "len": len,
    "shape": lambda y: y.shape[0],
    "dynamic": lambda y: tf.cast(tf.size(y), y.dtype),
    "with a default": lambda y: y.shape[0] or 1,
    "compared": lambda y: 5 if y.shape[0] == 5 else 9 if y.shape[0] == 9 else 3,
}


@pytest.mark.parametrize("fixed_loss", [False, True])
@pytest.mark.parametrize("way", LENGTHS)
def test_a_function_may_read_the_length(way, fixed_loss):
    w = tf.Variable(0.0, dtype="float64")

    def loss(y):
        return (w * LENGTHS[way](y) - tf.reduce_sum(y)) ** 2

    for count in (3, 5, 9, 3):
        y = np.arange(count) ** 2.0
        toe.minimize(loss, w, args=(y,), fixed_loss=fixed_loss)
        assert float(w) == pytest.approx(y.mean())


def test_the_bits_do_not_depend_on_earlier_fits(monkeypatch):
    used, p = problems(monkeypatch), tf.Variable([1.0, 1.0], dtype="float64")

    def fit(misfit, count):
        p.assign([1.0, 1.0])
        toe.least_squares(misfit, p, args=points(count))
        return p.numpy().tolist(), used[-1].trace.any_length

    reused = decay(p)
    for count in (30, 40, 10**5, 50):
        assert fit(reused, count) == fit(decay(p), count)
        assert used[-1].trace.any_length == (count < 10**5)


def test_mistakes_are_refused_at_a_new_length_too():
    p = tf.Variable([1.0, 1.0], dtype="float64")
    misfit, (x, y) = decay(p), points(20)
    toe.least_squares(misfit, p, args=(x, y))
    fitted = p.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[20\] vs. \[19\]"):
        toe.least_squares(misfit, p, args=(x, y[1:]), fixed_loss=True)
    np.testing.assert_array_equal(p, fitted)
    toe.least_squares(misfit, p, args=(x[:4, None], y))  # Pairs of unequal sets.
    with pytest.raises(ValueError, match="20 × 20 pairs"):
        toe.least_squares(misfit, p, args=(x[:, None], y))


def test_an_array_that_changes_in_place_is_seen():
    w, y = tf.Variable(0.0, dtype="float64"), np.ones(64)

    def misfit(x):
        return w * x - y

    for value in (1.0, 1.0 + 1e-12, 3.0):
        y[:] = value
        toe.least_squares(misfit, w, args=(np.ones(64),))
        assert float(w) == pytest.approx(value, rel=1e-14, abs=0)


def test_a_tensor_that_is_both_passed_and_held_is_told_apart():
    w, held = tf.Variable(0.0), []

    def misfit(y):
        return w - y - held[-1]

    for value in (1.0, 2.0):
        held.append(tf.fill([5], value))
        toe.least_squares(misfit, w, args=(held[-1],))
        assert float(w) == pytest.approx(2 * value)


def test_a_new_term_that_is_zero_at_the_start_is_seen():
    p, has_slope = tf.Variable([0.0, 0.0], dtype="float64"), []

    def misfit(x):
        return p[0] + p[1] * x * len(has_slope) - (1 + 2 * x)

    toe.least_squares(misfit, p, args=(np.linspace(-1, 1, 9),))
    has_slope.append(True)
    assert toe.least_squares(misfit, p, args=(np.linspace(-1, 1, 9),)).success
    np.testing.assert_allclose(p, [1, 2])


@pytest.mark.parametrize(
    "stop", [tf.stop_gradient, tf.custom_gradient(lambda w: (w, tf.zeros_like))]
)
def test_a_gradient_that_is_stopped_later_is_seen(stop):
    w, wrap = tf.Variable(1.0), [tf.identity]

    def loss(y):
        return tf.reduce_sum(w * y + wrap[0](w + 0) * y)

    for gradient in (6, 3):
        result = toe.minimize(loss, w, args=(tf.ones(3),), max_iterations=0)
        assert result.gradient_norm == gradient
        wrap[0] = stop


def test_new_closures_share_their_programs(monkeypatch):
    for seed in range(4):
        compiled = compilations(monkeypatch) if seed == 2 else None
        p, (x, y) = tf.Variable([1.0, 1.0], dtype="float64"), points(31, seed)
        toe.least_squares(lambda p=p, x=x, y=y: decay(p)(x, y), p)
        best = scipy.optimize.curve_fit(lambda x, a, b: a * np.exp(-b * x), x, y)[0]
        np.testing.assert_allclose(p, best, rtol=1e-5)
        assert not compiled
