"""Newton steps from nothing but values and gradients, for the test of a minimum.

That a method's steps have become small shows only that it can do no more. They are also
small beside a kink, on a saddle, in a narrow valley, and for an unknown in tiny units.
So the unknowns' scales S are measured, and Newton steps are taken for as long as they
lower the loss. What the last one promised in vain is the evidence. It needs no
threshold that depends on units, and it depends only on the point, so a resumed run
repeats it.

The Hessian H is known through differences of gradients: along each axis or, with many
unknowns, on the Krylov space of SHS and Sg (Lanczos 1950).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_optim_extras.operations import ArrayOps
from tf_optim_extras.problem.bounds import Box, free_gradient, is_held
from tf_optim_extras.solver import rescaling
from tf_optim_extras.tensors import Evaluation, rounding_error

#: The most unknowns whose Hessian is measured whole.
DIMENSIONS = 50
# For more, the size of the Krylov space, and the random probes for the rows' norms.
_KRYLOV, _PROBES = 24, 3
# The evaluations after which a search gives up, and the most trials along one step.
_BUDGET, _TRIALS = 500, 30
# The most steps in a row that only add digits.
_POLISHES = 4
# An unknown within this many S of 0 may belong there.
_NEAR_ZERO = 1e4


class Surface(NamedTuple):
    """A loss in float64 arrays."""

    evaluate: Callable[[np.ndarray], Evaluation]
    box: Box  # Infinite where there is no bound.
    epsilon: float
    #: Whether it is known to be constant along some curves.
    has_flats: bool = False

    def at(self, point: np.ndarray) -> Evaluation:
        """Evaluate at the nearest point within the bounds."""
        return self.evaluate(np.clip(point, *self.box))

    def rounding(self, at: Evaluation) -> float:
        """Estimate the rounding error of a value."""
        free = at._replace(gradient=free_gradient(self.box, at))
        return rounding_error(free, self.epsilon)


class ScaledHessian(NamedTuple):
    """What is known of SHS."""

    scale: np.ndarray  # S, or 0 for an unknown that a bound holds.
    values: np.ndarray  # The eigenvalues, in rising order.
    directions: np.ndarray  # Their vectors, as rows.
    row_norms: np.ndarray  # An estimate, if it is not known whole.
    resolution: float  # A smaller share of the largest eigenvalue is the error.
    asymmetry: float  # Another measure of the eigenvalues' error.
    jitter: float  # The largest change of the loss that the slopes did not explain.

    @property
    def diagonal(self) -> np.ndarray | None:
        """The sizes of its entries, if it is known whole."""
        is_whole = np.count_nonzero(self.scale) <= DIMENSIONS
        return np.abs(self.values @ self.directions**2) if is_whole else None

    def blur(self, point: np.ndarray, epsilon: float) -> float:
        """Return the root of what the curvature makes of each unknown's rounding."""
        free = self.scale > 0
        terms = np.sqrt(self.row_norms[free]) * point[free] / self.scale[free]
        return epsilon * float(np.hypot.reduce(terms, initial=0.0)) / 2


class Landing(NamedTuple):
    """Where Newton's steps have ended."""

    at: Evaluation
    hessian: ScaledHessian
    #: The decrease that was promised in vain. None if the budget has run out.
    promised: float | None
    noise: float  # Values that differ by less cannot be told apart.


def descend(
    surface: Surface, start: Evaluation, scale: np.ndarray | None = None
) -> Landing:
    """Take steps while they lower the loss. S is measured unless it is given."""
    with np.errstate(all="ignore"):
        return _Newton(surface).descend(start, scale)


