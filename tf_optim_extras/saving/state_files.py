"""Saving and loading whatever `minimize` trains, with its optimizer."""

import contextlib
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator

import h5py
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._internals import trained_variables
from tf_optim_extras._types import Nest, Optimizer, Variable
from tf_optim_extras.saving import resumable
from tf_optim_extras.variables import backing, collect_all, strategy_of
from tf_optim_extras.wrappers import chain

# The file has the groups `variables`, by position, and `optimizer`, with one
# subgroup for each of `resumable.parts` and the positions `trained` as a dataset.
_FORMAT = 1
_FORMAT_KEY = "tf_optim_extras_state"
_WEIGHTS_ALONE = "Nothing was loaded. Leave out `optimizer` to load the weights alone."


def save_state(
    path: str | os.PathLike[str], variables: Nest, optimizer: Optimizer | None = None
) -> None:
    """Write variables and an optimizer's state to one file.

    The file is replaced in one step, so a crash leaves the old one or the new.

    Args:
        path: a name that ends in `.weights.h5`.
        variables: what `minimize` takes. Non-trainable weights are saved too.
        optimizer: the optimizer that trains them, if its state is wanted.

    Example:

    >>> x, optimizer = tf.Variable([1.0, 2.0]), toe.LBFGS()
    >>> loss = lambda: tf.reduce_sum(tf.cosh(x))
    >>> _ = toe.minimize(loss, x, optimizer, max_iterations=2, jit_compile=False)
    >>> toe.save_state("run.weights.h5", x, optimizer)
    """
    target, found, optimizer = _arguments("save_state", path, variables, optimizer)
    with _replacing(target) as scratch, h5py.File(scratch, "w") as file:
        file.attrs[_FORMAT_KEY] = _FORMAT
        group = file.create_group("variables")
        for place, variable in enumerate(found):
            group[str(place)] = _storable(backing(variable).numpy())
            group[str(place)].attrs["name"] = _checks.describe_variable(variable)
        if optimizer is None:
            return
        group = file.create_group("optimizer")
        group.attrs["class"] = type(optimizer).__name__
        if optimizer.built:
            group["trained"] = _places(optimizer, found)
        for place, part in enumerate(resumable.parts(optimizer)):
            for name, value in resumable.entries_of(part).items():
                group[f"parts/{place}/{name}"] = _storable(value)


def load_state(
    path: str | os.PathLike[str], variables: Nest, optimizer: Optimizer | None = None
) -> None:
    """Read a file of `save_state`: all of it or, if anything does not fit, nothing.

    If a variable that the optimizer trained has since been frozen, its state cannot
    apply. The weights are then loaded with a warning.

    Args:
        path: the file.
        variables: built variables, in the same arrangement as when they were saved.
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
            values = _read_variables(file["variables"], found)
            writes = (
                [] if optimizer is None else _read_optimizer(file, optimizer, found)
            )
    except (OSError, KeyError) as error:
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
    found = collect_all(variables, "variables")
    if not found:
        raise ValueError("`variables` holds no variables. Pass what `minimize` trains.")
    if optimizer is not None:
        _checks.optimizer(optimizer)
    # A TFP solver keeps nothing between calls.
    has_state = isinstance(optimizer, keras.optimizers.Optimizer)
    return pathlib.Path(path).resolve(), found, optimizer if has_state else None


@contextlib.contextmanager
def _replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Give a path to write, which becomes `target` once it is wholly on the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _storable(value: ArrayLike) -> np.ndarray:
    array = np.asarray(value)
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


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
    advice = "Nothing was loaded. Pass the models and variables that it was saved from."
    if len(group) != len(found):
        raise ValueError(
            f"The file holds {len(group)} variables, but `variables` has {len(found)}. "
            f"{advice}"
        )
    values = []
    for place, variable in enumerate(found):
        entry, target = group[str(place)], backing(variable)
        dtype = target.dtype.as_numpy_dtype
        floats = entry.dtype.kind == "f" and target.dtype.is_floating
        alike = floats or entry.dtype.kind == np.dtype(dtype).kind
        if not (alike and target.shape.is_compatible_with(entry.shape)):
            raise ValueError(
                f"Variable {place} of the file is {entry.attrs['name']} "
                f"({entry.dtype}), but that of `variables` is "
                f"{_checks.describe_variable(variable)} ({target.dtype.name}). {advice}"
            )
        values.append(np.asarray(entry[()], dtype))
    return values


def _read_optimizer(
    file: h5py.File, optimizer: Optimizer, found: list[Variable]
) -> list[Callable[[], None]]:
    """Check the optimizer's state, and return the calls that will write it."""
    name = type(optimizer).__name__
    saved = file["optimizer"].attrs["class"] if "optimizer" in file else "no optimizer"
    if saved != name:
        raise ValueError(
            f"The file was saved with {saved}, but `optimizer` is a {name}. "
            f"{_WEIGHTS_ALONE}"
        )
    group = file["optimizer"]
    if "trained" in group:
        trained = [found[place] for place in group["trained"][()]]
        if frozen := [variable for variable in trained if not variable.trainable]:
            _checks.warn(
                f"The saved {name} trained {_checks.describe_variable(frozen[0])}, "
                "which is now frozen, so its state cannot apply. The weights are "
                "loaded, and the optimizer is left as it was."
            )
            return []
        if not optimizer.built:
            strategy = strategy_of([backing(variable) for variable in trained])
            with (strategy or tf.distribute.get_strategy()).scope():
                optimizer.build(trained)
        if list(_places(optimizer, found)) != list(group["trained"]):
            raise ValueError(
                f"`optimizer` trains other variables than the saved {name} did. "
                f"{_WEIGHTS_ALONE}"
            )
    parts, saved_parts = resumable.parts(optimizer), group["parts"]
    try:
        if len(parts) != len(saved_parts):
            raise resumable.MisfitError(f"The saved {name} wraps other optimizers.")
        return [
            resumable.loader(part, {k: v[()] for k, v in saved_parts[str(i)].items()})
            for i, part in enumerate(parts)
        ]
    except resumable.MisfitError as error:
        raise ValueError(f"{error} {_WEIGHTS_ALONE}") from None
