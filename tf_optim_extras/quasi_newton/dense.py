"""Dense inverse Hessians: BFGS and its self-scaled relatives.

Al-Baali (1998); Urbán, Stefanou and Pons, arXiv 2405.04230. With
h = yᵀHy/yᵀs, b = sᵀH⁻¹s/yᵀs and v = s/yᵀs − Hy/yᵀHy:

    H₊ = [H − (Hy)(Hy)ᵀ/yᵀHy + φ(yᵀHy)vvᵀ]/τ + ssᵀ/yᵀs

A rule gives φ and τ. Multiplied out, the update is H/τ + BᵀCB, where B has the
rows s and Hy, and C is 2×2. Rewriting the matrix is what costs, so H is held as

    H = diagonal·I + scale·matrix + Σ BᵢᵀCᵢBᵢ

and the sum is folded into the matrix only when its buffer is full. An iteration
then reads the matrix once, because Hy = Hg₊ − Hg.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import ops_of
from tf_optim_extras.quasi_newton.curvature import Pair
from tf_optim_extras.tensors import (
    dot,
    matmul,
    matvec,
    select,
    times,
    update_if,
    with_pair_if,
    with_row_if,
)

Rule = Callable[[tf.Tensor, tf.Tensor, int], tuple[tf.Tensor, tf.Tensor]]


def bfgs(h: tf.Tensor, b: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of plain BFGS."""
    xp = ops_of(h)
    return xp.scalar(1.0), xp.scalar(1.0)


