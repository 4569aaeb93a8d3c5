"""The behaviour of TensorFlow and Keras that `_internals` relies on."""

import threading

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


def test_each_eager_op_of_this_thread_is_watched_while_the_block_runs():
    w, seen = tf.Variable([1.0, 2.0]), []

    def note(kind, inputs, attributes, outputs):
        ids = [[*map(_internals.tensor_id, side)] for side in (inputs, outputs)]
        seen.append((kind, *ids, _internals.shape_of(outputs[0]), attributes))

    with _internals.watching_ops(note):
        # A list among the inputs takes TensorFlow's slower way.
        tf.raw_ops.Sum(input=tf.raw_ops.AddN(inputs=[w.value(), [3.0, 4.0]]), axis=0)
        other = threading.Thread(target=w.value)
        other.start()
        other.join()
    w.value()
    read, add, total = seen
    assert (read[0], add[0], total[0]) == ("ReadVariableOp", "AddN", "Sum")
    assert (add[1][0], total[1][0]) == (read[2][0], add[2][0])
    assert (add[3], total[3]) == ((2,), ())
    assert "keep_dims" in total[4]
