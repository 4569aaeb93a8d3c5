"""The diagonal D of the damping λD², which says what counts as a long step."""

from typing import Any

from tf_optim_extras.numerics.least_squares.systems import Array
from tf_optim_extras.numerics.tensors import Evaluation

# With the first damping, this keeps a first step to a tenth of each unknown.
_CAUTION = 50.0
# How far from the rest a weight's column or size must be to get its own scale.
_OUTLIER = 100.0


def of_columns(xp: Any, norms: Array) -> Array:
    """Give each column unit length. An unknown that has no effect does not move."""
    return xp.where(norms > 0, norms, 1.0)


def for_curve_fit(xp: Any, norms: Array, magnitudes: Array, at: Evaluation) -> Array:
    """Return column norms, raised to keep relative changes small far from a fit.

    By its column alone, an unknown with little effect would take a huge step, to
    where it has none: a rate that kills its exponential, a peak beside the data.
    Both terms follow the units of the unknowns and of the residuals.
    """
    relative = _CAUTION * xp.sqrt(abs(at.value)) / magnitudes
    return xp.maximum(of_columns(xp, norms), xp.where(magnitudes > 0, relative, 0.0))


def for_network(xp: Any, peaks: Array, at: Evaluation) -> Array:
    """Return one scale for all weights, but for unknowns that are in other units.

    Damping each weight by its own column lets those with little effect run off
    and saturate their units. `peaks` are the largest column norms so far.
    """
    used = xp.maximum(xp.total(xp.where(peaks > 0, 1.0, 0.0)), 1.0)
    typical = xp.exp(xp.total(xp.log(of_columns(xp, peaks))) / used)
    large = xp.maximum(abs(at.point) / _OUTLIER, 1.0)
    return xp.maximum(typical / large, peaks / _OUTLIER)
