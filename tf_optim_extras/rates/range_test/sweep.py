"""Smith's learning-rate range test (arXiv:1506.01186, section 3.3)."""

import math
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Logs, Nest, Optimizer
from tf_optim_extras.data import Data, sample, with_class_weight
from tf_optim_extras.rates.callbacks.host_rate import HostRate
from tf_optim_extras.rates.range_test import curve, stand_ins
from tf_optim_extras.wrappers import require_rate

_NAME = "`find_learning_rate`"

# Loss scaling may skip some 40 steps while it halves its way down to a good scale.
_MAX_SKIPS = 60


def find_learning_rate(
    model: keras.Model,
    x: Nest,
    y: Nest = None,
    *,
    start: float = 1e-7,
    end: float = 10.0,
    num_steps: int = 100,
    batch_size: int = 32,
    seed: int = 0,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Nest = None,
    optimizer: Optimizer | None = None,
    monitor: str = "loss",
) -> curve.RangeTestResult:
    """Train briefly at an exponentially rising rate, and suggest rates to use.

    The test stops when the loss diverges. It trains with a fresh copy of the
    compiled optimizer, without its schedule, and puts the weights back, so the
    model and its optimizer end exactly as they began, also after an exception.
    The copy has the same clipping, weight decay, accumulation, loss scaling and
    rate multipliers. An optimizer without a rate, such as `LBFGS`, is refused.

    The rates are a heuristic: look at the plot. The suggestion is where the
    smoothed loss has made half of its whole fall, and the bounds are where it
    has made 10% and 85%, and at least a factor of 3 apart. Adding a constant to
    the loss changes none of them.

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
        class_weight: A weight for each class, as in `fit`.
        sample_weight: A weight for each row, where `x` holds arrays.
        optimizer: The optimizer to test: one of several that the model holds, or
            any other, in place of the compiled one. The model's others step too,
            as fresh copies at their present rates.
        monitor: The key of the loss in what `train_step` returns.

    Returns:
        An object with `learning_rates`, `losses`, `suggestion` for a constant
        rate, `bounds` as `(low, high)` for a cyclical one, `peak` for one cycle,
        and `plot(ax=None)`.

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
    num_steps = _checks.integer("num_steps", num_steps, at_least=2 * curve.WINDOW)
    batch_size = _checks.integer("batch_size", batch_size, at_least=1)
    seed = _checks.integer("seed", seed)
    _check_model(model)
    optimizer = _tested(model, optimizer)
    rates = np.geomspace(start, end, num_steps)

    with stand_ins.installed(model, optimizer) as stand_in:
        control = HostRate(stand_in, _NAME)
        _checks.real("end", end, at_most=control.largest)
        needed = num_steps * control.steps_per_update
        given = Data(x, y, sample_weight)
        data = _batches(given, class_weight, batch_size, needed, seed)
        sweep = _Sweep(control, rates, monitor, repeatable=not isinstance(x, Iterator))
        # The sweep ends the run; further epochs only repeat short data.
        model.fit(**data, epochs=2**31, shuffle=False, verbose=0, callbacks=[sweep])

    done = len(sweep.losses)
    if done < num_steps and not sweep.diverged:
        raise ValueError(
            f"The range test made only {done} of {num_steps} updates. Either `x` ran "
            "out and cannot be repeated, or the training step does not update the "
            "optimizer: its gradients are not finite, or it uses another one, which "
            "you can pass as `optimizer`."
        )
    if done < curve.WINDOW:
        raise ValueError(
            f"The loss was not finite after {done} updates, which is too few to "
            f"judge. Check the data for NaN, or lower `start`. Received: start={start}"
        )
    return curve.read_curve(rates[:done], np.array(sweep.losses), sweep.diverged)


def _check_model(model: keras.Model) -> None:
    _checks.not_legacy("model", model)
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")
    _checks.tensorflow_backend(_NAME)
    # A model that is trained through its parts, as a VAE is, never counts as built.
    parts = [layer for layer in _internals.all_layers(model) if layer is not model]
    if not (model.built or (model.weights and all(part.built for part in parts))):
        raise ValueError(
            "`model` must be built, so that it has weights to return to. Give it a "
            "`keras.Input`, or call it on one batch."
        )
    if not model.trainable_weights:
        raise ValueError("`model` has nothing to train. Unfreeze a layer.")
    if not model.compiled:
        raise ValueError(
            "`model` must be compiled with the loss and optimizer to test. Call "
            "`model.compile` first."
        )


def _tested(model: keras.Model, optimizer: Optimizer | str | None) -> Optimizer:
    """Return the optimizer whose rate is to rise."""
    if optimizer is None:
        optimizer = model.optimizer
        for name, held in stand_ins.optimizers_in(model):
            if held is not optimizer:
                raise ValueError(
                    f"{_NAME} tests one optimizer, but the model has another than the "
                    f"compiled one in `model.{name}`. Pass the one to test as "
                    "`optimizer`."
                )
    elif isinstance(optimizer, str):
        optimizer = keras.optimizers.get(optimizer)
    require_rate(optimizer, _NAME)
    return optimizer


class _Sweep(keras.callbacks.Callback):
    """Raises the rate after each update and records the loss of its batches."""

    def __init__(
        self, control: HostRate, rates: np.ndarray, monitor: str, repeatable: bool
    ) -> None:
        super().__init__()
        self._monitor = monitor
        self.losses: list[float] = []
        self.diverged = False
        self._control, self._rates, self._repeatable = control, rates, repeatable
        self._pending: list[float] = []
        self._epoch_was_empty = True
        control.set(rates[0])

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch_was_empty = True

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        # From a spent generator, Keras would replay the first two batches forever.
        self.model.stop_training |= self._epoch_was_empty or not self._repeatable

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        if self._monitor not in logs:
            raise ValueError(
                f"{_NAME} needs `train_step` to return a dict with the key "
                f"{self._monitor!r}. Set `monitor` to the key of the loss. "
                f"Received: the keys {sorted(logs)}"
            )
        self._epoch_was_empty = False
        self._pending.append(float(logs[self._monitor]))
        # Otherwise the next loss would be the mean of all so far.
        self.model.reset_metrics()
        period = self._control.steps_per_update
        if not math.isfinite(self._pending[-1]):
            self.diverged = True
        elif self._control.count() > len(self.losses):
            self.losses.append(float(np.mean(self._pending[-period:])))
            self._pending.clear()
            self.diverged = curve.has_diverged(self.losses)
        stuck = len(self._pending) > _MAX_SKIPS * period
        if self.diverged or stuck or len(self.losses) == len(self._rates):
            self.model.stop_training = True
        else:
            self._control.set(self._rates[len(self.losses)])


def _batches(
    given: Data,
    class_weight: Mapping[int, float] | None,
    batch_size: int,
    needed: int,
    seed: int,
) -> dict[str, Nest]:
    """Return the data arguments of `fit`. Arrays become an endless stream of batches.

    They are all full, since a short last one would only add noise.
    """
    x = given.x
    if isinstance(x, tf.data.Dataset | keras.utils.PyDataset | Iterator):
        for name in ("y", "sample_weight"):
            if getattr(given, name) is not None:
                raise ValueError(
                    f"`{name}` must be None when `x` yields batches: let `x` yield "
                    "`(inputs, targets)` or `(inputs, targets, weights)`. "
                    f"Received: x of type {type(x).__name__}"
                )
        if isinstance(x, tf.data.Dataset):
            if x.cardinality() == 0:
                raise ValueError("`x` is an empty dataset. Pass at least one batch.")
            x = x.repeat()
        return {"x": x, "class_weight": class_weight}
    taken = sample(given, needed * batch_size, seed)
    if class_weight is not None:
        taken = with_class_weight(taken, class_weight)
    rows = tf.data.Dataset.from_tensor_slices(
        keras.utils.pack_x_y_sample_weight(*taken)
    )
    rows = rows.shuffle(taken.rows, seed=seed).repeat()
    return {"x": rows.batch(min(batch_size, taken.rows))}
