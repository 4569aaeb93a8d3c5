"""A loss's arguments: which are fed to its trace, and in what form and dtype.

TensorFlow never mixes dtypes, so only the user's function can tell whether an array
of integers holds numbers or indices. `Arguments.candidates` lists the forms that it
may expect, and the first that it accepts is kept with its trace.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, casts
from tf_optim_extras._types import Args, Nest
from tf_optim_extras.data import Data, to_tensor, with_arrays, with_plain_columns
from tf_optim_extras.variables import Layout

# The most ways of dividing arrays of integers into numbers and indices.
_MOST_DIVISIONS = 256


def as_tuple(args: object) -> Args:
    """Check the `args` argument."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"`args` must be a tuple of arguments for the loss, but it is a "
            f"{type(args).__name__}. Write a single argument as `args=(value,)`."
        )
    for leaf in tf.nest.flatten(args):
        _checks.unmasked("args", leaf)
    return tuple(args)


class Form(NamedTuple):
    """What is converted on the way to the user's function."""

    lists: bool = True  # Lists of numbers, to arrays.
    frames: bool = False  # Series and frames, to arrays and dicts of them.
    floats: bool = False  # Arrays of floats, to the weights' dtype.
    integers: frozenset[int] = frozenset()  # The leaves at these places, likewise.


_PLAIN = Form()


