"""Diagonal models of the curvature of Keras's losses, by the model's outputs.

Values and slopes are Keras's own. Only the weights here rest on knowing the loss, and
a poor weight costs iterations but changes no minimum.
"""

import inspect
from typing import Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.operations import scalar

Kind = Literal["classes", "poisson", "secant", "any"]

_KINDS: dict[object, Kind] = {
    keras.losses.categorical_crossentropy: "classes",
    keras.losses.sparse_categorical_crossentropy: "classes",
    keras.losses.poisson: "poisson",
    keras.losses.log_cosh: "secant",
}
_PIECEWISE_LINEAR = (
    *(keras.losses.mean_absolute_error, keras.losses.mean_absolute_percentage_error),
    *(keras.losses.hinge, keras.losses.categorical_hinge),
)
# A confident mistake has a slope and almost no curvature. No output's parabola may
# promise more than the loss divided by this.
_LEAST_WEIGHT = 1e-4


class Head(NamedTuple):
    """A tensor that the compiled loss reads, and how the loss curves in it.

    The method sees it as outputs z. For "classes" those are log-probabilities, in
    which the Gauss-Newton matrix is diagonal. For all others they are the tensor.
    """

    place: int  # Of its output in the flattened prediction.
    #: Whether it is the logits that Keras has attached to that output.
    is_attached: bool
    kind: Kind = "any"
    from_logits: bool = False
    axis: int = -1
    target: int | None = None  # The place of targets of its size in the flattened `y`.

    def of_loss(self, loss: keras.Loss) -> "Head":
        """Return it with what is known of a loss. A subclass may do anything."""
        function = getattr(loss, "fn", None)
        if not type(loss).__module__.startswith("keras."):
            return self
        if function in _PIECEWISE_LINEAR:
            raise ValueError(
                f"LevenbergMarquardt needs a loss that curves, but the loss "
                f"{loss.name!r} is piecewise linear. Use Huber's loss or a squared "
                "one, or `LBFGS`."
            )
        kind = _KINDS.get(function, "any") if inspect.isfunction(function) else "any"
        if kind != "classes":
            return self._replace(kind=kind)
        config = loss.get_config()
        from_logits = self.is_attached or bool(config.get("from_logits"))
        return self._replace(
            kind=kind, from_logits=from_logits, axis=config.get("axis", -1)
        )

    def outputs(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return z, in float64."""
        z = scalar(tensor)
        if self.kind != "classes":
            return z
        if self.from_logits:
            return tf.nn.log_softmax(z, self.axis)
        return tf.math.log(tf.maximum(z, 1e-150))

    def direction(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return the vector whose product with the Hessian `expansion` needs."""
        if self.kind == "classes":
            likeliest = self._likeliest(tensor)
            return likeliest if self.from_logits else likeliest * tensor
        # With alternating signs, what couples the outputs of a row does not cancel.
        width = tensor.shape[-1] if tensor.shape.rank > 1 else 1
        signs = tf.constant((-1.0) ** np.arange(width), tensor.dtype)
        return tf.ones_like(tensor) * signs

    def _likeliest(self, tensor: tf.Tensor) -> tf.Tensor:
        classes, axis = tensor.shape[self.axis], self.axis % tensor.shape.rank
        best = tf.argmax(tensor, axis)
        return tf.one_hot(best, classes, axis=axis, dtype=tensor.dtype)

    def expansion(
        self,
        tensor: tf.Tensor,
        gradient: tf.Tensor,
        product: tf.Tensor,
        target: tf.Tensor | None,
        loss: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return half the loss's slope by z, and half its curvature."""
        z, slope, product = map(scalar, (tensor, gradient, product))
        if self.kind == "classes":
            slope, weight = self._of_classes(z, slope, product)
        else:
            weight = product * scalar(self.direction(tensor))
        if self.kind == "poisson":  # Its expected curvature, as in Fisher scoring.
            weight += tf.math.divide_no_nan(slope, z)
        weight = tf.abs(tf.where(tf.math.is_finite(weight), weight, scalar(0.0)))
        if target is not None and self.kind in ("secant", "any"):
            # Where a loss is straight, take the parabola that ends at the target.
            error = z - scalar(tf.reshape(tf.cast(target, tensor.dtype), z.shape))
            secant = tf.abs(tf.math.divide_no_nan(slope, error))
            is_straight = (weight == 0) | (self.kind == "secant")
            weight = tf.where(is_straight, tf.maximum(weight, secant), weight)
        least = _LEAST_WEIGHT * slope * tf.math.divide_no_nan(slope, tf.abs(loss))
        return slope / 2, tf.maximum(weight, least) / 2

    def _of_classes(
        self, z: tf.Tensor, slope: tf.Tensor, product: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A row's Hessian is f·(diag p − ppᵀ), and its likeliest column shows f."""

        def total(terms: tf.Tensor) -> tf.Tensor:
            return tf.reduce_sum(terms, self.axis, keepdims=True)

        others, p = 1 - self._likeliest(z), tf.exp(self.outputs(z))
        if not self.from_logits:
            slope, product, p = slope * z, product * z, p / total(p)
        factor = tf.math.divide_no_nan(
            -total(others * product), total(others * p) * total((1 - others) * p)
        )
        if not self.from_logits:
            return slope, factor * p
        # TensorFlow's slopes take the labels of a row to add up to 1.
        return slope - p * total(slope), (factor - total(slope)) * p
