"""A scheduled momentum, judged by what reaches the weights."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, in_mode, small_data, small_model
from tests.rates.scheduling import GRADIENTS, by_hand, descend

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam
CYCLE = toe.OneCycleLearningRate(0.1, 8, div_factor=4, final_div_factor=2)
MOMENTUM = CYCLE.momentum(0.5, 0.9)


def cycled(inner, **options):
    return toe.ScheduledOptimizer(inner, CYCLE, momentum=MOMENTUM, **options)


def sgd_by_formula(gradients, rates=None, momenta=None):
    rates = CYCLE(range(8)).numpy() if rates is None else rates
    momenta = MOMENTUM(range(8)).numpy() if momenta is None else momenta
    weights, velocity = np.ones(3), 0
    for gradient, rate, momentum in zip(gradients, rates, momenta, strict=True):
        velocity = momentum * velocity - rate * gradient
        weights += velocity
    return weights


def test_sgd_follows_the_formula_even_if_made_without_momentum(mode, float64):
    found = descend(cycled("sgd"), GRADIENTS, mode)
    np.testing.assert_allclose(found, sgd_by_formula(GRADIENTS), rtol=1e-13)


def test_adam_follows_pytorchs_formula(mode, float64):
    weights, mean, square = np.ones(3), 0, 0
    for t, gradient in enumerate(GRADIENTS):
        beta = float(MOMENTUM(t))
        mean = beta * mean + (1 - beta) * gradient
        square = 0.75 * square + 0.25 * gradient**2
        size = np.sqrt(square / (1 - 0.75 ** (t + 1)))
        weights -= float(CYCLE(t)) * mean / (1 - beta ** (t + 1)) / size
    found = descend(cycled(Adam(beta_2=0.75, epsilon=0)), GRADIENTS, mode)
    np.testing.assert_allclose(found, weights, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(SGD, momentum=0.1, nesterov=True),
        functools.partial(keras.optimizers.RMSprop, momentum=0.1, centered=True),
        *(
            getattr(keras.optimizers, name)
            for name in ("AdamW", "Adamax", "Nadam", "Lamb")
        ),
        # It takes signs, which only a large change of momentum alters.
        functools.partial(keras.optimizers.Lion, beta_1=0.999, beta_2=0.5),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_equals_setting_the_stock_optimizer_by_hand(make):
    expected = by_hand(make(), GRADIENTS, CYCLE, MOMENTUM)
    found = descend(cycled(make()), GRADIENTS, "xla")
    np.testing.assert_allclose(found, expected, rtol=2e-5)
    assert np.abs(expected - by_hand(make(), GRADIENTS, CYCLE)).max() > 1e-3


def test_micro_steps_and_skipped_steps_do_not_move_it():
    inner = cycled(SGD(gradient_accumulation_steps=2))
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
    gradients = np.insert(np.repeat(GRADIENTS, 2, axis=0), 5, np.inf, axis=0)
    found = descend(optimizer, gradients, "graph")
    np.testing.assert_allclose(found, sgd_by_formula(GRADIENTS), rtol=1e-5)


def test_swaps_and_assignments_reach_a_compiled_step():
    optimizer = toe.ScheduledOptimizer(SGD(0.5), momentum=0.25)
    weights = keras.Variable(np.ones(3, "float32"))
    step = in_mode(lambda gradient: optimizer.apply([gradient], [weights]), "xla")
    falling = keras.optimizers.schedules.PolynomialDecay(0.75, 2, 0.25)
    for t, gradient in enumerate(GRADIENTS):
        if t == 2:
            optimizer.momentum = 0
        if t == 4:
            optimizer.set_scheduler(None, momentum=falling)
        step(tf.constant(gradient, tf.float32))
    momenta = [0.25, 0.25, 0, 0, 0.75, 0.5, 0.25, 0.25]
    expected = sgd_by_formula(GRADIENTS, [0.5] * 8, momenta)
    np.testing.assert_allclose(weights.numpy(), expected, rtol=1e-5)
    assert optimizer.momentum == 0.25


def test_a_bad_swap_changes_nothing():
    optimizer = cycled("adam")
    with pytest.raises(ValueError, match="below 1"):
        optimizer.set_scheduler(
            toe.LinearWarmup(1.0, 2), momentum=toe.LinearWarmup(2, 4)
        )
    assert optimizer.scheduler is CYCLE
    assert optimizer.beta_1 == optimizer.momentum == 0.9


@pytest.mark.slow
def test_mirrored_with_multipliers(strategy):
    def run(scope):
        with scope:
            model = small_model()
            inner = keras.optimizers.AdamW(weight_decay=0.1)
            model.compile(cycled(inner, rate_multipliers={"bias": 0.3}), "mse")
        model.fit(*small_data(), batch_size=8, shuffle=False, verbose=0)
        return flat_weights(model)

    alone = run(tf.distribute.get_strategy().scope())
    np.testing.assert_allclose(run(strategy.scope()), alone, atol=1e-5)


def test_what_cannot_take_effect_is_refused():
    built = SGD()
    built.build([keras.Variable(1.0)])
    for inner, text in [(built, "momentum=0"), ("adagrad", "no `momentum`")]:
        with pytest.raises(ValueError, match=text):
            cycled(inner)
    with pytest.raises(ValueError, match="Construct the ScheduledOptimizer with"):
        toe.ScheduledOptimizer("adam").set_scheduler(CYCLE, momentum=MOMENTUM)
