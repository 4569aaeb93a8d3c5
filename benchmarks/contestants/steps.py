"""Keras training steps: an update alone, many tensors, and `fit` on the digits."""

import itertools

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome


class Update(Contestant):
    """The "update" workload. Its "loss" is a checksum of the weights."""

    packages = ("tensorflow", "keras", "tf_optim_extras")

    def __init__(self, method, jit_compile):
        sets = [list(map(tf.constant, s)) for s in workloads.update_gradients()]
        self.gradients = itertools.cycle(sets)
        self.weights = [keras.Variable(tf.zeros_like(g)) for g in sets[0]]
        optimizer = keras.optimizers.Adam() if method == "Adam" else toe.IRpropMinus()
        optimizer.build(self.weights)
        self.step = tf.function(optimizer.apply, jit_compile=jit_compile)

    def run(self, iterations, watch=None):
        for gradients in itertools.islice(self.gradients, iterations):
            self.step(gradients)
        return Outcome(iterations, loss=float(np.abs(self.weights[-1].numpy()).sum()))


class ManyTensors(Contestant):
    """A deep, narrow network: Adam in `model.fit` under XLA, ours in their driver."""

    packages = Update.packages

    def __init__(self, method, tensors):
        layers = [
            keras.layers.Dense(4, "tanh", kernel_initializer="identity")
            for _ in range(tensors // 2)
        ]
        self.model = keras.Sequential([keras.Input((4,)), *layers])
        self.data = np.random.default_rng(0).standard_normal((2, 32, 4), np.float32)
        self.ours = method != "Adam"
        optimizer = getattr(toe if self.ours else keras.optimizers, method)()
        self.model.compile(optimizer, "mse", jit_compile=True)

    def run(self, iterations, watch=None):
        if self.ours:
            toe.fit_full_batch(self.model, *self.data, max_iterations=iterations)
        else:
            self.model.fit(*self.data, epochs=iterations, verbose=0)
        return Outcome(iterations)


class _EmptyCallback(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        pass


class Fit(Contestant):
    """Steps of `model.fit` in batches of 32, all in one epoch."""

    packages = Update.packages

    def __init__(self, setup):
        from examples import digits

        schedule = keras.optimizers.schedules.CosineDecay(1e-3, 10**6)
        optimizer, self.callbacks = keras.optimizers.Adam(), []
        if setup == "wrapper":
            optimizer = toe.ScheduledOptimizer(optimizer, schedule, max_grad_norm=1.0)
        elif setup == "inner":
            optimizer = keras.optimizers.Adam(schedule, global_clipnorm=1.0)
        elif setup == "callback":
            decay = toe.StepLearningRateScheduler(lambda rate, step: rate * 0.99999)
            self.callbacks = [decay]
        else:
            self.callbacks = [_EmptyCallback()]
        self.model = digits.make_model()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.model.compile(optimizer, loss)
        rows = tf.data.Dataset.from_tensor_slices(digits.load()[0])
        batches = rows.batch(32, drop_remainder=True).cache().repeat().prefetch(4)
        # With autotuning, `fit` can idle at its end until 1.27 or 2.55 s have passed.
        options = tf.data.Options()
        options.autotune.enabled = False
        self.batches = batches.with_options(options)

    def run(self, iterations, watch=None):
        history = self.model.fit(
            self.batches,
            steps_per_epoch=iterations,
            callbacks=self.callbacks,
            shuffle=False,
            verbose=0,
        )
        return Outcome(iterations, iterations, float(history.history["loss"][-1]))
