"""A status is true of the weights and data that come back with it."""

import pickle

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf
import tensorflow_probability as tfp

import tf_optim_extras as toe
from tests import hosted
from tests.helpers import compile_options, flat_weights

KINDS = [toe.LBFGS, toe.SSBroyden]


def census():
    """Age, income, years and gains in their own units; labels; the lowest loss."""
    rng = np.random.default_rng(3)
    gains = rng.lognormal(8, 1, 400) * (rng.random(400) < 0.15)
    x = np.c_[rng.uniform(18, 75, 400), rng.lognormal(11, 0.6, 400)]
    x = np.c_[x, rng.integers(5, 20, 400), gains]
    y = 1.0 * (rng.logistic(x @ [0.05, 4e-6, 0.3, 3e-4] - 7) > 0)
    design, w = np.c_[x / x.std(0), np.ones(400)], np.zeros(5)
    for _ in range(30):  # Newton's method.
        p = 1 / (1 + np.exp(-design @ w))
        w -= np.linalg.solve(design.T * p * (1 - p) @ design, design.T @ (p - y))
    return x, y[:, None], np.mean(np.logaddexp(0, design @ w) - y * (design @ w))


def logistic(optimizer, mode="graph"):
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((4,)), layer])
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **compile_options(mode))
    return model


def steps(model, count):
    batches = tf.data.Dataset.from_tensors(census()[:2]).repeat(count)
    model.fit(batches, verbose=0, shuffle=False)
    return model.optimizer.result


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [toe.LBFGS, pytest.param(toe.SSBFGS, marks=pytest.mark.slow)]
)
def test_raw_columns_in_float32(method):
    x, y, best = census()
    result = toe.fit_full_batch(logistic(method()), x, y)
    assert result.success
    assert result.loss == pytest.approx(best, abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "mode"), [(toe.LBFGS, "xla"), (toe.BFGS, "graph")])
def test_raw_columns_in_model_fit(method, mode):
    result = steps(logistic(method(), mode), 600)
    assert result.success
    assert result.loss == pytest.approx(census()[2], abs=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", KINDS)
def test_a_run_resumed_at_every_few_iterations_is_the_unbroken_one(method, tmp_path):
    def run(model, iterations):
        options = {"max_iterations": iterations, "jit_compile": False}
        return toe.fit_full_batch(model, *census()[:2], **options)

    whole, model, losses = logistic(method()), logistic(method()), []
    expected = run(whole, 1000)
    for turn in range(100):
        result = run(model, 6)
        losses += result.history["loss"]
        if result.status != "max_iterations":
            break
        if turn % 2:
            model.optimizer = pickle.loads(pickle.dumps(model.optimizer))
        else:
            path = tf.train.Checkpoint(state=model.optimizer).write(tmp_path / "state")
            model.optimizer = method()
            tf.train.Checkpoint(state=model.optimizer).read(path).expect_partial()
    assert result.success
    assert losses == expected.history["loss"]
    np.testing.assert_array_equal(flat_weights(model), flat_weights(whole))


@pytest.mark.slow
def test_a_loop_resumed_after_each_evaluation_even_amid_a_rescaling():
    x, units = tf.Variable([0.0, 0.0]), np.array([1e5, 1e-3], "float32")

    def run(renew):
        optimizer, points = toe.LBFGS(history_size=3), []
        x.assign([0, 0])
        for _ in range(70):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.cosh(x * units - [0.7, 0.02]))
            optimizer.apply(tape.gradient(loss, [x]), [x], loss=loss)
            optimizer = renew(optimizer)
            points.append(x.numpy())
        return points

    unbroken = run(lambda optimizer: optimizer)
    np.testing.assert_array_equal(
        run(lambda o: pickle.loads(pickle.dumps(o))), unbroken
    )
    assert any(abs(point[1] - 20) < 1 for point in unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("method", KINDS)
def test_a_spectral_line_in_metres(method):
    wavelengths, truth = np.linspace(645e-9, 665e-9, 80), [4e3, 656.3e-9, 1.5e-9]

    def line(p):
        return p[0] * tf.exp(-(((wavelengths - p[1]) / p[2]) ** 2) / 2)

    p, seen = tf.Variable(np.array([3e3, 655e-9, 2.5e-9])), line(np.array(truth))
    result = toe.minimize(lambda: tf.reduce_sum((line(p) - seen) ** 2), p, method())
    assert result.success
    np.testing.assert_allclose(p, truth, rtol=1e-7)


def outside_the_graph(loss, start, optimizer, dtype="float64", **options):
    function = hosted.value_and_gradient(loss, len(start), dtype)
    return hosted.minimize(function, start, optimizer, dtype, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "dtype"), [(toe.LBFGS, "float64"), (toe.SSBroyden, "float32")]
)
def test_a_pole_of_a_likelihood_is_a_stall(method, dtype):
    seen = np.random.default_rng(0).normal(size=20)

    def mixture(p):  # One component can shrink onto one observation.
        parts = [
            tf.exp(-(((p[i] - seen) / p[i + 1]) ** 2) / 2) / p[i + 1] for i in (0, 2)
        ]
        return -tf.reduce_sum(tf.math.log(sum(parts)))

    def spread(p):  # The noise's width can reach 0 at one end.
        width = p[2] + p[3] * np.arange(20.0)
        misfit = p[0] + p[1] * np.arange(20.0) - seen * np.arange(1, 21)
        return tf.reduce_sum(tf.math.log(width) + (misfit / width) ** 2 / 2)

    runs = [(mixture, [0, 1, point + 1e-3, 0.01]) for point in seen[:3]]
    runs += [(spread, np.full(4, float(size))) for size in range(1, 7)]
    results = [
        outside_the_graph(*run, method(), dtype, max_iterations=100)[0] for run in runs
    ]
    at_poles = [result for result in results if result.gradient_norm > 1e3]
    assert len(at_poles) >= 3
    assert not [result for result in at_poles if result.success]
    assert any("pole" in result.message for result in at_poles)


