"""The system for more unknowns than residuals, in which wide layers stay factors.

It is only as large as the number of residuals: A = D⁻²Jᵀ(JD⁻²Jᵀ + λI)⁻¹. Every product
with J, and JJᵀ too, can be had from the `layer_factors` without multiplying them out.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.gauss_newton.algebra import Algebra, Matrix, Uses
from tf_optim_extras.gauss_newton.layer_factors import LayerFactors, Piece, width_of
from tf_optim_extras.gauss_newton.systems import GRAM_ROUNDING, Probe, Stage, Vector
from tf_optim_extras.problem.bounds import Box

# Multiplying two matrices entry by entry takes as long as this many more columns.
_ENTRYWISE = 64


def breadths(shapes: Sequence[Sequence[int]], box: Box | None) -> list[int]:
    """Return the cost of each piece of J in one entry of JJᵀ, counted in columns.

    A shape is (columns,) or a layer's (uses, inputs, outputs). A layer that costs less
    than its columns stays in factors. Those cannot hold single weights on their bounds.
    """
    costs, start = [], 0
    for shape in shapes:
        own = slice(start, start := start + int(np.prod(shape[-2:])))
        costs.append(own.stop - own.start)
        if len(shape) > 1 and not (box and np.isfinite([s[own] for s in box]).any()):
            uses, inputs, outputs = shape
            costs[-1] = min(costs[-1], uses**2 * (inputs + outputs + _ENTRYWISE))
    return costs


def shape_of(piece: Piece) -> tuple[int, ...]:
    """Return what `breadths` takes."""
    if isinstance(piece, LayerFactors):
        return *piece.inputs.shape[1:], piece.signals.shape[2]
    return (piece.shape[1],)


class _Layer(NamedTuple):
    columns: slice
    uses: Uses

    def part_of(self, vector: Vector) -> np.ndarray:
        """Return its entries of a vector, as a view in the shape of its kernel."""
        return vector[self.columns].reshape(self.uses[0][0].shape[1], -1)


class Factored:
    """J, as the factors of some layers and one matrix for all other columns."""

    def __init__(
        self, algebra: Algebra, pieces: Sequence[Piece], box: Box | None = None
    ) -> None:
        self._algebra, self._layers = algebra, list[_Layer]()
        plain, places, self._unknowns = [], [], 0
        costs = breadths(list(map(shape_of, pieces)), box)
        for piece, cost in zip(pieces, costs, strict=True):
            columns = slice(self._unknowns, self._unknowns + width_of(piece))
            self._unknowns = columns.stop
            if cost < width_of(piece):
                sides = (map(algebra.matrix, tf.unstack(s, axis=1)) for s in piece)
                self._layers.append(_Layer(columns, list(zip(*sides, strict=True))))
            else:
                plain.append(piece)
                places.append(np.arange(columns.start, columns.stop))
        if not plain:  # BLAS takes no empty matrix, and a column of zeros adds nothing.
            plain, places = (
                [tf.zeros([len(pieces[0][0]), 1], tf.float64)],
                [np.arange(1)],
            )
        self._matrix, self._places = algebra.joined(plain), np.concatenate(places)

    def times(self, step: Vector) -> Vector:
        """Return Jd."""
        algebra = self._algebra
        image = algebra.times(self._matrix, step[self._places])
        for layer in self._layers:
            kernel = layer.part_of(step)
            for inputs, signals in layer.uses:
                image += algebra.row_products(algebra.product(inputs, kernel), signals)
        return image

    def transposed_times(self, vector: Vector) -> Vector:
        """Return Jᵀu."""
        algebra, found = self._algebra, np.zeros(self._unknowns)
        found[self._places] = algebra.times(self._matrix, vector, transpose=True)
        for layer in self._layers:
            for inputs, signals in layer.uses:
                term = algebra.product(inputs, signals * vector[:, None], True)
                layer.part_of(found)[:] += np.asarray(term)
        return found

    def column_squares(self) -> Vector:
        """Return the diagonal of JᵀJ."""
        algebra, found = self._algebra, np.zeros(self._unknowns)
        found[self._places] = algebra.column_norms(self._matrix) ** 2
        for layer in self._layers:
            for one, other in itertools.combinations_with_replacement(layer.uses, 2):
                term = algebra.product(one[0] * other[0], one[1] * other[1], True)
                layer.part_of(found)[:] += np.asarray(term) * (1 if one is other else 2)
        return np.abs(found)

    def gram(self, units: Vector) -> tuple[Matrix, Vector]:
        """Return JU²Jᵀ and U², for a diagonal U that is as near to `units` as can be.

        Within a layer, it must be a factor for the input times one for the output.
        """
        used, scaled = units.copy(), []
        for layer in self._layers:
            logs = np.log(layer.part_of(units))
            by_input, by_output = (
                np.exp(logs.mean(1) - logs.mean()),
                np.exp(logs.mean(0)),
            )
            layer.part_of(used)[:] = by_input[:, None] * by_output
            scaled.append([(a * by_input, d * by_output) for a, d in layer.uses])
        plain = self._algebra.gram(self._matrix * units[self._places], of_rows=True)
        return self._algebra.gram_of_layers(scaled, plain), used * used


class ByRows:
    """A `System`. With a `ridge` ρ, its residuals are r and then √ρ·x."""

    least_damping = GRAM_ROUNDING

    def __init__(
        self,
        algebra: Algebra,
        jacobian: Factored,
        residuals: Vector,
        probe: Probe,
        ridge: Vector | None = None,
    ) -> None:
        self._algebra, self._jacobian, self._ridge = algebra, jacobian, ridge
        self.residuals, self.probe = residuals, probe
        self.squares = np.sum(residuals**2)
        self.norms = np.sqrt(
            jacobian.column_squares() + (0 if ridge is None else ridge)
        )

    def image(self, step: Vector) -> Vector:
        image = self._jacobian.times(step)
        return (
            image if self._ridge is None else np.r_[image, np.sqrt(self._ridge) * step]
        )

    def decrease(self, step: Vector, image: Vector) -> tuple[float, float]:
        return -2 * np.sum(self.residuals * image), np.sum(image * image)

    def prepare(self, scale: Vector, free: Vector | None) -> Stage:
        ones = 1.0 if free is None else free
        return (
            self._jacobian.gram(ones / scale) if self._ridge is None else (scale, ones)
        )

    def factorise(self, prepared: Stage, damping: float) -> Stage:
        if self._ridge is None:
            return self._algebra.cholesky(prepared[0], damping), prepared[1]
        # The penalty joins the damping, so that ρ + λD² stands for λD².
        scale, ones = prepared
        units = ones / np.sqrt(self._ridge + damping * scale * scale)
        gram, squares = self._jacobian.gram(units)
        return self._algebra.cholesky(gram, 1.0), squares

    def solve(self, factor: Stage, residuals: Vector) -> Vector:
        (triangle, squares), step = factor, 0.0
        if self._ridge is not None:
            residuals, penalties = np.split(residuals, [-len(squares)])
            step = -squares * np.sqrt(self._ridge) * penalties
            residuals = residuals + self._jacobian.times(step)
        weights = self._algebra.cholesky_solve(triangle, residuals)
        return step - squares * self._jacobian.transposed_times(weights)
