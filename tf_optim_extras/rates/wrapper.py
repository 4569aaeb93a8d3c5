"""The plumbing of an optimizer around another: delegation and joint saved state."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._internals import trained_variables
from tf_optim_extras._types import Gradient, TensorLike, Variable
from tf_optim_extras.rates import inner
from tf_optim_extras.saving.resumable import ResumableOptimizer, state_by_name

#: The settings that Keras gives every optimizer. The inner optimizer's count.
_SHARED = (
    *("weight_decay", "clipnorm", "global_clipnorm", "clipvalue"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency"),
    "gradient_accumulation_steps",
)
#: Those of Keras's settings that need variables while they are on.
_NEED_VARIABLES = (
    *("use_ema", "gradient_accumulation_steps", "amsgrad", "centered", "momentum"),
)


class _Use:
    """Kept apart, as the drivers take an optimizer's own flags for settings."""

    #: Whether a graph holds the inner optimizer's present settings.
    traced = False


class OptimizerWrapper(ResumableOptimizer):
    """Stands in for `inner_optimizer`, and saves its state along with its own.

    A file holds the inner optimizer's variables as `inner_<name>`. So they too
    wait for `build`, where Keras would drop them. Its public attributes are read
    and set through the wrapper.
    """

    def __init__(
        self, inner_optimizer: keras.optimizers.Optimizer, name: str | None
    ) -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = inner_optimizer
        self._use = _Use()
        for setting in _SHARED:
            self.__dict__.pop(setting, None)

    def __getattr__(self, name: str) -> Any:
        optimizer = vars(self).get("inner_optimizer")
        # With the inner optimizer's `start_run`, the drivers would bypass the wrapper.
        hidden = name == "start_run" or (
            name.startswith("_") and name != inner.AVERAGES
        )
        if optimizer is None or hidden:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(optimizer, name)

    def __setattr__(self, name: str, value: object) -> None:
        optimizer = vars(self).get("inner_optimizer")
        own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if own or optimizer is None or not hasattr(optimizer, name):
            super().__setattr__(name, value)
        else:
            self._set_inner(name, value)

    def _set_inner(self, name: str, value: object) -> None:
        optimizer = self.inner_optimizer
        before = getattr(optimizer, name)
        if optimizer.built and name in _NEED_VARIABLES and value and not before:
            raise ValueError(
                f"`{name}` needs variables that {type(optimizer).__name__} was built "
                "without. Set it before the first step, or make a new optimizer."
            )
        setattr(optimizer, name, value)
        is_same = value is before or (np.isscalar(value) and value == before)
        if self._use.traced and not is_same:
            self._use.traced = False
            _checks.warn(
                f"Steps that are already traced keep the old `{name}`, as with any "
                "Keras optimizer. Call `model.compile` again, or trace your step anew."
            )

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the inner optimizer's variables, and fill in any loaded state."""
        # Keras would otherwise make averages and accumulators for the wrapper too.
        hidden = {"use_ema": False, "gradient_accumulation_steps": None}
        self.__dict__.update(hidden)
        try:
            super().build(variables)
        finally:
            for name in hidden:
                del self.__dict__[name]

    def __dir__(self) -> list[str]:
        # Keras finds what to save with `dir`, and must not save this separately.
        return [name for name in super().__dir__() if name != "inner_optimizer"]

    def _build_state(self, variables: Sequence[Variable]) -> None:
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
            self.inner_optimizer.built = True

    def _variables_for(
        self, grads: Sequence[Gradient], variables: Iterable[Variable] | None
    ) -> list[Variable]:
        """Return the variable of each gradient, and build for them if need be."""
        if variables is None and not self.built:
            raise ValueError(
                "The optimizer is not built, so it does not know its variables. Call "
                "`apply(grads, variables)`, or `build(variables)` first."
            )
        known = trained_variables(self) if variables is None else list(variables)
        if len(grads) != len(known):
            raise ValueError(
                f"Expected one gradient for each of {len(known)} variables, but "
                f"received {len(grads)}. Pass None for a variable that has none."
            )
        self.build(known)
        self._use.traced |= not tf.executing_eagerly()
        return known

    def _state_by_name(self) -> dict[str, Variable]:
        return super()._state_by_name() | _prefixed(self.inner_optimizer)

    def _state_after_build(self) -> dict[str, np.ndarray]:
        optimizer = self.inner_optimizer
        if inner.has_stepped(optimizer):
            # Not every slot starts at zero, so ask a new optimizer.
            variables = trained_variables(optimizer)
            optimizer = type(optimizer).from_config(optimizer.get_config())
            optimizer.build(variables)
        fresh = _prefixed(optimizer)
        return {name: fresh[name].numpy() for name in self._ledger.from_build}

    def _listed_state(self) -> dict[str, Variable]:
        # `LossScaleOptimizer` saves `variables` by position, and drops its scale on
        # loading if their number differs. So later formats must not add to them.
        later = self._ledger.later
        return {k: v for k, v in self._state_by_name().items() if k not in later}

    @property
    def variables(self) -> list[Variable]:
        """The wrapper's variables, then the inner optimizer's."""
        return list(self._listed_state().values())

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Assign one array to each of `variables`, or none if any does not fit."""
        state = self._listed_state()
        if not self.built or len(weights) != len(state):
            raise ValueError(
                f"`set_weights` received {len(weights)} arrays, but the optimizer "
                f"{f'has {len(state)} variables' if self.built else 'is not built'}. "
                "Call `build(variables)` first, and pass one array for each of "
                "`optimizer.variables`."
            )
        self._restore(dict(zip(state, map(np.asarray, weights), strict=True)), state)

    @property
    def iterations(self) -> keras.Variable:
        """The number of updates applied."""
        return self.inner_optimizer.iterations

    @property
    def loss_scale_factor(self) -> float | None:
        """The inner optimizer's fixed loss scale."""
        return self.inner_optimizer.loss_scale_factor

    @loss_scale_factor.setter
    def loss_scale_factor(self, value: float | None) -> None:
        # `LossScaleOptimizer` clears this, or gradients would be unscaled twice.
        if hasattr(self, "inner_optimizer"):
            self.inner_optimizer.loss_scale_factor = value

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient, Variable]]
    ) -> keras.Variable:
        """Call `apply` on `(gradient, variable)` pairs, and return `iterations`."""
        pairs = list(grads_and_vars)
        self.apply([g for g, _ in pairs], [v for _, v in pairs])
        return self.iterations

    def scale_loss(self, loss: TensorLike) -> TensorLike:
        """Scale the loss as the inner optimizer does."""
        return self.inner_optimizer.scale_loss(loss)

    def exclude_from_weight_decay(
        self,
        var_list: Sequence[Variable] | None = None,
        var_names: Sequence[str] | None = None,
    ) -> None:
        """Exclude variables from the inner optimizer's weight decay."""
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Let the inner optimizer set the final weights, as it does with EMA."""
        self.inner_optimizer.finalize_variable_values(var_list)


def _prefixed(optimizer: keras.optimizers.Optimizer) -> dict[str, Variable]:
    return {f"inner_{k}": v for k, v in state_by_name(optimizer).items()}
