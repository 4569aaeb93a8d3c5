"""Each of Keras's callbacks works in `fit_full_batch`, or is refused beforehand."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model

X, Y = small_data(12)


def compiled(optimizer, **options):
    model = small_model()
    model.compile(optimizer, "mse", run_eagerly=True, **options)
    return model


def run(model, *given, **options):
    options = {"max_iterations": 4, "report_every": 2} | options
    options.setdefault("optimizer", model.optimizer)
    return toe.fit_full_batch(model, X, Y, callbacks=given, **options)


def test_these_are_all_the_callbacks_that_keras_has():
    kinds = {name for name in dir(callbacks) if name[0].isupper()}
    assert kinds - {"Callback", "CallbackList", "OrbaxCheckpoint"} == {
        *("CSVLogger", "EarlyStopping", "ModelCheckpoint"),  # In test_fit.py.
        *("BackupAndRestore", "History", "LambdaCallback", "LearningRateScheduler"),
        *("ProgbarLogger", "ReduceLROnPlateau", "RemoteMonitor", "SwapEMAWeights"),
        *("TensorBoard", "TerminateOnNaN"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 5])
def test_the_history_has_the_names_of_fit_and_the_values_of_evaluate(batch_size):
    def two_headed():
        inputs = keras.Input((3,))
        heads = {name: keras.layers.Dense(1, name=name)(inputs) for name in "ab"}
        model = keras.Model(inputs, heads)
        losses, metrics = {"a": "mse", "b": "mse"}, {"a": ["mae"]}
        model.compile("sgd", losses, metrics=metrics, run_eagerly=True)
        return model

    model, y = two_headed(), {"a": Y, "b": -Y}
    names = two_headed().fit(X, y, validation_split=0.25, verbose=0).history.keys()
    options = {"max_iterations": 3, "report_every": 2, "batch_size": batch_size}
    toe.fit_full_batch(model, X, y, validation_split=0.25, **options)
    history = model.history
    assert (history.history.keys(), history.epoch) == (names, [0, 1])
    for prefix, rows in [("", slice(9)), ("val_", slice(9, 12))]:
        part = {name: target[rows] for name, target in y.items()}
        logs = model.evaluate(X[rows], part, verbose=0, return_dict=True)
        for name, value in logs.items():
            assert history.history[prefix + name][-1] == pytest.approx(value, rel=1e-5)


def test_the_history_is_the_same_without_callbacks():
    found = []
    for given in ([], [callbacks.History()]):
        model = compiled(toe.LBFGS())
        losses = run(model, *given, max_iterations=5).history["loss"]
        found.append((model.history.history, model.history.epoch))
    assert found[0] == found[1] == ({"loss": [losses[i] for i in (1, 3, 4)]}, [0, 1, 2])


def test_loggers_get_each_epoch(tmp_path, capsys, monkeypatch):
    posted = []
    requests = types.SimpleNamespace(post=lambda _, json, **__: posted.append(json))
    monkeypatch.setattr("keras.src.callbacks.remote_monitor.requests", requests)
    given = [callbacks.RemoteMonitor(send_as_json=True), callbacks.ProgbarLogger()]
    model = compiled(toe.LBFGS(), metrics=["mae"])
    losses = run(model, *given, callbacks.TerminateOnNaN()).history["loss"]
    assert [logs["loss"] for logs in posted] == losses[1::2]
    assert posted[-1]["mae"] == pytest.approx(abs(model(X).numpy() - Y).mean())
    assert "Epoch 2/2" in capsys.readouterr().out


def test_tensorboard(tmp_path):
    pytest.importorskip("tensorboard")
    board = callbacks.TensorBoard(tmp_path, histogram_freq=1, update_freq=1)
    result = run(compiled(toe.LBFGS()), board, validation_data=(X, Y))
    (path,) = (tmp_path / "train").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(path))
    values = [value for event in events for value in event.summary.value]
    losses = [tf.make_ndarray(v.tensor) for v in values if v.tag == "epoch_loss"]
    assert losses == pytest.approx(result.history["loss"][1::2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: callbacks.LearningRateScheduler(lambda epoch: 0.1 / 10**epoch),
        lambda: callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=np.inf),
    ],
)
def test_callbacks_that_set_the_rate_act_as_in_fit(make):
    ours, theirs = (compiled(keras.optimizers.SGD(0.1)) for _ in range(2))
    run(ours, make(), max_iterations=3, report_every=1)
    theirs.fit(X, Y, epochs=3, callbacks=[make()], verbose=0)
    np.testing.assert_allclose(flat_weights(ours), flat_weights(theirs), atol=1e-6)
    assert ours.optimizer.learning_rate.numpy() < 0.02


def averaging():
    return keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("swap", "scaled"), [(None, False), (False, False), (True, False), (True, True)]
)
def test_averaged_weights_end_as_in_fit(swap, scaled):
    def wrapped():
        optimizer = toe.ScheduledOptimizer(averaging())
        return keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer

    def given():
        return [] if swap is None else [callbacks.SwapEMAWeights(swap)]

    ours, theirs = (compiled(wrapped()) for _ in range(2))
    options = {"validation_data": (X, Y)} if swap is not None else {}
    result = run(ours, *given(), report_every=1, **options)
    theirs.fit(X, Y, epochs=4, callbacks=given(), verbose=0, **options)
    np.testing.assert_allclose(flat_weights(ours), flat_weights(theirs), atol=1e-6)
    assert result.loss == pytest.approx(theirs.evaluate(X, Y, verbose=0), rel=1e-5)


def test_one_cycle_and_the_logger_act_as_in_fit():
    def given():
        return toe.OneCycleScheduler(0.1, cycle_momentum=False), toe.OptimizerLogger()

    ours, theirs = (compiled(keras.optimizers.SGD(momentum=0.9)) for _ in range(2))
    run(ours, *given(), report_every=1, max_iterations=6)
    rates = ours.history.history["learning_rate"]
    history = theirs.fit(X, Y, epochs=6, callbacks=given(), verbose=0).history
    np.testing.assert_allclose(rates, history["learning_rate"], rtol=1e-6)
    np.testing.assert_allclose(flat_weights(ours), flat_weights(theirs), atol=1e-6)


def scheduled():
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 5))


@pytest.mark.parametrize(
    ("callback", "own", "used", "message"),
    [
        (callbacks.ReduceLROnPlateau, toe.LBFGS, None, "has none"),
        (lambda: callbacks.LearningRateScheduler(float), toe.BFGS, None, "has none"),
        (callbacks.ReduceLROnPlateau, scheduled, None, "follows a schedule"),
        (callbacks.SwapEMAWeights, averaging, toe.LBFGS, "own optimizer"),
        (callbacks.SwapEMAWeights, toe.LBFGS, None, "use_ema"),
        (lambda: toe.OneCycleScheduler(0.1), averaging, toe.LBFGS, "own optimizer"),
        (toe.QuasiNewtonMonitor, toe.LBFGS, toe.BFGS, "own optimizer"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(callback, own, used, message):
    model = compiled(own())
    began = callbacks.LambdaCallback(on_train_begin=pytest.fail)
    with pytest.raises(ValueError, match=message):
        run(model, began, callback(), optimizer=used() if used else model.optimizer)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize(
    ("policy", "save_freq"), [("float32", 1), ("mixed_float16", "epoch")]
)
def test_a_restart_runs_what_is_left_whatever_the_epochs(tmp_path, policy, save_freq):
    keras.config.set_dtype_policy(policy)

    def attempt(every, *more):
        model = compiled(toe.LBFGS())
        run(model, optimizer=None, max_iterations=1)  # The count does not start at 0.
        backup = callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq)
        run(model, backup, *more, optimizer=None, max_iterations=6, report_every=every)
        return model.optimizer.iterations.numpy(), flat_weights(model)

    unbroken = attempt(6)
    crash = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
    with pytest.raises(ZeroDivisionError):
        attempt(1, crash)
    np.testing.assert_equal(attempt(3), (7, unbroken[1]))
    assert not list(tmp_path.iterdir())
