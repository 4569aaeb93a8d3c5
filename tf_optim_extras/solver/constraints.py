"""Newton's steps under constraints that are no bounds: they minimise f(P(z)).

P is the projection that the variables' constraints apply.
"""

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Variable
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import Box, clipped, has_other_constraint
from tf_optim_extras.solver import newton
from tf_optim_extras.solver.newton import Landing, Surface
from tf_optim_extras.tensors import Evaluation
from tf_optim_extras.variables import Layout

# How often a search may start when constraints are active.
_ROUNDS = 4
_OF_NORMS = (
    keras.constraints.MaxNorm,
    keras.constraints.MinMaxNorm,
    keras.constraints.UnitNorm,
)


def descend(
    surface: Surface, layout: Layout, box: Box | None, point: np.ndarray
) -> Landing | None:
    """Do what `newton.descend` does. Return None if P does not allow that."""

    def tensor(point: np.ndarray) -> tf.Tensor:
        return tf.cast(scalar(point), layout.dtype)

    def through(point: np.ndarray) -> Evaluation:
        """Evaluate f(P(z)), and its gradient by z."""
        outer = tensor(point)
        with tf.GradientTape() as tape:
            tape.watch(outer)
            inner = clipped(box, _projected(layout, outer))
        found = surface.evaluate(inner.numpy())
        gradient = tape.gradient(inner, outer, tensor(found.gradient))
        z, slope = (np.asarray(part, np.float64) for part in (outer, gradient))
        return found._replace(point=z, gradient=slope)

    def projection(point: np.ndarray) -> Evaluation:
        return surface.at(_projected(layout, tensor(point)).numpy())

    if not _is_differentiable(layout, tensor(point)):
        return None
    best = projection(point)
    if not np.isfinite(best.value):
        return None
    for _ in range(_ROUNDS):
        start = _pushed_out(layout, box, tensor(best.point), tensor(best.gradient))
        is_active = not np.array_equal(start, best.point)
        outer = surface._replace(evaluate=through, has_flats=is_active)
        found = newton.descend(outer, outer.at(start))
        end = projection(found.at.point)
        decrease = best.value - end.value
        best = end if decrease > 0 else best
        # Beyond a constraint f(P(z)) is flat, even if the inside is lower. So an end
        # there counts only if a new start, on the gradient's side, brings nothing.
        inside = np.array_equal(end.point, found.at.point)
        unchanged = abs(decrease) <= 16 * surface.epsilon * abs(best.value)
        if unchanged or (decrease > 0 and inside):
            # A constraint takes up the rest of the gradient, as a bound would.
            return found._replace(at=best._replace(gradient=found.at.gradient))
        if found.promised is None or not decrease > 0:
            break
    return found._replace(at=best, promised=None)


def _applied(variable: Variable, part: tf.Tensor) -> tf.Tensor:
    if not has_other_constraint(variable):
        return part
    inside = variable.constraint(part)
    if not isinstance(variable.constraint, _OF_NORMS):
        return inside
    # Keras divides by norm + epsilon, so that f(P(z)) would fall as z runs away.
    squares = tf.reduce_sum(part * part, variable.constraint.axis, keepdims=True)
    norms = tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))
    return inside * (1 + keras.config.epsilon() / norms)


def _projected(layout: Layout, point: tf.Tensor) -> tf.Tensor:
    return layout.flatten(list(map(_applied, layout.given, layout.unflatten(point))))


def _is_differentiable(layout: Layout, point: tf.Tensor) -> bool:
    for variable, part in zip(layout.given, layout.unflatten(point), strict=True):
        with tf.GradientTape() as tape:
            tape.watch(part)
            inside = _applied(variable, part)
        if tape.gradient(inside, part) is None:
            return False
    return True


def _pushed_out(
    layout: Layout, box: Box | None, point: tf.Tensor, gradient: tf.Tensor
) -> np.ndarray:
    """Return a point that projects to `point`, beyond each active constraint."""
    moves = []
    for part, slope in zip(*map(layout.unflatten, (point, gradient)), strict=True):
        slope = tf.where(tf.math.is_finite(slope), slope, tf.zeros_like(slope))
        size, steepest = (float(tf.reduce_max(tf.abs(x))) for x in (part, slope))
        moves.append(slope / (steepest or 1) * (1e-2 * (size or 1)))
    tried = point - layout.flatten(moves)
    beyond = tried - _projected(layout, tried)
    beyond = tf.where(tf.abs(beyond) > 4 * layout.epsilon * tf.abs(tried), beyond, 0)
    return np.asarray(clipped(box, point + beyond), np.float64)
