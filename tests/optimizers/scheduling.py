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
