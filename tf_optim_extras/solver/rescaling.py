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

from tf_optim_extras.problem.bounds import Box, clipped, projected
from tf_optim_extras.tensors import (
    Evaluation,
    count,
    dot,
    largest,
    scalar,
    select,
    times,
    without,
)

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
    ones, zeros = tf.ones_like(point), tf.zeros_like(point)
    return Scaling(ones, zeros, count(0), scalar(math.inf), scalar(0.0))


def is_due(scaling: Scaling, value: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    """Whether the last measurement is outdated, or led to a decrease worth another."""
    size = tf.abs(value)
    least = tf.maximum(16 * epsilon * size, 1e-3 * tf.minimum(scaling.predicted, size))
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
    point, scale, taken = center.point, scaling.scale, scaling.probes
    dtype = point.dtype

    def constant(value: float) -> tf.Tensor:
        return tf.constant(value, dtype)

    level = tf.maximum(_LEVEL * tf.abs(center.value), 1e3 / float(dtype.max))
    change = times(1 / level, scale * (found.gradient - center.gradient))
    gradient = projected(box, point, center.gradient)
    if box is not None:  # A bound may be where the gradient is infinite.
        change = without(~tf.math.is_finite(center.gradient), change)
    known = tf.math.is_finite(found.value) & ~tf.math.is_nan(change)
    squares = scaling.squares + tf.where(known, change * change, constant(math.nan))

    # A row of zeros must not let the slope alone change the loss without limit.
    slope = tf.abs(times(1 / level, scale * gradient))
    row = tf.sqrt(squares / _PROBES)
    factor = tf.math.rsqrt(tf.maximum(row, _LEVEL * slope))
    factor = tf.clip_by_value(factor, 1 / _MAX_FACTOR, _MAX_FACTOR)
    factor = tf.where((row == 0) & (slope == 0), constant(1.0), factor)
    factor = tf.where(tf.math.is_nan(row), constant(0.1), factor)
    first = taken == 0
    start = tf.where(point == 0, constant(1e-3), 1e-3 * tf.abs(point))
    new = _limited(tf.where(first, start, scale * factor), point, box, epsilon)

    full = taken % _PROBES == 0
    settled = largest(tf.math.log(new / scale)) <= math.log(_SETTLED)
    measured = full & ~first & (settled | (taken >= _PROBES * _MAX_ROUNDS))
    depths = without(slope == 0, slope * (slope / row) / 2)
    following = Scaling(
        scale=tf.where(full, new, scale),
        squares=without(full, squares),
        probes=taken + 1,
        value=tf.where(measured, center.value, scalar(math.inf)),
        predicted=level * largest(depths),
    )
    promise = tf.abs(gradient) * tf.maximum(tf.abs(point), following.scale)
    alone = without(promise < tf.reduce_max(promise), -tf.sign(gradient))
    offset = following.scale * tf.where(measured, alone, _signs(point, taken))
    if box is not None:
        offset = tf.where(
            clipped(box, point + offset) == point + offset, offset, -offset
        )
    done = ~first & tf.math.is_finite(scaling.value)
    depth = tf.minimum(_depth(center, found), largest(promise))
    last = scaling._replace(predicted=tf.maximum(scaling.predicted, depth))
    return select(done, last, following), offset, done


def _depth(center: Evaluation, found: Evaluation) -> tf.Tensor:
    """Return how far the parabola through the slopes at two points falls."""
    step = found.point - center.point
    before, after = (dot(without(step == 0, x.gradient), step) for x in (center, found))
    convex = after > before
    return tf.where(convex, before / (after - before) * before / 2, scalar(math.inf))


def _limited(
    scale: tf.Tensor, point: tf.Tensor, box: Box | None, epsilon: tf.Tensor
) -> tf.Tensor:
    """Keep a move well above the rounding of the weight, and inside its bounds."""
    if box is not None:
        width = box.high - box.low
        scale = tf.where(width > 0, tf.minimum(scale, width / 2), scale)
    scale = tf.maximum(scale, times(4 * epsilon ** (2 / 3), tf.abs(point)))
    limit = float(point.dtype.max) ** 0.75
    return tf.clip_by_value(scale, 1 / limit, limit)


def _signs(like: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Return entries near ±1 that depend only on `seed`, so that resuming is exact.

    Their sizes vary, or the probes of two nearly equal columns could cancel.
    """
    index, k = scalar(tf.range(like.shape[0], dtype=tf.int64)), scalar(seed) + 1
    wave = tf.sin(1e4 * tf.sin(index * (k + math.pi) + math.e * k))
    return tf.cast(tf.sign(wave) * (1 - tf.abs(wave) / 4), like.dtype)
