import numpy as np
import pytest
import tensorflow as tf

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.slow
def test_a_short_run_approaches_the_exact_solution(example, tmp_path):
    error = example("burgers_pinn").main(["--iterations", "100", "--depth", "3"])
    assert error < 1e-2
    assert (tmp_path / "burgers.png").stat().st_size > 10_000


def test_the_residual_matches_finite_differences(example):
    burgers = example("burgers_pinn")
    network, h = burgers.make_network(5, 3), 1e-4
    x, t = tf.unstack(np.random.default_rng(0).uniform(size=(2, 9, 1)))
    left, u, right = (burgers.solution(network, x + shift, t) for shift in (-h, 0, h))
    before, after = (burgers.solution(network, x, t + shift) for shift in (-h, h))
    slopes = (after - before + u * (right - left)) / (2 * h)
    expected = slopes - burgers.VISCOSITY * (left - 2 * u + right) / h**2
    np.testing.assert_allclose(burgers.residual(network, x, t), expected, atol=1e-6)


def test_the_exact_solution_solves_the_equation(example):
    burgers = example("burgers_pinn")
    x, h = np.linspace(-1, 1, 401)[:, None], 1e-5
    np.testing.assert_allclose(burgers.exact(x, 0), -np.sin(np.pi * x), atol=1e-14)
    for t in (0.2, 0.5, 1.0):
        left, u, right = (burgers.exact(x + shift, t) for shift in (-h, 0, h))
        u_t = (burgers.exact(x, t + h) - burgers.exact(x, t - h)) / (2 * h)
        u_x, u_xx = (right - left) / (2 * h), (left - 2 * u + right) / h**2
        np.testing.assert_allclose(u_t + u * u_x, burgers.VISCOSITY * u_xx, atol=1e-3)
