"""The base of our optimizers: state that is saved by name and never dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks

FORMAT_VERSION = 1


@dataclass
class _Ledger:
    """Bookkeeping, kept in a plain object so that Keras and TF do not track it."""

    variables: dict[str, Any] = field(default_factory=dict)
    initial: dict[str, Any] = field(default_factory=dict)
    held: dict[str, np.ndarray] | None = None
    misfit: str | None = None


class ResumableOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that resumes from a file whether or not it is built.

    Subclasses make their variables with `_add_state`, in `__init__` or in
    `_build_state`. A file holds them by name, beside `format_version`, `kind`
    and `built`. `tf.train.Checkpoint` goes by order of creation instead, so
    both the names and the order are part of the saved format.
    """

    #: Files open only into an optimizer of the same kind.
    _kind: str

    def __init__(self, **kwargs: Any) -> None:
        if keras.config.backend() != "tensorflow":
            raise ValueError(
                f"{type(self).__name__} needs Keras's TensorFlow backend, but the "
                f"backend is {keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow."
            )
        super().__init__(**kwargs)
        self._ledger = _Ledger()

    def _add_state(
        self, name: str, shape: Sequence[int], dtype: Any, initial: Any = 0
    ) -> keras.Variable:
        """Create a saved variable filled with the scalar `initial`."""
        variable = self.add_variable(
            shape=tuple(shape),
            initializer=lambda shape, dtype: tf.fill(
                tf.constant(shape, tf.int64), tf.constant(initial, dtype)
            ),
            dtype=tf.as_dtype(dtype).name,
            name=name,
        )
        self._ledger.variables[name] = variable
        self._ledger.initial[name] = initial
        return variable

    def _build_state(self, variables: Sequence[Any]) -> None:
        """Create the state that depends on the trained variables."""
        raise NotImplementedError

    def build(self, variables: Sequence[Any]) -> None:
        """Create the optimizer's variables, and fill in any state loaded earlier."""
        if self.built:
            return
        ledger = self._ledger
        if ledger.misfit:
            raise ValueError(ledger.misfit)
        before = self._state_by_name()
        with tf.init_scope():
            self._build_state(list(variables))
            super().build(list(variables))
            if ledger.held is None:
                return
            added = {k: v for k, v in self._state_by_name().items() if k not in before}
            try:
                self._restore(ledger.held, added)
            except ValueError as error:
                # A retry must fail in the same way, and not start afresh.
                self.built, ledger.misfit = False, str(error)
                raise
            ledger.held = None

    def _state_by_name(self) -> dict[str, Any]:
        """All own variables. Those that Keras made are numbered in order."""
        named = self._ledger.variables
        ours = {id(variable) for variable in named.values()}
        stock = [v for v in super().variables if id(v) not in ours]
        return {f"keras_{i}": v for i, v in enumerate(stock)} | named

    def save_own_variables(self, store: Any) -> None:
        """Write the state, or the loaded state that still waits for `build`."""
        entries = dict(self._ledger.held or {})
        built = self.built or bool(entries)
        entries |= {k: v.numpy() for k, v in self._state_by_name().items()}
        entries["format_version"] = np.int64(FORMAT_VERSION)
        entries["kind"] = np.frombuffer(self._kind.encode(), np.uint8)
        entries["built"] = np.int64(built)
        for name, value in entries.items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        """Read the state. What needs `build` first is held until then."""
        saved = {name: np.array(store[name]) for name in list(store.keys())}
        if "kind" not in saved or saved.pop("kind").tobytes() != self._kind.encode():
            _checks.warn(
                f"The file holds no {self._kind} state: it was saved with another "
                "optimizer or with none. The weights are loaded, and the optimizer "
                "is left as it was."
            )
            return
        version = int(saved.pop("format_version"))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"The optimizer state has format {version}, but this release reads "
                f"formats up to {FORMAT_VERSION}. Upgrade {_checks.PACKAGE}."
            )
        saved_built = bool(saved.pop("built"))
        state = self._state_by_name()
        if self.built and not saved_built:
            initial = self._ledger.initial
            saved = {
                name: np.full(v.shape, initial.get(name, 0), v.numpy().dtype)
                for name, v in state.items()
            } | saved
        held = None
        if saved_built and not self.built:
            held = {name: saved.pop(name) for name in saved.keys() - state.keys()}
        self._restore(saved, state)
        self._ledger.held = held

    def _restore(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Assign all of `saved` to `state`, or nothing if any part does not fit."""
        for name in sorted(saved.keys() | state.keys()):
            found, expected = _describe(saved.get(name)), _describe(state.get(name))
            if found != expected:
                raise ValueError(
                    f"The saved {self._kind} state does not fit: its `{name}` is "
                    f"{found}, but this optimizer's is {expected}. Use the model and "
                    "optimizer arguments that it was saved with. To keep only the "
                    "weights, load them and then compile with a new optimizer."
                )
        for name, variable in state.items():
            variable.assign(saved[name])


def _describe(value: Any) -> str:
    return "absent" if value is None else f"of shape {tuple(value.shape)}"
