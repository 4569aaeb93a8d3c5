"""Mistakes with data that TensorFlow lets pass. They are read off the loss's graph."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_optim_extras import casts
from tf_optim_extras._types import Concrete
from tf_optim_extras.problem.arguments import Arguments
from tf_optim_extras.problem.graphs import Op

_BINARY = {"Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "SquaredDifference"}
_BINARY |= {"Pow", "Xlogy", "Maximum", "Minimum"}
_ELEMENTWISE = _BINARY | {"Square", "Sqrt", "Abs", "Neg", "Exp", "Log", "Log1p", "Cast"}
_ELEMENTWISE |= {
    "Sin",
    "Cos",
    "Tanh",
    "Cosh",
    "Sigmoid",
    "Softplus",
    "SelectV2",
    "AddN",
}
_RESHAPES = {"Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose"}
_JOINS = {"ConcatV2", "Pack"}
_REDUCTIONS = {"Sum", "Mean", "Max", "L2Loss", "EuclideanNorm"}
_ENTRY_BY_ENTRY = _ELEMENTWISE | _RESHAPES | _JOINS | _REDUCTIONS


def size_of(tensor: tf.Tensor) -> int:
    """Return the number of entries, or 0 if that is unknown."""
    return tensor.shape.num_elements() or 0


def _column_and_vector(op: tf.Operation) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Return the operands if `op` broadcasts (n, 1) against (n,)."""
    if op.type in _BINARY:
        for column, vector in itertools.permutations(op.inputs):
            n = size_of(vector)
            if n > 1 and vector.shape == [n] and column.shape == [n, 1]:
                return column, vector
    return None


def may_broadcast(traced: Concrete) -> bool:
    """Whether `refuse_squares` has anything to look at."""
    return any(map(_column_and_vector, traced.graph.get_operations()))


def has_broadcast(ops: Sequence[Op]) -> bool:
    """The same, for the ops of an eager call."""
    pairs = (sorted(op.inputs, key=len) for op in ops if op.kind in _BINARY)
    return any(len(a) == 1 and a[0] > 1 and b == (*a, 1) for a, b in pairs)


def refuse_squares(
    graph: tf.Graph, outputs: Sequence[tf.Tensor], are_residuals: bool
) -> None:
    """Raise if a column and a vector make a square that goes into the loss as it is.

    A square is meant if it meets other data of its size, or an op such as a matrix
    product, or if the function has itself made the column from the vector's data. In
    a loss, which may well add up pairs, any column that the function made is meant.
    """
    sources: dict[str, frozenset[tuple[str, int]]] = {}
    squares: dict[str, int] = {}

    def data(tensor: tf.Tensor, least: int) -> set[str]:
        return {name for name, size in sources[tensor.name] if size >= least}

    for op in graph.get_operations():
        found = frozenset().union(*(sources[tensor.name] for tensor in op.inputs))
        for tensor in op.outputs:
            is_source = _holds_data(op)
            sources[tensor.name] = (
                frozenset([(_origin(op), size_of(tensor))]) if is_source else found
            )
        if pair := _column_and_vector(op):
            column, vector = pair
            n, made = size_of(vector), list(_made_columns(column))
            own = set().union(*(data(tensor, n) for tensor in made))
            if not made or (are_residuals and not data(vector, n) <= own):
                squares[op.outputs[0].name] = n
        elif op.type in _ENTRY_BY_ENTRY and op.outputs:
            for square in (tensor for tensor in op.inputs if tensor.name in squares):
                n, size = squares[square.name], size_of(square)
                others = (t for t in op.inputs if t.name not in squares)
                meets = size > 1 and any(data(t, size) for t in others)
                if op.type not in _ELEMENTWISE or not meets:
                    squares[op.outputs[0].name] = n
    for output in outputs:
        if n := squares.get(output.name, 0):
            raise _square_error(n)


