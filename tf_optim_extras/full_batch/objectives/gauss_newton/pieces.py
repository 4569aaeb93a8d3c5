"""The functions of an objective that `Problem.derive` traces for a linear model.

Each takes the objective, float64 tensors and `args`, and returns a list. With
slopes u and weights w (see `Expansion`), the least-squares problem has the
residuals r = u/√w, and the Jacobian of the outputs with its rows times √w.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.full_batch.objectives.gauss_newton.base import GaussNewtonObjective
from tf_optim_extras.full_batch.objectives.gauss_newton.jacobians import (
    Route,
    jacobian_rows,
    row_tensors,
)
from tf_optim_extras.numerics.least_squares import on_device
from tf_optim_extras.numerics.tensors import count, scalar

Args = tuple[Any, ...]


class BlockPlan(NamedTuple):
    route: Route
    size: int  # Its entries, on all replicas together.
    stride: int  # How many of them one part of the Jacobian holds.


def shapes(objective: GaussNewtonObjective, point: tf.Tensor, args: Args) -> list[Any]:
    """Return each block's size, each tensor's rows, and how many sizes can vary."""

    def share(args: Args) -> list[tf.Tensor]:
        slopes = objective.expand(args).slopes
        return [
            tf.stack([tf.size(slope, tf.int64) for slope in slopes]),
            tf.constant([t.shape[0] for t in row_tensors(args)], tf.int64),
            count(sum(slope.shape[0] is None for slope in slopes)),
        ]

    objective.move_to(point)
    return objective.summed(share, args)


@dataclass(frozen=True)
class Verification:
    """Gives vᵀJ from a route's Jacobian, vᵀJ from a gradient, and |v|ᵀ|J|."""

    block: int
    plan: BlockPlan

    def __call__(
        self, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
    ) -> list[tf.Tensor]:
        stride = self.plan.stride
        direction = scalar(np.random.default_rng(0).normal(size=stride))

        def share(args: Args) -> list[tf.Tensor]:
            vectors = list(map(tf.zeros_like, objective.expand(args).slopes))
            size = tf.size(vectors[self.block], tf.int64)
            # Entries from all over the block, if it has more than one part.
            entries = tf.range(count(stride)) * size // stride
            rows = jacobian_rows(
                objective,
                args,
                self.block,
                self.plan.route,
                size,
                entries,
                self.plan.size,
            )
            vectors[self.block] = tf.math.unsorted_segment_sum(direction, entries, size)
            return [
                on_device.times(rows, direction, transpose=True),
                scalar(objective.pull(args, vectors)),
                on_device.times(tf.abs(rows), tf.abs(direction), transpose=True),
            ]

        objective.move_to(point)
        return objective.summed(share, args)


@dataclass(frozen=True)
class Pieces:
    """The functions, for a plan of each block."""

    plans: tuple[BlockPlan, ...]

    def slopes(
        self, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
    ) -> list[tf.Tensor]:
        """Return the loss, u and √w. The rows must be on one device."""
        objective.move_to(point)
        value, *vectors = objective.expand(args)
        shape = [sum(plan.size for plan in self.plans)]
        slopes, weights = (tf.reshape(tf.concat(v, 0), shape) for v in vectors)
        return [value, slopes, tf.sqrt(weights)]

    def jacobian(
        self,
        objective: GaussNewtonObjective,
        point: tf.Tensor,
        roots: tf.Tensor,
        part: tf.Tensor,
        args: Args,
    ) -> list[tf.Tensor]:
        """Return one part of J, given the √w of `slopes`."""
        objective.move_to(point)
        by_block = tf.split(roots, [plan.size for plan in self.plans])
        return [self._part(objective, args, by_block, tf.cast(part, tf.int64))]

    def gram(
        self, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
    ) -> list[tf.Tensor]:
        """Return JᵀJ, summed part by part and replica by replica."""

        def share(args: Args) -> tf.Tensor:
            roots = list(map(tf.sqrt, objective.expand(args).weights))
            left = [
                -(-tf.size(root, tf.int64) // plan.stride)
                for root, plan in zip(roots, self.plans, strict=True)
            ]
            parts = tf.reduce_max(tf.stack(left))

            def add(part: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                rows = self._part(objective, args, roots, part)
                return part + 1, on_device.gram(rows, add_to=total)

            zeros = tf.zeros([objective.layout.size] * 2, tf.float64)
            return tf.while_loop(
                lambda part, _: part < parts,
                add,
                (count(0), zeros),
                parallel_iterations=1,
            )[1]

        objective.move_to(point)
        return [objective.summed(share, args)]

    def _part(
        self,
        objective: GaussNewtonObjective,
        args: Args,
        roots: list[tf.Tensor],
        part: tf.Tensor,
    ) -> tf.Tensor:
        """Return a run of each block's rows. Those beyond its end are zero."""
        runs = []
        for block, (plan, root) in enumerate(zip(self.plans, roots, strict=True)):
            size = root.shape[0] or tf.size(root, tf.int64)
            entries = tf.range(count(plan.stride))
            if root.shape[0] != plan.stride or self._is_split:
                wanted = entries + part * plan.stride
                entries = tf.minimum(wanted, size - 1)
                root = tf.where(wanted < size, tf.gather(root, entries), scalar(0.0))
            rows = jacobian_rows(
                objective, args, block, plan.route, size, entries, plan.size
            )
            runs.append(rows * root[:, None])
        return tf.concat(runs, 0)

    @property
    def _is_split(self) -> bool:
        return any(plan.stride != plan.size for plan in self.plans)


def pulled_slopes(
    objective: GaussNewtonObjective, point: tf.Tensor, trial: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return the loss at `trial`, and Jᵀr with J at `point` and r at `trial`."""
    objective.move_to(trial)
    at_trial = objective.on_each(lambda args: objective.expand(args)[:2], args)
    objective.move_to(point)
    value, pulled = objective.summed(
        lambda args, found: [found[0], scalar(objective.pull(args, found[1]))],
        args,
        at_trial,
    )
    if objective.ridge is None:
        return [value, pulled]
    penalty = objective.ridge * trial
    return [value + tf.reduce_sum(penalty * trial), pulled + penalty]
