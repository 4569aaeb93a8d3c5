"""The Jacobian of a network's layers, read off the graph of one gradient.

Take a batch with one output for each row. The gradient of the outputs' sum by a kernel
is AᵀD, where A holds the layer's inputs and D the derivatives by its results. That
product sums over the rows. So row i of the Jacobian is its i-th term, the outer
product aᵢdᵢᵀ. Nested tapes, shared layers and sequences *use* a kernel several times
for each row, and the products of the uses add up.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Gradient
from tf_optim_extras.operations import scalar


class LayerFactors(NamedTuple):
    """The columns of J for one kernel: row i is Σₖ inputs[i, k] ⊗ signals[i, k]."""

    inputs: tf.Tensor
    signals: tf.Tensor

    def columns(self) -> tf.Tensor:
        """Multiply them out."""
        products = tf.matmul(self.inputs, self.signals, transpose_a=True)
        return tf.reshape(products, [products.shape[0], -1])


#: Adjacent columns of J, as a matrix or as factors.
Piece: TypeAlias = tf.Tensor | np.ndarray | LayerFactors


def by_row(gradient: Gradient, rows: int) -> Piece | None:
    """Undo the sum over `rows` in a traced gradient, in float64.

    Returns None unless that sum is the last thing in the graph. The rows are taken to
    be the slowest axis of what is summed, so the result must be checked.
    """
    if not isinstance(gradient, tf.Tensor) or not gradient.shape.is_fully_defined():
        return None
    op = gradient.op
    if op.type in ("AddN", "AddV2"):
        return _added([by_row(term, rows) for term in op.inputs], gradient.shape)
    if op.type in ("Identity", "Cast", "Reshape"):
        return _in_shape(by_row(op.inputs[0], rows), gradient.shape)
    if op.type == "Transpose" and gradient.shape.rank == 2:
        inner = by_row(op.inputs[0], rows)
        return LayerFactors(*inner[::-1]) if isinstance(inner, LayerFactors) else None
    if op.type == "MatMul":
        return _factors(op, "transpose_a", "transpose_b", rows)
    if op.type not in ("Sum", "BiasAddGrad"):
        return None
    terms = op.inputs[0]
    if terms.op.type == "BatchMatMulV2" and _ends_in(terms.shape, gradient.shape):
        return _in_shape(_factors(terms.op, "adj_x", "adj_y", rows), gradient.shape)
    is_last = op.type == "Sum" or op.get_attr("data_format") == b"NHWC"
    if not (is_last and _ends_in(terms.shape, gradient.shape)):
        return None
    split = _split(terms, rows, gradient.shape.num_elements())
    return None if split is None else tf.reduce_sum(split, 1)


def _factors(op: tf.Operation, left: str, right: str, rows: int) -> Piece | None:
    """Return the two sides of a product. `left` and `right` name its attributes."""
    sides = []
    for side, is_summed_first in zip(
        op.inputs, (op.get_attr(left), not op.get_attr(right)), strict=True
    ):
        side = side if is_summed_first else tf.linalg.matrix_transpose(side)
        sides.append(_split(side, rows, side.shape[-1]))
    inputs, signals = sides
    if inputs is None or signals is None or inputs.shape[1] != signals.shape[1]:
        return None
    return LayerFactors(inputs, signals)


def _split(terms: tf.Tensor, rows: int, width: int | None) -> tf.Tensor | None:
    """Give the terms of a sum the shape (rows, uses, width), if they can have it."""
    size = terms.shape.num_elements()
    if not (size and width and terms.dtype.is_floating and terms.shape.rank):
        return None
    if terms.shape[0] % rows or size % (rows * width):
        return None
    return scalar(tf.reshape(terms, [rows, size // (rows * width), width]))


def _ends_in(terms: tf.TensorShape, total: tf.TensorShape) -> bool:
    """Whether a sum from the one shape to the other runs over the first axes alone."""
    if not terms.is_fully_defined():
        return False
    whole, kept = _squeezed(terms), _squeezed(total)
    return whole[len(whole) - len(kept) :] == kept


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _in_shape(piece: Piece | None, shape: tf.TensorShape) -> Piece | None:
    """Keep factors only if they are those of a matrix of this shape."""
    if not isinstance(piece, LayerFactors):
        return piece
    own = piece.inputs.shape[2], piece.signals.shape[2]
    return piece if tuple(shape) == own else piece.columns()


def _added(terms: list[Piece | None], shape: tf.TensorShape) -> Piece | None:
    pieces = [term for term in terms if term is not None]
    if [width_of(piece) for piece in pieces] != [shape.num_elements()] * len(terms):
        return None
    if all(isinstance(piece, LayerFactors) for piece in pieces):
        return LayerFactors(*(tf.concat(s, 1) for s in zip(*pieces, strict=True)))
    return tf.add_n(list(map(as_columns, pieces)))


def width_of(piece: Piece) -> int:
    """Return the number of columns of J that it stands for."""
    sides = piece if isinstance(piece, LayerFactors) else [piece]
    return math.prod(side.shape[-1] for side in sides)


def as_columns(piece: Piece) -> tf.Tensor:
    """Return it as a matrix."""
    return piece.columns() if isinstance(piece, LayerFactors) else piece


def as_matrix(pieces: Sequence[Piece]) -> tf.Tensor:
    """Return J itself."""
    return tf.concat(list(map(as_columns, pieces)), 1)


def weighted(piece: Piece, weights: tf.Tensor) -> Piece:
    """Multiply each row by its weight."""
    if isinstance(piece, LayerFactors):
        return piece._replace(signals=piece.signals * weights[:, None, None])
    return piece * weights[:, None]


def column_sums(piece: Piece) -> tf.Tensor:
    """Add up the rows."""
    if isinstance(piece, LayerFactors):
        inputs, signals = (tf.reshape(s, [-1, s.shape[2]]) for s in piece)
        return tf.reshape(tf.matmul(inputs, signals, transpose_a=True), [-1])
    return tf.reduce_sum(piece, 0)


def stacked(pieces: Sequence[Piece]) -> Piece:
    """Put the rows of several pieces, of the same columns, below each other."""
    if len(pieces) == 1:
        return pieces[0]
    if not all(isinstance(piece, LayerFactors) for piece in pieces):
        return tf.concat(list(map(as_columns, pieces)), 0)
    uses = max(piece[0].shape[1] for piece in pieces)

    def padded(side: tf.Tensor) -> tf.Tensor:
        return tf.pad(side, [[0, 0], [0, uses - side.shape[1]], [0, 0]])

    sides = zip(*pieces, strict=True)
    return LayerFactors(*(tf.concat(list(map(padded, side)), 0) for side in sides))


def unflattened(tensors: Sequence[tf.Tensor]) -> list[Piece]:
    """Undo `tf.nest.flatten`, which a program's outputs need."""
    rest = iter(tensors)
    return [LayerFactors(t, next(rest)) if t.shape.rank == 3 else t for t in rest]
