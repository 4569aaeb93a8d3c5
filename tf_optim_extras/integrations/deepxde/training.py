"""DeepXDE's training loop, with the drivers in place of its steps."""

import dataclasses
import math
from collections.abc import Sequence

import deepxde as dde
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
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
    options = check_options(optimizer, max_iterations, 1, False, target_loss)
    jit_compile = _checks.switch("jit_compile", jit_compile)
    if not isinstance(options.optimizer, _METHODS):
        raise TypeError(
            "`optimizer` must be LBFGS, BFGS, SSBFGS, SSBroyden or LevenbergMarquardt. "
            f"For others, use `model.train`. Received: optimizer={optimizer!r}"
        )
    display_every = _checks.integer("display_every", display_every, at_least=1)
    hooks = _Hooks(model, list(callbacks or ()), display_every, bool(verbose))
    squares = isinstance(options.optimizer, LevenbergMarquardt)
    function = losses.residuals_of(model) if squares else losses.WeightedLoss(model)
    hooks.begin()
    variables = model.net.trainable_variables + model.external_trainable_variables
    results: list[Result] = []
    left = options.max_iterations
    while True:
        changed = hooks.begin_stretch()
        result = (least_squares if squares else minimize)(
            function,
            variables,
            options.optimizer,
            args=function.args(),
            max_iterations=min(hooks.stretch, left),
            jit_compile=jit_compile,
            verbose=False,
            bounds=bounds,
            target_loss=target_loss,
            fixed_loss=bool(results) and not changed,
        )
        results.append(result)
        left -= result.iterations
        ended = result.status != "max_iterations" or not left
        hooks.end_stretch(result.iterations, ended)
        if ended or model.stop_training:
            break
    hooks.finish()
    if not ended:
        results[-1] = dataclasses.replace(
            result, status="stopped", message="A callback asked to stop."
        )
    return _joined(results)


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

    def _record(self) -> None:
        """Add the present losses and metrics to the model's history."""
        model = self._model
        rows = sum(getattr(model.data, "num_bcs", None) or ())
        boundary = model.train_state.X_train[:rows] if rows else ()
        if not np.array_equal(boundary, self._boundary):
            # The model's own trace holds the boundary values at the old points.
            own = model.outputs_losses_train.python_function
            model.outputs_losses_train = tf.function(own)
            self._boundary = boundary
        model._test(verbose=int(self._verbose))
        self._recorded = self._done

    def begin_stretch(self) -> bool:
        """Return whether the training data have changed."""
        self.callbacks.on_epoch_begin()
        self.callbacks.on_batch_begin()
        return self._fetch()

    def end_stretch(self, iterations: int, is_last: bool) -> None:
        """Give the callbacks one turn for each iteration, which is how they count."""
        state, callbacks = self._model.train_state, self.callbacks
        state.iteration += iterations
        state.step += iterations
        self._done += iterations
        if is_last or self._done % self._display_every == 0:
            self._record()
        for turn in range(iterations):
            if turn:
                callbacks.on_epoch_begin()
                callbacks.on_batch_begin()
            callbacks.on_batch_end()
            callbacks.on_epoch_end()
            if self._model.stop_training:
                break

    def finish(self) -> None:
        if self._recorded != self._done:
            self._fetch()
            self._record()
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
