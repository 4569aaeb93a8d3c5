"""Least-squares contestants that run beside TensorFlow. Each stops at `target`."""

import itertools
import os
import time

import keras
import numpy as np
import scipy.optimize
import tensorflow as tf
import threadpoolctl

import tf_optim_extras as toe
from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome, tf_losses


class _OnFit(Contestant):
    packages = ("tensorflow", "keras", "scipy")

    def __init__(self, target, limit):
        self.target, self.limit, self.workload = target, limit, workloads.make("fit")
        self.model, self.loss = tf_losses.with_variables(self.workload)
        self.data = tuple(map(tf.constant, self.workload.data))

    def initial_loss(self):
        return float(self.loss(*self.data))

    def rewind(self):
        self.model.set_weights(self.workload.weights)


class Ours(_OnFit):
    """`toe.least_squares`, with the optimizer's defaults."""

    packages = (*_OnFit.packages, "tf_optim_extras")

    def __init__(self, method, **goal):
        super().__init__(**goal)
        self.optimizer = getattr(toe, method)()

    def residuals(self, x, y):
        return self.model(x) - y

    def run(self, iterations, watch=None):
        self.optimizer.reset()
        result = toe.least_squares(
            self.residuals,
            self.model,
            self.optimizer,
            args=self.data,
            max_iterations=iterations,
            target_loss=self.target,
        )
        return Outcome(result.iterations, result.evaluations, result.loss)


class TfLevenbergMarquardt(_OnFit):
    """Its bare step, which cannot be traced, with Cholesky and a finer damping."""

    packages = (*_OnFit.packages, "tf_levenberg_marquardt")

    def __init__(self, **goal):
        import tf_levenberg_marquardt as peer

        super().__init__(**goal)
        self.trainer = peer.training.Trainer(
            self.model,
            optimizer=keras.optimizers.SGD(1.0),
            loss=peer.loss.MeanSquaredError(),
            damping_algorithm=peer.damping.DampingAlgorithm(
                dec_factor=1 / 3, inc_factor=2.0, min_value=1e-20
            ),
            attempts_per_step=30,
            solve_method="cholesky",
            jacobian_max_num_rows=256,
        )
        self.first_damping = self.trainer.damping_factor.numpy()

    def run(self, iterations, watch=None):
        self.trainer.damping_factor.assign(self.first_damping)
        self.trainer.backup_variables()
        deadline = time.perf_counter() + self.limit
        for done in range(1, iterations + 1):
            loss = float(self.trainer.train_step(*self.data)[0])
            if loss <= self.target or time.perf_counter() > deadline:
                return Outcome(done, done, loss)
        return Outcome(iterations, iterations, loss)


class SciPy(_OnFit):
    """Its trust-region method, as MINPACK's needs more rows than unknowns.

    The residuals and a Jacobian by rows are compiled by XLA.
    """

    variants = (1, os.cpu_count())

    def __init__(self, **goal):
        super().__init__(**goal)
        x, y = self.data

        def network(vector, x):
            *hidden, kernel, bias = self.workload.unflatten(vector, tf.reshape)
            for w, b in zip(hidden[::2], hidden[1::2], strict=True):
                x = toe.tanh(x @ w + b)
            return (x @ kernel + bias)[:, 0]

        def gradient(vector, row):
            with tf.GradientTape() as tape:
                tape.watch(vector)
                output = network(vector, row[None])
            return tape.gradient(output, vector)

        self.residuals, self.jacobian = (
            tf.function(function, jit_compile=True, autograph=False)
            for function in (
                lambda vector: network(vector, x) - y[:, 0],
                lambda vector: tf.vectorized_map(lambda row: gradient(vector, row), x),
            )
        )

    def use(self, variant):
        threadpoolctl.threadpool_limits(variant, "blas")

    def run(self, iterations, watch=None):
        deadline, counter = time.perf_counter() + self.limit, itertools.count(1)

        def stop(intermediate_result):
            arrived = np.mean(intermediate_result.fun**2) <= self.target
            if next(counter) >= iterations or arrived or time.perf_counter() > deadline:
                raise StopIteration

        result = scipy.optimize.least_squares(
            lambda vector: self.residuals(tf.constant(vector)).numpy(),
            self.workload.flat(),
            lambda vector: self.jacobian(tf.constant(vector)).numpy(),
            ftol=None,
            xtol=1e-15,
            gtol=None,
            callback=stop,
        )
        return Outcome(result.njev, result.nfev, float(np.mean(result.fun**2)))
