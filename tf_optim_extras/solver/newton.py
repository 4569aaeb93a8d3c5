"""The evidence for the test of a minimum, from nothing but values and gradients.

That a method's steps have become small shows only that it can do no more. They are also
small beside a kink, in a narrow valley, and for an unknown in tiny units. So the
unknowns' scales S are measured, and Newton steps are taken for as long as they lower
the loss. What the last one promised in vain is the evidence. It needs no threshold that
depends on units, and it depends only on the point, so a resumed run repeats it.

The Hessian H is known through differences of gradients, on the Krylov space of SHS and
Sg (Lanczos 1950). Constraints that are no bounds are met by minimising f(P(z)), for
their projection P.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.problem.bounds import (
    Box,
    clipped,
    constrained,
    free_gradient,
    has_other_constraint,
    is_held,
)
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.programs import Program
from tf_optim_extras.solver import rescaling
from tf_optim_extras.solver.protocol import Evidence
from tf_optim_extras.tensors import Evaluation, rounding_error, scalar
from tf_optim_extras.variables import Layout

Evaluate = Callable[[np.ndarray], Evaluation]

# The evaluations after which a search gives the run back to its method.
_BUDGET = 500
# The largest Krylov space, and the most trials along one step.
_DIMENSIONS = _TRIALS = 30
# How often a search may start when constraints are active.
_ROUNDS = 4


def search(problem: Problem, point: np.ndarray) -> tuple[Evaluation, Evidence | None]:
    """Return the lowest point found, and its evidence if the search has ended there."""

    def evaluate(point: np.ndarray) -> Evaluation:
        problem.checks += 1
        return problem.evaluate(point)

    layout = problem.layout
    if not any(map(has_other_constraint, layout.given)):
        return _Newton(problem, evaluate).descend(point)
    if not _is_differentiable(layout, _tensor(layout, point)):
        return evaluate(point), None
    with _exact_norm_constraints():
        return _descend_through_constraints(problem, evaluate, point)


class _Newton:
    """With `has_flats`, the function is known to be constant along some curves."""

    def __init__(
        self, problem: Problem, evaluate: Evaluate, has_flats: bool = False
    ) -> None:
        self._has_flats = has_flats
        self._evaluate, self._epsilon = evaluate, problem.epsilon
        unlimited = Box(*np.full((2, problem.layout.size), [[-np.inf], [np.inf]]))
        self._box = (problem.box or unlimited).on_host()
        self._left = _BUDGET

    def _at(self, point: np.ndarray) -> Evaluation:
        self._left -= 1
        return self._evaluate(np.clip(point, *self._box))

    def descend(self, point: np.ndarray) -> tuple[Evaluation, Evidence | None]:
        at, again = self._at(point), self._at(point)
        if abs(at.value - again.value) > math.sqrt(self._epsilon) * abs(at.value):
            return at, Evidence(math.inf, noisy=True)
        while self._left > 0:
            start, (scale, predicted) = at, self._measure(at)
            while self._left > 0:
                with np.errstate(all="ignore"):
                    step, promised = self._newton_step(at, scale)
                    lower = self._along(at, step, scale)
                if lower is None:
                    promised = max(promised, predicted)
                    free = at._replace(gradient=free_gradient(self._box, at))
                    if at is start or promised <= rounding_error(free, self._epsilon):
                        return at, Evidence(promised)
                    break  # The scales are those of another point.
                at = lower
        return at, None

    def _measure(self, at: Evaluation) -> tuple[np.ndarray, float]:
        """Return S, and the most that a single unknown promises."""
        center = found = Evaluation(*map(scalar, at))
        box, scaling = Box(*map(scalar, self._box)), rescaling.unscaled(center.point)
        while True:
            args = scaling, center, found, box, self._epsilon
            scaling, offset, done = Program(rescaling.advance, args)()
            if done:
                return scaling.scale.numpy(), float(scaling.predicted)
            found = Evaluation(*map(scalar, self._at(at.point + offset.numpy())))

    def _newton_step(
        self, at: Evaluation, scale: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return a step downhill, and the decrease that the Hessian promises for it."""
        scale = np.where(is_held(self._box, at), 0.0, scale)
        gradient = scale * free_gradient(self._box, at)
        if not gradient.any():
            return gradient, 0.0
        # This balances the rounding of a central difference against its bias.
        reach = np.max(np.abs(at.point[scale > 0]) / scale[scale > 0], initial=1)
        length = min((self._epsilon * reach) ** (1 / 3), 1)
        basis, images, vector = [], [], gradient / np.abs(gradient).max()
        for _ in range(min(int(np.count_nonzero(scale)), _DIMENSIONS)):
            vector = vector / np.linalg.norm(vector)
            change = self._change(at.point, length * scale * vector)
            image = np.where(scale > 0, scale * change / length, 0.0)
            if not np.isfinite(image).all():
                break
            basis.append(vector)
            images.append(image)
            if not image.any():
                break
            vector = image / np.abs(image).max()
            for _ in range(2):  # A second pass removes the first's rounding.
                vector = vector - (np.array(basis) @ vector) @ np.array(basis)
            if np.linalg.norm(vector) <= 16 * np.finfo(float).eps:
                break
        if not np.any(images):  # At the edge of the domain, or on a straight slope.
            return -scale * gradient / np.abs(gradient).max(), math.inf
        hessian = np.array(basis) @ np.array(images).T
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        # The sizes of the curvatures count, so that the step leads down from a saddle.
        sizes = np.maximum(np.abs(values), length**2 * np.abs(values).max())
        if self._has_flats:
            # Along them slope and curvature vanish together, but their ratio does not.
            sizes = np.maximum(sizes, np.linalg.norm(gradient))
        directions = vectors.T @ np.array(basis)
        slopes = directions @ gradient
        return -scale * (slopes / sizes @ directions), float(
            slopes / sizes @ slopes / 2
        )

    def _change(self, point: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return H·offset, from two points that are both within the bounds."""
        low, high = self._box
        middle = np.clip(point, low + np.abs(offset), high - np.abs(offset))
        ahead, behind = self._at(middle + offset), self._at(middle - offset)
        if not np.isfinite(ahead.value + behind.value):
            return np.full_like(point, np.nan)
        return (ahead.gradient - behind.gradient) / 2

    def _along(
        self, at: Evaluation, step: np.ndarray, scale: np.ndarray
    ) -> Evaluation | None:
        """Return a better point on the line of `step`, if there is one."""

        def steepness(at: Evaluation) -> float:
            return float(np.abs(scale * free_gradient(self._box, at)).max())

        def is_lower(new: Evaluation, old: Evaluation) -> bool:
            finite = np.isfinite(new.value + steepness(new))
            return finite and new.value < old.value - 4 * self._epsilon * abs(old.value)

        if not step.any():
            return None
        found = self._at(at.point + step)
        if is_lower(found, at):
            # In a valley that the differences cannot resolve, the step is too short.
            for doublings in range(1, _TRIALS):
                farther = self._at(at.point + 2.0**doublings * step)
                if not is_lower(farther, found):
                    break
                found = farther
            return found
        # Where rounding hides the decrease, the gradient can still lead the way.
        free = at._replace(gradient=free_gradient(self._box, at))
        rounding = rounding_error(free, self._epsilon)
        if (
            abs(found.value - at.value) <= rounding
            and steepness(found) < steepness(at) / 2
        ):
            return found
        for _ in range(_TRIALS):
            step = step / 4
            if -(free.gradient @ step) <= rounding:
                break
            if is_lower(found := self._at(at.point + step), at):
                return found
        return None


def _tensor(layout: Layout, point: np.ndarray) -> tf.Tensor:
    return tf.cast(scalar(point), layout.dtype)


@contextlib.contextmanager
def _exact_norm_constraints() -> Iterator[None]:
    """Keras divides by norm + epsilon, so that f(P(z)) falls as z runs away."""
    usual = keras.config.epsilon()
    try:
        keras.config.set_epsilon(1e-18)
        yield
    finally:
        keras.config.set_epsilon(usual)


def _descend_through_constraints(
    problem: Problem, evaluate: Evaluate, point: np.ndarray
) -> tuple[Evaluation, Evidence | None]:
    layout, box = problem.layout, problem.box

    def through(point: np.ndarray) -> Evaluation:
        """Evaluate f(P(z)), and its gradient by z."""
        outer = _tensor(layout, point)
        with tf.GradientTape() as tape:
            tape.watch(outer)
            inner = clipped(box, constrained(layout, outer))
        found = evaluate(inner.numpy())
        gradient = tape.gradient(inner, outer, _tensor(layout, found.gradient))
        z, slope = (np.asarray(part, np.float64) for part in (outer, gradient))
        return found._replace(point=z, gradient=slope)

    def projection(point: np.ndarray) -> Evaluation:
        return evaluate(
            clipped(box, constrained(layout, _tensor(layout, point))).numpy()
        )

    best = projection(point)
    if not np.isfinite(best.value):
        return evaluate(point), None
    for _ in range(_ROUNDS):
        start = _pushed_out(layout, box, best)
        is_active = not np.array_equal(start, best.point)
        found, evidence = _Newton(problem, through, is_active).descend(start)
        end = projection(found.point)
        decrease = best.value - end.value
        best = end if decrease > 0 else best
        # Beyond a constraint f(P(z)) is flat, even if the inside is lower. So an end
        # there counts only if a new start, on the gradient's side, brings nothing.
        inside = np.array_equal(end.point, found.point)
        unchanged = abs(decrease) <= 16 * problem.epsilon * abs(best.value)
        if unchanged or (decrease > 0 and inside):
            # A constraint takes up the rest of the gradient, as a bound would.
            return best._replace(gradient=found.gradient), evidence
        if evidence is None or not decrease > 0:
            break
    return best, None


def _is_differentiable(layout: Layout, point: tf.Tensor) -> bool:
    for variable, part in zip(layout.given, layout.unflatten(point), strict=True):
        with tf.GradientTape() as tape:
            tape.watch(part)
            inside = (
                variable.constraint(part) if has_other_constraint(variable) else part
            )
        if tape.gradient(inside, part) is None:
            return False
    return True


def _pushed_out(layout: Layout, box: Box | None, at: Evaluation) -> np.ndarray:
    """Return a point that projects to `at.point`, beyond each active constraint."""
    point, gradient, moves = _tensor(layout, at.point), _tensor(layout, at.gradient), []
    for part, slope in zip(*map(layout.unflatten, (point, gradient)), strict=True):
        slope = tf.where(tf.math.is_finite(slope), slope, tf.zeros_like(slope))
        size, steepest = (float(tf.reduce_max(tf.abs(x))) for x in (part, slope))
        moves.append(slope / (steepest or 1) * (1e-2 * (size or 1)))
    tried = point - layout.flatten(moves)
    return clipped(box, point + (tried - constrained(layout, tried))).numpy()
