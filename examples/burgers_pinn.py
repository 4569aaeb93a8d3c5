"""Solve Burgers' equation with a physics-informed network.

    u_t + u·u_x = ν·u_xx,  ν = 0.01/π,  x in [−1, 1],  t in [0, 1]
    u(x, 0) = −sin(πx),  u(±1, t) = 0

On fixed points the network fits the equation at them and not between them. So
each round draws new points, more of them where the residual is large, and calls
`least_squares` again with the same optimizer, which goes on where it was.
"""

import argparse
import functools
import itertools
import time

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

VISCOSITY = 0.01 / np.pi
#: Each method's optimizer, and the iterations in one of its rounds.
METHODS = {
    "LevenbergMarquardt": (toe.LevenbergMarquardt, 3),
    "SSBroyden": (lambda: toe.SSBroyden(tolerance=0), 250),
}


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
    """Draw (x, t) with probability proportional to |residual|/mean + 1."""
    x, t = rng.uniform(-1, 1, (20 * count, 1)), rng.uniform(0, 1, (20 * count, 1))
    size = np.abs(find_residual(x, t)).ravel()
    weight = size / size.mean() + 1
    chosen = rng.choice(len(x), count, replace=False, p=weight / weight.sum())
    return x[chosen], t[chosen]


def train(network, residual, method, points, seed):
    """Run round after round, and yield the `Result` of each."""
    rng = np.random.default_rng(seed)
    make_optimizer, iterations = METHODS[method]
    optimizer = make_optimizer()
    equation = functools.partial(residual, network)
    find_residual = tf.function(equation, jit_compile=True)
    while True:
        yield toe.least_squares(
            equation,
            network,
            optimizer,
            args=draw_points(find_residual, rng, points),
            max_iterations=iterations,
            fixed_loss=True,
            verbose=False,
        )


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
    parser.add_argument("--method", choices=METHODS, default="LevenbergMarquardt")
    parser.add_argument("--rounds", type=int, default=40)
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
    network, grid = make_network(options.width, options.depth), Grid()
    rounds = train(network, residual, options.method, options.points, options.seed)
    iterations = 0
    print("iterations      loss  relative L2 error  seconds")
    for result in itertools.islice(rounds, options.rounds):
        iterations += result.iterations
        print(
            f"{iterations:10}{result.loss:10.1e}{grid.error(network):19.1e}"
            f"{time.perf_counter() - began:9.0f}",
            flush=True,
        )
    u = grid.values(network)
    plot(grid.x, grid.t, u, u - grid.exact, options.output)
    return grid.error(network)


if __name__ == "__main__":
    main()
