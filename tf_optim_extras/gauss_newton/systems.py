"""The linear model of the residuals at one point, and its damped solutions.

Near the point, the loss is ‖r + Jd‖² plus a constant. For a damping λ and a
diagonal scale D, a system applies A = (JᵀJ + λD²)⁻¹Jᵀ. That takes three stages,
so that each is repeated only when its input changes: `prepare` for D and the
free unknowns, `factorise` for λ, and `solve` for the residuals.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np

from tf_optim_extras.gauss_newton.algebra import Algebra, Matrix

Vector: TypeAlias = np.ndarray
#: What one stage of a system hands to the next.
Stage: TypeAlias = tuple[Matrix, ...]


#: Gives the loss at a point, and the residuals there in the system's own form.
Probe = Callable[[Vector], tuple[float, Vector]]

#: Up to this many unknowns are solved for by QR.
MOST_FOR_QR = 64
#: The least damping that a Cholesky factor of unit columns can resolve.
GRAM_ROUNDING = 1e-15
# The same for a factor from QR, which is applied to Jᵀr.
_TRIANGLE_ROUNDING = 1e-24


class System(Protocol):
    """What the iteration needs of a linear model."""

    residuals: Vector  # r, in the system's own form.
    squares: float  # ‖r‖², with any penalty.
    norms: Vector  # Of J's columns.
    least_damping: float
    probe: Probe

    def image(self, step: Vector) -> Vector:
        """Return Jd, in the form of `residuals`."""

    def decrease(self, step: Vector, image: Vector) -> tuple[float, float]:
        """Return −2rᵀJd and ‖Jd‖². The model's loss falls by their difference."""

    def prepare(self, scale: Vector, free: Vector | None) -> Stage:
        """Take D, and ones for the unknowns that may move (None if all may)."""

    def factorise(self, prepared: Stage, damping: float) -> Stage:
        """Take λ."""

    def solve(self, factor: Stage, residuals: Vector) -> Vector:
        """Return −Ar, with a NaN if the factorisation failed."""


class NormalEquations:
    """Holds only JᵀJ, and residuals only as Jᵀr. `ridge` adds to the diagonal."""

    least_damping = GRAM_ROUNDING

    def __init__(
        self,
        algebra: Algebra,
        gram: Matrix,
        residuals: Vector,
        squares: float,
        probe: Probe,
        ridge: Vector | float = 0.0,
    ) -> None:
        self._algebra, self._gram, self._ridge = algebra, gram, ridge
        self.residuals, self.squares, self.probe = residuals, squares, probe
        self.norms = np.sqrt(algebra.diagonal(gram) + ridge)

    def image(self, step: Vector) -> Vector:
        return self._algebra.symmetric_times(self._gram, step) + self._ridge * step

    def decrease(self, step: Vector, image: Vector) -> tuple[float, float]:
        return -2 * np.sum(self.residuals * step), np.sum(step * image)

    def prepare(self, scale: Vector, free: Vector | None) -> Stage:
        if free is None:
            return self._gram, scale * scale, 1.0
        return self._gram * free * free[:, None], scale * scale, free

    def factorise(self, prepared: Stage, damping: float) -> Stage:
        gram, squares, free = prepared
        return self._algebra.cholesky(gram, self._ridge + damping * squares), free

    def solve(self, factor: Stage, residuals: Vector) -> Vector:
        return -self._algebra.cholesky_solve(factor[0], factor[1] * residuals)


class _WholeJacobian:
    """Holds J itself."""

    least_damping = GRAM_ROUNDING

    def __init__(
        self, algebra: Algebra, jacobian: Matrix, residuals: Vector, probe: Probe
    ) -> None:
        self._algebra, self._jacobian = algebra, jacobian
        self.residuals, self.probe = residuals, probe
        self.squares, self.norms = np.sum(residuals**2), self._column_norms()

    def _column_norms(self) -> Vector:
        return self._algebra.column_norms(self._jacobian)

    def image(self, step: Vector) -> Vector:
        return self._algebra.times(self._jacobian, step)

    def decrease(self, step: Vector, image: Vector) -> tuple[float, float]:
        return -2 * np.sum(self.residuals * image), np.sum(image * image)


class ByQR(_WholeJacobian):
    """For few unknowns. It does not square J's condition number."""

    least_damping = GRAM_ROUNDING**2

    def prepare(self, scale: Vector, free: Vector | None) -> Stage:
        units = (1.0 if free is None else free) / scale
        return self._jacobian * units, units

    def factorise(self, prepared: Stage, damping: float) -> Stage:
        scaled, units = prepared
        return *self._algebra.damped_qr(scaled, np.sqrt(damping)), units

    def solve(self, factor: Stage, residuals: Vector) -> Vector:
        inverse, q, units = factor
        return -units * self._algebra.times(inverse, self._algebra.times(q, residuals))


class ByColumns(_WholeJacobian):
    """For more residuals than unknowns: a triangular factor of JᵀJ + λD².

    It comes from JᵀJ, or if `fine`, from the R of J = QR. That takes three times as
    long, but resolves dampings that are lost in the rounding of JᵀJ.
    """

    def __init__(
        self,
        algebra: Algebra,
        jacobian: Matrix,
        residuals: Vector,
        probe: Probe,
        fine: bool,
    ) -> None:
        self._fine = fine
        self._square = algebra.triangle(jacobian) if fine else algebra.gram(jacobian)
        self.least_damping = _TRIANGLE_ROUNDING if fine else GRAM_ROUNDING
        super().__init__(algebra, jacobian, residuals, probe)

    def _column_norms(self) -> Vector:
        if self._fine:
            return self._algebra.column_norms(self._square)
        return np.sqrt(self._algebra.diagonal(self._square))

    def prepare(self, scale: Vector, free: Vector | None) -> Stage:
        if free is None:
            return self._square, scale, 1.0
        rows = 1.0 if self._fine else free[:, None]
        return self._square * free * rows, scale, free

    def factorise(self, prepared: Stage, damping: float) -> Stage:
        algebra, (square, scale, free) = self._algebra, prepared
        if self._fine:
            return algebra.cholesky_by_qr(square, np.sqrt(damping) * scale), free
        return algebra.cholesky(square, damping * scale * scale), free

    def solve(self, factor: Stage, residuals: Vector) -> Vector:
        gradient = self._algebra.times(self._jacobian, residuals, transpose=True)
        return -self._algebra.cholesky_solve(factor[0], factor[1] * gradient)


def of_jacobian(
    algebra: Algebra, jacobian: Matrix, residuals: Vector, probe: Probe, fine: bool
) -> System:
    """Return the system for few unknowns, or for more rows. See `ByColumns`."""
    if jacobian.shape[1] <= MOST_FOR_QR:
        return ByQR(algebra, jacobian, residuals, probe)
    return ByColumns(algebra, jacobian, residuals, probe, fine)
