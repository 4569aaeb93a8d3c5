"""Factors on the rate, by layer, variable or path."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Optimizer, Variable
from tf_optim_extras.rates.tables import RateTable
from tf_optim_extras.saving.resumable import copies
from tf_optim_extras.variables import backing

#: A layer, a variable or its `ref()`, or a regular expression on variables' paths.
Key: TypeAlias = keras.Layer | Variable | str | re.Pattern[str]
RateMultipliers: TypeAlias = Mapping[Key, float] | Iterable[tuple[Key, float]]

_EXPECTED = (
    "`rate_multipliers` must map layers, variables or regular expressions to "
    "factors, as a dict or a list of pairs, such as `{base_model: 0.1, 'bias': 2}`."
)


def checked(entries: Nest, optimizer: Optimizer) -> list[tuple[Key, float]]:
    """Return the entries as pairs, or raise."""
    pairs = list(entries.items()) if isinstance(entries, Mapping) else entries
    if isinstance(pairs, Iterable) and not isinstance(pairs, str):
        pairs = list(pairs)
    if not isinstance(pairs, list) or not all(
        isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs
    ):
        raise TypeError(f"{_EXPECTED} Received: rate_multipliers={entries!r}")
    if type(optimizer).update_step is keras.optimizers.Optimizer.update_step:
        raise ValueError(
            "`rate_multipliers` needs an optimizer that updates each variable in "
            f"`update_step`, but {type(optimizer).__name__} does not define it."
        )
    # Ftrl divides by the rate.
    low = {"above" if isinstance(optimizer, keras.optimizers.Ftrl) else "at_least": 0}
    keys = [_checked_key(key) for key, _ in pairs]
    return [
        (key, _checks.real(f"rate_multipliers[{_describe(key)}]", factor, **low))
        for key, (_, factor) in zip(keys, pairs, strict=True)
    ]


def _checked_key(key: Key) -> Key:
    key = key.deref() if hasattr(key, "deref") else key
    if isinstance(key, str):
        try:
            return re.compile(key)
        except re.error as error:
            raise ValueError(
                f"The key {key!r} of `rate_multipliers` is no regular expression: "
                f"{error}. For a literal name, use `re.escape`."
            ) from None
    if not isinstance(key, re.Pattern | keras.Layer | keras.Variable | tf.Variable):
        raise TypeError(f"{_EXPECTED} Received the key {key!r}")
    return key


def _path(variable: Variable) -> str:
    return getattr(variable, "path", variable.name).removesuffix(":0")


def _describe(key: Key) -> str:
    if isinstance(key, re.Pattern):
        return repr(key.pattern)
    return f"layer {key.name!r}" if isinstance(key, keras.Layer) else repr(_path(key))


def _members(key: keras.Layer | Variable) -> list[Variable]:
    return key.weights if isinstance(key, keras.Layer) else [key]


def _matches(key: Key, variables: Sequence[Variable]) -> list[int]:
    if isinstance(key, re.Pattern):
        return [i for i, v in enumerate(variables) if key.search(_path(v))]
    members = {id(backing(member)) for member in _members(key)}
    return [i for i, v in enumerate(variables) if id(backing(v)) in members]


def _pattern(key: keras.Layer | Variable | re.Pattern[str]) -> str:
    """Return the expression that stands for a key in a config."""
    if isinstance(key, re.Pattern):
        flags = "".join(c for c in "ix" if key.flags & getattr(re, c.upper()))
        return f"(?{flags}){key.pattern}" if flags else key.pattern
    if paths := [re.escape(_path(member)) for member in _members(key)]:
        # Whether a path starts with the model's name depends on how it was built.
        return f"(^|/)({'|'.join(paths)})$"
    return f"(^|/){re.escape(key.name)}/"


def _factors(
    entries: list[tuple[Key, float]], variables: Sequence[Variable]
) -> np.ndarray:
    """Return each variable's factor: that of the last entry which matches it."""
    factors, taken = np.ones(len(variables)), set[int]()
    for key, factor in reversed(entries):
        matched = set(_matches(key, variables))
        if not matched:
            shown = ", ".join(_path(v) for v in variables[:12])
            raise ValueError(
                f"The entry {_describe(key)} of `rate_multipliers` matches none of the "
                "variables that the optimizer trains. Correct it, unfreeze its layer, "
                f"or leave it out. The paths are: {shown}"
                f"{', ...' if len(variables) > 12 else ''}"
            )
        if matched <= taken:
            raise ValueError(
                f"The entry {_describe(key)} of `rate_multipliers` has no effect: "
                "later entries match all of its variables, and the last match wins. "
                "List general entries before special ones."
            )
        factors[list(matched - taken)] = factor
        taken |= matched
    return factors


class Multipliers:
    """The entries, and a table with the factor of each trained variable.

    The table is state. So it reaches compiled steps, and a loaded model keeps its
    factors even where loading has changed the paths.
    """

    def __init__(self, entries: list[tuple[Key, float]], table: RateTable) -> None:
        self.entries, self._table = entries, table

    def fill(self, variables: Sequence[Variable]) -> None:
        """Match the entries, unless the table has these variables' factors already."""
        if self._table.shape[0] != len(variables):
            self.replace(self.entries, variables)

    def replace(
        self, entries: list[tuple[Key, float]], variables: Sequence[Variable] | None
    ) -> None:
        """Take new entries. Without `variables`, they are matched later."""
        with tf.init_scope():
            factors = np.zeros(0) if variables is None else _factors(entries, variables)
            for copy in copies(self._table):
                copy.assign(factors)
        self.entries = entries

    def factor(self, index: int) -> tf.Tensor:
        """Return the float64 factor of the variable at `index`."""
        return tf.gather(self._table.value, tf.constant(index, tf.int64))

    def get_config(self) -> list[list[str | float]]:
        """Return the entries, ready for JSON."""
        return [[_pattern(key), factor] for key, factor in self.entries]
