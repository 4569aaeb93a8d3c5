"""Runs a solver's steps for a while: in a compiled loop, in NumPy, or one by one."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.solver.protocol import Run, Solver, State, Store
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import number, packed_loop, with_row_if

#: The iterations that an optimizer takes on a small problem before XLA compiles its
#: loop. Most such runs have ended by then, and the others lose a tenth of a second.
UNCOMPILED = 200
# The most iterations in a compiled chunk, and so the rows of its record.
_MOST = 1024
# Ctrl-C is noticed between chunks. Their size changes no step and no count.
_SECONDS = 0.4


class Chunk(NamedTuple):
    """What some steps did, and how the run stands after them."""

    iterations: int
    evaluations: int
    loss: float
    gradient_norm: float
    status: int
    has_vanished: bool  # Whether the last step passed `Solver.vanishing`.


class Chunks:
    """Takes the steps of one call.

    NumPy and XLA round differently. So the choice between them rests only on the
    problem's size and on the count of iterations that the optimizer saves, and a run
    that is continued has the bits of an unbroken one.
    """

    def __init__(self, run: Run, target_loss: float) -> None:
        self._run, self._target = run, target_loss
        self._program: Callable[..., list[tf.Tensor]] | None = None
        self._made_for: list[object] = []
        self._has_compiled = False

    def renew(self) -> None:
        """Take up what the user's code may have changed."""
        self._run.renew()
        if self._program is None:
            return
        pairs = itertools.zip_longest(self._made_for, self._dependencies())
        if not all(itertools.starmap(_is_same, pairs)):
            self._program = None

    def _dependencies(self) -> list[object]:
        """Return all that a program depends on, and that the user's code can change."""
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return tf.nest.flatten([vars(self._run.solver), self._run.view, tf32])

    def run(self, budget: int) -> tuple[Chunk, np.ndarray]:
        """Take at most `budget` iterations. Each gives a row of the loss and terms."""
        run, left = self._run, self._left_in_numpy()
        if left == 0 and budget and number(run.store.state.status) == Status.RUNNING:
            # The compiled loop starts from its own bits of the loss and the gradient.
            run.store.restart(tf.convert_to_tensor(run.store.state.point))
        elif left >= 0:
            return self._in_numpy(int(min(budget, left)))
        if run.solver.compiles and not run.problem.steps_eagerly:
            return self._compiled(budget)
        return self._one_step()

    def rescale(self) -> int:
        """Let the solver measure its scales, and return the number of evaluations."""
        run = self._run
        if self._left_in_numpy() >= 0:
            with _InArrays(run.store) as store:
                before = store.state
                store.state = run.solver.rescale(run.problem.loss_on_host(), before)
            return int(store.state.evaluations - before.evaluations)
        args = run.solver, run.view, run.store
        if run.problem.steps_eagerly:
            return int(_rescale(*args))
        return int(run.problem.program(_rescale, args)())

    def _left_in_numpy(self) -> float:
        """Return how many iterations NumPy has left. Below 0, it takes no part."""
        run, problem = self._run, self._run.problem
        if not (run.solver.takes_arrays and problem.is_small):
            return -1
        if problem.steps_eagerly or problem.mode != "xla":
            return np.inf
        if self._has_compiled:
            return -1
        return UNCOMPILED - number(run.store.state.iterations)

    def _in_numpy(self, budget: int) -> tuple[Chunk, np.ndarray]:
        solver, loss = self._run.solver, self._run.problem.loss_on_host()
        rows, vanished, end = [], np.False_, time.perf_counter() + _SECONDS
        with _InArrays(self._run.store) as store:
            first = store.state
            while _goes_on(solver, first, store.state, vanished, self._target, budget):
                old = store.state
                store.state, terms = solver.step(loss, old)
                vanished = _vanishes(solver, old, store.state)
                if store.state.iterations > old.iterations:
                    rows.append([store.state.value, *terms])
                    if time.perf_counter() > end:
                        break
            figures = _figures(solver, first, store.state, vanished)
        return _as_chunk(figures), np.reshape(rows, [-1, 1 + loss.terms])

    def _one_step(self) -> tuple[Chunk, np.ndarray]:
        run = self._run
        before = run.store.read()
        state, terms = run.solver.step(run.view, before)
        run.store.write(state, before)
        run.problem.say_if_slow()
        vanished = _vanishes(run.solver, before, state)
        chunk = _as_chunk(_figures(run.solver, before, state, vanished))
        return chunk, np.array([[chunk.loss, *np.asarray(terms)]])[: chunk.iterations]

    def _compiled(self, budget: int) -> tuple[Chunk, np.ndarray]:
        run, problem, self._has_compiled = self._run, self._run.problem, True
        if self._program is None:
            args = run.solver, run.view, run.store, problem.loss.terms, self._target
            self._program = problem.program(_steps, args, tf.TensorSpec([], tf.int64))
            self._made_for = self._dependencies()
        key = "iterations in a chunk", run.method, problem.mode
        size, began = problem.trace.notes.get(key, 1), time.perf_counter()
        figures, rows = (
            part.numpy() for part in self._program(count(min(size, budget)))
        )
        # Collectives pair up by their place in a loop, so workers need equal chunks.
        seconds = problem.objective.mean_over_workers(time.perf_counter() - began)
        chunk = _as_chunk(figures.tolist())
        if chunk.iterations:
            # A few iterations are a poor guide to the time of many.
            fits = int(chunk.iterations * _SECONDS / seconds)
            most = min(max(size, 16 * chunk.iterations), _MOST)
            problem.trace.notes[key] = max(min(fits, most), 1)
        return chunk, rows[: chunk.iterations]


