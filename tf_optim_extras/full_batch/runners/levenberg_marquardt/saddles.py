"""A last look at the unknowns whose columns of the Jacobian have always been zero.

Such an unknown may be unused. But it may also sit where its effect is of second
order, as a frequency at 0 does, or a network whose weights are all 0. The linear
model cannot tell these apart, and a few finite moves can.
"""

import contextlib
import itertools

import numpy as np
import tensorflow as tf

from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.tensors import scalar

# An unknown at 0 shows nothing of its unit, so the moves span many.
_LENGTHS_AT_ZERO = 10.0 ** np.arange(-12, 1, 2)
# Any other moves by this share of its size. A longer move could find another minimum.
_SHARE = 1e-2


def is_saddle(
    problem: Problem, box: Box | None, point: np.ndarray, idle: np.ndarray, below: float
) -> bool:
    """Whether a move of the `idle` unknowns takes the loss under `below`.

    The weights are left at the last point that was tried.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(point))
    # A product of two unknowns changes sign when only one of them does.
    alternating = (-1.0) ** np.cumsum(idle)
    directions = signs, -signs, signs * alternating
    lengths = _LENGTHS_AT_ZERO if (point[idle] == 0).any() else [0.0]
    for length, direction in itertools.product(lengths, directions):
        trial = point + idle * direction * np.where(point == 0, length, _SHARE * point)
        if box is not None:
            trial = np.clip(trial, *box)
        problem.checks += 1
        with contextlib.suppress(tf.errors.OpError):  # Outside the loss's domain.
            cast = tf.cast(scalar(trial), problem.objective.layout.dtype)
            if problem.evaluate(cast).value < below:
                return True
    return False
