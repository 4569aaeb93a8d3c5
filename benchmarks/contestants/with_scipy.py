"""SciPy around an XLA-compiled TensorFlow objective."""

import os

import scipy.optimize
import tensorflow as tf
import threadpoolctl

from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome, tf_losses


class Minimize(Contestant):
    packages = ("scipy", "tensorflow")
    # BLAS threads spin while they wait, and take cores from the objective.
    variants = (1, os.cpu_count())

    def __init__(self, workload, method="L-BFGS-B", size=None, history=None, ftol=0):
        workload = workloads.make(workload, size)
        self.start, self.data = workload.flat(), tuple(map(tf.constant, workload.data))
        self.compiled = tf.function(
            lambda x, data: tf_losses.value_and_gradient(workload, x, data),
            autograph=False,
            jit_compile=True,
        )
        self.bounds = workload.bounds and scipy.optimize.Bounds(*workload.bounds)
        self.method, self.options = method, {"gtol": 0}
        if method == "L-BFGS-B":
            pairs = history or workload.history
            self.options |= {"ftol": ftol, "maxfun": 10**9, "maxcor": pairs}

    def use(self, variant):
        threadpoolctl.threadpool_limits(variant, "blas")

    def objective(self, x):
        loss, gradient = self.compiled(tf.constant(x), self.data)
        return float(loss), gradient.numpy()

    def initial_loss(self):
        return self.objective(self.start)[0]

    def run(self, iterations, watch=None):
        def callback(intermediate_result):
            if watch(intermediate_result.fun):
                raise StopIteration

        result = scipy.optimize.minimize(
            self.objective,
            self.start,
            jac=True,
            method=self.method,
            bounds=self.bounds,
            callback=callback if watch else None,
            options=self.options | {"maxiter": iterations},
        )
        return Outcome(int(result.nit), int(result.nfev), float(result.fun))
