"""What `covariance` returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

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
        names: one for each entry of each variable. They label the rows of the next
            four arrays.
        values: the unknowns.
        matrix: their covariances.
        correlation: their correlation coefficients.
        on_bound: whether each lies on a bound.
        degrees_of_freedom: of Student's t, for intervals. It is residuals − rank if
            the noise was estimated, and otherwise infinite.
        noise: the residuals' standard deviation, or a dict of them by block. It is
            None for a likelihood, and where it cannot be estimated.

    Example:

    >>> mean = tf.Variable(2.0, name="mean")
    >>> found = toe.covariance(lambda: mean - [1.0, 2.0, 3.0], mean, kind="residuals")
    >>> found.names, found.matrix.round(4).tolist(), found.degrees_of_freedom
    (('mean',), [[0.3333]], 2)
    """

    standard_errors: Any
    names: tuple[str, ...]
    values: np.ndarray
    matrix: np.ndarray
    correlation: np.ndarray
    on_bound: np.ndarray
    degrees_of_freedom: float
    noise: float | dict[str, float] | None

    def __repr__(self) -> str:
        errors = np.sqrt(self.matrix.diagonal())
        rows = [("name", "value", "error")]
        for i, name in enumerate(self.names[:_MAX_LINES]):
            error = "on its bound" if self.on_bound[i] else f"{errors[i]:.3g}"
            rows.append((name, _rounded(self.values[i], errors[i]), error))
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{x:<{a}}  {y:>{b}}  {z:>{c}}" for x, y, z in rows]
        if len(self.names) > _MAX_LINES:
            lines.append(f"and {len(self.names) - _MAX_LINES:,} more")
        return "\n".join(lines)


def _rounded(value: float, error: float) -> str:
    """Show six digits, or as many as it takes to reach the error's second."""
    digits = 6
    if value != 0 and 0 < error < math.inf:
        digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 2
    return f"{value:.{min(max(digits, 6), 16)}g}"
