"""Losses that count large residuals for less, and the scale that makes one large."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.special
import tensorflow as tf

from tf_optim_extras import _checks

#: A smaller relative change of a scale moves no unknown by 1e-6 of its error.
SETTLED = 1e-6
# The median of |r| for normal noise with a standard deviation of 1.
_NORMAL_MEDIAN = scipy.special.ndtri(0.75)


def _huber(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    inside = z <= 1
    root = tf.sqrt(tf.where(inside, tf.ones_like(z), z))
    return tf.where(inside, z, 2 * root - 1), 1 / root


def _soft_l1(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    root = tf.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root  # 2(root − 1), without the cancellation.


def _cauchy(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.math.log1p(z), 1 / (1 + z)


#: ρ(z) and ρ′(z), for a squared residual z in units of the scale. Beside each is the
#: scale, in standard deviations, that keeps 95% of the efficiency on normal noise.
_LOSSES: dict[str, tuple[Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]], float]] = {
    "huber": (_huber, 1.345),
    "soft_l1": (_soft_l1, 1.287),
    "cauchy": (_cauchy, 2.385),
}


class Robust(NamedTuple):
    """The arguments `robust` and `robust_scale`."""

    name: str
    scale: float | None  # None if it is estimated.

    @classmethod
    def checked(cls, name: object, scale: object) -> "Robust | None":
        """Check the two. Plain squares give None."""
        size = None if scale is None else _checks.real("robust_scale", scale, above=0)
        if name is None:
            return None
        return cls(_checks.choice("robust", name, list(_LOSSES)), size)

    def terms(self, r: tf.Tensor, scale: tf.Tensor | float) -> tuple[tf.Tensor, ...]:
        """Return what stands for each r², and its slope by r²."""
        values, slopes = _LOSSES[self.name][0]((r / scale) ** 2)
        return values * scale**2, slopes

    def scale_for(self, residuals: np.ndarray, unknowns: int) -> float:
        """Return the given scale, or one from the median of the absolute residuals.

        A fit can make as many residuals 0 as it has unknowns. So the smallest are
        left out, or the scale of a small data set would collapse.
        """
        if self.scale is not None:
            return self.scale
        sizes = np.sort(np.abs(residuals))[min(unknowns - 1, len(residuals) // 2) :]
        median = float(np.median(sizes)) if len(sizes) else 0.0
        return _LOSSES[self.name][1] * median / _NORMAL_MEDIAN
