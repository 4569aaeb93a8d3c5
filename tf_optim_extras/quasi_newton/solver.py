"""The engine as a `Solver`, with the probes that measure the unknowns' scales.

Probes take the place of a search. Many runs never need them, so they are no part of
`engine.iterate`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.operations import TensorOps, count, ops_of
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.problem import Loss
from tf_optim_extras.quasi_newton import engine, line_search
from tf_optim_extras.quasi_newton.curvature import Curvature
from tf_optim_extras.quasi_newton.state import EngineState, Settings, specs
from tf_optim_extras.solver import rescaling
from tf_optim_extras.solver.protocol import Evidence, Solver
from tf_optim_extras.solver.rescaling import Scaling
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation, number, select, update_if


@dataclass(frozen=True)
class QuasiNewtonSolver(Solver[Loss, EngineState]):
    """A step is one line search."""

    hessian: Curvature
    tolerance: float
    loss_tolerance: float
    ends_on_its_point = takes_arrays = True

    def settings(
        self, precision: float, box: Box | None, xp: type[TensorOps] = TensorOps
    ) -> Settings:
        """Return the engine's settings, for a loss of this machine epsilon."""
        tolerances = xp.scalar(self.tolerance), xp.scalar(self.loss_tolerance)
        return Settings(*tolerances, xp.scalar(precision), box)

    def init(self, point: tf.Tensor) -> EngineState:
        zeros = tf.nest.map_structure(
            lambda spec: tf.zeros(spec.shape, spec.dtype), specs(self.hessian)
        )
        status, scaling = count(Status.UNEVALUATED), rescaling.unscaled(point)
        return zeros._replace(point=point, status=status, scaling=scaling)

    def step(self, loss: Loss, state: EngineState) -> tuple[EngineState, tf.Tensor]:
        xp = ops_of(state.point)
        settings = self.settings(loss.epsilon, loss.box, xp)
        fresh, terms = (
            state.status == Status.UNEVALUATED,
            xp.scalar(np.zeros(loss.terms)),
        )
        return engine.iterate(
            self.hessian, settings, loss.evaluate, state, fresh, terms
        )

    def status(self, state: EngineState) -> tf.Tensor:
        xp = ops_of(state.point)
        unscaled = (state.status == Status.RUNNING) & wants_probe(state)
        return xp.where(unscaled, xp.count(Status.UNSCALED), state.status)

    def rescale(self, loss: Loss, state: EngineState) -> EngineState:
        def probe(
            evaluations: tf.Tensor, parts: _Probing
        ) -> tuple[tf.Tensor, _Probing]:
            now = _whole(state, parts)
            found = loss.evaluate(engine.trial_point(now, loss.box))
            return evaluations + 1, _taken(loss.box, now, found)

        evaluations, parts = ops_of(state.point).while_loop(
            lambda _, parts: self.status(_whole(state, parts)) == Status.UNSCALED,
            probe,
            (state.evaluations, _parts(state)),
            parallel_iterations=1,
        )
        return _whole(state, parts)._replace(evaluations=evaluations)

    def vanishing(self, state: EngineState) -> tf.Tensor:
        xp = ops_of(state.point)
        level = xp.scalar(state.epsilon) ** 2 * state.record[0]
        return xp.where(xp.scalar(self.tolerance) > 0, xp.scalar(0.0), level)

    def evidence(self, state: EngineState) -> Evidence:
        descent, search = state.descent, state.descent.search
        predictions = descent.predicted, search.gain, state.scaling.predicted
        return Evidence(
            promised=float(np.max(list(map(number, predictions)))),
            noise=4 * number(search.jitter),
            noisy=bool(number(descent.noisy)),
            unbounded=number(search.high.step) == number(search.gain) == math.inf,
        )


class _Probing(NamedTuple):
    """What a probe changes. A loop must not carry the curvature."""

    scaling: Scaling
    direction: tf.Tensor
    stage: tf.Tensor
    step: tf.Tensor


def wants_probe(state: EngineState) -> tf.Tensor:
    """Whether the next evaluation is a probe."""
    return state.descent.search.stage == line_search.PROBE


def probe_if(
    condition: tf.Tensor, box: Box | None, state: EngineState, found: Evaluation
) -> EngineState:
    """Take one probe, if `condition` holds."""
    parts = update_if(condition, lambda _: _taken(box, state, found), _parts(state))
    return _whole(state, parts)


def _taken(box: Box | None, state: EngineState, found: Evaluation) -> _Probing:
    center = Evaluation(state.point, state.value, state.gradient, found.terms)
    scaling, offset, measured = rescaling.advance(
        state.scaling, center, found, box, state.epsilon
    )
    search = state.descent.search._replace(step=ops_of(state.point).scalar(1.0))
    search = select(measured, line_search.at_origin(search), search)
    return _Probing(scaling, offset, search.stage, search.step)


def _parts(state: EngineState) -> _Probing:
    descent = state.descent
    return _Probing(
        state.scaling, descent.direction, descent.search.stage, descent.search.step
    )


def _whole(state: EngineState, parts: _Probing) -> EngineState:
    scaling, direction, stage, step = parts
    search = state.descent.search._replace(stage=stage, step=step)
    descent = state.descent._replace(search=search, direction=direction)
    return state._replace(scaling=scaling, descent=descent)
