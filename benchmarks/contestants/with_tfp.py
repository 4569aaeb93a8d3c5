"""TensorFlow Probability's solvers, with the whole loop under XLA."""

import tensorflow as tf
import tensorflow_probability as tfp

from benchmarks import workloads
from benchmarks.contestants import WATCH_EVERY, Contestant, Outcome, tf_losses


class _Solver(Contestant):
    packages = ("tensorflow_probability", "tensorflow")

    def __init__(self, workload, size=None, history=None):
        self.workload = workloads.make(workload, size)
        self.history = history or self.workload.history
        self.start = tf.constant(self.workload.flat())
        self.data = tuple(map(tf.constant, self.workload.data))
        self.compiled = tf.function(self.solve, autograph=False, jit_compile=True)

    def objective(self, data):
        return lambda x: tf_losses.value_and_gradient(self.workload, x, data)

    def solve(self, start, previous, count, data):
        """Run `count` iterations, from `start` or on from `previous`."""
        raise NotImplementedError

    def initial_loss(self):
        return float(self.objective(self.data)(self.start)[0])

    def run(self, iterations, watch=None):
        count = tf.constant(WATCH_EVERY if watch else iterations)
        state = self.compiled(self.start, None, count, self.data)
        while watch and not watch(float(state.objective_value)):
            if state.converged or state.failed:
                break
            state = self.compiled(None, state, count, self.data)
        counts = state.num_iterations, state.num_objective_evaluations
        return Outcome(*map(int, counts), float(state.objective_value))


class LBFGS(_Solver):
    def solve(self, start, previous, count, data):
        return tfp.optimizer.lbfgs_minimize(
            self.objective(data),
            start,
            previous_optimizer_results=previous,
            num_correction_pairs=self.history,
            max_iterations=count + (previous.num_iterations if previous else 0),
            tolerance=0,
        )


class BFGS(_Solver):
    def solve(self, start, previous, count, data):
        resume = {}
        if previous:
            start = previous.position
            resume = {
                "initial_inverse_hessian_estimate": previous.inverse_hessian_estimate,
                "scale_initial_inverse_hessian": False,
            }
        return tfp.optimizer.bfgs_minimize(
            self.objective(data),
            start,
            max_iterations=count,
            tolerance=0,
            validate_args=False,
            **resume,
        )
