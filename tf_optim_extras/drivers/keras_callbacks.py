"""What Keras's callbacks need from a full-batch run, checked before it starts."""

import importlib.util
import json
import os
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_optim_extras._types import Nest, Optimizer
from tf_optim_extras.wrappers import require_rate

_SET_THE_RATE = (
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
)
_USE_THE_OPTIMIZER = (
    *_SET_THE_RATE,
    keras.callbacks.BackupAndRestore,
    keras.callbacks.SwapEMAWeights,
)
_SAVERS = (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint)
_START_FILE = "full_batch_start.json"


def own_optimizer(model: keras.Model) -> Optimizer:
    """Return the model's optimizer, without a `LossScaleOptimizer` around it."""
    scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    return model.optimizer.inner_optimizer if scaled else model.optimizer


def check(
    callbacks: Nest, model: keras.Model, optimizer: Optimizer
) -> list[keras.callbacks.Callback]:
    """Return the callbacks as a list, or refuse one that cannot work in this run."""
    callbacks = [callback for callback in keras.tree.flatten(callbacks) if callback]
    is_own = optimizer is model.optimizer or optimizer is own_optimizer(model)
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, keras.callbacks.Callback):
            raise TypeError(
                "`callbacks` must be Keras callbacks. For a plain function, use "
                "`keras.callbacks.LambdaCallback(on_epoch_end=...)`. "
                f"Received: {callback!r}"
            )
        reaches = is_own or getattr(callback, "optimizer", None) is optimizer
        needs = getattr(callback, "needs_own_optimizer", False)
        if (needs or isinstance(callback, _USE_THE_OPTIMIZER)) and not reaches:
            raise ValueError(
                f"{name} acts on the model's own optimizer, but this run uses another "
                f"{type(optimizer).__name__}. Compile the model with the optimizer, "
                "and pass `optimizer=model.optimizer`."
            )
        if isinstance(callback, _SET_THE_RATE):
            _require_settable_rate(optimizer, name)
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            _require_ema(model.optimizer, name)
        writes_events = isinstance(callback, keras.callbacks.TensorBoard)
        if writes_events and importlib.util.find_spec("tensorboard") is None:
            raise ValueError(
                f"{name} needs the package `tensorboard`, which is not installed. "
                "Install it, or drop the callback."
            )
    return with_savers_moved(callbacks)


def with_savers_moved(
    callbacks: Sequence[keras.callbacks.Callback],
) -> list[keras.callbacks.Callback]:
    """Put each callback that saves behind those that would change what it saves.

    Those say so with a method `must_precede(saver)`.
    """
    ordered = list(callbacks)
    for saver in reversed([c for c in callbacks if isinstance(c, _SAVERS)]):
        for other in ordered[ordered.index(saver) :][::-1]:
            if hasattr(other, "must_precede") and other.must_precede(saver):
                ordered.remove(saver)
                ordered.insert(ordered.index(other) + 1, saver)
                break
    return ordered


def _require_settable_rate(optimizer: Optimizer, user: str) -> None:
    require_rate(optimizer, user)
    if not isinstance(optimizer.learning_rate, keras.Variable):
        raise ValueError(
            f"{user} cannot set the rate, because the optimizer follows a schedule. "
            "Give the optimizer a float `learning_rate`, or drop the callback."
        )


def _require_ema(optimizer: Optimizer, user: str) -> None:
    reached = getattr(optimizer, "inner_optimizer", optimizer)
    if not any(part.use_ema for part in getattr(reached, "optimizers", [reached])):
        raise ValueError(
            f"{user} needs an optimizer with `use_ema=True`, at most one wrapper deep, "
            f"but it would find {type(reached).__name__}, which keeps no average. Set "
            "that argument, or drop the callback."
        )


def backup_start(
    callbacks: Sequence[keras.callbacks.Callback], optimizer: Optimizer
) -> int | None:
    """Return the optimizer's count when the run that is backed up first began.

    `BackupAndRestore` counts epochs, whose length a restart may change. So the
    count is kept beside its files. Call this before it restores anything. The
    result is None without the callback, or for a backup that lacks the count.
    """
    kind = keras.callbacks.BackupAndRestore
    backup = next((each for each in callbacks if isinstance(each, kind)), None)
    if backup is None:
        return None
    files, folder = tf.io.gfile, os.fspath(backup.backup_dir)
    path = files.join(folder, _START_FILE)
    files.makedirs(folder)
    if not files.exists(files.join(folder, "latest.weights.h5")):
        start = int(optimizer.iterations.numpy())
        with files.GFile(path, "w") as file:
            json.dump({"iterations": start}, file)
        return start
    if not files.exists(path):
        return None
    with files.GFile(path) as file:
        return json.load(file)["iterations"]
