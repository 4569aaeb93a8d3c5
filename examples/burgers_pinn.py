"""Solve Burgers' equation with a physics-informed network and SSBroyden.

    u_t + u·u_x = ν·u_xx,  ν = 0.01/π,  x in [−1, 1],  t in [0, 1]
    u(x, 0) = −sin(πx),  u(±1, t) = 0

On fixed points the network fits the equation at them and not between them. So
each round draws new points, more of them where the residual is large, and calls
`minimize` again with the same optimizer, which keeps its curvature.
"""

import argparse
import time

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

VISCOSITY = 0.01 / np.pi


def make_network(width, depth):
    hidden = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])


def solution(network, x, t):
    """This form meets the initial and boundary conditions for any network."""
    return t * (1 - x * x) * network(tf.concat([x, t], 1)) - tf.sin(np.pi * x)


def network_with_derivatives(network, x, t):
    """Return n, n_x, n_t and n_xx, by the chain rule from layer to layer.

    Nested `tf.GradientTape`s give the same values, and work with `minimize` too.
    They take longer, and the derivatives are nearly all of the time here.
    """
    first, *others = network.layers
    n = tf.concat([x, t], 1) @ first.kernel + first.bias
    n_x, n_t, n_xx = first.kernel[:1], first.kernel[1:], 0.0
    for layer in others:
        h = tf.tanh(n)
        slope = 1 - h * h
        n = h @ layer.kernel + layer.bias
        n_xx = (slope * (n_xx - 2 * h * n_x * n_x)) @ layer.kernel
        n_x, n_t = (slope * n_x) @ layer.kernel, (slope * n_t) @ layer.kernel
    return n, n_x, n_t, n_xx


def residual(network, x, t):
    """Return u_t + u·u_x − ν·u_xx for the u of `solution`."""
    n, n_x, n_t, n_xx = network_with_derivatives(network, x, t)
    bump, sine = 1 - x * x, tf.sin(np.pi * x)
    u = t * bump * n - sine
    u_t = bump * (n + t * n_t)
    u_x = t * (bump * n_x - 2 * x * n) - np.pi * tf.cos(np.pi * x)
    u_xx = t * (bump * n_xx - 4 * x * n_x - 2 * n) + np.pi**2 * sine
    return u_t + u * u_x - VISCOSITY * u_xx


def exact(x, t):
    """The Cole-Hopf integral, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = x - np.sqrt(4 * VISCOSITY * t) * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * VISCOSITY))
    return -np.average(np.sin(np.pi * y), axis=1, weights=density)[:, None]


def draw_points(find_residual, rng, count):
    """Draw (x, t) with probability proportional to |residual|/mean + 1."""
    x, t = rng.uniform(-1, 1, (20 * count, 1)), rng.uniform(0, 1, (20 * count, 1))
    size = np.abs(find_residual(x, t)).ravel()
    weight = size / size.mean() + 1
    chosen = rng.choice(len(x), count, replace=False, p=weight / weight.sum())
    return x[chosen], t[chosen]


def plot(x, t, u, error, path):
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for ax, values, title in zip(axes, (u, error), ("u", "u − exact"), strict=True):
        limit = np.abs(values).max()
        mesh = ax.pcolormesh(t, x, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(mesh, ax=ax)
        ax.set(xlabel="t", ylabel="x", title=title)
    figure.savefig(path, dpi=110)
    plt.close(figure)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--iterations", type=int, default=250, help="in each round")
    parser.add_argument("--points", type=int, default=6000)
    parser.add_argument("--width", type=int, default=20)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="burgers.png")
    options = parser.parse_args(argv)

    began = time.perf_counter()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(options.seed)
    rng = np.random.default_rng(options.seed)
    network = make_network(options.width, options.depth)
    optimizer = toe.SSBroyden(tolerance=0)
    find_residual = tf.function(lambda x, t: residual(network, x, t), jit_compile=True)

    def loss(x, t):
        return tf.reduce_mean(tf.square(residual(network, x, t)))

    grid = np.meshgrid(np.linspace(-1, 1, 512), np.linspace(0, 1, 101))
    x, t = (part.reshape(-1, 1) for part in grid)
    reference = exact(x, t)
    print("iterations      loss  relative L2 error  seconds")
    for _ in range(options.rounds):
        result = toe.minimize(
            loss,
            network,
            optimizer,
            args=draw_points(find_residual, rng, options.points),
            max_iterations=options.iterations,
            verbose=False,
        )
        u = solution(network, x, t).numpy()
        error = np.linalg.norm(u - reference) / np.linalg.norm(reference)
        print(
            f"{optimizer.result.iterations:10}{result.loss:10.1e}{error:19.1e}"
            f"{time.perf_counter() - began:9.0f}",
            flush=True,
        )
    plot(*grid, *(a.reshape(grid[0].shape) for a in (u, u - reference)), options.output)
    return error


if __name__ == "__main__":
    main()
