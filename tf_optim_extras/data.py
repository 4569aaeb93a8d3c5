"""The one converter of the user's data into tensors."""

import contextlib
import copy
import decimal
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, casts
from tf_optim_extras._types import Nest

# A source of unknown length counts as endless beyond either of these.
_MOST_BATCHES = 50_000
_MOST_BYTES = 2**32


class Data(NamedTuple):
    """Nests of tensors. Absent parts are None."""

    x: Nest
    y: Nest
    sample_weight: Nest

    @property
    def rows(self) -> int:
        """The number of samples: the length of the longest tensor."""
        return max(_lengths(self), default=0)

    def map(self, function: Callable[[tf.Tensor], Nest]) -> "Data":
        """Apply `function` to each tensor."""
        return tf.nest.map_structure(lambda t: t if t is None else function(t), self)

    def cut(self, start: int, stop: int) -> "Data":
        """Return a range of rows."""
        if start == 0 and stop >= self.rows:
            return self
        return self.map(lambda tensor: _cut(tensor, start, stop))

    def take(self, rows: np.ndarray) -> "Data":
        """Return the rows with the given numbers. The data must be dense."""
        return self.map(lambda tensor: tf.gather(tensor, rows))

    def batches(self, size: int) -> Iterator["Data"]:
        """Yield all rows in order, `size` at a time."""
        return (self.cut(start, start + size) for start in range(0, self.rows, size))

    @property
    def is_dense(self) -> bool:
        """Whether there are no sparse or ragged tensors."""
        return all(isinstance(tensor, tf.Tensor) for tensor in _tensors(self))

    @property
    def is_even(self) -> bool:
        """Whether all tensors have equally many rows, so that they can be cut."""
        lengths = set(_lengths(self))
        return len(lengths) == 1 and all(t.shape.rank for t in _tensors(self))


def load(
    x: Nest, y: Nest, sample_weight: Nest, argument: str, steps: int | None = None
) -> Data:
    """Read arrays or a finite source of batches. `argument` names them in errors.

    As in `fit`, floating-point arrays take Keras's float type, and the batches
    of a source keep their own. With `steps`, only so many batches are read.
    """
    if isinstance(x, tf.distribute.DistributedDataset):
        raise TypeError(
            f"`{argument}` is a distributed dataset. Pass the whole data on every "
            "worker: `fit_full_batch` shards it."
        )
    if not _is_source(x):
        data = _convert((x, y, sample_weight), argument, cast=True)
        # Inputs may differ, as a DeepONet's do, if the targets go with one of them.
        if not set(_lengths(data[1:])) <= set(_lengths(data.x)):
            require_even(data, argument)
    elif y is not None or sample_weight is not None:
        raise ValueError(
            f"`{argument}` is a dataset, so `y` and `sample_weight` must be None. Let "
            "the dataset yield `(x, y)` or `(x, y, sample_weight)`."
        )
    else:
        data = _join(
            _read(x, argument) if steps is None else _first(x, steps, argument),
            argument,
        )
    if not _lengths(data.x):
        require_even(data, argument)
    if 0 in _lengths(data):
        raise ValueError(f"`{argument}` is empty. It needs at least one row.")
    return data


def require_even(data: Data, argument: str, purpose: str = "") -> None:
    """Raise unless the tensors have equally many rows."""
    if any(tensor.shape.rank == 0 for tensor in _tensors(data)):
        raise ValueError(
            f"`{argument}` and its targets need a first axis of rows{purpose}, but "
            "hold a scalar. If it is a dataset, batch it: `dataset.batch(256)`."
        )
    if not data.is_even:
        lengths = {k: _lengths(v) for k, v in data._asdict().items() if v is not None}
        raise ValueError(
            f"`{argument}` and its targets and weights must have equally many "
            f"rows{purpose}. Received rows: {lengths}"
        )


def hold_out(data: Data, fraction: float) -> tuple[Data, Data]:
    """Split off the last rows for validation, as `fit` does."""
    require_even(data, "x", " for `validation_split`")
    kept = math.floor(data.rows * (1.0 - fraction))
    if kept in (0, data.rows):
        raise ValueError(
            f"validation_split={fraction} leaves {kept} of {data.rows} rows for "
            "training, but both parts need at least one. Use more rows or another "
            "fraction."
        )
    return data.cut(0, kept), data.cut(kept, data.rows)


