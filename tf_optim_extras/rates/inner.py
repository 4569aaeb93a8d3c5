"""What a wrapper must know about the Keras optimizer inside it.

Keras has no public API for gradient accumulators or a rate per variable, nor
TensorFlow for whether a branch may hold an update. Those uses are confined here.
"""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Gradient, Nest, Optimizer, TensorLike, Variable
from tf_optim_extras.rates import norms

# Set by `exclude_from_weight_decay`. No config holds them and no API returns them.
_DECAY_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")

#: What `SwapEMAWeights` looks for, at most one wrapper deep.
AVERAGES = "_model_variables_moving_average"


def named(optimizer: Optimizer | str) -> Optimizer:
    """Return the Keras optimizer that a string names, or anything else as it is."""
    if not isinstance(optimizer, str):
        return optimizer
    try:
        return keras.optimizers.get(optimizer.lower())
    except (TypeError, ValueError):
        raise ValueError(
            "`inner_optimizer` must be an optimizer or the name of one of Keras's, "
            f"such as 'adam' or 'sgd'. Received: inner_optimizer={optimizer!r}"
        ) from None


def check(optimizer: Optimizer, clipping: bool) -> None:
    """Refuse an optimizer that would go wrong inside `ScheduledOptimizer`."""
    _checks.not_legacy("inner_optimizer", optimizer)
    name = type(optimizer).__name__
    if getattr(optimizer, "needs_loss", False):
        raise ValueError(
            f"`inner_optimizer` must work from gradients alone, but {name} needs the "
            "loss. Use it without ScheduledOptimizer."
        )
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            "`inner_optimizer` must be a Keras optimizer that works from gradients "
            "alone, such as `keras.optimizers.Adam()`. "
            f"Received: inner_optimizer={optimizer!r}"
        )
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or (
        clipping and optimizer.loss_scale_factor is not None
    ):
        raise ValueError(
            "Loss scaling (`LossScaleOptimizer` or `loss_scale_factor`) inside "
            "ScheduledOptimizer would make it clip scaled gradients and count "
            "skipped steps. Put it outside: "
            "`LossScaleOptimizer(ScheduledOptimizer(optimizer))`. With mixed "
            "precision, `model.compile` does that for you."
        )
    if hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers"):
        raise ValueError(
            f"`inner_optimizer` must have one rate of its own, but {name} wraps other "
            "optimizers, which could make two schedules at once. Wrap the innermost "
            "optimizer instead."
        )


def index_of(optimizer: Optimizer, variable: Variable) -> int:
    """Return the variable's place in `trained_variables`, or raise."""
    optimizer._check_variables_are_known([variable])
    return optimizer._get_variable_index(variable)


def fresh_copy(optimizer: Optimizer, rate: float) -> Optimizer:
    """Return an optimizer with the same settings, no state and a constant rate."""
    source = optimizer
    if not isinstance(optimizer.learning_rate, keras.Variable):
        # A schedule need not have a config, so ask a twin that has one.
        schedule = keras.optimizers.schedules.CosineDecay(1.0, 1)
        source = twin(optimizer, {"_learning_rate": schedule})
    copy = type(optimizer).from_config({**source.get_config(), "learning_rate": rate})
    for name in _DECAY_EXCLUSIONS:
        if hasattr(optimizer, name):
            setattr(copy, name, getattr(optimizer, name))
    return copy


def twin(optimizer: Optimizer, attributes: Mapping[str, object]) -> Optimizer:
    """Return an optimizer that shares all state with this one, but for `attributes`.

    Changing the original for the time of a step would not do: the replicas of a
    strategy take turns in the middle of one.
    """
    made = object.__new__(type(optimizer))
    vars(made).update(vars(optimizer) | dict(attributes))
    return made


