"""Levenberg-Marquardt and the test of a minimum, for residuals that are NumPy's."""

from collections.abc import Callable, Sequence

import numpy as np

from tf_optim_extras.gauss_newton import systems
from tf_optim_extras.gauss_newton.algebra import SciPyAlgebra
from tf_optim_extras.gauss_newton.solver import LeastSquares, LMSolver
from tf_optim_extras.gauss_newton.systems import System, Vector
from tf_optim_extras.problem.bounds import Box, free_gradient
from tf_optim_extras.problem.differences import Differences
from tf_optim_extras.problem.robust import SETTLED, Robust
from tf_optim_extras.solver import minimum
from tf_optim_extras.solver.newton import Surface
from tf_optim_extras.solver.statuses import UNFINISHED, Ending, Status
from tf_optim_extras.tensors import Evaluation

# The most times that the test of a minimum may show a lower point.
_TESTS = 8
#: The ending at a point that has needed none.
CLEAR = Ending(Status.MINIMUM, "No step lowers χ², and no point nearby is lower.")


class ArrayProblem:
    """The mean square of `residuals(point)`, with a Jacobian by differences."""

    def __init__(
        self,
        residuals: Callable[[Vector], Vector],
        box: Box,
        epsilon: float,
        robust: Robust | None,
    ) -> None:
        self._residuals, self._box, self._epsilon = residuals, box, epsilon
        self._robust, self._scale = robust, 0.0
        self._last: tuple[Vector, Vector, np.ndarray] | None = None

    def solve(
        self,
        start: Vector,
        iterations: int,
        names: Sequence[str],
        is_clear: Callable[[Vector], bool],
    ) -> tuple[Vector, Ending]:
        """Return the last point and the run's ending. A clear one needs no test."""
        box, epsilon, solver, tests = self._box, self._epsilon, LMSolver(), 0
        rows, evaluate = len(self.expanded(start)[0]), self._evaluate
        view = LeastSquares(evaluate, evaluate, self._linearise, box, epsilon, rows)
        state, name_of = solver.init(start), names.__getitem__
        while state.status in UNFINISHED and state.iterations < iterations:
            if self._has_rescaled(state.point):
                state = state._replace(status=Status.UNEVALUATED)
                state = solver.step(view, state)[0]
            state = solver.step(view, state)[0]
            if state.status == Status.NO_LOWER_POINT:
                if is_clear(state.point):
                    return state.point, CLEAR
                at = Evaluation(*state[:4])
                at = at._replace(gradient=free_gradient(box, at))
                surface = Surface(evaluate, box, epsilon)
                ending, new = minimum.search(surface, at, state.evidence, name_of)
                point, tests = state.point if new is None else new.point, tests + 1
                if ending is not None or tests == _TESTS:
                    return point, ending or minimum.unfinished(epsilon)
                state = state._replace(point=point, status=Status.UNEVALUATED)
        return state.point, minimum.ending_of(solver, state, epsilon)

    def expanded(self, point: Vector) -> tuple[Vector, np.ndarray]:
        """Return the plain residuals and their Jacobian."""
        if self._last is None or not np.array_equal(point, self._last[0]):
            values = self._residuals(point)
            unknown = np.full((len(values), len(point)), np.nan)
            differences = Differences(self._residuals, self._box, self._epsilon)
            self._last = (
                point.copy(),
                values,
                differences.completed(unknown, point, values),
            )
        return self._last[1:]

    def _has_rescaled(self, point: Vector) -> bool:
        """Let a robust loss's scale follow the residuals, down to their rounding."""
        if self._robust is None:
            return False
        values, jacobian = self.expanded(point)
        floor = 10 * self._epsilon ** (2 / 3) * np.median(abs(jacobian) @ abs(point))
        scale = np.fmax(self._robust.scale_for(values, len(point)), floor) or 1.0
        if abs(scale - self._scale) <= SETTLED * scale:
            return False
        self._scale = scale
        return True

    def _loss(self, values: Vector) -> tuple[float, Vector]:
        """Return it, and the weight of each squared residual in it."""
        terms, weights = values * values, np.ones_like(values)
        if self._robust is not None:
            terms, weights = map(np.asarray, self._robust.terms(values, self._scale))
        return np.mean(terms), weights / len(values)

    def _evaluate(self, point: Vector) -> Evaluation:
        if self._epsilon > 1e-10:  # As the function will round it.
            point = point.astype(np.float32).astype(float)
        values, jacobian = self.expanded(point)
        value, weights = self._loss(values)
        return Evaluation(point, value, 2 * (weights * values) @ jacobian, np.zeros(0))

    def _linearise(self, at: Evaluation, fine: bool) -> System:
        values, jacobian = self.expanded(at.point)
        roots = np.sqrt(self._loss(values)[1])

        def probe(trial: Vector) -> tuple[float, Vector]:
            value, weights = self._loss(there := self._residuals(trial))
            return value, weights * there / roots

        scaled = jacobian * roots[:, None]
        return systems.of_jacobian(SciPyAlgebra(), scaled, values * roots, probe, fine)
