"""Measures the rates that an optimizer really applies."""

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import in_mode


def ramp(start=1.0):
    """The schedule `start + step`, exact in float32 for 64 steps."""
    return keras.optimizers.schedules.PolynomialDecay(start, 64, start + 64)


class Probe:
    """SGD on one weight, from 0 with gradient -1: the weight becomes the rate."""

    def __init__(self, scheduler=None, period=None, mode="eager", rate=0.5, **kwargs):
        self.optimizer = toe.ScheduledOptimizer(
            keras.optimizers.SGD(rate), scheduler, period, **kwargs
        )
        weight = keras.Variable(0.0, dtype=keras.config.floatx())

        def step():
            weight.assign(0.0)
            self.optimizer.apply([-tf.ones([], weight.dtype)], [weight])
            return tf.convert_to_tensor(weight)

        self.step = in_mode(step, mode)

    def rates(self, count):
        """Take updates. Each must apply the rate that `get_lr` announced."""
        applied = []
        for _ in range(count):
            announced = self.optimizer.get_lr()
            applied.append(float(self.step()))
            assert applied[-1] == announced
        return applied


def state(optimizer):
    return [np.array(variable.numpy()) for variable in optimizer.variables]


GRADIENTS = np.random.default_rng(0).normal(size=(8, 3))


def descend(optimizer, gradients, mode="eager"):
    """Return the weights, from ones, after a step with each gradient."""
    weights = keras.Variable(np.ones(3), dtype=keras.config.floatx())
    optimizer.build([weights])
    step = in_mode(
        lambda g: optimizer.apply([optimizer.scale_loss(g)], [weights]), mode
    )
    for gradient in gradients:
        step(tf.constant(gradient, weights.dtype))
    return weights.numpy()


def by_hand(optimizer, gradients, rate, momentum=None):
    """`descend` with a stock optimizer, whose attributes are set before each step."""
    weights = keras.Variable(np.ones(3), dtype=keras.config.floatx())
    name = "momentum" if hasattr(optimizer, "momentum") else "beta_1"
    for t, gradient in enumerate(gradients):
        optimizer.learning_rate = float(rate(t))
        if momentum is not None:
            setattr(optimizer, name, float(momentum(t)))
        optimizer.apply([tf.constant(gradient, weights.dtype)], [weights])
    return weights.numpy()
