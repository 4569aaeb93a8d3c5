import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, LossScaleOptimizer

import tf_optim_extras as toe
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import (
    compile_options,
    flat_weights,
    in_mode,
    small_data,
    small_model,
)
from tests.rates.scheduling import ramp, state

INNER = {
    "sgd": lambda rate: SGD(rate, momentum=0.9, gradient_accumulation_steps=2),
    "adam": lambda rate: Adam(rate, use_ema=True, loss_scale_factor=8.0),
    "adamw": lambda rate: AdamW(rate, weight_decay=0.3),
    "rprop": lambda rate: toe.IRpropMinus(learning_rate=rate),
}


def fitted(optimizer, mode="graph", batch_size=8, callbacks=(), **options):
    model = small_model()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse", **compile_options(mode), **options)
    model.fit(
        *small_data(), batch_size, shuffle=False, callbacks=list(callbacks), verbose=0
    )
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", INNER)
@pytest.mark.filterwarnings("ignore:IRpropMinus is training on mini-batches")
def test_plain_wrapper_equals_its_inner_optimizer(name, mode):
    wrapped = fitted(toe.ScheduledOptimizer(INNER[name](0.1)), mode)
    plain = fitted(INNER[name](0.1), mode)
    np.testing.assert_equal(flat_weights(wrapped), flat_weights(plain))
    assert int(wrapped.optimizer.iterations) == int(plain.optimizer.iterations)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Adam, AdamW, toe.IRpropMinus])
@pytest.mark.filterwarnings("ignore:IRpropMinus is training on mini-batches")
def test_equals_keras_with_the_same_schedule_and_clipping(make, float64):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 8)
    wrapper = toe.ScheduledOptimizer(make(), schedule, max_grad_norm=0.01)
    wrapped = fitted(wrapper, "xla", steps_per_execution=4)
    plain = fitted(make(learning_rate=schedule, global_clipnorm=0.01))
    np.testing.assert_allclose(flat_weights(wrapped), flat_weights(plain), rtol=1e-9)


def test_inner_schedule_runs_but_cannot_be_joined_by_another():
    weight = keras.Variable(0.0)
    optimizer = toe.ScheduledOptimizer(SGD(ramp()), max_grad_norm=1.0)
    for _ in range(3):
        count = optimizer.apply_gradients([(tf.constant(-5.0), weight)])
    assert (weight.numpy(), optimizer.get_lr(), int(count)) == (1 + 2 + 3, 4, 3)
    with pytest.raises(ValueError, match="two schedules at once"):
        optimizer.set_scheduler(ramp(), 3)
    with pytest.raises(ValueError, match="rate cannot be set"):
        optimizer.set_lr(0.1)


