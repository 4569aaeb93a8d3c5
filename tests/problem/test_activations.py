import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode, small_data, small_model


def test_tanh_and_its_first_two_derivatives(mode):
    def derivatives(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = toe.tanh(x)
            slope = inner.gradient(y, x)
        return y, slope, outer.gradient(slope, x)

    x = np.linspace(-30, 30, 121)
    expected = np.tanh(x), np.cosh(x) ** -2, -2 * np.tanh(x) * np.cosh(x) ** -2
    found = in_mode(derivatives, mode)(tf.constant(x))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
def test_the_drivers_lend_it_to_layers_only_for_the_loss(float64, eager):
    model, (x, y), seen = small_model(), small_data(), []
    layer = model.layers[0]
    layer.bias.assign(np.full(5, 25.0))  # Saturated, so that 1 − y² is exactly 0.
    model.compile(loss="mse", run_eagerly=eager)
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(layer.get_config()["activation"])
    )
    start = layer.bias.numpy()
    sgd = keras.optimizers.SGD(1e30)
    toe.fit_full_batch(model, x, y, optimizer=sgd, max_iterations=1, callbacks=[watch])
    np.testing.assert_array_equal(layer.bias, start)
    assert seen == ["tanh"]
    with pytest.raises(ZeroDivisionError):
        toe.minimize(lambda: 1 / 0, model)
    assert layer.activation is keras.activations.tanh


def test_tanh_is_saved_with_a_model(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, toe.tanh)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].activation is toe.tanh
