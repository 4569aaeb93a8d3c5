"""A user's loss as a function of one flat vector."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras._types import Args, Nest, UserFunction
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.differences import MOST_UNKNOWNS
from tf_optim_extras.tensors import Evaluation, largest, times
from tf_optim_extras.variables import Layout, strategy_of

Sums = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Value, gradient and terms.
#: Where Keras's loss scaling starts.
LOSS_SCALE = 2.0**15
_LEAST_SCALE = 2.0**-15


class LossInfo(NamedTuple):
    """What evaluating the loss has shown about it."""

    dtype: tf.DType
    term_names: tuple[str, ...]
    connected: tuple[bool, ...]  # For each variable, whether the loss uses it.

    def require_a_variable(self) -> None:
        """Raise if the loss uses none."""
        if not any(self.connected):
            raise ValueError(
                "The loss depends on none of the variables. Call the model inside the "
                "loss function. Compute the loss with TensorFlow or Keras ops if it "
                f"has more than {MOST_UNKNOWNS} unknowns or is minimised inside a "
                "`tf.function`: NumPy and `.numpy()` cut the gradient."
            )


def _has_other_workers(strategy: tf.distribute.Strategy) -> bool:
    return len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync


def is_per_replica(strategy: tf.distribute.Strategy | None, args: Nest) -> bool:
    """Whether `args` differs between the replicas of `strategy`."""
    leaves = [x for x in tf.nest.flatten(args) if not isinstance(x, tf.Variable)]
    if strategy is None:
        return False
    if _has_other_workers(strategy) and len(strategy.extended.worker_devices) == 1:
        # On a worker with one replica, per-replica values are plain tensors.
        return bool(leaves)
    return any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves)


class Objective:
    """Evaluates `loss_fn(*args)` and its gradient, eagerly or in a trace.

    A subclass may offer more, such as residuals or a Hessian: see `Problem.derive`.

    Args:
        loss_fn: gives the loss, or `(loss, {name: term})`.
        layout: the variables to differentiate by.
        args: the arguments of this call.
        identity: objects that, with the variables and the shapes of `args`,
            determine the trace. The default is `loss_fn`.
        loss_scale: for float16 layers, a factor on the loss while its gradient is
            taken. It is lowered where it overflows, and divided out again.
    """

    #: Whether `results` are the residuals of the user's function.
    has_residuals = False
    #: Whether `loss_fn` is the user's own function, and `args` are the user's too.
    is_direct = True

    def __init__(
        self,
        loss_fn: UserFunction,
        layout: Layout,
        args: Args,
        identity: tuple[object, ...] | None = None,
        loss_scale: float | None = None,
    ) -> None:
        self.loss_fn, self.layout, self.args = loss_fn, layout, args
        kind = type(self), type(layout), repr(loss_scale)
        self.identity = (*(identity or (loss_fn,)), *kind)
        self.loss_scale = loss_scale
        self.strategy = strategy_of(layout.variables)

    def with_loss_scale(self) -> "Objective":
        """Return a copy whose `loss_scale` is `LOSS_SCALE`."""
        scaled = copy.copy(self)
        scaled.loss_scale, scaled.identity = LOSS_SCALE, (*self.identity, "scaled")
        return scaled

    def sample(self, args: Args) -> Args:
        """Return `args`, or cheaper ones of the same shapes, for eager checks."""
        return args

    def evaluate(
        self, point: tf.Tensor, args: Args, compile_replicas: bool = False
    ) -> tuple[Evaluation, LossInfo]:
        """Set the variables to `point`, and evaluate there.

        A loop over replicas cannot be compiled by XLA, but each one's share can.
        """
        layout = self.layout
        layout.write(point)
        if layout.rounds:
            point = layout.read()  # As the less precise variables have rounded it.
        learned = []

        def share(*args: Nest) -> Sums:
            sums, info = self.local(args)
            learned.append(info)
            return sums

        if is_per_replica(self.strategy, args):
            sums = self.over_replicas(share, args, compile_replicas)
        else:
            sums = share(*args)
        return Evaluation(point, *sums), learned[0]

    def sketch(
        self, args: Args, with_gradient: bool
    ) -> tuple[list[tf.Tensor], tuple[str, ...]]:
        """Run the user's code as `evaluate` does, for a graph that is only compared.

        Returns the tensors that come of it, and the names of the loss's terms.
        """
        names = []

        @tf.autograph.experimental.do_not_convert
        def on_replica(*args: Nest) -> list[tf.Tensor]:
            return share(*args)

        def share(*args: Nest) -> list[tf.Tensor]:
            if with_gradient:
                sums, info = self.local(args)
                names.append(info.term_names)
                return list(sums)
            loss, terms = _split(self.forward(args))
            names.append(tuple(terms))
            return [loss, *terms.values()]

        strategy: tf.distribute.Strategy = self.strategy
        if not is_per_replica(strategy, args):
            return share(*args), names[0]
        parts = strategy.experimental_local_results(strategy.run(on_replica, args))
        return tf.nest.flatten(parts), names[0]

    def forward(self, args: Args) -> Nest:
        """Run all the user's code that `local` runs, without a gradient."""
        return self.loss_fn(*args)

    def results(self, args: Args) -> list[tf.Tensor]:
        """Return what the user's code gives: the loss, or the residuals."""
        return [_split(self.forward(args))[0]]

    def over_replicas(
        self, share: Callable[..., Nest], args: Args, jit_compile: bool
    ) -> Nest:
        """Return the sum of `share(*args)` over the replicas."""
        strategy: tf.distribute.Strategy = self.strategy

        @tf.autograph.experimental.do_not_convert
        def on_replica(*args: Nest) -> Nest:
            if jit_compile and not tf.executing_eagerly():
                return programs.trace(lambda: share(*args), xla=True)()
            return share(*args)

        return tf.nest.map_structure(
            lambda part: devices.summed(strategy, part),
            strategy.run(on_replica, args=args),
        )

    def mean_over_workers(self, number: float) -> float:
        """Return the mean of each worker's `number`. All workers must call this."""
        strategy = self.strategy
        if strategy is None or not _has_other_workers(strategy):
            return number
        values = strategy.experimental_distribute_values_from_function(
            lambda _: scalar(number)
        )
        return float(strategy.reduce("mean", values, axis=None))

    def local(self, args: Args) -> tuple[Sums, LossInfo]:
        """Return this replica's share of the value, gradient and terms."""
        return self.differentiate(lambda: self.loss_fn(*args))

    def differentiate(self, compute: Callable[[], Nest]) -> tuple[Sums, LossInfo]:
        """Run `compute` under a tape, and check what it returns."""
        if self.loss_scale is None:
            return self._differentiate(compute, None)
        learned = []

        def again(scale: tf.Tensor, value: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
            overflowed = ~tf.math.is_finite(largest(gradient))
            return overflowed & tf.math.is_finite(value) & (scale >= _LEAST_SCALE)

        def attempt(scale: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
            sums, info = self._differentiate(compute, scale)
            learned.append(info)
            return scale / 16, *sums[:2]

        # Each evaluation starts anew, so that its result depends on the point alone.
        unknown = tf.fill([self.layout.size], tf.constant(math.nan, self.layout.dtype))
        start = scalar(self.loss_scale), scalar(0.0), unknown
        _, value, gradient = tf.while_loop(again, attempt, start)
        # A loop cannot carry the terms, whose number only its body has shown.
        terms = _split(compute())[1] if learned[0].term_names else {}
        return (value, gradient, _stacked(terms)), learned[0]

    def _differentiate(
        self, compute: Callable[[], Nest], scale: tf.Tensor | None
    ) -> tuple[Sums, LossInfo]:
        variables = self.layout.variables
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for variable in variables:
                tape.watch(variable)
            loss, terms = _split(compute())
        seed = None if scale is None else tf.cast(scale, loss.dtype)
        gradients = tape.gradient(loss, variables, seed)
        connected = tuple(gradient is not None for gradient in gradients)
        gradient = self.layout.flatten(gradients)
        if scale is not None:
            gradient = times(1 / scale, gradient)
        info = LossInfo(loss.dtype, tuple(terms), connected)
        return (scalar(loss), gradient, _stacked(terms)), info


def _stacked(terms: Mapping[str, tf.Tensor]) -> tf.Tensor:
    return tf.stack([*map(scalar, terms.values())]) if terms else scalar([])


def _split(output: Nest) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    terms: Mapping[str, Nest] = {}
    if (
        isinstance(output, tuple)
        and len(output) == 2
        and isinstance(output[1], Mapping)
    ):
        output, terms = output
    if "loss" in terms:
        raise ValueError(
            "A loss term cannot be called 'loss', which is the total's name in the "
            "history. Rename it."
        )
    loss = _scalar("The loss", output)
    if not loss.dtype.is_floating:
        raise TypeError(
            f"The loss must be a real floating-point number, but it is "
            f"{loss.dtype.name}, which has no gradient."
        )
    return loss, {
        str(name): _scalar(f"The loss term {name!r}", term)
        for name, term in terms.items()
    }


def _scalar(what: str, value: Nest) -> tf.Tensor:
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(
            f"{what} must be a scalar tensor, but it is a {type(value).__name__}. The "
            "loss function must return `loss` or `(loss, {name: term})`."
        )
    tensor = scalar(value) if isinstance(value, float) else tf.convert_to_tensor(value)
    if tensor.shape.num_elements() not in (1, None):
        raise ValueError(
            f"{what} must be a scalar, but it has shape {tensor.shape}. Reduce it, for "
            "example with `tf.reduce_mean`."
        )
    return tensor if tensor.shape.rank == 0 else tf.reshape(tensor, [])
