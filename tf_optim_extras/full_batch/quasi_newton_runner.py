"""Runs a quasi-Newton Keras optimizer on a problem."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim_extras.full_batch import loop
from tf_optim_extras.full_batch.driver import Chunk
from tf_optim_extras.full_batch.problem import Problem
from tf_optim_extras.numerics import engine, stepwise
from tf_optim_extras.numerics.curvature import Curvature
from tf_optim_extras.numerics.flatten import backing
from tf_optim_extras.optimizers import engine_store, verdict
from tf_optim_extras.optimizers.quasi_newton import QuasiNewton


class QuasiNewtonRunner:
    """A `driver.Runner`. The optimizer must be attached to the problem's layout."""

    def __init__(self, optimizer: QuasiNewton, problem: Problem) -> None:
        self.method = type(optimizer).__name__
        self._optimizer, self._problem, self._run = optimizer, problem, optimizer._run
        self._fresh = True

    def begin(self) -> None:
        self._run.state.point.assign(self._run.layout.read())
        self._run.phase.assign(stepwise.START)
        self._fresh = True

    def advance(self, budget: int) -> Chunk:
        problem, optimizer = self._problem, self._optimizer
        facts = problem.objective.facts
        output = problem.run(
            _loop,
            (self._run.model, problem.evaluator.function, len(facts.term_names)),
            problem.evaluator.inputs,
            self._run.state,
            optimizer._settings(facts.dtype),
            *loop.request(self._fresh, budget),
        )
        self._fresh = False
        chunk = loop.to_chunk(*output)
        backing(optimizer.iterations).assign_add(len(chunk.rows))
        return chunk

    def show(self) -> None:
        self._run.layout.write(tf.convert_to_tensor(self._run.state.point))

    def verdict(self) -> verdict.Verdict:
        optimizer = self._optimizer
        return verdict.of_engine(
            self._run.state, optimizer.tolerance, optimizer.loss_tolerance
        )


def _loop(
    model: Curvature,
    function: Callable[..., Any],
    terms: int,
    inputs: Sequence[Any],
    variables: engine.State,
    settings: engine.Settings,
    fresh: tf.Tensor,
    budget: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    evaluate = loop.evaluation_site(function, inputs, terms)
    no_terms = tf.zeros([terms], tf.float64)
    state, output = loop.repeat(
        lambda s, fresh: engine.iterate(model, settings, evaluate, s, fresh, no_terms),
        lambda s: loop.Progress(
            s.iterations,
            s.evaluations,
            s.value,
            s.gradient_norm,
            s.status != engine.RUNNING,
        ),
        engine_store.load(model, variables),
        terms,
        fresh,
        budget,
    )
    engine_store.save(variables, state)
    return output
