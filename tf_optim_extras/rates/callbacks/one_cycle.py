"""The one-cycle policy as a callback that counts its own steps."""

import math

import keras
import numpy as np

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Config, Logs, Nest, Optimizer
from tf_optim_extras.rates import momentum
from tf_optim_extras.rates.callbacks.base import OptimizerCallback
from tf_optim_extras.rates.callbacks.cycle import CycleRun, TrainFunctionOverride
from tf_optim_extras.rates.callbacks.host_rate import HostRate
from tf_optim_extras.rates.scheduled import has_own_momentum
from tf_optim_extras.rates.schedules.one_cycle import OneCycleLearningRate
from tf_optim_extras.wrappers import chain

_NAME = "`OneCycleScheduler`"


class OneCycleScheduler(OptimizerCallback):
    """Runs one cycle of rate and momentum over the whole of each `fit`.

    The values are those of `OneCycleLearningRate` and its `momentum`. They change
    at every update, also with `steps_per_execution`, and go into the epoch logs.
    Afterwards the optimizer keeps the last rate, and has its own momentum again.

    Each `fit` is a new cycle over the epochs that it has left, unless it resumes
    one: through `BackupAndRestore`, or with `initial_epoch` and an optimizer that
    stopped at or next to that epoch of a cycle with the same end.

    Args:
        maximal_learning_rate: The rate at the peak, such as a range test's `peak`.
        cycle_momentum: Whether to cycle the optimizer's `momentum` or `beta_1`.
            If that cannot take effect, one warning says why.
        base_momentum: The momentum at the peak of the rate.
        max_momentum: The momentum at the start and the end.
        optimizer: The optimizer to act on. By default `model.optimizer`.
        **one_cycle_arguments: `pct_start`, `anneal_strategy`, `div_factor`,
            `final_div_factor` and `three_phase`, as for `OneCycleLearningRate`.

    Example:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> x, y = np.ones((64, 2)), np.ones((64, 1))
        >>> cycle = toe.OneCycleScheduler(0.1, pct_start=0.5)
        >>> logs = model.fit(x, y, epochs=3, callbacks=[cycle], verbose=0).history
        >>> [f"{rate:.2g}" for rate in logs["learning_rate"]]
        ['0.1', '0.025', '4e-07']
    """

    def __init__(
        self,
        maximal_learning_rate: float,
        *,
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        optimizer: Optimizer | None = None,
        **one_cycle_arguments: Nest,
    ) -> None:
        super().__init__(optimizer)
        if "total_steps" in one_cycle_arguments:
            raise TypeError(
                f"{_NAME} takes its length from `fit`, so leave out `total_steps`. For "
                "a length of your own, use the schedule `OneCycleLearningRate`."
            )
        if not isinstance(cycle_momentum, bool | np.bool_):
            raise TypeError(
                "`cycle_momentum` must be True or False. "
                f"Received: cycle_momentum={cycle_momentum!r}"
            )
        cycle = OneCycleLearningRate(maximal_learning_rate, 1, **one_cycle_arguments)
        cycle.momentum(base_momentum, max_momentum)  # This checks the two.
        self._arguments = cycle.get_config()
        self._momenta = (base_momentum, max_momentum) if cycle_momentum else None
        self._said: set[str] = set()
        self._run: CycleRun | None = None
        self._override: TrainFunctionOverride | None = None
        self._first_epoch = self._epoch = 0
        self._new_epoch = True

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_run": None, "_override": None}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Refuse a `fit` of unknown length, or a rate that cannot be set."""
        HostRate(self._target(), _NAME)
        if not self.params.get("steps") or self.params.get("epochs") is None:
            raise ValueError(
                f"{_NAME} needs to know the length of the run, but the data does not "
                "say how many batches it has. Pass `steps_per_epoch` to `fit`, and "
                "make the data endless with `.repeat()`, or Keras leaves every second "
                "epoch empty. Or use `tf.data.experimental.assert_cardinality`."
            )
        self._first_epoch = _internals.running_fit(self.model).get("initial_epoch", 0)
        self._run = self._override = None
        self._watch_anew()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Expect that other callbacks may load a state or compile the model."""
        self._epoch, self._new_epoch = epoch, True
        self._watch()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Make sure that the coming step follows the cycle."""
        run = self._run
        if run is None and self._first_epoch:
            self._first_epoch = self._start_of_cycle()
        if run is not None and self._new_epoch:
            self._notice_rivals(run)
        recompiled = self._override is not None and not self._override.is_in_place()
        if run is None or recompiled or run.control.optimizer is not self._target():
            run, self._new_epoch = self._attach(), True
        if self._new_epoch:
            run.go_to(self._position(batch))
        self._new_epoch = False

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Move the cycle on, where the training step cannot."""
        if self._run is not None and not self._run.in_step:
            self._run.go_to(self._position(batch + 1))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Log the rate and the momentum of the next update."""
        run = self._run
        if self._warn_if_idle() or run is None:
            return
        updated = run.batch >= run.control.steps_per_update
        if run.momentum is not None and updated and not run.momentum.was_read:
            self._say_no_momentum(
                "the training step did not read it. A `tf.function` of your own that "
                "is already traced keeps the old one"
            )
        if logs is not None:
            logs["learning_rate"] = run.control.get()
            if (value := cycled_momentum(self)) is not None:
                logs["momentum"] = value

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Give the model its own training step back."""
        run, override = self._run, self._override
        self._run = self._override = None
        if override is not None:
            override.close()
        if run is not None:
            run.finish()
            self._notice_rivals(run)

    def _position(self, batch: int) -> int:
        return (self._epoch - self._first_epoch) * self.params["steps"] + batch

    def _cycle(self, first_epoch: int, control: HostRate) -> OneCycleLearningRate:
        batches = (self.params["epochs"] - first_epoch) * self.params["steps"]
        total = max(batches // control.steps_per_update, 1)
        arguments: Config = self._arguments | {"total_steps": total}
        return OneCycleLearningRate(**arguments)

    def _make_run(self, with_momentum: bool) -> CycleRun:
        control = HostRate(self._target(), _NAME)
        cycle = self._cycle(self._first_epoch, control)
        steps, momenta = np.arange(cycle.total_steps), None
        if with_momentum and self._momenta is not None:
            momenta = cycle.momentum(*self._momenta)(steps)
        return CycleRun(self.model, control, cycle(steps), momenta)

    def _start_of_cycle(self) -> int:
        """Return the epoch at which the cycle began that the optimizer is partway in.

        A file of a stock optimizer holds no more of it than the count and the rate.
        But only its own cycle has that rate, in all its digits, next to this epoch.
        A rate that others have too, as the last or a round one, needs the count also.
        """
        control, steps = HostRate(self._target(), _NAME), self.params["steps"]
        held, count = control.optimizer.learning_rate.numpy(), control.count()
        is_round = held == held.dtype.type(f"{held:.3e}")
        found = [(True, True, math.inf, self._first_epoch)]
        for first in range(self._first_epoch + 1 if count else 0):
            cycle, due = self._cycle(first, control), (self._epoch - first) * steps
            batches = np.arange(max(due - steps + 1, 1), due + steps)
            updates = batches // control.steps_per_update
            rates = np.asarray(cycle(np.r_[updates, cycle.total_steps - 1]), held.dtype)
            *same, is_last = np.isclose(rates, held, rtol=1e-12, atol=0)
            for batch, update in zip(batches[same], updates[same], strict=True):
                if is_last and batch != due:  # That cycle is over.
                    continue
                if update == count or (update < count and not (is_round or is_last)):
                    found.append((False, update != count, abs(batch - due), first))
        return min(found)[-1]

    def _attach(self) -> CycleRun:
        layers, in_fit = chain(self._target()), bool(_internals.running_fit(self.model))
        obstacle = momentum.obstacle(layers[-1])
        if any(map(has_own_momentum, layers)):
            obstacle = "the ScheduledOptimizer has a `momentum` of its own"
        if not in_fit:
            obstacle = "only `model.fit` lets it change the training step"
        if obstacle and self._momenta is not None:
            self._say_no_momentum(obstacle)
        if self._override is not None:
            self._override.close()
        self._run = self._make_run(with_momentum=not obstacle)
        self._run.start()
        self._override = (
            TrainFunctionOverride(self.model, self._run.changes) if in_fit else None
        )
        return self._run

    def _notice_rivals(self, run: CycleRun) -> None:
        if not run.holds_rate_of(run.batch):
            self._say(
                f"Something else set the learning rate, but {_NAME} overwrites it at "
                "every update. Drop the other callback, such as `ReduceLROnPlateau`. "
                "For cuts on top of a cycle, use `ReduceOnPlateau(schedule=...)`."
            )

    def _say_no_momentum(self, reason: str) -> None:
        self._say(
            f"{_NAME} cycles the rate but not the momentum, because {reason}. With "
            "`cycle_momentum=False` it does not try."
        )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _checks.warn(message)


def cycled_momentum(
    callback: keras.callbacks.Callback, optimizer: Optimizer | None = None
) -> float | None:
    """Return the momentum that a callback is giving an optimizer, if it is."""
    run = callback._run if isinstance(callback, OneCycleScheduler) else None
    if run is None or run.momentum is None or not run.momentum.was_read:
        return None
    if optimizer is not None and chain(optimizer)[-1] is not run.inner:
        return None
    return run.momentum.get()