def with_class_weight(data: Data, class_weight: Mapping[int, float]) -> Data:
    """Weight each row by its class, as `fit` does. Classes not listed weigh 1."""
    if not isinstance(class_weight, Mapping) or not all(
        isinstance(label, numbers.Real | np.bool_) for label in class_weight
    ):
        raise TypeError(
            "`class_weight` must be a dict from class numbers to weights, such as "
            f"{{0: 1.0, 1: 5.0}}. Received: class_weight={class_weight!r}"
        )
    if data.sample_weight is not None:
        raise ValueError(
            "`class_weight` cannot be combined with sample weights. Multiply the "
            "class weights into them instead."
        )
    if not isinstance(data.y, tf.Tensor):
        raise ValueError(
            "`class_weight` needs one dense array of targets, but `y` is a "
            f"{type(data.y).__name__}. Use `sample_weight` instead."
        )
    labels = data.y.numpy()
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    labels = np.round(labels.astype("float64"))
    weights = np.ones(labels.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[labels == label] = _checks.real(f"class_weight[{label}]", weight)
    return data._replace(sample_weight=tf.constant(weights))


def has_mini_batches(x: Nest, batches: int | None) -> bool:
    """Whether what `fit` takes is known to come in batches of different rows."""
    if not isinstance(x, tf.data.Dataset):
        return (batches or 1) > 1
    # A source of unknown length may be one that can be read only once.
    if x.cardinality() in (0, 1, tf.data.UNKNOWN_CARDINALITY):
        return False
    first, second = (
        [np.sort(t, None) for t in _tensors(batch) if _is_array(t)]
        for batch in x.take(2)
    )
    return not all(map(np.array_equal, first, second))


def _is_source(x: Nest) -> bool:
    """Whether `x` yields batches, as datasets, generators and loaders do."""
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset):
        return True
    array = hasattr(x, "shape") or hasattr(x, "__array__")
    plain = isinstance(x, list | tuple | range | str | Mapping)
    return isinstance(x, Iterable) and not (array or plain)


def _read(source: Nest, argument: str) -> list[Data]:
    endless = ValueError(
        f"`{argument}` is endless, or too long to tell, but a full batch needs an end. "
        "Remove `.repeat()`, pass `steps_per_epoch`, or declare the length with "
        "`tf.data.experimental.assert_cardinality`."
    )
    known = False
    if isinstance(source, tf.data.Dataset):
        if source.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise endless
        known = bool(source.cardinality() >= 0)
    elif isinstance(source, keras.utils.PyDataset):
        if source.num_batches is None:
            raise endless
        known = True
    read, size = [], 0
    for batch in _batches_of(source):
        read.append(tf.nest.map_structure(_copied, batch))
        if not known:
            size += sum(np.asarray(t).nbytes for t in _tensors(batch) if _is_array(t))
            if len(read) > _MOST_BATCHES or size > _MOST_BYTES:
                raise endless
    if not read:
        raise ValueError(f"`{argument}` is empty. It needs at least one batch.")
    parts = map(keras.utils.unpack_x_y_sample_weight, read)
    return [_convert(part, argument, cast=False) for part in parts]


def _first(source: Nest, steps: int, argument: str) -> list[Data]:
    """Read some batches. One batch that is only repeated counts once."""
    batches = _read(itertools.islice(_batches_of(source), steps), argument)
    first = _tensors(batches[0])
    repeats = batches[0].is_dense and all(
        all(map(np.array_equal, first, _tensors(batch))) for batch in batches[1:]
    )
    return batches[:1] if repeats else batches


def _batches_of(source: Nest) -> Iterable[Nest]:
    if not isinstance(source, keras.utils.PyDataset):
        return source
    numbers = itertools.islice(itertools.count(), source.num_batches)
    return (source[i] for i in numbers)


def _copied(leaf: Nest) -> Nest:
    """A loader may refill one buffer, whose memory even a tensor can share."""
    if isinstance(leaf, tf.Tensor):
        return tf.raw_ops.DeepCopy(x=leaf)
    return leaf if tf.is_tensor(leaf) else copy.deepcopy(leaf)


