"""What `covariance` returns: which unknowns, under which names, in what nesting."""

import collections
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Variable
from tf_optim_extras.fitting import propagation
from tf_optim_extras.fitting.factor import Noise
from tf_optim_extras.variables import Layout, backing, collect

#: The most unknowns that `str` lists.
_MAX_LINES = 50


@dataclass(frozen=True, eq=False, repr=False)
class Covariance:
    """The errors of fitted unknowns, as `covariance` gives them. `print` it.

    An unknown that the data do not fix has an infinite error, and one on its bound
    has NaN. Their covariances and correlations with the others are NaN.

    Attributes:
        standard_errors: NumPy arrays, nested and shaped as the variables are. A
            model or layer gives a list, in the order of its trainable weights.
        names: one for each entry of each variable, from its key in a dict or else its
            own name. A dict's come in the order of its sorted keys. They label the rows
            of the next four arrays.
        values: the unknowns.
        matrix: their covariances.
        correlation: their correlation coefficients.
        on_bound: whether each lies on a bound.
        degrees_of_freedom: of Student's t, for intervals. It is residuals − rank if
            the noise was estimated, and otherwise infinite.
        noise: the residuals' standard deviation, or a dict of them by block. Pooled
            data sets whose noise differs give a list. It is None for a likelihood,
            and where it cannot be estimated.

    Example:

    >>> mean = tf.Variable(2.0, name="mean")
    >>> found = toe.covariance(lambda: mean - [1.0, 2.0, 3.0], mean, kind="residuals")
    >>> found.names, found.matrix.round(4).tolist(), found.degrees_of_freedom
    (('mean',), [[0.3333]], 2)
    """

    standard_errors: Nest
    names: tuple[str, ...]
    values: np.ndarray
    matrix: np.ndarray
    correlation: np.ndarray
    on_bound: np.ndarray
    degrees_of_freedom: float
    noise: Noise | None

    def propagate(self, fn: Callable[..., ArrayLike]) -> tuple[np.ndarray, np.ndarray]:
        """Return the value and the standard error of a function of the unknowns.

        Its arguments are named after the variables that it needs, as in
        `lambda width: 2.355 * width`, and get their values. With `**values` it gets
        all. The error allows for correlations, to first order.
        """
        entries: dict[str, list[int]] = collections.defaultdict(list)
        shapes: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            index = re.search(r"\[[\d, ]+\]$", name)
            stem = name[: index.start()] if index else name
            entries[stem].append(place)
            shapes[stem] = [int(i) + 1 for i in re.findall(r"\d+", name[len(stem) :])]
        places = {stem: np.reshape(entries[stem], shapes[stem]) for stem in entries}
        return propagation.of_named(fn, places, self.values, self.matrix)

    def __repr__(self) -> str:
        errors = np.sqrt(self.matrix.diagonal())
        rows = [("name", "value", "error")]
        for i, name in enumerate(self.names[:_MAX_LINES]):
            error = "on its bound" if self.on_bound[i] else f"{errors[i]:.3g}"
            rows.append((name, _rounded(self.values[i], errors[i]), error))
        lines = [aligned(rows)]
        if len(self.names) > _MAX_LINES:
            lines.append(f"and {len(self.names) - _MAX_LINES:,} more")
        return "\n".join(lines)


def aligned(rows: Sequence[tuple[str, str, str]]) -> str:
    """Return a table of names and two numbers."""
    a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{x:<{a}}  {y:>{b}}  {z:>{c}}" for x, y, z in rows)


def _rounded(value: float, error: float) -> str:
    """Show six digits, or as many as it takes to reach the error's second."""
    digits = 6
    if value != 0 and 0 < error < math.inf:
        digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 6), 16)}g}"


class Selection:
    """The variables in the nest `source`, all of which must be in `layout`."""

    def __init__(self, source: Nest, variables: list[Variable], layout: Layout) -> None:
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

    def nested(self, flat: np.ndarray) -> Nest:
        """Arrange one number per unknown as `source` is. Frozen variables get 0."""
        own = Layout(self._variables)
        pieces = np.split(flat, np.cumsum(own.sizes)[:-1])
        parts = dict(zip(map(id, own.variables), pieces, strict=True))

        def shaped(leaf: Nest) -> Nest:
            if not isinstance(leaf, Variable):
                return list(map(shaped, _trainable(leaf)))
            part, shape = parts.get(id(backing(leaf))), tuple(leaf.shape)
            return (np.zeros(shape) if part is None else part.reshape(shape))[()]

        return tf.nest.map_structure(shaped, self._source)


def _trainable(owner: Nest) -> list[Variable]:
    try:
        return collect(owner, "of")
    except ValueError:  # All of it is frozen. Any other fault has been raised before.
        return []


def _keys(nest: Nest, key: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the id and key of each variable that a dict or named tuple holds."""
    if isinstance(nest, Variable) and key is not None:
        yield id(nest), key
    elif isinstance(nest, Mapping) or hasattr(nest, "_asdict"):
        named = nest if isinstance(nest, Mapping) else nest._asdict()
        for name, item in named.items():
            yield from _keys(item, str(name) if key is None else f"{key}/{name}")
    elif isinstance(nest, list | tuple):
        for place, item in enumerate(nest):
            yield from _keys(item, key and f"{key}/{place}")
