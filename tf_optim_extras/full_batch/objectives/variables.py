"""Finding the variables to train in whatever the user passed."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras.numerics.flatten import backing

_VARIABLE = keras.Variable, tf.Variable


def collect(source: Any, argument: str) -> list[Any]:
    """Return the trainable variables of a nest of models and variables, once each."""
    for leaf in tf.nest.flatten(source):
        if isinstance(leaf, _VARIABLE) and not leaf.trainable:
            _checks.warn(
                f"The variable {leaf.name!r} is not trainable and stays fixed."
            )
    found = _distinct(source, argument, frozen=False)
    if not found:
        raise ValueError(
            f"`{argument}` has no trainable variables. Unfreeze a layer "
            "(`layer.trainable = True`), or pass the variables that should change."
        )
    for variable in found:
        _require_real_unknown(variable, argument)
    return found


def collect_all(source: Any, argument: str) -> list[Any]:
    """Return all variables, in an order that freezing a layer does not change."""
    return _distinct(source, argument, frozen=True)


def layers_in(source: Any) -> list[keras.Layer]:
    """Return all Keras layers in a nest of models and variables."""
    models = (x for x in tf.nest.flatten(source) if isinstance(x, keras.Layer))
    return [layer for model in models for layer in _internals.all_layers(model)]


def _require_real_unknown(variable: Any, argument: str) -> None:
    where = f"{getattr(variable, 'path', variable.name)!r} in `{argument}`"
    if getattr(variable, "overwrite_with_gradient", False):
        raise ValueError(
            f"{where} is float8 state, which each step of `model.fit` overwrites, and "
            "no unknown. Train before quantising to float8, or use `model.fit`."
        )
    dtype = tf.as_dtype(variable.dtype)
    if not dtype.is_floating:
        advice = "Create it from floats, such as 1.0 in place of 1."
        if dtype.is_complex:
            advice = (
                "Train its real and imaginary parts as two variables, and join them "
                "inside the loss with `tf.complex(real, imaginary)`."
            )
        raise TypeError(
            f"Only real floating-point variables can be trained, but {where} is "
            f"{dtype.name}. {advice}"
        )


def _distinct(source: Any, argument: str, frozen: bool) -> list[Any]:
    found: dict[int, Any] = {}
    for leaf in tf.nest.flatten(source):
        if not isinstance(leaf, _VARIABLE) and not hasattr(leaf, "trainable_variables"):
            raise TypeError(
                f"`{argument}` must be a variable, a model or another object with "
                "`trainable_variables`, or a nest of them, but it holds a "
                f"{type(leaf).__name__}. To optimise a tensor or an array, wrap it in "
                "`tf.Variable`."
            )
        for variable in _walk(leaf, argument, frozen, set()):
            if isinstance(variable, keras.Variable):
                _checks.tensorflow_backend(f"A Keras variable in `{argument}`")
            found.setdefault(id(backing(variable)), variable)
    return list(found.values())


def _walk(item: Any, argument: str, frozen: bool, seen: set[int]) -> Iterator[Any]:
    """Yield the trainable variables of `item`, and with `frozen` the others too."""
    if id(item) in seen:
        return
    seen.add(id(item))
    is_root = len(seen) == 1
    if isinstance(item, _VARIABLE):
        if item.trainable or frozen:
            yield item
    elif hasattr(item, "built") and hasattr(item, "trainable_weights"):
        # A layer of Keras 3 or 2.
        if not item.built and (is_root or hasattr(item, "layers")):
            raise ValueError(
                f"`{argument}` holds {item.name!r}, which is not built, so its weights "
                "do not exist yet. Give it a `keras.Input`, or call it once on data."
            )
        yield from item.variables if frozen else item.trainable_weights
    elif isinstance(item, tf.Module) or is_root:
        is_module = isinstance(item, tf.Module)
        listed = item.variables if frozen and is_module else item.trainable_variables
        listed = list(listed() if callable(listed) else listed)
        # A module's own list overlooks Keras 3 layers and variables. Any other
        # object has said what is to be trained.
        attributes = getattr(item, "__dict__", {}) if is_module or frozen else {}
        held = [attribute for _, attribute in sorted(attributes.items())]
        held = [list(x.values()) if isinstance(x, dict) else x for x in held]
        children = keras.tree.flatten(held)
        for child in listed + children if is_module else children + listed:
            yield from _walk(child, argument, frozen, seen)
