"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994).

With the pairs as the columns of S and Y, R the upper triangle of SᵀY in order
of age, D its diagonal, and γ = sᵀy/yᵀy of the newest pair:

    q = R⁻¹Sᵀg      p = R⁻ᵀ((D + γYᵀY)q − γYᵀg)      Hg = γg + Sp − γYq

R⁻¹ is kept in place of R. Dropping the oldest pair deletes its row and column
from R⁻¹, and a new pair adds one column, so an iteration has no triangular
solve and a ring buffer needs no reordering. It reads the history twice: Sᵀy and
Yᵀy are differences of successive Sᵀg and Yᵀg.
"""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_optim_extras.operations import ops_of
from tf_optim_extras.quasi_newton.curvature import Pair
from tf_optim_extras.tensors import matmul, matvec, select, times, with_pair_if


class History(NamedTuple):
    rows: tf.Tensor  # s and y of slot 0, then of slot 1, and so on
    products: tf.Tensor  # [slot, s or y]: with the last gradient
    r_inverse: tf.Tensor
    yy: tf.Tensor
    sy: tf.Tensor
    gamma: tf.Tensor


@dataclass(frozen=True)
class LimitedMemory:
    """The inverse Hessian implied by the last `slots` pairs."""

    size: int
    dtype: tf.DType
    slots: int
    unit_steps = True

    def specs(self) -> History:
        m = self.slots
        small = [[m, 2], [m, m], [m, m], [m], []]
        return History(
            tf.TensorSpec([2 * m, self.size], self.dtype),
            *(tf.TensorSpec(shape, tf.float64) for shape in small),
        )

    def update(self, state: History, pair: Pair) -> History:
        rows = self._stored(state, pair)
        extended = self._extend(state, pair, _products(rows, pair.change))
        return select(pair.usable, extended, state)._replace(rows=rows)

    def product(self, state: History, vector: tf.Tensor) -> tf.Tensor:
        xp = ops_of(vector)
        # Slots left over from before a reset may hold anything.
        in_use = xp.diag_part(state.r_inverse) != 0
        products = xp.where(
            in_use[:, None], _products(state.rows, vector), xp.scalar(0.0)
        )
        return times(state.gamma, vector) - self._correction(state, products)

    def advance(
        self, state: History, pair: Pair, gradient: tf.Tensor
    ) -> tuple[History, tf.Tensor]:
        xp = ops_of(gradient)
        rows = self._stored(state, pair)
        filled = pair.index + xp.cast(pair.usable, tf.int64)
        in_use = xp.range(xp.count(self.slots)) < filled
        products = pair.unit * _products(rows, gradient)
        products = xp.where(in_use[:, None], products, xp.scalar(0.0))
        extended = self._extend(state, pair, products - state.products)
        state = select(pair.usable, extended, state)
        state = state._replace(rows=rows, products=products)
        scaled = times(state.gamma * pair.unit, gradient)
        return state, self._correction(state, products) - scaled

    def _stored(self, state: History, pair: Pair) -> tf.Tensor:
        return with_pair_if(
            pair.usable,
            state.rows,
            pair.index % self.slots,
            lambda: (times(pair.step, pair.direction), pair.change),
        )

    def _correction(self, state: History, products: tf.Tensor) -> tf.Tensor:
        """Return γYq − Sp, from [Sᵀg, Yᵀg]."""
        xp = ops_of(products)
        sg, yg = xp.unstack(products, axis=1)
        q = matvec(state.r_inverse, sg)
        inner = state.sy * q + state.gamma * (matvec(state.yy, q) - yg)
        p = matmul(inner[None], state.r_inverse)[0]
        weights = xp.reshape(xp.stack([-p, state.gamma * q], axis=1), [1, -1])
        return matmul(xp.cast(weights, self.dtype), state.rows)[0]

    def _extend(self, state: History, pair: Pair, with_y: tf.Tensor) -> History:
        """Put `pair` into the small matrices. `with_y` is [Sᵀy, Yᵀy]."""
        xp = ops_of(with_y)
        zero = xp.scalar(0.0)
        slots = xp.range(xp.count(self.slots))
        new = slots == pair.index % self.slots
        kept = (slots < pair.index) & ~new
        block = kept[:, None] & kept[None, :]
        s_y, y_y = xp.unstack(xp.where(kept[:, None], with_y, zero), axis=1)

        r_inverse = xp.where(block, state.r_inverse, zero)
        column = xp.where(new, xp.scalar(1.0), -matvec(r_inverse, s_y)) / pair.sy
        y_y = xp.where(new, pair.yy, y_y)
        yy = xp.where(block, state.yy, xp.where(new[:, None], y_y[None, :], zero))
        return state._replace(
            r_inverse=xp.where(new[None, :], column[:, None], r_inverse),
            yy=xp.where(new[None, :], y_y[:, None], yy),
            sy=xp.where(new, pair.sy, state.sy),
            gamma=pair.sy / pair.yy,
        )


def _products(rows: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    xp = ops_of(vector)
    return xp.reshape(xp.scalar(matvec(rows, vector)), [-1, 2])
