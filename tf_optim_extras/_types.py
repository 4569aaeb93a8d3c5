"""Names for the kinds of value that are passed around the package."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, Literal, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule
from numpy.typing import ArrayLike

Variable: TypeAlias = keras.Variable | tf.Variable
Optimizer: TypeAlias = keras.optimizers.Optimizer
#: A dense or sparse gradient, or None for a variable that has none.
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices | None
#: What `tf.convert_to_tensor` takes.
TensorLike: TypeAlias = tf.Tensor | Variable | np.ndarray | float

#: Lists, tuples and dicts of any depth, as `tf.nest` reads them, or one leaf.
Nest: TypeAlias = Any
#: The arguments of the user's function.
Args: TypeAlias = tuple[Nest, ...]
#: The user's loss or residuals, called as `function(*args)`.
UserFunction: TypeAlias = Callable[..., Nest]
#: `(variable, low, high)` for each variable that has limits.
VariableBounds: TypeAlias = Sequence[
    tuple[Variable, ArrayLike | None, ArrayLike | None]
]
#: What a Keras optimizer takes as its `learning_rate`.
Rate: TypeAlias = float | LearningRateSchedule | Callable[[], TensorLike]
Switch: TypeAlias = bool | Literal["auto"]

#: What `get_config` gives, ready for JSON.
Config: TypeAlias = dict[str, Any]
#: What Keras hands to a callback: the loss and metrics, by name.
Logs: TypeAlias = dict[str, Any]
#: Saved arrays by name.
Entries: TypeAlias = dict[str, np.ndarray]
#: Where Keras keeps an object's entries. It need not be a true dict.
KerasStore: TypeAlias = MutableMapping[str, Any]

#: What `tf.function(...).get_concrete_function` gives.
Concrete: TypeAlias = tf.types.experimental.ConcreteFunction
GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef
