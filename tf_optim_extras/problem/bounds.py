"""Bounds: the `Bounds` constraint, the drivers' `bounds`, and the box of them all."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._types import Config, Nest, TensorLike, Variable, VariableBounds
from tf_optim_extras.operations import ops_of
from tf_optim_extras.tensors import Evaluation, without
from tf_optim_extras.variables import Layout, backing

Limits = tuple[np.ndarray, np.ndarray]


class Box(NamedTuple):
    """Bounds in the vector's dtype. They are infinite where there is none."""

    low: tf.Tensor
    high: tf.Tensor

    def on_host(self) -> "Box":
        """Return the bounds as float64 arrays."""
        return Box(*(np.asarray(side, np.float64) for side in self))


def clipped(box: Box | None, point: tf.Tensor) -> tf.Tensor:
    """Return the nearest point in the box. A NaN stays."""
    xp = ops_of(point)
    if box is None:
        return point
    return xp.where(
        point < box.low, box.low, xp.where(point > box.high, box.high, point)
    )


def blocked(box: Box, point: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    """Return the entries that lie on a bound, with `direction` pointing out."""
    below, above = point <= box.low, point >= box.high
    return (below & (direction < 0)) | (above & (direction > 0)) | (below & above)


def projected(box: Box | None, point: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Return the gradient, with zeros where it holds a weight on a bound."""
    if box is None:
        return gradient
    return without(blocked(box, point, -gradient), gradient)


def is_held(box: Box, at: Evaluation) -> np.ndarray:
    """Return, from arrays, the weights that the gradient presses against a bound."""
    low, high = box.on_host()
    return ((at.point <= low) & (at.gradient >= 0)) | (
        (at.point >= high) & (at.gradient <= 0)
    )


def free_gradient(box: Box | None, at: Evaluation) -> np.ndarray:
    """Do what `projected` does, for arrays."""
    return at.gradient if box is None else np.where(is_held(box, at), 0.0, at.gradient)


@keras.saving.register_keras_serializable(package=_checks.PACKAGE)
class Bounds(keras.constraints.Constraint):
    """A Keras constraint that keeps each weight between two limits.

    The quasi-Newton optimizers and `LevenbergMarquardt` minimise within them, and
    never evaluate the loss outside. Rprop and Keras's optimizers clip each
    update to them, and the TFP solvers refuse them.

    Args:
        low: the lowest value: a number, an array that broadcasts to the
            variable's shape, or None for no limit.
        high: the highest value, likewise.

    Example:

    >>> x = keras.Variable([0.5, 0.5])
    >>> x.constraint = toe.Bounds(0, 1)
    >>> _ = toe.minimize(lambda: tf.reduce_sum((x - [-2.0, 3.0]) ** 2), x)
    >>> x.numpy().tolist()
    [0.0, 1.0]
    """

    def __init__(
        self, low: ArrayLike | None = None, high: ArrayLike | None = None
    ) -> None:
        self.low, self.high = checked_limits(low, high, "`Bounds`")

    def __call__(self, w: TensorLike) -> tf.Tensor:
        """Return `w`, clipped to the limits."""
        _checks.tensorflow_backend("`Bounds`")
        w = tf.convert_to_tensor(w)
        limits = _broadcast((self.low, self.high), w, "`Bounds`")
        return clipped(
            Box(*(tf.cast(tf.constant(limit), w.dtype) for limit in limits)), w
        )

    def get_config(self) -> Config:
        """Return the limits as nested lists, with None where there is none."""
        return {
            name: np.where(np.isinf(limit), np.array(None), limit).tolist()
            for name, limit in (("low", self.low), ("high", self.high))
        }


def checked_limits(low: Nest, high: Nest, owner: str) -> Limits:
    """Return two float64 arrays, with infinity for None."""
    arrays = []
    for name, given, none in (("low", low, -np.inf), ("high", high, np.inf)):
        array = np.asarray(given.numpy() if hasattr(given, "numpy") else given)
        if array.dtype == object:
            array = np.array(
                np.where(np.equal(array, np.array(None)), none, array).tolist()
            )
        if array.dtype.kind not in "iuf":
            raise TypeError(
                f"`{name}` of {owner} must be a number, an array of numbers, or None. "
                f"Received: {name}={given!r}"
            )
        if np.any(np.isnan(array) | (array == -none)):
            raise ValueError(
                f"`{name}` of {owner} must not hold NaN or {-none}. For no limit, use "
                f"None or {none}. Received: {name}={given!r}"
            )
        arrays.append(array.astype(np.float64))
    lows, highs = arrays
    try:
        lowest, highest = np.broadcast_arrays(lows, highs)
    except ValueError:
        raise ValueError(
            f"`low` and `high` of {owner} have the shapes {lows.shape} and "
            f"{highs.shape}, which do not broadcast. Give each the variable's shape."
        ) from None
    if (crossed := lowest > highest).any():
        raise ValueError(
            f"`low` of {owner} must not be above `high`, but {lowest[crossed][0]:g} is "
            f"above {highest[crossed][0]:g}. To fix a weight, make the two equal."
        )
    return lows, highs


def _broadcast(limits: Limits, variable: Variable, owner: str) -> Limits:
    """Return `limits`, after checking that they broadcast to the variable's shape."""
    for name, limit in zip(("low", "high"), limits, strict=True):
        try:
            np.broadcast_to(limit, tuple(variable.shape))
        except ValueError:
            raise ValueError(
                f"`{name}` of {owner} has shape {limit.shape}, which does not "
                f"broadcast to the variable's {tuple(variable.shape)}. Pass a number, "
                "or an array of that shape."
            ) from None
    return limits


def _name(variable: Variable) -> str:
    return f"the variable {getattr(variable, 'path', variable.name)!r}"


def _of_constraint(variable: Variable) -> Limits | None:
    """Return the limits that a variable's constraint sets, if that is all it does."""
    constraint = variable.constraint
    if type(constraint) is Bounds:
        return constraint.low, constraint.high
    if type(constraint) is keras.constraints.NonNeg:
        return np.array(0.0), np.array(np.inf)
    return None


def has_other_constraint(variable: Variable) -> bool:
    """Whether a variable has a constraint other than `Bounds` or `NonNeg`."""
    return variable.constraint is not None and _of_constraint(variable) is None


def constrained(layout: Layout, point: tf.Tensor) -> tf.Tensor:
    """Return `point` after each variable's constraint, unless that only sets bounds."""
    if not any(map(has_other_constraint, layout.given)):
        return point
    pairs = zip(layout.given, layout.unflatten(point), strict=True)
    return layout.flatten(
        [v.constraint(part) if has_other_constraint(v) else part for v, part in pairs]
    )


def require_only_bounds(method: str, variables: Sequence[Variable]) -> None:
    """Raise if a variable has a constraint other than `Bounds` or `NonNeg`."""
    for variable in variables:
        if has_other_constraint(variable):
            raise ValueError(
                f"{method} cannot honour the constraint on {_name(variable)}. For "
                "limits on each weight, use `tf_optim_extras.Bounds` or `NonNeg`. "
                "Otherwise reparametrise, or use `IRpropMinus`."
            )


def box_of(layout: Layout, bounds: VariableBounds | None = None) -> Box | None:
    """Return the limits that `bounds` and constraints set together, or None if none."""
    entries = [
        (variable, limits)
        for variable in layout.given
        if (limits := _of_constraint(variable)) is not None
    ]
    entries += _entries(bounds)
    if not entries:
        return None
    known = {id(v): checked_limits(None, None, "") for v in layout.variables}
    for variable, limits in entries:
        key, owner = id(backing(variable)), _name(variable)
        if key not in known:
            raise ValueError(
                f"`bounds` names {owner}, which is not being trained. Add it to the "
                "variables and make it trainable, or take it out of `bounds`."
            )
        low, high = _broadcast(limits, variable, owner)
        both = np.maximum(known[key][0], low), np.minimum(known[key][1], high)
        known[key] = checked_limits(*both, owner)
    if not any(np.isfinite(limit).any() for pair in known.values() for limit in pair):
        return None

    def flat(side: int) -> tf.Tensor:
        # Rounded as the variable would round it, so that a weight can lie on it.
        parts = [
            tf.broadcast_to(tf.cast(tf.constant(known[id(v)][side]), v.dtype), v.shape)
            for v in layout.variables
        ]
        return layout.flatten(parts)

    with tf.init_scope():
        return Box(flat(0), flat(1))


@contextlib.contextmanager
def moved_into(box: Box | None, layout: Layout) -> Iterator[None]:
    """Move the weights into the box, and back if the block fails."""
    if box is None:
        yield
        return
    start = layout.read()
    try:
        layout.write(clipped(box, start))
        yield
    except BaseException:
        layout.write(start)
        raise


def _entries(bounds: Nest) -> list[tuple[Variable, Limits]]:
    entries, listed = [], isinstance(bounds, tuple | list | None)
    for entry in (bounds or ()) if listed else [bounds]:
        triple = isinstance(entry, tuple | list) and len(entry) == 3
        if not triple or not isinstance(entry[0], keras.Variable | tf.Variable):
            raise TypeError(
                "`bounds` must be a list of `(variable, low, high)`, with None for no "
                f"limit, such as `[(rate, 0, None)]`. Received: bounds={bounds!r}"
            )
        entries.append((entry[0], checked_limits(entry[1], entry[2], _name(entry[0]))))
    return entries
