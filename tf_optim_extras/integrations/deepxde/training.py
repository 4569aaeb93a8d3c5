"""DeepXDE's training loop, with the drivers in place of its steps."""

import dataclasses
import math
from collections.abc import Sequence

import deepxde as dde
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._internals import replaced
from tf_optim_extras._types import Optimizer, Switch, VariableBounds
from tf_optim_extras.drivers.functions import least_squares, minimize
from tf_optim_extras.drivers.options import check_options
from tf_optim_extras.gauss_newton.optimizer import LevenbergMarquardt
from tf_optim_extras.integrations.deepxde import losses
from tf_optim_extras.quasi_newton.optimizer import QuasiNewton
from tf_optim_extras.result import Result

_METHODS = QuasiNewton, LevenbergMarquardt
# Callbacks that do not look at the weights, and the iterations between their turns.
_PATIENT, _PATIENT_PERIOD = (dde.callbacks.Timer, dde.callbacks.EarlyStopping), 10


def train(
    model: dde.Model,
    optimizer: Optimizer | None = None,
    *,
    max_iterations: int | None = None,
    callbacks: Sequence[dde.callbacks.Callback] = (),
    display_every: int = 100,
    bounds: VariableBounds | None = None,
    target_loss: float | None = None,
    jit_compile: Switch = "auto",
    verbose: bool = True,
    iterations: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    disregard_previous_best: bool = False,
    model_restore_path: str | None = None,
    model_save_path: str | None = None,
) -> Result:
    """Train a compiled `dde.Model`, in place of its own `train`.

    It trains the network and the external variables on the model's weighted losses,
    and fills `model.losshistory` and `model.train_state`.

    Args:
        model: a compiled `dde.Model`, on DeepXDE's `tensorflow` backend.
        optimizer: `LBFGS`, `BFGS`, `SSBFGS`, `SSBroyden` or, if all losses are mean
            squared errors, `LevenbergMarquardt`. The default is the model's own if
            it is one of these, and otherwise `LBFGS()`.
        max_iterations: this call's budget. The default is 1,000.
        callbacks: DeepXDE's callbacks. They count each iteration as an epoch.
        display_every: iterations between entries of `model.losshistory`.
        bounds: as for `minimize`.
        target_loss: as for `minimize`.
        jit_compile: as for `minimize`.
        verbose: print DeepXDE's table of losses.
        iterations: DeepXDE's name for `max_iterations`.
        epochs: its former name for that.
        batch_size: refused if it makes mini-batches, as is that of the data.
        disregard_previous_best: as for `dde.Model.train`.
        model_restore_path: likewise.
        model_save_path: likewise.

    Returns:
        A `Result` for this call. Its history has DeepXDE's weighted losses as
            `term_0`, `term_1` and so on.

    Example:

    >>> import deepxde as dde
    >>> from tf_optim_extras.integrations.deepxde import train
    >>> data = dde.data.Function(dde.geometry.Interval(0, 1), np.sin, 20, 20)
    >>> model = dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    >>> model.compile("L-BFGS", verbose=0)
    >>> train(model, toe.SSBroyden(), target_loss=1e-6, verbose=False).status
    'converged'
    """
    _check_model(model)
    if optimizer is None and isinstance(model.opt_name, _METHODS):
        optimizer = model.opt_name
    budgets = {n for n in (max_iterations, iterations, epochs) if n is not None}
    if len(budgets) > 1:
        raise ValueError(
            "`max_iterations`, `iterations` and `epochs` are one setting, so pass only "
            f"one of them. Received: {sorted(budgets)}"
        )
    options = check_options(
        optimizer, min(budgets, default=None), 1, False, target_loss
    )
    jit_compile = _checks.switch("jit_compile", jit_compile)
    if not isinstance(options.optimizer, _METHODS):
        raise TypeError(
            "`optimizer` must be LBFGS, BFGS, SSBFGS, SSBroyden or LevenbergMarquardt. "
            f"For others, use `model.train`. Received: optimizer={optimizer!r}"
        )
    display_every = _checks.integer("display_every", display_every, at_least=1)
    _require_all_data(model.data, batch_size)
    hooks = _Hooks(model, list(callbacks or ()), display_every, bool(verbose))
    squares = isinstance(options.optimizer, LevenbergMarquardt)
    function = losses.residuals_of(hooks.loss) if squares else hooks.loss
    if disregard_previous_best:
        model.train_state.disregard_best()
    if model_restore_path is not None:
        model.restore(model_restore_path, verbose=int(verbose))
    hooks.begin()
    variables = model.net.trainable_variables + model.external_trainable_variables
    results: list[Result] = []

    def run(budget: int, has_new_data: bool) -> Result:
        is_stale = not results or (has_new_data and not function.has_only_args)
        results.append(
            (least_squares if squares else minimize)(
                function,
                variables,
                options.optimizer,
                args=function.args(),
                max_iterations=budget,
                jit_compile=jit_compile,
                verbose=False,
                bounds=bounds,
                target_loss=target_loss,
                fixed_loss=not is_stale,
            )
        )
        return results[-1]

    left, changed = options.max_iterations, False
    while True:
        result = run(min(hooks.stretch, left), hooks.begin_stretch() or changed)
        left -= result.iterations
        ended = result.status != "max_iterations" or not left
        changed = hooks.end_stretch(result.iterations, ended)
        if changed and (ended or model.stop_training):
            # The result must describe the points that a callback has just drawn.
            ended = run(0, changed).status != "max_iterations" or not left
        if ended or model.stop_training:
            break
    hooks.finish()
    if model_save_path is not None:
        model.save(model_save_path, verbose=int(verbose))
    if not ended:
        results[-1] = dataclasses.replace(
            results[-1], status="stopped", message="A callback asked to stop."
        )
    return _joined(results)


