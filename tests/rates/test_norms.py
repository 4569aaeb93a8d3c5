import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import in_mode
from tf_optim_extras.rates import norms

#: Each dtype's rounding error, and the powers of ten to draw entries from.
DTYPES = {
    "float16": (1e-3, -3, 4),
    "bfloat16": (8e-3, -30, 37),
    "float32": (2e-7, -30, 37),
    "float64": (1e-14, -290, 300),
}


@st.composite
def gradients(draw):
    dtype = draw(st.sampled_from(sorted(DTYPES)))
    size = 10.0 ** draw(st.integers(*DTYPES[dtype][1:]))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    rows = draw(st.integers(0, 6))
    values = tf.cast(tf.constant(rng.uniform(-1, 1, (rows, 2)) * size), dtype)
    if draw(st.booleans()):
        return values
    return tf.IndexedSlices(
        values, tf.constant(rng.integers(0, 3, rows)), tf.constant([3, 2])
    )


def as_array(gradient):
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient.numpy().astype(np.float64)
    total = np.zeros(gradient.dense_shape)
    np.add.at(total, gradient.indices.numpy(), as_array(gradient.values))
    return total


def exact_norm(parts):
    return math.hypot(*np.concatenate([as_array(part).ravel() for part in parts]))


@given(st.lists(gradients(), min_size=1, max_size=4))
def test_norm_matches_hypot(parts):
    norm = norms.global_norm([None, *parts]).numpy()
    np.testing.assert_allclose(norm, exact_norm(parts), rtol=1e-14)


@given(st.lists(gradients(), min_size=1, max_size=4), st.floats(1e-2, 1e3))
def test_clipping_shortens_to_the_limit_and_keeps_direction(parts, limit):
    factor = norms.clip_factor(norms.global_norm(parts), limit)
    norm = exact_norm(parts)
    for part in parts:
        clipped = norms.scale(part, factor)
        assert type(clipped) is type(part)
        assert clipped.dtype == part.dtype
        before, after = (as_array(getattr(g, "values", g)) for g in (part, clipped))
        if norm <= limit:
            np.testing.assert_array_equal(after, before)
        else:
            underflow = 6e-8 if part.dtype == tf.float16 else 2e-38
            rtol = DTYPES[part.dtype.name][0]
            np.testing.assert_allclose(after, before / norm * limit, rtol, underflow)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float16", 1e4), ("float32", 1e20), ("float32", 1e-30), ("float64", 1e300)],
)
def test_squares_neither_overflow_nor_underflow(mode, dtype, size):
    def norm(values):
        sparse = tf.IndexedSlices(values, tf.constant([1, 1]), tf.constant([4]))
        return norms.global_norm([values]), norms.global_norm([sparse])

    values = tf.constant([3 * size, 4 * size], dtype)
    found = in_mode(norm, mode)(values)
    np.testing.assert_allclose(found, [5 * size, 7 * size], rtol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_non_finite_entries_and_zeros(mode, dtype):
    norm = in_mode(lambda g: norms.global_norm([g, tf.zeros([2], dtype)]), mode)
    for entry in (np.nan, np.inf, -np.inf):
        assert not np.isfinite(norm(tf.constant([1, entry], dtype)))
    assert norm(tf.zeros([2], dtype)) == 0
