"""How the drivers apply a Keras optimizer to a whole gradient."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tf_optim_extras._internals import trained_variables
from tf_optim_extras._types import Variable
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.objective import LossInfo
from tf_optim_extras.saving.resumable import ResumableOptimizer
from tf_optim_extras.solver.optimizer import SolverOptimizer
from tf_optim_extras.variables import Layout, backing, strategy_of
from tf_optim_extras.wrappers import chain, members

_PLAIN = (bool, int, float, type(None))
_VARIABLE_RATE = (keras.Variable, type(None))  # A `MultiOptimizer` has none.


class Updates:
    """Checks that `optimizer` can train `layout`, and builds it if need be."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, layout: Layout) -> None:
        self._layout, self._strategy = layout, strategy_of(layout.variables)
        _require_plain_steps(optimizer)
        if strategy_of([backing(v) for v in optimizer.variables]) is not self._strategy:
            raise ValueError(
                "`optimizer` and the variables were not created under the same "
                "`tf.distribute` strategy. Create both inside `strategy.scope()`."
            )
        if not optimizer.built:
            with (self._strategy or tf.distribute.get_strategy()).scope():
                optimizer.build(layout.given)
            _require_plain_steps(optimizer)  # Building can add members.
        # The objective has scaled the loss inside its tape, and seen to overflow.
        scaler = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        self.optimizer = optimizer.inner_optimizer if scaler else optimizer
        self._trained = trained_variables(chain(optimizer)[-1])

    def settings(self) -> list[float | None] | None:
        """Return the Python values in a trace of `apply`, or None if code gives any."""
        found = []
        for member in members(self.optimizer):
            if not isinstance(getattr(member, "learning_rate", None), _VARIABLE_RATE):
                return None
            found += [x for x in vars(member).values() if isinstance(x, _PLAIN)]
        constraints = (variable.constraint for variable in self._layout.given)
        return None if any(constraints) else found

    def apply(self, info: LossInfo, value: tf.Tensor, gradient: tf.Tensor) -> None:
        """Update the weights, at which the loss is `value` and has this gradient."""
        optimizer, layout = self.optimizer, self._layout
        used = [v for v, on in zip(layout.given, info.connected, strict=True) if on]
        # A `MultiOptimizer` wants a gradient for every variable that it was built for.
        divided = hasattr(chain(optimizer)[-1], "optimizers")
        variables = self._trained if divided else used
        known = {id(backing(variable)) for variable in self._trained}
        if not all(id(backing(variable)) in known for variable in used):
            raise ValueError(
                f"This {type(optimizer).__name__} was built for other variables than "
                "those received. Create a new optimizer for a new set of variables."
            )

        @tf.autograph.experimental.do_not_convert
        def on_replica(share: tf.Tensor) -> None:
            loss, options = tf.cast(value * scalar(share), info.dtype), {}
            if getattr(optimizer, "needs_loss", False):
                options["loss"] = loss
                share *= optimizer.loss_scale_factor or 1
            else:
                share = optimizer.scale_loss(share)
            for member in members(optimizer)[1:]:
                if getattr(member, "needs_loss", False):
                    member.scale_loss(loss)
            parts = layout.unflatten(gradient * tf.cast(share, gradient.dtype))
            given = dict(zip(map(id, layout.variables), parts, strict=True))
            grads = [
                given[id(v)] if id(v) in given else tf.zeros(v.shape, v.dtype)
                for v in map(backing, variables)
            ]
            optimizer.apply(grads, variables, **options)

        _changing_only(used, variables, lambda: self._on_replicas(on_replica))

    def _on_replicas(self, function: Callable[[tf.Tensor], None]) -> None:
        if self._strategy is None:
            function(tf.constant(1.0))
            return
        # The optimizer sums over replicas, and the gradient is the sum already.
        shares = self._strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(float(replica.replica_id_in_sync_group == 0))
        )
        self._strategy.run(function, args=(shares,))

    @property
    def has_an_end(self) -> bool:
        """Whether `finalise` may change the weights."""
        stock = keras.optimizers.Optimizer.finalize_variable_values
        everyone = members(self.optimizer)
        foreign = [x for x in everyone if not isinstance(x, ResumableOptimizer)]
        return any(member.use_ema for member in everyone) or any(
            type(member).finalize_variable_values is not stock for member in foreign
        )

    def finalise(self) -> None:
        """Let the optimizer set the final weights, as `model.fit` does at its end."""
        _changing_only(
            self._layout.given,
            self._trained,
            lambda: self.optimizer.finalize_variable_values(self._trained),
        )


def _changing_only(
    wanted: list[Variable], touched: list[Variable], change: Callable[[], None]
) -> None:
    """Call `change`, and undo what it does to variables that are not `wanted`."""
    keys = {id(backing(variable)) for variable in wanted}
    others = [v for v in map(backing, touched) if id(v) not in keys]
    values = [tf.identity(variable) for variable in others]
    change()
    for variable, value in zip(others, values, strict=True):
        variable.assign(value)


def _require_plain_steps(optimizer: keras.optimizers.Optimizer) -> None:
    for member in members(optimizer):
        if member.gradient_accumulation_steps:
            raise ValueError(
                "`optimizer` accumulates gradients, but every iteration here already "
                "has the full gradient. Leave out `gradient_accumulation_steps`."
            )
        if isinstance(member, SolverOptimizer):
            raise ValueError(
                f"{type(member).__name__} cannot run inside a "
                f"{type(optimizer).__name__}: it must choose the step of all "
                "weights itself. Pass it alone; float16 losses are scaled all the same."
            )
