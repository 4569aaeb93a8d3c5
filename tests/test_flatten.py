import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.helpers import in_mode
from tf_optim_extras.tensors import epsilon
from tf_optim_extras.tfp.stitching import layout_of as Layout
from tf_optim_extras.variables import collect


@pytest.fixture(params=[False, True], ids=["concat", "stitch"])
def stitch(request):
    return request.param


def test_order_is_by_variable_then_by_row(mode, stitch):
    variables = [
        tf.Variable(1.0),
        keras.Variable([[2.0, 3.0], [4.0, 5.0]]),
        tf.Variable(tf.zeros([0, 2])),
        keras.Variable(6.0),
    ]
    layout = Layout(variables, stitch)
    assert in_mode(layout.read, mode)().numpy().tolist() == [1, 2, 3, 4, 5, 6]
    in_mode(layout.write, mode)(tf.range(6.0))
    assert [v.numpy().tolist() for v in variables] == [0, [[1, 2], [3, 4]], [], 5]


def test_frozen_layers_are_left_out_and_shared_weights_count_once(stitch):
    shared, frozen = keras.layers.Dense(2), keras.layers.Dense(2, trainable=False)
    inputs = keras.Input((2,))
    model = keras.Model(inputs, shared(frozen(shared(inputs))))
    before = frozen.kernel.numpy()
    layout = Layout(collect([model, shared, shared.kernel.value], "model"), stitch)
    layout.write(tf.range(6.0))
    assert [w.tolist() for w in shared.get_weights()] == [[[0, 1], [2, 3]], [4, 5]]
    np.testing.assert_array_equal(frozen.kernel.numpy(), before)


def test_missing_gradients_are_zero_and_sparse_ones_are_summed(mode, stitch):
    table, unused = tf.Variable(tf.ones([3, 2])), tf.Variable([1.0, 1.0])
    layout = Layout([unused, table], stitch)

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [2, 0, 2]) * [1.0, 10.0])
        parts = tape.gradient(loss, layout.variables)
        assert parts[0] is None
        assert isinstance(parts[1], tf.IndexedSlices)
        return layout.flatten(parts)

    assert in_mode(gradient, mode)().numpy().tolist() == [0, 0, 1, 10, 0, 0, 2, 20]


def test_mixed_dtypes_keep_their_own_precision(mode, stitch):
    dtypes = [np.float16, np.float32, np.float64]
    layout = Layout([tf.Variable(dtype(0)) for dtype in dtypes], stitch)
    assert (layout.dtype, layout.epsilon) == (tf.float64, np.finfo(np.float16).eps)
    in_mode(layout.write, mode)(tf.constant([0.1] * 3, tf.float64))
    values = in_mode(layout.read, mode)().numpy().tolist()
    assert values == [float(dtype(0.1)) for dtype in dtypes]


def test_half_precision_is_flattened_to_float32():
    assert Layout([tf.Variable(np.float16(1))]).read().dtype == tf.float32


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_epsilon_is_the_gap_above_one(dtype):
    one = tf.constant(1, dtype)
    assert one + tf.constant(epsilon(dtype), dtype) > one
    assert one + tf.constant(epsilon(dtype) / 2, dtype) == one


def _arrays(dtype):
    floats = st.floats(width=8 * np.dtype(dtype).itemsize, allow_subnormal=False)
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
    return arrays.arrays(dtype, shapes, elements=floats)


@given(
    st.lists(
        st.sampled_from([np.float16, np.float32, np.float64]).flatmap(_arrays),
        min_size=1,
        max_size=5,
    )
)
def test_stitch_and_concat_equal_numpy_and_round_trip(values):
    expected = np.concatenate([value.ravel() for value in values])
    for stitch in (False, True):
        vector = Layout([tf.Variable(value) for value in values], stitch).read()
        np.testing.assert_array_equal(vector, expected)
        copies = [tf.Variable(np.zeros_like(value)) for value in values]
        Layout(copies, stitch).write(vector)
        for copy, value in zip(copies, values, strict=True):
            np.testing.assert_array_equal(copy.numpy(), value, strict=True)
