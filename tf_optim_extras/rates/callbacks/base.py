"""What the callbacks that act on an optimizer share."""

import keras

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Optimizer
from tf_optim_extras.drivers.keras_callbacks import with_savers_moved
from tf_optim_extras.rates.scheduled import ScheduledOptimizer
from tf_optim_extras.wrappers import chain, require_rate


class OptimizerCallback(keras.callbacks.Callback):
    """Acts on `optimizer`, or on the model's, and warns if that takes no steps."""

    #: `fit_full_batch` refuses it if the run uses another optimizer.
    needs_own_optimizer = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        if optimizer is not None:
            require_rate(optimizer, type(self).__name__)
        self.optimizer = optimizer
        self._signs: list[float] | None = None
        self._has_stepped = False

    def set_model(self, model: keras.Model) -> None:
        """Refuse a model of Keras 2 or of another backend."""
        _checks.not_legacy("model", model)
        _checks.tensorflow_backend(type(self).__name__)
        super().set_model(model)

    def _target(self) -> Optimizer:
        return self.model.optimizer if self.optimizer is None else self.optimizer

    def _precede_savers(self) -> None:
        """Reorder the callbacks of the running `fit`, as `must_precede` asks."""
        if (given := _internals.running_fit(self.model).get("callbacks")) is not None:
            given.callbacks = with_savers_moved(given.callbacks)

    def _watch_anew(self) -> None:
        """Call when a `fit` begins."""
        self._signs, self._has_stepped = None, False

    def _watch(self) -> None:
        """Call when an epoch begins."""
        if not self._has_stepped:
            self._signs = signs_of_life(self._target())

    def _warn_if_idle(self) -> bool:
        """Call when an epoch ends. Return whether it warned."""
        before, self._signs = self._signs, None
        if before is None:
            return False
        self._has_stepped = True  # Or the warning has been given.
        if before != signs_of_life(self._target()):
            return False
        whose = "`model.optimizer`" if self.optimizer is None else "its `optimizer`"
        _checks.warn(
            f"{type(self).__name__} acts on {whose}, but that "
            f"{type(self._target()).__name__} took no step in a whole epoch. Pass the "
            "optimizer that `train_step` uses as the callback's `optimizer`."
        )
        return True


def signs_of_life(optimizer: Optimizer) -> list[float]:
    """Return values of which every step changes one, even a step that is skipped."""
    layers = chain(optimizer)
    signs = [layers[-1].variables[0].numpy()]
    for layer in layers:
        if isinstance(layer, ScheduledOptimizer):
            signs.append(layer.skipped_steps)
        if isinstance(layer, keras.optimizers.LossScaleOptimizer) and layer.built:
            signs.append(layer.dynamic_scale.numpy())
    return signs
