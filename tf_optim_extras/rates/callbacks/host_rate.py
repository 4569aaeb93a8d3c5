"""Reaching an optimizer's rate from Python, cheaply enough for every step."""

import math

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Optimizer
from tf_optim_extras.rates.scheduled import ScheduledOptimizer, rate_control_of
from tf_optim_extras.wrappers import chain, require_rate


def _runs_scheduler(optimizer: Optimizer) -> bool:
    rates = rate_control_of(optimizer)
    return rates is not None and rates.progress() is not None


class HostScalar:
    """A scalar Keras variable, seen from Python.

    Raw ops take a third of the time of the variable's own `numpy` and `assign`.
    A distributed variable keeps those, as its strategy decides where values go.
    """

    def __init__(self, variable: keras.Variable) -> None:
        self._variable = value = variable.value
        self._handle = None if hasattr(value, "distribute_strategy") else value.handle
        self._dtype = value.dtype
        self.dtype = np.dtype(value.dtype.as_numpy_dtype)

    def read(self) -> np.number:
        """Return the value as a NumPy scalar."""
        handle = self._handle
        if handle is None:
            return self._variable.numpy()
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=self._dtype).numpy()

    def write(self, value: np.ndarray) -> None:
        """Assign a 0-dimensional array of `dtype`."""
        if self._handle is None:
            self._variable.assign(value)
        else:
            tf.raw_ops.AssignVariableOp(resource=self._handle, value=value)


class HostRate:
    """An optimizer's update count, and its rate with the digits that float32 drops."""

    def __init__(self, optimizer: Optimizer, user: str) -> None:
        require_rate(optimizer, user)
        self.optimizer, self._user = optimizer, user
        self._layers = chain(optimizer)
        self.check()
        self._rate = HostScalar(optimizer.learning_rate)
        self.largest = float(np.finfo(self._rate.dtype).max)
        # `iterations` is this variable, but under accumulation it is divided with
        # ops that are too slow to run after every step.
        self._steps = HostScalar(self._layers[-1].variables[0])
        self.steps_per_update = self._layers[-1].gradient_accumulation_steps or 1
        self._exact = self._rounded = math.nan

    def check(self) -> None:
        """Refuse an optimizer whose rate something else decides."""
        settable = isinstance(self.optimizer.learning_rate, keras.Variable)
        if not settable or any(map(_runs_scheduler, self._layers)):
            raise ValueError(
                f"{self._user} cannot set the rate, because the optimizer follows a "
                "schedule. Give the optimizer a float `learning_rate` and no "
                "scheduler, or drop the callback."
            )

    def count(self) -> int:
        """Return the number of updates so far."""
        return int(self._steps.read()) // self.steps_per_update

    def get(self) -> float:
        """Return the rate last set here, unless something else has set another."""
        stored = self._rate.read()
        if float(stored) != self._rounded:
            # It may have been a scheduler that was set in the meantime.
            self.check()
            # The shortest decimal that rounds to it: 0.1, not 0.10000000149.
            self._exact, self._rounded = float(str(stored)), float(stored)
        return self._exact

    def set(self, rate: float) -> None:
        """Set the rate of the next update."""
        rounded = np.array(rate, self._rate.dtype)
        if float(rounded) != self._rounded:
            self._rate.write(rounded)
        self._exact, self._rounded = rate, float(rounded)

    def last_step_updated(self) -> bool:
        """Infer from the optimizer's state whether its last step was an update."""
        steps = int(self._steps.read())
        if not steps or steps % self.steps_per_update:
            return False
        for layer in self._layers:
            clips = isinstance(layer, ScheduledOptimizer) and layer.max_grad_norm
            if clips and not math.isfinite(layer.last_grad_norm):
                return False
            scales = isinstance(layer, keras.optimizers.LossScaleOptimizer)
            if scales and layer.built and layer.step_counter.numpy() == 0:
                # The counter also restarts when the scale grows.
                if steps >= layer.dynamic_growth_steps:
                    _checks.warn(
                        f"{self._user} cannot tell whether loss scaling skipped the "
                        "step before its first call, and assumes so. Call "
                        "`step(optimizer, start=True)` before the loop."
                    )
                return False
        return True