def slope_model(optimizer, **options):
    """Each update moves the one weight up by the rate."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, lambda _, output: -output[:, 0], **options)
    return model


def weights_during_fit(model, batches, action=lambda batch: None):
    seen = []

    def after_batch(batch, logs):
        seen.append(model.get_weights()[0].item())
        action(batch)

    x = np.ones((batches, 1), "float32")
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    model.fit(x, x, 1, callbacks=[callback], verbose=0)
    return seen


@pytest.mark.slow
def test_swap_from_a_callback_in_the_middle_of_fit(mode):
    optimizer = toe.ScheduledOptimizer(SGD(), ramp())
    model = slope_model(optimizer, **compile_options(mode))

    def swap(batch):
        if batch == 1:
            toe.ScheduledOptimizer.of(model).set_scheduler(ramp(10.0), 3)

    seen = weights_during_fit(model, 6, swap)
    assert np.diff([0, *seen]).tolist() == [1, 2, 10, 11, 12, 12]


@pytest.mark.parametrize("max_grad_norm", [0, 5])
def test_schedule_counts_updates_and_not_micro_steps(max_grad_norm):
    inner = SGD(gradient_accumulation_steps=2)
    model = slope_model(toe.ScheduledOptimizer(inner, ramp(), None, max_grad_norm))
    assert np.diff([0, *weights_during_fit(model, 6)]).tolist() == [0, 1, 0, 2, 0, 3]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_mixed_precision_clips_unscaled_gradients(jit_compile):
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = toe.ScheduledOptimizer(SGD(), ramp(), max_grad_norm=0.5)
    # The first two scales overflow float16, and those steps are no updates.
    scaled = LossScaleOptimizer(optimizer, initial_scale=2.0**17)
    model = slope_model(scaled, jit_compile=jit_compile)
    assert np.diff([0, *weights_during_fit(model, 5)]).tolist() == [0, 0, 0.5, 1, 1.5]
    assert toe.ScheduledOptimizer.of(model) is optimizer
    assert (optimizer.last_grad_norm, optimizer.skipped_steps) == (1, 0)


def test_automatic_loss_scaling_replaces_a_fixed_scale():
    keras.config.set_dtype_policy("mixed_float16")
    model = slope_model(toe.ScheduledOptimizer(SGD(loss_scale_factor=8.0), ramp()))
    assert weights_during_fit(model, 2) == [1, 3]


@pytest.mark.slow
def test_clips_by_the_true_norm_of_sparse_huge_and_mixed_gradients(mode):
    variables = [
        keras.Variable(np.zeros((3, 1), "float32")),
        keras.Variable(np.zeros(1), dtype="float64"),
        tf.Variable(np.zeros(1, "float32")),
        tf.Variable(np.zeros(1, "float16")),
    ]
    optimizer = toe.ScheduledOptimizer(SGD(1.0), max_grad_norm=26)

    def step(size):
        rows = size * tf.constant([[1.0], [2.0]])
        sparse = tf.IndexedSlices(rows, tf.constant([2, 2]), tf.constant([3, 1]))
        wide = tf.cast(size, tf.float64) * [4.0]
        optimizer.apply([sparse, wide, size * [12.0], tf.ones(1, "float16")], variables)

    in_mode(step, mode)(tf.constant(1e20))
    moved = np.concatenate([np.ravel(v.numpy()) for v in variables])
    np.testing.assert_allclose(moved, [0, 0, -6, -8, -24, 0], rtol=1e-6)
    assert optimizer.last_grad_norm == pytest.approx(13e20, rel=1e-6)


def test_missing_gradients_and_float8_statistics_are_not_clipped():
    weight, unused, statistic = (keras.Variable(0.0) for _ in range(3))
    statistic.overwrite_with_gradient = True
    optimizer = toe.ScheduledOptimizer(SGD(1.0), max_grad_norm=1.0)
    optimizer.build([weight, unused, statistic])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply([tf.constant(4.0), None, tf.constant(9.0)])
    assert [v.numpy() for v in (weight, unused, statistic)] == [-1, 0, 9]


def stepper(optimizer, mode):
    weight = keras.Variable([0.0, 0.0])
    apply = in_mode(lambda gradient: optimizer.apply([gradient], [weight]), mode)

    def step(*gradient):
        apply(tf.constant(gradient, tf.float32))
        return weight.numpy().tolist()

    return step


def test_non_finite_norm_skips_the_whole_update(mode):
    optimizer = toe.ScheduledOptimizer(AdamW(weight_decay=0.1), ramp(), None, 1.0)
    step = stepper(optimizer, mode)
    weights, before = step(3, 4), state(optimizer.inner_optimizer)
    for bad in (np.nan, np.inf):
        assert step(1, bad) == weights
        assert not np.isfinite(optimizer.last_grad_norm)
    np.testing.assert_equal(state(optimizer.inner_optimizer), before)
    assert step(3, 4) != weights
    assert (optimizer.skipped_steps, optimizer.get_lr()) == (2, 3)


class UntrackedMomentum(keras.optimizers.Optimizer):
    def __init__(self):
        super().__init__(1.0)
        self.velocity = tf.Variable([0.0, 0.0])

    def update_step(self, gradient, variable, learning_rate):
        variable.assign_sub(learning_rate * self.velocity.assign_add(gradient))


def test_skipping_spares_state_that_keras_does_not_list(mode):
    step = stepper(toe.ScheduledOptimizer(UntrackedMomentum(), None, None, 9), mode)
    assert [step(1, 2), step(np.nan, 2), step(0, 0)] == [[-1, -2], [-1, -2], [-2, -4]]


def test_without_clipping_the_norm_is_reported_and_nothing_is_skipped():
    optimizer = toe.ScheduledOptimizer(SGD(1.0, loss_scale_factor=2.0))
    step = stepper(optimizer, "eager")
    assert step(6, 8) == [-3, -4]
    assert optimizer.last_grad_norm == 5
    assert np.isnan(step(np.nan, 0)[0])
    assert optimizer.skipped_steps == 0


def test_accumulated_gradients_are_clipped_and_skipped_as_one(mode):
    inner = SGD(gradient_accumulation_steps=2)
    optimizer = toe.ScheduledOptimizer(inner, ramp(), max_grad_norm=2.5)
    step = stepper(optimizer, mode)
    assert [step(106, 0), step(-100, 8)] == [[0, 0], [-1.5, -2]]
    assert step(np.nan, 0) == [-1.5, -2]
    assert optimizer.last_grad_norm == 5
    assert [step(1, 1), step(2, 0), step(0, 2)] == [[-1.5, -2]] * 2 + [[-3.5, -4]]
    assert (optimizer.skipped_steps, int(optimizer.iterations)) == (1, 2)


@pytest.mark.parametrize(
    ("mode", "scaled"), [("eager", False), ("graph", False), ("graph", True)]
)
def test_two_replicas(strategy, mode, scaled):
    with strategy.scope():
        weight = keras.Variable([0.0, 0.0])
        outer = optimizer = toe.ScheduledOptimizer(SGD(), ramp(), max_grad_norm=2.5)
        if scaled:
            outer = LossScaleOptimizer(optimizer, initial_scale=1.0)
            outer.build([weight])  # In a trace, older versions fail at this.

    def replica_step(gradients):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        outer.apply([gradients[replica]], [weight])

    run = in_mode(lambda gradients: strategy.run(replica_step, (gradients,)), mode)

    def step(*gradients):
        run(tf.constant(gradients, tf.float32))
        first, second = strategy.experimental_local_results(weight.value)
        assert first.numpy().tolist() == second.numpy().tolist()
        return first.numpy().tolist()

    assert step([103, 0], [-100, 4]) == [-1.5, -2]
    assert optimizer.last_grad_norm == 5
    assert step([1, 1], [np.nan, 1]) == [-1.5, -2]
    assert step([1, 0], [0, 1]) == [-3.5, -4]
    optimizer.set_scheduler(ramp(10.0), 2)
    assert [step([1, 0], [0, 0])[0] for _ in range(3)] == [-13.5, -24.5, -35.5]
    assert optimizer.skipped_steps == 1


@pytest.mark.slow
def test_fit_on_two_replicas_equals_one(strategy):
    def make():
        return toe.ScheduledOptimizer(SGD(momentum=0.5), ramp(), max_grad_norm=0.01)

    with strategy.scope():
        mirrored = fitted(make())
    expected = flat_weights(fitted(make()))
    np.testing.assert_allclose(flat_weights(mirrored), expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("accumulation", [None, 2])
def test_hot_path_has_gpu_kernels_and_no_python(dtype, accumulation):
    variables = [keras.Variable(np.zeros((3, 1)), dtype=dtype) for _ in range(2)]
    inner = SGD(gradient_accumulation_steps=accumulation)
    optimizer = toe.ScheduledOptimizer(inner, toe.LinearWarmup(0.1, 3), None, 1.0)

    def step(gradient):
        sparse = tf.IndexedSlices(gradient, tf.constant([0, 0, 1]), tf.constant([3, 1]))
        optimizer.apply([gradient, sparse], variables)

    traced = tf.function(step).get_concrete_function(tf.ones((3, 1), dtype))
    assert "L2Loss" in assert_runs_on_a_gpu(traced)


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (lambda: toe.IRpropPlus(), {}, ValueError, "IRpropPlus needs the loss"),
        (lambda: SGD, {}, TypeError, "must be a Keras optimizer"),
        (lambda: LossScaleOptimizer(SGD()), {}, ValueError, "Put it outside"),
        (
            lambda: SGD(loss_scale_factor=8.0),
            {"max_grad_norm": 1},
            ValueError,
            "clip scaled gradients",
        ),
        (lambda: SGD(ramp()), {"scheduler": ramp()}, ValueError, "two schedules"),
        (
            lambda: SGD(lambda: 0.1),
            {"scheduler": toe.ReduceOnPlateau()},
            ValueError,
            "two schedules",
        ),
        (lambda: toe.ScheduledOptimizer(SGD()), {}, ValueError, "two schedules"),
        (SGD, {"max_grad_norm": -1}, ValueError, "max_grad_norm=-1"),
        (
            SGD,
            {"scheduler": ramp(), "scheduler_period": -1},
            ValueError,
            "scheduler_period=-1",
        ),
    ],
)
def test_refusals(make, arguments, error, message):
    with pytest.raises(error, match=message):
        toe.ScheduledOptimizer(make(), **arguments)


def test_bad_steps_change_nothing():
    weight, one = keras.Variable(0.0), tf.constant(1.0)
    optimizer = toe.ScheduledOptimizer(SGD(), ramp(), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="not built"):
        optimizer.apply([one])
    optimizer.build([weight])
    before = state(optimizer)
    for grads, variables, message in [
        ([one, one], None, "each of 1 variables"),
        ([None], None, "No gradients"),
        ([one], [keras.Variable(0.0)], "Unknown variable"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.apply(grads, variables)
    np.testing.assert_equal(state(optimizer), before)
    with pytest.raises(ValueError, match="max_grad_norm=-2"):
        optimizer.max_grad_norm = -2.0
    optimizer.inner_optimizer.learning_rate = ramp()
    with pytest.raises(ValueError, match="two schedules"):
        optimizer.apply([one])
    assert weight.numpy() == 0
