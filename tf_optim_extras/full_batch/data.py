"""What `model.fit` takes as data, read into tensors."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

# A source of unknown length counts as endless beyond either of these.
_MOST_BATCHES = 50_000
_MOST_BYTES = 2**32


class Data(NamedTuple):
    """Nests of tensors with equally many rows. Absent parts are None."""

    x: Any
    y: Any
    sample_weight: Any

    @property
    def rows(self) -> int:
        """The number of samples."""
        return int(_tensors(self)[0].shape[0])

    def map(self, function: Any) -> "Data":
        """Apply `function` to each tensor."""
        return tf.nest.map_structure(lambda t: t if t is None else function(t), self)

    def cut(self, start: int, stop: int) -> "Data":
        """Return a range of rows."""
        return self.map(lambda tensor: _cut(tensor, start, stop))

    def batches(self, size: int) -> Iterator["Data"]:
        """Yield all rows in order, `size` at a time."""
        return (self.cut(start, start + size) for start in range(0, self.rows, size))

    @property
    def is_dense(self) -> bool:
        """Whether there are no sparse or ragged tensors."""
        return all(isinstance(tensor, tf.Tensor) for tensor in _tensors(self))


def load(x: Any, y: Any, sample_weight: Any, argument: str) -> Data:
    """Read arrays or a finite source of batches. `argument` names them in errors."""
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{argument}` is a distributed dataset. Pass the whole data on every "
            "worker: `fit_full_batch` shards it."
        )
    if not isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        data = _convert((x, y, sample_weight), argument)
    elif y is not None or sample_weight is not None:
        raise ValueError(
            f"`{argument}` is a dataset, so `y` and `sample_weight` must be None. Let "
            "the dataset yield `(x, y)` or `(x, y, sample_weight)`."
        )
    else:
        data = _join(_read(x, argument), argument)
    if data.rows == 0:
        raise ValueError(f"`{argument}` is empty. It needs at least one row.")
    return data


def _read(source: Any, argument: str) -> list[Data]:
    endless = ValueError(
        f"`{argument}` is endless, or too long to tell, but a full batch needs an end. "
        "Remove `.repeat()`, use `.take(n)`, or declare the length with "
        "`tf.data.experimental.assert_cardinality`."
    )
    batches: Iterable[Any] = source
    known = False
    if isinstance(source, tf.data.Dataset):
        if source.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise endless
        known = bool(source.cardinality() >= 0)
    elif isinstance(source, keras.utils.PyDataset):
        if source.num_batches is None:
            raise endless
        batches, known = (source[i] for i in range(source.num_batches)), True
    read, size = [], 0
    for batch in batches:
        read.append(batch)
        if not known:
            size += sum(np.asarray(t).nbytes for t in _tensors(batch) if _is_array(t))
            if len(read) > _MOST_BATCHES or size > _MOST_BYTES:
                raise endless
    if not read:
        raise ValueError(f"`{argument}` is empty. It needs at least one batch.")
    return [_convert(keras.utils.unpack_x_y_sample_weight(b), argument) for b in read]


def _join(batches: list[Data], argument: str) -> Data:
    def join(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts))
        for before, after in itertools.pairwise(parts):
            if not before.shape[1:].is_compatible_with(after.shape[1:]):
                raise ValueError(
                    f"The batches of `{argument}` have the shapes {before.shape} and "
                    f"{after.shape}, and cannot form one. Pad them to one length."
                )
        return tf.concat(parts, 0)

    return tf.nest.map_structure(join, *batches)


def _convert(parts: tuple[Any, Any, Any], argument: str) -> Data:
    data = Data(*map(_convert_nest, parts))
    if data.x is None:
        raise ValueError(f"`{argument}` holds no inputs. Received: None")
    if any(tensor.shape.rank == 0 for tensor in _tensors(data)):
        raise ValueError(
            f"`{argument}` and its targets need a first axis of rows, but hold a "
            "scalar. If it is a dataset, batch it: `dataset.batch(256)`."
        )
    lengths = {
        name: [int(tensor.shape[0]) for tensor in _tensors(part)]
        for name, part in data._asdict().items()
        if part is not None
    }
    if len(set(itertools.chain(*lengths.values()))) > 1:
        raise ValueError(
            f"`{argument}` and its targets and weights must have equally many rows. "
            f"Received rows: {lengths}"
        )
    return data


def _convert_nest(part: Any) -> Any:
    if part is None:
        return None
    if isinstance(part, Mapping):
        return {key: _convert_nest(value) for key, value in part.items()}
    if isinstance(part, list | tuple) and not _holds_only_numbers(part):
        return [_convert_nest(item) for item in part]
    if hasattr(part, "tocoo"):  # A SciPy sparse matrix.
        coo = part.tocoo()
        indices = np.stack([coo.row, coo.col], 1).astype("int64")
        part = tf.sparse.reorder(tf.SparseTensor(indices, coo.data, coo.shape))
    elif hasattr(part, "to_numpy"):  # pandas. As in `fit`, a series is one column.
        frame = part.to_frame() if part.ndim == 1 else part
        numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)
        mixed = numeric and len(set(frame.dtypes)) > 1
        part = frame.to_numpy(keras.config.floatx() if mixed else None)
    if not isinstance(part, tf.SparseTensor | tf.RaggedTensor):
        part = tf.convert_to_tensor(part if tf.is_tensor(part) else np.asarray(part))
    return tf.cast(part, keras.config.floatx()) if part.dtype.is_floating else part


def _holds_only_numbers(items: Any) -> bool:
    """Whether a list is an array written out, and not a list of arrays."""
    while isinstance(items, list | tuple) and items:
        items = items[0]
    return isinstance(items, numbers.Number | str | list | tuple)


def _is_array(value: Any) -> bool:
    return isinstance(value, tf.Tensor | np.ndarray)


def _tensors(nest: Any) -> list[Any]:
    return [tensor for tensor in tf.nest.flatten(nest) if tensor is not None]


def _cut(tensor: Any, start: int, stop: int) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        rest = list(tensor.shape[1:])
        return tf.sparse.slice(tensor, [start] + [0] * len(rest), [stop - start, *rest])
    return tensor[start:stop]
