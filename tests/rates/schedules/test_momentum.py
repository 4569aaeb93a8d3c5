import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode

# Cycles, and the momenta that OneCycleLR and CyclicLR of torch 2.13 gave for them.
# fmt: off
RECORDED = [
    (toe.OneCycleLearningRate(0.1, 7),
     [0.95, 0.852025351319, 0.858095594755, 0.882731747279, 0.914226379332,
      0.940070681093, 0.95]),
    (toe.OneCycleLearningRate(0.1, 8, 0.35, "linear", three_phase=True),
     [0.95, 0.894444444444, 0.861111111111, 0.916666666667, 0.95, 0.95, 0.95, 0.95]),
    (toe.Triangular2CyclicalLearningRate(0.01, 0.1, 2, step_size_down=1),
     [0.9, 0.85, 0.8, 0.9, 0.875, 0.85, 0.9]),
    (toe.CyclicalLearningRate(0.01, 0.1, 2, mode="exp_range", gamma=0.9),
     [0.9, 0.855, 0.819, 0.86355, 0.9, 0.8704755, 0.8468559]),
]
# fmt: on


@pytest.mark.parametrize(("cycle", "expected"), RECORDED)
def test_gives_torchs_momenta(cycle, expected, float64, mode):
    momentum = in_mode(cycle.momentum(), mode)
    np.testing.assert_allclose(momentum(tf.range(len(expected))), expected, rtol=1e-11)


@pytest.mark.parametrize(
    ("bounds", "name"),
    [((-0.1, 0.9), "base_momentum"), ((0.8, 1), "max_momentum"), ((0.9, 0.8), "max_")],
)
def test_bad_bounds(bounds, name):
    with pytest.raises(ValueError, match=name):
        toe.OneCycleLearningRate(0.1, 7).momentum(*bounds)
