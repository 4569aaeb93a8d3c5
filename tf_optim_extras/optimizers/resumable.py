"""The base of our optimizers: state that is saved by name and never dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks

FORMAT_VERSION = 1
_ADVICE = (
    "Use the model and optimizer arguments that it was saved with. To keep only "
    "the weights, load them before you compile the model."
)


@dataclass
class _Ledger:
    """Bookkeeping, kept in a plain object so that Keras and TF do not track it."""

    variables: dict[str, Any] = field(default_factory=dict)
    initial: dict[str, Any] = field(default_factory=dict)
    #: The names of the variables that `build` made.
    from_build: set[str] = field(default_factory=set)
    #: Loaded state that waits for `build`.
    held: dict[str, np.ndarray] | None = None
    #: Why `build` refused the held state.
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
    built: bool

    def __init__(self, **kwargs: Any) -> None:
        if keras.config.backend() != "tensorflow":
            raise ValueError(
                f"{type(self).__name__} needs Keras's TensorFlow backend, but the "
                f"backend is {keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow."
            )
        # Not a numbered name: TensorFlow keeps a kernel for each new variable name.
        name = kwargs.pop("name", None) or type(self).__name__.lower()
        super().__init__(name=name, **kwargs)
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
            added = {k: v for k, v in self._state_by_name().items() if k not in before}
            ledger.from_build = set(added)
            for variable in added.values():
                # A `tf.train.Checkpoint` that waited has filled only the first.
                first, *others = _copies(variable)
                for copy in others:
                    copy.assign(first)
            if ledger.held is None:
                return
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

    def _state_after_build(self) -> dict[str, np.ndarray]:
        """The values that `build` gave its variables."""
        state, initial = self._state_by_name(), self._ledger.initial
        return {
            name: np.full(
                tuple(state[name].shape),
                initial.get(name, 0),
                tf.as_dtype(state[name].dtype).as_numpy_dtype,
            )
            for name in self._ledger.from_build
        }

    def save_own_variables(self, store: Any) -> None:
        """Write the state, or the loaded state that still waits for `build`."""
        held = self._ledger.held
        state = self._state_by_name()
        if self._ledger.misfit:
            state = {k: state[k] for k in state.keys() - self._ledger.from_build}
        entries = {name: v.numpy() for name, v in state.items()} | (held or {})
        entries["format_version"] = np.int64(FORMAT_VERSION)
        entries["kind"] = np.frombuffer(self._kind.encode(), np.uint8)
        entries["built"] = np.int64(self.built or held is not None)
        for name in sorted(entries):
            store[name] = entries[name]

    def load_own_variables(self, store: Any) -> None:
        """Read the state. What needs `build` first is held until then."""
        saved = {name: np.array(store[name]) for name in list(store.keys())}
        header = {k: saved.pop(k, None) for k in ("kind", "format_version", "built")}
        kind, version, saved_built = header.values()
        foreign = kind is not None and kind.tobytes() != self._kind.encode()
        if foreign or all(entry is None for entry in header.values()):
            _checks.warn(
                f"The file holds no {self._kind} state: it was saved with another "
                "optimizer or with none. The weights are loaded, and the optimizer "
                "is left as it was."
            )
            return
        if version is not None and version > FORMAT_VERSION:
            raise ValueError(
                f"The optimizer state has format {version}, but this release reads "
                f"formats up to {FORMAT_VERSION}. Upgrade {_checks.PACKAGE}."
            )
        if missing := [name for name, entry in header.items() if entry is None]:
            raise ValueError(
                f"The saved {self._kind} state is damaged: `{missing[0]}` is absent. "
                "Use another copy of the file."
            )
        ledger, state, held = self._ledger, self._state_by_name(), None
        complete = self.built or ledger.misfit is not None
        if complete and not saved_built:
            saved = self._state_after_build() | saved
        if saved_built and not complete:
            held = {name: saved.pop(name) for name in saved.keys() - state.keys()}
        self._restore(saved, state)
        self.built, ledger.held, ledger.misfit = complete, held, None

    def _check_fit(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Raise unless `saved` has exactly the names and shapes of `state`."""
        for name in sorted(saved.keys() | state.keys()):
            value, variable = saved.get(name), state.get(name)
            is_vector = value is not None and value.ndim == 1
            if is_vector and getattr(variable, "resizable", False):
                continue
            found, expected = _describe(value), _describe(variable)
            if found != expected:
                known_as = "" if variable is None else f" ({variable.name})"
                raise self._misfit(
                    f"its `{name}`{known_as} is {found}, but this optimizer's is "
                    f"{expected}"
                )

    def _misfit(self, reason: str) -> ValueError:
        return ValueError(
            f"The saved {self._kind} state does not fit: {reason}. {_ADVICE}"
        )

    def _restore(self, saved: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Assign all of `saved` to `state`, or nothing if any part does not fit."""
        self._check_fit(saved, state)
        for name, variable in state.items():
            for copy in _copies(variable):
                copy.assign(np.asarray(saved[name], copy.dtype.as_numpy_dtype))


def _copies(variable: keras.Variable) -> Sequence[tf.Variable]:
    """Each replica's copy. Inside `strategy.run`, `assign` reaches only one."""
    return tf.distribute.get_strategy().experimental_local_results(variable.value)


def _describe(value: Any) -> str:
    return "absent" if value is None else f"of shape {tuple(value.shape)}"