def _join(batches: list[Data], argument: str) -> Data:
    def join(*parts: Nest) -> Nest:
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
        return tf.concat([tf.cast(part, parts[0].dtype) for part in parts], 0)

    if len(batches) == 1:
        return batches[0]
    for batch in batches:
        require_even(batch, argument, " in each of several batches")
    return tf.nest.map_structure(join, *batches)


def _convert(parts: tuple[Nest, Nest, Nest], argument: str, cast: bool) -> Data:
    def convert(array: Nest, name: str) -> tf.Tensor:
        plain = cast or not hasattr(array, "shape")
        return to_tensor(array, name, keras.config.floatx() if plain else None)

    return _each_array(convert, parts, argument)


def _each_array(
    function: Callable[[Nest, str], Nest], parts: tuple[Nest, Nest, Nest], argument: str
) -> Data:
    """Replace each array by `function(array, name)`. A list of numbers is one array."""
    if parts[0] is None:
        raise ValueError(f"`{argument}` holds no inputs. Received: None")

    def visit(part: Nest, name: str) -> Nest:
        if part is None:
            return None
        if isinstance(part, Mapping):
            return {key: visit(value, name) for key, value in part.items()}
        if hasattr(part, "_fields"):
            return type(part)(*(visit(item, name) for item in part))
        if isinstance(part, list | tuple) and not _holds_only_numbers(part):
            return tuple(visit(item, name) for item in part)
        return function(part, name)

    names = Data._fields if argument == "x" else [argument] * 3
    return Data(*map(visit, parts, names))


def sample(given: Data, count: int, seed: int) -> Data:
    """Read at most `count` rows, in a random order. No others are copied."""

    def indexable(array: Nest, name: str) -> Nest:
        if isinstance(array, tf.RaggedTensor):
            return array
        if hasattr(array, "tocsr"):  # A SciPy sparse matrix.
            return array.tocsr()
        if (
            isinstance(array, tf.SparseTensor)
            or not (rows := as_array(array, name)).ndim
        ):
            raise TypeError(
                f"`{name}` must hold arrays with one row per example. Pass any other "
                "data as a batched `tf.data.Dataset`. "
                f"Received: a {type(array).__name__}"
            )
        return rows

    def take(array: Nest, name: str) -> tf.Tensor:
        if isinstance(array, tf.RaggedTensor):
            return tf.gather(array, chosen)
        return to_tensor(array[chosen], name, keras.config.floatx())

    arrays = _each_array(indexable, given, "x")
    sizes = {array.shape[0] for array in _tensors(arrays)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "`x`, `y` and `sample_weight` must all have the same number of rows, and "
            f"at least one. Received: arrays with {sorted(sizes)} rows"
        )
    chosen = np.random.default_rng(seed).permutation(sizes.pop())[:count]
    return _each_array(take, arrays, "x")


def _without_pandas(part: Nest) -> Nest:
    """Return a frame or series as an array. As in `fit`, a series is one column."""
    if not hasattr(part, "iloc"):
        return part
    frame = part.to_frame() if part.ndim == 1 else part
    columns = [_column(column) for _, column in frame.items()]
    return np.stack(columns, 1)


class Columns(dict[Hashable, np.ndarray]):
    """A frame's columns, by key or by attribute."""

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in self:
            raise AttributeError(
                f"A frame in `args` arrives as a dict of its columns, {list(self)}, "
                f"and has no `{name}`. For one matrix, pass `frame.to_numpy()`."
            )
        return self[name]


#: How the error starts when dates or durations enter TensorFlow.
NO_UNIT = "There is no unit for an array of"


class _Times(np.ndarray):
    """Dates or durations, which TensorFlow would read in whatever unit they have."""

    def __tf_tensor__(
        self, dtype: tf.DType | None = None, name: str | None = None
    ) -> tf.Tensor:
        if self.dtype.kind in "mM":
            # After a `TypeError`, TensorFlow's operators would try NumPy's.
            raise RuntimeError(f"{NO_UNIT} {self.dtype}.")
        return tf.convert_to_tensor(np.asarray(self), dtype)


