"""The engine's state, held in variables."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim_extras.numerics import engine
from tf_optim_extras.numerics.curvature import Curvature
from tf_optim_extras.numerics.flatten import backing


def create(model: Curvature, add_variable: Callable[..., Any]) -> engine.State:
    """Return a state of `tf.Variable`s, each named after its path in the state."""

    def walk(spec: Any, path: tuple[str, ...]) -> Any:
        if isinstance(spec, tf.TensorSpec):
            # Numbers are safe with every strategy; booleans depend on its collectives.
            dtype = tf.int64 if spec.dtype == tf.bool else spec.dtype
            return backing(add_variable(".".join(path), spec.shape, dtype))
        parts = spec._asdict().items()
        return type(spec)(*(walk(part, (*path, name)) for name, part in parts))

    return walk(engine.specs(model), ())


def load(model: Curvature, variables: engine.State) -> engine.State:
    """Read the state's variables."""
    return tf.nest.map_structure(
        lambda variable, spec: tf.cast(tf.convert_to_tensor(variable), spec.dtype),
        variables,
        engine.specs(model),
    )


def save(variables: engine.State, state: engine.State) -> None:
    """Write the state's variables."""
    tf.nest.map_structure(
        lambda variable, value: variable.assign(tf.cast(value, variable.dtype)),
        variables,
        state,
    )
