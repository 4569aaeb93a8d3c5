"""optimistix's Levenberg-Marquardt on "fit", with the whole loop under jit."""

import time

import equinox
import jax
import jax.numpy as jnp
import lineax
import optimistix

from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome

jax.config.update("jax_enable_x64", True)

# Steps between two looks at the clock.
_STRETCH = 10


class LevenbergMarquardt(Contestant):
    packages = ("optimistix", "lineax", "jax")
    #: The linear solver, and the mode of differentiation.
    variants = ("QR fwd", "Cholesky fwd", "Cholesky bwd")

    def __init__(self, target, limit):
        self.target, self.limit, self.workload = target, limit, workloads.make("fit")
        self.rewind()
        self.programs = {}
        self.use(self.variants[-1])

    def residuals(self, vector, _=None):
        x, y = self.workload.data
        *hidden, kernel, bias = self.workload.unflatten(vector, jnp.reshape)
        for w, b in zip(hidden[::2], hidden[1::2], strict=True):
            x = jnp.tanh(x @ w + b)
        return (x @ kernel + bias - y)[:, 0], None

    def loss(self, vector):
        return jnp.mean(self.residuals(vector)[0] ** 2)

    def use(self, variant):
        if variant not in self.programs:
            self.programs[variant] = self.compile(*variant.split())
        self.begin, self.advance = self.programs[variant]

    def compile(self, factorisation, mode):
        linear = (
            lineax.QR() if factorisation == "QR" else lineax.Normal(lineax.Cholesky())
        )
        solver = optimistix.LevenbergMarquardt(0.0, 0.0, linear_solver=linear)
        options, tags = {"jac": mode}, frozenset()
        function = equinox.filter_closure_convert(self.residuals, self.start, None)
        shapes = function.out_struct

        def begin(vector):
            return solver.init(function, vector, None, options, *shapes, tags)

        def advance(vector, state, most):
            state, static = equinox.partition(state, equinox.is_array)

            def step(carry):
                count, vector, state = carry
                state = equinox.combine(state, static)
                vector, state, _ = solver.step(
                    function, vector, None, options, state, tags
                )
                return count + 1, vector, equinox.filter(state, equinox.is_array)

            count, vector, state = jax.lax.while_loop(
                lambda carry: (carry[0] < most) & (self.loss(carry[1]) > self.target),
                step,
                (0, vector, state),
            )
            return count, vector, equinox.combine(state, static), self.loss(vector)

        return equinox.filter_jit(begin), equinox.filter_jit(advance)

    def rewind(self):
        self.start = jnp.asarray(self.workload.flat())

    def initial_loss(self):
        return float(self.loss(self.start))

    def run(self, iterations, watch=None):
        deadline = time.perf_counter() + self.limit
        vector, state, done = self.start, self.begin(self.start), 0
        while True:
            most = jnp.asarray(min(_STRETCH, iterations - done))
            count, vector, state, loss = self.advance(vector, state, most)
            done, loss = done + int(count), float(loss)
            if (
                loss <= self.target
                or done >= iterations
                or time.perf_counter() > deadline
            ):
                return Outcome(done, done, loss)
