"""Products and factorisations of float64 matrices, by SciPy or by TensorFlow.

On a CPU, TensorFlow's kernels take several times as long as SciPy's. On any other
device the matrices stay there. Vectors are NumPy arrays in both cases.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol, TypeAlias, cast

import numpy as np
import tensorflow as tf
from scipy.linalg import blas, lapack

from tf_optim_extras.gauss_newton import layer_factors
from tf_optim_extras.gauss_newton.layer_factors import LayerFactors, Piece
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.programs import Program
from tf_optim_extras.tensors import with_row, without

Matrix: TypeAlias = np.ndarray | tf.Tensor
#: The inputs and the signals of each use of a layer. See `layer_factors`.
Uses: TypeAlias = Sequence[tuple[Matrix, Matrix]]

# Products of this many rows at a time are combined while they are in the cache.
_TILE = 256


class Algebra(Protocol):
    """What the linear systems are written in."""

    def matrix(self, values: Matrix) -> Matrix:
        """Take over a program's output, or an array."""

    def joined(self, pieces: Sequence[Piece]) -> Matrix:
        """Multiply out a program's pieces of J, and put them side by side."""

    def product(self, left: Matrix, right: Matrix, transpose: bool = False) -> Matrix:
        """Return AB, or AᵀB."""

    def row_products(self, left: Matrix, right: Matrix) -> np.ndarray:
        """Return the inner product of each row of A with that of B."""

    def times(
        self, matrix: Matrix, vector: np.ndarray, transpose: bool = False
    ) -> np.ndarray:
        """Return Av, or Aᵀv."""

    def column_norms(self, matrix: Matrix) -> np.ndarray:
        """Return the Euclidean length of each column."""

    def gram(
        self, matrix: Matrix, of_rows: bool = False, add_to: Matrix | None = None
    ) -> Matrix:
        """Return AᵀA or AAᵀ, plus `add_to`, which is used up. One triangle counts."""

    def gram_of_layers(self, layers: Sequence[Uses], add_to: Matrix) -> Matrix:
        """Add JJᵀ = Σ (AAᵀ) ∘ (DDᵀ), over layers and pairs of uses, as `gram` does."""

    def diagonal(self, symmetric: Matrix) -> np.ndarray:
        """Return the diagonal of a result of `gram`."""

    def symmetric_times(self, symmetric: Matrix, vector: np.ndarray) -> np.ndarray:
        """Multiply a vector by a result of `gram`."""

    def cholesky(self, symmetric: Matrix, shift: np.ndarray | float) -> Matrix:
        """Factorise with `shift` added to the diagonal. Failure leaves a NaN."""

    def triangle(self, matrix: Matrix) -> Matrix:
        """Return the R of A = QR, for an A with at least as many rows as columns."""

    def cholesky_by_qr(self, upper: Matrix, roots: np.ndarray) -> Matrix:
        """Return an L with LLᵀ = RᵀR + diag(roots²), without forming that product."""

    def cholesky_solve(self, factor: Matrix, vector: np.ndarray) -> np.ndarray:
        """Solve LLᵀx = v."""

    def damped_qr(self, matrix: Matrix, root: float) -> tuple[Matrix, Matrix]:
        """Factorise A above root·I as QR. Return (R⁻¹, the top of Q transposed)."""


def algebra_for(variable: tf.Variable) -> Algebra:
    """Return the algebra for weights on this variable's device."""
    return SciPyAlgebra() if "CPU" in variable.device else TensorFlowAlgebra()


