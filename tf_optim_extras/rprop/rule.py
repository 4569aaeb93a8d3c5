"""One Rprop update of one tensor (Igel and Hüsken, 2000).

Per weight the state is a step size and an int8 *trend*, which is part of the
saved format:

    0       the last gradient was zero or NaN, or there was none
    ±1      its sign
    ±2      its sign, which was also that of the one before
    3       its sign had flipped, so the paper stores a gradient of 0

Only signs are kept, because products of small gradients underflow. The new
trend alone says how the step size changes, so XLA updates trend, step size and
weights in place, one after the other, and reads the gradient once. For that the
trend must be computed in int8: XLA repeats whatever precedes a final cast in
all three passes, which takes 1.4 times as long.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras._types import Nest
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.programs import CACHE

_REPEATED, FLIPPED = 2, 3

#: From this many elements on, fusing repays its compile time within about a
#: thousand steps.
FUSE_FROM = 2**14


class RpropState(NamedTuple):
    weights: tf.Tensor
    step: tf.Tensor
    trend: tf.Tensor


class RpropSettings(NamedTuple):
    """Scalars of the step size's dtype."""

    inc: tf.Tensor
    dec: tf.Tensor
    smallest: tf.Tensor
    largest: tf.Tensor
    rate: tf.Tensor


def update(
    state: RpropState,
    gradient: tf.Tensor,
    settings: RpropSettings,
    undo_rate: tf.Tensor | None = None,
) -> RpropState:
    """Return the next state. With `undo_rate`, a flip takes back the last move."""
    none, flip = tf.constant(0, tf.int8), tf.constant(FLIPPED, tf.int8)
    # Unlike `tf.sign`, comparisons turn NaN into 0.
    sign = tf.cast(gradient > 0, tf.int8) - tf.cast(gradient < 0, tf.int8)
    agreement = sign * tf.where(state.trend == flip, none, state.trend)
    kept = tf.where(agreement > none, sign * _REPEATED, sign)
    trend = tf.where(agreement < none, flip, kept)

    flipped, repeated = trend == flip, tf.abs(trend) == _REPEATED
    grown = tf.minimum(state.step * settings.inc, settings.largest)
    shrunk = tf.maximum(state.step * settings.dec, settings.smallest)
    step = tf.where(flipped, shrunk, tf.where(repeated, grown, state.step))

    dtype = step.dtype
    descent = tf.cast(tf.sign(trend), dtype) * step * settings.rate
    undo = tf.zeros([], dtype)
    if undo_rate is not None:
        # A flip follows an ordinary move, of the old step size along the new sign.
        undo = tf.cast(sign, dtype) * state.step * undo_rate
    weights = tf.cast(state.weights, dtype) - tf.where(flipped, undo, descent)
    return RpropState(tf.cast(weights, state.weights.dtype), step, trend)


def fused_update(*arguments: Nest) -> RpropState:
    """`update` as one XLA computation, where the installation has XLA."""
    if not devices.has_xla():
        return update(*arguments)
    specs = tf.nest.map_structure(
        lambda x: None if x is None else tf.TensorSpec(None, x.dtype), arguments
    )
    # One trace serves all shapes. It takes tensors only, so replicas can share it.
    key = update, specs
    traced = CACHE.get(key) or CACHE.put(key, programs.trace(update, *specs, xla=True))
    return traced(*arguments)