def with_rate_factors(
    optimizer: Optimizer, factor: Callable[[int], tf.Tensor]
) -> Optimizer:
    """Return a twin that multiplies the rate of the variable at i by `factor(i)`.

    A factor of 0 holds the variable still, whatever velocity it has gathered.
    """
    coasts = not _stops_with_its_rate(optimizer)

    def scaled(rate: TensorLike, variable: Variable) -> tf.Tensor:
        rate = tf.convert_to_tensor(rate, dtype_hint=keras.config.floatx())
        return rate * tf.cast(factor(index_of(optimizer, variable)), rate.dtype)

    def only_for(variable: Variable) -> Optimizer:
        def rate() -> tf.Tensor:
            return scaled(optimizer.learning_rate, variable)

        return twin(optimizer, {"_get_current_learning_rate": rate})

    def update_step(
        gradient: Gradient, variable: Variable, learning_rate: TensorLike
    ) -> None:
        rate = scaled(learning_rate, variable)
        before = tf.identity(variable) if coasts else None
        only_for(variable).update_step(gradient, variable, rate)
        if coasts:
            is_held = factor(index_of(optimizer, variable)) == 0
            optimizer.assign(variable, tf.where(is_held, before, variable))

    def decay(variables: Sequence[Variable]) -> None:
        for variable in variables:
            only_for(variable)._apply_weight_decay([variable])

    return twin(optimizer, {"update_step": update_step, "_apply_weight_decay": decay})


def _stops_with_its_rate(optimizer: Optimizer) -> bool:
    """Whether each update is known to be a multiple of the present rate."""
    kinds = keras.optimizers
    if type(optimizer) in (kinds.SGD, kinds.RMSprop):
        return optimizer.momentum == 0
    return type(optimizer) in (kinds.Adam, kinds.AdamW, kinds.Adagrad, kinds.Nadam)


def has_stepped(optimizer: Optimizer) -> bool:
    """Whether the optimizer has taken any gradients, even for a micro-step."""
    return bool(optimizer._iterations.numpy())


def is_gradient(gradient: Gradient, variable: Variable) -> bool:
    """False for `None`, and for float8 statistics, which travel as gradients."""
    overwritten = getattr(variable, "overwrite_with_gradient", False)
    return gradient is not None and not overwritten


class Accumulation:
    """The optimizer's gradient accumulators, just before it takes `gradients`."""

    def __init__(
        self,
        optimizer: Optimizer,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> None:
        optimizer._check_variables_are_known(variables)
        self._optimizer = optimizer
        self._steps = optimizer.gradient_accumulation_steps
        slots = [optimizer._get_variable_index(v) for v in variables]
        self._slots = set(slots)
        #: Whether this micro-step completes an update.
        self.due = (optimizer._iterations.value + 1) % self._steps == 0
        #: The gradients of that update. Keras averages over micro-steps.
        self.mean = [
            (tf.convert_to_tensor(g) + optimizer._accumulated_gradients[i].value)
            / self._steps
            for g, i in zip(gradients, slots, strict=True)
        ]

    def scale_or_discard(self, factor: tf.Tensor, keep: tf.Tensor) -> None:
        """Multiply what has accumulated or, unless `keep`, forget those steps."""
        for i, variable in enumerate(self._optimizer._accumulated_gradients):
            total = (
                norms.scale(variable.value, factor) if i in self._slots else variable
            )
            variable.value.assign(tf.where(keep, total, 0))
        forgotten = tf.cast(~keep, tf.int64) * (self._steps - 1)
        self._optimizer._iterations.assign_sub(forgotten)


def sum_over_replicas(gradients: Sequence[Gradient]) -> Sequence[Gradient]:
    """Return the gradients that the inner optimizer will arrive at."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return gradients
    tensors = [
        g if isinstance(g, tf.IndexedSlices) else tf.convert_to_tensor(g)
        for g in gradients
    ]
    return context.all_reduce(tf.distribute.ReduceOp.SUM, tensors)


def run_if(condition: tf.Tensor, update: Callable[[], None]) -> None:
    """`tf.cond` for a branch that updates variables. Replicas must agree on it."""
    if tf.__internal__.distribute.strategy_supports_no_merge_call():
        tf.cond(condition, update, _nothing)
    else:
        tf.distribute.get_replica_context().merge_call(_run_if, (condition, update))


def _run_if(
    strategy: tf.distribute.Strategy, condition: Nest, update_per_replica: Nest
) -> None:
    # An update waits for all replicas, which it cannot do inside one replica's
    # branch. So branch once, across replicas, and run them again from there.
    def run() -> None:
        strategy.run(lambda update: update(), args=(update_per_replica,))

    tf.cond(strategy.experimental_local_results(condition)[0], run, _nothing)


def _nothing() -> None:
    pass