class _Newton:
    def __init__(self, surface: Surface) -> None:
        self._surface, self._box, self._epsilon = surface, surface.box, surface.epsilon
        self._left = _BUDGET

    def _at(self, point: np.ndarray) -> Evaluation:
        self._left -= 1
        return self._surface.at(point)

    def descend(self, at: Evaluation, given: np.ndarray | None) -> Landing:
        start, idle = at, 0
        scale, predicted = self._measure(at) if given is None else (given, 0.0)
        tried = math.inf  # The loss at which zeros were last tried.
        while True:
            if at.value < tried / 1e6:
                tried, at = at.value, self._vanished(at, scale) or at
                if at.value < tried:
                    start, given, (scale, predicted) = at, None, self._measure(at)
            hessian = self._hessian(at, scale)
            for _ in range(2 if at is start else 0):
                if (even := _evened(at, scale, hessian)) is not None:
                    scale, hessian = even, self._hessian(at, even)
            blur = hessian.blur(at.point, self._epsilon)
            noise = max(self._surface.rounding(at), 4 * hessian.jitter, blur * blur)
            step, promised = self._newton_step(at, hessian)
            lower = None
            # A method that knows the scales has given the unknowns their last digits.
            if given is None or at is not start or promised > noise:
                lower = self._along(at, step, scale, noise)
            has_no_slope = lower is None
            if has_no_slope and promised <= max(noise, abs(at.value) / 1e3):
                lower = self._off_a_saddle(at, hessian, noise)
            promised = max(promised, predicted)
            is_idle = lower and max(promised, at.value - lower.value) <= noise
            idle = idle + 1 if is_idle else 0
            if idle > _POLISHES or (not lower and (at is start or promised <= noise)):
                return Landing(at, hessian, promised, noise)
            if self._left <= 0:
                return Landing(lower or at, hessian, None, noise)
            at = lower or at
            if has_no_slope or not 1e-6 < abs(at.value / start.value) < 1e6:
                # The scales are those of another point.
                start, given, (scale, predicted) = at, None, self._measure(at)

    def _vanished(self, at: Evaluation, scale: np.ndarray) -> Evaluation | None:
        """Try unknowns at exactly 0, which rounding would never end the approach to."""
        if not (at.value > 0 and at.point @ free_gradient(self._box, at) >= 0):
            return None
        small = np.abs(at.point) < _NEAR_ZERO * scale
        for chosen in [True] if small.all() or not small.any() else [small, True]:
            found = self._at(np.where(chosen, 0.0, at.point))
            if 0 <= found.value < at.value / 1e3 and self._is_lower(found, at):
                return found
        return None

    def _measure(self, at: Evaluation) -> tuple[np.ndarray, float]:
        """Return S, and the most that a single unknown promises."""
        center = found = Evaluation(*map(ArrayOps.scalar, at))
        scaling, precision = rescaling.unscaled(center.point), np.float64(self._epsilon)
        while True:
            scaling, offset, done = rescaling.advance(
                scaling, center, found, self._box, precision
            )
            if done:
                return scaling.scale, float(scaling.predicted)
            found = Evaluation(*map(ArrayOps.scalar, self._at(at.point + offset)))

    def _hessian(self, at: Evaluation, scale: np.ndarray) -> ScaledHessian:
        scale = np.where(is_held(self._box, at), 0.0, scale)
        free, random = scale > 0, np.random.default_rng(0)
        # This balances the rounding of a central difference against its bias.
        reach = np.max(np.abs(at.point[free]) / scale[free], initial=1)
        length = min((self._epsilon * reach) ** (1 / 3), 1)
        low, high = self._box
        scale = np.minimum(scale, (high - low) / (2 * length))
        jitters = [0.0]

        def times(vector: np.ndarray) -> np.ndarray:
            change, excess = self._change(at.point, length * scale * vector)
            # A change in the leading half of the digits is surely not rounding.
            if excess < math.sqrt(self._epsilon) * abs(at.value):
                jitters.append(excess)
            return np.where(free, scale * change / length, 0.0)

        basis = images = np.zeros((0, len(scale)))
        vector = scale * free_gradient(self._box, at)
        is_whole = free.sum() <= DIMENSIONS
        for axis in np.flatnonzero(free)[: DIMENSIONS if is_whole else _KRYLOV]:
            if is_whole:
                vector = 1.0 * (np.arange(len(free)) == axis)
            # A gradient says nothing of the directions that a symmetry hides from it.
            elif not (vector := _outside(basis, vector)).any():
                vector = _outside(basis, free * random.normal(size=len(free)))
            if not np.isfinite(image := times(vector)).all():  # The domain ends here.
                vector = np.zeros_like(vector)
                continue
            basis, images = np.vstack([basis, vector]), np.vstack([images, image])
            vector = image
        projected = basis @ images.T
        values, vectors = np.linalg.eigh(projected / 2 + projected.T / 2)
        if not is_whole:
            signs = random.choice([-1.0, 1.0], (_PROBES, len(free))) * free
            images = np.array(list(map(times, signs))) / math.sqrt(_PROBES)
        norms = np.asarray(np.hypot.reduce(np.nan_to_num(images), 0, initial=0.0))
        errors = length**2, np.abs(projected - projected.T).max(initial=0), max(jitters)
        return ScaledHessian(scale, values, vectors.T @ basis, norms, *errors)

    def _newton_step(
        self, at: Evaluation, hessian: ScaledHessian
    ) -> tuple[np.ndarray, float]:
        """Return a step downhill, and the decrease that the Hessian promises for it."""
        scale, values, directions = hessian[:3]
        gradient = scale * free_gradient(self._box, at)
        if not gradient.any():
            return gradient, 0.0
        if not values.any():  # At the edge of the domain, or on a straight slope.
            return -scale * gradient / np.abs(gradient).max(), math.inf
        # The sizes of the curvatures count, so that the step leads down from a saddle.
        sizes = np.maximum(np.abs(values), hessian.resolution * np.abs(values).max())
        if self._surface.has_flats:
            # Along them slope and curvature vanish together, but their ratio does not.
            sizes = np.maximum(sizes, np.linalg.norm(gradient))
        slopes = directions @ gradient
        promised = float(slopes / sizes @ slopes / 2)
        if np.any(gradient[~directions.any(0)]):  # A slope towards the domain's end.
            promised = math.inf
        return -scale * (slopes / sizes @ directions), promised

    def _change(
        self, point: np.ndarray, offset: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return H·offset, and the part of the loss's change that is not explained."""
        low, high = self._box
        middle = np.clip(point, low + np.abs(offset), high - np.abs(offset))
        ahead, behind = self._at(middle + offset), self._at(middle - offset)
        if not np.isfinite(ahead.value + behind.value):
            return np.full_like(point, np.nan), math.nan
        across = ahead.point - behind.point
        slopes = [
            np.where(across == 0, 0, x.gradient) @ across for x in (ahead, behind)
        ]
        rise = ahead.value - behind.value
        excess = max(rise - max(slopes), min(slopes) - rise)
        return (ahead.gradient - behind.gradient) / 2, excess

    def _steepness(self, at: Evaluation, scale: np.ndarray) -> float:
        return float(np.abs(scale * free_gradient(self._box, at)).max())

    def _is_lower(self, new: Evaluation, old: Evaluation, margin: float = 0.0) -> bool:
        margin = max(margin, 4 * self._epsilon * abs(old.value))
        finite = np.isfinite(new.value + free_gradient(self._box, new).sum())
        return bool(finite and new.value < old.value - margin)

    def _extended(
        self, at: Evaluation, step: np.ndarray, found: Evaluation
    ) -> Evaluation:
        """Double a step, which is too short where differences resolve no curvature."""
        for doublings in range(1, _TRIALS):
            farther = self._at(at.point + 2.0**doublings * step)
            if not self._is_lower(farther, found):
                break
            found = farther
        return found

    def _along(
        self, at: Evaluation, step: np.ndarray, scale: np.ndarray, noise: float
    ) -> Evaluation | None:
        """Return a better point on the line of `step`, if there is one."""
        if not step.any():
            return None
        found = self._at(at.point + step)
        if self._is_lower(found, at):
            return self._extended(at, step, found)
        # Where rounding hides the decrease, the gradient can still lead the way.
        if abs(found.value - at.value) <= noise and (
            self._steepness(found, scale) < self._steepness(at, scale) / 2
        ):
            return found
        for _ in range(_TRIALS):
            step = step / 4
            if -(free_gradient(self._box, at) @ step) <= noise:
                break
            if self._is_lower(found := self._at(at.point + step), at):
                return found
        return None

    def _off_a_saddle(
        self, at: Evaluation, hessian: ScaledHessian, noise: float
    ) -> Evaluation | None:
        """Return a lower point in the direction of the most negative curvature."""
        values = hessian.values
        if not len(values) or values[0] >= -hessian.resolution * abs(values[-1]):
            return None
        for length in 4.0 ** -np.arange(_TRIALS // 3):
            if -values[0] * length**2 <= noise:
                break
            for sign in (1, -1):
                step = sign * length * hessian.scale * hessian.directions[0]
                if self._is_lower(found := self._at(at.point + step), at, noise):
                    return self._extended(at, step, found)
        return None


def _evened(
    at: Evaluation, scale: np.ndarray, hessian: ScaledHessian
) -> np.ndarray | None:
    """Return larger scales, if some unknown's last digits make its own far too stiff.

    That is so near a loss of 0, where moves by the others would drown in rounding.
    """
    level, diagonal = abs(at.value) / 100, hessian.diagonal
    if diagonal is None or not level:
        return None
    excess = diagonal.max() / np.maximum(diagonal, level)
    weak = (excess > 1e3) & (hessian.row_norms > level / 10)
    return scale * np.sqrt(np.where(weak, excess, 1)) if weak.any() else None


def _outside(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return a unit vector along what is orthogonal to the rows, or else zeros."""
    vector = vector / (np.abs(vector).max() or 1)
    for _ in range(2):  # A second pass removes the first's rounding.
        vector = vector - (basis @ vector) @ basis
    length = np.linalg.norm(vector)
    return vector / length if length > 1e-12 else np.zeros_like(vector)
