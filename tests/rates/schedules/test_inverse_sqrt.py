import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode


def test_gives_the_transformers_rates(mode, float64):
    width, warmup = 512, 4000
    schedule = in_mode(toe.InverseSqrtDecay((width * warmup) ** -0.5, warmup), mode)
    t = np.array([1, 2000, 3999, 4000, 4001, 10**12])
    expected = width**-0.5 * np.minimum(t**-0.5, t * warmup**-1.5)
    found = schedule(tf.constant([0, *t], tf.int64))
    np.testing.assert_allclose(found, [0, *expected], rtol=1e-13)
