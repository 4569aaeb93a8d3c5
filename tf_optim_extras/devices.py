"""What depends on the hardware: where work is placed, XLA, and TensorFloat-32."""

import contextlib
import functools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Nest

#: What to do about TensorFloat-32.
TF32_ADVICE = (
    "Call `tf.config.experimental.enable_tensor_float_32_execution(False)` before you "
    "train, or use float64."
)


def has_gpu() -> bool:
    """Whether TensorFlow may use a GPU."""
    return bool(tf.config.get_visible_devices("GPU"))


def beside(variable: tf.Variable) -> contextlib.AbstractContextManager[object]:
    """Place new ops and variables on a variable's device, unless a strategy does."""
    if getattr(variable, "distribute_strategy", None) is not None:
        return contextlib.nullcontext()
    return tf.device(variable.device)


def summed(strategy: tf.distribute.Strategy, per_replica: Nest) -> tf.Tensor:
    """Return the sum over the replicas on the first one's device, not on the host."""
    with tf.device(strategy.extended.worker_devices[0]):
        return strategy.reduce("sum", per_replica, axis=None)


@functools.cache
def has_xla() -> bool:
    """Whether there is a compiler. GPUs from a plug-in, such as Apple's, have none."""
    native = tf.test.is_built_with_gpu_support()
    plugged_in = not native and tf.config.list_physical_devices("GPU")
    return tf.test.is_built_with_xla() and not plugged_in


def suits_xla(layers: Sequence[keras.Layer]) -> bool:
    """Whether `jit_compile="auto"` may try XLA. These are Keras's reasons not to."""
    supported = all(layer.supports_jit for layer in layers)
    return supported and has_xla() and not _internals.ops_are_deterministic()


def uses_tf32(dtype: tf.DType = tf.float32) -> bool:
    """Whether matrix products in `dtype` keep only 10 bits of each factor."""
    enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    if dtype != tf.float32 or not enabled:
        return False
    details = map(
        tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
    )
    return any(gpu.get("compute_capability", (0, 0)) >= (8, 0) for gpu in details)


def warn_of_tf32() -> None:
    """Say what TensorFloat-32 does to a float32 run."""
    _checks.warn(
        "TensorFloat-32 is on, so this GPU computes float32 matrix products to 3 "
        f"digits, and the run will end far above the lowest loss. {TF32_ADVICE}"
    )
