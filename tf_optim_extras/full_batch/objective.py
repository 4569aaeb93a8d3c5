"""A user's loss as a function of one flat vector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.numerics.engine import Evaluation
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.numerics.tensors import scalar

Sums = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Value, gradient and terms.


class Facts(NamedTuple):
    """What evaluating the loss has shown about it."""

    dtype: tf.DType
    term_names: tuple[str, ...]
    connected: tuple[bool, ...]  # For each variable, whether the loss uses it.


def strategy_of(variables: Sequence[tf.Variable]) -> tf.distribute.Strategy | None:
    """Return the strategy in whose scope the variables were created, if any."""
    found = (getattr(variable, "distribute_strategy", None) for variable in variables)
    return next((strategy for strategy in found if strategy is not None), None)


def _has_other_workers(strategy: tf.distribute.Strategy) -> bool:
    return len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync


def is_per_replica(strategy: tf.distribute.Strategy | None, args: Any) -> bool:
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

    Args:
        loss_fn: gives the loss, or `(loss, {name: term})`.
        variables: the variables to differentiate by.
        args: the arguments of this call.
        identity: objects that, with the variables and the shapes of `args`,
            determine the trace. The default is `loss_fn`.
        stitch: see `Layout`.
    """

    facts: Facts

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        variables: Sequence[Any],
        args: tuple[Any, ...],
        identity: tuple[Any, ...] | None = None,
        stitch: bool = False,
    ) -> None:
        self.loss_fn = loss_fn
        self.variables = list(variables)
        self.layout = Layout(variables, stitch)
        self.args = args
        self.identity = (*(identity or (loss_fn,)), stitch)
        self.strategy = strategy_of(self.layout.variables)
        #: Compile each replica's share with XLA. A loop over replicas cannot be.
        self.compile_replicas = False

    def sample(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return `args`, or cheaper ones of the same shapes, for eager checks."""
        return args

    def evaluate(self, point: tf.Tensor, args: tuple[Any, ...]) -> Evaluation:
        """Set the variables to `point`, and evaluate there."""
        layout = self.layout
        layout.write(point)
        if any(variable.dtype != layout.dtype for variable in layout.variables):
            point = layout.read()  # As the less precise variables have rounded it.
        if not is_per_replica(self.strategy, args):
            return Evaluation(point, *self.local(args))
        return Evaluation(point, *self._summed(args))

    def _summed(self, args: tuple[Any, ...]) -> Sums:
        strategy: Any = self.strategy

        @tf.autograph.experimental.do_not_convert
        def on_replica(*args: Any) -> Sums:
            if self.compile_replicas and not tf.executing_eagerly():
                return tf.function(lambda: self.local(args), jit_compile=True)()
            return self.local(args)

        return tf.nest.map_structure(
            lambda part: strategy.reduce("sum", part, axis=None),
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

    def local(self, args: tuple[Any, ...]) -> Sums:
        """Return this replica's share of the value, gradient and terms."""
        return self.differentiate(lambda: self.loss_fn(*args))

    def differentiate(self, compute: Callable[[], Any]) -> Sums:
        """Run `compute` under a tape, and check what it returns."""
        variables = self.layout.variables
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            for variable in variables:
                tape.watch(variable)
            loss, terms = _split(compute())
        gradients = tape.gradient(loss, variables)
        connected = tuple(gradient is not None for gradient in gradients)
        if not any(connected):
            raise ValueError(
                "The loss depends on none of the variables. Call the model inside the "
                "loss function, and compute the loss with TensorFlow or Keras ops: "
                "NumPy and `.numpy()` cut the gradient."
            )
        self.facts = Facts(loss.dtype, tuple(terms), connected)
        values = [scalar(term) for term in terms.values()]
        return (
            scalar(loss),
            self.layout.flatten(gradients),
            tf.stack(values) if values else scalar([]),
        )


def _split(output: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    terms: Mapping[str, Any] = {}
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


def _scalar(what: str, value: Any) -> tf.Tensor:
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(
            f"{what} must be a scalar tensor, but it is a {type(value).__name__}. The "
            "loss function must return `loss` or `(loss, {name: term})`."
        )
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.num_elements() not in (1, None):
        raise ValueError(
            f"{what} must be a scalar, but it has shape {tensor.shape}. Reduce it, for "
            "example with `tf.reduce_mean`."
        )
    return tensor if tensor.shape.rank == 0 else tf.reshape(tensor, [])
