"""Levenberg-Marquardt on samples of the rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

import tf_optim_extras as toe
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import flat_weights, small_data, small_model
from tests.problem.spies import compilations, problems
from tf_optim_extras import devices
from tf_optim_extras.gauss_newton import sampling
from tf_optim_extras.gauss_newton.sampling import Sampler
from tf_optim_extras.problem import large_residuals, programs, rows

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow
X, Y = small_data(600)
X, Y = X.astype(float), Y.astype(float)
GRAPH = {"jit_compile": False}


def network(width=20, depth=2, outputs=1, inputs=3, **options):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, "tanh", **options) for _ in range(depth)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs)])


def fitted(model, optimizer, **options):
    return toe.least_squares(
        lambda x, y: model(x) - y, model, optimizer, args=(X, Y), **GRAPH | options
    )


@pytest.mark.parametrize(
    "mode", ["graph", *(pytest.param(m, marks=slow) for m in ("xla", "eager"))]
)
def test_the_result_describes_all_rows(mode):
    model, is_eager = network(), mode == "eager"
    tf.config.run_functions_eagerly(is_eager)
    try:
        result = fitted(
            model,
            toe.LevenbergMarquardt(rows=20 if is_eager else 150),
            max_iterations=12 if is_eager else 60,
            jit_compile=mode == "xla",
        )
    finally:
        tf.config.run_functions_eagerly(False)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(X) - Y) ** 2)
    gradient = tape.gradient(loss, model.trainable_variables)
    assert result.status == "max_iterations"
    assert result.loss == result.history["loss"][-1] == pytest.approx(float(loss))
    assert result.gradient_norm == pytest.approx(max(np.abs(g).max() for g in gradient))
    assert result.loss < (0.1 if is_eager else 1e-6)


@slow
def test_only_all_rows_can_meet_a_target():
    """A sample of five rows is fitted exactly, and often has a low loss by chance."""
    model = network()
    result = fitted(model, toe.LevenbergMarquardt(rows=5), target_loss=0.03)
    assert result.success
    assert np.mean((model(X) - Y) ** 2) == pytest.approx(result.loss)
    assert min(result.history["loss"][:-1]) < result.loss <= 0.03
    loose = toe.LevenbergMarquardt(rows=1, tolerance=1e-4, loss_tolerance=0.9)
    assert fitted(model, loose, max_iterations=30).status == "max_iterations"


def mean_sample(monkeypatch, run, size, draws=200):
    """Return the loss and the gradient on all rows, and those of many samples."""
    seen = problems(monkeypatch)
    run()
    whole = seen[-1]
    point, sampler = whole.layout.read().numpy(), Sampler(whole, size, 0, 2**31)
    found = [whole.evaluate(point), *(sampler(n).evaluate(point) for n in range(draws))]
    return np.array([np.r_[at.value, at.terms, at.gradient] for at in found])


def assert_unbiased(found):
    wanted, samples = found[0], found[1:]
    errors = samples.std(0) / np.sqrt(len(samples))
    assert 0 < errors[0] < 0.03 * wanted[0]
    np.testing.assert_array_less(abs(samples.mean(0) - wanted), 4.5 * errors + 1e-12)


@slow
def test_every_block_and_set_keeps_its_share(monkeypatch):
    model = small_model()

    def blocks(x, y, edge, corner):
        return {
            "pooled": [model(x) - y, 5 * (model(edge) - 1)],
            "two columns": model(edge) * edge[:, :2],
            "corner": model(corner) - 2,
            "weights": model.layers[1].kernel,
        }

    args = X, Y, X[:50] / 2, X[:2]
    found = mean_sample(
        monkeypatch,
        lambda: toe.least_squares(blocks, model, args=args, max_iterations=0, **GRAPH),
        size=120,
    )
    assert_unbiased(found)
    np.testing.assert_allclose(found[1:, 3:5] / found[0, 3:5], 1)  # They stay whole.


LOSSES = {
    "mean": ("mse", 2),
    "sum": (losses.MeanSquaredError(reduction="sum"), 2),
    "own sum": (lambda y, z: tf.reduce_sum((y - z) ** 2), 2),
    "classes": (losses.SparseCategoricalCrossentropy(from_logits=True), 3),
}


@slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_sample_of_a_keras_loss_estimates_the_whole(name, monkeypatch):
    (loss, outputs), rng = LOSSES[name], np.random.default_rng(0)
    model = network(4, 1, outputs, kernel_regularizer=keras.regularizers.L2(0.1))
    model.compile(toe.LevenbergMarquardt(), loss)
    y = rng.integers(3, size=len(X)) if name == "classes" else np.c_[Y, X[:, 0]]
    weights = None if name == "own sum" else rng.uniform(0, 2, len(X))

    def run():
        toe.fit_full_batch(
            model, X, y, sample_weight=weights, max_iterations=0, **GRAPH
        )

    assert_unbiased(mean_sample(monkeypatch, run, size=120))


@slow
@pytest.mark.parametrize("loss", ["binary", "classes"])
def test_a_regularised_classifier_nears_the_minimum_of_all_rows(loss):
    rng = np.random.default_rng(0)
    labels = (Y[:, 0] + 0.2 * rng.normal(size=len(Y)) > 0).astype(int)
    weights, penalty = rng.uniform(0, 2, len(X)), keras.regularizers.L2(1e-3)
    model = network(48, 2, 1 + (loss == "classes"), kernel_regularizer=penalty)
    model.layers[-1].kernel.regularizer = penalty
    kind = losses.SparseCategoricalCrossentropy
    kind = losses.BinaryCrossentropy if loss == "binary" else kind
    model.compile(toe.LevenbergMarquardt(rows=200), kind(from_logits=True))
    start, data = model.get_weights(), {"x": X, "y": labels, "sample_weight": weights}
    result = toe.fit_full_batch(model, **data, max_iterations=400, **GRAPH)
    assert result.loss == pytest.approx(
        model.evaluate(**data, batch_size=600, verbose=0)
    )
    model.set_weights(start)
    best = toe.fit_full_batch(model, **data, optimizer=toe.LBFGS(), max_iterations=500)
    assert result.loss < 1.1 * best.loss


@slow
def test_the_constant_in_poissons_loss_does_not_slow_the_run():
    model, rates = network(), np.exp(5 + Y)
    model.layers[-1].activation = keras.activations.exponential
    model.layers[-1].bias.assign([5.0])
    model.compile(toe.LevenbergMarquardt(rows=150), "poisson")
    assert toe.fit_full_batch(model, X, rates, max_iterations=60, **GRAPH).loss < -500
    np.testing.assert_allclose(model(X), rates, rtol=1e-2)


@slow
def test_the_noise_of_a_sample_is_not_fitted():
    """Whole steps would leave an error near that of the noise."""
    x, y = small_data(6000)
    noisy, model = y + 0.1 * np.random.default_rng(1).normal(size=y.shape), network()
    model.compile(toe.LevenbergMarquardt(rows=200), "mse")
    toe.fit_full_batch(model, x, noisy, max_iterations=300, **GRAPH)
    assert np.std(model(x) - y) < 0.02


@slow
@pytest.mark.parametrize("units", [2.0**-40, 2.0**30])
def test_the_units_of_the_residuals_change_no_step(units):
    def run(factor):
        model, optimizer = network(), toe.LevenbergMarquardt(rows=100)
        toe.least_squares(
            lambda x, y: factor * (model(x) - y),
            model,
            optimizer,
            args=(X, Y),
            max_iterations=8,
            **GRAPH,
        )
        return flat_weights(model)

    np.testing.assert_allclose(run(units), run(1.0), atol=1e-8)


@slow
@pytest.mark.parametrize("file", ["keras", "checkpoint"])
def test_a_run_resumes_exactly_and_the_seed_decides_the_rows(file, tmp_path):
    def run(model, iterations):
        toe.fit_full_batch(model, X, Y, max_iterations=iterations, **GRAPH)
        return flat_weights(model)

    def compiled(seed):
        model = network()
        model.compile(toe.LevenbergMarquardt(rows=50, seed=seed), "mse")
        return model

    expected, model = run(compiled(3), 30), compiled(3)
    assert not np.allclose(run(compiled(4), 30), expected)
    run(model, 17)
    if file == "keras":
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    else:
        path = tf.train.Checkpoint(optimizer=model.optimizer).save(tmp_path / "run")
        loaded = compiled(3)
        loaded.set_weights(model.get_weights())
        tf.train.Checkpoint(optimizer=loaded.optimizer).restore(path)
    np.testing.assert_array_equal(run(loaded, 13), expected)


@slow
def test_a_large_network_is_sampled_unasked_and_an_epoch_draws_all_rows(monkeypatch):
    monkeypatch.setattr(sampling, "_EARLY_DRAWS", 18)
    (x, y), model = small_data(40_000), network(100)
    model.compile(toe.LevenbergMarquardt(), "mse", metrics=["mae"])
    result = toe.fit_full_batch(model, x, y, epochs=1, **GRAPH)
    assert result.iterations == 40_000 // 2000
    errors, logs = np.abs(model(x) - y), model.history.history
    assert logs == {
        "loss": [pytest.approx(np.mean(errors**2))],
        "mae": [pytest.approx(errors.mean())],
    }
    assert result.loss < 1e-4


@slow
def test_bounds_hold_and_the_device_takes_the_same_steps(request, monkeypatch):
    def run():
        model = network(150)
        bounds = [(model.layers[0].kernel, -0.1, 0.1)]
        optimizer = toe.LevenbergMarquardt(rows=100)
        assert fitted(model, optimizer, max_iterations=6, bounds=bounds).loss < 0.2
        assert np.abs(model.layers[0].kernel).max() == 0.1
        return flat_weights(model)

    expected = run()
    monkeypatch.setattr(programs, "CACHE", programs.Cache(64))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    request.getfixturevalue("on_device")
    traced = compilations(monkeypatch)
    np.testing.assert_allclose(run(), expected, atol=1e-8)
    assert "MatMul" in set().union(*map(assert_runs_on_a_gpu, traced))


@slow
def test_weights_that_are_no_dense_layer_take_part():
    keras.utils.set_random_seed(0)
    stack = [layers.Reshape((3, 1)), layers.Conv1D(8, 2, activation="tanh")]
    stack += [layers.Flatten(), layers.Dense(20, "tanh"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    before = model.layers[1].kernel.numpy()
    assert (
        fitted(model, toe.LevenbergMarquardt(rows=150), max_iterations=60).loss < 1e-5
    )
    assert np.all(model.layers[1].kernel.numpy() != before)


UNSAMPLED = {
    "centred data": lambda model, x, y: model(x - tf.reduce_mean(x, 0)) - y,
    "a mean": lambda model, x, y: [model(x) - y, tf.reduce_mean(model(x))],
    "a closure": lambda model, x, y: model(x) - Y,
}


@slow
@pytest.mark.parametrize("case", UNSAMPLED)
def test_rows_that_do_not_stand_alone_are_not_sampled(case):
    model = small_model()
    start = flat_weights(model)
    with pytest.raises(ValueError, match="rows=50 asks for a sample"):
        toe.least_squares(
            lambda x, y: UNSAMPLED[case](model, x, y),
            model,
            toe.LevenbergMarquardt(rows=50),
            args=(X, Y),
            **GRAPH,
        )
    np.testing.assert_array_equal(flat_weights(model), start)


def test_enough_rows_are_all_rows():
    w = tf.Variable(np.zeros((3, 1)))
    optimizer = toe.LevenbergMarquardt(rows=600)
    assert toe.least_squares(lambda x, y: x @ w - y, w, optimizer, args=(X, Y)).success
    np.testing.assert_allclose(w, np.linalg.lstsq(X, Y)[0], atol=1e-12)


def test_steps_out_of_the_domain_of_other_rows_are_taken_back():
    a, floors = tf.Variable(3.0, dtype="float64"), np.r_[2.0, np.full(4999, -9.0)]
    result = toe.least_squares(
        lambda floor: a + 0 * tf.sqrt(a - floor),
        a,
        toe.LevenbergMarquardt(rows=2),
        args=(floors,),
        max_iterations=20,
    )
    assert (result.status, result.loss, float(a)) == ("non_finite", 9, 3)
    assert "tested on all rows" in result.message


@slow
@pytest.mark.parametrize("robust", [None, "huber"])
@pytest.mark.parametrize("sample", [None, 100])
def test_a_long_table_in_batches_takes_the_same_steps(sample, robust, monkeypatch):
    def run():
        model, longest = network(8), [0]

        def blocks(x, y, edge):
            longest[0] = (
                max(longest[0], x.shape[0]) if tf.executing_eagerly() else longest[0]
            )
            return {"edge": model(edge), "data": [model(x) - y, model(edge) - 1]}

        result = toe.least_squares(
            blocks,
            model,
            toe.LevenbergMarquardt(rows=sample),
            args=(X[:599], Y[:599], X[:5]),
            robust=robust,
            max_iterations=4,
            **GRAPH,
        )
        figures = result.gradient_norm, *result.history["edge"], *result.history["data"]
        return np.r_[flat_weights(model), figures], longest[0]

    expected, longest = run()
    assert longest == 599
    monkeypatch.setattr(large_residuals, "_MOST_ROWS", 0)
    monkeypatch.setattr(large_residuals, "_MOST_UNKNOWNS", 0)
    monkeypatch.setattr(rows, "BATCH", 128)
    found, longest = run()
    assert longest <= 128
    np.testing.assert_allclose(found, expected, atol=1e-9)
