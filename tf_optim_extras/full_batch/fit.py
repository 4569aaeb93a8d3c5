"""The driver for a compiled Keras model."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from tf_optim_extras import _checks, _internals
from tf_optim_extras.callbacks.plateau_monitor import PlateauMonitor
from tf_optim_extras.callbacks.step_scheduler import StepLearningRateScheduler
from tf_optim_extras.full_batch import data as data_module
from tf_optim_extras.full_batch.batched_objective import model_objective
from tf_optim_extras.full_batch.epochs import Epochs, Validation
from tf_optim_extras.full_batch.solve import check_options, solve
from tf_optim_extras.full_batch.variables import collect
from tf_optim_extras.optimizers.quasi_newton import QuasiNewton
from tf_optim_extras.optimizers.rprop import Rprop
from tf_optim_extras.result import Result

_TRAINING_ONLY_LAYERS = (
    keras.layers.AlphaDropout,
    keras.layers.BatchNormalization,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)
_OPTIMIZER_CALLBACKS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    PlateauMonitor,
    StepLearningRateScheduler,
)


def fit_full_batch(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    optimizer: Any = None,
    max_iterations: int | None = None,
    batch_size: int | None = None,
    validation_data: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    report_every: int = 10,
    jit_compile: bool | str = "auto",
    verbose: bool | str = "auto",
) -> Result:
    """Minimise a compiled model's loss on all the data, in one compiled loop.

    The loss is what `model.evaluate` reports for one whole batch: compiled
    losses, their weights and regularisers, in inference mode. For a model built
    in a `tf.distribute` scope, the rows are shared out among the replicas.

    Args:
        model: a compiled model with the stock `train_step`.
        x: what `model.fit` takes. A dataset must be finite, and is read into
            memory once.
        y: the targets, unless `x` yields them.
        sample_weight: as for `model.fit`.
        optimizer: as for `minimize`. The default is the model's own if that is
            a quasi-Newton or Rprop optimizer, and otherwise `LBFGS()`.
            `model.save` holds the state of the model's own only.
        max_iterations: this call's budget. The default is 1,000, or a TFP
            solver's own.
        batch_size: how many rows to evaluate at a time. It only bounds memory:
            the gradient is that of all rows. A loss that couples rows is refused.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, on which
            the compiled metrics are computed after each epoch.
        callbacks: Keras callbacks. They see accepted points only.
        report_every: how many iterations make an epoch.
        jit_compile: as for `minimize`.
        verbose: as for `minimize`.

    Returns:
        A `Result` for this call.

    Example:

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(loss="mse")
    >>> toe.fit_full_batch(model, x, 3 * x + 1).loss < 1e-10
    True
    """
    _checks.eager("`fit_full_batch`")
    _check_model(model)
    if optimizer is None:
        own = model.optimizer
        if isinstance(own, keras.optimizers.LossScaleOptimizer):
            own = own.inner_optimizer
        optimizer = own if isinstance(own, QuasiNewton | Rprop) else None
    options = check_options(
        optimizer, max_iterations, report_every, jit_compile, verbose
    )
    callbacks = _check_callbacks(callbacks, model, options.optimizer)
    if batch_size is not None:
        batch_size = _checks.integer("batch_size", batch_size, at_least=1)
    data = data_module.load(x, y, sample_weight, "x")
    held_out = None
    if validation_data is not None:
        parts = validation_data
        if isinstance(parts, tuple | list):
            parts = keras.utils.unpack_x_y_sample_weight(tuple(parts))
        else:
            parts = parts, None, None
        x_val, y_val, weights_val = parts
        held_out = data_module.load(x_val, y_val, weights_val, "validation_data")
    if not all(layer.built for layer in _internals.all_layers(model)):
        with model.distribute_strategy.scope():
            model(data.cut(0, 1).x, training=False)
    variables = collect(model, "model")
    _warn_of_inference_mode(model)

    validation = None
    if held_out is not None:
        validation = Validation(model, held_out, batch_size or held_out.rows)
    epochs = Epochs(model, callbacks, validation, options)
    watched = callbacks or validation or getattr(options.optimizer, "use_ema", False)
    try:
        result = solve(
            functools.partial(model_objective, model, data, batch_size or data.rows),
            variables,
            options,
            epochs.reports if watched else None,
            eager=model.run_eagerly and options.jit_compile is not True,
        )
    finally:
        if model.distribute_strategy.num_replicas_in_sync == 1:
            model.reset_metrics()  # They have added up trial points.
    return epochs.complete(result)


def _check_model(model: Any) -> None:
    _checks.not_legacy("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a `keras.Model`, but it is a {type(model).__name__}. "
            "For anything else, use `tf_optim_extras.minimize`."
        )
    if not model.compiled:
        raise ValueError(
            "`model` is not compiled, so it has no loss. Call "
            "`model.compile(loss=...)`."
        )
    if getattr(model.train_step, "__func__", None) is not keras.Model.train_step:
        raise ValueError(
            "`model` overrides `train_step`, which `fit_full_batch` would bypass. Pass "
            "its loss to `tf_optim_extras.minimize`, or override `compute_loss`."
        )


def _check_callbacks(callbacks: Any, model: keras.Model, optimizer: Any) -> list[Any]:
    callbacks = [callback for callback in keras.tree.flatten(callbacks) if callback]
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(
                "`callbacks` must be Keras callbacks. For a plain function, use "
                "`keras.callbacks.LambdaCallback(on_epoch_end=...)`. "
                f"Received: {callback!r}"
            )
        if (
            isinstance(callback, _OPTIMIZER_CALLBACKS)
            and optimizer is not model.optimizer
        ):
            raise ValueError(
                f"{type(callback).__name__} acts on the model's own optimizer, but "
                f"this run uses another {type(optimizer).__name__}. Compile the model "
                "with the optimizer, and pass `optimizer=model.optimizer`."
            )
    return callbacks


def _warn_of_inference_mode(model: keras.Model) -> None:
    names = [
        f"{layer.name} ({type(layer).__name__})"
        for layer in _internals.all_layers(model)
        if isinstance(layer, _TRAINING_ONLY_LAYERS)
    ]
    if names:
        _checks.warn(
            "`fit_full_batch` trains in inference mode: Dropout and noise are off, and "
            "BatchNormalization keeps its moving statistics. This affects "
            f"{', '.join(names)}."
        )
