"""The quasi-Newton optimizers stepped by `model.fit` or by the user."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import (
    compile_options,
    flat_weights,
    in_mode,
    small_data,
    small_model,
)
from tf_optim_extras import UsageWarning

pytestmark = pytest.mark.usefixtures("float64")

NOT_FULL_BATCH = r"batch_size=len\(x\).*fit_full_batch"


def compiled(optimizer, mode="graph", model=None, **options):
    model = model or small_model()
    model.compile(optimizer, "mse", **compile_options(mode), **options)
    return model


def fit(model, steps, data=None, **options):
    """Run `steps` full-batch steps in one epoch, which is quicker than many epochs."""
    batches = tf.data.Dataset.from_tensors(data or small_data()).repeat(steps)
    model.fit(batches, verbose=0, shuffle=False, **options)
    return model.optimizer.result


def assert_follows_the_driver(model, method):
    result, reference = model.optimizer.result, compiled(method())
    expected = toe.fit_full_batch(
        reference, *small_data(), max_iterations=result.iterations, jit_compile=False
    )
    assert result.iterations >= 12
    np.testing.assert_allclose(
        result.history["loss"], expected.history["loss"], atol=1e-8
    )
    np.testing.assert_allclose(flat_weights(model), flat_weights(reference), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "mode", "steps_per_execution"),
    [
        (toe.LBFGS, "eager", 1),
        (toe.LBFGS, "graph", 4),
        (toe.LBFGS, "xla", 1),
        (toe.BFGS, "graph", 1),
        (toe.SSBFGS, "eager", 1),
        (toe.SSBroyden, "xla", 4),
    ],
)
def test_fit_accepts_the_same_points_as_the_driver(method, mode, steps_per_execution):
    optimizer = method(iterations_per_step=3)
    model = compiled(optimizer, mode, steps_per_execution=steps_per_execution)
    assert optimizer.result is None
    if mode == "eager":
        assert fit(model, 24).evaluations == 24
    else:
        assert fit(model, 8).iterations == optimizer.iterations.numpy() == 24
    assert_follows_the_driver(model, method)


@pytest.mark.slow
def test_a_custom_loop_with_variables_in_any_order(mode):
    model, optimizer, (x, y) = compiled(toe.LBFGS()), toe.LBFGS(), small_data()
    optimizer.build(model.trainable_variables)
    variables = model.trainable_variables[::-1]

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, variables), variables, loss=loss)

    step = in_mode(step, mode)
    for _ in range(22):
        step()
    optimizer.finalize_variable_values(variables)
    model.optimizer = optimizer
    assert_follows_the_driver(model, toe.LBFGS)


@pytest.mark.slow
def test_fit_under_a_mirrored_strategy(strategy):
    with strategy.scope():
        model = compiled(toe.LBFGS())
    assert fit(model, 2).iterations == 20
    assert_follows_the_driver(model, toe.LBFGS)
    with pytest.raises(ValueError, match=NOT_FULL_BATCH):
        model.fit(*small_data(), batch_size=24, verbose=0)


def linear(initializer="glorot_uniform"):
    head = keras.layers.Dense(1, kernel_initializer=initializer)
    return keras.Sequential([keras.Input((3,)), head])


def least_squares(x, y):
    return np.linalg.lstsq(np.c_[x, np.ones(len(x))], y[:, 0])[0]


@pytest.mark.slow
def test_each_fit_starts_from_the_truth_and_convergence_is_final():
    model = compiled(toe.LBFGS(tolerance=1e-8), model=linear())
    fit(model, 4)
    other = small_data(seed=1)
    done = fit(model, 30, other)
    assert done.success
    converged = flat_weights(model)
    np.testing.assert_allclose(converged, least_squares(*other), atol=1e-7)
    assert fit(model, 5, other).iterations == done.iterations
    np.testing.assert_array_equal(flat_weights(model), converged)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert fit(model, 30, other).success
    np.testing.assert_allclose(flat_weights(model), converged, atol=1e-7)


@pytest.mark.slow
def test_short_fits_add_up_to_a_long_one():
    whole, parts = (compiled(toe.SSBroyden()) for _ in range(2))
    fit(whole, 3)
    for _ in range(3):
        fit(parts, 1)
    np.testing.assert_array_equal(flat_weights(parts), flat_weights(whole))


@pytest.mark.slow
def test_so_they_do_eagerly_but_for_two_steps_each():
    whole, parts = (compiled(toe.SSBroyden(), "eager") for _ in range(2))
    fit(whole, 2 + 15)
    for _ in range(15):
        fit(parts, 2 + 1)
    np.testing.assert_array_equal(flat_weights(parts), flat_weights(whole))
    with pytest.warns(UsageWarning, match="before trying a new point"):
        fit(parts, 2)


@pytest.mark.slow
def test_an_interrupted_fit_is_followed_by_one_on_other_data():
    model = compiled(toe.LBFGS(), model=linear())
    crash = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: 1 / (step - 3)
    )
    with pytest.raises(ZeroDivisionError):
        fit(model, 9, callbacks=[crash])
    x, y = small_data(seed=1)
    assert fit(model, 80, (x, y + 5)).success
    np.testing.assert_allclose(flat_weights(model), least_squares(x, y + 5), atol=1e-7)


@pytest.mark.slow
def test_mini_batches_are_refused_and_a_proper_fit_then_works(mode):
    model, (x, y) = compiled(toe.LBFGS(), mode), small_data(64)
    before, epochs = flat_weights(model), []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: epochs.append(1))
    for _ in range(2):
        with pytest.raises(ValueError, match=NOT_FULL_BATCH) as caught:
            model.fit(x, y, epochs=3, verbose=0, callbacks=[count])
        assert len(str(caught.value)) < 400
        assert not epochs
        np.testing.assert_array_equal(flat_weights(model), before)
    assert fit(model, 6, (x[:32], y[:32])).iterations > 0


@pytest.mark.parametrize(
    "mode", ["eager", pytest.param("graph", marks=pytest.mark.slow)]
)
def test_dropout_and_batches_of_equal_loss_are_refused(mode):
    x, y = small_data(64)
    dropout = keras.Sequential([linear(), keras.layers.Dropout(0.1)])
    with pytest.raises(ValueError, match=NOT_FULL_BATCH):
        fit(compiled(toe.LBFGS(), mode, dropout), 3)
    with pytest.raises(ValueError, match=NOT_FULL_BATCH):
        compiled(toe.LBFGS(), mode, linear("zeros")).fit(x, np.sign(y), verbose=0)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 1e-4, 1])
def test_a_reshuffled_float32_batch_is_fine_even_at_the_minimum(noise):
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(203, 3)).astype("float32")
    y = (x @ [[1], [-2], [3]] + noise * rng.normal(size=(203, 1))).astype("float32")
    shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(203).batch(203)
    model = compiled(toe.LBFGS(), model=linear())
    for steps in (200, 4, 4, 4, 4, 200):
        model.fit(shuffled.repeat(steps), verbose=0, shuffle=False)
    assert model.optimizer.result.success, model.optimizer.result
    np.testing.assert_allclose(flat_weights(model), least_squares(x, y), atol=1e-4)


@pytest.mark.slow
def test_nan_in_the_data_is_reported_and_changes_nothing():
    model, (x, y) = compiled(toe.LBFGS(), "eager"), small_data()
    before, y[0] = flat_weights(model), np.nan
    assert fit(model, 4, (x, y)).status == "non_finite"
    np.testing.assert_array_equal(flat_weights(model), before)
    fit(model, 22)
    assert_follows_the_driver(model, toe.LBFGS)


@pytest.mark.slow
def test_reset_forgets_the_curvature():
    model, other = compiled(toe.LBFGS()), compiled(toe.LBFGS())
    toe.fit_full_batch(model, *small_data(), max_iterations=8)
    other.set_weights(model.get_weights())
    model.optimizer.reset()
    for each in (model, other):
        toe.fit_full_batch(each, *small_data(), max_iterations=8)
    np.testing.assert_array_equal(flat_weights(model), flat_weights(other))


@pytest.mark.parametrize(("size", "pairs"), [(10, 100), (500_000, 33), (5_000_000, 10)])
def test_the_default_history_follows_the_memory_budget(size, pairs):
    assert toe.LBFGS()._curvature(size, tf.float64).slots == pairs


@pytest.mark.parametrize(
    "option",
    [
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"weight_decay": 0.1},
        {"use_ema": True},
        {"loss_scale_factor": 8.0},
        {"gradient_accumulation_steps": 2},
        {"learning_rate": 0.1},
    ],
)
def test_options_that_break_a_line_search_are_refused(option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"does not support `{name}`"):
        toe.BFGS(**option)
    optimizer, x = toe.LBFGS(), tf.Variable(1.0)
    with pytest.raises(ValueError, match=f"does not support `{name}`"):  # noqa: PT012
        setattr(optimizer, name, value)
        optimizer.apply([x], [x], loss=x)


def test_steps_without_a_loss_or_with_other_variables_are_refused():
    x, other, optimizer = tf.Variable(1.0), tf.Variable(1.0), toe.LBFGS()
    with pytest.raises(ValueError, match="loss=loss"):
        optimizer.apply_gradients([(x, x)])
    optimizer.apply([x], [x], loss=x)
    with pytest.raises(ValueError, match="new optimizer"):
        optimizer.apply([other], [other], loss=other)
    with pytest.raises(ValueError, match="LossScaleOptimizer"):
        fit(compiled(keras.optimizers.LossScaleOptimizer(toe.LBFGS())), 3)
    assert x.numpy() == 1
