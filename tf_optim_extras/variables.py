"""The variables in whatever the user passed, and their places in one vector."""

import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Gradient, Nest, Variable
from tf_optim_extras.tensors import epsilon


def backing(variable: Variable) -> tf.Variable:
    """Return the `tf.Variable` behind a Keras or TF variable."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def dense(gradient: Gradient) -> tf.Tensor:
    """Return a gradient as a tensor. Repeated sparse indices are summed."""
    is_dense = isinstance(gradient, tf.Tensor)
    return gradient if is_dense else tf.convert_to_tensor(gradient)


class Layout:
    """The place of each variable in a flat vector: in order, each row-major.

    The vector is float64 if any variable is, and otherwise float32.

    Args:
        variables: distinct floating-point Keras or TF variables.
    """

    def __init__(self, variables: Sequence[Variable]) -> None:
        #: The variables as given. `variables` has the `tf.Variable` behind each.
        self.given = list(variables)
        self.variables = [backing(variable) for variable in variables]
        self.sizes = [math.prod(variable.shape) for variable in self.variables]
        self.size = sum(self.sizes)
        self._flat_shapes = [tf.TensorShape([size]) for size in self.sizes]
        dtypes = {variable.dtype for variable in self.variables}
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        #: Whether some variables are less precise than the vector.
        self.rounds = dtypes != {self.dtype}
        #: The machine epsilon of the least precise variable.
        self.epsilon = max(map(epsilon, dtypes))

    def holds(self, variables: Sequence[Variable]) -> bool:
        """Whether these are its variables, in any order."""
        given = (id(backing(variable)) for variable in variables)
        return sorted(given) == sorted(map(id, self.variables))

    def name_of(self, index: int) -> str:
        """Name the unknown at a place in the vector."""
        place = int(np.searchsorted(np.cumsum(self.sizes), index, side="right"))
        names = [getattr(v, "path", v.name).removesuffix(":0") for v in self.given]
        name, shape = repr(names[place]), tuple(self.given[place].shape)
        if shape:
            entry = np.unravel_index(index - sum(self.sizes[:place]), shape)
            name += f"[{', '.join(map(str, entry))}]"
        if names.count(names[place]) > 1:
            name += f" (variable {place + 1} of {len(names)})"
        return name

    def flatten(self, parts: Sequence[Gradient]) -> tf.Tensor:
        """Join one tensor per variable. `None` counts as zeros."""
        flat = [
            tf.zeros(shape, self.dtype)
            if part is None
            else _conformed(dense(part), shape, self.dtype)
            for part, shape in zip(parts, self._flat_shapes, strict=True)
        ]
        return self._join(flat)

    def _join(self, parts: list[tf.Tensor]) -> tf.Tensor:
        return tf.concat(parts, 0)

    def unflatten(self, vector: tf.Tensor) -> list[tf.Tensor]:
        """Split `vector` into tensors with the variables' shapes and dtypes."""
        parts = tf.split(vector, self.sizes)
        return [
            _conformed(part, variable.shape, variable.dtype)
            for part, variable in zip(parts, self.variables, strict=True)
        ]

    def read(self) -> tf.Tensor:
        """Return the variables' values."""
        return self.flatten([variable.value() for variable in self.variables])

    def read_as(self, written: tf.Tensor) -> tf.Tensor:
        """Return the values, with all the digits of `written` where they hold that."""
        values = self.read()
        if not self.rounds:
            return values
        written = tf.cast(tf.convert_to_tensor(written), self.dtype)
        unchanged = values == self.flatten(self.unflatten(written))
        return tf.where(unchanged, written, values)

    def write(self, vector: tf.Tensor) -> None:
        """Assign `vector` to the variables."""
        for variable, part in zip(self.variables, self.unflatten(vector), strict=True):
            variable.assign(part)


def _conformed(tensor: tf.Tensor, shape: tf.TensorShape, dtype: tf.DType) -> tf.Tensor:
    """Reshape and cast. Eagerly, the wrapper around an op takes most of its time."""
    if tensor.shape != shape:
        sizes = tf.constant(tuple(shape), tf.int64)
        tensor = tf.raw_ops.Reshape(tensor=tensor, shape=sizes)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def strategy_of(variables: Sequence[tf.Variable]) -> tf.distribute.Strategy | None:
    """Return the strategy in whose scope the variables were created, if any."""
    found = (getattr(variable, "distribute_strategy", None) for variable in variables)
    return next((strategy for strategy in found if strategy is not None), None)


def collect(source: Nest, argument: str) -> list[Variable]:
    """Return the trainable variables of a nest of models and variables, once each."""
    for leaf in tf.nest.flatten(source):
        if isinstance(leaf, Variable) and not leaf.trainable:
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


def collect_all(source: Nest, argument: str) -> list[Variable]:
    """Return all variables, in an order that freezing a layer does not change."""
    return _distinct(source, argument, frozen=True)


def keys_in(source: Nest) -> dict[int, str]:
    """Return the keys and attributes that lead to each variable, by its backing's id.

    Places in lists are left out, and so is all that is inside a Keras layer.
    """
    keys: dict[int, str] = {}
    seen: set[int] = set()

    def visit(item: Nest, path: tuple[str, ...]) -> None:
        if id(item) in seen:
            return
        seen.add(id(item))
        if isinstance(item, Variable) or hasattr(item, "trainable_weights"):
            for variable in [item] if isinstance(item, Variable) else item.variables:
                keys.setdefault(id(backing(variable)), "/".join(path))
        elif isinstance(item, list | tuple) and not hasattr(item, "_fields"):
            for part in item:
                visit(part, path)
        else:
            for name, part in sorted(_named_parts(item), key=lambda pair: pair[0]):
                visit(part, (*path, name))

    visit(source, ())
    return keys


def _named_parts(item: Nest) -> list[tuple[str, Nest]]:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tf.Module) or hasattr(type(item), "trainable_variables"):
        item = {k: v for k, v in vars(item).items() if not k.startswith("_self_")}
    return [(str(k), v) for k, v in item.items()] if isinstance(item, Mapping) else []


def layers_in(source: Nest) -> list[keras.Layer]:
    """Return all Keras layers in a nest of models and variables."""
    models = (x for x in tf.nest.flatten(source) if isinstance(x, keras.Layer))
    return [layer for model in models for layer in _internals.all_layers(model)]


def _require_real_unknown(variable: Variable, argument: str) -> None:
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


def _distinct(source: Nest, argument: str, frozen: bool) -> list[Variable]:
    found: dict[int, Variable] = {}
    for leaf in tf.nest.flatten(source):
        if not isinstance(leaf, Variable) and not hasattr(leaf, "trainable_variables"):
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


def _walk(
    item: Nest, argument: str, frozen: bool, seen: set[int]
) -> Iterator[Variable]:
    """Yield the trainable variables of `item`, and with `frozen` the others too."""
    if id(item) in seen:
        return
    seen.add(id(item))
    is_root = len(seen) == 1
    if isinstance(item, Variable):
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
