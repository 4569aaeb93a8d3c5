"""Flattening with `tf.dynamic_stitch`, as TensorFlow Probability's users do."""

from collections.abc import Sequence

import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras._types import Variable
from tf_optim_extras.variables import Layout


class _StitchedLayout(Layout):
    def _join(self, parts: list[tf.Tensor]) -> tf.Tensor:
        indices = tf.split(tf.range(self.size), self.sizes)
        return tf.ensure_shape(tf.dynamic_stitch(indices, parts), [self.size])


def layout_of(variables: Sequence[Variable], stitch: bool = False) -> Layout:
    """Both give one vector, but XLA compiles a stitch in time that grows with it.

    A GPU would fetch a stitch's indices from the host in every evaluation.
    """
    return (_StitchedLayout if stitch and not devices.has_gpu() else Layout)(variables)