def scaled_bfgs(h: tf.Tensor, b: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of self-scaled BFGS."""
    xp = ops_of(h)
    return xp.scalar(1.0), xp.minimum(1 / b, 1.0)


def scaled_broyden(
    h: tf.Tensor, b: tf.Tensor, size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of the self-scaled Broyden method."""
    xp = ops_of(h)
    if size == 1:  # The secant equation alone fixes H.
        return bfgs(h, b, size)
    a = b * h - 1
    rho = xp.minimum(h * (1 - xp.sqrt(xp.abs(a) / (1 + a))), 1.0)
    theta = xp.maximum((rho - 1) / a, xp.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    t = xp.minimum(1 / b, 1.0)
    q = xp.abs(sigma) ** (1 / (1 - size))
    tau = xp.where(theta <= 0, xp.minimum(t * q, sigma), t * xp.minimum(q, 1 / theta))
    # At a = 0, s and Hy are parallel and φ has no effect; below 0 is rounding.
    sound = (a > 0) & (sigma > 0) & (tau > 0) & xp.is_finite(sigma)
    return select(sound, ((1 - theta) / sigma, tau), scaled_bfgs(h, b, size))


class Hessian(NamedTuple):
    matrix: tf.Tensor
    rows: tf.Tensor  # B: s and Hy of slot 0, then of slot 1, and so on
    blocks: tf.Tensor  # C: [slot, 2, 2], zero in free slots
    diagonal: tf.Tensor
    scale: tf.Tensor


@dataclass(frozen=True)
class Dense:
    """A full inverse Hessian, updated by `rule`."""

    size: int
    dtype: tf.DType
    rule: Rule
    slots: int = 4  # Updates between folds.
    unit_steps = False

    def specs(self) -> Hessian:
        return Hessian(
            tf.TensorSpec([self.size, self.size], self.dtype),
            tf.TensorSpec([2 * self.slots, self.size], self.dtype),
            tf.TensorSpec([self.slots, 2, 2], tf.float64),
            tf.TensorSpec([], tf.float64),
            tf.TensorSpec([], tf.float64),
        )

    def update(self, state: Hessian, pair: Pair) -> Hessian:
        state = _started(state, pair)
        return self._take(state, pair, self.product(state, pair.change))[0]

    def advance(
        self, state: Hessian, pair: Pair, gradient: tf.Tensor
    ) -> tuple[Hessian, tf.Tensor]:
        state, gradient = _started(state, pair), times(pair.unit, gradient)
        hg = self.product(state, gradient)
        first = pair.index == 0
        hy = ops_of(gradient).where(
            first, times(state.diagonal, pair.change), hg + pair.direction
        )
        state, shrink, rows, block = self._take(state, pair, hy)
        return state, -(times(shrink, hg) + self._low_rank(rows, block, gradient))

    def _take(
        self, state: Hessian, pair: Pair, hy: tf.Tensor
    ) -> tuple[Hessian, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the new state, and the update's 1/τ, B and C."""
        xp = ops_of(hy)
        s = times(pair.step, pair.direction)
        first = pair.index == 0
        b = xp.where(first, pair.ss / state.diagonal, -pair.step * pair.sg) / pair.sy
        yhy = dot(pair.change, hy)
        h = yhy / pair.sy
        phi, tau = self.rule(h, b, self.size)
        mixed = -phi / (tau * pair.sy)
        corners = [(phi * h / tau + 1) / pair.sy, mixed, mixed, (phi - 1) / (tau * yhy)]
        block = xp.reshape(xp.stack(corners), [2, 2])
        # Rounding can cost H its definiteness. The next search then fails, and
        # the engine resets H; until then no NaN may enter it.
        take = pair.usable & (yhy > 0) & xp.reduce_all(xp.is_finite(block))
        block = xp.where(take, block, xp.scalar(0.0))
        shrink = xp.where(take, 1 / tau, xp.scalar(1.0))
        newest = xp.where(take, xp.stack([s, hy]), xp.constant(0, self.dtype))

        slot = pair.index % self.slots
        state = Hessian(
            state.matrix,
            with_pair_if(pair.usable, state.rows, slot, lambda: xp.unstack(newest)),
            with_row_if(pair.usable, shrink * state.blocks, slot, block),
            shrink * state.diagonal,
            shrink * state.scale,
        )
        due = pair.usable & (slot == self.slots - 1)
        return self._fold(state, due), shrink, newest, block[None]

    def product(self, state: Hessian, vector: tf.Tensor) -> tf.Tensor:
        return (
            times(state.diagonal, vector)
            + _scaled(state.scale, matvec(state.matrix, vector))
            + self._low_rank(state.rows, state.blocks, vector)
        )

    def _low_rank(
        self, rows: tf.Tensor, blocks: tf.Tensor, vector: tf.Tensor
    ) -> tf.Tensor:
        xp = ops_of(vector)
        along = xp.reshape(xp.scalar(matvec(rows, vector)), [-1, 1, 2])
        weights = xp.reshape(xp.reduce_sum(blocks * along, axis=2), [1, -1])
        return matmul(xp.cast(weights, self.dtype), rows)[0]

    def _fold(self, state: Hessian, due: tf.Tensor) -> Hessian:
        xp = ops_of(due)

        def fold(matrix: tf.Tensor) -> tf.Tensor:
            pairs = xp.reshape(xp.scalar(state.rows), [-1, 1, 2, self.size])
            weighted = xp.reduce_sum(state.blocks[..., None] * pairs, axis=2)
            low_rank = matmul(
                xp.transpose(state.rows),
                xp.cast(xp.reshape(weighted, [-1, self.size]), self.dtype),
            )
            # No update damps an asymmetric rounding error, and each 1/τ enlarges it.
            low_rank = (low_rank + xp.transpose(low_rank)) / 2
            index = xp.range(xp.count(self.size))
            identity = xp.cast(index[:, None] == index[None, :], self.dtype)
            matrix = _scaled(state.scale, matrix) + times(state.diagonal, identity)
            return matrix + low_rank

        matrix = update_if(due, fold, state.matrix)
        emptied = state._replace(
            blocks=xp.zeros_like(state.blocks),
            diagonal=xp.scalar(0.0),
            scale=xp.scalar(1.0),
        )
        return select(due, emptied, state)._replace(matrix=matrix)


def _started(state: Hessian, pair: Pair) -> Hessian:
    """Before the first pair, make H the identity times sᵀy/yᵀy."""
    xp = ops_of(pair.sy)
    identity = state._replace(
        blocks=xp.zeros_like(state.blocks),
        diagonal=pair.sy / pair.yy,
        scale=xp.scalar(0.0),
    )
    return select(pair.usable & (pair.index == 0), identity, state)


def _scaled(scale: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Multiply, such that a scale of 0 also erases an overflow."""
    xp = ops_of(values)
    return xp.where(scale == 0, xp.constant(0, values.dtype), times(scale, values))
