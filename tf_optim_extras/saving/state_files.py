"""Saving and loading whatever `minimize` trains, with its optimizer."""

import collections
import contextlib
import os
import pathlib
import re
import shutil
import stat
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator

import h5py
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks, casts
from tf_optim_extras._internals import trained_variables
from tf_optim_extras._types import Entries, Nest, Optimizer, Variable
from tf_optim_extras.saving import refitting, resumable
from tf_optim_extras.variables import backing, collect_all, keys_in, strategy_of
from tf_optim_extras.wrappers import chain

# The file has the groups `variables`, by position, and `optimizer`, with one
# subgroup for each of `resumable.parts` and the positions `trained` as a dataset.
# Since 3, each dataset has a `crc32`, and each variable its `keys` and `own_name`.
_FORMAT = 3
_FORMAT_KEY = "tf_optim_extras_state"
_WEIGHTS_ALONE = "Nothing was loaded. Leave out `optimizer` to load the weights alone."
_OTHER_VARIABLES = (
    "Nothing was loaded. Pass the models and variables that it was saved from."
)
_MADE_UP = re.compile(r"^[vV]ariable(_\d+)?(:0)?$")
# A path object has only one slash after the scheme. One letter is a drive.
_URL = re.compile(r"[A-Za-z][\w+.-]+:[/\\]")


def save_state(
    path: str | os.PathLike[str], variables: Nest, optimizer: Optimizer | None = None
) -> None:
    """Write variables and an optimizer's state to one file.

    The file is replaced in one step, so a crash leaves the old one or the new.

    Args:
        path: a local name that ends in `.weights.h5`.
        variables: what `minimize` takes. Non-trainable weights are saved too.
        optimizer: the optimizer that trains them, if its state is wanted.

    Example:

    >>> x, optimizer = tf.Variable([1.0, 2.0]), toe.LBFGS()
    >>> loss = lambda: tf.reduce_sum(tf.cosh(x))
    >>> _ = toe.minimize(loss, x, optimizer, max_iterations=2, jit_compile=False)
    >>> toe.save_state("run.weights.h5", x, optimizer)
    """
    target, found, optimizer = _arguments("save_state", path, variables, optimizer)
    # From this version on, HDF5 has checksums for its own structures.
    with _replacing(target) as scratch, h5py.File(scratch, "w", libver="v108") as file:
        file.attrs[_FORMAT_KEY] = _FORMAT
        for place, (variable, label) in enumerate(_labelled(variables, found)):
            entry = _write(file, f"variables/{place}", backing(variable).numpy())
            texts = _checks.describe_variable(variable), *label
            entry.attrs.update(
                zip(("name", "keys", "own_name"), map(_bytes, texts), strict=True)
            )
        if optimizer is None:
            return
        group = file.create_group("optimizer")
        group.attrs["class"] = _bytes(type(optimizer).__name__)
        if optimizer.built:
            _write(group, "trained", _places(optimizer, found))
        for place, part in enumerate(resumable.parts(optimizer)):
            for name, value in resumable.entries_of(part).items():
                _write(group, f"parts/{place}/{name}", value)


def load_state(
    path: str | os.PathLike[str], variables: Nest, optimizer: Optimizer | None = None
) -> None:
    """Read a file of `save_state`: all of it or, if anything does not fit, nothing.

    If layers have since been frozen, the optimizer gets its state for the others.

    Args:
        path: the file.
        variables: built variables, in the order and under the keys that they had.
        optimizer: one with the same arguments as the saved one. It need not be built.

    Example:

    >>> toe.save_state("run.weights.h5", {"rate": tf.Variable(2.5)})
    >>> rate = tf.Variable(0.0)
    >>> toe.load_state("run.weights.h5", {"rate": rate})
    >>> float(rate)
    2.5
    """
    source, found, optimizer = _arguments("load_state", path, variables, optimizer)
    if not source.is_file():
        raise FileNotFoundError(f"`path` names no file. Received: path={str(path)!r}")
    try:
        with h5py.File(source, "r") as file:
            _require_ours(file)
            found = _in_saved_order(file, variables, found)
            values = _read_variables(file["variables"], found)
            writes = (
                [] if optimizer is None else _read_optimizer(file, optimizer, found)
            )
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(
            f"{str(path)!r} is damaged, or is no file of `save_state` ({error}). "
            "Nothing was loaded."
        ) from None
    with _checks.uninterrupted():
        for variable, value in zip(found, values, strict=True):
            backing(variable).assign(value)
        for write in writes:
            write()


