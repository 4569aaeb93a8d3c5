"""The loss and its gradient in NumPy, with finite differences where they are needed."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tf_optim_extras.problem.bounds import Box, clipped
from tf_optim_extras.problem.differences import Differences
from tf_optim_extras.tensors import Evaluation, nudged

Evaluate = Callable[[np.ndarray], Evaluation]
# The points at which a variable's slope must be wrong. A kink can make one look so.
_WITNESSES = 4


def completed(
    evaluate: Evaluate, found: Evaluation, box: Box | None, epsilon: float
) -> Evaluation:
    """Fill in the entries of `found`'s gradient that are not finite."""

    def value(point: np.ndarray) -> np.ndarray:
        with contextlib.suppress(tf.errors.OpError):  # Outside the loss's domain.
            return np.array([evaluate(point).value])
        return np.array([math.nan])

    differences = Differences(value, box and box.on_host(), epsilon)
    rows = found.gradient[None], found.point, np.array([found.value])
    return found._replace(gradient=differences.completed(*rows)[0])


def without_gradient(found: Evaluation) -> Evaluation:
    """Mark the whole gradient as unknown."""
    return found._replace(gradient=np.full_like(found.gradient, math.nan))


def is_cut(
    evaluate: Evaluate, start: tf.Tensor, box: Box | None, epsilon: float
) -> bool:
    """Whether the automatic gradient misses a part of the loss, as NumPy makes it do.

    Nothing tells of an array that has left TensorFlow, so the two kinds of gradient
    are compared, away from `start`, where zeros could hide an effect.
    """
    for point in (clipped(box, nudged(start)), start):
        with contextlib.suppress(tf.errors.OpError):
            found = evaluate(np.asarray(point, np.float64))
            if not math.isfinite(found.value):
                continue
            if evaluate(found.point).value != found.value:  # It is random.
                return False
            other = completed(evaluate, without_gradient(found), box, epsilon)
            with np.errstate(invalid="ignore"):
                given, true = (at.gradient * found.point for at in (found, other))
                size = np.nansum(np.abs(true))
                # A kink within a difference's step changes a slope by a few percent.
                allowed = (given != 0) * (np.abs(true) / 10 + size / 100)
                allowed += math.sqrt(epsilon) * (abs(found.value) + size)
                return bool(np.any(np.abs(given - true) > allowed))
    return False


def cut_variable(
    evaluate: Evaluate,
    start: tf.Tensor,
    sizes: Sequence[int],
    box: Box | None,
    epsilon: float,
) -> int | None:
    """Return the place of a variable whose gradient misses a part of the loss, if any.

    This is `is_cut` for many unknowns. It takes a short step in a random direction for
    each variable. The loss must change by what the slopes at the step's ends allow.
    """
    rng, middle = np.random.default_rng(0), np.asarray(nudged(start), np.float64)
    box, places = box and box.on_host(), np.repeat(np.arange(len(sizes)), sizes)

    def near(point: np.ndarray, share: float | np.ndarray) -> np.ndarray:
        return clipped(box, point * (1 + share * rng.uniform(-1, 1, len(point))))

    def is_wrong(place: int) -> bool:
        with contextlib.suppress(tf.errors.OpError), np.errstate(all="ignore"):
            a = evaluate(near(middle, 0.1))
            b = evaluate(near(a.point, epsilon ** (1 / 3) * (places == place)))
            low, high = np.sort([at.gradient @ (b.point - a.point) for at in (a, b)])
            rounding = (
                10 * epsilon * (abs(a.value) + np.abs(a.gradient * a.point).sum())
            )
            change = b.value - a.value
            is_off = max(low - change, change - high) > abs(change) / 10 + rounding
            return is_off and evaluate(a.point).value == a.value  # Else it is random.
        return False

    suspects = range(len(sizes))
    return next((i for i in suspects if all(map(is_wrong, [i] * _WITNESSES))), None)
