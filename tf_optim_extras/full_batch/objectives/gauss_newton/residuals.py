"""The loss of `least_squares`: the sum of each block's mean square."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_optim_extras.full_batch.objectives.gauss_newton.base import (
    Expansion,
    GaussNewtonObjective,
    call_user,
)
from tf_optim_extras.full_batch.objectives.objective import Facts, Sums
from tf_optim_extras.numerics.flatten import Layout, epsilon
from tf_optim_extras.numerics.tensors import scalar


def _huber(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    inside = z <= 1
    root = tf.sqrt(tf.where(inside, tf.ones_like(z), z))
    return tf.where(inside, z, 2 * root - 1), 1 / root


def _soft_l1(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    root = tf.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root  # 2(root − 1), without the cancellation.


def _cauchy(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.math.log1p(z), 1 / (1 + z)


#: ρ(z) and ρ′(z), for a squared residual z in units of the robust scale.
ROBUST = {"huber": _huber, "soft_l1": _soft_l1, "cauchy": _cauchy}


class ResidualObjective(GaussNewtonObjective):
    """Its outputs are the residuals. A robust loss reweights their squares."""

    def __init__(
        self,
        residual_fn: Callable[..., Any],
        layout: Layout,
        args: tuple[Any, ...],
        robust: str | None = None,
        robust_scale: float = 1.0,
    ) -> None:
        identity = (residual_fn, robust, robust_scale.hex())
        super().__init__(residual_fn, layout, args, identity)
        self._robust, self._unit = robust, robust_scale**2

    def outputs(self, args: tuple[Any, ...]) -> list[tf.Tensor]:
        return list(blocks_of(call_user(self.loss_fn, *args)).values())

    def expand(self, args: tuple[Any, ...]) -> Expansion:
        residuals = [scalar(tf.reshape(block, [-1])) for block in self.outputs(args)]
        means, weights = zip(*map(self._mean_square, residuals), strict=True)
        slopes = [w * r for w, r in zip(weights, residuals, strict=True)]
        return Expansion(tf.add_n(means), slopes, list(weights))

    def forward(self, args: tuple[Any, ...]) -> Any:
        return self._loss(blocks_of(call_user(self.loss_fn, *args)))

    def local(self, args: tuple[Any, ...]) -> tuple[Sums, Facts]:
        blocks: dict[str | None, tf.Tensor] = {}

        def loss() -> Any:
            blocks.update(blocks_of(call_user(self.loss_fn, *args)))
            return self._loss(blocks)

        # The squares are float64 so that they cannot underflow. They are still
        # only as precise as the residuals.
        sums, facts = self.differentiate(loss)
        dtype = max((block.dtype for block in blocks.values()), key=epsilon)
        return sums, facts._replace(dtype=dtype)

    def _loss(self, blocks: dict[str | None, tf.Tensor]) -> Any:
        """Return the loss, and its named terms."""
        means = {
            name: self._mean_square(scalar(tf.reshape(block, [-1])))[0]
            for name, block in blocks.items()
        }
        terms = {name: mean for name, mean in means.items() if name is not None}
        return tf.add_n(list(means.values())), terms

    def _mean_square(self, residuals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return a block's loss, and the weight of each squared residual in it."""
        size = tf.maximum(scalar(tf.size(residuals)), 1.0)
        squares, weights = residuals * residuals, tf.ones_like(residuals)
        if self._robust is not None:
            squares, weights = ROBUST[self._robust](squares / self._unit)
            squares = squares * self._unit
        return tf.reduce_sum(squares) / size, weights / size


def blocks_of(output: Any) -> dict[str | None, tf.Tensor]:
    """Check what a residual function returned. A lone tensor has the name None."""
    if not isinstance(output, Mapping):
        return {None: _block("The result of `residual_fn`", output)}
    if not output:
        raise ValueError(
            "`residual_fn` returned an empty dict. It must hold at least one block."
        )
    return {
        str(name): _block(f"The block {name!r}", block)
        for name, block in output.items()
    }


def _block(what: str, value: Any) -> tf.Tensor:
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(
            f"{what} must be a tensor, but it is a {type(value).__name__}. "
            "Return one tensor, as from `tf.stack`, or a dict of named tensors."
        )
    tensor = tf.convert_to_tensor(value)
    if not tensor.dtype.is_floating:
        raise TypeError(
            f"{what} must be real and floating-point, but the dtype is "
            f"{tensor.dtype.name}. For complex residuals, stack the real and the "
            "imaginary part."
        )
    if tensor.shape.num_elements() == 0:
        raise ValueError(
            f"{what} must not be empty, but the shape is {tensor.shape}. Check the "
            "data, or leave the block out."
        )
    return tensor
