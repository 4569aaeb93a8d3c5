"""Which unknowns are reported, under which names, and in what nesting."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.objectives.variables import collect
from tf_optim_extras.numerics.flatten import Layout, backing

_VARIABLE = keras.Variable, tf.Variable


class Selection:
    """The variables in the nest `source`, all of which must be in `layout`."""

    def __init__(self, source: Any, variables: list[Any], layout: Layout) -> None:
        ranges = np.split(np.arange(layout.size), np.cumsum(layout.sizes)[:-1])
        places = dict(zip(map(id, layout.variables), ranges, strict=True))
        for variable in variables:
            if id(backing(variable)) not in places:
                raise ValueError(
                    f"`of` holds {_checks.describe_variable(variable)}, which is not "
                    "among `variables`. Pass all that was fitted as `variables`, and "
                    "the part to report as `of`."
                )
        self._source, self._variables = source, variables
        #: The places of the reported unknowns in the layout's vector.
        self.indices = np.concatenate([places[id(backing(v))] for v in variables])

    def names(self) -> tuple[str, ...]:
        """Return a distinct name for each unknown. A key in a dict is preferred."""
        keys = dict(_keys(self._source))
        names = [
            keys.get(id(v), getattr(v, "path", v.name).removesuffix(":0"))
            for v in self._variables
        ]
        counts = collections.Counter(names)
        return tuple(
            (f"{name}_{i}" if counts[name] > 1 else name)
            + (str(list(index)) if index else "")
            for i, (name, v) in enumerate(zip(names, self._variables, strict=True))
            for index in np.ndindex(*v.shape)
        )

    def nested(self, flat: np.ndarray) -> Any:
        """Arrange one number per unknown as `source` is. Frozen variables get 0."""
        own = Layout(self._variables)
        pieces = np.split(flat, np.cumsum(own.sizes)[:-1])
        parts = dict(zip(map(id, own.variables), pieces, strict=True))

        def shaped(leaf: Any) -> Any:
            if not isinstance(leaf, _VARIABLE):
                return list(map(shaped, _trainable(leaf)))
            part, shape = parts.get(id(backing(leaf))), tuple(leaf.shape)
            return (np.zeros(shape) if part is None else part.reshape(shape))[()]

        return tf.nest.map_structure(shaped, self._source)


def _trainable(owner: Any) -> list[Any]:
    try:
        return collect(owner, "of")
    except ValueError:  # All of it is frozen. Any other fault has been raised before.
        return []


def _keys(nest: Any, key: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the id and key of each variable that a dict or named tuple holds."""
    if isinstance(nest, _VARIABLE) and key is not None:
        yield id(nest), key
    elif isinstance(nest, Mapping) or hasattr(nest, "_asdict"):
        named = nest if isinstance(nest, Mapping) else nest._asdict()
        for name, item in named.items():
            yield from _keys(item, str(name) if key is None else f"{key}/{name}")
    elif isinstance(nest, list | tuple):
        for place, item in enumerate(nest):
            yield from _keys(item, key and f"{key}/{place}")
