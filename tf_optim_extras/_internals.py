"""Uses of TensorFlow and Keras by drivers and callbacks that no public API covers.

`tests/test_internals.py` pins some, and the tests of their callers the others.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf
from tensorflow.python.framework import config, op_callbacks, ops
from tensorflow.python.ops import script_ops

from tf_optim_extras._types import Concrete, NodeDef, Optimizer, Variable

T = TypeVar("T")


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def ops_are_deterministic() -> bool:
    """Whether `tf.config.experimental.enable_op_determinism` has been called."""
    return config.is_op_determinism_enabled()


def call_flat(concrete: Concrete, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Call a concrete function on its flat inputs, with handles for variables.

    Nothing is checked or recorded, which takes longer than a small program runs.
    """
    return concrete.inference_fn.call_flat(*tensors, *concrete.captured_inputs)


def function_graph() -> tf.Graph:
    """Return an empty graph that captures the variables and tensors used in it."""
    return tf.__internal__.FuncGraph("loss")


@contextlib.contextmanager
def watching_ops(note: Callable[..., None]) -> Iterator[None]:
    """Call `note(type, inputs, attributes, outputs)` after each op of this thread."""

    def callback(kind: str | bytes, *parts: object, **_: object) -> None:
        note(tf.compat.as_str(kind), *parts[:3])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def running_custom_gradient() -> object:
    """Return the code of the `tf.custom_gradient` that an eager call is in, if any."""
    function = next(_callers("_eager_mode_decorator"), {}).get("f")
    return getattr(function, "__code__", function)


def tensor_id(tensor: tf.Tensor) -> int:
    """Return an eager tensor's serial number. Unlike its `id`, that is never reused."""
    return tensor._id


def shape_of(tensor: tf.Tensor) -> tuple[int, ...]:
    """Return an eager tensor's shape, without the cost of a `tf.TensorShape`."""
    return tensor._shape_tuple()


def python_function_of(token: str) -> object:
    """Return the function behind a live `tf.py_function` or `tf.numpy_function` op.

    If it cannot be found, the result is equal to that of no other token.
    """
    wrapper_code = tf.autograph.experimental.do_not_convert(len).__code__
    try:
        function = script_ops._py_funcs._funcs[token]
        if isinstance(function, script_ops.EagerFunc):
            function = function._func
        if getattr(function, "__code__", None) is wrapper_code:
            function = function.__closure__[0].cell_contents
    except (AttributeError, KeyError):
        return token
    return function


def custom_gradient_of(node: NodeDef) -> str | None:
    """Return the name under which a `NodeDef`'s custom gradient is registered."""
    if node.op != "IdentityN" or "_gradient_op_type" not in node.attr:
        return None
    return node.attr["_gradient_op_type"].s.decode()


def is_tensorflows_gradient(name: str) -> bool:
    """Whether TensorFlow itself wrote a custom gradient, as for a float64 `tanh`."""
    try:
        function = ops._gradient_registry.lookup(name)
        for inner in ("tape_grad_fn", "grad_fn"):
            place = function.__code__.co_freevars.index(inner)
            function = function.__closure__[place].cell_contents
        return function.__module__.startswith("tensorflow.")
    except (AttributeError, LookupError, ValueError):
        return False


def forget_gradient(name: str) -> None:
    """Unregister a custom gradient, which would keep its graph alive for good."""
    with contextlib.suppress(AttributeError):
        ops._gradient_registry._registry.pop(name, None)


