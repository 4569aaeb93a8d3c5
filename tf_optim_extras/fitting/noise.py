"""Estimates the noise in each block of residuals from what the fit has left of it.

Block b has n residuals, which the loss weights by w. U is an orthonormal basis of the
weighted Jacobian's columns, and G = UᵀU over the block's rows. The fit absorbs a part
of each block's noise and passes some on to other blocks, so that for variances σ²,

    E[w_b·Σr²] = Σ_c M_bc·w_c·σ_c²,    M_bc = δ_bc·(n_b − 2·tr G_b) + tr(G_b·G_c).

For one block this is Σr² = (n − rank)·σ². Solving it for several is Rao's MINQUE.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from tf_optim_extras import _checks

#: How often blocks with one and the same noise are taken to differ.
_SIGNIFICANCE = 0.01
# Degrees of freedom below which a block says nothing of its noise.
_NONE_SPARE = 0.01


class BlockResidual(NamedTuple):
    """One block after the fit, or one of the sets that a block pools."""

    name: str | None  # None for a set.
    size: int
    weight: float
    norm: float  # Of its weighted residuals.
    basis: np.ndarray  # Its rows of U, or any matrix with the same G.


def deviations(blocks: Sequence[BlockResidual]) -> np.ndarray:
    """Return each block's σ: one for all, unless the residuals refute that."""
    unit = max(block.norm for block in blocks)
    if unit == 0:
        return np.zeros(len(blocks))
    weights = np.array([block.weight for block in blocks])
    squares = np.array([(block.norm / unit) ** 2 for block in blocks]) / weights
    # E[squares] = mixing·σ²
    mixing = _mixing(blocks) * weights / weights[:, None]
    spare = mixing.sum(1)
    known = mixing.diagonal() > _NONE_SPARE
    variances = np.full(len(blocks), squares.sum() / spare.sum())
    if _differ(squares[known], spare[known]):
        system = mixing[np.ix_(known, known)] / spare[known, None]
        variances[known] = scipy.optimize.nnls(system, squares[known] / spare[known])[0]
    if not known.all():
        variances[~known] = variances.max()
    if exact := [b.name for b in itertools.compress(blocks, ~known) if b.name]:
        _checks.warn(
            f"The fit absorbs all the noise of the blocks {exact}, so it is unknown. "
            "It is taken to be that of the noisiest other block. If you know it, "
            "divide each residual by its standard deviation, fit again, and pass "
            "absolute_sigma=True."
        )
    return unit * np.sqrt(variances)


def _mixing(blocks: Sequence[BlockResidual]) -> np.ndarray:
    """Return M."""
    if len(blocks) == 1:
        return np.array([[blocks[0].size - blocks[0].basis.shape[1]]], float)
    grams = [block.basis.T @ block.basis for block in blocks]
    own = [b.size - 2 * np.trace(g) for b, g in zip(blocks, grams, strict=True)]
    return np.diag(own) + np.array([[np.vdot(a, b) for b in grams] for a in grams])


def _differ(squares: np.ndarray, spare: np.ndarray) -> bool:
    """Bartlett's test, on sums of squares and their degrees of freedom."""
    count, total = len(squares), spare.sum()
    if count < 2 or not squares.any():
        return False
    with np.errstate(divide="ignore"):
        statistic = spare @ np.log(squares.sum() / total / (squares / spare))
    # Uncapped, one block with next to nothing spare would hide any difference.
    statistic /= 1 + (np.sum(1 / np.maximum(spare, 1)) - 1 / total) / (3 * (count - 1))
    return bool(scipy.special.chdtrc(count - 1, statistic) < _SIGNIFICANCE)
