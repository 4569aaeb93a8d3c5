"""A callback that hides the line search from the rest of `model.fit`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.numerics.quasi_newton import stepwise
from tf_optim_extras.numerics.quasi_newton.state import RUNNING
from tf_optim_extras.optimizers.quasi_newton.base import QuasiNewton, run_of


class QuasiNewtonMonitor(keras.callbacks.Callback):
    """Makes `model.fit` with a quasi-Newton optimizer show accepted points only.

    Between steps the weights are otherwise the next point that the line search
    will try. With this callback, validation, checkpoints and the epoch's logged
    loss belong to the last accepted point, `fit` stops when the run has ended,
    and mini-batches are refused at once under XLA too. List it first.

    Example:

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(optimizer=toe.LBFGS(tolerance=1e-5), loss="mse")
    >>> history = model.fit(x, 3 * x, batch_size=len(x), epochs=1000, verbose=0,
    ...                     callbacks=[toe.QuasiNewtonMonitor()])
    >>> len(history.epoch) < 20
    True
    """

    def __init__(self) -> None:
        super().__init__()
        self._moves: dict[Callable[[], None], Any] = {}

    def set_model(self, model: keras.Model) -> None:
        _checks.not_legacy("model", model)
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = self.model.optimizer
        if not isinstance(optimizer, QuasiNewton):
            raise ValueError(
                "QuasiNewtonMonitor needs a model compiled with LBFGS, BFGS, SSBFGS or "
                f"SSBroyden, but its optimizer is {type(optimizer).__name__}. Remove "
                "the callback, or compile with one of those."
            )
        if optimizer.built:
            run_of(optimizer).suspend()

    def _traced(self, move: Callable[[], None]) -> Callable[[], None]:
        if move not in self._moves:
            traced = tf.function(move, autograph=False)
            self._moves[move] = traced.get_concrete_function()
        return self._moves[move]

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.model.optimizer.built:
            self._traced(run_of(self.model.optimizer).show_trial)()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = run_of(self.model.optimizer)
        self._traced(run.show_accepted)()
        run.raise_pending()
        confirmed = run.phase.numpy() >= stepwise.FIRST_TRIAL
        if confirmed and run.state.status.numpy() != RUNNING:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs and "loss" in logs:
            logs["loss"] = float(run_of(self.model.optimizer).state.value.numpy())
