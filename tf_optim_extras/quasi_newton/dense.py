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

from tf_optim_extras.quasi_newton.curvature import Pair
from tf_optim_extras.tensors import (
    count,
    dot,
    matmul,
    matvec,
    scalar,
    select,
    times,
    update_if,
    with_pair_if,
    with_row_if,
)

Rule = Callable[[tf.Tensor, tf.Tensor, int], tuple[tf.Tensor, tf.Tensor]]


def bfgs(h: tf.Tensor, b: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of plain BFGS."""
    return scalar(1.0), scalar(1.0)


def scaled_bfgs(h: tf.Tensor, b: tf.Tensor, size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of self-scaled BFGS."""
    return scalar(1.0), tf.minimum(1 / b, 1.0)


def scaled_broyden(
    h: tf.Tensor, b: tf.Tensor, size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return φ and τ of the self-scaled Broyden method."""
    if size == 1:  # The secant equation alone fixes H.
        return bfgs(h, b, size)
    a = b * h - 1
    rho = tf.minimum(h * (1 - tf.sqrt(tf.abs(a) / (1 + a))), 1.0)
    theta = tf.maximum((rho - 1) / a, tf.minimum(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    t = tf.minimum(1 / b, 1.0)
    q = tf.abs(sigma) ** (1 / (1 - size))
    tau = tf.where(theta <= 0, tf.minimum(t * q, sigma), t * tf.minimum(q, 1 / theta))
    # At a = 0, s and Hy are parallel and φ has no effect; below 0 is rounding.
    sound = (a > 0) & (sigma > 0) & (tau > 0) & tf.math.is_finite(sigma)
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
        hy = tf.where(first, times(state.diagonal, pair.change), hg + pair.direction)
        state, shrink, rows, block = self._take(state, pair, hy)
        return state, -(times(shrink, hg) + self._low_rank(rows, block, gradient))

    def _take(
        self, state: Hessian, pair: Pair, hy: tf.Tensor
    ) -> tuple[Hessian, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the new state, and the update's 1/τ, B and C."""
        s = times(pair.step, pair.direction)
        first = pair.index == 0
        b = tf.where(first, pair.ss / state.diagonal, -pair.step * pair.sg) / pair.sy
        yhy = dot(pair.change, hy)
        h = yhy / pair.sy
        phi, tau = self.rule(h, b, self.size)
        mixed = -phi / (tau * pair.sy)
        corners = [(phi * h / tau + 1) / pair.sy, mixed, mixed, (phi - 1) / (tau * yhy)]
        block = tf.reshape(tf.stack(corners), [2, 2])
        # Rounding can cost H its definiteness. The next search then fails, and
        # the engine resets H; until then no NaN may enter it.
        take = pair.usable & (yhy > 0) & tf.reduce_all(tf.math.is_finite(block))
        block = tf.where(take, block, scalar(0.0))
        shrink = tf.where(take, 1 / tau, scalar(1.0))
        newest = tf.where(take, tf.stack([s, hy]), tf.zeros([], self.dtype))

        slot = pair.index % self.slots
        state = Hessian(
            state.matrix,
            with_pair_if(pair.usable, state.rows, slot, lambda: tf.unstack(newest)),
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
        along = tf.reshape(scalar(matvec(rows, vector)), [-1, 1, 2])
        weights = tf.reshape(tf.reduce_sum(blocks * along, axis=2), [1, -1])
        return matmul(tf.cast(weights, self.dtype), rows)[0]

    def _fold(self, state: Hessian, due: tf.Tensor) -> Hessian:
        def fold(matrix: tf.Tensor) -> tf.Tensor:
            pairs = tf.reshape(scalar(state.rows), [-1, 1, 2, self.size])
            weighted = tf.reduce_sum(state.blocks[..., None] * pairs, axis=2)
            low_rank = matmul(
                tf.transpose(state.rows),
                tf.cast(tf.reshape(weighted, [-1, self.size]), self.dtype),
            )
            # No update damps an asymmetric rounding error, and each 1/τ enlarges it.
            low_rank = (low_rank + tf.transpose(low_rank)) / 2
            index = tf.range(count(self.size))
            identity = tf.cast(index[:, None] == index[None, :], self.dtype)
            matrix = _scaled(state.scale, matrix) + times(state.diagonal, identity)
            return matrix + low_rank

        matrix = update_if(due, fold, state.matrix)
        emptied = state._replace(
            blocks=tf.zeros_like(state.blocks), diagonal=scalar(0.0), scale=scalar(1.0)
        )
        return select(due, emptied, state)._replace(matrix=matrix)


def _started(state: Hessian, pair: Pair) -> Hessian:
    """Before the first pair, make H the identity times sᵀy/yᵀy."""
    identity = state._replace(
        blocks=tf.zeros_like(state.blocks),
        diagonal=pair.sy / pair.yy,
        scale=scalar(0.0),
    )
    return select(pair.usable & (pair.index == 0), identity, state)


def _scaled(scale: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Multiply, such that a scale of 0 also erases an overflow."""
    return tf.where(scale == 0, tf.zeros([], values.dtype), times(scale, values))
