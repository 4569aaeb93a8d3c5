"""Solve Burgers' equation with a physics-informed network.

    u_t + u·u_x = ν·u_xx,  ν = 0.01/π,  x in [−1, 1],  t in [0, 1]
    u(x, 0) = −sin(πx),  u(±1, t) = 0

On fixed points the network fits the equation at them and not between them. So
each iteration gets new points, more of them where the residual is large. A thousand
take the error to about 1e-6. To go further, later iterations get more.
"""

import argparse
import functools
import time

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

VISCOSITY = 0.01 / np.pi
#: The points in each of the first iterations, and how many of those there are.
FEW_POINTS, FIRST_ITERATIONS = 1000, 300


def make_network(width, depth):
    hidden = [keras.layers.Dense(width, toe.tanh) for _ in range(depth)]
    return keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])


def solution(network, x, t):
    """This form meets the initial and boundary conditions for any network."""
    return t * (1 - x * x) * network(tf.concat([x, t], 1)) - tf.sin(np.pi * x)


def residual(network, x, t):
    """Return u_t + u·u_x − ν·u_xx for the u of `solution`."""
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch([x, t])
            u = solution(network, x, t)
        u_x, u_t = inner.gradient(u, [x, t])
    return u_t + u * u_x - VISCOSITY * outer.gradient(u_x, x)


def exact(x, t):
    """The Cole-Hopf integral, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = x - np.sqrt(4 * VISCOSITY * t) * nodes
    density = weights * np.exp(-np.cos(np.pi * y) / (2 * np.pi * VISCOSITY))
    return -np.average(np.sin(np.pi * y), axis=1, weights=density)[:, None]


def draw_points(find_residual, rng, count):
    """Draw (x, t) with probability proportional to |residual|/mean + 0.3."""
    x, t = rng.uniform(-1, 1, (20 * count, 1)), rng.uniform(0, 1, (20 * count, 1))
    size = np.abs(find_residual(x, t)).ravel()
    weight = size / size.mean() + 0.3
    chosen = rng.choice(len(x), count, replace=False, p=weight / weight.sum())
    return x[chosen], t[chosen]


def train(network, residual, iterations, report, points=6000, seed=0):
    """Fit the equation, and call `report(result)` after every five iterations."""
    equation = functools.partial(residual, network)
    find_residual = tf.function(equation, jit_compile=True)

    def new_points(iteration):
        count = FEW_POINTS if iteration < FIRST_ITERATIONS else points
        return draw_points(
            find_residual, np.random.default_rng([seed, iteration]), count
        )

    return toe.least_squares(
        equation,
        network,
        resample=new_points,
        max_iterations=iterations,
        callbacks=[report],
        report_every=5,
        fixed_loss=True,
        verbose=False,
    )


def printer(error):
    """Return a report that prints a line, with the value of `error()`, now and then."""
    began = time.perf_counter()
    print("iterations      loss  relative L2 error  seconds")

    def report(result):
        if result.iterations % 20 == 0:
            print(
                f"{result.iterations:10}{result.loss:10.1e}{error():19.1e}"
                f"{time.perf_counter() - began:9.0f}",
                flush=True,
            )

    return report


class Grid:
    """The exact solution on 512 × 101 points."""

    def __init__(self):
        self.x, self.t = np.meshgrid(np.linspace(-1, 1, 512), np.linspace(0, 1, 101))
        self.points = self.x.reshape(-1, 1), self.t.reshape(-1, 1)
        self.exact = exact(*self.points).reshape(self.x.shape)
        self._solution = tf.function(solution, jit_compile=True)

    def values(self, network):
        return self._solution(network, *self.points).numpy().reshape(self.x.shape)

    def error(self, network):
        """Return the relative L2 error."""
        miss = self.values(network) - self.exact
        return np.sqrt(np.sum(miss**2) / np.sum(self.exact**2))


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
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--points", type=int, default=6000)
    parser.add_argument("--width", type=int, default=20)
    parser.add_argument("--depth", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="burgers.png")
    options = parser.parse_args(argv)

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(options.seed)
    network, grid = make_network(options.width, options.depth), Grid()
    report = printer(lambda: grid.error(network))
    train(network, residual, options.iterations, report, options.points, options.seed)
    u = grid.values(network)
    plot(grid.x, grid.t, u, u - grid.exact, options.output)
    return grid.error(network)


if __name__ == "__main__":
    main()
