"""One cycle's rates and momenta, and the means to give them to an optimizer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.callbacks.diversion import replaced
from tf_optim_extras.callbacks.rate_access import HostRate
from tf_optim_extras.optimizers.scheduled.momentum import (
    MomentumVariable,
    attribute_of,
)
from tf_optim_extras.optimizers.wrapping import chain


class CycleRun:
    """Counts batches, and sets the rate and momentum of the next.

    Python and the traced step read one table, so they agree to the last bit.

    Args:
        model: the model in whose `fit` it runs.
        control: the optimizer's rate.
        rates: one for each update.
        momenta: one for each update, or None to leave the momentum alone.
    """

    def __init__(
        self, model: keras.Model, control: HostRate, rates: Any, momenta: Any
    ) -> None:
        self._model, self.control = model, control
        self.inner = chain(control.optimizer)[-1]
        self._driven = [control.optimizer.learning_rate]
        dtype = self._driven[0].dtype
        columns = [rates] if momenta is None else [rates, momenta]
        self._rows = np.stack(columns, axis=1).astype(dtype)
        self.momentum: MomentumVariable | None = None
        #: Whether the training step moves the cycle on by itself.
        self.in_step = False
        with model.distribute_strategy.scope():
            self._table = tf.Variable(self._rows, trainable=False)
            self._batch = tf.Variable(0, trainable=False, dtype=tf.int64)
            if momenta is not None:
                self.momentum = MomentumVariable(0.0, dtype)
                self._driven.append(self.momentum)

    @property
    def batch(self) -> int:
        """The number of batches since the cycle began."""
        return int(self._batch.numpy())

    def _row(self, batch: int) -> np.ndarray:
        update = batch // self.control.steps_per_update
        return self._rows[min(update, len(self._rows) - 1)]

    def holds_rate_of(self, batch: int) -> bool:
        """Whether the optimizer's rate is the one that the cycle has there."""
        return bool(self._driven[0].numpy() == self._row(batch)[0])

    def go_to(self, batch: int) -> None:
        """Make that batch the next."""
        self._batch.assign(batch)
        for variable, value in zip(self._driven, self._row(batch), strict=True):
            variable.value.assign(value)

    def _advance(self) -> None:
        update = self._batch.assign_add(1) // self.control.steps_per_update
        row = tf.gather(self._table, tf.minimum(update, len(self._rows) - 1))
        for variable, value in zip(self._driven, tf.unstack(row), strict=True):
            variable.value.assign(value, read_value=False)

    @contextlib.contextmanager
    def changes(self) -> Iterator[None]:
        """Make the model's step use the cycle's momentum, and then move on."""
        own_step = self._model.train_step

        def train_step(data: Any) -> Any:
            logs = own_step(data)
            self._advance()
            self.in_step = True
            return logs

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self._model, "train_step", train_step))
            if self.momentum is not None:
                name = str(attribute_of(self.inner))
                stack.enter_context(replaced(self.inner, name, self.momentum))
            yield

    def finish(self) -> None:
        """Give the optimizer's own momentum to any user's trace that kept ours."""
        if self.momentum is not None:
            self.momentum.assign(getattr(self.inner, str(attribute_of(self.inner))))
