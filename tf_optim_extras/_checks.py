"""Argument checks. Each returns the plain Python value or raises a clear error."""

import inspect
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

PACKAGE = "tf_optim_extras"


class UsageWarning(UserWarning):
    """The category of every warning that this package issues."""


def warn(message: str) -> None:
    """Issue a warning that points at the first caller outside the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(f"{PACKAGE}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UsageWarning, stacklevel=level)


def _number(name: str, value: Any, kind: str) -> int | float:
    plain = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(plain, np.ndarray | np.generic) and plain.ndim == 0:
        plain = plain.item()
    if isinstance(plain, bool) or not isinstance(plain, int | float):
        raise TypeError(
            f"`{name}` must be {kind}: pass a Python or NumPy number, or an eager "
            f"scalar tensor. Received: {name}={value!r}"
        )
    return plain


def real(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    """Return `value` as a finite float within the given bounds."""
    number = float(_number(name, value, "a number"))
    bounds = [
        ("above", above, operator.gt),
        ("at least", at_least, operator.ge),
        ("below", below, operator.lt),
        ("at most", at_most, operator.le),
    ]
    given = [(word, bound, holds) for word, bound, holds in bounds if bound is not None]
    if math.isfinite(number) and all(holds(number, bound) for _, bound, holds in given):
        return number
    limits = " and".join(f" {word} {bound:g}" for word, bound, _ in given)
    raise ValueError(
        f"`{name}` must be a finite number{limits}. Received: {name}={number!r}"
    )


def integer(name: str, value: Any, *, at_least: int = 0) -> int:
    """Return `value` as an int. Whole floats such as 1e4 are accepted."""
    number = _number(name, value, "an integer")
    if not math.isfinite(number) or number != int(number) or number < at_least:
        raise ValueError(
            f"`{name}` must be an integer of at least {at_least}. "
            f"Received: {name}={number!r}"
        )
    return int(number)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    """Return the one of `options` that `value` spells, in any letter case."""
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    listed = ", ".join(map(repr, options))
    raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")


def switch(name: str, value: Any) -> bool | Literal["auto"]:
    """Return True, False or "auto"."""
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise ValueError(
        f"`{name}` must be True, False or 'auto'. Received: {name}={value!r}"
    )


def function(name: str, value: Any, signature: str) -> None:
    """Require a callable. `signature` shows how it will be called."""
    if not callable(value):
        raise TypeError(
            f"`{name}` must be a function, called as `{signature}`. "
            f"Received: {name}={value!r}"
        )


def not_legacy(name: str, value: Any) -> None:
    """Refuse an object made with Keras 2 (`tf_keras`)."""
    if any(c.__module__.split(".")[0] == "tf_keras" for c in type(value).__mro__):
        raise TypeError(
            f"`{name}` must be a Keras 3 object, but it is a legacy `tf_keras` "
            f"{type(value).__name__}. Build it with `import keras`, and unset "
            "TF_USE_LEGACY_KERAS if you reach Keras through `tf.keras`."
        )


def eager(what: str) -> None:
    """Refuse to run `what` while a `tf.function` is being traced."""
    if not tf.executing_eagerly():
        raise ValueError(
            f"{what} runs Python code and cannot be traced. Call it outside "
            "`tf.function`."
        )
