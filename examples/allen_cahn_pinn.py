"""Solve the Allen-Cahn equation with the network and training of burgers_pinn.py.

    u_t = d·u_xx + 5(u − u³),  d = 0.001,  x in [−1, 1],  t in [0, 1]
    u(x, 0) = x²·cos(πx),  u(±1, t) = −1

The solution separates into regions near 1 and −1, with thin layers between them.
It has no closed form, so the reference is a Chebyshev collocation.
"""

import argparse

import keras
import numpy as np
import scipy.integrate
import tensorflow as tf
from burgers_pinn import make_network, plot, printer, train

DIFFUSION = 1e-3


def solution(network, x, t):
    """This form meets the initial and boundary conditions for any network."""
    return t * (1 - x * x) * network(tf.concat([x, t], 1)) + x * x * tf.cos(np.pi * x)


def residual(network, x, t):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            u = solution(network, x, t)
        u_x, u_t = inner.gradient(u, [x, t])
    return u_t - DIFFUSION * outer.gradient(u_x, x) - 5 * u * (1 - u * u)


def reference(x, times, degree=512):
    """Return u at each time and place, from a polynomial in x of this degree."""
    nodes = np.polynomial.chebyshev.chebpts2(degree + 1)
    to_series = np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes, degree))
    curvatures = np.polynomial.chebyshev.chebder(to_series, 2)
    diffusion = (
        DIFFUSION * np.polynomial.chebyshev.chebvander(nodes, degree - 2) @ curvatures
    )
    diffusion = diffusion[1:-1, 1:-1]

    # The unknown is v = u + 1 at the inner nodes, as it is 0 on the boundary.
    found = scipy.integrate.solve_ivp(
        lambda _, v: diffusion @ v + 5 * v * (v - 1) * (2 - v),
        (0, times[-1]),
        1 + (nodes**2 * np.cos(np.pi * nodes))[1:-1],
        method="Radau",
        t_eval=times,
        jac=lambda _, v: diffusion + np.diag(5 - 15 * (v - 1) ** 2),
        rtol=1e-9,
        atol=1e-10,
    )
    return np.polynomial.chebyshev.chebval(x, to_series[:, 1:-1] @ found.y) - 1


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--points", type=int, default=6000)
    parser.add_argument("--width", type=int, default=20)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="allen_cahn.png")
    options = parser.parse_args(argv)

    places, times = np.linspace(-1, 1, 256), np.linspace(0, 1, 51)
    expected, (x, t) = reference(places, times), np.meshgrid(places, times)

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(options.seed)
    network = make_network(options.width, options.depth)

    def values():
        u = solution(network, x.reshape(-1, 1), t.reshape(-1, 1))
        return u.numpy().reshape(x.shape)

    def error():
        return np.linalg.norm(values() - expected) / np.linalg.norm(expected)

    report = printer(error)
    train(network, residual, options.iterations, report, options.points, options.seed)
    plot(x, t, values(), values() - expected, options.output)
    return error()


if __name__ == "__main__":
    main()
