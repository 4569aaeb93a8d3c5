"""A TFP solver's whole run as ops in the user's own `tf.function`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras.full_batch.objectives.objective import Facts, Objective
from tf_optim_extras.full_batch.tracing.traces import trace_function
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.numerics.tensors import Evaluation, count
from tf_optim_extras.result import Result
from tf_optim_extras.tfp import confirmation, ending, iteration
from tf_optim_extras.tfp import options as tfp_options
from tf_optim_extras.tfp.iteration import RUNNING, SolverSpec, TFPSettings, TFPState

#: A graph's history has a fixed size. It holds this many iterations at most.
HISTORY_LENGTH = 100_000


class _Record(NamedTuple):
    """Where one traced run leaves its outcome."""

    settings: TFPSettings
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
        spec: SolverSpec,
        options: dict[str, Any],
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
            found, facts = objective.evaluate(point, objective.args)
            learned.append(facts)
            return found

        evaluate = trace_function(
            evaluation, tf.TensorSpec([layout.size], layout.dtype)
        )
        record = _outside_graph(
            lambda: _new_record(options, layout, learned[0], max_iterations)
        )
        self._records.append(record)
        terms, spare = len(record.names) - 1, record.rows.shape[0] - 1

        def run() -> None:
            settings = tfp_options.settings(options, layout, learned[0])

            def body(old: TFPState) -> list[TFPState]:
                new, values = confirmation.iterate(spec, settings, evaluate, terms, old)
                # The row of a fruitless search is overwritten or never read.
                place = tf.reshape(tf.minimum(old.iterations, spare), [1, 1])
                row = tf.concat([new.value[None], values], 0)
                record.rows.scatter_nd_update(place, row[None])
                return [new]

            state = tfp_options.initial_state(options, spec, layout.read())
            state = iteration.restart(spec, settings, state, evaluate(state.point))
            (state,) = tf.while_loop(
                lambda s: (s.status == RUNNING) & (s.iterations < max_iterations),
                body,
                [state._replace(evaluations=count(1))],
                parallel_iterations=1,
            )
            state = ending.examine(settings, evaluate, state)
            layout.write(state.point)
            tf.nest.map_structure(
                lambda variable, value: variable.assign(value),
                record.state,
                state._replace(curvature=()),
            )
            self._last.assign(len(self._records) - 1)

        if jit_compile:
            tf.function(run, jit_compile=True, autograph=False)()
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
        settings, variables, names, rows = self._records[last]
        state = tf.nest.map_structure(tf.convert_to_tensor, variables)
        columns = rows.numpy()[:-1][: int(state.iterations)].T.tolist()
        verdict = ending.judge(settings, state)
        if devices.uses_tf32(state.point.dtype):
            verdict = verdict.under_tf32()
        return Result(
            method,
            verdict.status,
            verdict.message,
            loss=float(state.value),
            gradient_norm=float(state.gradient_norm),
            iterations=int(state.iterations),
            evaluations=int(state.evaluations),
            history=dict(zip(names, columns, strict=True)),
        )


def _new_record(
    options: dict[str, Any], layout: Layout, facts: Facts, max_iterations: int
) -> _Record:
    names = ("loss", *facts.term_names)
    length = min(max_iterations, HISTORY_LENGTH) + 1
    state = iteration.initial(tf.zeros([layout.size], layout.dtype), (), True)
    return _Record(
        tfp_options.settings(options, layout, facts),
        tf.nest.map_structure(_variable, state),
        names,
        _variable(tf.zeros([length, len(names)], tf.float64)),
    )


def _variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False)


def _outside_graph(create: Callable[[], Any]) -> Any:
    """Call `create` eagerly, in a thread that knows nothing of the current trace.

    Even in `tf.init_scope`, only a function's first trace may create variables.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(create).result()