def _arguments(
    function: str, path: object, variables: Nest, optimizer: Optimizer
) -> tuple[pathlib.Path, list[Variable], Optimizer | None]:
    _checks.eager(f"`{function}`")
    if not isinstance(path, str | os.PathLike) or not str(path).endswith(".weights.h5"):
        raise ValueError(
            f"`path` must be a file name that ends in `.weights.h5`. Received: {path=}"
        )
    if _URL.match(os.fspath(path)):
        raise ValueError(
            f"`path` must be a local file, but {os.fspath(path)!r} is a URL. Use a "
            "local copy, and move it with `tf.io.gfile.copy`."
        )
    found = collect_all(variables, "variables")
    if not found:
        raise ValueError("`variables` holds no variables. Pass what `minimize` trains.")
    if optimizer is not None:
        _checks.optimizer(optimizer)
    # A TFP solver keeps nothing between calls.
    has_state = isinstance(optimizer, keras.optimizers.Optimizer)
    file = pathlib.Path(path).expanduser().resolve()
    return file, found, optimizer if has_state else None


@contextlib.contextmanager
def _replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Give a path to write, which becomes `target` once it is wholly on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    old = target.stat() if target.exists() else None
    try:
        scratch.touch(0o666 if old is None else 0o600)
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        if old is not None:
            _give_access_of(old, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _give_access_of(old: os.stat_result, path: pathlib.Path) -> None:
    """Let nobody read the new file who could not read the old."""
    mode = stat.S_IMODE(old.st_mode)
    if path.stat().st_gid != old.st_gid:
        try:
            shutil.chown(path, group=old.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG
    path.chmod(mode)


def _bytes(text: str) -> np.bytes_:
    """Text of variable length has no checksum, and HDF5 can hang if it is damaged."""
    return np.bytes_(text.encode())


def _text(entry: h5py.HLObject, attribute: str) -> str:
    return tf.compat.as_str(entry.attrs[attribute])


def _write(group: h5py.Group, name: str, value: ArrayLike) -> h5py.Dataset:
    array = np.asarray(value)
    array = array.astype("float32") if array.dtype.name == "bfloat16" else array
    entry = group.create_dataset(name, data=array)
    entry.attrs["crc32"] = _checksum(array)
    return entry


def _read(entry: h5py.Dataset) -> np.ndarray:
    value = np.asarray(entry[()])
    is_checked = "crc32" in entry.attrs or entry.file.attrs[_FORMAT_KEY] >= _FORMAT
    if is_checked and entry.attrs["crc32"] != _checksum(value):
        raise OSError(f"the checksum of {entry.name} is wrong")
    return value


def _checksum(value: ArrayLike) -> int:
    array = np.asarray(value)
    return zlib.crc32(
        (array.astype(bytes) if array.dtype == object else array).tobytes()
    )


def _labelled(
    variables: Nest, found: list[Variable]
) -> list[tuple[Variable, tuple[str, str]]]:
    """Give each variable its keys, and its name unless that was made up for it."""
    keys = keys_in(variables)
    return [
        (v, (keys.get(id(backing(v)), ""), _MADE_UP.sub("", v.name).removesuffix(":0")))
        for v in found
    ]


def _in_saved_order(
    file: h5py.File, variables: Nest, found: list[Variable]
) -> list[Variable]:
    """Match variables by key, then by name if the names agree, and then in order."""
    group = file["variables"]
    if len(group) != len(found):
        raise ValueError(
            f"The file holds {len(group)} variables, but `variables` has {len(found)}. "
            f"{_OTHER_VARIABLES}"
        )
    if file.attrs[_FORMAT_KEY] < _FORMAT:
        return found
    entries = [group[str(place)] for place in range(len(found))]
    saved = [(_text(entry, "keys"), _text(entry, "own_name")) for entry in entries]
    present = _labelled(variables, found)
    for depth in (2, 1):
        queues = collections.defaultdict(list)
        for variable, label in reversed(present):
            queues[label[:depth]].append(variable)
        with contextlib.suppress(IndexError):
            return [queues[label[:depth]].pop() for label in saved]
    theirs = collections.Counter(keys for keys, _ in saved)
    ours = collections.Counter(keys for _, (keys, _) in present)
    raise ValueError(
        f"The file holds variables under {_listed(theirs - ours)}, where `variables` "
        f"has them under {_listed(ours - theirs)}. Nothing was loaded. Pass them under "
        "the keys and attributes that they were saved with."
    )


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(repr(key) if key else "no key" for key in list(keys)[:5])


def _places(optimizer: Optimizer, found: list[Variable]) -> np.ndarray:
    """Return where in `found` the variables of a built optimizer are."""
    trained = trained_variables(chain(optimizer)[-1])
    places = {id(backing(variable)): place for place, variable in enumerate(found)}
    for variable in trained:
        if id(backing(variable)) not in places:
            raise ValueError(
                f"`optimizer` trains {_checks.describe_variable(variable)}, which is "
                "not among `variables`, so the run could not be resumed. Pass all that "
                "you passed to `minimize`."
            )
    return np.array([places[id(backing(variable))] for variable in trained], "int64")


def _require_ours(file: h5py.File) -> None:
    if _FORMAT_KEY not in file.attrs:
        raise ValueError(
            f"{file.filename!r} was not written by `save_state`. If it comes from "
            "`model.save_weights`, read it with `model.load_weights`."
        )
    if file.attrs[_FORMAT_KEY] > _FORMAT:
        raise ValueError(
            f"{file.filename!r} has format {file.attrs[_FORMAT_KEY]}, but this release "
            f"reads formats up to {_FORMAT}. Upgrade {_checks.PACKAGE}."
        )


def _read_variables(group: h5py.Group, found: list[Variable]) -> list[np.ndarray]:
    values = []
    for place, variable in enumerate(found):
        entry, target = group[str(place)], backing(variable)
        dtype = target.dtype.as_numpy_dtype
        floats = entry.dtype.kind == "f" and target.dtype.is_floating
        # A single string is saved at its own length.
        alike = floats or entry.dtype.kind.replace("S", "O") == np.dtype(dtype).kind
        if not (alike and target.shape.is_compatible_with(entry.shape)):
            raise ValueError(
                f"Variable {place} of the file is {_text(entry, 'name')} "
                f"({entry.dtype}), but that of `variables` is "
                f"{_checks.describe_variable(variable)} ({target.dtype.name}). "
                f"{_OTHER_VARIABLES}"
            )
        if casts.is_out_of_range(value := _read(entry), dtype):
            raise ValueError(
                f"The saved values of {_checks.describe_variable(variable)} are beyond "
                f"the range of {target.dtype.name}. Nothing was loaded. Create it with "
                f"dtype={entry.dtype.name!r}."
            )
        values.append(value.astype(dtype))
    return values


def _read_optimizer(
    file: h5py.File, optimizer: Optimizer, found: list[Variable]
) -> list[Callable[[], None]]:
    """Check the optimizer's state, and return the calls that will write it."""
    name = type(optimizer).__name__
    saved = _text(file["optimizer"], "class") if "optimizer" in file else "no optimizer"
    if saved != name:
        raise ValueError(
            f"The file was saved with {saved}, but `optimizer` is a {name}. "
            f"{_WEIGHTS_ALONE}"
        )
    group = file["optimizer"]
    trained: list[Variable] = []
    if "trained" in group:
        trained = [found[place] for place in _read(group["trained"])]
        remaining = [variable for variable in trained if variable.trainable]
        if not optimizer.built:
            strategy = strategy_of([backing(variable) for variable in trained])
            with (strategy or tf.distribute.get_strategy()).scope():
                optimizer.build(remaining or trained)
        own = [found[place] for place in _places(optimizer, found)]
        if [*map(id, own)] not in ([*map(id, trained)], [*map(id, remaining)]):
            raise ValueError(
                f"`optimizer` trains other variables than the saved {name} did. "
                f"{_WEIGHTS_ALONE}"
            )
        if len(own) < len(trained) and refitting.ENTRY not in group["parts/0"]:
            frozen = next(variable for variable in trained if not variable.trainable)
            _checks.warn(
                f"The saved {name} trained {_checks.describe_variable(frozen)}, which "
                "is now frozen, and the file is too old to tell its state from the "
                "rest. The weights are loaded, and the optimizer starts afresh."
            )
            return []

    def entries(saved: h5py.Group) -> Entries:
        read = {key: _read(saved[key]) for key in saved}
        if refitting.ENTRY in read:
            roster = refitting.Roster.read(read[refitting.ENTRY])
            if len(roster.trained) == len(trained):
                flags = [variable.trainable for variable in trained]
                read[refitting.ENTRY] = roster.with_trainable(flags).entry()
        return read

    parts, saved_parts = resumable.parts(optimizer), group["parts"]
    try:
        if len(parts) != len(saved_parts):
            raise resumable.MisfitError(f"The saved {name} wraps other optimizers.")
        return [
            resumable.loader(part, entries(saved_parts[str(i)]))
            for i, part in enumerate(parts)
        ]
    except resumable.MisfitError as error:
        raise ValueError(f"{error} {_WEIGHTS_ALONE}") from None
