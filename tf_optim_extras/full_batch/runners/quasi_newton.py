"""Runs a quasi-Newton Keras optimizer on a problem."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.constraints import box_of
from tf_optim_extras.full_batch.runners import loop
from tf_optim_extras.full_batch.runners.driver import Chunk, drive
from tf_optim_extras.full_batch.runners.task import (
    Options,
    Task,
    moved_into,
    problem_of,
)
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.box import Box, clipped
from tf_optim_extras.numerics.flatten import backing
from tf_optim_extras.numerics.quasi_newton import engine, probing, stepwise
from tf_optim_extras.numerics.quasi_newton.curvature import Curvature
from tf_optim_extras.numerics.quasi_newton.state import RUNNING, Settings
from tf_optim_extras.numerics.tensors import count
from tf_optim_extras.optimizers import verdict
from tf_optim_extras.optimizers.quasi_newton.base import attach
from tf_optim_extras.optimizers.quasi_newton.run import Run, Stored, read, write
from tf_optim_extras.result import Result


def solve(task: Task, options: Options) -> Result:
    """Run the quasi-Newton optimizer of `options`."""
    run = attach(options.optimizer, task.variables)
    box = box_of(run.layout, options.bounds)
    with moved_into(box, run.layout):
        problem = problem_of(task, run.layout, options)
    return drive(
        QuasiNewtonRunner(options, run, box, problem), problem, options, task.reports
    )


class QuasiNewtonRunner:
    """A `driver.Runner`."""

    _last: Chunk

    def __init__(
        self, options: Options, run: Run, box: Box | None, problem: Problem
    ) -> None:
        self.method = type(options.optimizer).__name__
        self._options, self._problem, self._run, self._box = options, problem, run, box
        self._fresh = True
        self._shown = True  # Whether the weights are known to be the accepted point.
        run.tf32 = problem.tf32

    def begin(self) -> None:
        point = clipped(self._box, self._run.layout.read())
        self._run.state.point.assign(point, read_value=False)
        self._run.phase.assign(count(stepwise.START), read_value=False)
        self._fresh, self._shown = True, self._box is None

    def advance(self, budget: int) -> Chunk:
        chunk = self._iterate(budget)
        # The loop also returns when it wants the unknowns rescaled.
        while chunk.ended and self._run.state.status.numpy() == RUNNING:
            left = budget - len(chunk.rows)
            if not left or chunk.loss <= self._options.target_loss:
                return chunk._replace(ended=False)
            probes = int(self._call(_rescale))
            rest = self._iterate(left)
            chunk = rest._replace(
                rows=np.concatenate([chunk.rows, rest.rows]),
                evaluations=chunk.evaluations + probes + rest.evaluations,
            )
        return chunk

    def _iterate(self, budget: int) -> Chunk:
        shown = self._shown
        request = loop.request(self._fresh, budget, self._options.target_loss)
        chunk = loop.to_chunk(*self._call(_loop, *request))
        # A search ends on the point that it has just evaluated.
        self._fresh, self._shown = False, shown or chunk.evaluations > 0
        if len(chunk.rows):
            counter = backing(self._options.optimizer.iterations)
            counter.assign_add(count(len(chunk.rows)), read_value=False)
        self._last = chunk
        return chunk

    def _call(self, program: Callable[..., Any], *more: Any) -> Any:
        problem, facts, self._shown = self._problem, self._problem.facts, False
        return problem.run(
            program,
            (self._run.hessian, problem.evaluator.function, len(facts.term_names)),
            problem.evaluator.inputs,
            self._run.stored,
            self._run.settings(self._options.optimizer, facts.dtype, self._box),
            *more,
        )

    def show(self) -> None:
        if not self._shown:
            self._run.layout.write(tf.convert_to_tensor(self._run.state.point))

    def verdict(self) -> verdict.Verdict:
        optimizer, last = self._options.optimizer, self._last
        if last.ended:
            return self._run.verdict(optimizer)
        return verdict.unfinished(last.gradient_norm, optimizer.tolerance)


def _loop(
    hessian: Curvature,
    function: Callable[..., Any],
    terms: int,
    inputs: Sequence[Any],
    variables: Stored,
    settings: Settings,
    fresh: tf.Tensor,
    budget: loop.Budget,
) -> tuple[tf.Tensor, tf.Tensor]:
    evaluate = loop.evaluation_site(function, inputs, terms)
    no_terms = tf.zeros([terms], tf.float64)
    state, output = loop.repeat(
        lambda s, fresh: engine.iterate(
            hessian, settings, evaluate, s, fresh, no_terms
        ),
        lambda s: loop.Progress(
            s.iterations,
            s.evaluations,
            s.value,
            s.gradient_norm,
            (s.status != RUNNING) | probing.is_wanted(s),
        ),
        read(hessian, variables),
        terms,
        fresh,
        budget,
    )
    with _checks.uninterrupted():  # Eagerly, these are many steps.
        write(variables, state)
    return output


def _rescale(
    hessian: Curvature,
    function: Callable[..., Any],
    terms: int,
    inputs: Sequence[Any],
    variables: Stored,
    settings: Settings,
) -> tf.Tensor:
    """Measure the scales, and return the number of evaluations."""
    evaluate = loop.evaluation_site(function, inputs, terms)
    before = read(hessian, variables)
    after = probing.take_all(settings.box, evaluate, before)
    changes = tf.nest.map_structure(lambda a, b: None if a is b else b, before, after)
    # `write` stamps the state with its value, and vouches for the scaled norm.
    changes = changes._replace(value=after.value, scaled_norm=after.scaled_norm)
    with _checks.uninterrupted():
        write(variables, changes)
    return after.evaluations - before.evaluations
