"""The iteration's array functions, in TensorFlow ops that have GPU kernels."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim_extras import _internals, devices
from tf_optim_extras.numerics import packed_loop, tensors

isfinite, log, exp = tf.math.is_finite, tf.math.log, tf.exp
maximum, minimum, sqrt = tf.maximum, tf.minimum, tf.sqrt
any_of, largest, total = tf.reduce_any, tf.reduce_max, tf.reduce_sum
select, branch, diagonal = tensors.select, tf.cond, tf.linalg.diag_part
concatenate, zeros = tf.concat, functools.partial(tf.zeros, dtype=tf.float64)


def constant(value: Any) -> tf.Tensor:
    """Return a Python number or boolean as a scalar of this module's kind."""
    kinds = {bool: tf.bool, int: tf.int64, float: tf.float64}
    return tf.constant(value, kinds[type(value)])


def where(condition: tf.Tensor, if_true: Any, if_false: Any) -> tf.Tensor:
    """Choose entry by entry. Python floats are not rounded to float32."""
    choices = (c if tf.is_tensor(c) else constant(c) for c in (if_true, if_false))
    return tf.where(condition, *choices)


def clip(vector: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """Move a vector into a box. A NaN stays, which XLA's maximum does not promise."""
    return tf.where(vector < low, low, tf.where(vector > high, high, vector))


def repeat(
    go_on: Callable[[Any], tf.Tensor], body: Callable[[Any], Any], state: Any
) -> Any:
    """Replace `state` by `body(state)` while `go_on(state)` holds."""
    return packed_loop.while_loop(go_on, lambda s: (body(s),), (state,))[0]


def times(matrix: tf.Tensor, vector: tf.Tensor, transpose: bool = False) -> tf.Tensor:
    """Return Av, or Aᵀv."""
    return tf.linalg.matvec(matrix, vector, transpose_a=transpose)


def column_norms(matrix: tf.Tensor) -> tf.Tensor:
    """Return the Euclidean length of each column."""
    return tf.sqrt(tf.reduce_sum(matrix * matrix, 0))


def gram(matrix: tf.Tensor, of_rows: bool = False, add_to: Any = None) -> tf.Tensor:
    """Return AᵀA, or AAᵀ, plus `add_to`."""
    product = tf.matmul(matrix, matrix, transpose_a=not of_rows, transpose_b=of_rows)
    return product if add_to is None else add_to + product


symmetric_times = times


def cholesky(symmetric: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    """Factorise with `shift` added to the diagonal. Failure leaves a NaN."""
    shifted = tf.linalg.set_diag(symmetric, diagonal(symmetric) + shift)
    return tf.linalg.cholesky(shifted)


def triangle(matrix: tf.Tensor) -> tf.Tensor:
    """Return the R of A = QR, for an A with at least as many rows as columns."""
    if _internals.in_xla() or not devices.has_gpu():
        return tf.linalg.qr(matrix)[1]
    # TensorFlow's GPU kernel would copy A to the host. These are Householder's steps.
    rows, columns = tf.range(tensors.count(matrix.shape[0])), matrix.shape[1]

    def reflect(index: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        column = where(rows < index, 0.0, tf.gather(matrix, index, axis=1))
        length = tf.sqrt(total(column * column))
        normal = column + where(rows == index, where(column < 0, -length, length), 0.0)
        shares = tf.math.divide_no_nan(2 * normal, total(normal * normal))
        along = times(matrix, normal, transpose=True)
        return index + 1, matrix - shares[:, None] * along[None]

    start = tensors.count(0), matrix
    reflected = tf.while_loop(lambda index, _: index < columns, reflect, start)[1]
    return tf.linalg.band_part(reflected[:columns], 0, -1)


def cholesky_by_qr(upper: tf.Tensor, roots: tf.Tensor) -> tf.Tensor:
    """Return an L with LLᵀ = RᵀR + diag(roots²), without forming that product."""
    return tf.transpose(triangle(tf.concat([upper, tf.linalg.diag(roots)], 0)))


def cholesky_solve(factor: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
    """Solve LLᵀx = v."""
    return tf.linalg.cholesky_solve(factor, vector[:, None])[:, 0]


def damped_qr(matrix: tf.Tensor, root: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Factorise A above root·I as QR. Return (R⁻¹, the top of Q transposed).

    This is Gram-Schmidt, with each column orthogonalised twice; XLA's own QR is
    far slower on few columns. The bottom of Q is root·R⁻¹.
    """
    rows, columns = matrix.shape
    identity = tf.eye(columns, dtype=tf.float64)
    stacked = tf.concat([tf.transpose(matrix), root * identity], 1)

    def add_column(index: tf.Tensor, q: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        column = tf.gather(stacked, index)
        for _ in range(2):
            column -= times(q, times(q, column), transpose=True)
        column /= tf.sqrt(tf.reduce_sum(column * column))
        return index + 1, tensors.with_row(q, index, column)

    start = tensors.count(0), tf.zeros_like(stacked)
    q = tf.while_loop(lambda index, _: index < columns, add_column, start)[1]
    return tf.transpose(q[:, rows:]) / root, q[:, :rows]
