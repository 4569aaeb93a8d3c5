"""What a driver hands to the runner of its optimizer."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from tf_optim_extras.data import Data
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box, clipped
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.result import Result


class Options(NamedTuple):
    """The checked arguments that the drivers have in common."""

    optimizer: Any
    max_iterations: int
    report_every: int
    jit_compile: bool | str
    verbose: bool | str
    bounds: Any = None  # As given. `constraints.box_of` checks them against a layout.
    target_loss: float = -math.inf
    fixed_loss: bool = False


class Reports(NamedTuple):
    """Calls made with the weights at an accepted point."""

    every: int
    report: Callable[[Result], bool]  # True stops the run.
    recheck: bool = True  # Whether a report may make the trace stale.
    start: Callable[[], int] = lambda: 0  # Gives the budget that is already spent.
    prepare: Callable[[], None] = lambda: None  # Before each stretch of iterations.
    finish: Callable[[], None] = lambda: None


class Training(NamedTuple):
    """A compiled model and its data."""

    model: keras.Model
    data: Data
    batch_size: int


class Task(NamedTuple):
    """What to minimise. The runner chooses the layout of the variables."""

    variables: list[Any]
    objective: Callable[[Layout], Objective]
    reports: Reports | None = None
    eager: bool = False
    training: Training | None = None  # From `fit_full_batch`.
    layers: Sequence[keras.Layer] = ()  # Those that are known to take part.


def problem_of(task: Task, layout: Layout, options: Options) -> Problem:
    """Check and trace the task's objective."""
    objective = task.objective(layout)
    return Problem(
        objective,
        options.jit_compile,
        task.eager,
        fixed_loss=options.fixed_loss,
        layers=task.layers,
    )


@contextlib.contextmanager
def moved_into(box: Box | None, layout: Layout) -> Iterator[None]:
    """Move the weights into the box, and back if the block fails."""
    if box is None:
        yield
        return
    start = layout.read()
    try:
        layout.write(clipped(box, start))
        yield
    except BaseException:
        layout.write(start)
        raise
