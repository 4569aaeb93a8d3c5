"""An objective that offers what the Gauss-Newton matrix is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.full_batch.objectives.objective import Objective, is_per_replica


class Expansion(NamedTuple):
    """The loss near the outputs z, as value + Σ (2·slope·δz + weight·δz²).

    Slopes and weights are one flat float64 vector for each block of outputs.
    """

    value: tf.Tensor
    slopes: list[tf.Tensor]
    weights: list[tf.Tensor]


def call_user(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call the user's code, through AutoGraph if it branches or loops on tensors.

    A conversion of the whole trace does not reach into a vectorised map.
    """
    try:
        return function(*args, **keywords)
    except tf.errors.OperatorNotAllowedInGraphError:
        return tf.autograph.to_graph(_call)(function, args, keywords)


def _call(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return function(*args, **keywords)


class GaussNewtonObjective(Objective):
    """A sum of terms in one output each, plus Σ ridge·x² over the weights x.

    Methods that take `args` read the variables as they are, and cover this
    replica's share.
    """

    #: The flat factors of an L2 penalty, which `expand` and `pull` leave out.
    ridge: np.ndarray | None = None
    #: Whether each row of outputs must depend on its own row of `args` alone.
    rows_only = False
    #: The most rows to differentiate at a time.
    batch_size: int | None = None

    def outputs(self, args: tuple[Any, ...]) -> list[tf.Tensor]:
        """Return the blocks of outputs."""
        raise NotImplementedError

    def expand(self, args: tuple[Any, ...]) -> Expansion:
        """Return the loss, and its derivatives by the outputs."""
        raise NotImplementedError

    def pull(self, args: tuple[Any, ...], vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return Jᵀv, given the part of v for each block."""
        return self.pull_back(lambda: self.outputs(args), vectors)

    def pull_back(
        self, compute: Callable[[], Sequence[tf.Tensor]], vectors: Sequence[Any]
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

    def is_sharded(self, args: tuple[Any, ...]) -> bool:
        """Whether each replica has its own share of `args`."""
        return is_per_replica(self.strategy, args)

    def summed(
        self, share: Callable[..., Any], args: tuple[Any, ...], *more: Any
    ) -> Any:
        """Return `share(args, *more)`, summed over the replicas that share `args`."""
        if not self.is_sharded(args):
            return share(args, *more)
        return self.over_replicas(share, (args, *more), False)

    def on_each(self, share: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Return each replica's `share(args)`, as an input for `summed`."""
        if not self.is_sharded(args):
            return share(args)
        strategy: Any = self.strategy
        return strategy.run(tf.autograph.experimental.do_not_convert(share), (args,))
