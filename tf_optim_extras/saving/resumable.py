"""Optimizer state as arrays by name, which every kind of file is written from."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, casts, devices
from tf_optim_extras._types import Entries, KerasStore, Nest, Optimizer, Variable
from tf_optim_extras.saving import formats, refitting
from tf_optim_extras.saving.formats import FORMAT_VERSION, migrated
from tf_optim_extras.variables import backing

_ADVICE = "To resume, use the same optimizer arguments and trainable variables."
_HELD = "held/"


class MisfitError(ValueError):
    """Saved state has other names or shapes than the optimizer's."""


@dataclass
class _Ledger:
    """Bookkeeping, kept in a plain object so that Keras and TF do not track it."""

    variables: dict[str, Variable] = field(default_factory=dict)
    initial: dict[str, float] = field(default_factory=dict)
    #: The names of the variables that `build` made.
    from_build: set[str] = field(default_factory=set)
    #: Those of formats after the first, and their values from a checkpoint.
    later: set[str] = field(default_factory=set)
    waiting: Entries = field(default_factory=dict)
    #: Loaded state that waits for `build`.
    held: Entries | None = None


class ResumableOptimizer(keras.optimizers.Optimizer, tf.train.experimental.PythonState):
    """A Keras optimizer that resumes from a file whether or not it is built.

    Subclasses make their variables with `_add_state`, in `__init__` or in
    `_build_state`. `formats` says how they are saved.
    """

    #: Files open only into an optimizer of the same kind.
    _kind: str
    built: bool

    def __init__(self, **kwargs: Nest) -> None:
        _checks.tensorflow_backend(type(self).__name__)
        # Not a numbered name: TensorFlow keeps a kernel for each new variable name.
        name = kwargs.pop("name", None) or type(self).__name__.lower()
        super().__init__(name=name, **kwargs)
        self._ledger = _Ledger()

    def _add_state(
        self, name: str, shape: Sequence[int], dtype: tf.DType | str, initial: float = 0
    ) -> keras.Variable:
        """Create a saved variable that is filled with `initial`."""
        self._ledger.initial[name] = initial
        with tf.init_scope():
            sizes = tf.constant(tuple(shape), tf.int64)
            return self._add_saved(name, tf.fill(sizes, tf.constant(initial, dtype)))

    def _add_saved(self, name: str, value: tf.Tensor) -> keras.Variable:
        """Create a saved variable with this value."""
        create = self.add_variable
        if formats.is_added(self._kind, name):
            # A checkpoint must not track it, or older ones would seem incomplete.
            create = functools.partial(keras.Variable, trainable=False)
            self._ledger.later.add(name)
        variable = self._ledger.variables[name] = create(
            shape=tuple(value.shape),
            initializer=lambda shape, dtype: value,
            dtype=value.dtype.name,
            name=name,
        )
        return variable

    def _build_state(self, variables: Sequence[Variable]) -> None:
        """Create the state that depends on the trained variables."""
        raise NotImplementedError

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the optimizer's variables, and fill in any state loaded earlier."""
        if self.built:
            return
        ledger = self._ledger
        before = self._state_by_name()
        with tf.init_scope():
            factors = before.get(refitting.FACTORS)
            if ledger.held and factors is not None and factors.shape[0]:
                # They are those of the saved variables, so they are fitted too.
                ledger.held[refitting.FACTORS] = factors.numpy()
            with contextlib.ExitStack() as stack:
                if variables := list(variables):
                    stack.enter_context(devices.beside(backing(variables[0])))
                self._build_state(variables)
            super().build(variables)
            added = {k: v for k, v in self._state_by_name().items() if k not in before}
            ledger.from_build = set(added)
            for variable in added.values():
                # A `tf.train.Checkpoint` that waited has filled only the first.
                first, *others = copies(variable)
                for copy in others:
                    copy.assign(first)
            waiting, held = ledger.waiting, ledger.held
            ledger.waiting, ledger.held = {}, None
            self._restore(waiting, {name: ledger.variables[name] for name in waiting})
            if held is not None:
                self._restore_held(held)

    def _restore_held(self, held: Entries) -> None:
        state = self._state_by_name()
        # The others have been loaded, and may have been changed since.
        fresh = {k: v for k, v in state.items() if k in self._ledger.from_build}
        if refitting.FACTORS in held:
            fresh[refitting.FACTORS] = state[refitting.FACTORS]
        try:
            self._restore(fitted(self, held, fresh), fresh)
        except MisfitError as error:
            _checks.warn(
                f"{error} The optimizer keeps the saved count of steps and rate, and "
                f"otherwise starts afresh. {_ADVICE}"
            )

    def _state_by_name(self) -> dict[str, Variable]:
        """All own variables. Those that Keras made are numbered in order."""
        named = self._ledger.variables
        ours = {id(variable) for variable in named.values()}
        stock = [v for v in super().variables if id(v) not in ours]
        return {f"keras_{i}": v for i, v in enumerate(stock)} | named

    def _state_after_build(self) -> Entries:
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

    def save_own_variables(self, store: KerasStore) -> None:
        """Write the state, or the loaded state that still waits for `build`."""
        self._warn_if_state_is_out_of_reach()
        held, state = self._ledger.held, self._state_by_name()
        entries = {name: v.numpy() for name, v in state.items()} | (held or {})
        if self.built:
            entries[refitting.ENTRY] = refitting.Roster.of(self, state).entry()
        entries["format_version"] = np.int64(FORMAT_VERSION)
        entries["kind"] = np.frombuffer(self._kind.encode(), np.uint8)
        entries["built"] = np.int64(self.built or held is not None)
        for name in sorted(entries):
            store[name] = entries[name]

    def _warn_if_state_is_out_of_reach(self) -> None:
        # An optimizer that has stepped and is not built was read from a checkpoint.
        if not self.built and self._ledger.held is None and self.iterations.numpy():
            _checks.warn(
                f"The {self._kind} state from a `tf.train.Checkpoint` arrives only "
                "when the optimizer is built, so this file will lack it. Call "
                "`optimizer.build(variables)` before you save."
            )

    def load_own_variables(self, store: KerasStore) -> None:
        """Read the state. What needs `build` first is held until then.

        State that does not fit is left out with a warning, as in Keras, so that
        the weights in the same file arrive.
        """
        try:
            self._loader(store)()
        except MisfitError as error:
            _checks.warn(
                f"{error} The weights are loaded, and the optimizer is left as it was. "
                f"{_ADVICE}"
            )

    def _loader(self, store: KerasStore) -> Callable[[], None]:
        """Check saved state, and return the call that loads it."""
        saved = {name: np.array(store[name]) for name in list(store.keys())}
        header = {k: saved.pop(k, None) for k in ("kind", "format_version", "built")}
        kind, version, saved_built = header.values()
        foreign = kind is not None and kind.tobytes() != self._kind.encode()
        if foreign or all(entry is None for entry in header.values()):
            raise MisfitError(
                f"The file holds no {self._kind} state: it was saved with another "
                "optimizer or with none."
            )
        _require_readable(version)
        if missing := [name for name, entry in header.items() if entry is None]:
            raise ValueError(
                f"The saved {self._kind} state is damaged: `{missing[0]}` is absent. "
                "Use another copy of the file."
            )
        saved = migrated(self._kind, saved, int(version or 1))
        ledger, state, held = self._ledger, self._state_by_name(), None
        if self.built and not saved_built:
            saved = self._state_after_build() | saved
        if saved_built and not self.built:
            held = {name: saved.pop(name) for name in saved.keys() - state.keys()}
        write = checked_writer(self._kind, fitted(self, saved, state), state)

        def load() -> None:
            write()
            ledger.held, ledger.waiting = held, {}

        return load

    def serialize(self) -> bytes:
        """For `tf.train.Checkpoint`: the version, and the state that it misses."""
        ledger, buffer = self._ledger, io.BytesIO()
        later: Nest = {}
        # A SavedModel asks twice: in its graph, and eagerly for what it writes.
        if tf.executing_eagerly():
            self._warn_if_state_is_out_of_reach()
            later = {name: ledger.variables[name].numpy() for name in ledger.later}
            later |= ledger.waiting
            later |= {_HELD + name: v for name, v in (ledger.held or {}).items()}
        np.savez(buffer, format_version=FORMAT_VERSION, **later)
        return buffer.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        """For `tf.train.Checkpoint`: read what `serialize` wrote."""
        saved, ledger = dict(np.load(io.BytesIO(string_value))), self._ledger
        version = saved.pop("format_version")
        _require_readable(version)
        names = [name for name in saved if name.startswith(_HELD)]
        held = {name.removeprefix(_HELD): saved.pop(name) for name in names}
        held = held and migrated(self._kind, held, int(version))
        if not self.built:
            ledger.waiting, ledger.held = saved, held or None
            return
        self._restore(saved, {name: ledger.variables[name] for name in saved})
        if held:
            self._restore_held(held)

    def _restore(self, saved: Entries, state: Mapping[str, Variable]) -> None:
        """Assign all of `saved` to `state`, or nothing if any part does not fit."""
        checked_writer(self._kind, saved, state)()


