"""What was saved in each format. A list that a release has used never changes."""

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model

STEPS = 6


def _one_cycle():
    return toe.OneCycleLearningRate(0.1, 12)


def rule(**changes):
    return toe.ReduceOnPlateau(
        **{"factor": 0.5, "mode": "max", "schedule": _one_cycle()} | changes
    )


_RPROP = {"step_inc": 1.3, "step_init": 0.01}
_TOLERANCES = {"tolerance": 1e-9, "loss_tolerance": 1e-12}
_DENSE = _TOLERANCES | {"max_matrix_bytes": 10**6}
_CYCLE = 0.01, 0.1, 2.5

OPTIMIZERS = {
    "IRpropMinus": lambda: toe.IRpropMinus(**_RPROP),
    "IRpropPlus": lambda: toe.IRpropPlus(**_RPROP),
    "ScheduledOptimizer": lambda: toe.ScheduledOptimizer(
        keras.optimizers.Adam(), rule(patience=1, mode="auto"), 9, 0.3
    ),
    "LBFGS": lambda: toe.LBFGS(history_size=3, **_TOLERANCES),
    "BFGS": lambda: toe.BFGS(**_DENSE),
    "SSBFGS": lambda: toe.SSBFGS(**_DENSE),
    "SSBroyden": lambda: toe.SSBroyden(**_DENSE),
}


_LATER = {
    "Momentum": lambda: toe.ScheduledOptimizer(
        keras.optimizers.Adam(),
        rule(patience=1, mode="min", threshold_mode="rel"),
        momentum=_one_cycle().momentum(),
        rate_multipliers={"bias": 0.5},
    ),
    "Bounded": OPTIMIZERS["LBFGS"],
}


def names(version):
    return [*OPTIMIZERS, *_LATER] if version > 1 else [*OPTIMIZERS]


def make(name):
    return (OPTIMIZERS | _LATER)[name]()


def schedules_and_rules(version):
    later = [toe.InverseSqrtDecay(0.1, 3), _one_cycle().momentum()] * (version > 1)
    return [
        toe.CyclicalLearningRate(
            *_CYCLE, mode="exp_range", gamma=0.9, step_size_down=4
        ),
        toe.TriangularCyclicalLearningRate(*_CYCLE),
        toe.Triangular2CyclicalLearningRate(*_CYCLE),
        toe.ExponentialCyclicalLearningRate(*_CYCLE, gamma=0.9),
        toe.OneCycleLearningRate(0.1, 12, three_phase=True),
        toe.LinearWarmup(_one_cycle(), 3, 0.001),
        toe.SequentialSchedule([0.05, _one_cycle()], [3]),
        rule(),
        toe.WarmupReduceOnPlateau(0.1, 3, patience=2),
        *later,
    ]


def rates(made):
    schedule = made.schedule if isinstance(made, toe.ReduceOnPlateau) else made
    return [float(schedule(step)) for step in range(15)]


def compiled(name, seed=0):
    """A model with enough weights for the dense methods to buffer two updates."""
    model = small_model(seed, width=13)
    if name == "Bounded":
        layer = model.layers[0]
        layer.kernel.constraint = layer.kernel_constraint = toe.Bounds(-0.4, [0.3] * 13)
    model.compile(make(name), "mse", run_eagerly=True, jit_compile=False)
    return model


def for_least_squares():
    """Since format 2. `toe.tanh` is saved by name."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, toe.tanh)])
    model.compile(toe.LevenbergMarquardt(**_DENSE), "mse", jit_compile=False)
    return model


def all_state(model):
    model.optimizer.build(model.trainable_variables)
    return [v.numpy().tolist() for v in model.weights + model.optimizer.variables]


def train(model):
    (x, y), optimizer = small_data(), model.optimizer
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2))
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)
        if isinstance(optimizer, toe.ScheduledOptimizer):
            optimizer.update(1.0)
    return flat_weights(model)


LINE_DATA = np.arange(5.0), np.array([[1.1, 2.9, 5.2, 6.8, 9], [4, 3.2, 1.9, 1, 0.1]])


def line(x, offset, slope):
    """Pickled fits name this function."""
    return offset + slope * x


def solve(solver):
    x = tf.Variable([1.0, 2.0], dtype="float64")
    return solver.minimize(lambda x: tf.reduce_sum(tf.cosh(x)), x).numpy().tolist()
