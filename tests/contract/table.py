"""Every public schedule and optimizer, with good arguments and bad ones."""

import math
from typing import NamedTuple

import keras
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import small_model


class Entry(NamedTuple):
    kind: type
    good: dict
    bad: dict  # By argument, values that must be refused.

    @property
    def name(self):
        return self.kind.__name__

    def make(self, **changes):
        # An optimizer serves once, so the table holds a way to make one.
        good = {
            k: v() if v is keras.optimizers.Adam else v for k, v in self.good.items()
        }
        return self.kind(**good | changes)


NEGATIVE = [-1, math.nan, "1"]
NOT_POSITIVE = [0, *NEGATIVE]
NOT_A_COUNT = [1.5, *NOT_POSITIVE]

CYCLE = {"initial_learning_rate": 0.01, "maximal_learning_rate": 0.1, "step_size": 2.5}
BAD_CYCLE = {
    "initial_learning_rate": NEGATIVE,
    "maximal_learning_rate": [0.001, *NOT_POSITIVE],
    "step_size": NOT_POSITIVE,
    "step_size_down": NOT_POSITIVE,
    "scale_mode": ["epoch"],
}
ONE_CYCLE = toe.OneCycleLearningRate(0.1, 12)

SCHEDULES = [
    Entry(
        toe.CyclicalLearningRate,
        CYCLE | {"mode": "exp_range", "gamma": 0.9, "step_size_down": 4},
        BAD_CYCLE | {"mode": ["saw"], "gamma": [2, 0], "scale_fn": [3]},
    ),
    Entry(toe.TriangularCyclicalLearningRate, CYCLE, BAD_CYCLE),
    Entry(toe.Triangular2CyclicalLearningRate, CYCLE, BAD_CYCLE),
    Entry(
        toe.ExponentialCyclicalLearningRate,
        CYCLE | {"gamma": 0.9},
        BAD_CYCLE | {"gamma": [2, *NOT_POSITIVE]},
    ),
    Entry(
        toe.OneCycleLearningRate,
        {"maximal_learning_rate": 0.1, "total_steps": 12, "three_phase": True},
        {
            "maximal_learning_rate": NOT_POSITIVE,
            "total_steps": NOT_A_COUNT,
            "pct_start": [2, *NEGATIVE],
            "anneal_strategy": ["exp"],
            "div_factor": NOT_POSITIVE,
            "final_div_factor": NOT_POSITIVE,
            "three_phase": ["maybe"],
        },
    ),
    Entry(
        toe.LinearWarmup,
        {"schedule": ONE_CYCLE, "warmup_steps": 3, "initial_learning_rate": 0.001},
        dict.fromkeys(["schedule", "warmup_steps", "initial_learning_rate"], NEGATIVE),
    ),
    Entry(
        toe.InverseSqrtDecay,
        {"maximal_learning_rate": 0.1, "warmup_steps": 3},
        {"maximal_learning_rate": NOT_POSITIVE, "warmup_steps": NOT_A_COUNT},
    ),
    Entry(
        toe.SequentialSchedule,
        {"schedules": [0.05, ONE_CYCLE], "boundaries": [3]},
        {"schedules": [[0.1, -1], 0.1], "boundaries": [[0], [2, 4], []]},
    ),
]

RPROP = {"step_inc": 1.3, "step_init": 0.01}
BAD_RPROP = {
    "step_inc": [1, *NEGATIVE],
    "step_dec": [1, *NOT_POSITIVE],
    **dict.fromkeys(
        ["step_init", "step_min", "step_max", "learning_rate"], NOT_POSITIVE
    ),
}
TOLERANCES = {"tolerance": 1e-9, "loss_tolerance": 1e-12}
BAD_TOLERANCES = {"tolerance": NEGATIVE, "loss_tolerance": [1, *NEGATIVE]}

