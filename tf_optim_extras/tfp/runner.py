"""Runs a TFP solver on a problem."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras.full_batch.runners import loop
from tf_optim_extras.full_batch.runners.driver import Chunk
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.tensors import Evaluation
from tf_optim_extras.optimizers.verdict import Verdict
from tf_optim_extras.tfp import confirmation, ending, iteration
from tf_optim_extras.tfp import options as tfp_options
from tf_optim_extras.tfp.iteration import RUNNING, SolverSpec, TFPSettings, TFPState


class TFPRunner:
    """A `driver.Runner`. With `watched`, callbacks run between its stretches."""

    def __init__(
        self,
        method: str,
        spec: SolverSpec,
        options: dict[str, Any],
        problem: Problem,
        watched: bool,
        target_loss: float,
    ) -> None:
        self.method, self._target_loss = method, target_loss
        self._spec, self._problem, self._watched = spec, problem, watched
        self._layout = problem.objective.layout
        self._settings = tfp_options.settings(options, self._layout, problem.facts)
        self._weights: tf.Tensor | None = self._layout.read()  # Not yet evaluated.
        self._reference: Evaluation | None = None
        self.state = tfp_options.initial_state(options, spec, self._weights)

    def begin(self) -> None:
        self._weights = self._layout.read()

    def advance(self, budget: int) -> Chunk:
        state = self.state
        if self._weights is not None:
            state = self._resume(state, self._weights)
        rows = np.zeros([0, 1 + self._terms])
        if budget and int(state.status) == RUNNING:
            state, output = self._iterate(state, budget)
            rows = loop.to_chunk(*output).rows
            if int(state.status) != RUNNING:
                state = ending.examine(self._settings, self._evaluate, state)
            elif self._watched:
                self._reference = self._evaluate(state.point)
                state = state._replace(evaluations=state.evaluations + 1)
        spent = int(state.evaluations) - int(self.state.evaluations)
        self.state, self._weights = state, None
        ended = int(state.status) != RUNNING
        return Chunk(rows, spent, float(state.value), float(state.gradient_norm), ended)

    def _resume(self, state: TFPState, weights: tf.Tensor) -> TFPState:
        """Evaluate afresh, but keep the state if callbacks have changed nothing.

        XLA may round differently at each of TFP's evaluation sites, so the
        comparison is with a reference evaluation from this one.
        """
        reference, self._reference = self._reference, None
        if self._problem.mode == "xla" and not int(state.evaluations):
            # Only a problem's first program may step down, so try the hardest first.
            self._iterate(state, 0)
        found = self._evaluate(weights)
        state = state._replace(evaluations=state.evaluations + 1)
        if reference is not None and all(map(np.array_equal, found[:3], reference[:3])):
            return state
        return iteration.restart(self._spec, self._settings, state, found)

    @property
    def _terms(self) -> int:
        return len(self._problem.facts.term_names)

    def _evaluate(self, point: tf.Tensor) -> Evaluation:
        function, inputs = self._problem.evaluator
        return self._problem.run(_evaluation, (function, self._terms), inputs, point)

    def _iterate(self, state: TFPState, budget: int) -> tuple[TFPState, Any]:
        function, inputs = self._problem.evaluator
        fixed = self._spec, function, self._terms
        request = loop.request(False, budget, self._target_loss)
        return self._problem.run(_loop, fixed, inputs, state, self._settings, *request)

    def show(self) -> None:
        self._layout.write(self.state.point if self._weights is None else self._weights)

    def verdict(self) -> Verdict:
        return ending.judge(self._settings, self.state)


def _evaluation(
    function: Callable[..., Any], terms: int, inputs: Sequence[Any], point: tf.Tensor
) -> Evaluation:
    return loop.evaluation_site(function, inputs, terms)(point)


def _loop(
    spec: SolverSpec,
    function: Callable[..., Any],
    terms: int,
    inputs: Sequence[Any],
    state: TFPState,
    settings: TFPSettings,
    fresh: tf.Tensor,
    budget: loop.Budget,
) -> tuple[TFPState, tuple[tf.Tensor, tf.Tensor]]:
    evaluate = loop.evaluation_site(function, inputs, terms)
    if not tf.executing_eagerly():
        # TFP evaluates at about ten sites, which can share one trace.
        vector = tf.TensorSpec(state.point.shape, state.point.dtype)
        evaluate = tf.function(evaluate, autograph=False).get_concrete_function(vector)
    return loop.repeat(
        lambda s, _: confirmation.iterate(spec, settings, evaluate, terms, s),
        lambda s: loop.Progress(
            s.iterations, s.evaluations, s.value, s.gradient_norm, s.status != RUNNING
        ),
        state,
        terms,
        fresh,
        budget,
    )
