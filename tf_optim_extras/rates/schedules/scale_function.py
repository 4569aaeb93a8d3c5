"""Checking and saving the `scale_fn` of a cyclical schedule."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import NoReturn, Self, TypeAlias

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, TensorLike
from tf_optim_extras.problem import programs
from tf_optim_extras.rates.schedules.base import float64

ScaleFunction: TypeAlias = Callable[[tf.Tensor], TensorLike]

_HOW_TO_SAVE = (
    "Define it with `def`, decorate it with "
    "`@keras.saving.register_keras_serializable()`, and import it before loading. "
    "`model.save_weights` works with any `scale_fn`."
)


def argument_dtype(scale_fn: ScaleFunction) -> str:
    """Try `scale_fn` at 1, and return the most precise dtype that it accepts.

    Functions written for tensorflow-addons may hold float32 tensors, which
    TensorFlow does not mix with float64.
    """
    _checks.function("scale_fn", scale_fn, "scale_fn(cycle_or_step)")
    with tf.init_scope():
        dtype = "float64"
        try:
            # Only a traced call is as strict about dtypes as training will be.
            scale = _traced_at_one(scale_fn, dtype)
        except (TypeError, ValueError):
            dtype = "float32"
            try:
                scale = _traced_at_one(scale_fn, dtype)
            except Exception as error:
                error.add_note(
                    "`scale_fn` must take one float tensor and return a number or a "
                    "tensor, using only arithmetic and TensorFlow or Keras ops."
                )
                raise
        _checks.real("scale_fn(1)", scale, at_least=0)
    return dtype


def _traced_at_one(scale_fn: ScaleFunction, dtype: str) -> tf.Tensor:
    one = tf.ones([], dtype)
    return programs.trace(lambda z: float64(scale_fn(z)), one)(one)


class _Carrier(str):
    """A string of a function's config, which also keeps the function.

    Keras's serializer passes strings on as they are. JSON and pickle see only the
    text, so a file holds and permits exactly what it would without this class.
    """

    function: ScaleFunction

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


@dataclasses.dataclass(frozen=True)
class _Unsaveable:
    """A function that serves `from_config`, and raises when Keras saves it."""

    function: ScaleFunction
    reason: str

    def get_config(self) -> NoReturn:
        raise ValueError(f"`scale_fn` cannot be saved: {self.reason}. {_HOW_TO_SAVE}")


def serialize(scale_fn: ScaleFunction) -> Config | _Unsaveable:
    """Return the entry of `scale_fn` in a config."""
    is_lambda = inspect.isfunction(scale_fn) and scale_fn.__name__ == "<lambda>"
    # Keras would save the bytecode alone, which then fails once loaded.
    if is_lambda and (names := sorted(inspect.getclosurevars(scale_fn).globals)):
        reason = f"it is a lambda that uses the global names {names}"
        return _Unsaveable(scale_fn, reason)
    try:
        config = keras.saving.serialize_keras_object(scale_fn)
    except (TypeError, OSError):
        return _Unsaveable(scale_fn, f"Keras cannot serialize {scale_fn!r}")
    carrier = _Carrier(config["class_name"])
    carrier.function = scale_fn
    return config | {"class_name": carrier}


def deserialize(
    entry: Config | _Unsaveable | ScaleFunction | None,
) -> ScaleFunction | None:
    """Return the function behind an entry from `serialize`, or from a file."""
    if isinstance(entry, _Unsaveable):
        return entry.function
    if not isinstance(entry, dict):
        return entry
    if isinstance(carrier := entry.get("class_name"), _Carrier):
        return carrier.function
    return keras.saving.deserialize_keras_object(entry)
