"""On generated problems, the reported loss is that of `evaluate` on one batch."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

import tf_optim_extras as toe
from tests.helpers import flat_weights
from tests.problem.test_splitting import Added, centred


def mean_over_positives(y, p):
    known = tf.cast(y > 0, p.dtype)
    return tf.reduce_sum(known * (y - p) ** 2) / tf.reduce_sum(known)


#: Each entry is the part, and whether it leaves the rows independent.
LOSSES = {
    "mse": (lambda: "mse", True),
    "summed": (lambda: keras.losses.LogCosh("sum"), True),
    "weighted": (lambda: keras.losses.Huber(reduction="mean_with_sample_weight"), True),
    "own mean": (lambda: lambda y, p: tf.reduce_mean((y - p) ** 2), True),
    "own sum": (lambda: lambda y, p: tf.reduce_sum((y - p) ** 2), True),
    "masked": (lambda: mean_over_positives, False),
    "norm": (lambda: lambda y, p: tf.norm(y - p), False),
}
LAYERS = {
    "none": (keras.layers.Identity, True),
    "kernel": (lambda: keras.layers.Dense(3, kernel_regularizer="l2"), True),
    "activity": (lambda: keras.layers.ActivityRegularization(l2=0.01), True),
    "mean": (lambda: Added(lambda h: tf.reduce_mean(h**2)), True),
    "hinge": (lambda: Added(lambda h: tf.reduce_sum(tf.nn.relu(h - 0.9) ** 2)), True),
    "centred": (lambda: keras.layers.Lambda(centred), False),
}
FORMS = {
    "arrays": lambda x, y, w: {"x": x, "y": y, "sample_weight": w},
    "pandas": lambda x, y, w: {
        "x": pd.DataFrame(x).astype("Float64"),
        "y": pd.DataFrame(y),
        "sample_weight": w,
    },
    "dataset": lambda *parts: {"x": dataset(*parts)},
    "generator": lambda *parts: {"x": dataset(*parts).as_numpy_iterator()},
}


def dataset(*parts):
    present = tuple(part for part in parts if part is not None)
    return tf.data.Dataset.from_tensor_slices(present).batch(4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The loss has no gradient")
@settings(max_examples=30, phases=[Phase.generate])  # Shrinking takes minutes.
@given(
    loss=st.sampled_from(list(LOSSES)),
    layer=st.sampled_from(list(LAYERS)),
    form=st.sampled_from(list(FORMS)),
    dtype=st.sampled_from(["float32", "float64"]),
    head=st.sampled_from(["glorot_uniform", "zeros"]),
    weighted=st.booleans(),
    rows=st.integers(5, 24),
    parts=st.sampled_from([3, 2, 1, 1.1, 5]),
    mode=st.sampled_from(["eager"] * 10 + ["graph", "xla"]),
    seed=st.integers(0, 999),
)
def test_the_loss_is_that_of_evaluate_or_the_call_is_refused(
    loss, layer, form, dtype, head, weighted, rows, parts, mode, seed
):
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    rng = np.random.default_rng(seed)
    x = np.sort(rng.normal(size=(rows, 2)) * [1, 3], 0).astype(dtype)
    y = (np.sin(x) + 0.2).astype(dtype)
    y[-1] = 1
    weights = rng.uniform(size=rows).astype(dtype) if weighted else None
    (make_loss, by_row), (make_layer, layer_by_row) = LOSSES[loss], LAYERS[layer]
    last = keras.layers.Dense(2, kernel_initializer=head)
    layers = [keras.layers.Dense(3, "tanh"), make_layer(), last]
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.set_weights([w.any() * rng.normal(size=w.shape) for w in model.get_weights()])
    model.compile(loss=make_loss(), run_eagerly=mode == "eager")
    before, size = flat_weights(model), int(rows / parts)
    options = {"batch_size": size, "max_iterations": 2, "jit_compile": mode == "xla"}
    refusal = None
    try:
        result = toe.fit_full_batch(model, **FORMS[form](x, y, weights), **options)
    except ValueError as error:
        refusal = str(error)
    event("trained" if refusal is None else "refused")
    if refusal is None:
        model.run_eagerly = True
        expected = model.evaluate(x, y, rows, 0, weights)
        tolerance = 2e-5 if dtype == "float32" else 1e-7
        assert result.loss == pytest.approx(expected, rel=tolerance)
        return
    assert "cannot be split" in refusal
    np.testing.assert_array_equal(flat_weights(model), before)
    # Keras multiplies a loss that reduces by itself with each row's weight.
    assert size < rows
    assert not (by_row and layer_by_row) or (weighted and loss.startswith("own"))
