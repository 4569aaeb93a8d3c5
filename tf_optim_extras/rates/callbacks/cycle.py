"""Runs one cycle of rate and momentum inside the training step of a `fit`.

A traced step holds its momentum as a constant, and with `steps_per_execution` no
callback runs between steps. So a cycle needs a trace of its own.
"""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras._internals import replaced, running_fit
from tf_optim_extras._types import Logs, Nest
from tf_optim_extras.rates.callbacks.host_rate import HostRate
from tf_optim_extras.rates.control import Plan, RateControl
from tf_optim_extras.rates.momentum import MomentumVariable, attribute_of
from tf_optim_extras.rates.tables import RateTable
from tf_optim_extras.wrappers import chain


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
        self,
        model: keras.Model,
        control: HostRate,
        rates: tf.Tensor,
        momenta: tf.Tensor | None,
    ) -> None:
        self._model, self.control = model, control
        self.inner = chain(control.optimizer)[-1]
        self._rate = control.optimizer.learning_rate
        # A skipped step counts too, so there is a row for each batch.
        columns = np.array([rates] if momenta is None else [rates, momenta])
        self._columns = columns.astype(self._rate.dtype).repeat(
            control.steps_per_update, 1
        )
        self.momentum: MomentumVariable | None = None
        #: Whether the training step moves the cycle on by itself.
        self.in_step = False
        self._controls: list[RateControl] = []
        with model.distribute_strategy.scope():
            driven = [self._rate]
            if momenta is not None:
                self.momentum = MomentumVariable(0.0, self._rate.dtype)
                driven.append(self.momentum)
            for variable in driven:
                blank = np.array(Plan())
                plan = keras.Variable(
                    blank, dtype="float64", trainable=False, autocast=False
                )
                self._controls.append(
                    RateControl(variable, plan, None, RateTable(), None)
                )

    @property
    def batch(self) -> int:
        """The number of batches since the cycle began."""
        return int(self._controls[0].check().position)

    def _row(self, batch: int) -> list[float]:
        return self._columns[:, min(batch, self._columns.shape[1] - 1)].tolist()

    def holds_rate_of(self, batch: int) -> bool:
        """Whether the optimizer's rate is the one that the cycle has there."""
        return float(self._rate.numpy()) == self._row(batch)[0]

    def start(self) -> None:
        """Take over the rate and the momentum."""
        for control, column in zip(self._controls, self._columns, strict=True):
            control.follow(column.astype(np.float64))

    def go_to(self, batch: int) -> None:
        """Make that batch the next."""
        for control, value in zip(self._controls, self._row(batch), strict=True):
            control.seek(batch, value)

    @contextlib.contextmanager
    def changes(self) -> Iterator[None]:
        """Make the model's step use the cycle's momentum, and then move on."""
        own_step = self._model.train_step

        def train_step(data: Nest) -> Logs:
            momentum = self.momentum
            reads = 0 if momentum is None else momentum.reads
            logs = own_step(data)
            if momentum is not None and momentum.reads > reads:
                momentum.was_read = True
            for control in self._controls:
                control.advance(tf.constant(True))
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


class TrainFunctionOverride:
    """Stands in for `model.train_function` during the running `fit`.

    It runs a new one inside `changes()`. Keras tells no callback of an exception,
    so one that outlives its `fit` passes calls on, and then removes itself.
    """

    def __init__(
        self,
        model: keras.Model,
        changes: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._model, self._changes = model, changes
        self._fit = running_fit(model)["callbacks"]
        self._function: Nest = None
        self._tidy()
        self._previous = model.train_function
        vars(model)["train_function"] = self

    def _is_live(self) -> bool:
        callbacks = running_fit(self._model).get("callbacks")
        return self._fit is not None and callbacks is self._fit

    def _tidy(self) -> None:
        function = self._model.train_function
        while isinstance(function, TrainFunctionOverride) and not function._is_live():
            function = function._previous
        vars(self._model)["train_function"] = function

    def is_in_place(self) -> bool:
        """False once the model has been compiled again."""
        function = self._model.train_function
        while isinstance(function, TrainFunctionOverride) and function is not self:
            function = function._previous
        return function is self

    def close(self) -> None:
        """Give the model its own function back."""
        self._fit = None
        self._tidy()

    def __call__(self, iterator: tf.data.Iterator) -> Logs:
        if not self._is_live():
            self.close()
            return self._previous(iterator)
        with self._changes():
            if isinstance(self._previous, TrainFunctionOverride):
                return self._previous(iterator)  # The innermost traces for all.
            if self._function is None:
                with replaced(self._model, "train_function", None):
                    self._model.make_train_function()
                    self._function = self._model.train_function
            return self._function(iterator)