def _require_all_data(data: dde.data.Data, batch_size: int | None) -> None:
    """Refuse mini-batches: a minimum of one says nothing of the others."""
    own = getattr(data, "batch_size", None)
    is_partial = own is not None and own < getattr(data, "num_func", math.inf)
    if batch_size is not None:
        part, whole = (
            [np.shape(x) for x in tf.nest.flatten(data.train_next_batch(size))]
            for size in (batch_size, None)
        )
        is_partial |= part != whole
    if is_partial:
        raise ValueError(
            "`train` needs the same loss on every step, but a `batch_size` makes "
            "mini-batches. Leave it out, also where you create the data, or use Adam."
        )


class _Hooks:
    """What `dde.Model.train` does around its steps, for many iterations at a time."""

    def __init__(
        self,
        model: dde.Model,
        callbacks: list[dde.callbacks.Callback],
        display_every: int,
        verbose: bool,
    ) -> None:
        for callback in callbacks:
            if not isinstance(callback, dde.callbacks.Callback):
                raise TypeError(
                    "`callbacks` must hold instances of `dde.callbacks.Callback`. "
                    f"Received: {callback!r}"
                )
        self._model, self._display_every, self._verbose = model, display_every, verbose
        #: The most iterations that may pass between two turns of the callbacks.
        self.stretch = math.gcd(display_every, *map(_period, callbacks))
        self._done = 0
        self._boundary: ArrayLike = ()
        self.callbacks = model.callbacks = dde.callbacks.CallbackList(callbacks)
        self.callbacks.set_model(model)
        model.stop_training = False
        self._fetch()
        self.loss = losses.WeightedLoss(model)
        self._losses = tf.function(self.loss.outputs_and_losses, autograph=False)

    def begin(self) -> None:
        self._model.train_state.set_data_test(*self._model.data.test())
        self._record()
        self.callbacks.on_train_begin()

    def _fetch(self) -> bool:
        """Take the training data anew, and return whether they have changed."""
        model = self._model
        before = tf.nest.flatten(losses.batch_of(model))
        model.train_state.set_data_train(*model.data.train_next_batch(None))
        now = tf.nest.flatten(losses.batch_of(model))
        return not all(
            a is b or np.array_equal(a, b) for a, b in zip(before, now, strict=False)
        )

    def _forget_stale_trace(self) -> None:
        model = self._model
        rows = sum(getattr(model.data, "num_bcs", None) or ())
        boundary = model.train_state.X_train[:rows] if rows else ()
        if not np.array_equal(boundary, self._boundary):
            # The model's own trace holds the boundary values at the old points.
            own = model.outputs_losses_train.python_function
            model.outputs_losses_train = tf.function(own)
            self._boundary = boundary

    def _record(self) -> None:
        """Add the present losses and metrics to the model's history."""
        model = self._model
        self._forget_stale_trace()
        function = model.outputs_losses_train
        if self.loss.has_only_args:
            function = lambda *_: self._losses(*self.loss.args())  # noqa: E731
        with replaced(model, "outputs_losses_train", function):
            model._test(verbose=int(self._verbose))
        self._recorded = self._done

    def begin_stretch(self) -> bool:
        """Return whether the training data have changed."""
        self.callbacks.on_epoch_begin()
        self.callbacks.on_batch_begin()
        return self._fetch()

    def end_stretch(self, iterations: int, is_last: bool) -> bool:
        """Give the callbacks a turn for each iteration, and say if the data changed."""
        state, callbacks = self._model.train_state, self.callbacks
        self._done += iterations
        is_due = is_last or self._done % self._display_every == 0
        for turn in range(iterations):
            state.iteration += 1
            state.step += 1
            if turn == iterations - 1 and is_due:
                self._record()
            if not self._model.stop_training:
                if turn:
                    callbacks.on_epoch_begin()
                    callbacks.on_batch_begin()
                callbacks.on_batch_end()
                callbacks.on_epoch_end()
        return self._fetch()

    def finish(self) -> None:
        if self._recorded != self._done:
            self._record()
        self._forget_stale_trace()
        self.callbacks.on_train_end()
        if self._verbose:
            print()
            dde.display.training_display.summary(self._model.train_state)


def _period(callback: dde.callbacks.Callback) -> int:
    """Return how many iterations apart a callback acts."""
    if type(callback) in _PATIENT:
        return _PATIENT_PERIOD
    return max(int(getattr(callback, "period", 1)), 1)


def _joined(results: list[Result]) -> Result:
    return dataclasses.replace(
        results[-1],
        iterations=sum(result.iterations for result in results),
        evaluations=sum(result.evaluations for result in results),
        history={
            name: [value for result in results for value in result.history[name]]
            for name in results[-1].history
        },
    )


def _check_model(model: dde.Model) -> None:
    if dde.backend.backend_name != "tensorflow":
        raise ValueError(
            "`train` needs DeepXDE's `tensorflow` backend, but the backend is "
            f"{dde.backend.backend_name!r}. Set DDE_BACKEND=tensorflow."
        )
    if not isinstance(model, dde.Model):
        raise TypeError(
            f"`model` must be a `dde.Model`, but it is a {type(model).__name__}. For a "
            "Keras model, use `tf_optim_extras.fit_full_batch`."
        )
    if model.outputs_losses_train is None:
        raise ValueError(
            "`model` is not compiled, so it has no losses. Call "
            '`model.compile("L-BFGS")`, with any `loss_weights` and '
            "`external_trainable_variables`."
        )