@pytest.mark.slow
@pytest.mark.parametrize("method", KINDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_kink_short_of_the_minimum_is_a_stall(method, dtype):
    statuses = set()
    for seed in range(6):
        rng = np.random.default_rng(seed)
        a, y = rng.normal(size=(10 + 8 * seed, 20)), rng.normal(size=10 + 8 * seed)

        def lasso(w, a=a, y=y):
            misfit = a @ w - y
            return misfit @ misfit + 4 * abs(w).sum(), 2 * misfit @ a + 4 * np.sign(w)

        def in_two_signs(z, a=a, y=y):
            misfit = a @ (z[:20] - z[20:]) - y
            return misfit @ misfit + 4 * z.sum(), 2 * misfit @ np.c_[a, -a] + 4

        best = scipy.optimize.minimize(
            in_two_signs, np.zeros(40), jac=True, bounds=[(0, None)] * 40, tol=1e-15
        )
        result, _ = hosted.minimize(lasso, np.zeros(20), method(), dtype)
        close = 1e-4 if dtype == "float32" else 1e-9
        assert not result.success or result.loss < best.fun * (1 + close), result
        statuses.add(result.status)
    assert "stalled" in statuses


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [toe.LBFGS, toe.IRpropMinus])
@pytest.mark.parametrize("changed", ["weights", "variable", "constant"])
def test_the_result_follows_what_the_last_callback_changed(optimizer, changed):
    x, aim = tf.Variable([0.0, 0.0], dtype="float64"), {"constant": 1.0}
    shift = tf.Variable(0.0, dtype="float64")

    def loss():
        return tf.reduce_sum((x - shift - aim["constant"]) ** 2 * [1, 30])

    def meddle(_):
        if changed == "weights":
            x.assign(x - 1)
        shift.assign(0.5 * (changed == "variable"))
        aim["constant"] += changed == "constant"

    options = {"report_every": 500, "max_iterations": 500, "jit_compile": False}
    result = toe.minimize(loss, x, optimizer(), callbacks=[meddle], **options)
    misfit = (x - shift - aim["constant"]).numpy()
    assert result.loss == pytest.approx(float(loss()))
    assert result.gradient_norm == pytest.approx(60 * abs(misfit[1]))
    assert not result.success
    assert result.status == "stopped" or result.iterations == 500


@pytest.mark.slow
def test_a_tiny_loss_is_minimised_unless_a_tolerance_is_met():
    x = tf.Variable([0.0], dtype="float64")

    def run(**settings):
        optimizer = toe.LBFGS(**settings)
        return toe.minimize(lambda: 1e-12 * (x[0] - 3) ** 2, x, optimizer)

    assert run(tolerance=1e-8).iterations == 0
    assert run().success
    np.testing.assert_allclose(x, 3)


@pytest.mark.slow
def test_a_tiny_loss_is_minimised_in_model_fit():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(toe.LBFGS(), "mse")
    farads = np.linspace(1e-9, 5e-9, 8)[:, None]
    model.fit(farads, 7 * farads, epochs=12, verbose=0)
    np.testing.assert_allclose(flat_weights(model), 7, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "jit_compile", [pytest.param(True, marks=pytest.mark.slow), False]
)
def test_a_run_ends_at_the_first_point_below_the_target(jit_compile):
    x = tf.Variable([-1.2, 1.0], dtype="float64")

    def loss():
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    result = toe.minimize(loss, x, target_loss=1e-3, jit_compile=jit_compile)
    assert result.success
    assert (
        result.history["loss"][-2] > 1e-3 >= result.loss == pytest.approx(float(loss()))
    )
    assert (
        toe.minimize(loss, x, target_loss=1e-3, jit_compile=jit_compile).iterations == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
def test_tfp_refusing_its_arguments_is_a_step_too_long(eager):
    seen, p = (
        np.random.default_rng(0).normal(0.1, 0.02, 50),
        tf.Variable(np.array([0, 0.6])),
    )

    def likelihood(seen):
        scale = p[1] + 0 * p[1].numpy() if eager else p[1]
        normal = tfp.distributions.Normal(p[0], scale, validate_args=True)
        return -tf.reduce_sum(normal.log_prob(seen))

    with pytest.warns(toe.UsageWarning, match="eagerly" if eager else "assertions"):
        assert toe.minimize(likelihood, p, args=(seen,)).success
    np.testing.assert_allclose(p, [seen.mean(), seen.std()], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("beside_tfp", [False, True])
def test_the_users_own_error_says_that_it_came_from_a_trial_point(beside_tfp):
    x, limit = tf.Variable(0.0), tf.Variable(2.0)

    def loss():
        tf.debugging.assert_less(x, limit, "my own limit")
        normal = tfp.distributions.Normal(x, limit, validate_args=beside_tfp)
        return -normal.log_prob(9.0)

    with pytest.raises(
        tf.errors.OpError, match=r"(?s)my own limit.*trial point.*bounds"
    ):
        toe.minimize(loss, x, jit_compile=False)
    assert 0 <= float(x) < 2
    limit.assign(1e-9)
    x.assign(1.0)
    with pytest.raises(tf.errors.OpError, match="my own limit") as caught:
        toe.minimize(loss, x, jit_compile=False)
    assert "trial point" not in caught.value.message
