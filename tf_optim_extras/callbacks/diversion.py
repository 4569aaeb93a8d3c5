"""Makes one `fit` train with a changed step, and leaves the model as it was.

A traced step holds its momentum as a constant, and with `steps_per_execution` no
callback runs between steps. So a cycle needs a trace of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_optim_extras._internals import running_fit


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while, unseen by Keras's tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


class Diversion:
    """Stands in for `model.train_function` during the running `fit`.

    It runs a new one inside `changes()`. Keras tells no callback of an exception,
    so one that outlives its `fit` passes calls on, and then removes itself.
    """

    def __init__(
        self,
        model: keras.Model,
        changes: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._model, self._changes = model, changes
        self._fit = running_fit(model)["callbacks"]
        self._function: Any = None
        self._tidy()
        self._previous = model.train_function
        vars(model)["train_function"] = self

    def _is_live(self) -> bool:
        callbacks = running_fit(self._model).get("callbacks")
        return self._fit is not None and callbacks is self._fit

    def _tidy(self) -> None:
        function = self._model.train_function
        while isinstance(function, Diversion) and not function._is_live():
            function = function._previous
        vars(self._model)["train_function"] = function

    def is_in_place(self) -> bool:
        """False once the model has been compiled again."""
        function = self._model.train_function
        while isinstance(function, Diversion) and function is not self:
            function = function._previous
        return function is self

    def close(self) -> None:
        """Give the model its own function back."""
        self._fit = None
        self._tidy()

    def __call__(self, iterator: Any) -> Any:
        if not self._is_live():
            self.close()
            return self._previous(iterator)
        with self._changes():
            if isinstance(self._previous, Diversion):
                return self._previous(iterator)  # The innermost traces for all.
            if self._function is None:
                with replaced(self._model, "train_function", None):
                    self._model.make_train_function()
                    self._function = self._model.train_function
            return self._function(iterator)
