"""The driver for a compiled Keras model."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Nest, Optimizer, Switch, VariableBounds
from tf_optim_extras.data import Data, hold_out, load, with_class_weight
from tf_optim_extras.drivers import keras_callbacks
from tf_optim_extras.drivers.epochs import Calendar, Epochs, Metrics
from tf_optim_extras.drivers.loop import Options, drive, start
from tf_optim_extras.drivers.options import check_options
from tf_optim_extras.drivers.training_mode import warn_of_inference_mode
from tf_optim_extras.problem.batches import SplitLoss, model_objective
from tf_optim_extras.problem.bounds import box_of, moved_into
from tf_optim_extras.result import Result
from tf_optim_extras.solver.protocol import Method, Task, Training
from tf_optim_extras.variables import Layout, collect
from tf_optim_extras.wrappers import chain

# The iterations in an epoch.
_EPOCH = 10


def fit_full_batch(
    model: keras.Model,
    x: Nest,
    y: Nest = None,
    *,
    sample_weight: Nest = None,
    class_weight: Mapping[int, float] | None = None,
    optimizer: Optimizer | Method | None = None,
    max_iterations: int | None = None,
    batch_size: int | None = None,
    validation_data: Nest = None,
    validation_split: float = 0.0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    report_every: int | None = None,
    jit_compile: Switch = "auto",
    verbose: Switch = "auto",
    bounds: VariableBounds | None = None,
    target_loss: float | None = None,
    epochs: int | None = None,
    initial_epoch: int = 0,
    shuffle: bool = True,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Sequence[int] = 1,
) -> Result:
    """Minimise a compiled model's loss on all the data, without `fit`'s overhead.

    The loss is what `model.evaluate` reports for one whole batch: compiled
    losses, their weights and regularisers, in inference mode. For a model built
    in a `tf.distribute` scope, the rows are shared out among the replicas.

    Args:
        model: a compiled model with the stock `train_step`.
        x: what `model.fit` takes. A dataset must be finite, and is read into
            memory once. It keeps its dtypes, and arrays of floats become `floatx`.
        y: the targets, unless `x` yields them.
        sample_weight: as for `model.fit`.
        class_weight: as for `model.fit`. It does not apply to validation.
        optimizer: `LevenbergMarquardt`, or any of `minimize`. The default is the
            model's own if that is `LevenbergMarquardt` or a quasi-Newton or Rprop
            optimizer, and otherwise `LBFGS()`.
            `model.save` holds the state of the model's own only.
        max_iterations: this call's budget. The default is what `epochs` makes, or
            else 1,000, or a TFP solver's own.
        batch_size: how many rows to evaluate at a time. It only bounds memory:
            the gradient is that of all rows. A loss that couples rows is refused,
            at the latest when the run ends, and the weights are then put back.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, on which
            the compiled metrics are computed after each epoch.
        validation_split: without `validation_data`, the fraction of the rows, at
            their end, to use for it.
        callbacks: Keras callbacks. They see accepted points only, with the loss
            and the compiled metrics there.
        report_every: how many iterations make an epoch. The default is the
            optimizer's `iterations_per_step`, or 10. Where `LevenbergMarquardt` draws
            samples, it is as many as draw about all rows, if that is more.
        jit_compile: as for `minimize`.
        verbose: as for `minimize`.
        bounds: as for `minimize`.
        target_loss: as for `minimize`.
        epochs: as for `model.fit`, the epoch at which to stop.
        initial_epoch: the number of the first epoch.
        shuffle: has no effect, since the order of a full batch does not matter.
        steps_per_epoch: how many batches of a dataset are the data.
        validation_steps: the same for `validation_data`.
        validation_batch_size: `batch_size` for validation, if it is to differ.
        validation_freq: validate after every so many epochs, or after those in a list.

    Returns:
        A `Result` for this call. `model.history` has the epochs, as after `fit`.

    Example:

    >>> x = np.linspace(-1, 1, 20)[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(loss="mse")
    >>> toe.fit_full_batch(model, x, 3 * x + 1).loss < 1e-10
    True
    """
    _checks.eager("`fit_full_batch`")
    _check_model(model)
    if model.optimizer is not None and (
        optimizer is None or optimizer is model.optimizer
    ):
        own = keras_callbacks.own_optimizer(model)
        optimizer = own if isinstance(chain(own)[-1], Method) else optimizer
    usual = getattr(optimizer, "iterations_per_step", _EPOCH)
    every = usual if report_every is None else report_every
    checked = check_options(optimizer, max_iterations, every, verbose, target_loss)
    calendar = Calendar.checked(initial_epoch, validation_freq)

    def with_epochs_of(iterations: int) -> Options:
        options = checked._replace(report_every=iterations)
        if epochs is None:
            return options
        budget = max(_checks.integer("epochs", epochs) - calendar.first, 0) * iterations
        if max_iterations is not None:
            budget = min(budget, options.max_iterations)
        return options._replace(max_iterations=budget)

    options = with_epochs_of(checked.report_every)
    jit_compile = _checks.switch("jit_compile", jit_compile)
    callbacks = keras_callbacks.check(callbacks, model, options.optimizer)
    batch_size = _count("batch_size", batch_size)
    at_a_time = _count("validation_batch_size", validation_batch_size) or batch_size
    fraction = _checks.real("validation_split", validation_split, at_least=0, below=1)
    data = load(x, y, sample_weight, "x", _count("steps_per_epoch", steps_per_epoch))
    held_out = _load_validation(
        validation_data, _count("validation_steps", validation_steps)
    )
    if fraction and held_out is None:
        data, held_out = hold_out(data, fraction)
    if class_weight is not None:
        data = with_class_weight(data, class_weight)
    size = batch_size or data.rows
    most = getattr(optimizer, "rows_at_a_time", None)
    if not all(layer.built for layer in _internals.all_layers(model)):
        with model.distribute_strategy.scope():
            model(data.cut(0, min(size, most or size)).x, training=False)
    variables = collect(model, "model")
    warn_of_inference_mode(model, data.cut(0, size))

    alone = model.distribute_strategy.num_replicas_in_sync == 1
    layout, split = Layout(variables), None
    try:
        with _looking_from_inside(layout, bounds):
            if not alone or size < data.rows:
                split = SplitLoss(model, data, size, bounds=bounds)
            # Nested targets get a loss metric each, once the loss has been computed.
            logged = len(model.metrics) > 1 or tf.nest.is_nested(data.y)
            at_once = min(size, batch_size or most or size)
            metrics = Metrics(model, data, at_once, None) if logged else None
            validation = _validation(model, held_out, at_a_time or most, bounds)
        task = Task(
            variables,
            functools.partial(model_objective, model, data, split),
            options.max_iterations,
            jit_compile,
            bounds,
            eager=model.run_eagerly and jit_compile is not True,
            layers=_internals.all_layers(model),
            training=Training(model, data, size, split),
        )
        first = layout.read() if split else None
        run = start(task, options.optimizer)
        if report_every is None:
            options = with_epochs_of(max(options.report_every, run.epoch))
        hooks = Epochs(model, callbacks, metrics, validation, options, calendar)
        result = drive(run, options, hooks.reports)
        if split is not None:
            _verify(split, layout, first)
    finally:
        if alone:
            model.reset_metrics()  # They have added up trial points.
    return hooks.complete(result)


@contextlib.contextmanager
def _looking_from_inside(
    layout: Layout, bounds: VariableBounds | None
) -> Iterator[None]:
    """Keep the weights within their bounds for the time of some checks."""
    box = box_of(layout, bounds)
    start = layout.read() if box else None
    with moved_into(box, layout):
        yield
        if box:
            layout.write(start)  # The method may yet refuse the call.


def _count(name: str, value: object) -> int | None:
    return None if value is None else _checks.integer(name, value, at_least=1)


def _load_validation(source: Nest, steps: int | None) -> Data | None:
    if source is None:
        return None
    parts = source, None, None
    if isinstance(source, tuple | list):
        parts = keras.utils.unpack_x_y_sample_weight(tuple(source))
    return load(*parts, "validation_data", steps)


def _validation(
    model: keras.Model,
    data: Data | None,
    batch_size: int | None,
    bounds: VariableBounds | None,
) -> Metrics | None:
    if data is None:
        return None
    if batch_size is None or batch_size >= data.rows:
        return Metrics(model, data, data.rows, None)
    split = SplitLoss(model, data, batch_size, "validation_data", bounds)
    return Metrics(model, data, batch_size, split)


def _verify(split: SplitLoss, layout: Layout, start: tf.Tensor) -> None:
    """Undo a run that turns out to have minimised something else."""
    try:
        split.verify()
    except ValueError as error:
        with _checks.uninterrupted():
            layout.write(start)
        raise ValueError(
            f"{error} This showed only at the trained weights, so the model has its "
            "starting weights again."
        ) from None


def _check_model(model: keras.Model) -> None:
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
