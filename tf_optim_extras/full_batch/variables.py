"""Finding the variables to train in whatever the user passed."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.numerics.flatten import backing


def collect(source: Any, argument: str) -> list[Any]:
    """Return the trainable variables of a nest of models and variables, once each."""
    found: dict[int, Any] = {}
    for leaf in tf.nest.flatten(source):
        if not isinstance(leaf, keras.Layer | tf.Module | keras.Variable | tf.Variable):
            raise TypeError(
                f"`{argument}` must be a model, layer, `tf.Module`, variable, or a "
                f"nest of them, but it holds a {type(leaf).__name__}. To optimise a "
                "tensor or an array, wrap it in `tf.Variable`."
            )
        if isinstance(leaf, keras.Variable | tf.Variable) and not leaf.trainable:
            _checks.warn(
                f"The variable {leaf.name!r} is not trainable and stays fixed."
            )
        for variable in _trainable(leaf, argument, set()):
            found.setdefault(id(backing(variable)), variable)
    if not found:
        raise ValueError(
            f"`{argument}` has no trainable variables. Unfreeze a layer "
            "(`layer.trainable = True`), or pass the variables that should change."
        )
    for variable in found.values():
        dtype = tf.as_dtype(variable.dtype)
        if not dtype.is_floating:
            raise TypeError(
                f"Only real floating-point variables can be trained, but "
                f"{variable.name!r} in `{argument}` is {dtype.name}. Create it from "
                "floats, such as 1.0 in place of 1."
            )
    return list(found.values())


def _trainable(item: Any, argument: str, seen: set[int]) -> Iterator[Any]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, keras.Variable | tf.Variable):
        if item.trainable:
            yield item
    elif hasattr(item, "built") and hasattr(item, "trainable_weights"):
        # A layer of Keras 3 or 2.
        if not item.built and (len(seen) == 1 or hasattr(item, "layers")):
            raise ValueError(
                f"`{argument}` holds {item.name!r}, which is not built, so its weights "
                "do not exist yet. Give it a `keras.Input`, or call it once on data."
            )
        yield from item.trainable_weights
    elif isinstance(item, tf.Module):
        yield from item.trainable_variables
        # That property overlooks Keras 3 layers and variables.
        for _, attribute in sorted(vars(item).items()):
            if isinstance(attribute, dict):
                attribute = list(attribute.values())
            for child in keras.tree.flatten(attribute):
                yield from _trainable(child, argument, seen)
