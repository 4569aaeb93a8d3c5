"""What a range test trains with: a stream of batches and a stand-in optimizer."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras.data import Data, to_tensor, with_class_weight, without_pandas
from tf_optim_extras.optimizers.scheduled import inner
from tf_optim_extras.optimizers.scheduled.optimizer import (
    ScheduledOptimizer,
    stand_in_for,
)


def fresh_copy(optimizer: Any) -> Any:
    """Return an optimizer with the same settings, no state and a constant rate."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return type(optimizer)(
            fresh_copy(optimizer.inner_optimizer),
            optimizer.initial_scale,
            optimizer.dynamic_growth_steps,
        )
    rate = float(tf.convert_to_tensor(optimizer.learning_rate, dtype_hint=tf.float64))
    if isinstance(optimizer, ScheduledOptimizer):
        return stand_in_for(optimizer, rate)
    return inner.fresh_copy(optimizer, rate)


def batches(
    given: Data, class_weight: Any, batch_size: int, needed: int, seed: int
) -> dict[str, Any]:
    """Return the data arguments of `fit`. Arrays become an endless stream of batches.

    They are all full, since a short last one would only add noise. No more rows
    are copied than `needed` batches hold.
    """
    x = given.x
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        for name in ("y", "sample_weight"):
            if getattr(given, name) is not None:
                raise ValueError(
                    f"`{name}` must be None when `x` yields batches: let `x` yield "
                    "`(inputs, targets)` or `(inputs, targets, weights)`. "
                    f"Received: x of type {type(x).__name__}"
                )
        if isinstance(x, tf.data.Dataset):
            if x.cardinality() == 0:
                raise ValueError("`x` is an empty dataset. Pass at least one batch.")
            x = x.repeat()
        return {"x": x, "class_weight": class_weight}
    data = keras.tree.lists_to_tuples(tuple(given))
    data = keras.tree.map_structure(_rows, data)
    sizes = {a.shape[0] for a in keras.tree.flatten(data) if a is not None}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "`x`, `y` and `sample_weight` must all have the same number of rows, and "
            f"at least one. Received: arrays with {sorted(sizes)} rows"
        )
    chosen = np.random.default_rng(seed).permutation(sizes.pop())[: needed * batch_size]
    taken = Data(*keras.tree.map_structure(lambda array: _take(array, chosen), data))
    if class_weight is not None:
        taken = with_class_weight(taken, class_weight)
    rows = tf.data.Dataset.from_tensor_slices(
        keras.utils.pack_x_y_sample_weight(*taken)
    )
    rows = rows.shuffle(len(chosen), seed=seed).repeat()
    return {"x": rows.batch(min(batch_size, len(chosen)))}


def _rows(array: Any) -> Any:
    if array is None or isinstance(array, tf.RaggedTensor):
        return array
    if hasattr(array, "tocsr"):
        return array.tocsr()
    if isinstance(array, tf.SparseTensor) or not getattr(array, "shape", ()):
        raise TypeError(
            "`x`, `y` and `sample_weight` must hold arrays with one row per example; "
            "convert a list with `np.array`. Pass any other data as a batched "
            f"`tf.data.Dataset`. Received: a {type(array).__name__}"
        )
    return np.asarray(without_pandas(array))


def _take(array: Any, chosen: np.ndarray) -> Any:
    if array is None:
        return None
    if isinstance(array, tf.RaggedTensor):
        return tf.gather(array, chosen)
    return to_tensor(array[chosen])
