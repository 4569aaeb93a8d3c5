"""Stand-in optimizers for a range test, after which the model is as it was."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from tf_optim_extras._internals import replaced, trained_variables
from tf_optim_extras._types import Nest, Optimizer
from tf_optim_extras.rates import inner
from tf_optim_extras.rates.scheduled import ScheduledOptimizer, stand_in_for
from tf_optim_extras.wrappers import chain


def fresh_copy(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer with the same settings, no state and a constant rate."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return type(optimizer)(
            fresh_copy(optimizer.inner_optimizer),
            optimizer.initial_scale,
            optimizer.dynamic_growth_steps,
        )
    rate = float(tf.convert_to_tensor(optimizer.learning_rate, dtype_hint=tf.float64))
    if isinstance(optimizer, ScheduledOptimizer):
        return stand_in_for(optimizer, rate)
    return inner.fresh_copy(optimizer, rate)


def _optimizers(value: object) -> list[Optimizer]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if isinstance(item, keras.Optimizer)]
    return [value] if isinstance(value, keras.Optimizer) else []


def optimizers_in(model: keras.Model) -> list[tuple[str, Optimizer]]:
    """Return the optimizers in a model's attributes, lists and dicts, with names."""
    return [
        (name, optimizer)
        for name, value in vars(model).items()
        # TensorFlow lists the tracked attributes again under these names.
        if not name.startswith("_self_")
        for optimizer in _optimizers(value)
    ]


def _swapped(value: Nest, swap: Callable[[object], object]) -> Nest:
    if isinstance(value, dict):
        return {key: swap(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", list)(map(swap, value))
    return swap(value)


def _stand_in(optimizer: Optimizer, model: keras.Model) -> Optimizer:
    innermost, variables = chain(optimizer)[-1], model.trainable_variables
    # The compiled one may date from before layers were frozen or unfrozen.
    if innermost.built and optimizer is not model.optimizer:
        variables = trained_variables(innermost)
    with model.distribute_strategy.scope():
        copy = fresh_copy(optimizer)
        copy.build(variables)
    return copy


@contextlib.contextmanager
def installed(model: keras.Model, tested: Optimizer) -> Iterator[Optimizer]:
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
