import keras
import numpy as np
import pytest

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model

pytestmark = pytest.mark.usefixtures("float64")


def fit(
    epochs, callbacks, batch_size=48, jit_compile=False, tolerance=1e-8, eager=False
):
    model, (x, y) = small_model(), small_data()
    model.compile(
        toe.LBFGS(tolerance=tolerance),
        "mse",
        jit_compile=jit_compile,
        run_eagerly=eager,
    )
    model.fit(
        x, y, batch_size, epochs, 0, callbacks, validation_data=(x, y), shuffle=False
    )
    return model


@pytest.mark.slow
@pytest.mark.parametrize("eager", [True, False])
def test_validation_and_checkpoints_see_accepted_points(tmp_path, eager):
    checkpoint = keras.callbacks.ModelCheckpoint(
        tmp_path / "{epoch}.weights.h5", save_weights_only=True
    )
    model = fit(12, [checkpoint, toe.QuasiNewtonMonitor()], eager=eager)
    history, (x, y) = model.history.history, small_data()
    np.testing.assert_allclose(history["val_loss"], history["loss"], rtol=1e-12)
    logged = sorted(set(history["loss"]), reverse=True)
    accepted = model.optimizer.result.history["loss"]
    assert logged[1:] == accepted if eager else logged == accepted[9::10]
    np.testing.assert_array_equal(
        flat_weights(model), flat_weights(fit(12, [], eager=eager))
    )
    for epoch, loss in enumerate(history["loss"], 1):
        model.load_weights(tmp_path / f"{epoch}.weights.h5")
        assert np.mean((model(x) - y) ** 2) == pytest.approx(loss, rel=1e-12)


@pytest.mark.slow
def test_fit_stops_on_convergence():
    model = fit(500, [toe.QuasiNewtonMonitor()], tolerance=0.02)
    result = model.optimizer.result
    assert result.success
    assert len(model.history.epoch) == max(-(-result.iterations // 10), 2)
    assert result.evaluations < 100


@pytest.mark.slow
def test_mini_batches_are_refused_at_once_under_xla():
    steps = []
    count = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: steps.append(1)
    )
    with pytest.raises(ValueError, match=r"batch_size=len\(x\)"):
        fit(5, [toe.QuasiNewtonMonitor(), count], batch_size=8, jit_compile=True)
    assert len(steps) == 2


def test_another_optimizer_is_refused():
    model = small_model()
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="its optimizer is Adam"):
        model.fit(*small_data(), callbacks=[toe.QuasiNewtonMonitor()], verbose=0)
