import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.rates.scheduling import Probe, ramp, state


def test_schedule_set_lr_expiry_and_swaps_in_one_trace(mode):
    probe = Probe(ramp(), 5, mode)
    optimizer = probe.optimizer
    assert probe.rates(2) == [1, 2]
    optimizer.set_lr(0.25)
    assert probe.rates(5) == [0.25, 4, 5, 5, 5]
    optimizer.learning_rate = 0.125
    assert probe.rates(2) == [0.125, 0.125]

    optimizer.set_scheduler(ramp(10.0), 3)
    assert probe.rates(2) == [10, 11]
    optimizer.set_lr(0.25)
    assert probe.rates(3) == [0.25, 12, 12]

    optimizer.set_scheduler(ramp(20.0), 40)
    assert probe.rates(2) == [20, 21]
    optimizer.set_scheduler(None)
    assert probe.rates(2) == [21, 21]
    if mode != "eager":
        assert probe.step.experimental_get_tracing_count() <= 2


def test_swap_after_tracing_with_no_scheduler(mode):
    probe = Probe(mode=mode)
    assert probe.rates(2) == [0.5, 0.5]
    probe.optimizer.set_scheduler(keras.optimizers.schedules.CosineDecay(1.0, 4), 4)
    expected = (1 + np.cos(np.pi * np.array([0, 1, 2, 3, 3]) / 4)) / 2
    np.testing.assert_allclose(probe.rates(5), expected, rtol=1e-6)


def test_dropping_keeps_a_rate_set_by_hand_and_none_that_was_never_applied():
    probe = Probe(ramp())
    probe.optimizer.set_scheduler(None)
    assert probe.rates(1) == [0.5]
    probe.optimizer.set_scheduler(ramp(), 0)
    assert probe.rates(1) == [0.5]
    probe.optimizer.set_scheduler(ramp(), 9)
    assert probe.rates(2) == [1, 2]
    probe.optimizer.set_lr(0.25)
    probe.optimizer.set_scheduler(None)
    assert probe.rates(2) == [0.25, 0.25]


class NumPyRamp(keras.optimizers.schedules.LearningRateSchedule):
    """XLA cannot compile this one."""

    def __call__(self, step):
        return tf.numpy_function(lambda step: step + 1.0, [step], tf.float64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("schedule", "period"),
    [(toe.LinearWarmup(1e6 + 1, 1_000_000, 1.0), 1_000_000), (NumPyRamp(), 10_001)],
)
def test_long_tables(schedule, period):
    probe, store = Probe(), {}
    probe.optimizer.set_scheduler(schedule, period)
    probe.optimizer.save_own_variables(store)
    np.testing.assert_array_equal(store["rate_table"], np.arange(period) + 1)
    assert probe.rates(2) == [1, 2]


def test_float64_rates_are_exact(float64):
    probe = Probe(toe.LinearWarmup(0.1, 1, 0.3), mode="graph")
    assert probe.rates(2) == [0.3, 0.1]
    probe.optimizer.set_scheduler(toe.LinearWarmup(0.7, 1, 0.9), 2)
    assert probe.rates(3) == [0.9, 0.7, 0.7]
    probe.optimizer.set_lr(0.1)
    assert probe.rates(1) == [0.1]


def test_inside_a_compiled_while_loop():
    probe = Probe(ramp(), max_grad_norm=2.0)
    assert probe.rates(1) == [1]

    @tf.function(jit_compile=True)
    def total(count):
        def body(i, total):
            return i + 1, total + probe.step()

        return tf.while_loop(lambda i, _: i < count, body, (0, 0.0))[1]

    assert total(tf.constant(3)) == 2 + 3 + 4
    probe.optimizer.set_scheduler(ramp(10.0), 2)
    assert total(tf.constant(3)) == 10 + 11 + 11


@pytest.mark.parametrize("swapped", [False, True])
def test_warmup_then_plateau(mode, swapped):
    rule = toe.WarmupReduceOnPlateau(1.0, 4, factor=0.5, patience=1)
    probe = Probe(None if swapped else rule, mode=mode)
    optimizer = probe.optimizer
    if swapped:
        probe.rates(1)
        optimizer.set_scheduler(rule)
    for expected in [0, 0.25, 0.5, 0.75]:
        optimizer.update(0.0)  # Nothing later could beat this, had it counted.
        assert probe.rates(1) == [expected]
    for metric, expected in [(2.0, 1), (1.0, 1), (1.0, 0.5)]:
        optimizer.update(metric)
        assert probe.rates(2) == [expected] * 2
    optimizer.set_lr(4.0)
    assert probe.rates(2) == [4, 4]
    optimizer.update(tf.constant(1.0))
    assert probe.rates(2) == [2, 2]


