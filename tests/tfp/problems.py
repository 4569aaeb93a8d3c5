"""Problems for the TFP solvers' tests.

TFP is slow to trace and to compile, so the losses are cases of one function,
and one compiled program serves them all.
"""

import tensorflow as tf

import tf_optim_extras as toe

SOLVERS = {"bfgs": toe.BFGSOptimizer, "lbfgs": toe.LBFGSOptimizer}
MODES = {
    "eager": {"trace_function": False},
    "graph": {"trace_function": True, "jit_compile": False},
    "xla": {"jit_compile": True},
}
START = [-1.2, 1.0]


def rosenbrock(x):
    a, b = tf.unstack(x)
    return 100 * (b - a**2) ** 2 + (1 - a) ** 2


def direct_tfp(method, iterations, **kwargs):
    """One plain TFP call on Rosenbrock's function, with a gradient in NumPy."""
    import tensorflow_probability as tfp
    from scipy.optimize import rosen, rosen_der

    def function(x):
        return tf.constant(rosen(x.numpy())), tf.constant(rosen_der(x.numpy()))

    minimize = getattr(tfp.optimizer, f"{method}_minimize")
    start = tf.constant(START, tf.float64)
    return minimize(function, start, max_iterations=iterations, **kwargs)


_LOSSES = {
    "rosenbrock": rosenbrock,
    "barrier": lambda x: tf.reduce_sum(50 * x - tf.math.log(x)),
    "offset": lambda x: 1e3 + tf.reduce_sum(tf.exp(x) - [3.0, 7.0] * x),
    "wrong_gradient": lambda x: tf.reduce_sum(tf.stop_gradient(2 * x**2) - x**2),
    "unbounded": lambda x: -tf.reduce_sum(x**2),
    "edge": lambda x: tf.reduce_sum(x + tf.sqrt(x - 1)),
}


def _any_loss(x, which, factor):
    # The other losses are evaluated at 2, where each has a finite gradient.
    values = [
        loss(tf.where(which == i, x, 2)) for i, loss in enumerate(_LOSSES.values())
    ]
    return factor * tf.gather(tf.stack(values), which)


def solve(solver, name="rosenbrock", start=START, factor=1.0):
    """Minimise `factor` times the named loss, and return the final point."""
    x = tf.Variable(start, dtype=tf.float64)
    which = tf.constant(list(_LOSSES).index(name))
    assert solver.minimize(_any_loss, x, args=(which, factor)) is x
    return x.numpy()
