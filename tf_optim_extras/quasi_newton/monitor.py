"""A callback that ends `model.fit` with the run, and hides any trial points."""

from collections.abc import Callable

import keras

from tf_optim_extras import _checks
from tf_optim_extras._types import Concrete, Logs
from tf_optim_extras.problem import programs
from tf_optim_extras.quasi_newton.optimizer import QuasiNewton, run_of


class QuasiNewtonMonitor(keras.callbacks.Callback):
    """Stops `model.fit` when a quasi-Newton run has ended.

    It also logs the loss at the end of each epoch, where Keras logs that before each
    step. In eager steps, between which the weights are a trial point, it shows the
    last accepted point to validation and checkpoints. List it first.

    Example:

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(optimizer=toe.LBFGS(tolerance=1e-5), loss="mse")
    >>> history = model.fit(x, 3 * x, batch_size=len(x), epochs=1000, verbose=0,
    ...                     callbacks=[toe.QuasiNewtonMonitor()])
    >>> len(history.epoch) < 20
    True
    """

    needs_own_optimizer = True

    def __init__(self) -> None:
        super().__init__()
        self._moves: dict[Callable[[], None], Concrete] = {}

    def set_model(self, model: keras.Model) -> None:
        _checks.not_legacy("model", model)
        super().set_model(model)

    def on_train_begin(self, logs: Logs | None = None) -> None:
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
            self._moves[move] = programs.trace(move)
        return self._moves[move]

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self.model.optimizer.built:
            self._traced(run_of(self.model.optimizer).show_trial)()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        run = run_of(self.model.optimizer)
        self._traced(run.show_accepted)()
        run.raise_pending()
        if run.has_ended:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs and "loss" in logs:
            logs["loss"] = float(run_of(self.model.optimizer).state.value.numpy())
