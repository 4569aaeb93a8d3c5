import keras
import numpy as np
import pytest

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tests.rates.callbacks.models import Crash

#: Only the first metric counts as an improvement, so every later one cuts.
ALWAYS_CUT = {"factor": 0.5, "patience": 1, "min_delta": 100.0}


def compiled(rule=None, optimizer=None, **options):
    model = small_model()
    optimizer = optimizer or toe.ScheduledOptimizer(keras.optimizers.Adam(0.25), rule)
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, callbacks, epochs=3, **options):
    options.setdefault("validation_data", small_data(16, seed=1))
    return model.fit(
        *small_data(), 24, epochs, 0, callbacks, shuffle=False, **options
    ).history


class Closeness(keras.metrics.Accuracy):
    """Keras takes accuracies to rise, whatever their name."""

    def update_state(self, y_true, y_pred, sample_weight=None):
        close = keras.ops.cast(keras.ops.abs(y_true - y_pred) < 0.2, "float32")
        super().update_state(keras.ops.ones_like(close), close)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("monitor", "direction"),
    [("val_loss", "min"), ("loss", "min"), ("val_close", "max")],
)
def test_same_run_as_with_the_keras_callback(monitor, direction):
    settings = {"factor": 0.7, "patience": 1, "min_delta": 0.01, "cooldown": 2}
    ours = compiled(toe.ReduceOnPlateau(**settings), metrics=[Closeness("close")])
    stock = compiled(None, keras.optimizers.Adam(0.25), metrics=[Closeness("close")])
    found = fit(ours, [toe.PlateauMonitor(monitor)], 8)
    # Ours must find the direction itself. Keras 3.10 would guess from the name.
    callback = keras.callbacks.ReduceLROnPlateau(monitor, mode=direction, **settings)
    expected = fit(stock, [callback], 8)
    assert found == expected
    assert len(set(found["learning_rate"])) > 1
    np.testing.assert_equal(flat_weights(ours), flat_weights(stock))


class Swap(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 3:
            rule = toe.WarmupReduceOnPlateau(0.2, 3, 0.05, **ALWAYS_CUT)
            toe.ScheduledOptimizer.of(self.model).set_scheduler(rule)


@pytest.mark.slow
def test_backup_and_restore_in_warmup_after_a_cut_and_after_a_swap(tmp_path):
    def run(*callbacks):
        model = compiled(toe.WarmupReduceOnPlateau(0.1, 3, **ALWAYS_CUT))
        history = fit(model, [*callbacks, Swap(), toe.PlateauMonitor()], 7)
        return flat_weights(model), history["learning_rate"]

    expected, rates = run()
    np.testing.assert_allclose(rates, [0.2 / 3, 0.1, 0.1, 0.15, 0.2, 0.2, 0.1], 1e-6)
    for epoch in (1, 3, 4, 5):
        with pytest.raises(InterruptedError):
            run(keras.callbacks.BackupAndRestore(tmp_path), Crash(epoch))
    found, last_rates = run(keras.callbacks.BackupAndRestore(tmp_path))
    assert last_rates == rates[5:]
    np.testing.assert_equal(found, expected)


def test_a_checkpoint_that_is_listed_first_holds_the_epochs_cut(tmp_path):
    model, path = compiled(toe.ReduceOnPlateau(**ALWAYS_CUT)), tmp_path / "last.keras"
    start = model.optimizer.get_lr()
    fit(model, [keras.callbacks.ModelCheckpoint(path), toe.PlateauMonitor("loss")], 3)
    saved = keras.models.load_model(path).optimizer.get_lr()
    assert saved == model.optimizer.get_lr() < start


@pytest.mark.slow
def test_counters_run_on_across_fits_and_skip_what_is_no_validation():
    keras.config.set_dtype_policy("mixed_float16")
    model, monitor = compiled(toe.ReduceOnPlateau(**ALWAYS_CUT)), toe.PlateauMonitor()
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert fit(model, [monitor], 2)["learning_rate"] == [0.25, 0.25]
    with pytest.raises(InterruptedError):
        fit(model, [monitor, Crash(0)])
    model.evaluate(*small_data(), callbacks=[monitor], verbose=0)
    rates = fit(model, [monitor], 4, validation_freq=2)["learning_rate"]
    assert rates == [0.125, 0.125, 0.0625, 0.0625]


def test_missing_name_lists_the_logs_after_the_first_epoch():
    model = compiled(toe.ReduceOnPlateau())
    with pytest.raises(ValueError, match=r"'val_los'.*hold: 'loss', 'val_loss'\."):
        fit(model, [toe.PlateauMonitor("val_los")])
    with pytest.raises(ValueError, match=r"hold: 'loss'\..*validation data"):
        fit(model, [toe.PlateauMonitor()], validation_data=None)
    assert int(model.optimizer.iterations) == 4


def test_unknown_direction_needs_a_mode():
    score = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=-epoch)
    )
    model, callbacks = compiled(toe.ReduceOnPlateau()), [score]
    callbacks.append(toe.PlateauMonitor("score"))
    with pytest.raises(ValueError, match="Give the plateau rule `mode='min'`"):
        fit(model, callbacks)
    model.optimizer.set_scheduler(toe.ReduceOnPlateau(0.5, 1, mode="max"))
    assert fit(model, callbacks)["learning_rate"] == [0.25, 0.25, 0.125]


def test_refusals():
    with pytest.raises(ValueError, match="ScheduledOptimizer, but found SGD"):
        fit(compiled(optimizer=keras.optimizers.SGD()), [toe.PlateauMonitor()])
    with pytest.raises(ValueError, match="found no optimizer"):
        toe.ScheduledOptimizer.of(small_model())
    with pytest.raises(TypeError, match="name of a metric"):
        toe.PlateauMonitor(toe.ReduceOnPlateau())
