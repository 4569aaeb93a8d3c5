"""The host's side of a run: chunks, reports, progress and Ctrl-C."""

import sys
import time
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import keras
import numpy as np

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.runners.task import Options, Reports
from tf_optim_extras.full_batch.tracing import trial_points
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.flatten import epsilon
from tf_optim_extras.optimizers.verdict import NOISY, Verdict, warn_if_tiny
from tf_optim_extras.result import Result

#: The most iterations in one chunk, and so the rows of a loop's record.
MAX_CHUNK = 1024
# Ctrl-C is noticed between chunks.
_CHUNK_SECONDS = 0.4
# The iterations that fit in one chunk, by trace, and then by method and mode.
_chunk_sizes: WeakKeyDictionary[Any, dict[Any, int]] = WeakKeyDictionary()


class Chunk(NamedTuple):
    """What one call of a compiled loop did."""

    rows: np.ndarray  # For each iteration, the loss and its named terms.
    evaluations: int
    loss: float
    gradient_norm: float
    ended: bool


class Runner(Protocol):
    """One optimizer at work on one problem."""

    method: str

    def begin(self) -> None:
        """Take the current weights as the accepted point, to be evaluated afresh."""

    def advance(self, budget: int) -> Chunk:
        """Run `budget` iterations, or fewer if the run ends."""

    def show(self) -> None:
        """Set the weights to the accepted point."""

    def verdict(self) -> Verdict:
        """Say how the run stands."""


def drive(
    runner: Runner, problem: Problem, options: Options, reports: Reports | None
) -> Result:
    """Run to an end. Whatever happens, the weights are left at an accepted point."""
    tally = _Tally(runner, problem, options.target_loss)
    max_iterations = options.max_iterations
    if reports is not None:
        max_iterations = max(max_iterations - reports.start(), 0)
    bar = _progress_bar(max_iterations, options.verbose)
    if reports is None:
        tally.run_to(max_iterations, bar)
        verdict = tally.verdict()
    else:
        verdict = _run_with_reports(tally, max_iterations, reports, bar)
    if bar:
        bar.target = max(tally.iterations, 1)
        bar.update(bar.target, tally.figures(), finalize=True)
    result = tally.result(verdict)
    warn_if_tiny(options.optimizer, result, problem.objective.layout)
    return result


def _run_with_reports(
    tally: "_Tally",
    max_iterations: int,
    reports: Reports,
    bar: keras.utils.Progbar | None,
) -> Verdict:
    layout = tally.problem.objective.layout
    while True:
        reports.prepare()
        tally.run_to(min(tally.iterations + reports.every, max_iterations), bar)
        verdict = tally.verdict()
        is_last = tally.chunk.ended or tally.iterations >= max_iterations
        accepted = layout.read() if is_last else None
        if reports.report(tally.result(verdict)) and not tally.chunk.ended:
            verdict = Verdict("stopped", "A callback asked to stop.")
            break
        if is_last:
            break
        if reports.recheck:
            tally.refresh()
    reports.finish()
    moved = accepted is None or not np.array_equal(
        accepted, layout.read(), equal_nan=True
    )
    if reports.recheck:
        tally.refresh()
    return _as_returned(tally, verdict, moved) if moved or reports.recheck else verdict


def _as_returned(tally: "_Tally", verdict: Verdict, moved: bool) -> Verdict:
    """Evaluate again, since the last report may have changed weights or data."""
    loss, problem = tally.chunk.loss, tally.problem
    tally.run_to(tally.iterations, None)
    # On a GPU, one and the same sum can round in several ways.
    rounding = 16 * max(problem.objective.layout.epsilon, epsilon(problem.facts.dtype))
    same = np.isclose(tally.chunk.loss, loss, rounding, 0, equal_nan=True) and not moved
    if same or verdict == NOISY or verdict.status == "stopped":
        return verdict
    now = tally.verdict()
    if now.status != "max_iterations" or verdict.status == "max_iterations":
        return now
    return Verdict(
        "stopped",
        f"The run had ended as {verdict.status!r}, but the weights or the data were "
        "then changed, as by a callback. Run again to go on from here.",
    )


