"""The Keras losses that have a Gauss-Newton matrix, as sums over outputs.

Each takes outputs z in which that matrix is diagonal: the predictions, the logits
of a binary cross-entropy, or the log-probabilities of a categorical one.
"""

from typing import NamedTuple

import keras
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import TensorLike
from tf_optim_extras.tensors import scalar

_KINDS = {
    keras.losses.mean_squared_error: "squares",
    keras.losses.huber: "huber",
    keras.losses.poisson: "poisson",
    keras.losses.binary_crossentropy: "binary",
    keras.losses.categorical_crossentropy: "categorical",
    keras.losses.sparse_categorical_crossentropy: "sparse",
}
# A confident mistake has a slope and almost no curvature. This bounds u/√w.
_LEAST_WEIGHT = 1e-8


class Likelihood(NamedTuple):
    """One compiled loss."""

    kind: str
    from_logits: bool
    smoothing: float
    delta: float

    @property
    def has_classes(self) -> bool:
        """Whether the last axis is summed over classes, and not averaged."""
        return self.kind in ("categorical", "sparse")

    def outputs(self, prediction: tf.Tensor) -> tf.Tensor:
        """Return z, in float64."""
        z, small = scalar(prediction), keras.config.epsilon()
        if self.kind != "binary" and not self.has_classes:
            return z
        attached = _internals.logits_of(prediction)
        if attached is not None or self.from_logits:
            z = z if attached is None else scalar(attached)
            return z if self.kind == "binary" else tf.nn.log_softmax(z)
        if self.kind == "categorical":
            z /= tf.reduce_sum(z, -1, keepdims=True)
        z = tf.clip_by_value(z, scalar(small), scalar(1 - small))
        if self.kind == "binary":
            return tf.math.log(z) - tf.math.log1p(-z)
        return tf.nn.log_softmax(tf.math.log(z))

    def targets(self, y: TensorLike, shape: tf.TensorShape) -> tf.Tensor:
        """Return float64 targets with the outputs' shape."""
        if self.kind == "sparse":
            labels = tf.reshape(tf.cast(y, tf.int64), shape[:-1])
            return tf.one_hot(labels, shape[-1], dtype=tf.float64)
        y = scalar(y)
        if y.shape.num_elements() == shape.num_elements():
            y = tf.reshape(y, shape)
        elif y.shape.rank < shape.rank:
            y = y[..., None]
        classes = shape[-1] if self.has_classes else 2
        return (
            tf.broadcast_to(y, shape) * (1 - self.smoothing) + self.smoothing / classes
        )

    def terms(self, z: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Return each output's loss, half its slope, and half its curvature."""
        error = z - y
        if self.kind == "squares":
            return error * error, error, tf.ones_like(z)
        if self.kind == "huber":
            # Beyond δ the true curvature is zero. This parabola lies above the loss.
            weight = self.delta / tf.maximum(tf.abs(error), self.delta)
            slope = weight * error
            return slope * (error - slope / 2), slope / 2, weight / 2
        if self.kind == "poisson":
            mean = z + keras.config.epsilon()
            return z - y * tf.math.log(mean), (mean - y) / mean / 2, 1 / mean / 2
        if self.kind == "binary":
            yes, no = tf.sigmoid(z), tf.sigmoid(-z)
            value = y * tf.nn.softplus(-z) + (1 - y) * tf.nn.softplus(z)
            slope, weight = (1 - y) * yes - y * no, yes * no
        else:
            # The probabilities' Jacobians add up to zero, so `weight` changes no
            # gradient. It keeps the slopes small near a minimum.
            weight = tf.reduce_sum(y, -1, keepdims=True) * tf.exp(z)
            value, slope = -y * z, weight - y
        return value, slope / 2, tf.maximum(weight, _LEAST_WEIGHT * tf.abs(slope)) / 2


def likelihood_of(loss: keras.Loss) -> Likelihood:
    """Recognise a compiled loss, or refuse it by name."""
    function = getattr(loss, "fn", None)
    kind = next((kind for known, kind in _KINDS.items() if known is function), None)
    if kind is None or not type(loss).call.__module__.startswith("keras."):
        raise ValueError(
            "LevenbergMarquardt has no Gauss-Newton matrix for the loss "
            f"{loss.name!r}. It takes mean squared error, Huber, Poisson and the "
            "binary, categorical and sparse categorical cross-entropies. For another "
            "sum of squares use `least_squares`, and otherwise `LBFGS`."
        )
    config = loss.get_config()
    if config.get("axis", -1) != -1:
        raise ValueError(
            f"LevenbergMarquardt needs the classes of the loss {loss.name!r} on the "
            f"last axis, but it has axis={config['axis']}. Transpose the outputs."
        )
    return Likelihood(
        kind,
        bool(config.get("from_logits")),
        float(config.get("label_smoothing", 0)),
        _far_slope(loss) if kind == "huber" else 0.0,
    )


def _far_slope(loss: keras.Loss) -> float:
    """Return Huber's δ, which its config lacks in some versions of Keras."""
    far = scalar([[1e30]])
    with tf.GradientTape() as tape:
        tape.watch(far)
        value = loss.call(tf.zeros_like(far), far)
    return float(tape.gradient(value, far)[0, 0])
