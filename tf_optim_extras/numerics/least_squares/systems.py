"""The linear model of the residuals at one point, and its damped solutions.

Near the point, the loss is ‖r + Jd‖² plus a constant. For a damping λ and a
diagonal scale D, a system applies A = (JᵀJ + λD²)⁻¹Jᵀ. That takes three stages,
so that each is repeated only when its input changes: `prepare` for D and the
free unknowns, `factorise` for λ, and `solve` for the residuals.
"""

from collections.abc import Callable
from typing import Any, Protocol

Array = Any
#: Gives the loss at a point, and the residuals there in the system's own form.
Probe = Callable[[Array], tuple[Array, Array]]

#: Up to this many unknowns are solved for by QR.
MOST_FOR_QR = 64
# The least damping that a Cholesky factor of unit columns can resolve.
_GRAM_ROUNDING = 1e-15
# The same for a factor from QR, which is applied to Jᵀr.
_TRIANGLE_ROUNDING = 1e-24


class System(Protocol):
    """What the iteration needs of a linear model."""

    residuals: Array  # r, in the system's own form.
    norms: Array  # Of J's columns.
    least_damping: Array
    probe: Probe

    def image(self, step: Array) -> Array:
        """Return Jd, in the form of `residuals`."""

    def decrease(self, step: Array, image: Array) -> tuple[Array, Array]:
        """Return −2rᵀJd and ‖Jd‖². The model's loss falls by their difference."""

    def prepare(self, scale: Array, free: Array | None) -> Any:
        """Take D, and ones for the unknowns that may move (None if all may)."""

    def factorise(self, prepared: Any, damping: Array) -> Any:
        """Take λ."""

    def solve(self, factor: Any, residuals: Array) -> Array:
        """Return −Ar, with a NaN if the factorisation failed."""


class NormalEquations:
    """Holds only JᵀJ, and residuals only as Jᵀr. `ridge` adds to the diagonal."""

    least_damping = _GRAM_ROUNDING

    def __init__(
        self, xp: Any, gram: Array, residuals: Array, probe: Probe, ridge: Array = 0.0
    ) -> None:
        self._xp, self._gram, self._ridge = xp, gram, ridge
        self.residuals, self.probe = residuals, probe
        self.norms = xp.sqrt(xp.diagonal(gram) + ridge)

    def image(self, step: Array) -> Array:
        return self._xp.symmetric_times(self._gram, step) + self._ridge * step

    def decrease(self, step: Array, image: Array) -> tuple[Array, Array]:
        return -2 * self._xp.total(self.residuals * step), self._xp.total(step * image)

    def prepare(self, scale: Array, free: Array | None) -> Any:
        if free is None:
            return self._gram, scale * scale, self._xp.constant(1.0)
        return self._gram * free * free[:, None], scale * scale, free

    def factorise(self, prepared: Any, damping: Array) -> Any:
        gram, squares, free = prepared
        return self._xp.cholesky(gram, self._ridge + damping * squares), free

    def solve(self, factor: Any, residuals: Array) -> Array:
        return -self._xp.cholesky_solve(factor[0], factor[1] * residuals)


class _WholeJacobian:
    """Holds J itself."""

    least_damping = _GRAM_ROUNDING

    def __init__(
        self, xp: Any, jacobian: Array, residuals: Array, probe: Probe
    ) -> None:
        self._xp, self._jacobian = xp, jacobian
        self.residuals, self.probe = residuals, probe
        self.norms = self._column_norms()

    def _column_norms(self) -> Array:
        return self._xp.column_norms(self._jacobian)

    def image(self, step: Array) -> Array:
        return self._xp.times(self._jacobian, step)

    def decrease(self, step: Array, image: Array) -> tuple[Array, Array]:
        total = self._xp.total
        return -2 * total(self.residuals * image), total(image * image)


class ByQR(_WholeJacobian):
    """For few unknowns. It does not square J's condition number."""

    least_damping = _GRAM_ROUNDING**2

    def prepare(self, scale: Array, free: Array | None) -> Any:
        units = (1.0 if free is None else free) / scale
        return self._jacobian * units, units

    def factorise(self, prepared: Any, damping: Array) -> Any:
        scaled, units = prepared
        return *self._xp.damped_qr(scaled, self._xp.sqrt(damping)), units

    def solve(self, factor: Any, residuals: Array) -> Array:
        inverse, q, units = factor
        return -units * self._xp.times(inverse, self._xp.times(q, residuals))


class ByColumns(_WholeJacobian):
    """For more residuals than unknowns: a triangular factor of JᵀJ + λD².

    It comes from JᵀJ, or if `fine`, from the R of J = QR. That takes three times as
    long, but resolves dampings that are lost in the rounding of JᵀJ.
    """

    def __init__(
        self, xp: Any, jacobian: Array, residuals: Array, probe: Probe, fine: Array
    ) -> None:
        self._fine = fine
        self._square = xp.branch(
            fine, lambda: xp.triangle(jacobian), lambda: xp.gram(jacobian)
        )
        self.least_damping = xp.where(fine, _TRIANGLE_ROUNDING, _GRAM_ROUNDING)
        super().__init__(xp, jacobian, residuals, probe)

    def _column_norms(self) -> Array:
        xp, square = self._xp, self._square
        return xp.branch(
            self._fine,
            lambda: xp.column_norms(square),
            lambda: xp.sqrt(xp.diagonal(square)),
        )

    def prepare(self, scale: Array, free: Array | None) -> Any:
        if free is None:
            return self._square, scale, self._xp.constant(1.0)
        rows = self._xp.where(self._fine, 1.0, free)[:, None]
        return self._square * free * rows, scale, free

    def factorise(self, prepared: Any, damping: Array) -> Any:
        xp, (square, scale, free) = self._xp, prepared
        factor = xp.branch(
            self._fine,
            lambda: xp.cholesky_by_qr(square, xp.sqrt(damping) * scale),
            lambda: xp.cholesky(square, damping * scale * scale),
        )
        return factor, free

    def solve(self, factor: Any, residuals: Array) -> Array:
        pulled = self._xp.times(self._jacobian, residuals, transpose=True)
        return -self._xp.cholesky_solve(factor[0], factor[1] * pulled)


class ByRows(_WholeJacobian):
    """For more unknowns than residuals: A = D⁻²Jᵀ(JD⁻²Jᵀ + λI)⁻¹."""

    def prepare(self, scale: Array, free: Array | None) -> Any:
        units = (1.0 if free is None else free) / scale
        return self._xp.gram(self._jacobian * units, of_rows=True), units * units

    def factorise(self, prepared: Any, damping: Array) -> Any:
        return self._xp.cholesky(prepared[0], damping), prepared[1]

    def solve(self, factor: Any, residuals: Array) -> Array:
        weights = self._xp.cholesky_solve(factor[0], residuals)
        return -factor[1] * self._xp.times(self._jacobian, weights, transpose=True)


def of_jacobian(
    xp: Any, jacobian: Array, residuals: Array, probe: Probe, fine: Array
) -> System:
    """Return the system that suits the shape of `jacobian`. See `ByColumns`."""
    rows, columns = jacobian.shape
    if columns <= MOST_FOR_QR:
        return ByQR(xp, jacobian, residuals, probe)
    if rows < columns:
        return ByRows(xp, jacobian, residuals, probe)
    return ByColumns(xp, jacobian, residuals, probe, fine)
