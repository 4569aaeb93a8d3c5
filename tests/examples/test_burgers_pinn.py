import numpy as np
import pytest
import tensorflow as tf

pytestmark = pytest.mark.usefixtures("float64")


def test_a_short_run_approaches_the_exact_solution(example, tmp_path):
    error = example("burgers_pinn").main(
        ["--rounds", "7", "--points", "2500", "--depth", "3"]
    )
    assert error < 1e-2
    assert (tmp_path / "burgers.png").stat().st_size > 10_000


def test_the_residual_equals_that_of_nested_tapes(example):
    burgers = example("burgers_pinn")
    network = burgers.make_network(5, 3)
    x, t = tf.unstack(np.random.default_rng(0).uniform(size=(2, 9, 1)))
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            u = burgers.solution(network, x, t)
        u_x, u_t = inner.gradient(u, [x, t])
    expected = u_t + u * u_x - burgers.VISCOSITY * outer.gradient(u_x, x)
    np.testing.assert_allclose(burgers.residual(network, x, t), expected, atol=1e-12)


def test_the_exact_solution_solves_the_equation(example):
    burgers = example("burgers_pinn")
    x, h = np.linspace(-1, 1, 401)[:, None], 1e-5
    np.testing.assert_allclose(burgers.exact(x, 0), -np.sin(np.pi * x), atol=1e-14)
    for t in (0.2, 0.5, 1.0):
        left, u, right = (burgers.exact(x + shift, t) for shift in (-h, 0, h))
        u_t = (burgers.exact(x, t + h) - burgers.exact(x, t - h)) / (2 * h)
        u_x, u_xx = (right - left) / (2 * h), (left - 2 * u + right) / h**2
        np.testing.assert_allclose(u_t + u * u_x, burgers.VISCOSITY * u_xx, atol=1e-3)