class Arguments:
    """Splits arguments into `tensors`, which are fed, and `fixed` values.

    Tensors, arrays of numbers or text, and Python floats are fed. A Python float takes
    the variables' dtype.
    """

    def __init__(self, args: Args, layout: Layout, form: Form = _PLAIN) -> None:
        self._given, self._layout, self.form = args, layout, form
        structure = tuple(map(with_arrays, args)) if form.lists else args
        self._structure = with_plain_columns(structure) if form.frames else structure
        self._leaves = tf.nest.flatten(self._structure)
        self._is_fed = list(map(_is_fed, self._leaves))
        self.fixed = [leaf for leaf in self._leaves if not _is_fed(leaf)]

    @functools.cached_property
    def tensors(self) -> list[tf.Tensor]:
        """Those that are fed. Raises if the weights' dtype would destroy one."""
        places = itertools.compress(itertools.count(), self._is_fed)
        return list(map(self._tensor, places, self.names))

    def _tensor(self, place: int, name: str) -> tf.Tensor:
        leaf, dtype = self._leaves[place], self._layout.dtype
        if _kind(leaf) is None:
            return casts.cast(leaf, dtype, name) if isinstance(leaf, float) else leaf
        if place in self.form.integers:
            return casts.cast(leaf, dtype, name)
        return to_tensor(leaf, name, dtype if self.form.floats else None)

    @property
    def names(self) -> list[str]:
        """What the user would call each of `tensors`."""
        return list(itertools.compress(_names(self._structure, "args"), self._is_fed))

    @property
    def lengths(self) -> list[int]:
        """The first axes of those that are fed, found without converting them."""
        shapes = (getattr(leaf, "shape", ()) for leaf in self._leaves if _is_fed(leaf))
        return [length for shape in shapes for length in shape[:1] if length]

    def not_numbers(self) -> list[str]:
        """Name the arrays of dates, text or other objects, with their dtypes."""
        pairs = zip(_names(self._structure, "args"), self._leaves, strict=True)
        return [
            f"`{name}` ({leaf.dtype})"
            for name, leaf in pairs
            if _kind(leaf) not in (None, *"biufc")
        ]

    def in_form(self, form: Form) -> "Arguments":
        """Return them in this form. Arrays are copied again only if it is new."""
        return self if form == self.form else Arguments(self._given, self._layout, form)

    def candidates(self) -> Iterator[Iterator["Arguments"]]:
        """Yield each way to hold the data, as the dtypes to try with it, best first."""
        seen = set()
        for lists, frames in itertools.product([True, False], [False, True]):
            held = self.in_form(Form(lists, frames))
            if (nesting := held._nesting()) not in seen:
                seen.add(nesting)
                yield map(held.in_form, dict.fromkeys(held._forms()))

    def _forms(self) -> Iterator[Form]:
        dtype = self._layout.dtype.as_numpy_dtype
        differ = any(_kind(x) == "f" and x.dtype != dtype for x in self._leaves)
        whole = [i for i, x in enumerate(self._leaves) if _kind(x) in (*"biu",)]
        # Numbers come first, since the mean of integers is rounded, and their powers
        # overflow. But `tf.image` gives another meaning to floats than to bytes.
        numbers = frozenset(
            i for i in self._exact() if self._leaves[i].dtype != np.uint8
        )
        for floats, integers in itertools.product(
            [False, differ], [numbers, frozenset[int]()]
        ):
            yield self.form._replace(floats=floats, integers=integers)
        indices = itertools.chain.from_iterable(
            itertools.combinations(whole, size) for size in range(len(whole))
        )
        for kept in itertools.islice(indices, _MOST_DIVISIONS):
            yield self.form._replace(floats=differ, integers=frozenset(whole) - {*kept})

    def _exact(self) -> list[int]:
        """Return the places of the integers that the weights' dtype can hold."""
        limit = 2 ** (np.finfo(self._layout.dtype.as_numpy_dtype).nmant + 1)
        return [
            place
            for place, leaf in enumerate(self._leaves)
            if _kind(leaf) in (*"iu",)
            and -limit <= int(leaf.min(initial=0)) <= int(leaf.max(initial=0)) <= limit
        ]

    def are_current(self) -> bool:
        """Whether nothing can have changed them. An array can change in place."""
        leaves = tf.nest.flatten(self._given)
        return len(leaves) == len(self._leaves) and all(
            now is before and not isinstance(now, np.ndarray)
            for now, before in zip(leaves, self._leaves, strict=True)
        )

    def _nesting(self) -> str:
        return repr(tf.nest.pack_sequence_as(self._structure, self._is_fed))

    def signature(self, any_length: bool = False) -> tuple[Hashable, ...]:
        """Return all that `candidates` and a trace depend on, but for `fixed`."""

        def describe(leaf: Nest) -> Hashable:
            if isinstance(leaf, tf.Tensor):
                shape, dtype = tuple(leaf.shape), leaf.dtype.name
            elif isinstance(leaf, np.ndarray | np.generic | float):
                shape, dtype = np.shape(leaf), np.result_type(leaf).str
            else:
                return tf.type_spec_from_value(leaf)
            return _of_any_length(shape) if any_length else shape, dtype

        fed = itertools.compress(self._leaves, self._is_fed)
        return self._nesting(), tuple(self._exact()), *map(describe, fed)

    def specs(self, any_length: bool = False) -> list[tf.TypeSpec]:
        """Describe `tensors`. Of `any_length`, each one's longest axis is left open."""
        if not any_length:
            return list(map(tf.type_spec_from_value, self.tensors))
        return [
            tf.TensorSpec(_of_any_length(tuple(tensor.shape)), tensor.dtype)
            for tensor in self.tensors
        ]

    def packed(self, tensors: list[tf.Tensor] | None = None) -> Args:
        """Return the arguments, with `tensors` or its own for those that are fed."""
        feed = iter(self.tensors if tensors is None else tensors)
        leaves = [
            next(feed) if is_fed else leaf
            for leaf, is_fed in zip(self._leaves, self._is_fed, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._structure, leaves)


def _of_any_length(shape: tuple[int, ...]) -> tuple[int | None, ...]:
    # An axis of 1 broadcasts, and stays what it is.
    longest = shape.index(max(shape)) if max(shape, default=0) > 1 else None
    return tuple(None if axis == longest else n for axis, n in enumerate(shape))


def _kind(leaf: Nest) -> str | None:
    """Return NumPy's letter for the type of an array or a NumPy scalar."""
    return leaf.dtype.kind if isinstance(leaf, np.ndarray | np.generic) else None


def _is_fed(leaf: Nest) -> bool:
    if (kind := _kind(leaf)) is not None:
        return kind in "biufcSU"
    if isinstance(leaf, keras.Variable | tf.Variable):
        return False
    others = float | tf.distribute.DistributedValues
    return isinstance(leaf, others) or tf.is_tensor(leaf)


def _names(nest: Nest, name: str) -> Iterator[str]:
    """Name the leaves, in the order of `tf.nest.flatten`."""
    if isinstance(nest, Data):
        for field, part in nest._asdict().items():
            yield from _names(part, field)
    elif isinstance(nest, Mapping | list | tuple):
        for key in sorted(nest) if isinstance(nest, Mapping) else range(len(nest)):
            yield from _names(nest[key], f"{name}[{key!r}]")
    else:
        yield from [name] * len(tf.nest.flatten(nest))
