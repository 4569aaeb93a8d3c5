"""Runs any other Keras optimizer on a problem: one update per iteration."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras.constraints import box_of
from tf_optim_extras.full_batch.runners import loop, settling
from tf_optim_extras.full_batch.runners.driver import Chunk, drive
from tf_optim_extras.full_batch.runners.task import (
    Options,
    Reports,
    Task,
    moved_into,
    problem_of,
)
from tf_optim_extras.full_batch.runners.updates import Updates
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.full_batch.tracing.sharing import Closure
from tf_optim_extras.numerics.box import Box, clipped, projected, without
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.numerics.tensors import (
    Evaluation,
    count,
    largest,
    scalar,
    select,
    update_if,
)
from tf_optim_extras.optimizers import rprop
from tf_optim_extras.optimizers.verdict import NON_FINITE_START, Verdict
from tf_optim_extras.optimizers.wrapping import chain, members
from tf_optim_extras.result import Result

# How often Rprop halves a move that leaves the loss's domain.
_MOST_RETREATS = 60

_FAILED = "An update led to a loss or gradient that is not finite, so the weights are "
_DIVERGED = Verdict(
    "non_finite", f"{_FAILED}at the last finite point. Lower the learning rate."
)
_AT_THE_EDGE = Verdict(
    "non_finite",
    f"{_FAILED}at the last finite point. The shortest step did so too. If this is the "
    "edge of the loss's domain, give it as `bounds`.",
)
_STATIONARY = Verdict(
    "converged", "The gradient is zero for every weight that is free."
)
_UNSETTLED = Verdict(
    "max_iterations",
    "The steps have not settled at a minimum. Run more iterations to go on from here.",
)
_ENDLESS = Verdict(
    "max_iterations",
    "This optimizer has no tolerance and runs as long as it is asked to. Run more "
    "iterations to go on from here.",
)


class _Stepping(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor  # Of the projected gradient.
    iterations: tf.Tensor
    evaluations: tf.Tensor
    failed: tf.Tensor  # The last point that was tried is not finite.
    settled: tf.Tensor  # See `settling.has_settled`.


class _Call(NamedTuple):
    """A closure's function that picks its inputs from a longer list."""

    function: Callable[..., Any]
    places: tuple[int, ...]

    def __call__(self, arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        return self.function(arguments, [inputs[place] for place in self.places])


def solve(task: Task, options: Options) -> Result:
    """Run the Keras optimizer of `options`."""
    layout = Layout(task.variables)
    box = box_of(layout, options.bounds)
    updates = Updates(options.optimizer, layout)
    with moved_into(box, layout):
        problem = problem_of(task, layout, options)
        runner = GradientStepRunner(options, updates, box, problem)
    reports = task.reports
    if updates.has_an_end:
        reports = _finishing_with(runner.finish, reports, options)
    return drive(runner, problem, options, reports)


def _finishing_with(
    finish: Callable[[], None], reports: Reports | None, options: Options
) -> Reports:
    """Return reports that call `finish` where `model.fit` finalises the weights."""
    given = reports or Reports(
        max(options.max_iterations, 1), lambda _: False, recheck=False
    )

    def both() -> None:
        finish()
        given.finish()

    return given._replace(finish=both)


class GradientStepRunner:
    """A `driver.Runner`."""

    def __init__(
        self, options: Options, updates: Updates, box: Box | None, problem: Problem
    ) -> None:
        self.method = type(options.optimizer).__name__
        self._options, self._updates = options, updates
        self._box, self._problem = box, problem
        self._layout = problem.objective.layout
        self._first_count = updates.optimizer.iterations.numpy()
        core = chain(updates.optimizer)[-1]
        self._rprop = core if isinstance(core, rprop.Rprop) else None
        # With decay or averaging, the weights are not meant to end at the minimum.
        self._converges = self._rprop is not None and not any(
            member.weight_decay or member.use_ema
            for member in members(updates.optimizer)
        )
        point, zero, no = self._layout.read(), scalar(0.0), tf.constant(False)
        state = _Stepping(point, zero, point, zero, count(0), count(0), no, no)
        # Held in variables, so that Ctrl-C cannot part it from the optimizer's.
        with devices.beside(self._layout.variables[0]):
            self._state = tf.nest.map_structure(tf.Variable, state)
        self._fresh = True
        self._ending: Verdict | None = None
        self._evaluator: Closure | None = None
        self._traced_for: Any = None
        self._renew()

    def _renew(self) -> None:
        """Trace the update again, if the problem's `refresh` may have outdated it."""
        problem = self._problem
        if problem.evaluator is self._evaluator:
            return
        self._evaluator, settings = problem.evaluator, self._updates.settings()
        traced_for = problem.facts, problem.mode == "eager", settings
        if settings is None or traced_for != self._traced_for:
            vector, value = (tf.TensorSpec(v.shape, v.dtype) for v in self._state[:2])
            limits = [vector] * len(self._box or ())
            self._steps = [problem.bind(self._update, vector, value, vector, *limits)]
            if self._rprop is not None:
                self._steps.append(problem.bind(self._retreat, vector, vector))
            self._traced_for = traced_for

    def _update(
        self, point: tf.Tensor, value: tf.Tensor, gradient: tf.Tensor, *limits: Any
    ) -> list[tf.Tensor]:
        layout, facts = self._layout, self._problem.facts
        free = projected(Box(*limits) if limits else None, point, gradient)
        if self._rprop is not None:
            gradient = free  # Or the step of a weight on its bound would grow and grow.
        elif limits:
            gradient = without(~tf.math.is_finite(gradient), gradient)
        layout.write(point)
        self._updates.apply(facts, value, gradient)
        moved, settled = layout.read(), tf.constant(False)
        if self._rprop is not None and self._converges:
            before = Evaluation(point, value, free, scalar([]))
            settled = settling.has_settled(self._rprop, layout, before, moved, facts)
        return [moved, settled]

    def _retreat(self, point: tf.Tensor, trial: tf.Tensor) -> list[tf.Tensor]:
        assert self._rprop is not None
        rprop.halve_steps(self._rprop)
        halfway = point + (trial - point) / 2
        # Half of the last bit may round up again.
        halfway = tf.where(halfway == trial, point, halfway)
        return [settling.constrained(self._layout, halfway)]

    def begin(self) -> None:
        self._state.point.assign(clipped(self._box, self._layout.read()))
        self._fresh, self._ending = True, None

    def advance(self, budget: int) -> Chunk:
        self._renew()
        state, chunk = self._state, self._run(budget)
        if not chunk.ended:
            return chunk
        if not _finite(state.value, state.gradient_norm):
            self._ending = NON_FINITE_START
        elif state.failed.numpy():
            self._ending = _DIVERGED if self._rprop is None else _AT_THE_EDGE
        elif chunk.gradient_norm == 0:
            self._ending = _STATIONARY
        elif chunk.loss > self._options.target_loss:
            chunk, self._ending = self._check(chunk)
        return chunk._replace(ended=self._ending is not None)

    def _run(self, budget: int) -> Chunk:
        problem = self._problem
        closures = [problem.evaluator, *self._steps]
        # They share the weights, and XLA takes each variable only once.
        inputs = list({id(x): x for each in closures for x in each.inputs}.values())
        places = {id(x): place for place, x in enumerate(inputs)}
        calls = tuple(
            _Call(each.function, tuple(places[id(x)] for x in each.inputs))
            for each in closures
        )
        output = problem.run(
            _loop,
            (calls, len(problem.facts.term_names), self._converges),
            inputs,
            self._state,
            self._box,
            *loop.request(self._fresh, budget, self._options.target_loss),
        )
        self._fresh = False
        return loop.to_chunk(*output)

    def _check(self, chunk: Chunk) -> tuple[Chunk, Verdict | None]:
        """Complete the chunk's last iteration, whose steps have settled."""
        state = self._state
        start = Evaluation._make([*map(tf.convert_to_tensor, state[:3]), scalar([])])
        found = settling.check(self._problem, self._options, self._box, start)
        state.point.assign(found.point)
        self._fresh = True
        end, rows = self._run(0), chunk.rows.copy()
        if found.row is not None:
            rows[-1] = found.row
        rows[-1, 0] = end.loss
        spent = chunk.evaluations + found.evaluations + end.evaluations
        return end._replace(rows=rows, evaluations=spent), found.verdict

    def show(self) -> None:
        self._layout.write(tf.convert_to_tensor(self._state.point))

    def finish(self) -> None:
        """Give the weights their final values, such as their moving average."""
        # An average is zero before the first update, and includes one that failed.
        idle = self._updates.optimizer.iterations.numpy() == self._first_count
        if not idle and self.verdict().status != "non_finite":
            with _checks.uninterrupted():
                self._updates.finalise()
                self._layout.write(clipped(self._box, self._layout.read()))

    def verdict(self) -> Verdict:
        return self._ending or (_UNSETTLED if self._converges else _ENDLESS)


def _finite(value: tf.Tensor, gradient_norm: tf.Tensor) -> tf.Tensor:
    return tf.math.is_finite(value) & tf.math.is_finite(gradient_norm)


def _loop(
    calls: tuple[_Call, ...],
    terms: int,
    converges: bool,
    inputs: Sequence[Any],
    variables: _Stepping,
    box: Box | None,
    fresh: tf.Tensor,
    budget: loop.Budget,
) -> tuple[tf.Tensor, tf.Tensor]:
    """`calls` evaluate, update and, for Rprop, retreat."""
    evaluate = loop.evaluation_site(calls[0].__call__, inputs, terms)

    def attempt(point: tf.Tensor) -> tuple[Evaluation, tf.Tensor, tf.Tensor]:
        found = evaluate(clipped(box, point))
        norm = largest(projected(box, found.point, found.gradient))
        finite = _finite(found.value, norm) & tf.math.is_finite(largest(found.point))
        return found, norm, finite

    def retreating(state: _Stepping, trial: tf.Tensor, fresh: tf.Tensor) -> Any:
        def retreat(trial: tf.Tensor) -> tf.Tensor:
            nearer = calls[2]([state.point, trial], inputs)[0]
            return tf.ensure_shape(nearer, trial.shape)

        def body(tries: tf.Tensor, found: Evaluation, *_: Any) -> tuple[Any, ...]:
            return tries + 1, *attempt(update_if(tries > 0, retreat, found.point))

        most = tf.where(fresh, count(0), count(_MOST_RETREATS))
        blank = Evaluation(trial, *state[1:3], tf.zeros([terms], tf.float64))
        return tf.while_loop(
            lambda tries, found, norm, finite: ~finite & (tries <= most),
            body,
            (count(0), blank, state.gradient_norm, tf.constant(False)),
            parallel_iterations=1,
        )

    def iterate(state: _Stepping, fresh: tf.Tensor) -> tuple[_Stepping, tf.Tensor]:
        def step(old: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            new = calls[1]([old[0], *state[1:3], *(box or ())], inputs)
            return tuple(map(tf.ensure_shape, new, (old[0].shape, [])))

        # Not `tf.cond`, in which the replicas of a strategy cannot meet.
        trial, settled = update_if(~fresh, step, (state.point, tf.constant(False)))
        if len(calls) > 2:
            tries, found, norm, finite = retreating(state, trial, fresh)
        else:
            tries, (found, norm, finite) = count(1), attempt(trial)
        tried = found.point, found.value, found.gradient, norm
        return _Stepping(
            *select(finite | fresh, tried, state[:4]),
            state.iterations + tf.cast(finite & ~fresh, tf.int64),
            state.evaluations + tries,
            ~finite,
            settled,
        ), found.terms

    def progress(s: _Stepping) -> loop.Progress:
        ended = s.failed | s.settled
        if converges:
            ended |= s.gradient_norm == 0
        return loop.Progress(
            s.iterations, s.evaluations, s.value, s.gradient_norm, ended
        )

    start = tf.nest.map_structure(tf.convert_to_tensor, variables)
    state, output = loop.repeat(iterate, progress, start, terms, fresh, budget)
    for variable, value in zip(variables, state, strict=True):
        variable.assign(value)
    return output
