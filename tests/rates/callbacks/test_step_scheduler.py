import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import compile_options, in_mode
from tf_optim_extras import UsageWarning

SGD = keras.optimizers.SGD


class Halve:
    """Halves the rate, and remembers how it was called."""

    def __init__(self):
        self.calls = []

    def __call__(self, lr, step):
        assert (type(lr), type(step)) == (float, int)
        self.calls.append((lr, step))
        return lr / 2


def halvings(count, first=1):
    return [(2.0 ** (1 - k), k) for k in range(first, first + count)]


def make_model(optimizer, **options):
    """One weight with a gradient of -x, so at x = 1 it sums the rates applied."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, negated, **options)
    return model


@keras.saving.register_keras_serializable(package="tests")
def negated(_, output):
    return -output


def fit(model, inputs, *callbacks, batch_size=1, **options):
    x = np.array(inputs, "float32")[:, None]
    options |= {"callbacks": list(callbacks), "shuffle": False, "verbose": 0}
    return model.fit(x, x, batch_size, **options).history


def applied(model):
    return model.get_weights()[0].item()


def test_each_result_governs_the_next_update_across_epochs_and_fits(mode):
    model, halve = make_model(SGD(1.0), **compile_options(mode)), Halve()
    callback = toe.StepLearningRateScheduler(halve)
    logs = fit(model, [1, 1], callback, epochs=2)
    fit(model, [1, 1], callback)

    assert halve.calls == halvings(6)
    assert applied(model) == 2 - 2**-5
    assert logs["learning_rate"] == [1 / 4, 1 / 16]
    assert callback.history == [(k, 2.0**-k) for k in range(1, 7)]


def test_history_and_output_list_only_changes(capsys):
    callback = toe.StepLearningRateScheduler(
        lambda lr, step: np.float32(0.25) if step == 2 else lr, verbose=True
    )
    fit(make_model(SGD(0.1)), [1] * 4, callback)
    assert callback.history == [(2, 0.25)]
    assert capsys.readouterr().out.strip() == "Step 2: the learning rate is now 0.25."


def test_count_runs_on_after_a_reload(tmp_path):
    model, halve = make_model(SGD(1.0)), Halve()
    fit(model, [1, 1], toe.StepLearningRateScheduler(halve))
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    fit(model, [1, 1], toe.StepLearningRateScheduler(halve))
    assert halve.calls == halvings(4)


@pytest.mark.parametrize("order", [1, -1])
def test_backup_and_restore(order, tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("crash")

    def run(*extra):
        model = make_model(SGD(1.0))
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        pair = [toe.StepLearningRateScheduler(halve), backup][::order]
        fit(model, [1, 1], *pair, *extra, epochs=3)
        return model

    halve = Halve()
    with pytest.raises(RuntimeError, match="crash"):
        run(keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    assert applied(run()) == 2 - 2**-5
    assert halve.calls == halvings(6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.LossScaleOptimizer(SGD(1.0)),
        lambda: toe.ScheduledOptimizer(SGD(1.0), max_grad_norm=5),
    ],
)
def test_skipped_steps_are_not_updates(make):
    model, halve = make_model(make()), Halve()
    fit(model, [np.inf, 1, np.inf, 1, 1], toe.StepLearningRateScheduler(halve))
    assert halve.calls == halvings(3)
    assert applied(model) == 1.75


def test_micro_steps_are_not_updates():
    model, halve = make_model(SGD(1.0, gradient_accumulation_steps=3)), Halve()
    fit(model, [1] * 5, toe.StepLearningRateScheduler(halve), epochs=2)
    assert halve.calls == halvings(3)
    assert applied(model) == 1.75


def test_every_replica_gets_the_rate(strategy):
    with strategy.scope():
        model, halve = make_model(SGD(1.0)), Halve()
    fit(model, [1] * 6, toe.StepLearningRateScheduler(halve), batch_size=2)
    assert halve.calls == halvings(3)
    copies = strategy.experimental_local_results(model.weights[0].value)
    assert [copy.numpy().item() for copy in copies] == [1.75, 1.75]


def test_steps_per_execution_sees_every_step_and_warns_once():
    model, halve = make_model(SGD(1.0), steps_per_execution=4), Halve()
    with pytest.warns(UsageWarning, match="steps_per_execution") as warned:
        fit(model, [1] * 6, toe.StepLearningRateScheduler(halve), epochs=2)
    assert sum(w.category is UsageWarning for w in warned) == 1
    assert halve.calls == halvings(12)
    assert applied(model) == 4 + 2 / 2**4 + 4 / 2**6 + 2 / 2**10


def test_beside_reduce_lr_on_plateau():
    halve = Halve()
    # The loss keeps falling, so "max" cuts after every epoch but the first.
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.25, 0, mode="max")
    callback = toe.StepLearningRateScheduler(halve)
    fit(make_model(SGD(1.0)), [1], callback, plateau, epochs=4)
    assert halve.calls == [(1, 1), (1 / 2, 2), (1 / 16, 3), (1 / 128, 4)]


@pytest.mark.filterwarnings("ignore:IRpropMinus is training on mini-batches")
def test_with_rprop_the_rate_multiplies_the_move():
    model = make_model(toe.IRpropMinus(step_inc=1.5, step_init=1.0))
    fit(model, [1] * 3, toe.StepLearningRateScheduler(Halve()))
    assert applied(model) == 1 + 1.5 / 2 + 1.5**2 / 4


def test_a_tiny_decay_does_not_stall():
    optimizer = SGD(0.1)
    callback = toe.StepLearningRateScheduler(lambda lr, step: lr * (1 - 1e-9))
    for _ in range(1000):
        optimizer.iterations.assign_add(1)
        callback.step(optimizer)
    expected = 0.1 * (1 - 1e-9) ** 1000
    assert callback.history[-1] == (1000, pytest.approx(expected, rel=1e-12))
    assert optimizer.learning_rate.numpy() == np.float32(expected) < np.float32(0.1)


def make_step(optimizer, mode="eager"):
    weight = keras.Variable(0.0)
    optimizer.build([weight])
    step = in_mode(
        lambda g: optimizer.apply([optimizer.scale_loss(-g)], [weight]), mode
    )
    return weight, lambda gradient=1.0: step(tf.constant(gradient))


def test_custom_loop(mode):
    optimizer, halve = SGD(1.0, gradient_accumulation_steps=2), Halve()
    weight, train = make_step(optimizer, mode)
    callback = toe.StepLearningRateScheduler(halve)
    for _ in range(6):
        train()
        callback.step(optimizer)
    assert halve.calls == halvings(3)
    assert float(weight) == 1.75


@pytest.mark.parametrize(
    ("make", "earlier", "gradients", "steps"),
    [
        (lambda: SGD(1.0), 4, [1.0, 1.0], [5, 6]),
        (lambda: SGD(1.0, gradient_accumulation_steps=2), 4, [1.0, 1.0], [3]),
        (lambda: SGD(1.0, gradient_accumulation_steps=2), 3, [1.0, 1.0], [2]),
        (lambda: keras.optimizers.LossScaleOptimizer(SGD()), 2, [np.inf, 1.0], [3]),
        (lambda: keras.optimizers.LossScaleOptimizer(SGD()), 2, [1.0, 1.0], [3, 4]),
        (lambda: toe.ScheduledOptimizer(SGD(), max_grad_norm=1), 2, [np.inf, 1.0], [3]),
    ],
)
def test_a_resumed_loop_covers_only_its_own_steps(make, earlier, gradients, steps):
    optimizer, halve = make(), Halve()
    _, train = make_step(optimizer)
    for _ in range(earlier):
        train()
    callback = toe.StepLearningRateScheduler(halve)
    for gradient in gradients:
        train(gradient)
        callback.step(optimizer)
    assert [step for _, step in halve.calls] == steps


def test_an_ambiguous_first_call_warns():
    optimizer = keras.optimizers.LossScaleOptimizer(SGD(), dynamic_growth_steps=1)
    make_step(optimizer)[1]()
    with pytest.warns(UsageWarning, match="start=True"):
        toe.StepLearningRateScheduler(Halve()).step(optimizer)


def test_start_covers_all_later_updates():
    optimizer, halve = SGD(1.0), Halve()
    callback = toe.StepLearningRateScheduler(halve)
    optimizer.iterations.assign(100)
    callback.step(optimizer, start=True)
    optimizer.iterations.assign(103)
    with pytest.warns(UsageWarning, match="Several updates"):
        callback.step(optimizer)
    assert [step for _, step in halve.calls] == [101, 102, 103]


def test_step_refuses_to_be_traced():
    callback, optimizer = toe.StepLearningRateScheduler(Halve()), SGD()
    with pytest.raises(ValueError, match="outside"):
        tf.function(lambda: callback.step(optimizer))()


WARMUP = toe.LinearWarmup(1.0, 2, 0.5)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: SGD(WARMUP), "schedule"),
        (lambda: SGD(lambda: 0.1), "schedule"),
        (lambda: keras.optimizers.LossScaleOptimizer(SGD(WARMUP)), "schedule"),
        (lambda: toe.ScheduledOptimizer(SGD(), WARMUP), "schedule"),
        (lambda: toe.ScheduledOptimizer(SGD(), toe.ReduceOnPlateau()), "schedule"),
        (lambda: toe.LBFGS(), "LBFGS has none"),
    ],
)
def test_refuses_an_optimizer_whose_rate_is_not_free(make, text):
    model = make_model(make())
    with pytest.raises(ValueError, match=text):
        fit(model, [1], toe.StepLearningRateScheduler(Halve()))
    assert applied(model) == 0


@pytest.mark.slow
def test_takes_over_from_an_expired_scheduler_and_refuses_a_new_one():
    optimizer, halve = toe.ScheduledOptimizer(SGD(), WARMUP, 3), Halve()
    weight, train = make_step(optimizer, "graph")
    callback = toe.StepLearningRateScheduler(halve)
    for step in range(5):
        train()
        if step >= 3:
            callback.step(optimizer)
    assert halve.calls == [(1, 4), (0.5, 5)]
    assert float(weight) == 0.5 + 0.75 + 1 + 1 + 0.5

    optimizer.set_scheduler(WARMUP, 10)
    train()
    with pytest.raises(ValueError, match="schedule"):
        callback.step(optimizer)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e39, -0.1, None, "0.1", [0.1], True])
def test_a_bad_result_leaves_the_rate(bad):
    optimizer = SGD(0.5)
    optimizer.iterations.assign(1)
    with pytest.raises((TypeError, ValueError), match="`learning_rate_function` must"):
        toe.StepLearningRateScheduler(lambda lr, step: bad).step(optimizer)
    assert float(optimizer.learning_rate) == 0.5


@pytest.mark.parametrize("function", [0.1, WARMUP, lambda step: 0.1])
def test_bad_function(function):
    with pytest.raises(TypeError, match="learning_rate_function"):
        toe.StepLearningRateScheduler(function)
