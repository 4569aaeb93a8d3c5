"""The host's side of a run: chunks, reports, progress and Ctrl-C."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import keras
import numpy as np

from tf_optim_extras.full_batch.problem import Problem
from tf_optim_extras.optimizers.verdict import Verdict
from tf_optim_extras.result import Result

#: The most iterations in one chunk, and so the rows of a loop's record.
MAX_CHUNK = 1024
# Ctrl-C is noticed between chunks.
_CHUNK_SECONDS = 0.4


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


class Reports(NamedTuple):
    """Calls made with the weights at an accepted point."""

    every: int
    report: Callable[[Result], bool]  # True stops the run.
    recheck: bool = True  # Whether a report may make the trace stale.
    start: Callable[[], int] = lambda: 0  # Gives the budget that is already spent.
    prepare: Callable[[], None] = lambda: None  # Before each stretch of iterations.
    finish: Callable[[], None] = lambda: None


def drive(
    runner: Runner,
    problem: Problem,
    max_iterations: int,
    reports: Reports | None,
    verbose: bool | str,
) -> Result:
    """Run to an end. Whatever happens, the weights are left at an accepted point."""
    tally = _Tally(runner, problem)
    if reports is not None:
        max_iterations = max(max_iterations - reports.start(), 0)
    bar = _progress_bar(max_iterations, verbose)
    if reports is None:
        tally.run_to(max_iterations, bar)
        verdict = runner.verdict()
    else:
        verdict = _run_with_reports(tally, max_iterations, reports, bar)
    if bar:
        bar.target = max(tally.iterations, 1)
        bar.update(bar.target, tally.figures(), finalize=True)
    return tally.result(verdict)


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
        verdict, accepted = tally.runner.verdict(), layout.read()
        if reports.report(tally.result(verdict)) and not tally.chunk.ended:
            verdict = Verdict("stopped", "A callback asked to stop.")
            break
        if tally.chunk.ended or tally.iterations >= max_iterations:
            break
        if reports.recheck:
            tally.problem.refresh()
    reports.finish()
    if not np.array_equal(accepted, layout.read(), equal_nan=True):
        tally.run_to(tally.iterations, None)  # Report the weights as they are.
    return verdict


class _Tally:
    """Runs chunks, and keeps this call's counts and history."""

    chunk: Chunk

    def __init__(self, runner: Runner, problem: Problem) -> None:
        self.runner, self.problem = runner, problem
        self._history: dict[str, list[float]] = {"loss": []}
        self._evaluations = 0

    @property
    def iterations(self) -> int:
        return len(self._history["loss"])

    def run_to(self, goal: int, bar: keras.utils.Progbar | None) -> None:
        self.runner.begin()
        try:
            while True:
                self._advance(goal - self.iterations)
                if self.chunk.ended or self.iterations >= goal:
                    return
                if bar:
                    bar.update(self.iterations, self.figures())
        finally:
            self.runner.show()

    def _advance(self, remaining: int) -> None:
        problem = self.problem
        sizes, key = problem.trace.chunks, (self.runner.method, problem.mode)
        size = sizes.get(key, 1)
        began = time.perf_counter()
        self.chunk = self.runner.advance(min(size, remaining))
        # Collectives pair up by their place in a loop, so workers need equal chunks.
        seconds = problem.objective.mean_over_workers(time.perf_counter() - began)
        rows = self.chunk.rows
        if len(rows) and problem.mode != "eager":
            # A few iterations are a poor guide to the time of many.
            fits = int(len(rows) * _CHUNK_SECONDS / seconds)
            sizes[key] = max(min(fits, max(size, 16 * len(rows)), MAX_CHUNK), 1)
        self._evaluations += self.chunk.evaluations
        names = ("loss", *problem.objective.facts.term_names)
        for name, column in zip(names, rows.T, strict=True):
            self._history.setdefault(name, []).extend(column.tolist())

    def figures(self) -> list[tuple[str, float]]:
        return [("loss", self.chunk.loss), ("gradient_norm", self.chunk.gradient_norm)]

    def result(self, verdict: Verdict) -> Result:
        return Result(
            self.runner.method,
            *verdict,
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
