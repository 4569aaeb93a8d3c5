"""The problem as the iteration sees it, and what follows from one evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.least_squares.systems import Array, System
from tf_optim_extras.numerics.tensors import Evaluation

#: Up to this many unknowns are taken for a curve fit's, each with its own unit.
FEW = 32
# Below this a loss's own arithmetic underflows.
_SMALLEST_LOSS = 1e-290


class Model(NamedTuple):
    """Array functions, evaluations and bounds, all in float64."""

    xp: Any
    evaluate: Callable[[Array], Evaluation]
    #: The flag asks for a system that resolves more than JᵀJ does, if there is one.
    linearise: Callable[[Evaluation, Array], System]
    box: Box | None


class Criteria(NamedTuple):
    """What the tests for an end depend on."""

    tolerance: Array
    loss_tolerance: Array
    epsilon: Array  # Of the least precise of the residuals and the variables.
    residuals: Array  # How many there are.


def has_few_unknowns(at: Evaluation) -> bool:
    """Whether the problem is treated as a curve fit, and not as a network."""
    return at.point.shape[0] <= FEW


def is_held(box: Box, at: Evaluation) -> Array:
    """Whether each unknown is on a bound that the gradient presses it against."""
    low, high = at.point <= box.low, at.point >= box.high
    return (low & (at.gradient >= 0)) | (high & (at.gradient <= 0))


def projected_gradient(model: Model, at: Evaluation) -> Array:
    """Return the gradient, with zeros for the unknowns that are held."""
    if model.box is None:
        return at.gradient
    return model.xp.where(is_held(model.box, at), 0.0, at.gradient)


def rounding_error(xp: Any, criteria: Criteria, at: Evaluation, norms: Array) -> Array:
    """Estimate the loss's rounding error: its own, and that of the residuals."""
    size = abs(at.value)
    # What rounding each unknown does to the residuals. Their errors partly cancel.
    blur = criteria.epsilon * xp.sqrt(xp.total((norms * at.point) ** 2))
    crossed = 2 * blur * xp.sqrt(size / criteria.residuals)
    return 4 * criteria.epsilon * size + crossed + blur * blur + _SMALLEST_LOSS
