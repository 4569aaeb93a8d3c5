"""The callback that feeds epoch metrics to a plateau rule."""

import keras

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Logs, Optimizer
from tf_optim_extras.rates.callbacks.base import OptimizerCallback
from tf_optim_extras.rates.plateau import Plateau
from tf_optim_extras.rates.scheduled import ScheduledOptimizer, rate_control_of


class PlateauMonitor(OptimizerCallback):
    """Calls `ScheduledOptimizer.update` with a metric after each epoch.

    The callback keeps no state: the plateau rule's is in the optimizer, and
    runs on across `fit` calls and reloads. The rate that the epoch ended with,
    before any cut, goes into the logs as `learning_rate`.

    Args:
        monitor: the metric's name in the epoch logs. One that is not there is an
            error, except in epochs that `validation_freq` leaves out.
        verbose: 1 prints a line for each cut.
        optimizer: the `ScheduledOptimizer` to act on. By default the model's.

    Example:

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> rule = toe.ReduceOnPlateau(factor=0.5, patience=1, min_delta=100.0)
    >>> model.compile(toe.ScheduledOptimizer(keras.optimizers.SGD(0.5), rule), "mse")
    >>> x, monitor = np.zeros((4, 1)), toe.PlateauMonitor("loss")
    >>> history = model.fit(x, x, epochs=4, callbacks=[monitor], verbose=0)
    >>> history.history["learning_rate"]
    [0.5, 0.5, 0.25, 0.125]
    """

    _reads_epoch_logs = False

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        verbose: int = 0,
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(optimizer)
        if optimizer is not None:
            ScheduledOptimizer.of(optimizer)
        if not isinstance(monitor, str):
            raise TypeError(
                "`monitor` must be the name of a metric, such as 'val_loss'. "
                f"Received: monitor={monitor!r}"
            )
        self.monitor = monitor
        self.verbose = _checks.integer(
            "verbose", int(verbose) if isinstance(verbose, bool) else verbose
        )
        self._epoch, self._in_epoch = 0, False
        self._met_rule: bool | None = None
        self._rate_before_update: float | None = None
        self._validates_sometimes = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        ScheduledOptimizer.of(self._target())
        self._watch_anew()
        self._met_rule = None
        fit = _internals.running_fit(self.model)
        validates = fit.get("validation_data") is not None
        given = fit if validates else self.params or {}  # As `fit_full_batch` gives it.
        self._validates_sometimes = given.get("validation_freq", 1) != 1
        self._precede_savers()

    def must_precede(self, saver: keras.callbacks.Callback) -> bool:
        """Whether it decides only as the epoch ends, when `saver` saves too."""
        return not self.monitor.startswith("val_") or self._reads_epoch_logs

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._in_epoch, self._rate_before_update = True, None
        self._epoch = epoch
        self._watch()
        self._look_for_rule()

    def on_train_end(self, logs: Logs | None = None) -> None:
        # Not sooner, since another callback may set a rule at any time.
        if self._met_rule is False:
            _checks.warn(
                "PlateauMonitor had no effect, because the ScheduledOptimizer had no "
                "plateau rule during this `fit`. Give it `ReduceOnPlateau()` as its "
                "scheduler. To only log the rate, use `OptimizerLogger`."
            )

    def _look_for_rule(self) -> Plateau | None:
        rates = rate_control_of(ScheduledOptimizer.of(self._target()))
        rule = None if rates is None else rates.active_plateau()
        self._met_rule = self._met_rule or rule is not None
        return rule

    def on_test_begin(self, logs: Logs | None = None) -> None:
        # An interrupted `fit` leaves the flag set for a later `evaluate`.
        self._in_epoch = self._in_epoch and bool(_internals.running_fit(self.model))

    def on_test_end(self, logs: Logs | None = None) -> None:
        # Acting before any callback's `on_epoch_end` puts this epoch's decision
        # into backups and checkpoints, whatever the order of the callbacks.
        metrics = {f"val_{name}": value for name, value in (logs or {}).items()}
        pending = self._in_epoch and self._rate_before_update is None
        if pending and self.monitor in metrics:
            self._update(metrics[self.monitor])

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        self._in_epoch = False
        self._warn_if_idle()
        if self._rate_before_update is None:
            self._update(self._metric(logs))
        logs["learning_rate"], self._rate_before_update = self._rate_before_update, None

    def _metric(self, logs: Logs) -> float | None:
        """Return the metric, or None after an epoch that skipped validation."""
        if self.monitor not in logs:
            validated = any(name.startswith("val_") for name in logs)
            wants_validation = self.monitor.startswith("val_") and not validated
            if wants_validation and self._validates_sometimes:
                return None
            hint = ", or give `fit` validation data" if wants_validation else ""
            raise ValueError(
                f"PlateauMonitor watches {self.monitor!r}, which is not in the logs. "
                f"They hold: {', '.join(map(repr, sorted(logs)))}. Set `monitor` to "
                f"one of those{hint}."
            )
        if not self._reads_epoch_logs:  # Another callback may log a "val_" name.
            self._reads_epoch_logs = True
            self._precede_savers()
        return logs[self.monitor]

    def _update(self, metric: float | None) -> None:
        optimizer = ScheduledOptimizer.of(self._target())
        self._rate_before_update = optimizer.get_lr()
        rule, rates = self._look_for_rule(), rate_control_of(optimizer)
        if metric is None:
            return
        cuts = rates and rates.check().cuts
        mode = self._mode_of_metric() if rule and not rule.mode else "min"
        optimizer.update(metric, auto_mode=mode)
        # At a trough of a schedule, a cut may leave the present rate as it is.
        after = optimizer.get_lr(), rates and rates.check().cuts
        if self.verbose and after != (self._rate_before_update, cuts):
            print(
                f"\nEpoch {self._epoch + 1}: {self.monitor} has stopped improving, so "
                f"the learning rate is cut. It is now {after[0]:.6g}."
            )

    def _mode_of_metric(self) -> str:
        """Ask Keras: show one of its callbacks two values, and see which it keeps."""
        probe = keras.callbacks.EarlyStopping(self.monitor, patience=3)
        probe.set_model(self.model)
        probe.on_train_begin()
        try:
            for epoch in range(2):
                probe.on_epoch_end(epoch, {self.monitor: float(epoch)})
        except ValueError as error:
            raise ValueError(
                f"Keras cannot tell whether {self.monitor!r} should rise or fall. "
                "Give the plateau rule `mode='min'` or `mode='max'`."
            ) from error
        return "max" if probe.best else "min"
