"""optax's L-BFGS on a flat vector, with the whole loop under jit."""

import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads
from benchmarks.contestants import WATCH_EVERY, Contestant, Outcome

jax.config.update("jax_enable_x64", True)


def _loss(workload, vector, data):
    if workload.name == "big":
        return 0.5 * jnp.sum(data[0] * vector * vector)
    *hidden, kernel, bias = workload.unflatten(vector, jnp.reshape)

    def network(x):
        for w, b in zip(hidden[::2], hidden[1::2], strict=True):
            x = jnp.tanh(x @ w + b)
        return x @ kernel + bias

    if workload.name == "fit":
        return jnp.mean((network(data[0]) - data[1]) ** 2)
    x, t = data

    def solution(x, t):
        return t * (1 - x * x) * network(jnp.hstack([x, t])) - jnp.sin(jnp.pi * x)

    def slopes(x):
        u, pull = jax.vjp(solution, x, t)
        u_x, u_t = pull(jnp.ones_like(u))
        return u_x, (u, u_t)

    u_x, pull, (u, u_t) = jax.vjp(slopes, x, has_aux=True)
    (u_xx,) = pull(jnp.ones_like(u_x))
    return jnp.mean((u_t + u * u_x - workloads.VISCOSITY * u_xx) ** 2)


class LBFGS(Contestant):
    packages = ("optax", "jax")

    def __init__(self, workload, size=None, history=None, target_loss=None):
        self.target_loss = target_loss
        self.workload = workloads.make(workload, size)
        self.data = tuple(map(jnp.asarray, self.workload.data))
        self.solver = optax.lbfgs(memory_size=history or self.workload.history)
        self.compiled = jax.jit(self.solve, donate_argnames="previous")

    def solve(self, start, previous, count, data):
        """Run `count` iterations, from `start` or on from `previous`."""

        def loss(vector):
            return _loss(self.workload, vector, data)

        def iterate(_, carry):
            x, state, evaluations = carry
            # This reuses the line search's last evaluation.
            value, gradient = optax.value_and_grad_from_state(loss)(x, state=state)
            move, state = self.solver.update(
                gradient, state, x, value=value, grad=gradient, value_fn=loss
            )
            evaluations += optax.tree.get(state, "num_linesearch_steps")
            return x + move, state, evaluations

        carry = previous or (start, self.solver.init(start), jnp.ones([], jnp.int64))
        if self.target_loss is None:
            return jax.lax.fori_loop(0, count, iterate, carry)

        def go_on(carry):
            done, value = carry[1][0].count, optax.tree.get(carry[1], "value")
            return (done < count) & (value > self.target_loss)

        return jax.lax.while_loop(go_on, lambda carry: iterate(0, carry), carry)

    def devices(self):
        return {"JAX's device": str(jax.devices()[0])}

    def rewind(self):
        self.start = jnp.asarray(self.workload.flat())

    def initial_loss(self):
        return float(jax.jit(lambda x: _loss(self.workload, x, self.data))(self.start))

    def run(self, iterations, watch=None):
        count = WATCH_EVERY if watch else iterations
        carry = self.compiled(self.start, None, count, self.data)
        while True:
            loss = float(optax.tree.get(carry[1], "value"))
            if not watch or watch(loss):
                return Outcome(int(carry[1][0].count), int(carry[2]), loss)
            carry = self.compiled(None, carry, count, self.data)
