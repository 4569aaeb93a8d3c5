import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import compile_options, flat_weights, small_data, small_model
from tests.rates.callbacks.models import OwnOptimizer
from tf_optim_extras import UsageWarning
from tf_optim_extras.rates.range_test import curve as range_curve

SGD = keras.optimizers.SGD
ONES = np.ones((4, 1), "float32")
SWEEP = {"start": 1e-3, "end": 0.9, "num_steps": 20}


class NoConfig(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 / (1 + tf.cast(step, tf.float32))


def one_weight(optimizer, **options):
    """On `ONES` the loss is (w - 1)², and SGD multiplies w - 1 by 1 - 2 rate."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, "mse", **options)
    return model


def test_printing_shows_the_three_readings():
    rates = np.logspace(-4, 1, 100)
    found = range_curve.RangeTestResult(
        rates, np.log(rates / 0.1) ** 2, 0.01, (1e-3, 0.05)
    )
    assert str(found) == f"suggestion 0.01, bounds (0.001, 0.05), peak {found.peak:.3g}"


def assert_is_gradient_descent(found):
    rates = 1e-3 * 900 ** (np.arange(20) / 19)
    losses = np.cumprod([1, *(1 - 2 * rates[:-1])]) ** 2
    np.testing.assert_allclose(found.learning_rates, rates, rtol=1e-12)
    np.testing.assert_allclose(found.losses, losses, atol=1e-6)


def test_applies_the_rates_that_it_reports(mode):
    model = one_weight(SGD(), **compile_options(mode))
    assert_is_gradient_descent(toe.find_learning_rate(model, ONES, ONES, **SWEEP))


@pytest.mark.parametrize(
    "make",
    [
        lambda: one_weight(SGD(NoConfig())),
        lambda: one_weight(SGD(lambda: 0.1)),
        lambda: one_weight(SGD(gradient_accumulation_steps=3)),
        lambda: one_weight(SGD(), steps_per_execution=8),
        lambda: one_weight(keras.optimizers.LossScaleOptimizer(SGD(), 2.0**127)),
        lambda: one_weight(toe.ScheduledOptimizer(SGD(), NoConfig(), max_grad_norm=9)),
    ],
)
def test_whatever_the_optimizer_adds(make):
    model = make()
    optimizer, rate = model.optimizer, float(model.optimizer.learning_rate)
    assert_is_gradient_descent(toe.find_learning_rate(model, ONES, ONES, **SWEEP))
    assert model.optimizer is optimizer
    assert (optimizer.built, float(optimizer.learning_rate)) == (False, rate)


def test_keeps_clipping_and_weight_decay_exclusions():
    model = one_weight(toe.ScheduledOptimizer(SGD(weight_decay=9), max_grad_norm=1))
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    found = toe.find_learning_rate(model, ONES, ONES, **SWEEP)
    weights = np.cumsum([0, *found.learning_rates[:14]])
    np.testing.assert_allclose(found.losses[:15], (weights - 1) ** 2, rtol=1e-5)


@pytest.mark.parametrize("name", ["IRpropMinus", "IRpropPlus"])
def test_rprop(name):
    model = one_weight(getattr(toe, name)(step_init=1))
    found = toe.find_learning_rate(model, ONES, ONES, **SWEEP)
    moves = 1.2 ** np.arange(9) * found.learning_rates[:9]
    np.testing.assert_allclose(found.losses[1:10], (moves.cumsum() - 1) ** 2, rtol=1e-5)


def test_mirrored(strategy):
    with strategy.scope():
        model = one_weight(SGD())
    assert_is_gradient_descent(toe.find_learning_rate(model, ONES, ONES, **SWEEP))
    assert flat_weights(model) == 0


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return ONES, ONES


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: [tf.data.Dataset.from_tensor_slices((ONES, ONES)).batch(3)],
        lambda: [Batches()],
        lambda: [((ONES, ONES) for _ in range(25))],
        lambda: [pd.DataFrame(ONES), pd.Series(np.ones(4))],
        lambda: [tf.constant(ONES), np.ones(4)],
        lambda: [scipy.sparse.csr_matrix(ONES), ONES],
    ],
)
def test_kinds_of_data(make):
    found = toe.find_learning_rate(one_weight(SGD()), *make(), **SWEEP)
    assert_is_gradient_descent(found)


@pytest.mark.parametrize("nest", [lambda a: [a, a], lambda a: {"a": a, "b": a}])
def test_several_inputs(nest):
    inputs = keras.tree.map_structure(lambda _: keras.Input((1,)), nest(0))
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, dense(keras.layers.average(keras.tree.flatten(inputs))))
    model.compile(SGD(), "mse")
    assert_is_gradient_descent(toe.find_learning_rate(model, nest(ONES), ONES, **SWEEP))


def test_stops_on_divergence():
    found = toe.find_learning_rate(one_weight(SGD()), ONES, ONES / 3, end=1e6)
    assert 1 < found.learning_rates[-1] < 1e3
    assert np.isfinite(found.losses).all()
    assert found.bounds[0] < found.suggestion < found.bounds[1] < 0.5


def stateful_model():
    keras.utils.set_random_seed(1)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1, seed=1)]
    model = keras.Sequential([keras.Input((3,)), *layers, small_model()])
    model.compile(keras.optimizers.Adam(NoConfig()), "mse", metrics=["mae"])
    return model


def state(model):
    variables = model.variables + model.metrics_variables + model.optimizer.variables
    return [variable.numpy().tolist() for variable in variables]


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [False, True])
def test_training_goes_on_as_if_nothing_had_happened(interrupt, monkeypatch):
    x, y = small_data()
    model, twin = stateful_model(), stateful_model()
    for each in (model, twin):
        each.fit(x, y, batch_size=48, shuffle=False, verbose=0)
    attributes = (model.history, model.train_function, model.stop_training)

    if interrupt:

        def ctrl_c(losses):
            if len(losses) == 60:
                raise KeyboardInterrupt
            return False

        monkeypatch.setattr(range_curve, "has_diverged", ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            toe.find_learning_rate(model, x, y + 3)
    else:
        toe.find_learning_rate(model, x, y + 3)

    assert state(model) == state(twin)
    assert (model.history, model.train_function, model.stop_training) == attributes
    for each in (model, twin):
        each.fit(x, y, batch_size=48, shuffle=False, verbose=0)
    assert state(model) == state(twin)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("seed", range(3))
def test_suggestion_and_bounds_train_the_digits_well(name, seed, example):
    digits = example("digits")
    train, (x_test, y_test) = digits.load()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def compiled(rate):
        model = digits.make_model(seed)
        optimizer = {"class_name": name, "config": {"learning_rate": rate}}
        model.compile(keras.optimizers.get(optimizer), loss, steps_per_execution=43)
        return model

    found = toe.find_learning_rate(compiled(0.01), *train, seed=seed)
    cyclical = toe.TriangularCyclicalLearningRate(*found.bounds, step_size=2 * 43)
    for rate in (found.suggestion, cyclical):
        model = compiled(rate)
        model.fit(*train, epochs=8, verbose=0)
        assert np.mean(np.argmax(model(x_test), axis=1) == y_test) > 0.93


def test_plot_marks_the_suggestion_and_bounds():
    found = toe.find_learning_rate(one_weight(SGD()), ONES, ONES, **SWEEP)
    ax = found.plot()
    span = ax.patches[0]
    corners = span.get_patch_transform().transform(span.get_path().vertices)[:, 0]
    assert ax.get_xscale() == "log"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), found.losses)
    assert [line.get_xdata()[0] for line in ax.lines[-2:]] == [
        found.peak,
        found.suggestion,
    ]
    assert (corners.min(), corners.max()) == pytest.approx(found.bounds)
    plt.close(ax.figure)


@pytest.mark.parametrize("offset", [0, -5, 1e4])
def test_rates_are_read_at_shares_of_the_fall(offset):
    exponents = np.linspace(-8, 2, 201)
    losses = offset + np.interp(exponents, [-4, -2, 0, 2], [2, 1, 1, 3])
    found = range_curve.read_curve(10**exponents, losses, diverged=False)
    read = np.log10([found.bounds[0], found.suggestion, found.bounds[1]])
    np.testing.assert_allclose(read, [-3.8, -3, -2.3], atol=0.01)
    # Half of the fall is lost again at 10**0.5.
    assert found.peak == pytest.approx(0.4 * 10 ** ((0.5 - 2.3) / 2), rel=0.07)


def test_a_constant_in_the_loss_changes_nothing(float64):
    def run(constant):
        model = small_model()
        model.compile("adam", lambda y, out: (y - out) ** 2 + constant)
        found = toe.find_learning_rate(model, *small_data(), end=1e3)
        assert len(found.losses) < 100
        return [len(found.losses), found.suggestion, *found.bounds, found.peak]

    np.testing.assert_allclose(run(1e3), run(-0.2), rtol=1e-6)


@pytest.mark.parametrize(
    "weights",
    [{"sample_weight": np.full(4, 0.5)}, {"class_weight": {0: 9.0, 1: 0.5}}],
)
def test_weighted_rows(weights):
    # With half the loss, twice the rate makes the same steps.
    sweep = {"start": 2e-3, "end": 1.8, "num_steps": 20}
    found = toe.find_learning_rate(one_weight(SGD()), ONES, ONES, **sweep, **weights)
    halved = found.learning_rates / 2, found.losses * 2
    assert_is_gradient_descent(range_curve.RangeTestResult(*halved, 0, (0, 0)))


class Squares(OwnOptimizer):
    def loss_of(self, prediction):
        return tf.reduce_mean((prediction - 1) ** 2)


def test_an_optimizer_that_the_model_holds_or_one_to_try():
    model = Squares(SGD())
    own, options = model.own, SWEEP | {"monitor": "own_loss"}
    found = toe.find_learning_rate(model, ONES, ONES, optimizer=own, **options)
    assert_is_gradient_descent(found)
    assert (model.own, own.built, flat_weights(model)) == (own, False, 0)
    model = one_weight("adam")
    found = toe.find_learning_rate(model, ONES, ONES, optimizer="sgd", **SWEEP)
    assert_is_gradient_descent(found)


def test_keeps_rate_multipliers():
    model = one_weight(toe.ScheduledOptimizer(SGD(), rate_multipliers={"kernel": 0.5}))
    found = toe.find_learning_rate(model, ONES, ONES, start=2e-3, end=1.8, num_steps=20)
    halved = found.learning_rates / 2, found.losses
    assert_is_gradient_descent(range_curve.RangeTestResult(*halved, 0, (0, 0)))


@pytest.mark.parametrize("after", [[4, 0.95, 1.5], [1.5, 4, 2]])
def test_a_fall_after_a_spike_is_ignored(after):
    exponents = np.linspace(-8, 2, 201)
    losses = np.interp(exponents, [-4, -2, -1.5, 0, 1, 2], [2, 1, 1, *after])
    found = range_curve.read_curve(10**exponents, losses, diverged=False)
    assert 1e-3 < found.bounds[1] < 1e-2


def test_noise_is_not_read_as_a_fall():
    losses = np.random.default_rng(0).normal(1, 0.1, 100)
    with pytest.warns(UsageWarning, match="did not clearly fall"):
        range_curve.read_curve(np.geomspace(1e-7, 1e-5, 100), losses, diverged=False)


def test_lists_give_the_curve_of_arrays():
    x, y = small_data()
    curves = []
    for data in ((x, y), (x.tolist(), y.tolist())):
        model = small_model()
        model.compile("sgd", "mse", jit_compile=False)
        found = toe.find_learning_rate(model, *data, batch_size=len(x), num_steps=40)
        curves.append(found.losses)
    np.testing.assert_array_equal(*curves)


def test_warns_when_the_range_ends_too_early():
    with pytest.warns(UsageWarning, match="Raise `end`"):
        toe.find_learning_rate(one_weight(SGD()), ONES, ONES, end=0.01, num_steps=20)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"start": 0}, ValueError, "`start`"),
        ({"end": 1e-8}, ValueError, "`end`"),
        ({"end": 1e40}, ValueError, "`end`"),
        ({"num_steps": 3}, ValueError, "`num_steps`"),
        ({"batch_size": 0}, ValueError, "`batch_size`"),
        ({"y": ONES[:3]}, ValueError, "same number of rows"),
        ({"x": 2.0}, TypeError, "one row per example"),
        ({"x": Batches()}, ValueError, "`y` must be None"),
        ({"y": ONES * np.nan}, ValueError, "not finite"),
    ],
)
def test_bad_arguments(arguments, error, text):
    model = one_weight(SGD())
    with pytest.raises(error, match=text):
        toe.find_learning_rate(model, **{"x": ONES, "y": ONES} | arguments)
    assert flat_weights(model) == 0


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_a_generator_that_runs_out():
    with pytest.raises(ValueError, match="only 6 of 100"):
        toe.find_learning_rate(one_weight(SGD()), ((ONES, ONES) for _ in range(6)))


def test_bad_models():
    frozen, two = one_weight(SGD()), one_weight(SGD())
    frozen.trainable = False
    two.critic_optimizer = SGD()
    for model, text in [
        (keras.Sequential([keras.layers.Dense(1)]), "built"),
        (small_model(), "compiled"),
        (frozen, "nothing to train"),
        (two, "critic_optimizer"),
        (one_weight(toe.LBFGS()), "LBFGS has none"),
    ]:
        with pytest.raises(ValueError, match=text):
            toe.find_learning_rate(model, ONES, ONES)
    with pytest.raises(TypeError, match=r"keras\.Model"):
        toe.find_learning_rate(keras.layers.Dense(1), ONES, ONES)
