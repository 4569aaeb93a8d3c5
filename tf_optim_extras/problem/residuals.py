"""Losses that are sums over outputs, and so offer a Gauss-Newton matrix."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args, Nest, UserFunction
from tf_optim_extras.problem.objective import LossInfo, Objective, Sums, is_per_replica
from tf_optim_extras.tensors import epsilon, scalar
from tf_optim_extras.variables import Layout


class Expansion(NamedTuple):
    """The loss near the outputs z, as value + Σ (2·slope·δz + weight·δz²).

    Slopes and weights are one flat float64 vector for each block of outputs.
    """

    value: tf.Tensor
    slopes: list[tf.Tensor]
    weights: list[tf.Tensor]


def call_user(function: UserFunction, *args: Nest, **keywords: Nest) -> Nest:
    """Call the user's code, through AutoGraph if it branches or loops on tensors.

    A conversion of the whole trace does not reach into a vectorised map.
    """
    try:
        return function(*args, **keywords)
    except tf.errors.OperatorNotAllowedInGraphError:
        return tf.autograph.to_graph(_call)(function, args, keywords)


def _call(function: UserFunction, args: Nest, keywords: Nest) -> Nest:
    return function(*args, **keywords)


class GaussNewtonObjective(Objective):
    """A sum of terms in one output each, plus Σ ridge·x² over the weights x.

    Methods that take `args` read the variables as they are, and cover this
    replica's share.
    """

    #: The flat factors of an L2 penalty, which `expand` and `vjp` leave out.
    ridge: np.ndarray | None = None
    #: Whether each row of outputs must depend on its own row of `args` alone.
    rows_only = False
    #: The most rows to differentiate at a time.
    batch_size: int | None = None

    def outputs(self, args: Args) -> list[tf.Tensor]:
        """Return the blocks of outputs."""
        raise NotImplementedError

    def expand(self, args: Args) -> Expansion:
        """Return the loss, and its derivatives by the outputs."""
        raise NotImplementedError

    def vjp(self, args: Args, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return Jᵀv, given the part of v for each block."""
        return self.vjp_of(lambda: self.outputs(args), vectors)

    def vjp_of(
        self,
        compute: Callable[[], Sequence[tf.Tensor]],
        vectors: Sequence[tf.Tensor | Callable[[tf.Tensor], tf.Tensor]],
    ) -> tf.Tensor:
        """Return the gradient of Σ vector·output, for the outputs of `compute`."""
        variables = self.layout.variables
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for variable in variables:
                tape.watch(variable)
            flat = [tf.reshape(output, [-1]) for output in compute()]
        seeds = [
            vector(output) if callable(vector) else tf.cast(vector, output.dtype)
            for vector, output in zip(vectors, flat, strict=True)
        ]
        return self.layout.flatten(tape.gradient(flat, variables, seeds))

    def move_to(self, point: tf.Tensor) -> None:
        """Assign a float64 vector to the variables."""
        self.layout.write(tf.cast(point, self.layout.dtype))

    def is_sharded(self, args: Args) -> bool:
        """Whether each replica has its own share of `args`."""
        return is_per_replica(self.strategy, args)

    def summed(self, share: Callable[..., Nest], args: Args, *more: Nest) -> Nest:
        """Return `share(args, *more)`, summed over the replicas that share `args`."""
        if not self.is_sharded(args):
            return share(args, *more)
        return self.over_replicas(share, (args, *more), False)

    def on_each(self, share: Callable[..., Nest], args: Args) -> Nest:
        """Return each replica's `share(args)`, as an input for `summed`."""
        if not self.is_sharded(args):
            return share(args)
        strategy: tf.distribute.Strategy = self.strategy
        return strategy.run(tf.autograph.experimental.do_not_convert(share), (args,))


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
    """The loss of `least_squares`: the sum of each block's mean square.

    Its outputs are the residuals. A robust loss reweights their squares.
    """

    def __init__(
        self,
        residual_fn: UserFunction,
        layout: Layout,
        args: Args,
        robust: str | None = None,
        robust_scale: float = 1.0,
    ) -> None:
        identity = (residual_fn, robust, robust_scale.hex())
        super().__init__(residual_fn, layout, args, identity)
        self._robust, self._unit = robust, robust_scale**2

    def outputs(self, args: Args) -> list[tf.Tensor]:
        return list(blocks_of(call_user(self.loss_fn, *args)).values())

    def expand(self, args: Args) -> Expansion:
        residuals = [scalar(tf.reshape(block, [-1])) for block in self.outputs(args)]
        means, weights = zip(*map(self._mean_square, residuals), strict=True)
        slopes = [w * r for w, r in zip(weights, residuals, strict=True)]
        return Expansion(tf.add_n(means), slopes, list(weights))

    def forward(self, args: Args) -> Nest:
        return self._loss(blocks_of(call_user(self.loss_fn, *args)))

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        blocks: dict[str | None, tf.Tensor] = {}

        def loss() -> Nest:
            blocks.update(blocks_of(call_user(self.loss_fn, *args)))
            return self._loss(blocks)

        # The squares are float64 so that they cannot underflow. They are still
        # only as precise as the residuals.
        sums, info = self.differentiate(loss)
        dtype = max((block.dtype for block in blocks.values()), key=epsilon)
        return sums, info._replace(dtype=dtype)

    def _loss(self, blocks: dict[str | None, tf.Tensor]) -> Nest:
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


def blocks_of(output: Nest) -> dict[str | None, tf.Tensor]:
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


def _block(what: str, value: Nest) -> tf.Tensor:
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
