"""The array functions of `on_device`, for NumPy arrays.

Matrix products go to SciPy's BLAS alone. NumPy has a BLAS of its own, whose idle
threads would take the cores from SciPy's. A row-major matrix is passed as its
transpose, which BLAS reads without a copy.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl
from scipy.linalg import blas, lapack, qr

Array = Any

clip, isfinite, log, exp = np.clip, np.isfinite, np.log, np.exp
maximum, minimum, sqrt, where = np.maximum, np.minimum, np.sqrt, np.where
any_of, largest, total = np.any, np.max, np.sum
concatenate, zeros = np.concatenate, np.zeros

# Multiplications from which BLAS may use its threads. They spin for a while after
# each call, which slows TensorFlow by more than they gain on anything smaller.
_WORTH_THREADS = 3e8


@functools.cache
def _libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@contextlib.contextmanager
def _threads_for(multiplications: float) -> Iterator[None]:
    small = multiplications < _WORTH_THREADS
    before = [(library, library.num_threads) for library in _libraries() if small]
    try:
        for library, _ in before:
            library.set_num_threads(1)
        yield
    finally:
        for library, threads in before:
            library.set_num_threads(threads)


def constant(value: Any) -> Array:
    """Return a Python number or boolean as a scalar of this module's kind."""
    return np.asarray(value)[()]


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Choose between two like structures."""
    return if_true if condition else if_false


def branch(
    condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """Call one of two functions."""
    return if_true() if condition else if_false()


def repeat(
    go_on: Callable[[Any], Array], body: Callable[[Any], Any], state: Any
) -> Any:
    """Replace `state` by `body(state)` while `go_on(state)` holds."""
    while go_on(state):
        state = body(state)
    return state


def times(matrix: Array, vector: Array, transpose: bool = False) -> Array:
    """Return Av, or Aᵀv."""
    with _threads_for(matrix.size):
        return blas.dgemv(1.0, matrix.T, vector, trans=not transpose)


def column_norms(matrix: Array) -> Array:
    """Return the Euclidean length of each column."""
    return np.sqrt(np.einsum("ij,ij->j", matrix, matrix))


def gram(matrix: Array, of_rows: bool = False, add_to: Array = None) -> Array:
    """Return AᵀA, or AAᵀ. One triangle is filled, and `add_to` is overwritten."""
    more = {} if add_to is None else {"beta": 1.0, "c": add_to, "overwrite_c": True}
    with _threads_for(matrix.size * matrix.shape[not of_rows] / 2):
        return blas.dsyrk(1.0, matrix.T, trans=of_rows, lower=True, **more)


def diagonal(symmetric: Array) -> Array:
    """Return the diagonal of a result of `gram`."""
    return symmetric.diagonal()


def symmetric_times(symmetric: Array, vector: Array) -> Array:
    """Multiply a vector by a result of `gram`."""
    with _threads_for(symmetric.size):
        return blas.dsymv(1.0, symmetric, vector, lower=True)


def cholesky(symmetric: Array, shift: Array) -> Array:
    """Factorise with `shift` added to the diagonal. Failure leaves a NaN."""
    shifted = np.array(symmetric, order="F")
    shifted[np.diag_indices_from(shifted)] += shift
    with _threads_for(len(shifted) ** 3 / 6):
        factor, failed = lapack.dpotrf(
            shifted, lower=True, clean=False, overwrite_a=True
        )
    if failed:
        factor[0, 0] = np.nan
    return factor


def triangle(matrix: Array) -> Array:
    """Return the R of A = QR, for an A with at least as many rows as columns."""
    rows, columns = matrix.shape
    with _threads_for(rows * columns**2):
        return np.triu(lapack.dgeqrt(min(96, columns), matrix)[0][:columns])


def cholesky_by_qr(upper: Array, roots: Array) -> Array:
    """Return an L with LLᵀ = RᵀR + diag(roots²), without forming that product."""
    size = len(upper)
    with _threads_for(size**3 / 3):
        joined = lapack.dtpqrt(size, min(32, size), upper, np.diag(roots).T)[0]
    return np.asfortranarray(joined.T)


def cholesky_solve(factor: Array, vector: Array) -> Array:
    """Solve LLᵀx = v."""
    return blas.dtrsv(factor, blas.dtrsv(factor, vector, lower=1), lower=1, trans=1)


def damped_qr(matrix: Array, root: Array) -> tuple[Array, Array]:
    """Factorise A above root·I as QR. Return (R⁻¹, the top of Q transposed)."""
    rows, columns = matrix.shape
    stacked = np.empty((rows + columns, columns), order="F")
    stacked[:rows], stacked[rows:] = matrix, root * np.eye(columns)
    with _threads_for(2 * rows * columns**2):
        q, r = qr(stacked, overwrite_a=True, mode="economic", check_finite=False)
        inverse = lapack.dtrtri(r)[0]
    return np.ascontiguousarray(inverse), np.ascontiguousarray(q[:rows].T)
