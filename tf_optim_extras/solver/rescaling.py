"""Finding each unknown's natural scale S from gradients alone.

Where unknowns differ in scale by many powers of ten, the curvature and steepest
descent see only the stiff ones, and a search fails far from the minimum. So the
Hessian H is equilibrated (Ruiz 2001; Bradley and Murray 2011): for a few vectors v
of random signs, y = S∘(g(x + S∘v) − g(x)) is about SHSv, and the root mean square of
yᵢ is the norm of row i. Each round moves Sᵢ so as to bring that to a common level,
at which a move by Sᵢ changes the loss by about a hundredth.

The probes also show whether x is a smooth minimum. There the gradient is far smaller
than its change over such a move. At a kink or a pole it is just as large. One unknown
on a sharp ridge can make all the others look stiff, so a last probe moves only the
unknown that promises the most.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import DType, ops_of
from tf_optim_extras.problem.bounds import Box, clipped, projected
from tf_optim_extras.tensors import Evaluation, dot, largest, select, times, without

_PROBES = 4  # In one round.
_MAX_ROUNDS = 10
_LEVEL = 1e-2
#: The most that one round changes a scale, and the change at which rounds end.
_MAX_FACTOR, _SETTLED = 1e3, 4.0


class Scaling(NamedTuple):
    scale: tf.Tensor  # S
    squares: tf.Tensor  # The sum of (y/level)² in this round.
    probes: tf.Tensor  # How many have been asked for.
    value: tf.Tensor  # The loss where S was measured; infinite if that is outdated.
    predicted: tf.Tensor  # The largest decrease that one unknown promised there.


def unscaled(point: tf.Tensor) -> Scaling:
    """Return the scaling of a run that has measured none."""
    xp = ops_of(point)
    ones, zeros = xp.ones_like(point), xp.zeros_like(point)
    return Scaling(ones, zeros, xp.count(0), xp.scalar(math.inf), xp.scalar(0.0))


def is_due(scaling: Scaling, value: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    """Whether the last measurement is outdated, or led to a decrease worth another."""
    xp = ops_of(value)
    size = xp.abs(value)
    least = xp.maximum(16 * epsilon * size, 1e-3 * xp.minimum(scaling.predicted, size))
    return scaling.value - value > least


def advance(
    scaling: Scaling,
    center: Evaluation,
    found: Evaluation,
    box: Box | None,
    epsilon: tf.Tensor,
) -> tuple[Scaling, tf.Tensor, tf.Tensor]:
    """Take the probe `found`, which is ignored in the first call at `center`.

    Returns the scaling, the next probe's offset, and whether none is needed.
    """
    xp = ops_of(center.point)
    point, scale, taken = center.point, scaling.scale, scaling.probes
    dtype = point.dtype

    def constant(value: float) -> tf.Tensor:
        return xp.constant(value, dtype)

    level = xp.maximum(_LEVEL * xp.abs(center.value), 1e3 / _most(dtype))
    change = times(1 / level, scale * (found.gradient - center.gradient))
    gradient = projected(box, point, center.gradient)
    if box is not None:  # A bound may be where the gradient is infinite.
        change = without(~xp.is_finite(center.gradient), change)
    known = xp.is_finite(found.value) & ~xp.is_nan(change)
    squares = scaling.squares + xp.where(known, change * change, constant(math.nan))

    # A row of zeros must not let the slope alone change the loss without limit.
    slope = xp.abs(times(1 / level, scale * gradient))
    row = xp.sqrt(squares / _PROBES)
    factor = 1 / xp.sqrt(xp.maximum(row, _LEVEL * slope))
    factor = _within(factor, _MAX_FACTOR)
    factor = xp.where((row == 0) & (slope == 0), constant(1.0), factor)
    factor = xp.where(xp.is_nan(row), constant(0.1), factor)
    first = taken == 0
    start = xp.where(point == 0, constant(1e-3), 1e-3 * xp.abs(point))
    new = _limited(xp.where(first, start, scale * factor), point, box, epsilon)

    full = taken % _PROBES == 0
    settled = largest(xp.log(new / scale)) <= math.log(_SETTLED)
    measured = full & ~first & (settled | (taken >= _PROBES * _MAX_ROUNDS))
    depths = without(slope == 0, slope * (slope / row) / 2)
    following = Scaling(
        scale=xp.where(full, new, scale),
        squares=without(full, squares),
        probes=taken + 1,
        value=xp.where(measured, center.value, xp.scalar(math.inf)),
        predicted=level * largest(depths),
    )
    promise = xp.abs(gradient) * xp.maximum(xp.abs(point), following.scale)
    alone = without(promise < xp.reduce_max(promise), -xp.sign(gradient))
    offset = following.scale * xp.where(measured, alone, _signs(point, taken))
    if box is not None:
        offset = xp.where(
            clipped(box, point + offset) == point + offset, offset, -offset
        )
    done = ~first & xp.is_finite(scaling.value)
    depth = xp.minimum(_depth(center, found), largest(promise))
    last = scaling._replace(predicted=xp.maximum(scaling.predicted, depth))
    return select(done, last, following), offset, done


def _depth(center: Evaluation, found: Evaluation) -> tf.Tensor:
    """Return how far the parabola through the slopes at two points falls."""
    xp = ops_of(center.point)
    step = found.point - center.point
    before, after = (dot(without(step == 0, x.gradient), step) for x in (center, found))
    convex = after > before
    return xp.where(convex, before / (after - before) * before / 2, xp.scalar(math.inf))


def _limited(
    scale: tf.Tensor, point: tf.Tensor, box: Box | None, epsilon: tf.Tensor
) -> tf.Tensor:
    """Keep a move well above the rounding of the weight, and inside its bounds."""
    xp = ops_of(point)
    if box is not None:
        width = box.high - box.low
        scale = xp.where(width > 0, xp.minimum(scale, width / 2), scale)
    scale = xp.maximum(scale, times(4 * epsilon ** (2 / 3), xp.abs(point)))
    limit = _most(point.dtype) ** 0.75
    return _within(scale, limit)


def _within(values: tf.Tensor, limit: float) -> tf.Tensor:
    """Clip to the range from 1/limit to limit."""
    xp = ops_of(values)
    return xp.maximum(xp.minimum(values, limit), 1 / limit)


def _most(dtype: DType) -> float:
    return float(tf.as_dtype(dtype).max)


def _signs(like: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return entries near ±1 that depend only on `seed`, so that resuming is exact.

    Their sizes vary, or the probes of two nearly equal columns could cancel.
    """
    xp = ops_of(like)
    index, k = xp.scalar(xp.range(xp.count(like.shape[0]))), xp.scalar(seed) + 1
    wave = xp.sin(1e4 * xp.sin(index * (k + math.pi) + math.e * k))
    return xp.cast(xp.sign(wave) * (1 - xp.abs(wave) / 4), like.dtype)