def trained_variables(optimizer: Optimizer) -> list[Variable]:
    """Return the variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def slots_of(optimizer: Optimizer) -> Iterator[tuple[int, keras.Variable]]:
    """Yield the variables that are kept for one trained variable, with its place."""
    trained = vars(optimizer).get("_trainable_variables", [])
    for name, held in vars(optimizer).items():
        is_slots = isinstance(held, list) and len(held) == len(trained)
        if is_slots and name not in ("_trainable_variables", "_variables"):
            yield from (x for x in enumerate(held) if isinstance(x[1], keras.Variable))


def logits_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """Return the logits that Keras has attached to a sigmoid or softmax."""
    return getattr(tensor, "_keras_logits", None)


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return a model's layers, those inside custom layers included."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while, unseen by Keras's tracking."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def take_restored_epoch(model: keras.Model) -> int:
    """Return and forget the epoch at which `BackupAndRestore` wants to resume."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch or 0


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """Return the mask that Keras has attached to a tensor."""
    return getattr(tensor, "_keras_mask", None)


def attach(tensor: tf.Tensor, logits: tf.Tensor | None, mask: tf.Tensor | None) -> None:
    """Attach logits and a mask to a tensor, as Keras's layers do."""
    if logits is not None:
        tensor._keras_logits = logits
    tensor._keras_mask = mask


def ones_with_mask(tensor: tf.Tensor) -> tf.Tensor:
    """Return ones with the shape and the Keras mask of `tensor`."""
    ones = tf.ones_like(tensor)
    attach(ones, None, mask_of(tensor))
    return ones


def _callers(prefix: str) -> Iterator[dict[str, Any]]:
    """Yield the locals of the running functions whose names start with `prefix`."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.removeprefix("tf__").startswith(prefix):
            yield frame.f_locals


def _owner(prefix: str, kind: type[T]) -> T | None:
    """Return the nearest `kind` that runs a method whose name starts with `prefix`."""
    owners = (scope.get("self") for scope in _callers(prefix))
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def running_fit(model: keras.Model | None = None) -> dict[str, Any]:
    """Return the locals of the running `fit`, of `model` or of any, or nothing.

    Keras tells a callback neither which others there are nor how often it
    validates, and tells an optimizer nothing, so this reads the caller's frame.
    """
    for scope in _callers("fit"):
        owner = scope.get("self")
        fits = isinstance(owner, keras.Model) if model is None else owner is model
        if fits and "epoch_iterator" in scope:
            return scope
    return {}


def data_of_fit() -> tuple[object, object, int | None] | None:
    """Return the running `fit`'s reader, its `x`, and how many batches that has."""
    fit = running_fit()
    if not fit:
        return None
    with tf.init_scope():
        reader = fit["epoch_iterator"].data_adapter
        return reader, fit["x"], reader.num_batches


def stepping_model() -> keras.Model | None:
    """Return the model whose `train_step` is running or being traced, if any."""
    return _owner("train_step", keras.Model)


def call_after_steps(model: keras.Model, check: Callable[[], None]) -> bool:
    """Have `fit` and `train_on_batch` call `check` after each later step, if they can.

    A traced step cannot raise a Python error, and Keras has no hook for an optimizer.
    """
    steps = model.train_function
    if steps is not None and getattr(steps, "check", None) != check:

        def train_function(iterator: tf.data.Iterator) -> object:
            logs = steps(iterator)
            check()
            return logs

        vars(train_function)["check"] = check
        vars(model)["train_function"] = train_function
    return steps is not None


def calling_callback() -> keras.callbacks.Callback | None:
    """Return the callback whose hook is running, if any."""
    return _owner("on_", keras.callbacks.Callback)


@contextlib.contextmanager
def compiled_losses_through(
    model: keras.Model, wrapper: Callable[..., tf.Tensor]
) -> Iterator[None]:
    """Make `model.compute_loss` call `wrapper(loss, y_true, y_pred, weights)`.

    Keras alone knows which loss it pairs with which output, target and weight.
    The model must have computed its loss once.
    """
    compiled = model._compile_loss
    parts = compiled._flat_losses if compiled is not None and compiled.built else []
    originals = list(parts)
    parts[:] = [p._replace(loss=functools.partial(wrapper, p.loss)) for p in originals]
    try:
        yield
    finally:
        parts[:] = originals
