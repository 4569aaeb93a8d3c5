"""Keras's optimizers in the drivers: wrappers, averages, bounds and changes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, LossScaleOptimizer

import tf_optim_extras as toe
from tests.helpers import (
    as_constraint,
    flat_weights,
    regression,
    small_data,
    small_model,
)
from tests.problem.test_splitting import Added

X, Y = small_data(12)
GRAPH = {"jit_compile": False}
needs_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras"
)


@pytest.fixture
def eagerly():
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)


def multi(for_kernels, for_others):
    table = keras.optimizers.OptimizerMap(for_others, {".*kernel": for_kernels})
    return keras.optimizers.MultiOptimizer(table)


def test_a_variable_that_a_callback_brings_into_the_loss_is_trained():
    a, b, late = tf.Variable(0.0), tf.Variable(0.0), []

    def loss():
        return -a - b if late else -a

    options = {"callbacks": [late.append], "report_every": 2, "max_iterations": 5}
    with pytest.warns(toe.UsageWarning, match="no gradient"):
        toe.minimize(loss, [a, b], SGD(1.0), **options, **GRAPH)
    assert (float(a), float(b)) == (5, 3)


@pytest.mark.slow
@pytest.mark.parametrize("fixed_loss", [False, True])
@pytest.mark.parametrize("what", ["rate", "decay", "constraint"])
def test_what_a_callback_changes_in_the_update_is_read_again(what, fixed_loss):
    w, now = keras.Variable(0.0), {"rate": 1.0, "constraint": 9.0}
    optimizer = SGD((lambda: now["rate"]) if what == "rate" else 1.0)
    if what == "constraint":
        w.constraint = as_constraint(lambda w: tf.minimum(w, now["constraint"]))

    def change(_):
        now[what] = 0.25
        optimizer.weight_decay = now.get("decay")

    options = {"report_every": 2, "max_iterations": 3, "fixed_loss": fixed_loss}
    toe.minimize(lambda: -w, w, optimizer, callbacks=[change], **options, **GRAPH)
    assert float(w) == {"rate": 2.25, "decay": 2.5, "constraint": 0.25}[what]


def averaging():
    return SGD(0.1, use_ema=True, ema_momentum=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        averaging,
        lambda: LossScaleOptimizer(toe.ScheduledOptimizer(averaging())),
        pytest.param(lambda: multi(averaging(), Adam(0.1)), marks=needs_multi),
    ],
)
@pytest.mark.usefixtures("eagerly")
@pytest.mark.filterwarnings("ignore:Even though the `tf.config")
def test_averages_end_as_in_fit_with_or_without_callbacks(make):
    def compiled():
        model = small_model()
        model.compile(make(), "mse")
        return model

    theirs, seen = compiled(), []
    theirs.fit(X, Y, epochs=3, verbose=0)
    at_the_end = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: seen.append(flat_weights(model))
    )
    for driver, callbacks in [(0, []), (0, [id]), (1, []), (1, [at_the_end])]:
        model = compiled()
        given = [(regression(model), model), (model, X, Y)][driver]
        result = [toe.minimize, toe.fit_full_batch][driver](
            *given,
            **[{"args": (X, Y)}, {}][driver],
            optimizer=model.optimizer,
            max_iterations=3,
            report_every=2,
            callbacks=callbacks,
        )
        np.testing.assert_allclose(flat_weights(model), flat_weights(theirs), atol=1e-6)
        assert result.loss == pytest.approx(float(regression(theirs)(X, Y)), rel=1e-5)
    np.testing.assert_array_equal(seen, [flat_weights(model)])


@pytest.mark.usefixtures("eagerly")
def test_an_average_is_used_only_where_it_means_something():
    w, other, optimizer = tf.Variable(2.0), tf.Variable(2.0), averaging()
    optimizer.build([other, w])
    toe.minimize(lambda: w**4, w, optimizer, max_iterations=0)
    assert float(w) == 2  # The average is still 0.
    optimizer.learning_rate = 1.0
    result = toe.minimize(lambda: w**4, w, optimizer)
    assert result.status == "non_finite"
    assert result.loss == result.history["loss"][-1] == pytest.approx(float(w) ** 4)

    optimizer = averaging()
    optimizer.build([other, w])
    optimizer.iterations.assign(5)  # So that the average starts from 0.
    w.assign(1.0)
    toe.minimize(lambda: 2 * w, w, optimizer, max_iterations=1, bounds=[(w, 0.5, 1)])
    assert (float(w), float(other)) == (0.5, 2)


@needs_multi
@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [True, False])
def test_a_multi_optimizer_equals_its_parts(jit_compile):
    def parts():
        return toe.IRpropPlus(step_init=0.3), Adam(0.1, weight_decay=0.5)

    model, expected, idle = small_model(), small_model(), keras.Variable(3.0)
    by_hand = parts()
    for _ in range(8):
        with tf.GradientTape() as tape:
            loss = regression(expected)(X, Y)
        variables = expected.trainable_variables
        grads = tape.gradient(loss, variables)
        by_hand[0].apply(grads[::2], variables[::2], loss=loss)
        by_hand[1].apply(grads[1::2], variables[1::2])
    options = {"args": (X, Y), "max_iterations": 8, "jit_compile": jit_compile}
    with pytest.warns(toe.UsageWarning, match="no gradient"):
        toe.minimize(regression(model), [model, idle], multi(*parts()), **options)
    np.testing.assert_allclose(flat_weights(model), flat_weights(expected), atol=1e-5)
    assert float(idle) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LossScaleOptimizer(toe.LBFGS()), "Pass it alone"),
        (lambda: SGD(gradient_accumulation_steps=2), "accumulates"),
        (lambda: (o := SGD(), o.build([tf.Variable(0.0)]))[0], "other variables"),
        pytest.param(
            lambda: multi(SGD(gradient_accumulation_steps=2), SGD()),
            "accumulates",
            marks=needs_multi,
        ),
    ],
)
def test_a_refused_optimizer_leaves_the_weights_outside_the_bounds(make, message):
    w = keras.Variable(5.0)
    with pytest.raises(ValueError, match=message):
        toe.minimize(lambda: w * w, w, make(), bounds=[(w, 0, 1)])
    assert float(w) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "jit_compile"),
    [
        (lambda: LossScaleOptimizer(SGD(1e6)), True),
        (lambda: SGD(1e6, loss_scale_factor=1024.0), False),
        (lambda: LossScaleOptimizer(toe.IRpropPlus()), False),
        (lambda: toe.LBFGS(tolerance=0), False),
    ],
)
def test_minimize_scales_a_float16_loss_inside_the_tape(make, jit_compile):
    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16"
    )
    layer.build((None, 1))
    x = np.linspace(-1e-3, 1e-3, 10_000, dtype="float32")[:, None]

    def loss():  # Unscaled, the gradient of each output rounds to 0.
        misfit = tf.cast(layer(x), "float32") - 0.01 * x
        return tf.reduce_mean(misfit**2), {"worst": tf.reduce_max(misfit)}

    options = {"max_iterations": 30, "jit_compile": jit_compile}
    result = toe.minimize(loss, layer, make(), **options)
    assert layer.kernel.numpy().item() == pytest.approx(0.01, rel=0.05)
    worst = float(loss()[1]["worst"])
    assert result.history["worst"][-1] == pytest.approx(worst, abs=1e-7)


@pytest.mark.parametrize(
    "mode",
    ["eager", *(pytest.param(m, marks=pytest.mark.slow) for m in ("graph", "xla"))],
)
def test_bounds_give_projected_gradient_descent(mode, request):
    if mode == "eager":
        request.getfixturevalue("eagerly")
    low, high = np.array([0, 0, -np.inf, 0.3]), np.array([1, 1, 1, 0.3])
    target, x = np.array([-2, 0.5, 4, 0]), tf.Variable(np.array([7, -1, 0, 0.0]))

    def loss():
        inside = tf.reduce_all((x >= low) & (x <= high))
        return tf.where(inside, tf.reduce_sum((x - target) ** 2), np.nan)

    expected = np.clip(x.numpy(), low, high)
    for _ in range(4):
        expected = np.clip(expected - 0.25 * (expected - target), low, high)
    options = {"bounds": [(x, low, high)], "jit_compile": mode == "xla"}
    result = toe.minimize(loss, x, SGD(0.125), max_iterations=4, **options)
    np.testing.assert_array_equal(x.numpy()[[0, 2, 3]], [0, 1, 0.3])
    np.testing.assert_allclose(x, expected, rtol=1e-12)
    assert result.gradient_norm == pytest.approx(2 * abs(expected[1] - 0.5))


@pytest.mark.usefixtures("eagerly")
@pytest.mark.parametrize("make", [Adam, toe.IRpropMinus])
def test_a_gradient_may_be_infinite_on_a_bound(make):
    x = tf.Variable([0.0, 0.0])

    def loss():
        return tf.sqrt(x[0]) - x[1]

    result = toe.minimize(loss, x, make(), max_iterations=3, bounds=[(x, 0, None)])
    assert (result.iterations, result.gradient_norm, float(x[0])) == (3, 1, 0)


def test_the_loop_stops_at_the_first_loss_within_the_target():
    w = tf.Variable(1.0)
    result = toe.minimize(lambda: w * w, w, SGD(0.25), target_loss=4.0**-9, **GRAPH)
    assert (result.status, result.iterations, float(w)) == ("converged", 9, 2.0**-9)


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["bounds", "constraint"])
def test_no_check_of_fit_full_batch_leaves_the_bounds(given_as):
    seen = []

    def penalty(output):  # It is zero at the start, so far weights are tried.
        seen.append(dense.kernel.numpy())
        return tf.reduce_sum(tf.nn.relu(output - 99))

    dense, bounds = keras.layers.Dense(1, kernel_initializer="ones"), None
    model = keras.Sequential([keras.Input((3,)), dense, Added(penalty)])
    model.compile(SGD(0.1), "mse", metrics=["mae"], run_eagerly=True)
    if given_as == "bounds":
        bounds = [(dense.kernel, 0, 0.5)]
    else:
        dense.kernel.constraint = toe.Bounds(0, 0.5)
    options = {"batch_size": 4, "validation_data": (X, Y), "bounds": bounds}
    with pytest.raises(ValueError, match="LBFGS"):
        toe.fit_full_batch(model, X, Y, optimizer=toe.LBFGSOptimizer(), **options)
    np.testing.assert_array_equal(dense.kernel, 1)
    options |= {"optimizer": model.optimizer, "max_iterations": 2}
    toe.fit_full_batch(model, X, Y, **options)
    assert (np.min(seen), np.max(seen)) == (0, 0.5)


@pytest.mark.parametrize("driver", ["minimize", "fit_full_batch"])
def test_a_wrapper_around_rprop_is_not_bypassed(driver):
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    optimizer = toe.ScheduledOptimizer(
        toe.IRpropMinus(step_inc=2.0, step_init=1.0),
        toe.LinearWarmup(1.0, 2, initial_learning_rate=0.5),
        rate_multipliers={"bias": 0.0},
    )
    x = np.ones((4, 1), "float32")
    if driver == "minimize":
        toe.minimize(
            lambda: tf.reduce_sum((model(x) - 99) ** 2),
            model,
            optimizer,
            max_iterations=3,
        )
    else:
        model.compile(optimizer, "mse")
        toe.fit_full_batch(model, x, 99 * x, max_iterations=3)
    assert layer.kernel.numpy() == 0.5 * 1 + 0.75 * 2 + 4
    assert layer.bias.numpy() == 0