@pytest.mark.parametrize("swapped", [False, True])
def test_cycle_under_plateau(mode, swapped):
    cycle = toe.TriangularCyclicalLearningRate(0.0, 8.0, 2)
    rule = toe.ReduceOnPlateau(0.5, patience=1, min_lr=1.5, schedule=cycle)
    probe = Probe(None if swapped else rule, None if swapped else 15, mode)
    optimizer = probe.optimizer
    if swapped:
        probe.rates(1)
        optimizer.set_scheduler(rule, 15)
    # Every metric arrives at a trough, where the rate is below `min_lr`.
    for cycle_rates in [[0, 4, 8, 4], [0, 2, 4, 2], [0, 1.5, 2, 1.5]]:
        optimizer.update(1.0)
        assert probe.rates(4) == cycle_rates
    assert probe.rates(4) == [0, 1.5, 2, 2]
    optimizer.update(1.0)
    assert probe.rates(1) == [2]
    optimizer.set_scheduler(rule, 4)
    assert probe.rates(4) == [0, 4, 8, 4]


def test_a_cut_acts_on_the_next_update_but_spares_a_rate_set_by_hand():
    probe = Probe(toe.ReduceOnPlateau(0.5, patience=1, schedule=ramp(8.0)))
    optimizer = probe.optimizer
    optimizer.update(1.0)
    optimizer.update(1.0)
    assert probe.rates(2) == [4, 4.5]
    optimizer.set_lr(7.0)
    optimizer.update(1.0)
    assert probe.rates(2) == [7, 11 / 4]


def test_update_does_nothing_without_a_value_or_an_active_rule():
    expired = Probe(toe.ReduceOnPlateau(patience=0), 1)
    expired.rates(1)
    for probe, metric in [
        (Probe(toe.ReduceOnPlateau(patience=0)), None),
        (Probe(), 1.0),
        (Probe(ramp()), 1.0),
        (expired, 1.0),
    ]:
        before = state(probe.optimizer)
        for _ in range(3):
            probe.optimizer.update(metric)
        np.testing.assert_equal(state(probe.optimizer), before)


ENDLESS = toe.InverseSqrtDecay(1.0, 3)
FALLS_BELOW_ZERO = keras.optimizers.schedules.PolynomialDecay(1.0, 4, -1.0)
ENDLESS_RULE = toe.ReduceOnPlateau(schedule=toe.LinearWarmup(ENDLESS, 3))


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("set_scheduler", (ENDLESS,), ValueError, "needs a `scheduler_period`"),
        ("set_scheduler", (ENDLESS_RULE,), ValueError, "needs a `scheduler_period`"),
        ("set_scheduler", (ramp(), -1), ValueError, "scheduler_period=-1"),
        ("set_scheduler", (ramp(), 1_000_001), ValueError, "at most 1,000,000 rates"),
        ("set_scheduler", (None, 3), ValueError, "without a `scheduler`"),
        ("set_scheduler", (0.1, 3), TypeError, "call `set_lr`"),
        ("set_scheduler", (FALLS_BELOW_ZERO, 9), ValueError, "-0.5 at step 3"),
        ("set_lr", (-1.0,), ValueError, "lr=-1.0"),
        ("set_lr", (np.nan,), ValueError, "lr=nan"),
        ("update", ([1.0, 2.0],), TypeError, "single number"),
        ("update", ("0.5",), TypeError, "single number"),
        ("__setattr__", ("learning_rate", ramp()), TypeError, "set_scheduler"),
    ],
)
def test_bad_calls_change_nothing(method, arguments, error, message):
    probe = Probe(ramp())
    before = state(probe.optimizer)
    with pytest.raises(error, match=message):
        getattr(probe.optimizer, method)(*arguments)
    np.testing.assert_equal(state(probe.optimizer), before)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("set_scheduler", [None]), ("set_lr", [0.1]), ("update", [1.0]), ("get_lr", [])],
)
def test_python_methods_refuse_to_be_traced(method, arguments):
    optimizer = Probe().optimizer
    with pytest.raises(ValueError, match=f"`{method}` runs Python code"):
        tf.function(lambda: getattr(optimizer, method)(*arguments), autograph=False)()
