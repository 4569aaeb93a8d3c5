"""Borrowing a model for a range test, and giving it back as it was."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_optim_extras.callbacks.diversion import replaced
from tf_optim_extras.optimizers.scheduled.inner import trained_variables
from tf_optim_extras.optimizers.wrapping import chain
from tf_optim_extras.range_test.setup import fresh_copy


def _optimizers(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if isinstance(item, keras.Optimizer)]
    return [value] if isinstance(value, keras.Optimizer) else []


def optimizers_in(model: keras.Model) -> list[tuple[str, Any]]:
    """Return the optimizers in a model's attributes, lists and dicts, with names."""
    return [
        (name, optimizer)
        for name, value in vars(model).items()
        # TensorFlow lists the tracked attributes again under these names.
        if not name.startswith("_self_")
        for optimizer in _optimizers(value)
    ]


def _swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: swap(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list)(map(swap, value))
    return swap(value)


def _stand_in(optimizer: Any, model: keras.Model) -> Any:
    innermost, variables = chain(optimizer)[-1], model.trainable_variables
    # The compiled one may date from before layers were frozen or unfrozen.
    if innermost.built and optimizer is not model.optimizer:
        variables = trained_variables(innermost)
    with model.distribute_strategy.scope():
        copy = fresh_copy(optimizer)
        copy.build(variables)
    return copy


@contextlib.contextmanager
def on_loan(model: keras.Model, tested: Any) -> Iterator[Any]:
    """Give the model stand-in optimizers, and undo all that `fit` then does.

    It yields the stand-in for `tested`. If the model does not hold that optimizer,
    it takes the place of the compiled one.
    """
    held = optimizers_in(model)
    originals = {id(optimizer): optimizer for _, optimizer in held}
    stand_ins = {key: _stand_in(each, model) for key, each in originals.items()}
    for key, outer in originals.items():
        # The user may hold one that `compile` has put inside a loss scaler.
        for part, copy in zip(chain(outer), chain(stand_ins[key]), strict=True):
            if part is not outer:
                stand_ins[id(part)] = copy
    borrowed = {
        name: _swapped(vars(model)[name], lambda v: stand_ins.get(id(v), v))
        for name, _ in held
    }
    if id(tested) not in stand_ins:
        scaler = keras.optimizers.LossScaleOptimizer
        with model.distribute_strategy.scope():
            copy = fresh_copy(tested)
            if isinstance(model.optimizer, scaler) and not isinstance(copy, scaler):
                copy = scaler(copy)
            copy.build(model.trainable_variables)
        stand_ins[id(tested)] = borrowed["optimizer"] = copy
    borrowed |= {
        "train_function": None,
        "steps_per_execution": 1,
        "stop_training": False,
        "history": None,
    }
    variables = model.variables + model.metrics_variables
    # A `tf.function` of the user's that is already traced still steps the originals.
    variables += [v for optimizer in originals.values() for v in optimizer.variables]
    values = [(v, v.numpy()) for v in variables]
    try:
        with contextlib.ExitStack() as stack:
            for name, value in borrowed.items():
                stack.enter_context(replaced(model, name, value))
            yield stand_ins[id(tested)]
    finally:
        # Compiled metrics make their variables on first use.
        model.reset_metrics()
        for variable, value in values:
            variable.assign(value)
