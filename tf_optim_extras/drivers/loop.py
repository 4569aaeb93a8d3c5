"""The one loop: chunks of steps, the test of a minimum, reports and Ctrl-C."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Optimizer, Switch
from tf_optim_extras.drivers.chunks import Chunk, Chunks
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import clipped
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.result import Result
from tf_optim_extras.solver import gradient_step, minimum
from tf_optim_extras.solver.protocol import Method, Run, Task
from tf_optim_extras.solver.statuses import (
    DOUBTFUL,
    UNFINISHED,
    Ending,
    Status,
    no_gradient,
)
from tf_optim_extras.tensors import Evaluation, number

# The evaluations that even the shortest call may spend on tests of a minimum.
_CHECKS = 5000
# The compiled iterations between two changes of a loss that adapts.
_COMPILED_BETWEEN = 20
_TRIAL_POINT = (
    "This error came from a trial point: weights that the optimizer tried, and has "
    "replaced by accepted ones. If the loss is undefined there, pass `bounds`, "
    "or let it return NaN or infinity, which makes the optimizer take a shorter step."
)


class Options(NamedTuple):
    """The checked arguments that say when to stop, and what to show."""

    optimizer: Optimizer | Method
    max_iterations: int
    report_every: int
    verbose: Switch
    target_loss: float = -math.inf
    #: Fits the loss to the present weights, and returns whether that has changed it.
    adapt: Callable[[Problem], bool] | None = None
    #: Gives the problem its arguments after so many iterations, and says if it has.
    resample: Callable[[Problem, int], bool] | None = None


class Reports(NamedTuple):
    """Calls made with the weights at an accepted point."""

    every: int
    report: Callable[[Result], bool]  # True stops the run.
    recheck: bool = True  # Whether a report may make the trace stale.
    start: Callable[[], int] = lambda: 0  # Gives the budget that is already spent.
    prepare: Callable[[], None] = lambda: None  # Before each stretch of iterations.
    finish: Callable[[], None] = lambda: None


def solve(task: Task, options: Options, reports: Reports | None = None) -> Result:
    """Run the optimizer of `options` on `task`."""
    return drive(start(task, options.optimizer), options, reports)


def start(task: Task, optimizer: Optimizer | Method) -> Run:
    """Get an optimizer of any kind ready for `task`."""
    if hasattr(optimizer, "start_run"):
        return optimizer.start_run(task)
    return gradient_step.start_run(optimizer, task)


def drive(run: Run, options: Options, reports: Reports | None) -> Result:
    """Run to an end. Whatever happens, the weights are left at an accepted point."""
    if options.verbose == "auto":
        options = options._replace(
            verbose=getattr(options.optimizer, "verbose", "auto")
        )
    budget = options.max_iterations
    if reports is not None:
        budget = max(budget - reports.start(), 0)
    elif run.finalise is not None:
        reports = Reports(max(budget, 1), lambda _: False, recheck=False)
    bar = progress_bar(budget, options.verbose, "iteration")
    driver = _Driver(run, options, budget)
    if reports is None:
        driver.run_to(budget, bar)
        ending = driver.ending()
    else:
        ending = _run_with_reports(driver, budget, reports, bar)
    if bar:
        bar.target = max(driver.iterations, 1)
        bar.update(bar.target, driver.figures(), finalize=True)
    result = driver.result(ending)
    run.close(result)
    return result


def _run_with_reports(
    driver: "_Driver", budget: int, reports: Reports, bar: keras.utils.Progbar | None
) -> Ending:
    run = driver.run
    layout = run.problem.layout
    while True:
        reports.prepare()
        driver.run_to(min(driver.iterations + reports.every, budget), bar)
        ending, ended = driver.ending(), driver.has_ended
        is_last = ended or driver.iterations >= budget
        accepted = layout.read() if is_last else None
        if reports.report(driver.result(ending)) and not ended:
            ending = Ending.of(Status.STOPPED, who="A callback")
            break
        if is_last:
            break
        if reports.recheck:
            driver.refresh()
    # A moving average would include an update that failed.
    if run.finalise is not None and ending.name != "non_finite":
        run.finalise()
    reports.finish()
    moved = accepted is None or not np.array_equal(
        accepted, layout.read(), equal_nan=True
    )
    if reports.recheck:
        driver.refresh()
    return _as_returned(driver, ending, moved) if moved or reports.recheck else ending


def _as_returned(driver: "_Driver", ending: Ending, moved: bool) -> Ending:
    """Evaluate again, since the last report may have changed weights or data."""
    loss = driver.last.loss
    driver.run_to(driver.iterations, None)
    # On a GPU, one and the same sum can round in several ways.
    rounding = 16 * driver.run.problem.epsilon
    same = np.isclose(driver.last.loss, loss, rounding, 0, equal_nan=True) and not moved
    if same or ending.status == Status.NOISY or ending.name == "stopped":
        return ending
    if driver.has_ended or ending.status in UNFINISHED:
        return driver.ending()
    return Ending.of(Status.CHANGED, before=ending.name)


class _Driver:
    """Runs chunks, and keeps this call's counts and history."""

    last: Chunk

    def __init__(self, run: Run, options: Options, budget: int) -> None:
        self.run, self._target, self._adapt = run, options.target_loss, options.adapt
        self._resample = options.resample
        #: Whether the last loss is a sample's, or that of points that were just fitted.
        self._is_estimate = self._is_used = False
        #: The iteration from which an estimate may ask for the loss of all rows again.
        self._next_look = 0
        self._history: dict[str, list[float]] = {"loss": []}
        self._evaluations = 0
        #: The evaluations after which the test of a minimum lets the run go on no more.
        self._checks_left = _CHECKS + 3 * budget
        self._chunks = Chunks(run, options.target_loss)
        #: What the test of a minimum has found.
        self._found: Ending | None = None
        #: The state's count of iterations, while the optimizer may be behind it.
        self._uncommitted_from: float | None = None
        #: Whether the weights are known to be the accepted point.
        self._shown = True

    @property
    def iterations(self) -> int:
        return len(self._history["loss"])

    @property
    def _has_arrived(self) -> bool:
        is_fair = not (self._is_estimate or self._is_used)
        return is_fair and -np.inf < self.last.loss <= self._target

    @property
    def has_ended(self) -> bool:
        if self._is_used:
            return self.ending().name == "non_finite"
        ended = self._found is not None or self.last.status not in UNFINISHED
        return ended or self._has_arrived

    def refresh(self) -> None:
        """Take up what the user's code may have changed."""
        problem = self.run.problem
        if problem.may_be_stale:
            if problem.box is not None:
                problem.layout.write(clipped(problem.box, problem.layout.read()))
            problem.refresh()
        self._chunks.renew()

    def run_to(self, goal: int, bar: keras.utils.Progbar | None) -> None:
        """Go on from the weights as they are, until the call has `goal` iterations."""
        if self._resample is None or self.iterations >= goal:
            self._adapting_to(goal, bar)
        else:
            self._resampling_to(goal, bar, self._resample)
        if self._is_estimate:
            self._run_to(self.iterations, None)

    def _resampling_to(
        self,
        goal: int,
        bar: keras.utils.Progbar | None,
        resample: Callable[[Problem, int], bool],
    ) -> None:
        while self.iterations < goal:
            before, self._is_used = self.iterations, False
            if resample(self.run.problem, before):
                self._chunks.renew()
            self._adapting_to(before + 1, None)
            self._is_used = self.iterations > before
            if not self._is_used or self.has_ended:
                return
            if bar:
                bar.update(self.iterations, self.figures())

    def _adapting_to(self, goal: int, bar: keras.utils.Progbar | None) -> None:
        if self._adapt is None:
            self._run_to(goal, bar)
            return
        run = self.run
        every = _COMPILED_BETWEEN if run.solver.compiles else run.epoch
        self._adapt(run.problem)
        while True:
            before = self.iterations
            self._run_to(min(before + every, goal), bar)
            is_over = self.has_ended or self.iterations >= goal
            has_failed = self.ending().name == "non_finite"
            if self._has_arrived or has_failed or self.iterations == before:
                return
            if not self._adapt(run.problem) and is_over:
                return

    def _run_to(self, goal: int, bar: keras.utils.Progbar | None) -> None:
        problem, store = self.run.problem, self.run.store
        weights = problem.layout.read_as(store.state.point)
        store.restart(clipped(problem.box, weights))
        self._found, self._shown = None, problem.box is None
        self._uncommitted_from = number(store.state.iterations)
        try:
            self._advance(goal - self.iterations)
            while not self.has_ended and self.iterations < goal:
                if bar:
                    bar.update(self.iterations, self.figures())
                if self.last.status == Status.UNSCALED:
                    self._shown = False
                    self._evaluations += self._chunks.rescale()
                self._advance(goal - self.iterations)
            self.show()  # Ctrl-C may land in `finally` before that is safe from it.
        except Exception as error:
            tried = problem.layout.read()
            self.show()
            if np.array_equal(tried, problem.layout.read(), equal_nan=True):
                raise
            _raise_from_trial_point(error)
        finally:
            self.show()

    def show(self) -> None:
        """Set the weights to the accepted point, and bring the optimizer up to date."""
        if self._uncommitted_from is None:
            return
        run, layout = self.run, self.run.problem.layout
        with _checks.uninterrupted():
            if not self._shown:
                layout.write(
                    tf.cast(tf.convert_to_tensor(run.store.state.point), layout.dtype)
                )
            run.commit(int(number(run.store.state.iterations) - self._uncommitted_from))
            self._uncommitted_from, self._shown = None, True

    def _advance(self, budget: int) -> None:
        """Run a chunk, and test the point if the solver can do no more there."""
        has_row = self._run_chunk(budget).iterations > 0
        if self._is_estimate and self.last.loss <= self._target and self._may_look():
            self._restart_at(self.run.store.state.point)
        lacks_slopes = self.last.status in (Status.NON_FINITE, Status.INFINITE_JACOBIAN)
        if lacks_slopes and math.isfinite(self.last.loss):
            self._try_differences()
        while not (self._found or self._has_arrived):
            is_early = self.last.has_vanished and self.last.status == Status.RUNNING
            if not is_early and self.last.status not in DOUBTFUL:
                return
            at = self._examine()
            if is_early and not (self._found and self._found.name == "converged"):
                self._found = None  # The method has not given up yet.
                if at is None or at.value > self.last.loss / 1e3:
                    return
            if at is None:
                return
            if not has_row and budget <= 0:
                self._found, self.last = None, self.last._replace(status=Status.RUNNING)
                return
            self._restart_at(at.point)
            # The test's own steps complete the last iteration.
            self._record(np.array([[self.last.loss, *at.terms]]), replace=has_row)
            has_row = True

    def _may_look(self) -> bool:
        """Whether to evaluate all rows. That must not take most of the time."""
        if self.iterations < self._next_look:
            return False
        self._next_look = self.iterations + self.run.epoch // 4
        return True

    def _examine(self) -> Evaluation | None:
        """Test the point, and return any new one to go on from or to end at."""
        run, problem = self.run, self.run.problem
        checks, self._shown = problem.checks, False
        self._found, at = minimum.examine(problem, run.solver, run.store.state)
        self._checks_left -= problem.checks - checks
        if self._found is None and self._checks_left < 0:
            self._found = minimum.unfinished(problem.epsilon)
        failed = self._found is not None and self._found.name != "converged"
        if failed and self.last.status == Status.AT_THE_EDGE:
            self._found = Ending.of(Status.AT_THE_EDGE)
        return at

    def _try_differences(self) -> None:
        """Start again with them, or else say which derivative is missing."""
        problem, self._shown = self.run.problem, False
        point = np.asarray(tf.convert_to_tensor(self.run.store.state.point), np.float64)
        missing = np.flatnonzero(~np.isfinite(problem.evaluate(point).gradient))
        if not len(missing) and self.last.status == Status.NON_FINITE:
            self._restart_at(point)
        elif (bad := self.run.first_bad_row(point)) is not None:
            self._found = no_gradient(problem.layout, bad.columns, bad.row)
        elif len(missing):
            self._found = no_gradient(problem.layout, missing)

    def _restart_at(self, point: np.ndarray) -> None:
        run = self.run
        run.commit(0)
        run.store.restart(tf.cast(scalar(point), run.problem.layout.dtype))
        if run.problem.relay():
            self._chunks.renew()
        self._run_chunk(0)

    def _run_chunk(self, budget: int) -> Chunk:
        self._shown = False
        self.last, rows = self._chunks.run(budget)
        self._shown = self.run.solver.ends_on_its_point
        self._evaluations += self.last.evaluations
        was_estimate = self._is_estimate
        self._is_estimate = self.run.solver.estimates and self.last.iterations > 0
        if was_estimate and not self._is_estimate:
            terms = self.run.store.read().terms
            self._record(np.array([[self.last.loss, *terms]]), replace=True)
        self._record(rows)
        return self.last

    def _record(self, rows: np.ndarray, replace: bool = False) -> None:
        names = ("loss", *self.run.problem.info.term_names)
        for name, column in zip(names, rows.T.tolist(), strict=True):
            values = self._history.setdefault(name, [])
            values[len(values) - replace * len(column) :] = column

    def ending(self) -> Ending:
        if self._has_arrived:
            return Ending.of(Status.AT_THE_TARGET, target=self._target)
        last = self.last
        ending = self._found or minimum.worded(
            self.run.solver, Status(last.status), last.loss, last.gradient_norm
        )
        if self._is_used and ending.name != "non_finite":
            # The next points will differ.
            return Ending.of(Status.RUNNING, norm=last.gradient_norm)
        return ending

    def figures(self) -> list[tuple[str, float]]:
        return [("loss", self.last.loss), ("gradient_norm", self.last.gradient_norm)]

    def result(self, ending: Ending) -> Result:
        problem = self.run.problem
        ending = ending.under_tf32() if problem.tf32 else ending
        if ending.status == Status.NON_FINITE and (missing := problem.missing_data()):
            ending = ending.adding(missing)
        return Result(
            self.run.method,
            ending.name,
            ending.message,
            loss=self.last.loss,
            gradient_norm=self.last.gradient_norm,
            iterations=self.iterations,
            evaluations=self._evaluations + problem.checks,
            history={name: list(values) for name, values in self._history.items()},
        )


def _raise_from_trial_point(error: Exception) -> NoReturn:
    if isinstance(error, tf.errors.OpError):
        message = f"{error.message}\n\n{_TRIAL_POINT}"
        raise type(error)(error.node_def, error.op, message) from None
    error.add_note(_TRIAL_POINT)
    raise error


def progress_bar(target: int, verbose: Switch, unit: str) -> keras.utils.Progbar | None:
    """Return a bar if one is wanted. "auto" wants it in a terminal or a notebook."""
    if verbose == "auto":
        terminal = getattr(sys.stdout, "isatty", lambda: False)()
        verbose = terminal or "ipykernel" in sys.modules
    if not verbose:
        return None
    return keras.utils.Progbar(
        max(target, 1),
        stateful_metrics=["loss", "gradient_norm"],
        unit_name=unit,
    )