class SciPyAlgebra:
    """Products go to SciPy's BLAS alone, since the idle threads of NumPy's take cores.

    A row-major matrix is passed as its transpose, which BLAS reads without a copy.
    """

    def matrix(self, values: Matrix) -> np.ndarray:
        # This reads a tensor's own memory, which `numpy()` would copy.
        return np.ascontiguousarray(memoryview(cast(tf.Tensor, values)))

    def joined(self, pieces: Sequence[Piece]) -> np.ndarray:
        if len(pieces) == 1 and not isinstance(pieces[0], LayerFactors):
            return self.matrix(pieces[0])
        edges = np.cumsum(list(map(layer_factors.width_of, pieces)))
        rows = tf.nest.flatten(pieces)[0].shape[0]
        whole = np.empty((rows, edges[-1]))
        for piece, place in zip(pieces, np.split(whole, edges[:-1], 1), strict=True):
            if isinstance(piece, LayerFactors):
                inputs, signals = map(self.matrix, piece)
                by_row = place.reshape(rows, inputs.shape[2], signals.shape[2])
                if inputs.shape[1] == 1:  # NumPy has no quick product for one term.
                    np.einsum("ri,ro->rio", inputs[:, 0], signals[:, 0], out=by_row)
                else:
                    np.matmul(inputs.swapaxes(1, 2), signals, out=by_row)
            else:
                place[:] = self.matrix(piece)
        return whole

    def product(self, left: Matrix, right: Matrix, transpose: bool = False) -> Matrix:
        return blas.dgemm(1.0, right.T, left.T, trans_b=transpose).T

    def row_products(self, left: Matrix, right: Matrix) -> np.ndarray:
        return np.einsum("ij,ij->i", left, right)

    def times(
        self, matrix: Matrix, vector: np.ndarray, transpose: bool = False
    ) -> np.ndarray:
        return blas.dgemv(1.0, matrix.T, vector, trans=not transpose)

    def column_norms(self, matrix: Matrix) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))

    def gram(
        self, matrix: Matrix, of_rows: bool = False, add_to: Matrix | None = None
    ) -> Matrix:
        more = {} if add_to is None else {"beta": 1.0, "c": add_to, "overwrite_c": True}
        return blas.dsyrk(1.0, matrix.T, trans=of_rows, lower=True, **more)

    def gram_of_layers(self, layers: Sequence[Uses], add_to: Matrix) -> Matrix:
        for start in range(0, len(add_to), _TILE):
            below, own = slice(start, None), slice(start, start + _TILE)
            tile = add_to[below, own]
            for uses in layers:
                for one, other in itertools.product(uses, uses):
                    inputs, signals = (
                        blas.dgemm(1.0, left[below].T, right[own].T, trans_a=True)
                        for left, right in zip(one, other, strict=True)
                    )
                    inputs *= signals
                    tile += inputs
        return add_to

    def diagonal(self, symmetric: Matrix) -> np.ndarray:
        return symmetric.diagonal()

    def symmetric_times(self, symmetric: Matrix, vector: np.ndarray) -> np.ndarray:
        return blas.dsymv(1.0, symmetric, vector, lower=True)

    def cholesky(self, symmetric: Matrix, shift: np.ndarray | float) -> Matrix:
        shifted = np.array(symmetric, order="F")
        shifted[np.diag_indices_from(shifted)] += shift
        factor, failed = lapack.dpotrf(
            shifted, lower=True, clean=False, overwrite_a=True
        )
        if failed:
            factor[0, 0] = np.nan
        return factor

    def triangle(self, matrix: Matrix) -> Matrix:
        columns = matrix.shape[1]
        return np.triu(lapack.dgeqrt(min(96, columns), matrix)[0][:columns])

    def cholesky_by_qr(self, upper: Matrix, roots: np.ndarray) -> Matrix:
        size = len(upper)
        joined = lapack.dtpqrt(size, min(32, size), upper, np.diag(roots).T)[0]
        return np.asfortranarray(joined.T)

    def cholesky_solve(self, factor: Matrix, vector: np.ndarray) -> np.ndarray:
        return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=1), lower=1, trans=1)

    def damped_qr(self, matrix: Matrix, root: float) -> tuple[Matrix, Matrix]:
        rows, columns = matrix.shape
        stacked = np.empty((rows + columns, columns), order="F")
        stacked[:rows], stacked[rows:] = matrix, root * np.eye(columns)
        packed, factors = lapack.dgeqrf(stacked, overwrite_a=True)[:2]
        inverse = np.triu(lapack.dtrtri(packed[:columns])[0])
        q = lapack.dorgqr(packed, factors, overwrite_a=True)[0]
        return np.ascontiguousarray(inverse), np.ascontiguousarray(q[:rows].T)


