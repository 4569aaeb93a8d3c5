"""The behaviour of TensorFlow and Keras that `_internals` relies on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import in_mode, small_data, small_model
from tf_optim_extras import _internals


def test_in_xla_also_inside_a_branch(mode):
    def ask(flag):
        return tf.cond(flag, lambda: _internals.in_xla(), lambda: False)

    assert bool(in_mode(ask, mode)(tf.constant(True))) == (mode == "xla")


def test_call_flat_takes_handles_and_adds_captures():
    passed, captured = tf.Variable(2.0), tf.Variable(3.0)
    function = tf.function(lambda v, x: (v.assign_add(x), x * captured))
    concrete = function.get_concrete_function(passed, tf.TensorSpec([]))
    outputs = _internals.call_flat(concrete, [passed.handle, tf.constant(5.0)])
    assert [*map(float, outputs), passed.numpy()] == [7, 15, 7]


def test_all_layers_looks_inside_custom_layers():
    outer = keras.layers.Layer()
    outer.inner = keras.layers.Dropout(0.1)
    assert outer.inner in _internals.all_layers(keras.Sequential([outer]))


def test_the_restored_epoch_is_taken_once(tmp_path):
    model = small_model()
    model.compile("sgd", "mse")
    backup = keras.callbacks.BackupAndRestore(tmp_path)
    backup.set_model(model)
    backup.on_epoch_end(4)
    backup.on_train_begin()
    assert [_internals.take_restored_epoch(model) for _ in range(2)] == [5, 0]


def test_ones_keep_the_mask_that_losses_honour():
    masked = keras.layers.Masking()(np.array([[[2.0], [0.0], [3.0]]]))
    ones = _internals.ones_with_mask(masked)
    assert keras.losses.MeanAbsoluteError("sum")(0 * masked, ones) == 2


def test_compiled_losses_are_wrapped_only_inside_the_block():
    model, (x, y) = small_model(), small_data()
    model.compile("sgd", "mse")
    plain = float(model.compute_loss(x, y, model(x)))
    with _internals.compiled_losses_through(model, lambda loss, *args: 3 * loss(*args)):
        assert float(model.compute_loss(x, y, model(x))) == pytest.approx(3 * plain)
    assert float(model.compute_loss(x, y, model(x))) == plain


def test_a_layers_call_is_replaced_only_inside_the_block():
    layer = keras.layers.Identity()
    with _internals.replaced(layer, "call", lambda x: 2 * x):
        assert layer(tf.ones([1])) == 2
    assert layer(tf.ones([1])) == 1


def test_a_function_graph_captures_what_it_uses():
    variable, graph = tf.Variable(1.0), _internals.function_graph()
    with graph.as_default():
        variable.assign_add(1.0)
    assert [handle is variable.handle for handle in graph.external_captures] == [True]
    assert float(variable) == 1


@pytest.mark.parametrize("call", [tf.py_function, tf.numpy_function])
def test_the_function_behind_a_token_is_found(call):
    traced = tf.function(lambda: call(np.cos, [1.0], tf.float32), autograph=False)
    nodes = traced.get_concrete_function().graph.as_graph_def().node
    (token,) = (node.attr["token"].s.decode() for node in nodes if "PyFunc" in node.op)
    assert _internals.python_function_of(token) is np.cos
