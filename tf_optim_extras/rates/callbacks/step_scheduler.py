"""A callback that sets the learning rate after every update."""

import inspect
from collections.abc import Callable

import keras

from tf_optim_extras import _checks
from tf_optim_extras._types import Logs, Optimizer
from tf_optim_extras.rates.callbacks.base import OptimizerCallback
from tf_optim_extras.rates.callbacks.host_rate import HostRate

_NAME = "`StepLearningRateScheduler`"


class StepLearningRateScheduler(OptimizerCallback):
    """Sets the learning rate after each update, from a plain Python function.

    After update k it calls `learning_rate_function(lr, k)` once, and the result
    governs update k + 1. k is the optimizer's update count: 1 after the first,
    and running on across epochs, `fit` calls and reloads. Steps that loss
    scaling skips and accumulated micro-steps are not updates.

    `lr` is what the function last returned, at full precision, unless something
    else, such as `ReduceLROnPlateau`, has set the rate since. The rate goes into
    the epoch logs as `learning_rate`.

    Args:
        learning_rate_function: Takes a Python float and int, and returns the
            next rate: a finite number, 0 or more.
        verbose: 1 prints a line for each change.
        optimizer: The optimizer to act on in `fit`. By default `model.optimizer`.

    Attributes:
        history: `(step, rate)` for each change that the function made.

    Example:
        >>> callback = toe.StepLearningRateScheduler(
        ...     lambda lr, step: lr / 2 if step % 3 == 0 else lr
        ... )
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> model.compile(keras.optimizers.SGD(0.1), "mse")
        >>> x, y = np.ones((8, 2)), np.ones((8, 1))
        >>> _ = model.fit(x, y, batch_size=1, callbacks=[callback], verbose=0)
        >>> callback.history
        [(3, 0.05), (6, 0.025)]
    """

    def __init__(
        self,
        learning_rate_function: Callable[[float, int], float],
        verbose: int = 0,
        *,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer)
        if isinstance(
            learning_rate_function, keras.optimizers.schedules.LearningRateSchedule
        ):
            raise TypeError(
                "`learning_rate_function` must be a function of `(lr, step)`, but it "
                "is a schedule. Pass a schedule as the optimizer's `learning_rate`."
            )
        _checks.function(
            "learning_rate_function",
            learning_rate_function,
            "learning_rate_function(lr, step)",
        )
        _check_arity(learning_rate_function)
        self.learning_rate_function = learning_rate_function
        self.verbose = _checks.integer(
            "verbose", int(verbose) if isinstance(verbose, bool) else verbose
        )
        self.history: list[tuple[int, float]] = []
        self._control: HostRate | None = None
        self._seen = 0
        self._new_epoch = True
        self._warned = False

    def step(self, optimizer: Optimizer, *, start: bool = False) -> None:
        """Act on the updates since the last call. For custom training loops.

        Call it after each training step, outside `tf.function`.

        Args:
            optimizer: The optimizer that the step used.
            start: Only note the optimizer's count, and call nothing. Use it
                after restoring a checkpoint, or before a loop whose steps make
                several updates. Otherwise the first call covers just one step.
        """
        _checks.eager("`StepLearningRateScheduler.step`")
        known = self._control
        control = self._attach(optimizer)
        count = control.count()
        if start:
            self._seen = count
            return
        if control is not known or count < self._seen:
            self._seen = count - control.last_step_updated()
        self._advance(control, count)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Refuse an optimizer whose rate cannot be set."""
        self._attach(self._target()).check()
        self._new_epoch = True
        self._watch_anew()
        self._precede_savers()
        if self.model.steps_per_execution > 1:
            self._warn_of_delay()

    def must_precede(self, saver: keras.callbacks.Callback) -> bool:
        """Whether `saver` saves after steps, when the file must hold the new rate."""
        return saver.save_freq != "epoch"

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Expect that other callbacks may have loaded a saved state."""
        self._new_epoch = True
        self._watch()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Note the count once the other callbacks have begun the epoch."""
        if self._new_epoch:
            control = self._attach(self._target())
            control.check()
            self._seen, self._new_epoch = control.count(), False

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Call the function for each new update."""
        control = self._control or self._attach(self._target())
        self._advance(control, control.count())

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Log the rate of the next update."""
        self._warn_if_idle()
        if logs is not None:
            logs["learning_rate"] = self._attach(self._target()).get()

    def _attach(self, optimizer: Optimizer) -> HostRate:
        if self._control is None or self._control.optimizer is not optimizer:
            self._control = HostRate(optimizer, _NAME)
        return self._control

    def _advance(self, control: HostRate, count: int) -> None:
        if count <= self._seen:
            self._seen = count
            return
        if count > self._seen + 1:
            self._warn_of_delay()
        rate = before = control.get()
        try:
            for step in range(self._seen + 1, count + 1):
                self._seen = step
                new = self.learning_rate_function(rate, step)
                if type(new) is not float or not 0 <= new <= control.largest:
                    new = _checked(new, rate, step, control.largest)
                if new != rate:
                    rate = new
                    self.history.append((step, rate))
                    if self.verbose:
                        print(f"\nStep {step}: the learning rate is now {rate:.6g}.")
        finally:
            if rate != before:
                control.set(rate)

    def _warn_of_delay(self) -> None:
        if not self._warned:
            self._warned = True
            _checks.warn(
                f"Several updates run between calls of {_NAME}, as with "
                "`steps_per_execution > 1`. The function still sees every step, but "
                "each new rate takes effect only at the next call. For a rate that "
                "changes exactly on its step, give the optimizer a schedule."
            )


def _check_arity(function: Callable[..., object]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return
    try:
        signature.bind(0.1, 1)
    except TypeError:
        raise TypeError(
            "`learning_rate_function` must take two arguments, `(lr, step)`. "
            f"Received: a function of {signature}"
        ) from None


def _checked(returned: object, rate: float, step: int, largest: float) -> float:
    try:
        return _checks.real("rate", returned, at_least=0, at_most=largest)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "`learning_rate_function` must return the next rate: a number, 0 or more, "
            "that is finite in the optimizer's dtype. To keep the rate, return `lr`. "
            f"Called with lr={rate!r} and step={step}, it returned {returned!r}."
        ) from None
