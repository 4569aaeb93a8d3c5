"""The curvature models against the textbook's formulas in plain NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import in_mode
from tf_optim_extras.quasi_newton import dense
from tf_optim_extras.quasi_newton.curvature import Pair
from tf_optim_extras.quasi_newton.limited_memory import LimitedMemory


def bfgs_update(h, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ h @ left.T + np.outer(s, s) / (s @ y)


def broyden_update(h_matrix, s, y, rule):
    hy, ys = h_matrix @ y, y @ s
    h, b = y @ hy / ys, s @ np.linalg.solve(h_matrix, s) / ys
    a, phi, tau = b * h - 1, 1.0, 1.0
    if rule is not dense.bfgs:
        tau = min(1, 1 / b)
    if rule is dense.scaled_broyden and len(s) > 1:
        rho = min(1, h * (1 - np.sqrt(abs(a) / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        phi, q = (1 - theta) / sigma, abs(sigma) ** (1 / (1 - len(s)))
        tau = min(tau * q, sigma) if theta <= 0 else tau * min(q, 1 / theta)
    v = s / ys - hy / (y @ hy)
    bracket = h_matrix - np.outer(hy, hy) / (y @ hy) + phi * (y @ hy) * np.outer(v, v)
    return bracket / tau + np.outer(s, s) / ys


def walk(model, mode, steps, reset_at=(), skip_at=()):
    """Feed `model` the pairs of a walk on a convex function, and yield each stage."""
    rng = np.random.default_rng(model.size)
    basis = rng.normal(size=(model.size, model.size))
    hessian = basis @ basis.T / model.size + 0.01 * np.eye(model.size)

    def gradient(x):
        return hessian @ x + 0.1 * np.tanh(x)

    advance, update = in_mode(model.advance, mode), in_mode(model.update, mode)
    state = tf.nest.map_structure(lambda s: tf.zeros(s.shape, s.dtype), model.specs())
    apart = state  # This one is updated without choosing a direction.
    x, pairs, direction = rng.normal(size=model.size), [], None
    for k in range(steps):
        if k == 0 or k in reset_at:
            pairs, direction = [], -gradient(x)
        alpha = rng.uniform(0.05, 0.3)
        s, g = alpha * direction, gradient(x)
        x = x + s
        y = gradient(x) - g
        floats = 1.0, alpha, direction, y, s @ s, s @ g, s @ y, y @ y
        pair = Pair(
            *(tf.constant(value, tf.float64) for value in floats),
            tf.constant(len(pairs), tf.int64),
            tf.constant(k not in skip_at),
        )
        if k not in skip_at:
            pairs.append((s, y))
        apart = update(apart, pair)
        state, direction = advance(state, pair, tf.constant(gradient(x)))
        direction = direction.numpy()
        assert_close(-model.product(apart, tf.constant(gradient(x))), direction, 1e-8)
        yield state, pairs, gradient(x), direction


def assert_close(actual, expected, tolerance=1e-9):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "slots"), [(12, 4), (3, 7), (1, 1)])
def test_compact_direction_equals_the_dense_one(mode, size, slots):
    model = LimitedMemory(size, tf.float64, slots)
    for _, pairs, g, direction in walk(model, mode, 24, {13}, {6, 9}):
        s, y = pairs[-1]
        h = np.eye(size) * (s @ y) / (y @ y)
        for s, y in pairs[-slots:]:
            h = bfgs_update(h, s, y)
        assert_close(direction, -h @ g)


@pytest.mark.slow
@pytest.mark.parametrize("rule", [dense.bfgs, dense.scaled_bfgs, dense.scaled_broyden])
@pytest.mark.parametrize(
    ("size", "mode"), [(1, "eager"), (6, "eager"), (130, "graph"), (130, "xla")]
)
def test_dense_update_equals_the_formula(rule, size, mode):
    model = dense.Dense(size, tf.float64, rule)
    for state, pairs, g, direction in walk(model, mode, 17, {10}, {3, 7}):
        s, y = pairs[0]
        expected = np.eye(size) * (s @ y) / (y @ y)
        for s, y in pairs:
            expected = broyden_update(expected, s, y, rule)
        rows, blocks = state.rows.numpy().reshape(-1, 2, size), state.blocks.numpy()
        h = state.diagonal.numpy() * np.eye(size) + (state.scale * state.matrix).numpy()
        h += sum(b.T @ c @ b for b, c in zip(rows, blocks, strict=True))
        assert_close(h, expected)
        assert_close(direction, -expected @ g)
        assert_close(h @ y, s)
        np.testing.assert_array_equal(state.matrix, tf.transpose(state.matrix))
        assert np.linalg.eigvalsh((h + h.T) / 2).min() > 0


def test_plain_rule_is_textbook_bfgs():
    s, y, h = np.array([1.0, 2.0]), np.array([3.0, 1.0]), np.diag([2.0, 0.5])
    assert_close(broyden_update(h, s, y, dense.bfgs), bfgs_update(h, s, y))


@pytest.mark.parametrize(("h", "b"), [(1.0, 1.0), (0.5, 2.0), (4.0, 0.25 - 1e-17)])
def test_broyden_rule_copes_with_parallel_vectors(h, b):
    phi, tau = dense.scaled_broyden(*tf.unstack(tf.constant([h, b], tf.float64)), 5)
    assert (float(phi), float(tau)) == (1.0, min(1.0, 1 / b))
