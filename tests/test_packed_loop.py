import numpy as np
import pytest
import tensorflow as tf

from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import in_mode
from tf_optim_extras.tensors import packed_loop

# Each would show if it were rounded, or mixed with a neighbour.
KEPT = {
    "flag": np.bool_(True),
    "infinite": np.float64(-np.inf),
    "large": np.int64(2**53 - 1),
    "nan": np.float64(np.nan),
    "single": np.float32(0.1),
    "tiny": np.float64(1e-300),
    "zero": np.float64(-0.0),
}


def double(trips, vector, kept):
    return packed_loop(
        lambda trips, *_: trips > 0,
        lambda trips, vector, kept: (trips - 1, 2 * vector, kept),
        (trips, vector, kept),
    )


def start(trips):
    values = np.int64(trips), np.float32([1, 3]), KEPT
    # As arrays: TensorFlow 2.18 takes the scalar -0.0 for a cached 0.0.
    return tf.nest.map_structure(lambda value: tf.constant(np.asarray(value)), values)


@pytest.mark.slow
def test_every_value_keeps_its_dtype_and_bits(mode):
    for trips in (0, 1, 5):
        left, vector, kept = in_mode(double, mode)(*start(trips))
        assert left == 0
        assert vector.numpy().tolist() == [2**trips, 3 * 2**trips]
        for name, value in KEPT.items():
            assert kept[name].dtype == value.dtype
            assert kept[name].numpy().tobytes() == value.tobytes()


def test_only_xla_gets_the_scalars_as_a_vector():
    for jit_compile in (False, True):
        loop = tf.function(double, jit_compile=jit_compile)
        ops = assert_runs_on_a_gpu(loop.get_concrete_function(*start(1)))
        assert ("Unpack" in ops) == jit_compile
