"""Warnings for a plateau rule or a callback that has no effect on the wrapper."""

import keras

from tf_optim_extras import _checks, _internals
from tf_optim_extras.optimizers.scheduled.rate_control import RateControl

_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class Reminders:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._got_metric, self._epochs_without = False, 0

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _checks.warn(message)

    def note_metric(self) -> None:
        """Record that `update` was given a metric."""
        self._got_metric = True

    def after_fit(self, rates: RateControl) -> None:
        """Warn if a plateau rule has gone through epochs with no metric."""
        fit = _internals.running_fit()
        if "epoch" not in fit:
            return
        epochs = fit["epoch"] + 1 - fit["initial_epoch"]
        rule = rates.active_plateau()
        waits = rule is not None and rates.check().position >= rule.start
        starved = waits and not self._got_metric
        self._epochs_without = self._epochs_without + epochs if starved else 0
        self._got_metric = False
        # After a single epoch, the caller may be about to call `update`.
        if self._epochs_without > 1:
            self._say(
                "The plateau rule of ScheduledOptimizer got no metric during `fit`, so "
                "it could not cut the rate. Pass `callbacks=[PlateauMonitor()]` to "
                "`fit`, or call `optimizer.update(metric)` after each epoch."
            )

    def after_assignment(self, rates: RateControl) -> None:
        """Warn if one of Keras's callbacks has set a rate that will not last."""
        callback = _internals.calling_callback()
        if isinstance(callback, _SETTERS) and rates.follows_schedule():
            name = type(callback).__name__
            self._say(
                f"{name} set the rate, but the running schedule of ScheduledOptimizer "
                "overwrites it after one update. For cuts on top of a schedule, use "
                "`ReduceOnPlateau(schedule=...)` as the scheduler, with the callback "
                "`PlateauMonitor`. Otherwise drop the callback or the schedule."
            )
