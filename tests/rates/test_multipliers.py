"""Rates per layer, and ways to unfreeze layers in the middle of a schedule."""

import functools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, in_mode, small_data, small_model
from tests.rates.scheduling import GRADIENTS, by_hand, ramp

SGD = keras.optimizers.SGD
ADAMW = functools.partial(keras.optimizers.AdamW, weight_decay=0.5)
CYCLE = toe.OneCycleLearningRate(0.1, 8)


def two_layers():
    layers = [keras.layers.Dense(2, name=name) for name in ("body", "head")]
    return keras.Sequential([keras.Input((2,)), *layers], name="net")


def applied_rates(optimizer, model, step=None):
    """With SGD and gradients of -1, each variable moves by its rate."""
    variables = model.trainable_variables
    for variable in variables:
        variable.assign(tf.zeros(variable.shape))
    (step or stepper(optimizer, model))()
    return [float(variable.numpy().flat[0]) for variable in variables]


def stepper(optimizer, model):
    variables = model.trainable_variables
    return lambda: optimizer.apply([-tf.ones(v.shape) for v in variables], variables)


def assert_equals_one_optimizer_per_variable(make, mode):
    factors = {"slow": 0.1, "fast": 3.0}
    variables = [keras.Variable(np.ones(3, "float32"), name=name) for name in factors]
    optimizer = toe.ScheduledOptimizer(
        make(), CYCLE, max_grad_norm=2.0, rate_multipliers=factors
    )
    step = in_mode(lambda both: optimizer.apply(tf.unstack(both), variables), mode)
    gradients = np.stack([GRADIENTS, GRADIENTS[::-1]], axis=1).astype("float32")
    for both in gradients:
        step(tf.constant(both))
    norms = np.linalg.norm(gradients, axis=(1, 2), keepdims=True)
    assert norms.min() < 2 < norms.max()
    clipped = gradients * np.minimum(1, 2 / norms)
    for i, factor in enumerate(factors.values()):
        expected = by_hand(make(), clipped[:, i], lambda t, f=factor: f * CYCLE(t))
        np.testing.assert_allclose(variables[i].numpy(), expected, atol=2e-6, rtol=1e-5)


@pytest.mark.slow
def test_scales_update_and_decay_under_one_norm(mode):
    assert_equals_one_optimizer_per_variable(ADAMW, mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(SGD, momentum=0.9, weight_decay=0.1),
        functools.partial(toe.IRpropMinus, step_init=1),
        *(
            getattr(keras.optimizers, name)
            for name in ("RMSprop", "Nadam", "Lamb", "Lion", "Adagrad", "Ftrl")
        ),
    ],
    ids=lambda make: type(make()).__name__,
)
def test_other_optimizers(make):
    assert_equals_one_optimizer_per_variable(make, "graph")


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (lambda m: {m.layers[0]: 0.5}, [0.5, 0.5, 1, 1]),
        (lambda m: {m: 0.5, "head/": 2}, [0.5, 0.5, 2, 2]),
        (lambda m: [(m.layers[1].kernel, 0)], [1, 1, 0, 1]),
        (lambda m: {re.compile("BIAS$", re.I): 2, "head": 4}, [1, 2, 4, 4]),
    ],
)
def test_kinds_of_key_also_through_a_config(entries, expected):
    model = two_layers()
    optimizer = toe.ScheduledOptimizer(SGD(1.0), rate_multipliers=entries(model))
    copy = toe.ScheduledOptimizer.from_config(optimizer.get_config())
    assert applied_rates(optimizer, model) == expected
    assert applied_rates(copy, two_layers()) == expected
    assert [optimizer.get_lr(variable=v) for v in model.weights] == expected


def test_one_plateau_rule_cuts_all_and_new_factors_reach_a_compiled_step():
    model, rule = two_layers(), toe.ReduceOnPlateau(0.5, patience=1)
    optimizer = toe.ScheduledOptimizer(SGD(1.0), rule, rate_multipliers={"body": 0})
    step = in_mode(stepper(optimizer, model), "xla")
    assert applied_rates(optimizer, model, step) == [0, 0, 1, 1]
    optimizer.set_rate_multipliers({"body": 0.25})
    optimizer.update(1.0)
    optimizer.update(1.0)
    assert applied_rates(optimizer, model, step) == [0.125, 0.125, 0.5, 0.5]


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"haed": 2}, "'haed'.*matches none.*head/kernel"),
        ({"head/bias": 2, "head": 3}, "'head/bias'.*has no effect"),
        ({keras.layers.Dense(1, name="other"): 2}, "layer 'other'.*matches none"),
    ],
)
def test_an_entry_without_effect_is_an_error_before_any_step(entries, text):
    model = two_layers()
    optimizer = toe.ScheduledOptimizer("sgd", rate_multipliers=entries)
    before = flat_weights(model)
    with pytest.raises(ValueError, match=text):
        stepper(optimizer, model)()
    np.testing.assert_array_equal(flat_weights(model), before)


def test_a_successor_keeps_position_and_cuts_for_unfrozen_layers():
    model, rule = two_layers(), toe.ReduceOnPlateau(0.5, 1, schedule=ramp())
    model.layers[0].trainable = False
    first = toe.ScheduledOptimizer("sgd", rule, max_grad_norm=99)
    assert [applied_rates(first, model)[0] for _ in range(2)] == [1, 2]
    first.update(1.0)
    first.update(1.0)
    model.layers[0].trainable = True
    second = first.successor(rate_multipliers={model.layers[0]: 0.5})
    assert applied_rates(second, model) == [0.75, 0.75, 1.5, 1.5]
    second.update(1.0)  # It remembers the best metric too.
    assert (second.get_lr(), second.count, second.max_grad_norm) == (1, 3, 99)
    assert (first.get_lr(), first.count) == (1.5, 2)


def test_a_successor_keeps_a_swapped_schedule_and_momentum():
    first = toe.ScheduledOptimizer("adam", momentum=0.9)
    first.set_scheduler(CYCLE, momentum=CYCLE.momentum())
    stepper(first, two_layers())()
    second = first.successor()
    stepper(second, small_model())()
    assert second.get_lr() == CYCLE(2)
    assert np.float32(second.momentum) == CYCLE.momentum()(2)


@pytest.mark.slow
def test_fit_in_mixed_precision_with_accumulation_resumes_exactly(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = keras.Sequential([keras.Input((3,)), small_model(), keras.layers.Dense(1)])
    optimizer = toe.ScheduledOptimizer(
        ADAMW(gradient_accumulation_steps=2),
        CYCLE,
        momentum=CYCLE.momentum(),
        rate_multipliers={model.layers[0]: 0.1, "bias": 0},
    )
    model.compile(optimizer, "mse", jit_compile=True)

    def fit(model):
        model.fit(*small_data(56), batch_size=8, shuffle=False, verbose=0)
        return flat_weights(model)

    middle = fit(model)
    model.save(tmp_path / "model.keras")
    end = fit(model)
    np.testing.assert_array_equal(
        fit(keras.models.load_model(tmp_path / "model.keras")), end
    )
    assert np.abs(end - middle).max() > 1e-2
    assert not model.layers[1].bias.numpy().any()
