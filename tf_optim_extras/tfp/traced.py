"""A TFP solver's whole run as ops in the user's own `tf.function`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras.operations import count
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.objective import LossInfo, Objective
from tf_optim_extras.result import Result
from tf_optim_extras.solver import minimum
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation, epsilon, number
from tf_optim_extras.tfp import options as tfp_options
from tf_optim_extras.tfp.iteration import TFPState
from tf_optim_extras.tfp.methods import Algorithm
from tf_optim_extras.tfp.options import Keywords
from tf_optim_extras.tfp.steps import TFPSteps, blank_state
from tf_optim_extras.variables import Layout

#: A graph's history has a fixed size. It holds this many iterations at most.
HISTORY_LENGTH = 100_000

T = TypeVar("T")


class _Record(NamedTuple):
    """Where one traced run leaves its outcome."""

    solver: TFPSteps
    state: TFPState  # Of variables, without the curvature.
    names: tuple[str, ...]
    rows: tf.Variable


class TracedRuns:
    """Traces a solver's runs, and knows which of them was executed last."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._last = _outside_graph(lambda: _variable(count(-1)))

    def trace(
        self,
        method: Algorithm,
        options: Keywords,
        objective: Objective,
        max_iterations: int,
        jit_compile: bool,
    ) -> None:
        """Add a run to the graph that is being built."""
        layout = objective.layout
        learned = []
        if devices.uses_tf32(layout.dtype):
            devices.warn_of_tf32()

        def evaluation(point: tf.Tensor) -> Evaluation:
            found, info = objective.evaluate(point, objective.args)
            learned.append(info)
            return found

        evaluate = programs.trace(
            evaluation, tf.TensorSpec([layout.size], layout.dtype)
        )
        learned[0].require_a_variable()
        precision = max(layout.epsilon, epsilon(learned[0].dtype))

        def solver() -> TFPSteps:
            settings = tfp_options.settings(options, precision)
            return TFPSteps(method, settings, options["stopping_condition"])

        record = _outside_graph(
            lambda: _new_record(solver(), layout, learned[0], max_iterations)
        )
        self._records.append(record)
        terms, spare = len(record.names) - 1, record.rows.shape[0] - 1

        def run() -> None:
            steps = solver()

            def body(old: TFPState) -> list[TFPState]:
                new, values = steps.iterate(evaluate, terms, old)
                # The row of a step that is no iteration is overwritten or never read.
                place = tf.reshape(tf.minimum(old.iterations, spare), [1, 1])
                row = tf.concat([new.value[None], values], 0)
                record.rows.scatter_nd_update(place, row[None])
                return [new]

            def go_on(state: TFPState) -> tf.Tensor:
                running = (state.status == Status.RUNNING) & (
                    state.iterations < max_iterations
                )
                return running | (state.status == Status.UNEVALUATED)

            first = tfp_options.first_state(options, steps, layout.read())
            (state,) = tf.while_loop(go_on, body, [first], parallel_iterations=1)
            layout.write(state.point)
            tf.nest.map_structure(
                lambda variable, value: variable.assign(value),
                record.state,
                state._replace(curvature=()),
            )
            self._last.assign(len(self._records) - 1)

        if jit_compile:
            programs.trace(run, xla=True)()
        else:
            run()

    def forget(self) -> None:
        """Note that a run outside any graph is now the latest."""
        self._last.assign(-1)

    def result(self, method: str) -> Result | None:
        """Return the last executed run's result, unless it has been forgotten."""
        last = int(self._last.numpy())
        if last < 0:
            return None
        solver, variables, names, rows = self._records[last]
        state = tf.nest.map_structure(tf.convert_to_tensor, variables)
        columns = rows.numpy()[:-1][: int(state.iterations)].T.tolist()
        ending = minimum.ending_of(solver, state, number(solver.settings.epsilon))
        if devices.uses_tf32(state.point.dtype):
            ending = ending.under_tf32()
        return Result(
            method,
            ending.name,
            ending.message,
            loss=float(state.value),
            gradient_norm=float(state.gradient_norm),
            iterations=int(state.iterations),
            evaluations=int(state.evaluations),
            history=dict(zip(names, columns, strict=True)),
        )


def _new_record(
    solver: TFPSteps, layout: Layout, info: LossInfo, max_iterations: int
) -> _Record:
    names = ("loss", *info.term_names)
    length = min(max_iterations, HISTORY_LENGTH) + 1
    state = blank_state(tf.zeros([layout.size], layout.dtype), ())
    return _Record(
        solver,
        tf.nest.map_structure(_variable, state),
        names,
        _variable(tf.zeros([length, len(names)], tf.float64)),
    )


def _variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False)


def _outside_graph(create: Callable[[], T]) -> T:
    """Call `create` eagerly, in a thread that knows nothing of the current trace.

    Even in `tf.init_scope`, only a function's first trace may create variables.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(create).result()
