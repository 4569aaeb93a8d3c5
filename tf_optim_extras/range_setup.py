"""What a range test trains with: a stream of batches and a stand-in optimizer."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.optimizers.scheduled import ScheduledOptimizer

# Set by `exclude_from_weight_decay`. No config holds them and no API returns them.
_DECAY_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")


def fresh_copy(optimizer: Any) -> Any:
    """Return an optimizer with the same settings, no state and a constant rate."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return type(optimizer)(
            fresh_copy(optimizer.inner_optimizer),
            optimizer.initial_scale,
            optimizer.dynamic_growth_steps,
        )
    if isinstance(optimizer, ScheduledOptimizer):
        inner = fresh_copy(optimizer.inner_optimizer)
        return ScheduledOptimizer(inner, max_grad_norm=optimizer.max_grad_norm)
    source = optimizer
    if not isinstance(optimizer.learning_rate, keras.Variable):
        # A schedule need not have a config, so ask a shallow twin that has one.
        source = object.__new__(type(optimizer))
        vars(source).update(vars(optimizer))
        source.learning_rate = keras.optimizers.schedules.CosineDecay(1.0, 1)
    copy = type(optimizer).from_config({**source.get_config(), "learning_rate": 1.0})
    for name in _DECAY_EXCLUSIONS:
        if hasattr(optimizer, name):
            setattr(copy, name, getattr(optimizer, name))
    return copy


def batches(x: Any, y: Any, batch_size: int, needed: int, seed: int) -> Any:
    """Return what `fit` is to read. Arrays become an endless stream of batches.

    They are all full, since a short last one would only add noise. No more rows
    are copied than `needed` batches hold.
    """
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        if y is not None:
            raise ValueError(
                "`y` must be None when `x` yields batches: let `x` yield "
                f"`(inputs, targets)`. Received: x of type {type(x).__name__}"
            )
        if not isinstance(x, tf.data.Dataset):
            return x
        if x.cardinality() == 0:
            raise ValueError("`x` is an empty dataset. Pass at least one batch.")
        return x.repeat()
    data = keras.tree.lists_to_tuples((x,) if y is None else (x, y))
    data = keras.tree.map_structure(_rows, data)
    sizes = {a.shape[0] for a in keras.tree.flatten(data) if a is not None}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "`x` and `y` must all have the same number of rows, and at least one. "
            f"Received: arrays with {sorted(sizes)} rows"
        )
    chosen = np.random.default_rng(seed).permutation(sizes.pop())[: needed * batch_size]
    rows = tf.data.Dataset.from_tensor_slices(
        keras.tree.map_structure(lambda array: _take(array, chosen), data)
    )
    rows = rows.shuffle(len(chosen), seed=seed).repeat()
    return rows.batch(min(batch_size, len(chosen)))


def _rows(array: Any) -> Any:
    if array is None or isinstance(array, tf.RaggedTensor):
        return array
    if hasattr(array, "tocsr"):
        return array.tocsr()
    if isinstance(array, tf.SparseTensor) or not getattr(array, "shape", ()):
        raise TypeError(
            "`x` and `y` must hold arrays with one row per example; convert a list "
            "with `np.array`. Pass any other data as a batched `tf.data.Dataset`. "
            f"Received: a {type(array).__name__}"
        )
    if hasattr(array, "iloc"):
        # As in `fit`, a pandas Series is a column. Mixed numbers become floats.
        table = array.to_frame() if array.ndim == 1 else array
        numeric = all(dtype.kind in "biuf" for dtype in table.dtypes)
        return table.to_numpy(float if numeric and table.dtypes.nunique() > 1 else None)
    return np.asarray(array)


def _take(array: Any, chosen: np.ndarray) -> Any:
    if array is None:
        return None
    if isinstance(array, tf.RaggedTensor):
        return tf.gather(array, chosen)
    part = array[chosen]
    if part.dtype.kind == "f":
        part = part.astype(keras.config.floatx())
    if not hasattr(part, "tocoo"):
        return part
    entries = part.tocoo()
    indices = np.stack([entries.row, entries.col], axis=1)
    return tf.sparse.reorder(tf.SparseTensor(indices, entries.data, entries.shape))
