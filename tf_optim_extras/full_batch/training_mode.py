"""Which layers of a model do something else in training than in inference."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras.data import Data
from tf_optim_extras.full_batch.tracing.recording import trace_function

# By loss tracker, which `compile` makes anew: the frozen layers, and the finding.
_found: WeakKeyDictionary[Any, tuple[list[bool], list[str]]] = WeakKeyDictionary()


def warn_of_inference_mode(model: keras.Model, batch: Data) -> None:
    """Name the layers whose training behaviour a full-batch run leaves out."""
    layers = _internals.all_layers(model)
    flags, tracker = [layer.trainable for layer in layers], model.metrics[0]
    if tracker not in _found or _found[tracker][0] != flags:
        differing = _differing(model, layers, batch)
        _found[tracker] = flags, [f"{x.name} ({type(x).__name__})" for x in differing]
    if names := _found[tracker][1]:
        _checks.warn(
            "`fit_full_batch` trains in inference mode: dropout and noise are off, and "
            f"normalisation keeps its statistics. This affects {', '.join(names)}."
        )


def _differing(model: keras.Model, layers: list[Any], batch: Data) -> list[Any]:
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
    model: keras.Model, layers: list[Any], batch: Data, training: bool
) -> dict[int, list[Any]]:
    """Trace the model, and return the ops that each layer adds to its sublayers'."""
    ops: dict[int, list[Any]] = defaultdict(list)
    claimed: set[Any] = set()

    def noting(layer: keras.Layer) -> Callable[..., Any]:
        original = layer.call

        def call(*args: Any, **kwargs: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            before = len(graph.get_operations())
            output = original(*args, **kwargs)
            own = [op for op in graph.get_operations()[before:] if op not in claimed]
            claimed.update(own)
            ops[id(layer)] += [_effect(op) for op in own if op.type != "Placeholder"]
            return output

        return call

    def forward(inputs: list[Any]) -> None:
        feed = iter(inputs)
        model(Data(batch.x, None, None).map(lambda _: next(feed)).x, training=training)

    tensors = [tensor for tensor in tf.nest.flatten(batch.x) if tensor is not None]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_internals.calling(layer, noting(layer)))
        trace_function(forward, list(map(tf.type_spec_from_value, tensors)))
    return ops


def _effect(op: tf.Operation) -> Any:
    return op.get_attr("value").SerializeToString() if op.type == "Const" else op.type