def fitted(
    optimizer: Optimizer, saved: Entries, state: Mapping[str, Variable]
) -> Entries:
    """Return saved entries for `state`, allowing for layers that have been frozen."""
    roster = saved.get(refitting.ENTRY)
    saved = {name: value for name, value in saved.items() if name != refitting.ENTRY}
    if roster is None:
        return saved
    before, now = refitting.Roster.read(roster), refitting.Roster.of(optimizer, state)
    sources = refitting.sources(before, now)
    if sources is None:
        return saved
    if isinstance(optimizer, ResumableOptimizer):
        blank = optimizer._state_after_build()
    else:
        blank = {name: state[name].numpy() for name in now.owners}
    return refitting.refitted(saved, before, now, sources, list(state), blank) or saved


def checked_writer(
    kind: str, saved: Entries, state: Mapping[str, Variable]
) -> Callable[[], None]:
    """Return the call that assigns `saved` to `state`, if names and shapes agree."""
    for name in sorted(saved.keys() | state.keys()):
        value, variable = saved.get(name), state.get(name)
        is_vector = value is not None and value.ndim == 1
        if is_vector and getattr(variable, "resizable", False):
            continue
        found, expected = _describe(value), _describe(variable)
        if found != expected:
            known_as = "" if variable is None else f" ({variable.name})"
            raise MisfitError(
                f"The saved {kind} state does not fit: its `{name}`{known_as} is "
                f"{found}, but this optimizer's is {expected}."
            )
        dtype = tf.as_dtype(state[name].dtype)
        if casts.overflows(saved[name], dtype.as_numpy_dtype):
            raise MisfitError(
                f"The saved {kind} state does not fit: its `{name}` is beyond the "
                f"range of {dtype.name}."
            )

    def write() -> None:
        for name, variable in state.items():
            for copy in copies(variable):
                copy.assign(np.asarray(saved[name], copy.dtype.as_numpy_dtype))

    return write