class TensorFlowAlgebra:
    """Only ops with GPU kernels, which keep no matrix in host memory."""

    def matrix(self, values: Matrix) -> tf.Tensor:
        return tf.convert_to_tensor(values)

    def joined(self, pieces: Sequence[Piece]) -> tf.Tensor:
        return layer_factors.as_matrix(pieces)

    def product(self, left: Matrix, right: Matrix, transpose: bool = False) -> Matrix:
        return tf.matmul(left, right, transpose_a=transpose)

    def row_products(self, left: Matrix, right: Matrix) -> np.ndarray:
        return tf.reduce_sum(left * right, 1).numpy()

    def times(
        self, matrix: Matrix, vector: np.ndarray, transpose: bool = False
    ) -> np.ndarray:
        return tf.linalg.matvec(matrix, vector, transpose_a=transpose).numpy()

    def column_norms(self, matrix: Matrix) -> np.ndarray:
        return tf.sqrt(tf.reduce_sum(matrix * matrix, 0)).numpy()

    def gram(
        self, matrix: Matrix, of_rows: bool = False, add_to: Matrix | None = None
    ) -> Matrix:
        product = tf.matmul(
            matrix, matrix, transpose_a=not of_rows, transpose_b=of_rows
        )
        return product if add_to is None else add_to + product

    def gram_of_layers(self, layers: Sequence[Uses], add_to: Matrix) -> Matrix:
        for uses in layers:
            for one, other in itertools.product(uses, uses):
                inputs, signals = (
                    tf.matmul(left, right, transpose_b=True)
                    for left, right in zip(one, other, strict=True)
                )
                add_to += inputs * signals
        return add_to

    def diagonal(self, symmetric: Matrix) -> np.ndarray:
        return tf.linalg.diag_part(symmetric).numpy()

    def symmetric_times(self, symmetric: Matrix, vector: np.ndarray) -> np.ndarray:
        return self.times(symmetric, vector)

    def cholesky(self, symmetric: Matrix, shift: np.ndarray | float) -> Matrix:
        diagonal = tf.linalg.diag_part(symmetric) + shift
        return tf.linalg.cholesky(tf.linalg.set_diag(symmetric, diagonal))

    def triangle(self, matrix: Matrix) -> Matrix:
        return Program(_householder, [matrix])()

    def cholesky_by_qr(self, upper: Matrix, roots: np.ndarray) -> Matrix:
        return tf.transpose(self.triangle(tf.concat([upper, tf.linalg.diag(roots)], 0)))

    def cholesky_solve(self, factor: Matrix, vector: np.ndarray) -> np.ndarray:
        return tf.linalg.cholesky_solve(factor, vector[:, None]).numpy()[:, 0]

    def damped_qr(self, matrix: Matrix, root: float) -> tuple[Matrix, Matrix]:
        return Program(_gram_schmidt, [matrix, float(root)])()


def _householder(matrix: tf.Tensor) -> tf.Tensor:
    """Return R. TensorFlow's own GPU kernel would copy A to the host."""
    rows, columns, zero = tf.range(count(matrix.shape[0])), matrix.shape[1], scalar(0.0)

    def reflect(index: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        column = without(rows < index, tf.gather(matrix, index, axis=1))
        length = tf.sqrt(tf.reduce_sum(column * column))
        normal = column + tf.where(
            rows == index, tf.where(column < 0, -length, length), zero
        )
        shares = tf.math.divide_no_nan(2 * normal, tf.reduce_sum(normal * normal))
        along = tf.linalg.matvec(matrix, normal, transpose_a=True)
        return index + 1, matrix - shares[:, None] * along[None]

    reflected = tf.while_loop(
        lambda index, _: index < columns, reflect, (count(0), matrix)
    )[1]
    return tf.linalg.band_part(reflected[:columns], 0, -1)


def _gram_schmidt(matrix: tf.Tensor, root: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Orthogonalise each column twice. The bottom of Q is then root·R⁻¹."""
    rows, columns = matrix.shape
    stacked = tf.concat(
        [tf.transpose(matrix), root * tf.eye(columns, dtype=tf.float64)], 1
    )

    def add_column(index: tf.Tensor, q: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        column = tf.gather(stacked, index)
        for _ in range(2):
            column -= tf.linalg.matvec(q, tf.linalg.matvec(q, column), transpose_a=True)
        column /= tf.sqrt(tf.reduce_sum(column * column))
        return index + 1, with_row(q, index, column)

    start = count(0), tf.zeros_like(stacked)
    q = tf.while_loop(lambda index, _: index < columns, add_column, start)[1]
    return tf.transpose(q[:, rows:]) / root, q[:, :rows]
