"""Find a rod's diffusivity D, with its error, from noisy temperatures.

    u_t = D·u_xx,  x in [0, 1],  t in [0, 1]
    u(x, 0) = sin(πx) + sin(2πx)/2,  u(0, t) = u(1, t) = 0

A network stands for u, and is fitted together with D. Only the simulated
measurements come from the exact solution.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

DIFFUSIVITY = 0.05
# The equation is exact and the measurements are not, so its residuals count for more.
STRICTNESS = 30.0


def exact(x, t, diffusivity):
    decay = np.exp(-diffusivity * np.pi**2 * t)
    return np.sin(np.pi * x) * decay + np.sin(2 * np.pi * x) * decay**4 / 2


def measure(count, noise, seed):
    """Return places, times, and the temperatures that a noisy probe finds there."""
    rng = np.random.default_rng(seed)
    x, t = rng.uniform(size=(2, count, 1))
    return x, t, rng.normal(exact(x, t, DIFFUSIVITY), noise)


class Rod:
    """The unknowns, and the residuals that fix them."""

    def __init__(self):
        hidden = [keras.layers.Dense(10, toe.tanh) for _ in range(2)]
        layers = [keras.Input((2,)), *hidden, keras.layers.Dense(1)]
        self.network = keras.Sequential(layers)
        self.diffusivity = keras.Variable(0.2, dtype="float64", name="diffusivity")

    def temperature(self, x, t):
        """This form meets the initial and boundary conditions for any network."""
        start = tf.sin(np.pi * x) + tf.sin(2 * np.pi * x) / 2
        return start + t * x * (1 - x) * self.network(2 * tf.concat([x, t], 1) - 1)

    def residuals(self, x, t, x_seen, t_seen, u_seen):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([x, t])
                u = self.temperature(x, t)
            u_x, u_t = inner.gradient(u, [x, t])
        return {
            "equation": STRICTNESS * (u_t - self.diffusivity * outer.gradient(u_x, x)),
            "measurements": self.temperature(x_seen, t_seen) - u_seen,
        }

    def fit(self, measurements, iterations):
        """Return the `Covariance` of the diffusivity."""
        grid = np.meshgrid(np.linspace(0, 1, 30), np.linspace(0, 1, 20))
        args = *(axis.reshape(-1, 1) for axis in grid), *measurements
        unknowns = [self.network, self.diffusivity]
        # For so short a run, compiling with XLA would cost more than it saves.
        options = {"max_iterations": iterations, "jit_compile": False}
        toe.least_squares(self.residuals, unknowns, args=args, **options)
        # The network is among the unknowns, so that its uncertainty counts too.
        return toe.covariance(
            self.residuals, unknowns, kind="residuals", args=args, of=self.diffusivity
        )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--measurements", type=int, default=100)
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--iterations", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(options.seed)
    measurements = measure(options.measurements, options.noise, options.seed)
    found = Rod().fit(measurements, options.iterations)
    print(found)
    print(f"The measurements' noise is about {found.noise['measurements']:.2g}.")
    print(f"They were made with D = {DIFFUSIVITY} and a noise of {options.noise}.")
    return found


if __name__ == "__main__":
    main()