OPTIMIZERS = [
    Entry(toe.IRpropMinus, RPROP, BAD_RPROP),
    Entry(toe.IRpropPlus, RPROP, BAD_RPROP),
    Entry(
        toe.ScheduledOptimizer,
        {
            "inner_optimizer": keras.optimizers.Adam,
            "scheduler": toe.ReduceOnPlateau(0.5, 1, schedule=ONE_CYCLE),
            "scheduler_period": 9,
            "max_grad_norm": 0.3,
            "momentum": ONE_CYCLE.momentum(),
            "rate_multipliers": {"bias|Variable": 0.5},
        },
        {
            "inner_optimizer": [3, "adma", toe.LBFGS(), toe.LBFGSOptimizer()],
            "scheduler": ["cosine"],
            "scheduler_period": NEGATIVE,
            "max_grad_norm": NEGATIVE,
            "momentum": [1, *NEGATIVE],
            "rate_multipliers": [0.1, {"bias": -1}, {"(": 1}, {3: 1}],
        },
    ),
    Entry(
        toe.LBFGS,
        TOLERANCES | {"history_size": 3, "iterations_per_step": 2},
        BAD_TOLERANCES
        | {"iterations_per_step": NOT_A_COUNT}
        | {"history_size": [15_000, *NOT_A_COUNT], "max_matrix_bytes": NOT_A_COUNT},
    ),
    *(
        Entry(
            kind,
            TOLERANCES | {"max_matrix_bytes": 10**6, "iterations_per_step": 2},
            BAD_TOLERANCES
            | dict.fromkeys(["max_matrix_bytes", "iterations_per_step"], NOT_A_COUNT),
        )
        for kind in (toe.BFGS, toe.SSBFGS, toe.SSBroyden)
    ),
]

# These need residuals, so they take no step from a gradient.
LEAST_SQUARES = [
    Entry(
        toe.LevenbergMarquardt,
        TOLERANCES | {"max_matrix_bytes": 10**6, "rows": 500, "seed": 7},
        BAD_TOLERANCES
        | {"max_matrix_bytes": NOT_A_COUNT, "rows": [1.5, 0, -1], "seed": [1.5, -1]},
    )
]

BAD_RULE = {
    "factor": [1, *NOT_POSITIVE],
    "mode": ["lowest"],
    "threshold_mode": ["percent"],
    **dict.fromkeys(["patience", "min_delta", "cooldown", "min_lr"], NEGATIVE),
}
RULES = [
    Entry(
        toe.ReduceOnPlateau,
        {"factor": 0.5, "mode": "max", "threshold_mode": "rel", "schedule": ONE_CYCLE},
        BAD_RULE | {"schedule": ["cosine"]},
    ),
    Entry(
        toe.WarmupReduceOnPlateau,
        {"maximal_learning_rate": 0.1, "warmup_steps": 3, "patience": 2},
        BAD_RULE
        | {"maximal_learning_rate": NOT_POSITIVE}
        | dict.fromkeys(["warmup_steps", "initial_learning_rate"], NEGATIVE),
    ),
]

BAD_SOLVER = {
    **dict.fromkeys(["max_iterations", "tolerance"], NEGATIVE),
    **{name: ["yes"] for name in ("trace_function", "jit_compile", "verbose")},
}
SOLVERS = [
    Entry(
        toe.BFGSOptimizer,
        {"max_iterations": 3, "trace_function": False},
        BAD_SOLVER
        | {"bfgs_kwargs": [3, {"pairs": 1}], "max_matrix_bytes": NOT_A_COUNT},
    ),
    Entry(
        toe.LBFGSOptimizer,
        {"max_iterations": 3, "trace_function": False},
        BAD_SOLVER | {"lbfgs_kwargs": [3, {"pairs": 1}]},
    ),
]

CONSTRAINTS = [
    Entry(
        toe.Bounds,
        {"low": [0, None], "high": 2},
        {"low": [3, math.nan, "1"], "high": [-1, math.nan, "1"]},
    )
]

TRAINERS = SCHEDULES + OPTIMIZERS


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def compiled(entry, seed=0, run_eagerly=True):
    """A model that `entry` trains. It has enough weights for a dense buffer of 2."""
    made = entry.make()
    model = small_model(seed, width=13)
    optimizer = keras.optimizers.SGD(made) if entry in SCHEDULES else made
    model.compile(optimizer, "mse", run_eagerly=run_eagerly, jit_compile=False)
    return model


def step_function(model):
    """One training step, as a user would write it for any of the optimizers."""
    optimizer, variables = model.optimizer, model.trainable_variables

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2))
        optimizer.apply(tape.gradient(loss, variables), variables)

    return step
