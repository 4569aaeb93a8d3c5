"""What the callbacks that act on an optimizer share."""

from typing import Any

import keras

from tf_optim_extras import _checks
from tf_optim_extras.callbacks.rate_access import require_rate, signs_of_life


class OptimizerCallback(keras.callbacks.Callback):
    """Acts on `optimizer`, or on the model's, and warns if that takes no steps."""

    # Class attributes, because older pickles lack them.
    optimizer: Any = None
    _signs: Any = None
    _has_stepped = False

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        if optimizer is not None:
            require_rate(optimizer, type(self).__name__)
        self.optimizer = optimizer

    def set_model(self, model: keras.Model) -> None:
        """Refuse a model of Keras 2 or of another backend."""
        _checks.not_legacy("model", model)
        _checks.tensorflow_backend(type(self).__name__)
        super().set_model(model)

    def _target(self) -> Any:
        return self.model.optimizer if self.optimizer is None else self.optimizer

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
