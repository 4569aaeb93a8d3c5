"""Presents a full-batch run to Keras callbacks as epochs, with validation."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import keras
import numpy as np

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Logs
from tf_optim_extras.data import Data
from tf_optim_extras.drivers import keras_callbacks
from tf_optim_extras.drivers.loop import Options, Reports
from tf_optim_extras.problem.batches import SplitLoss
from tf_optim_extras.problem.keras_loss import per_batch
from tf_optim_extras.result import Result
from tf_optim_extras.saving.resumable import ResumableOptimizer


class Metrics:
    """The compiled loss and metrics on some data. `split` makes the loss exact."""

    def __init__(
        self, model: keras.Model, data: Data, batch_size: int, split: SplitLoss | None
    ) -> None:
        self._model, self._data, self._batch_size = model, data, batch_size
        self._split = split
        self._test = per_batch(model, lambda batch: model.test_step(tuple(batch)))
        # This builds the metrics, and finds bad data before training.
        self._test(data.cut(0, batch_size))

    def logs(self) -> Logs:
        """Return the metrics at the current weights."""
        exact = {} if self._split is None else {"loss": self._split.value()}
        self._model.reset_metrics()
        for batch in self._data.batches(self._batch_size):
            metrics = self._test(batch)
        return {k: np.asarray(v).tolist() for k, v in (metrics | exact).items()}


class Calendar(NamedTuple):
    """The number of the first epoch, and after which ones to validate."""

    first: int
    validation_freq: int | list[int]

    @classmethod
    def checked(cls, initial_epoch: object, validation_freq: object) -> "Calendar":
        """Check the arguments of these names."""
        check = functools.partial(_checks.integer, "validation_freq", at_least=1)
        is_list = isinstance(validation_freq, list | tuple | range)
        return cls(
            _checks.integer("initial_epoch", initial_epoch),
            list(map(check, cast(Sequence[int], validation_freq)))
            if is_list
            else check(validation_freq),
        )

    def validates(self, epoch: int) -> bool:
        """Whether it does after this epoch. As in `fit`, the first counts as 1."""
        every = self.validation_freq
        return (
            epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0
        )


class Epochs:
    """Calls Keras callbacks once per `report_every` iterations."""

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback],
        training: Metrics | None,
        validation: Metrics | None,
        options: Options,
        calendar: Calendar,
    ) -> None:
        self._calendar = calendar
        self._model, self._options, self._given = model, options, callbacks
        self._training, self._validation = training, validation
        self._watched = bool(callbacks or training or validation)
        self._epoch = self._reported = 0
        self._logs: Logs = {}
        self._history: dict[str, list[float]] = {}

    @property
    def reports(self) -> Reports | None:
        """The driver's hooks. As in `fit`, callbacks act only through variables."""
        if not self._watched:
            return None
        return Reports(
            self._options.report_every,
            self._end_epoch,
            recheck=False,
            start=self._start,
            prepare=self._begin_epoch,
            finish=lambda: self._callbacks.on_train_end(self._logs),
        )

    def complete(self, result: Result) -> Result:
        """Leave `model.history`, and add the validation metrics to the run's."""
        if not self._watched:
            # The loss is all there is to log, so the run did not stop for epochs.
            self._start()
            every, losses = self._options.report_every, result.history["loss"]
            ends = [losses[i : i + every][-1] for i in range(0, len(losses), every)]
            for epoch, loss in enumerate(
                ends or [result.loss] * result.success, self._epoch
            ):
                self._callbacks.on_epoch_end(epoch, {"loss": loss})
        return dataclasses.replace(result, history=result.history | self._history)

    def _start(self) -> int:
        model, options = self._model, self._options
        if options.optimizer is keras_callbacks.own_optimizer(model):
            self._build_loss_scaler()
        first = keras_callbacks.backup_start(self._given, options.optimizer)
        bar = any(isinstance(c, keras.callbacks.ProgbarLogger) for c in self._given)
        self._callbacks = keras.callbacks.CallbackList(
            list(self._given),
            add_history=True,
            model=model,
            epochs=self._calendar.first
            - (-options.max_iterations // options.report_every),
            steps=1,
            verbose=int(bar),
            validation_freq=self._calendar.validation_freq,
        )
        model.stop_training = False
        _internals.take_restored_epoch(model)  # One that `fit` left behind.
        self._callbacks.on_train_begin()
        self._epoch = _internals.take_restored_epoch(model) or self._calendar.first
        spent = (self._epoch - self._calendar.first) * options.report_every
        if first is not None:
            done = int(keras_callbacks.own_optimizer(model).iterations.numpy())
            spent = max(done - first, 0)
            left = -(-max(options.max_iterations - spent, 0) // options.report_every)
            params = self._callbacks.params | {"epochs": self._epoch + left}
            self._callbacks.set_params(params)
        return spent

    def _build_loss_scaler(self) -> None:
        """A file would otherwise lack the wrapper's variables, which loading makes."""
        model = self._model
        # Ours can be built twice, and Keras's cannot.
        ours = isinstance(self._options.optimizer, ResumableOptimizer)
        if ours and not model.optimizer.built:
            with model.distribute_strategy.scope():
                model.optimizer.build(model.trainable_variables)

    def _begin_epoch(self) -> None:
        self._callbacks.on_epoch_begin(self._epoch)
        self._callbacks.on_train_batch_begin(0)

    def _end_epoch(self, result: Result) -> bool:
        if result.iterations == self._reported and (self._logs or not result.success):
            return False  # No new point to show.
        self._reported = result.iterations
        self._logs = self._training.logs() if self._training else {}
        self._logs["loss"] = result.loss
        self._callbacks.on_train_batch_end(0, dict(self._logs))
        if self._validation is not None and self._calendar.validates(self._epoch):
            self._callbacks.on_test_begin()
            self._callbacks.on_test_batch_begin(0)
            metrics = self._validation.logs()
            self._callbacks.on_test_batch_end(0, dict(metrics))
            self._callbacks.on_test_end(dict(metrics))
            for name, value in metrics.items():
                self._logs[f"val_{name}"] = value
                self._history.setdefault(f"val_{name}", []).append(value)
        self._callbacks.on_epoch_end(self._epoch, self._logs)
        self._epoch += 1
        return bool(self._model.stop_training)
