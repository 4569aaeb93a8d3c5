"""Which layers of a model do something else in training than in inference."""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable

import keras
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Nest
from tf_optim_extras.data import Data
from tf_optim_extras.problem import programs


def warn_of_inference_mode(model: keras.Model, batch: Data) -> None:
    """Name the layers whose training behaviour a full-batch run leaves out."""
    layers = _internals.all_layers(model)
    # `compile` makes a new loss tracker, which thus stands for the compiled model.
    tracker = model.metrics[0]
    key = "training mode", id(tracker), *(layer.trainable for layer in layers)
    if (names := programs.CACHE.get(key)) is None:
        differing = _differing(model, layers, batch)
        names = [f"{layer.name} ({type(layer).__name__})" for layer in differing]
        programs.CACHE.put(key, names, [tracker])
    if names:
        _checks.warn(
            "`fit_full_batch` trains in inference mode: dropout and noise are off, and "
            f"normalisation keeps its statistics. This affects {', '.join(names)}."
        )


def _differing(
    model: keras.Model, layers: list[keras.Layer], batch: Data
) -> list[keras.Layer]:
    try:
        on, off = (_own_ops(model, layers, batch, mode) for mode in (True, False))
    except Exception:
        # The model cannot be traced. Seeds and statistics are what such layers have.
        return [layer for layer in layers if _has_training_state(layer)]
    return [layer for layer in layers if on[id(layer)] != off[id(layer)]]


def _has_training_state(layer: keras.Layer) -> bool:
    is_leaf = len(_internals.all_layers(layer)) == 1
    takes_mode = "training" in inspect.signature(layer.call).parameters
    return is_leaf and takes_mode and bool(layer.non_trainable_variables)


def _own_ops(
    model: keras.Model, layers: list[keras.Layer], batch: Data, training: bool
) -> dict[int, list[bytes | str]]:
    """Trace the model, and return the ops that each layer adds to its sublayers'."""
    ops: dict[int, list[bytes | str]] = defaultdict(list)
    claimed: set[tf.Operation] = set()

    def noting(layer: keras.Layer) -> Callable[..., Nest]:
        original = layer.call

        def call(*args: Nest, **kwargs: Nest) -> Nest:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            output = original(*args, **kwargs)
            own = [op for op in graph.get_operations()[before:] if op not in claimed]
            claimed.update(own)
            ops[id(layer)] += [_effect(op) for op in own if op.type != "Placeholder"]
            return output

        return call

    def forward(inputs: list[tf.Tensor]) -> None:
        feed = iter(inputs)
        model(Data(batch.x, None, None).map(lambda _: next(feed)).x, training=training)

    tensors = [tensor for tensor in tf.nest.flatten(batch.x) if tensor is not None]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            call = functools.wraps(layer.call)(noting(layer))
            stack.enter_context(_internals.replaced(layer, "call", call))
        programs.trace(forward, list(map(tf.type_spec_from_value, tensors)))
    return ops


def _effect(op: tf.Operation) -> bytes | str:
    return op.get_attr("value").SerializeToString() if op.type == "Const" else op.type