class _Tally:
    """Runs chunks, and keeps this call's counts and history."""

    chunk: Chunk

    def __init__(self, runner: Runner, problem: Problem, target_loss: float) -> None:
        self.runner, self.problem, self._target = runner, problem, target_loss
        self._history: dict[str, list[float]] = {"loss": []}
        self._evaluations = 0

    @property
    def iterations(self) -> int:
        return len(self._history["loss"])

    def refresh(self) -> None:
        """Check the trace, once the runner has moved the weights into their bounds."""
        if self.problem.may_be_stale:
            self.runner.begin()
            self.runner.show()
            self.problem.refresh()
        else:
            self.problem.keep()

    def run_to(self, goal: int, bar: keras.utils.Progbar | None) -> None:
        layout = self.problem.objective.layout
        self.runner.begin()
        try:
            while True:
                self._advance(goal - self.iterations)
                if self.chunk.ended or self.iterations >= goal:
                    # Ctrl-C may land in `finally` before that is safe from it.
                    self.runner.show()
                    return
                if bar:
                    bar.update(self.iterations, self.figures())
        except Exception as error:
            tried = layout.read()
            self.runner.show()
            if np.array_equal(tried, layout.read(), equal_nan=True):
                raise
            trial_points.explain(error)
        finally:
            with _checks.uninterrupted():
                self.runner.show()

    def _advance(self, remaining: int) -> None:
        problem = self.problem
        sizes = _chunk_sizes.setdefault(problem.trace, {})
        key = self.runner.method, problem.mode
        size = sizes.get(key, 1)
        began = time.perf_counter()
        self.chunk = self.runner.advance(min(size, remaining))
        # Collectives pair up by their place in a loop, so workers need equal chunks.
        seconds = problem.objective.mean_over_workers(time.perf_counter() - began)
        if self._has_arrived():
            self.chunk = self.chunk._replace(ended=True)
        rows = self.chunk.rows
        if len(rows) and problem.mode != "eager":
            # A few iterations are a poor guide to the time of many.
            fits = int(len(rows) * _CHUNK_SECONDS / seconds)
            sizes[key] = max(min(fits, max(size, 16 * len(rows)), MAX_CHUNK), 1)
        self._evaluations += self.chunk.evaluations
        names = ("loss", *problem.facts.term_names)
        for name, column in zip(names, rows.T, strict=True):
            self._history.setdefault(name, []).extend(column.tolist())

    def _has_arrived(self) -> bool:
        return -np.inf < self.chunk.loss <= self._target

    def verdict(self) -> Verdict:
        if not self._has_arrived():
            return self.runner.verdict()
        return Verdict(
            "converged", f"The loss has reached the target of {self._target:.3g}."
        )

    def figures(self) -> list[tuple[str, float]]:
        return [("loss", self.chunk.loss), ("gradient_norm", self.chunk.gradient_norm)]

    def result(self, verdict: Verdict) -> Result:
        if self.problem.tf32:
            verdict = verdict.under_tf32()
        return Result(
            self.runner.method,
            verdict.status,
            verdict.message,
            loss=self.chunk.loss,
            gradient_norm=self.chunk.gradient_norm,
            iterations=self.iterations,
            evaluations=self._evaluations + self.problem.checks,
            history={name: list(values) for name, values in self._history.items()},
        )


def _progress_bar(target: int, verbose: bool | str) -> keras.utils.Progbar | None:
    if verbose == "auto":
        terminal = getattr(sys.stdout, "isatty", lambda: False)()
        verbose = terminal or "ipykernel" in sys.modules
    if not verbose:
        return None
    return keras.utils.Progbar(
        max(target, 1),
        stateful_metrics=["loss", "gradient_norm"],
        unit_name="iteration",
    )
