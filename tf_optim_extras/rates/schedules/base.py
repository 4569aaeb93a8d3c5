"""What the schedules share: reading a step, and calling other people's schedules.

Rates are computed in float64, where every step below 2⁵³ is exact, and rounded
to Keras's float type once at the end.
"""

import contextlib
import re
from typing import Self

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, Nest, TensorLike
from tf_optim_extras.problem import programs
from tf_optim_extras.rates.schedules import keras_2

_SCOPE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]*")
_NO_STEP = object()
# From about this many steps on, tracing a loop pays, and then compiling it.
_WORTH_TRACING = 100
_WORTH_COMPILING = 10_000


class Schedule(LearningRateSchedule):
    """A schedule that takes steps of any shape and numeric type."""

    name: str | None = None

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        keras_2.adopt(Schedule)
        return super().__new__(cls)

    def __call__(self, step: TensorLike | object = _NO_STEP) -> tf.Tensor:
        """Return the rate at each 0-based `step`, in `keras.config.floatx()`."""
        if step is _NO_STEP:
            # Keras 2 calls in this way what it does not know as a schedule.
            raise TypeError(
                f"{type(self).__name__} must be called with a step. To give it to a "
                "Keras 2 optimizer, import `tf_keras` before you construct it."
            )
        foreign = keras.config.backend() != "tensorflow"
        if foreign and (isinstance(step, keras.Variable) or keras.ops.is_tensor(step)):
            return keras.ops.convert_to_tensor(self(_to_host(step, self)).numpy())
        with tf.name_scope(self.name or "learning_rate"):
            return tf.cast(self._rate(as_step(step)), keras.config.floatx())

    def _rate(self, step: tf.Tensor) -> tf.Tensor:
        """Return float64 rates for int64 or float64 steps."""
        raise NotImplementedError


def _to_host(step: object, schedule: Schedule) -> np.ndarray:
    try:
        return keras.ops.convert_to_numpy(step)
    except TypeError:
        raise ValueError(
            f"{type(schedule).__name__} computes with TensorFlow, so Keras's "
            f"{keras.config.backend()!r} backend cannot compile it. Set "
            "KERAS_BACKEND=tensorflow, or compile the model with `run_eagerly=True`."
        ) from None


def serialized(part: Nest) -> Config | float | None:
    """`serialize_keras_object`, but an unsaveable `scale_fn` raises only on saving."""
    kind = type(part)
    if kind.__module__.partition(".")[0] != _checks.PACKAGE:
        return keras.saving.serialize_keras_object(part)
    return {
        "module": kind.__module__,
        "class_name": kind.__name__,
        "config": part.get_config(),
        "registered_name": keras.saving.get_registered_name(kind),
    }


def float64(value: TensorLike) -> tf.Tensor:
    """Convert without the detour through float32 that `tf.cast` takes."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor, or a TensorFlow or Keras variable."""
    return isinstance(value, keras.Variable) or tf.is_tensor(value)


def as_step(step: Nest, name: str = "step") -> tf.Tensor:
    """Return integer steps as int64 and all others as float64."""
    given = step
    step = tf.convert_to_tensor(step) if is_tensor(step) else np.asarray(step)
    kind = np.dtype(getattr(step.dtype, "as_numpy_dtype", step.dtype)).kind
    if kind not in "iuf":
        raise TypeError(
            f"`{name}` must be a number, or an array, tensor or variable of "
            f"numbers. Received: {name}={given!r}"
        )
    if not tf.is_symbolic_tensor(step):
        values = np.asarray(step)
        if not np.all(np.isfinite(values) & (values >= 0)):
            raise ValueError(
                f"`{name}` counts from 0 and must be finite and not negative. "
                f"Received: {name}={values}"
            )
    return tf.cast(tf.convert_to_tensor(step), tf.float64 if kind == "f" else tf.int64)


def check_name(name: object) -> str | None:
    """Return a name that `tf.name_scope` accepts in a graph too."""
    if name is None or (isinstance(name, str) and _SCOPE_NAME.fullmatch(name)):
        return name
    raise ValueError(
        "`name` must be None or a string of letters, digits and `_.-/` that starts "
        f"with a letter or digit. Received: name={name!r}"
    )


def check_schedule(name: str, value: object) -> LearningRateSchedule | float:
    """Return `value` as a Keras schedule or a constant float rate."""
    _checks.not_legacy(name, value)
    if isinstance(value, LearningRateSchedule):
        return value
    try:
        return _checks.real(name, value, at_least=0)
    except TypeError:
        raise TypeError(
            f"`{name}` must be a number or an instance of "
            "`keras.optimizers.schedules.LearningRateSchedule`. To use a function, "
            f"call it from a subclass's `__call__`. Received: {name}={value!r}"
        ) from None


def evaluate(schedule: LearningRateSchedule | float, step: tf.Tensor) -> tf.Tensor:
    """Return the float64 rates of a constant or any schedule, shaped like `step`."""
    if isinstance(schedule, float):
        return tf.fill(tf.shape(step), float64(schedule))
    if type(schedule).__call__ is Schedule.__call__:
        return schedule._rate(step)
    return rates_at(schedule, step)


def rates_at(schedule: LearningRateSchedule, steps: tf.Tensor) -> tf.Tensor:
    """Return the float64 rate at each step. The schedule gets one step at a time."""

    def one(step: tf.Tensor) -> tf.Tensor:
        rate = tf.convert_to_tensor(schedule(step), dtype_hint=tf.float64)
        return tf.cast(
            rate if rate.shape.rank == 0 else tf.reshape(rate, []), "float64"
        )

    def each(steps: tf.Tensor) -> tf.Tensor:
        rates = tf.map_fn(one, tf.reshape(steps, [-1]), fn_output_signature=tf.float64)
        return tf.reshape(rates, tf.shape(steps))

    def traced(jit_compile: bool) -> tf.Tensor:
        with tf.device("CPU:0"):
            return programs.trace(each, steps, xla=jit_compile)(steps)

    if steps.shape.rank == 0:
        return one(steps)
    if not tf.executing_eagerly() or steps.shape.num_elements() <= _WORTH_TRACING:
        return each(steps)
    if steps.shape.num_elements() > _WORTH_COMPILING:
        # If the fault is the schedule's, and not XLA's, the graph raises it too.
        with contextlib.suppress(tf.errors.OpError):
            return traced(jit_compile=True)
    return traced(jit_compile=False)


def check_order(low_name: str, low: float, high_name: str, high: float) -> None:
    """Refuse a maximum below the minimum."""
    if high < low:
        raise ValueError(
            f"`{high_name}` must be at least `{low_name}`; swap them if they are "
            f"the wrong way round. Received: {low_name}={low!r}, {high_name}={high!r}"
        )