def with_arrays(nest: Nest) -> Nest:
    """Return a nest with an array for each list or tuple of numbers."""
    if type(nest) is dict:
        return {key: with_arrays(value) for key, value in nest.items()}
    if type(nest) not in (list, tuple):
        return _as_numbers(nest) if isinstance(nest, np.ndarray) else nest
    kinds = set(map(type, tf.nest.flatten(nest)))
    if kinds and all(issubclass(kind, numbers.Number | np.bool_) for kind in kinds):
        with contextlib.suppress(ValueError):  # It is not rectangular.
            if (array := _as_numbers(np.array(nest))).dtype != object:
                return array
    return type(nest)(map(with_arrays, nest))


def with_plain_columns(nest: Nest) -> Nest:
    """Return a nest with a vector for each series, and `Columns` for each frame."""

    def convert(leaf: Nest) -> Nest:
        if not hasattr(leaf, "iloc"):
            return leaf
        if leaf.ndim == 1:
            return _column(leaf)
        return Columns((name, _column(column)) for name, column in leaf.items())

    has_pandas = any(hasattr(leaf, "iloc") for leaf in tf.nest.flatten(nest))
    return tf.nest.map_structure(convert, nest) if has_pandas else nest


def _column(series: Nest) -> np.ndarray:
    """Return a nullable or categorical column as plain values, or NaN if missing."""
    dtype = getattr(series.dtype, "numpy_dtype", None)
    if dtype is None or dtype.kind not in "biuf":
        return _as_numbers(np.asarray(series))
    if series.hasnans:
        return series.to_numpy(np.result_type(dtype, "float32"), na_value=np.nan)
    return series.to_numpy(dtype)


def _as_numbers(array: np.ndarray) -> np.ndarray:
    """Turn an array of Python objects into floats, if all are numbers or None."""
    kinds = numbers.Real | decimal.Decimal | None
    if array.dtype == object and all(isinstance(v, kinds) for v in array.flat):
        return array.astype(np.float64)
    return array.view(_Times) if array.dtype.kind in "mM" else array


def as_array(part: Nest, name: str) -> np.ndarray:
    """Return numbers or text as one array. A series is a column."""
    part = _checks.unmasked(name, part)
    try:
        array = np.asarray(_without_pandas(part))
        if array.dtype.kind in "mM":
            raise TypeError("dates and durations need a unit, such as days")
        is_text = array.dtype == object and all(
            isinstance(value, str | bytes) for value in array.flat
        )
        return array.astype(float) if array.dtype == object and not is_text else array
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a rectangular array of numbers, or all text. Encode "
            f"other columns first, and fill in missing values ({error})."
        ) from None


def to_tensor(part: Nest, name: str, float_dtype: tf.DType | str | None) -> tf.Tensor:
    """Convert one array, frame or sparse matrix. Floats take `float_dtype`, if any."""
    if hasattr(part, "tocoo"):  # A SciPy sparse matrix.
        coo = part.tocoo()
        indices = np.stack([coo.row, coo.col], 1).astype("int64")
        part = tf.sparse.reorder(tf.SparseTensor(indices, coo.data, coo.shape))
    if not tf.is_tensor(part):
        part = as_array(part, name)
    is_dense = not isinstance(part, tf.SparseTensor | tf.RaggedTensor)
    part = tf.convert_to_tensor(part) if is_dense else part
    if float_dtype is None or not part.dtype.is_floating or part.dtype == float_dtype:
        return part
    return (
        casts.cast(part, float_dtype, name) if is_dense else tf.cast(part, float_dtype)
    )


def _holds_only_numbers(items: Nest) -> bool:
    """Whether a list is an array written out, and not a list of arrays."""
    while isinstance(items, list | tuple) and items:
        items = items[0]
    return isinstance(items, numbers.Number | str | list | tuple)


def _is_array(value: object) -> bool:
    return isinstance(value, tf.Tensor | np.ndarray)


def _tensors(nest: Nest) -> list[tf.Tensor]:
    return [tensor for tensor in tf.nest.flatten(nest) if tensor is not None]


def _lengths(nest: Nest) -> list[int]:
    return [int(tensor.shape[0]) for tensor in _tensors(nest) if tensor.shape.rank]


def _cut(tensor: tf.Tensor, start: int, stop: int) -> Nest:
    if isinstance(tensor, tf.SparseTensor):
        rest = list(tensor.shape[1:])
        return tf.sparse.slice(tensor, [start] + [0] * len(rest), [stop - start, *rest])
    return tensor[start:stop]
