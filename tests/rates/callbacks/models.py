"""Models whose one weight shows what an optimizer has applied."""

import keras
import numpy as np
import tensorflow as tf


@keras.saving.register_keras_serializable(package="tests")
def downhill(y, prediction):
    return -prediction


def sloped(optimizer, **options):
    """In `fit`, the weight starts at 0 and its gradient is always -1."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer, downhill, **options)
    return model


class OwnOptimizer(keras.Model):
    """As a GAN: it has no `call`, and does not use the compiled optimizer."""

    def __init__(self, own):
        super().__init__()
        self.part, self.own = sloped(None), own
        self.compile()

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(self.part(data[0]))
        weights = self.part.trainable_weights
        self.own.apply(tape.gradient(loss, weights), weights)
        return {"own_loss": loss}

    def loss_of(self, prediction):
        return -tf.reduce_mean(prediction)


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise InterruptedError


def fit(model, callbacks, epochs=3, **options):
    """Train for epochs of four batches, and return the logs."""
    ones = np.ones((8, 1), "float32")
    return model.fit(ones, ones, 2, epochs, 0, callbacks, **options).history
