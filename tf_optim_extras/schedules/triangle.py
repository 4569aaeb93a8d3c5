"""The triangular wave behind the cyclical schedules, in float64."""

import math
from typing import Any

import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.schedules.base import float64

MODES = ("triangular", "triangular2", "exp_range")


def wave(step: tf.Tensor, up: Any, down: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the wave's height in [0, 1] and the 1-based cycle at `step`.

    The wave rises for `up` steps and falls for `down`, by default as many.
    `up` may be a tensor only where `down` is None.
    """
    lost = 0.0 if down is None else math.fsum([up, down, -(up + down)])
    up, down = float64(up), float64(up if down is None else down)
    period = up + down
    # A floating-point remainder is exact, however large the step.
    phase = tf.math.floormod(step, period)
    finished = tf.round((step - phase) / period)
    if lost:
        # `up + down` was rounded, and every finished cycle repeats that error.
        phase -= finished * lost
        carry = tf.floor(phase / period)
        phase, finished = phase - carry * period, finished + carry
    height = tf.minimum(phase / up, (period - phase) / down)
    return tf.maximum(height, float64(0.0)), finished + 1.0


def decay(mode: str, z: tf.Tensor, gamma: Any) -> tf.Tensor:
    """Return the factor on the amplitude for one of `MODES`."""
    if mode == "triangular2":
        return tf.pow(float64(2.0), 1.0 - z)
    if mode == "exp_range":
        return tf.pow(float64(gamma), z)
    return float64(1.0)


def check_order(low_name: str, low: float, high_name: str, high: float) -> None:
    """Refuse a maximum below the minimum."""
    if high < low:
        raise ValueError(
            f"`{high_name}` must be at least `{low_name}`; swap them if they are "
            f"the wrong way round. Received: {low_name}={low!r}, {high_name}={high!r}"
        )


def check_gamma(gamma: Any) -> float:
    """Return a decay factor. Above 1 the rate would grow until it overflowed."""
    return _checks.real("gamma", gamma, above=0, at_most=1)