class _InArrays:
    """A store's state in NumPy. However the block ends, the store then has the last."""

    def __init__(self, store: Store) -> None:
        self._store, self._tensors = store, store.read()
        self._arrays = [tensor.numpy() for tensor in tf.nest.flatten(self._tensors)]
        self.state = tf.nest.pack_sequence_as(self._tensors, self._arrays)
        # As in TensorFlow, an infinity or a NaN is a value like any other.
        self._quiet = np.errstate(all="ignore")

    def __enter__(self) -> "_InArrays":
        self._quiet.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._quiet.__exit__(None, None, None)
        with _checks.uninterrupted():
            columns = map(tf.nest.flatten, (self._tensors, self.state))
            tensors = [
                tensor if new is old else tf.constant(new, tensor.dtype)
                for old, tensor, new in zip(self._arrays, *columns, strict=True)
            ]
            state = tf.nest.pack_sequence_as(self._tensors, tensors)
            self._store.write(state, self._tensors)


def _is_same(old: object, new: object) -> bool:
    return old is new or (
        not tf.is_tensor(old) and not tf.is_tensor(new) and old == new
    )


def _steps(
    solver: Solver,
    view: object,
    store: Store,
    terms: int,
    target_loss: tf.Tensor,
    budget: tf.Tensor,
) -> list[tf.Tensor]:
    """Run a chunk in a graph. Return its figures, and a row for each iteration."""
    first = store.read()

    def go_on(state: State, _: tf.Tensor, has_vanished: tf.Tensor) -> tf.Tensor:
        return _goes_on(solver, first, state, has_vanished, target_loss, budget)

    def body(old: State, rows: tf.Tensor, _: tf.Tensor) -> tuple[Nest, ...]:
        new, values = solver.step(view, old)
        row = tf.concat([new.value[None], values], 0)
        place = old.iterations - first.iterations
        rows = with_row_if(new.iterations > old.iterations, rows, place, row)
        return new, rows, _vanishes(solver, old, new)

    blank = tf.zeros([_MOST, 1 + terms], tf.float64)
    state, rows, vanished = packed_loop(go_on, body, (first, blank, tf.constant(False)))
    store.write(state, first)
    return [tf.stack(list(map(scalar, _figures(solver, first, state, vanished)))), rows]


def _goes_on(
    solver: Solver,
    first: State,
    state: State,
    has_vanished: tf.Tensor,
    target_loss: tf.Tensor,
    budget: tf.Tensor,
) -> tf.Tensor:
    status, done = solver.status(state), state.iterations - first.iterations
    running = (status == Status.RUNNING) & (done < budget) & ~has_vanished
    return (running & (state.value > target_loss)) | (status == Status.UNEVALUATED)


def _rescale(solver: Solver, view: object, store: Store) -> tf.Tensor:
    before = store.read()
    after = solver.rescale(view, before)
    store.write(after, before)
    return after.evaluations - before.evaluations


def _vanishes(solver: Solver, old: State, new: State) -> tf.Tensor:
    level = solver.vanishing(new)
    has_passed = (new.value > 0) & (new.value < level) & (level <= old.value)
    return has_passed & (new.iterations > old.iterations)


def _figures(
    solver: Solver, before: State, after: State, has_vanished: tf.Tensor
) -> list[tf.Tensor]:
    """Return the fields of a `Chunk`."""
    return [
        after.iterations - before.iterations,
        after.evaluations - before.evaluations,
        *(after.value, after.gradient_norm, solver.status(after), has_vanished),
    ]


def _as_chunk(figures: Iterable[tf.Tensor | float]) -> Chunk:
    iterations, evaluations, loss, norm, status, vanished = map(float, figures)
    return Chunk(
        int(iterations), int(evaluations), loss, norm, int(status), bool(vanished)
    )