def state_by_name(optimizer: Optimizer) -> dict[str, Variable]:
    """Return the variables: ours by name, and Keras's by number as it saves them."""
    if isinstance(optimizer, ResumableOptimizer):
        return optimizer._state_by_name()
    return {str(i): variable for i, variable in enumerate(optimizer.variables)}


def _require_readable(version: np.ndarray | None) -> None:
    if version is not None and version > FORMAT_VERSION:
        raise ValueError(
            f"The optimizer state has format {version}, but this release reads "
            f"formats up to {FORMAT_VERSION}. Upgrade {_checks.PACKAGE}."
        )


def copies(variable: keras.Variable) -> Sequence[tf.Variable]:
    """Each replica's copy. Inside `strategy.run`, `assign` reaches only one."""
    return tf.distribute.get_strategy().experimental_local_results(variable.value)


def _describe(value: np.ndarray | Variable | None) -> str:
    return "absent" if value is None else f"of shape {tuple(value.shape)}"


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizer, and those inside it whose state it does not save."""
    return [optimizer, *(part for each in _inside(optimizer) for part in parts(each))]


def entries_of(part: Optimizer) -> Entries:
    """Return the state of one of `parts`."""
    if not isinstance(part, ResumableOptimizer):
        own = {name: variable.numpy() for name, variable in _own(part).items()}
        if part.built:
            own[refitting.ENTRY] = refitting.Roster.of(part, _own(part)).entry()
        return own
    entries: Entries = {}
    part.save_own_variables(entries)
    return entries


def loader(part: Optimizer, entries: Entries) -> Callable[[], None]:
    """Return a call that loads what `entries_of` gave, or raise `MisfitError`."""
    if isinstance(part, ResumableOptimizer):
        return part._loader(entries)
    state = _own(part)
    return checked_writer(type(part).__name__, fitted(part, entries, state), state)


def _inside(optimizer: Optimizer) -> list[Optimizer]:
    if isinstance(optimizer, ResumableOptimizer):
        return []
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", [] if inner is None else [inner]))


def _own(optimizer: Optimizer) -> dict[str, Variable]:
    others = {
        id(variable) for each in _inside(optimizer) for variable in each.variables
    }
    own = [variable for variable in optimizer.variables if id(variable) not in others]
    return {str(place): variable for place, variable in enumerate(own)}
