"""JAX-NG on Kovasznay's flow, with the settings of its own example."""

import jax

jax.config.update("jax_enable_x64", True)

from jax_ng import linesearch, models, optimizers, problems, samplers  # noqa: E402

from benchmarks import workloads  # noqa: E402
from benchmarks.contestants import Contestant, Outcome  # noqa: E402


class Flow(Contestant):
    packages = ("jax",)

    def __init__(self, seed):
        flow, self.key = (
            problems.Kovasznay(workloads.REYNOLDS),
            jax.random.PRNGKey(seed),
        )
        self.weights = flow.init_params(50, 4, self.key)
        self.method = optimizers.GaussNewton(
            interior_res_fn=flow.interior_res,
            boundary_res_fn=flow.boundary_res,
            int_res_dim=3,
            bnd_res_dim=2,
            sampler_fn=lambda key: samplers.uniform_box(
                key, *workloads.FLOW_POINTS, workloads.FLOW_BOX
            ),
            solve_config=optimizers.SolveConfig(mode="dual", damping=1e-12),
            linesearch_fn=linesearch.build("grid_search", n_steps=16),
        )
        outputs = jax.vmap(lambda w, x: models.jet_full(w, x)[0][:2], (None, 0))
        self.velocities = jax.jit(outputs)

    def run(self, iterations, watch=None):
        state = self.method.init(self.weights)
        for done in range(1, iterations + 1):
            key = jax.random.fold_in(self.key, done)
            loss, self.weights, state = self.method.step(self.weights, state, key)
            if done % 10 == 0 and watch(workloads.flow_error(self._at)):
                break
        return Outcome(done, done, float(loss))

    def _at(self, points):
        return self.velocities(self.weights, points)
