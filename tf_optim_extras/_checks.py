"""Argument checks. Each returns the plain Python value or raises a clear error."""

import contextlib
import inspect
import math
import operator
import signal
import threading
import types
import warnings
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Nest, Switch, Variable

PACKAGE = "tf_optim_extras"


class UsageWarning(UserWarning):
    """The category of every warning that this package issues.

    Use it with the `warnings` module, to silence them or to make them errors.

    Example:

    >>> import warnings
    >>> used, idle = tf.Variable(1.0), tf.Variable(1.0, name="idle")
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", toe.UsageWarning)
    ...     try:
    ...         toe.minimize(lambda: used**2, [used, idle])
    ...     except toe.UsageWarning as warning:
    ...         print(str(warning).partition(" of shape")[0])
    The loss has no gradient with respect to 'idle'
    """


def warn(message: str) -> None:
    """Issue a warning that points at the first caller outside the package."""
    frame, level = inspect.currentframe(), 1
    inside = f"{PACKAGE}.", "contextlib"
    while frame and frame.f_globals.get("__name__", "").startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UsageWarning, stacklevel=level)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends, so that its writes happen together."""
    handler = signal.getsignal(signal.SIGINT)
    if (
        not callable(handler)
        or threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    pressed: list[tuple[int, types.FrameType | None]] = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append((number, frame)))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(*pressed[0])


def describe_variable(variable: Variable) -> str:
    """Return a variable's name and shape, since many share a name."""
    name = getattr(variable, "path", variable.name).removesuffix(":0")
    return f"{name!r} of shape {tuple(variable.shape)}"


def unmasked(name: str, value: Nest) -> Nest:
    """Refuse a masked array with hidden entries, which a tensor would bring back."""
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if np.ma.is_masked(value):
        raise ValueError(
            f"`{name}` holds a masked array with {np.ma.count_masked(value)} masked "
            "entries, but a tensor has no mask, so they would count as data. Remove "
            "them, or pass `array.filled(0)` and give them the weight 0."
        )
    return value.data


def _number(name: str, value: object, kind: str) -> int | float:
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
    value: object,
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


def integer(name: str, value: object, *, at_least: int = 0) -> int:
    """Return `value` as an int. Whole floats such as 1e4 are accepted."""
    number = _number(name, value, "an integer")
    if not math.isfinite(number) or number != int(number) or number < at_least:
        raise ValueError(
            f"`{name}` must be an integer of at least {at_least}. "
            f"Received: {name}={number!r}"
        )
    return int(number)


def choice(name: str, value: object, options: Sequence[str]) -> str:
    """Return the one of `options` that `value` spells, in any letter case."""
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    listed = ", ".join(map(repr, options))
    raise ValueError(f"`{name}` must be one of {listed}. Received: {name}={value!r}")


def switch(name: str, value: object) -> Switch:
    """Return True, False or "auto"."""
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise ValueError(
        f"`{name}` must be True, False or 'auto'. Received: {name}={value!r}"
    )


def matrix_size(size: int, dtype: tf.DType, limit: int, instead: str) -> None:
    """Refuse a dense inverse Hessian of more than `limit` bytes."""
    needed = size * size * dtype.size
    if needed > limit:
        raise ValueError(
            f"A dense matrix for {size:,} {dtype.name} parameters takes {needed:,} "
            f"bytes, above max_matrix_bytes={limit:,}. Use L-BFGS (`{instead}`), whose "
            "memory is linear in the parameters, or raise `max_matrix_bytes`."
        )


def function(name: str, value: object, signature: str) -> None:
    """Require a callable. `signature` shows how it will be called."""
    if not callable(value):
        raise TypeError(
            f"`{name}` must be a function, called as `{signature}`. "
            f"Received: {name}={value!r}"
        )


def not_legacy(name: str, value: object) -> None:
    """Refuse an object made with Keras 2 (`tf_keras`)."""
    homes = {kind.__module__.split(".")[0] for kind in type(value).__mro__}
    # Our schedules also pass for those of Keras 2.
    if "tf_keras" in homes and PACKAGE not in homes:
        raise TypeError(
            f"`{name}` must be a Keras 3 object, but it is a legacy `tf_keras` "
            f"{type(value).__name__}. Build it with `import keras`, and unset "
            "TF_USE_LEGACY_KERAS if you reach Keras through `tf.keras`."
        )


def optimizer(value: object) -> None:
    """Require a Keras 3 optimizer, or another object that the drivers can run."""
    not_legacy("optimizer", value)
    if isinstance(value, type) or not (
        isinstance(value, keras.optimizers.Optimizer) or hasattr(value, "start_run")
    ):
        raise TypeError(
            "`optimizer` must be an optimizer object, such as "
            "`tf_optim_extras.LBFGS()` or `keras.optimizers.Adam()`. "
            f"Received: optimizer={value!r}"
        )


def tensorflow_backend(user: str) -> None:
    """Refuse Keras's other backends."""
    if keras.config.backend() != "tensorflow":
        raise ValueError(
            f"{user} needs Keras's TensorFlow backend, but the backend is "
            f"{keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow."
        )


def eager(what: str) -> None:
    """Refuse to run `what` while a `tf.function` is being traced."""
    if not tf.executing_eagerly():
        raise ValueError(
            f"{what} runs Python code and cannot be traced. Call it outside "
            "`tf.function`."
        )
