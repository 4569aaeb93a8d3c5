"""Losses that are sums over outputs, and so offer a Gauss-Newton matrix."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args, Nest, UserFunction
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.bounds import Box, clipped
from tf_optim_extras.problem.objective import LossInfo, Objective, Sums, is_per_replica
from tf_optim_extras.problem.robust import Robust
from tf_optim_extras.tensors import as_vector, epsilon, nudged
from tf_optim_extras.variables import Layout

#: Each block's sets of residuals. A block that is in no dict has the name None.
Blocks: TypeAlias = dict[str | None, list[tf.Tensor]]
#: Up to this many passes over all outputs cost no more than a pass by row.
FEW_PASSES = 8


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
    except TypeError as error:
        if not programs.needs_autograph(error):
            raise
        return tf.autograph.to_graph(_call)(function, args, keywords)


def _call(function: UserFunction, args: Nest, keywords: Nest) -> Nest:
    return function(*args, **keywords)


class GaussNewtonObjective(Objective):
    """A sum of terms in one output each, plus Σ ridge·x² over the weights x.

    Methods that take `args` read the variables as they are, and cover this
    replica's share.
    """

    #: The flat factors of an L2 penalty, which `expand` has in its value alone.
    ridge: np.ndarray | None = None
    #: Whether each row of outputs must depend on its own row of `args` alone.
    rows_only = False
    #: The most rows to differentiate at a time.
    batch_size: int | None = None
    #: On a sample: for each block, the rows that one of its rows stands for.
    inflation: tuple[float, ...] | None = None

    def can_sample(self) -> bool:
        """Whether the loss is a sum over the outputs' rows. Call before `on_sample`."""
        return True

    def on_sample(self, args: Args, inflation: tuple[float, ...]) -> Self:
        """Return a copy for some rows, whose loss is an estimate of that of all."""
        sample = copy.copy(self)
        sample.args, sample.inflation, sample.batch_size = args, inflation, None
        sample.identity = (*self.identity, repr(inflation))
        return sample

    @contextlib.contextmanager
    def elsewhere(self, box: Box | None) -> Iterator[None]:
        """Move the weights for a while, to where no zeros hide how rows are coupled."""
        start = self.layout.read()
        try:
            self.layout.write(clipped(box, nudged(start)))
            yield
        finally:
            self.layout.write(start)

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
        vectors: Sequence[tf.Tensor] | Callable[[tf.Tensor], tf.Tensor],
    ) -> tf.Tensor:
        """Return the gradient of Σ vector·output, for the outputs of `compute`."""
        variables = self.layout.variables
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for variable in variables:
                tape.watch(variable)
            flat = [tf.reshape(output, [-1]) for output in compute()]
        if callable(vectors):
            seeds = list(map(vectors, flat))
        else:
            seeds = [
                tf.cast(v, out.dtype) for v, out in zip(vectors, flat, strict=True)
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


class ResidualObjective(GaussNewtonObjective):
    """The loss of `least_squares`: the sum of each block's mean square.

    A block is one tensor of residuals, or several *sets* that are pooled. The outputs
    are the residuals, in that order. A robust loss reweights their squares.
    """

    has_residuals = True

    def __init__(
        self,
        residual_fn: UserFunction,
        layout: Layout,
        args: Args,
        robust: Robust | None = None,
    ) -> None:
        identity: tuple[object, ...] = (residual_fn, repr(robust))
        if robust is not None and robust.scale is None:
            #: Each block's robust scale, which the driver sets.
            self.scales = _scales_for(layout)
            identity += (self.scales,)
        super().__init__(residual_fn, layout, args, identity)
        self.robust = robust

    def blocks(self, args: Args) -> Blocks:
        """Return what the user's function gives."""
        return _checked(call_user(self.loss_fn, *args))

    def results(self, args: Args) -> list[tf.Tensor]:
        return [part for sets in self.blocks(args).values() for part in sets]

    def outputs(self, args: Args) -> list[tf.Tensor]:
        return self.outputs_of(self.blocks(args))

    def outputs_of(self, blocks: Blocks) -> list[tf.Tensor]:
        """Return `outputs`, given what the user's function has."""
        return [part for sets in blocks.values() for part in self._joined(sets)]

    def _joined(self, sets: list[tf.Tensor]) -> list[tf.Tensor]:
        """Join a block's sets, unless taking each one's Jacobian by row would pay."""
        if len(sets) == 1 or len(sets) <= FEW_PASSES < self.layout.size:
            return sets
        return [tf.concat(list(map(as_vector, sets)), 0)]

    def expand(self, args: Args) -> Expansion:
        return self.expansion_of(self.blocks(args))[0]

    def expansion_of(self, blocks: Blocks) -> tuple[Expansion, list[tf.Tensor]]:
        """Return `expand`'s result and the named terms, given the same."""
        means, slopes, weights = [], [], []
        inflation = itertools.chain(self.inflation or (), itertools.repeat(1.0))
        for index, sets in enumerate(blocks.values()):
            parts = list(map(as_vector, self._joined(sets)))
            mean, own = self._mean_square(
                index, parts, [next(inflation) for _ in parts]
            )
            means.append(mean)
            slopes += [w * r for w, r in zip(own, parts, strict=True)]
            weights += own
        return Expansion(
            tf.add_n(means), slopes, weights
        ), [] if None in blocks else means

    def forward(self, args: Args) -> Nest:
        return self._loss(self.blocks(args))

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        blocks: Blocks = {}

        def loss() -> Nest:
            blocks.update(self.blocks(args))
            return self._loss(blocks)

        # The squares are float64 so that they cannot underflow. They are still
        # only as precise as the residuals.
        sums, info = self.differentiate(loss)
        dtypes = (part.dtype for sets in blocks.values() for part in sets)
        return sums, info._replace(dtype=max(dtypes, key=epsilon))

    def _loss(self, blocks: Blocks) -> Nest:
        """Return the loss, and its named terms."""
        if self.inflation is not None:
            expansion, named = self.expansion_of(blocks)
            return expansion.value, dict(zip(blocks, named, strict=False))
        means = {
            name: self._mean_square(i, list(map(as_vector, sets)), [1.0] * len(sets))[0]
            for i, (name, sets) in enumerate(blocks.items())
        }
        terms = {name: mean for name, mean in means.items() if name is not None}
        return tf.add_n(list(means.values())), terms

    def _mean_square(
        self, index: int, parts: list[tf.Tensor], inflation: list[float]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Return a block's loss, and the weight of each squared residual in it."""

        def inflated(values: Iterable[tf.Tensor]) -> list[tf.Tensor]:
            pairs = zip(values, inflation, strict=True)
            return [value if n == 1 else n * value for value, n in pairs]

        size = tf.maximum(sum(inflated(scalar(tf.size(r)) for r in parts)), 1.0)
        if self.robust is None:
            terms = [(r * r, tf.ones_like(r)) for r in parts]
        else:
            scale = self.robust.scale or self._scale(index)
            terms = [self.robust.terms(r, scale) for r in parts]
        total = tf.add_n(inflated(tf.reduce_sum(squares) for squares, _ in terms))
        return total / size, inflated(weights / size for _, weights in terms)

    def _scale(self, index: int) -> tf.Tensor:
        """Until the number of blocks is known, one scale stands for all."""
        scales = self.scales.value()
        return tf.reshape(tf.gather(scales, index % tf.size(scales, tf.int64)), [])


def _scales_for(layout: Layout) -> tf.Variable:
    """Return one variable for all fits of these unknowns, which then share traces."""
    key = "robust scales", id(layout.variables[0])
    if (scales := programs.CACHE.get(key)) is None:
        scales = tf.Variable(scalar([1.0]), trainable=False, shape=[None])
    return programs.CACHE.put(key, scales, layout.variables[:1])


def _checked(output: Nest) -> Blocks:
    """Check what a residual function returned."""
    if not isinstance(output, Mapping):
        return {None: _sets("The result of `residual_fn`", output)}
    if not output:
        raise ValueError(
            "`residual_fn` returned an empty dict. It must hold at least one block."
        )
    return {
        str(name): _sets(f"The block {name!r}", block) for name, block in output.items()
    }


def _sets(what: str, block: Nest) -> list[tf.Tensor]:
    if not isinstance(block, list | tuple) or not block:
        return [_residuals(what, block)]
    return [_residuals(f"{what}, at place {i},", part) for i, part in enumerate(block)]


def _residuals(what: str, value: Nest) -> tf.Tensor:
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(
            f"{what} must be a tensor, but it is a {type(value).__name__}. Return one "
            "tensor, a list of tensors to pool, or a dict of named blocks."
        )
    tensor = scalar(value) if isinstance(value, float) else tf.convert_to_tensor(value)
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
