"""Presents a full-batch run to Keras callbacks as epochs, with validation."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras.full_batch.batched_objective import split
from tf_optim_extras.full_batch.data import Data
from tf_optim_extras.full_batch.driver import Reports
from tf_optim_extras.full_batch.solve import Options
from tf_optim_extras.result import Result


class Validation:
    """The compiled loss and metrics on held-out data, whatever the batch size."""

    def __init__(self, model: keras.Model, data: Data, batch_size: int) -> None:
        self._model, self._data, self._batch_size = model, data, batch_size
        self._share = None
        if batch_size < data.rows:
            loss = split(model, data)
            totals = loss.totals(data, batch_size)
            self._share = self._traced(lambda batch: loss.share(batch, totals))
        # Run eagerly, this builds the metrics and finds bad data before training.
        model.test_step(tuple(data.cut(0, batch_size)))
        self._test = self._traced(lambda batch: model.test_step(tuple(batch)))

    def _traced(self, function: Callable[[Data], Any]) -> Callable[[Data], Any]:
        """Trace `function` for each batch size, or run it eagerly if that fails."""
        traces: dict[int, Any] = {}

        def call(batch: Data) -> Any:
            if batch.rows not in traces:
                traces[batch.rows] = function
                if not self._model.run_eagerly:
                    # The function has run eagerly, so its own errors have shown.
                    with contextlib.suppress(Exception):
                        traced = tf.function(function, autograph=False)
                        traces[batch.rows] = traced.get_concrete_function(batch)
            return traces[batch.rows](batch)

        return call

    def logs(self) -> dict[str, Any]:
        """Return the metrics at the current weights, under their `val_` names."""
        exact = {}
        if self._share is not None:
            shares = map(self._share, self._data.batches(self._batch_size))
            exact["loss"] = sum(map(float, shares))
        self._model.reset_metrics()
        for batch in self._data.batches(self._batch_size):
            metrics = self._test(batch)
        return {
            f"val_{k}": np.asarray(v).tolist() for k, v in (metrics | exact).items()
        }


class Epochs:
    """Calls Keras callbacks once per `report_every` iterations."""

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback],
        validation: Validation | None,
        options: Options,
    ) -> None:
        self._model, self._validation, self._options = model, validation, options
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks),
            add_history=True,
            model=model,
            epochs=-(-options.max_iterations // options.report_every),
            steps=1,
            verbose=0,
        )
        self._epoch = self._reported = 0
        self._logs: dict[str, Any] = {}
        self._history: dict[str, list[Any]] = {}

    @property
    def reports(self) -> Reports:
        """The driver's hooks. As in `fit`, callbacks act only through variables."""
        return Reports(
            self._options.report_every,
            self._end_epoch,
            recheck=False,
            start=self._start,
            prepare=self._begin_epoch,
            finish=self._finish,
        )

    def complete(self, result: Result) -> Result:
        """Add the validation metrics to the run's history."""
        return dataclasses.replace(result, history=result.history | self._history)

    def _start(self) -> int:
        self._model.stop_training = False
        _internals.take_restored_epoch(self._model)  # One that `fit` left behind.
        self._callbacks.on_train_begin()
        self._epoch = _internals.take_restored_epoch(self._model)
        return self._epoch * self._options.report_every

    def _begin_epoch(self) -> None:
        self._callbacks.on_epoch_begin(self._epoch)
        self._callbacks.on_train_batch_begin(0)

    def _end_epoch(self, result: Result) -> bool:
        if result.iterations == self._reported and (self._logs or not result.success):
            return False  # No new point to show.
        self._reported = result.iterations
        self._logs = {"loss": result.loss}
        self._callbacks.on_train_batch_end(0, dict(self._logs))
        if self._validation is not None:
            self._callbacks.on_test_begin()
            metrics = self._validation.logs()
            self._callbacks.on_test_end({k[4:]: v for k, v in metrics.items()})
            self._logs |= metrics
            for name, value in metrics.items():
                self._history.setdefault(name, []).append(value)
        self._callbacks.on_epoch_end(self._epoch, self._logs)
        self._epoch += 1
        return bool(self._model.stop_training)

    def _finish(self) -> None:
        optimizer = self._options.optimizer
        if self._reported and isinstance(optimizer, keras.optimizers.Optimizer):
            optimizer.finalize_variable_values(self._model.trainable_variables)
        self._callbacks.on_train_end(self._logs)
