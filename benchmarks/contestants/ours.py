"""This package's full-batch optimizers, with default settings but for the history.

"Tuned" adds what the manual advises for speed: `fixed_loss=True` and `toe.tanh`.
"""

import tensorflow as tf

import tf_optim_extras as toe
from benchmarks import workloads
from benchmarks.contestants import WATCH_EVERY, Contestant, Outcome, tf_losses


def _outcome(result):
    return Outcome(result.iterations, result.evaluations, result.loss)


class _OnVariables(Contestant):
    packages = ("tensorflow", "keras", "tf_optim_extras")

    def __init__(self, workload, size=None, tuned=False):
        self.workload = workloads.make(workload, size)
        activation = toe.tanh if tuned else "tanh"
        self.subject, self.loss = tf_losses.with_variables(self.workload, activation)
        self.data = tuple(map(tf.constant, self.workload.data))
        self.variables = getattr(self.subject, "trainable_variables", [self.subject])

    def devices(self):
        return {"TensorFlow's device": tf.identity(self.variables[0]).device}

    def initial_loss(self):
        return float(self.loss(*self.data))

    def rewind(self):
        for variable, value in zip(self.variables, self.workload.weights, strict=True):
            variable.assign(value)


class Minimize(_OnVariables):
    """`toe.minimize` with a quasi-Newton Keras optimizer."""

    def __init__(
        self, workload, method="LBFGS", size=None, history=None, tuned=False, **options
    ):
        super().__init__(workload, size, tuned)
        history = {"history_size": history or self.workload.history}
        self.optimizer = getattr(toe, method)(**(history if method == "LBFGS" else {}))
        self.options = options | {"fixed_loss": tuned}
        if self.workload.bounds:
            self.options["bounds"] = [(self.subject, *self.workload.bounds)]

    def run(self, iterations, watch=None):
        if iterations:  # This is timed, as peers allocate their history in the call.
            self.optimizer.reset()
        result = toe.minimize(
            self.loss,
            self.subject,
            self.optimizer,
            args=self.data,
            max_iterations=iterations,
            callbacks=[lambda result: watch(result.loss)] if watch else [],
            report_every=WATCH_EVERY,
            **self.options,
        )
        return _outcome(result)


class FitFullBatch(_OnVariables):
    """`toe.fit_full_batch` on the network of "fit"."""

    def __init__(self, size=None, batch_size=None):
        super().__init__("fit", size)
        self.subject.compile(toe.LBFGS(history_size=self.workload.history), "mse")
        self.batch_size = batch_size

    def run(self, iterations, watch=None):
        self.subject.optimizer.reset()
        result = toe.fit_full_batch(
            self.subject,
            *self.workload.data,
            max_iterations=iterations,
            batch_size=self.batch_size,
        )
        return _outcome(result)


class ModelFit(_OnVariables):
    """`LBFGS` in `model.fit`, with one step in each epoch."""

    def __init__(self, iterations_per_step=10, jit_compile="auto"):
        super().__init__("fit")
        optimizer = toe.LBFGS(
            history_size=self.workload.history, iterations_per_step=iterations_per_step
        )
        self.subject.compile(optimizer, "mse", jit_compile=jit_compile)

    def run(self, iterations, watch=None):
        model, optimizer = self.subject, self.subject.optimizer
        optimizer.reset()
        before, (x, y) = optimizer.result, self.workload.data
        epochs = max(iterations // optimizer.iterations_per_step, 1)
        model.fit(x, y, batch_size=len(x), epochs=epochs, verbose=0)
        after = optimizer.result
        return Outcome(
            after.iterations - (before.iterations if before else 0),
            after.evaluations - (before.evaluations if before else 0),
            after.loss,
        )


class TfpSolver(_OnVariables):
    """`toe.LBFGSOptimizer`."""

    packages = (*_OnVariables.packages, "tensorflow_probability")

    def __init__(self, workload, **options):
        super().__init__(workload)
        pairs = {"num_correction_pairs": self.workload.history}
        self.solver = toe.LBFGSOptimizer(lbfgs_kwargs=pairs, **options)

    def run(self, iterations, watch=None):
        result = toe.minimize(
            self.loss,
            self.subject,
            self.solver,
            args=self.data,
            max_iterations=iterations,
        )
        return _outcome(result)


class Evaluations(_OnVariables):
    """The loss and gradient alone, in an XLA loop."""

    def __init__(self, workload, size=None):
        super().__init__(workload, size, tuned=True)
        self.loop = tf.function(self._loop, jit_compile=True)

    def _loop(self, count, data):
        loss = tf.zeros([], tf.float64)
        # XLA would compile a loop over `tf.range(count)` anew for each count.
        while count > 0:
            count -= 1
            with tf.GradientTape() as tape:
                loss = self.loss(*data)
            gradients = tape.gradient(loss, self.variables)
            # A tiny move, so that XLA can neither hoist nor drop any of the work.
            for variable, gradient in zip(self.variables, gradients, strict=True):
                variable.assign_sub(1e-18 * loss * gradient)
        return loss

    def run(self, iterations, watch=None):
        loss = float(self.loop(tf.constant(iterations), self.data))
        return Outcome(iterations, iterations, loss)
