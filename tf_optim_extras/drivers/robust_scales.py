"""Keeps the scales of a robust fit at those of its residuals, as the fit goes on."""

import contextlib
from typing import cast

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args
from tf_optim_extras.problem.bounds import clipped
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.problem.robust import SETTLED
from tf_optim_extras.tensors import as_vector, nudged


class RobustScales:
    """Called between iterations, it sets the scales, and says if they have changed."""

    def __init__(self) -> None:
        self._scales = np.zeros(0)

    def __call__(self, problem: Problem) -> bool:
        objective, layout = cast(ResidualObjective, problem.objective), problem.layout
        assert objective.robust is not None
        start = layout.read()
        gathered = problem.derived(_gathered, [layout.size], any_length=True)

        def at(point: tf.Tensor) -> list[np.ndarray]:
            problem.checks += 1
            return [block.numpy() for block in gathered(clipped(problem.box, point))]

        try:
            blocks = near = far = at(start)
            with contextlib.suppress(tf.errors.OpError):  # Outside the domain.
                step = nudged(start) - start
                near = at(start + 10 * problem.epsilon ** (2 / 3) * step)
                far = at(start + step)
        finally:
            layout.write(start)
        scales, floors = np.array(
            [
                _estimate(objective, *residuals)
                for residuals in zip(blocks, near, far, strict=True)
            ]
        ).T
        if len(self._scales) == len(scales) and np.all(
            np.abs(scales - self._scales) <= SETTLED * scales + floors
        ):
            return False
        self._scales = scales
        objective.scales.assign(scales)
        return True


def _estimate(
    objective: ResidualObjective, here: np.ndarray, near: np.ndarray, far: np.ndarray
) -> tuple[float, float]:
    """Return a block's scale, and the least that its rounding allows."""
    assert objective.robust is not None
    if not here.shape == near.shape == far.shape:  # The size depends on the unknowns.
        near = far = here
    is_data = (here != 0) | (far != 0)
    with np.errstate(invalid="ignore"):
        blur = np.abs(near - here)[is_data & np.isfinite(near - here)]
    floor = float(np.median(blur)) if len(blur) else 0.0
    scale = max(objective.robust.scale_for(here[is_data], objective.layout.size), floor)
    if not 0 < scale < np.inf:
        scale = float(np.abs(here).max()) if np.isfinite(here).all() else 0.0
    return scale or 1.0, floor


def _gathered(
    objective: ResidualObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return each block's residuals, on all replicas."""

    def share(args: Args) -> list[tf.Tensor]:
        return [
            tf.concat(list(map(as_vector, sets)), 0)
            for sets in objective.blocks(args).values()
        ]

    objective.move_to(point)
    blocks = objective.on_each(share, args)
    if not objective.is_sharded(args):
        return blocks
    strategy: tf.distribute.Strategy = objective.strategy
    return [strategy.gather(block, 0) for block in blocks]
