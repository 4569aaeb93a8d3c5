"""Smith's learning-rate range test (arXiv:1506.01186, section 3.3)."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tf_optim_extras import _checks, range_curve, range_setup
from tf_optim_extras.callbacks.rate_access import HostRate, require_rate

_NAME = "`find_learning_rate`"

# Loss scaling may skip some 40 steps while it halves its way down to a good scale.
_MAX_SKIPS = 60


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    start: float = 1e-7,
    end: float = 10.0,
    num_steps: int = 100,
    batch_size: int = 32,
    seed: int = 0,
) -> range_curve.RangeTestResult:
    """Train briefly at an exponentially rising rate, and suggest rates to use.

    The test stops when the loss diverges. It trains with a fresh copy of the
    compiled optimizer, without its schedule, and puts the weights back, so the
    model and its optimizer end exactly as they began, also after an exception.

    The rates are a heuristic: look at the plot. The suggestion is where the
    smoothed loss has made half of its whole fall, and the bounds are where it
    has made 10% and 85%.

    Args:
        model: A built and compiled Keras model.
        x: Arrays, or a nest of them; or a `tf.data.Dataset`, `PyDataset` or
            generator of batches. All but a generator repeat if they are short.
        y: The targets, where `x` holds arrays.
        start: The first rate.
        end: The last rate.
        num_steps: The number of updates from `start` to `end`, at least 10.
        batch_size: The rows in a batch, where `x` holds arrays.
        seed: Decides the order in which the rows of arrays are drawn.

    Returns:
        An object with `learning_rates`, `losses`, `suggestion`, `bounds` as
        `(low, high)`, and `plot(ax=None)`.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(256, 4))
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> found = toe.find_learning_rate(model, x, x.sum(axis=1) + 3)
        >>> found.bounds[0] < found.suggestion < found.bounds[1] < 1
        True
        >>> schedule = toe.TriangularCyclicalLearningRate(*found.bounds, 200)
    """
    _checks.eager(_NAME)
    start = _checks.real("start", start, above=0)
    end = _checks.real("end", end, above=start)
    num_steps = _checks.integer("num_steps", num_steps, at_least=2 * range_curve.WINDOW)
    batch_size = _checks.integer("batch_size", batch_size, at_least=1)
    seed = _checks.integer("seed", seed)
    _check_model(model)
    rates = np.geomspace(start, end, num_steps)

    with _on_loan(model):
        control = HostRate(model.optimizer, _NAME)
        _checks.real("end", end, at_most=control.largest)
        needed = num_steps * control.steps_per_update
        batches = range_setup.batches(x, y, batch_size, needed, seed)
        sweep = _Sweep(control, rates, repeatable=not isinstance(x, Iterator))
        # The sweep ends the run; further epochs only repeat short data.
        model.fit(batches, epochs=2**31, shuffle=False, verbose=0, callbacks=[sweep])

    done = len(sweep.losses)
    if done < num_steps and not sweep.diverged:
        raise ValueError(
            f"The range test made only {done} of {num_steps} updates. Either `x` ran "
            "out and cannot be repeated, or the training step stopped updating "
            "`model.optimizer`, as it does when gradients are not finite."
        )
    if done < range_curve.WINDOW:
        raise ValueError(
            f"The loss was not finite after {done} updates, which is too few to "
            f"judge. Check the data for NaN, or lower `start`. Received: start={start}"
        )
    return range_curve.read_curve(rates[:done], np.array(sweep.losses), sweep.diverged)


def _check_model(model: Any) -> None:
    _checks.not_legacy("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")
    if not model.built:
        raise ValueError(
            "`model` must be built, so that it has weights to return to. Give it a "
            "`keras.Input`, or call it on one batch."
        )
    if not model.trainable_weights:
        raise ValueError("`model` has nothing to train. Unfreeze a layer.")
    if not model.compiled or model.optimizer is None:
        raise ValueError(
            "`model` must be compiled with the loss and optimizer to test. Call "
            "`model.compile` first."
        )
    require_rate(model.optimizer, _NAME)
    for name, value in vars(model).items():
        if isinstance(value, keras.Optimizer) and value is not model.optimizer:
            raise ValueError(
                f"{_NAME} tests one optimizer, but the model has another in "
                f"`model.{name}`. Test a model that has only `model.optimizer`."
            )


@contextlib.contextmanager
def _on_loan(model: keras.Model) -> Iterator[None]:
    """Give the model a stand-in optimizer, and undo all that `fit` then does."""
    with model.distribute_strategy.scope():
        stand_in = range_setup.fresh_copy(model.optimizer)
        stand_in.build(model.trainable_variables)
    borrowed = {
        "optimizer": stand_in,
        "train_function": None,
        "steps_per_execution": 1,
        "stop_training": False,
        "history": None,
    }
    own = {name: getattr(model, name) for name in borrowed if hasattr(model, name)}
    values = [(v, v.numpy()) for v in model.variables + model.metrics_variables]
    try:
        for name, value in borrowed.items():
            setattr(model, name, value)
        yield
    finally:
        # Compiled metrics make their variables on first use.
        model.reset_metrics()
        for variable, value in values:
            variable.assign(value)
        for name in borrowed:
            if name in own:
                setattr(model, name, own[name])
            else:
                delattr(model, name)


class _Sweep(keras.callbacks.Callback):
    """Raises the rate after each update and records the loss of its batches."""

    def __init__(self, control: HostRate, rates: np.ndarray, repeatable: bool) -> None:
        super().__init__()
        self.losses: list[float] = []
        self.diverged = False
        self._control, self._rates, self._repeatable = control, rates, repeatable
        self._pending: list[float] = []
        self._epoch_was_empty = True
        control.set(rates[0])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_was_empty = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # From a spent generator, Keras would replay the first two batches forever.
        self.model.stop_training |= self._epoch_was_empty or not self._repeatable

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if "loss" not in logs:
            raise ValueError(
                f"{_NAME} needs `train_step` to return a dict with the key 'loss'. "
                f"Received: the keys {sorted(logs)}"
            )
        self._epoch_was_empty = False
        self._pending.append(float(logs["loss"]))
        # Otherwise the next loss would be the mean of all so far.
        self.model.reset_metrics()
        period = self._control.steps_per_update
        if not math.isfinite(self._pending[-1]):
            self.diverged = True
        elif self._control.count() > len(self.losses):
            self.losses.append(float(np.mean(self._pending[-period:])))
            self._pending.clear()
            self.diverged = range_curve.has_diverged(self.losses)
        stuck = len(self._pending) > _MAX_SKIPS * period
        if self.diverged or stuck or len(self.losses) == len(self._rates):
            self.model.stop_training = True
        else:
            self._control.set(self._rates[len(self.losses)])
