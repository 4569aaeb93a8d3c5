"""A callback that reports what the optimizer is doing."""

import os

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Logs, Optimizer, TensorLike
from tf_optim_extras.rates.callbacks.base import OptimizerCallback
from tf_optim_extras.rates.callbacks.one_cycle import cycled_momentum
from tf_optim_extras.rates.scheduled import ScheduledOptimizer
from tf_optim_extras.wrappers import chain, require_rate


class OptimizerLogger(OptimizerCallback):
    """Adds the optimizer's rate, and what else is known, to each epoch's logs.

    `learning_rate` and `momentum` (Adam's `beta_1`) are those of the next update.
    With a `ScheduledOptimizer`, `grad_norm` is the last update's norm before
    clipping, and `skipped_steps` the number skipped so far. List this callback
    before those that read the logs, such as `CSVLogger`.

    Args:
        log_dir: A folder to write the same values to, for TensorBoard. Their step
            is the number of updates so far.
        every: The number of updates between two writes.
        optimizer: The optimizer to report on. By default `model.optimizer`.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> schedule = toe.LinearWarmup(0.1, warmup_steps=2)
        >>> model.compile(toe.ScheduledOptimizer("adam", schedule), "mse")
        >>> x, logger = np.ones((4, 1)), toe.OptimizerLogger()
        >>> logs = model.fit(x, x, epochs=2, callbacks=[logger], verbose=0).history
        >>> logs["learning_rate"], logs["momentum"], logs["skipped_steps"]
        ([0.05, 0.1], [0.9, 0.9], [0, 0])
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        every: int = 1,
        *,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer)
        if not isinstance(log_dir, str | os.PathLike | None):
            raise TypeError(
                f"`log_dir` must be a path or None. Received: log_dir={log_dir!r}"
            )
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self.every = _checks.integer("every", every, at_least=1)
        if log_dir is None and self.every != 1:
            raise ValueError(
                f"`every={every}` has no effect without `log_dir`: the logs get one "
                "entry per epoch. Pass a folder for TensorBoard, or leave `every` out."
            )
        self._writer: tf.summary.SummaryWriter | None = None
        self._others: list[keras.callbacks.Callback] = []
        self._seen: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_writer": None, "_others": []}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Refuse an optimizer that has no rate, and open the file."""
        require_rate(self._target(), "`OptimizerLogger`")
        callbacks = _internals.running_fit(self.model).get("callbacks")
        self._others = getattr(callbacks, "callbacks", [])
        self._seen = None
        self._watch_anew()
        if self.log_dir is not None:
            self._writer = tf.summary.create_file_writer(self.log_dir)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Note where the optimizer stands."""
        self._watch()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Note the count, now that other callbacks have loaded any saved state."""
        if self._writer is not None and self._seen is None:
            self._seen = self._count()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Write the values, if the count has passed a multiple of `every`."""
        if self._writer is None or self._seen is None:
            return
        before, self._seen = self._seen, self._count()
        if self._seen // self.every != before // self.every:
            # `tf.summary.scalar` would need the `tensorboard` package.
            metadata = tf.compat.v1.SummaryMetadata()
            metadata.plugin_data.plugin_name = "scalars"
            with self._writer.as_default(self._seen):
                for name, value in self._values().items():
                    tf.summary.write(name, np.float32(value), metadata=metadata)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Add the values that no other callback has logged."""
        self._warn_if_idle()
        if logs is not None:
            logs.update(self._values() | logs)
        if self._writer is not None:
            self._writer.flush()

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Close the file."""
        if self._writer is not None:
            self._writer.close()
        self._writer, self._others = None, []

    def _count(self) -> int:
        return int(self._target().iterations.numpy())

    def _values(self) -> dict[str, float]:
        layers = chain(self._target())
        wrapper = next((o for o in layers if isinstance(o, ScheduledOptimizer)), None)
        source = wrapper or layers[-1]
        values = {"learning_rate": _shortest(source.learning_rate)}
        momenta = [cycled_momentum(other, source) for other in self._others]
        momenta += [getattr(source, name, None) for name in ("momentum", "beta_1")]
        if known := [value for value in momenta if value is not None]:
            values["momentum"] = _shortest(known[0])
        if wrapper is not None:
            values["grad_norm"] = wrapper.last_grad_norm
            values["skipped_steps"] = wrapper.skipped_steps
        return values


def _shortest(value: TensorLike) -> float:
    """Return the shortest decimal that rounds to a value: 0.1, not 0.10000000149."""
    return float(str(value.numpy() if hasattr(value, "numpy") else value))