def refuse_square_blocks(
    blocks: Sequence[tf.Tensor], data: Sequence[tf.Tensor]
) -> None:
    """Do the same by shapes alone, for residuals whose graph cannot be read."""
    shapes = [tensor.shape for tensor in data if isinstance(tensor, tf.Tensor)]
    for block in blocks:
        n = block.shape[0] if block.shape.rank == 2 else 0
        if n and n > 1 and block.shape == [n, n] and [n] in shapes:
            sizes = [s.num_elements() for s in shapes if s.rank and s[0] == n]
            if len(sizes) > 1 and n * n not in sizes:
                raise _square_error(n)


def _square_error(n: int) -> ValueError:
    return ValueError(
        f"The function combines a column of shape ({n}, 1) with a vector of shape "
        f"({n},), which gives all {n} × {n} pairs of their rows. Give the two one "
        "shape, as with `vector[:, None]` or `column[:, 0]`. If you mean all pairs, "
        "write `vector[None, :]`."
    )


def _holds_data(op: tf.Operation) -> bool:
    if op.type == "Const":  # One number repeated is stored once.
        return bool(op.get_attr("value").tensor_content)
    return op.type in ("Placeholder", "ReadVariableOp")


def _origin(op: tf.Operation) -> str:
    """Return one name for all reads of a variable, and all copies of an array."""
    if op.type == "Const":
        return str(hash(op.get_attr("value").tensor_content))
    return op.inputs[0].name if op.inputs else op.name


def _made_columns(column: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yield the tensors behind `column` to which the function has added an axis."""
    pending, seen = [column], set()
    while pending:
        op = pending.pop().op
        if op.name in seen:
            continue
        seen.add(op.name)
        adds_axis = op.type == "StridedSlice" and op.get_attr("new_axis_mask")
        if adds_axis or (op.type in _RESHAPES and op.inputs[0].shape.rank == 1):
            yield op.outputs[0]
        elif op.type in _ELEMENTWISE | _RESHAPES:
            pending += [tensor for tensor in op.inputs if tensor.shape == column.shape]


def is_rounded(placeholder: tf.Tensor) -> bool:
    """Whether data go to float32 before any arithmetic, as in a Keras layer."""
    pending = [placeholder]
    while pending:
        tensor = pending.pop()
        for op in tensor.consumers():
            if op.type == "Cast" and op.outputs[0].dtype == tf.float32:
                return True
            takes_rows = op.type == "StridedSlice" and (
                op.outputs[0].shape[1:] == tensor.shape[1:]
                or size_of(op.outputs[0]) == size_of(tensor)
            )
            if takes_rows or op.type in _RESHAPES | _JOINS:
                pending.append(op.outputs[0])
    return False


def fragile(arguments: Arguments) -> dict[int, casts.LossyCastError]:
    """Return the places of the fed tensors that float32 would destroy, with errors."""
    found = {}
    for place, tensor in enumerate(arguments.tensors):
        is_wide = isinstance(tensor, tf.Tensor) and tensor.dtype != tf.float32
        if is_wide and (harm := casts.harm_of_float32(tensor)):
            found[place] = casts.refusal(arguments.names[place], harm)
    return found


def first_missing(arguments: Arguments, traced: Concrete | None) -> str:
    """Say where the data that the loss uses are not finite, or return no words."""
    tensors = arguments.tensors
    used = [True] * len(tensors)
    if traced is not None and all(isinstance(t, tf.Tensor) for t in tensors):
        used = [bool(t.consumers()) for t in traced.inputs[1 : 1 + len(tensors)]]
    sentences = []
    for name, tensor in itertools.compress(
        zip(arguments.names, tensors, strict=True), used
    ):
        if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating:
            values = np.atleast_1d(tensor)
            if len(bad := np.argwhere(~np.isfinite(values))):
                rows = np.unique(bad[:, 0])
                where = f" in row {rows[0]}" * bool(tensor.shape.rank)
                more = f" and {len(rows) - 1:,} more" * (len(rows) > 1)
                value = values[tuple(bad[0])]
                sentences.append(f"`{name}` has {value}{where}{more}.")
    return " ".join(sentences[:3])
