"""One update, clipped to a global norm, or skipped if that norm is not finite."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_optim_extras._types import Gradient, Optimizer, Variable
from tf_optim_extras.rates import inner, norms
from tf_optim_extras.saving.formats import UNCHANGED


class Clipping:
    """Holds the limit. The variables are its state, which the owner saves."""

    def __init__(
        self,
        first_limit: float,
        later_limit: keras.Variable,
        last_norm: keras.Variable,
        skipped: keras.Variable,
    ) -> None:
        self._first_limit, self.later_limit = first_limit, later_limit
        self._last_norm, self._skipped = last_norm, skipped

    @property
    def limit(self) -> float:
        """The largest norm, or 0 for no clipping."""
        with tf.init_scope():
            later = float(self.later_limit.numpy())
        return self._first_limit if later == UNCHANGED else later

    def apply(
        self,
        optimizer: Optimizer,
        grads: Sequence[Gradient],
        variables: Sequence[Variable],
    ) -> tf.Tensor:
        """Give the gradients to `optimizer`, and return whether it made an update."""
        used = [i for i, g in enumerate(grads) if inner.is_gradient(g, variables[i])]
        whole, window = [grads[i] for i in used], None
        if optimizer.gradient_accumulation_steps:
            window = inner.Accumulation(optimizer, whole, [variables[i] for i in used])
            whole = window.mean
        norm = norms.global_norm(inner.sum_over_replicas(whole))
        if optimizer.loss_scale_factor is not None:
            norm /= optimizer.loss_scale_factor

        # The limit is read in the graph, so that it can be set after tracing.
        later = tf.convert_to_tensor(self.later_limit)
        first = tf.constant(self._first_limit, tf.float64)
        limit = tf.where(tf.equal(later, UNCHANGED), first, later)
        # A micro-step that completes no update is neither clipped nor skipped.
        judged = limit > 0 if window is None else (limit > 0) & window.due
        keep = tf.math.is_finite(norm) | ~judged
        factor = tf.where(judged, norms.clip_factor(norm, limit), 1)
        if window is not None:
            window.scale_or_discard(factor, keep)

        def clip_and_apply() -> None:
            clipped = list(grads)
            for i in used:
                clipped[i] = norms.scale(grads[i], factor)
            optimizer.apply(clipped, variables)

        inner.run_if(keep, clip_and_apply)
        self._skipped.value.assign_add(tf.cast(~keep, tf.int64), read_value=False)
        if window is not None:
            norm = tf.where(window.due, norm, self._last_norm.value)
        self._last_norm.value.assign(norm, read_value=False)
        return keep if window is None else keep & window.due
