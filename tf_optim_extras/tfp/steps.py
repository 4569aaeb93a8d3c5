"""TFP's line searches as a `Solver`, with the check of any ending that proves little.

A short step, a small decrease and a fruitless search also occur far from a minimum,
where the unknowns differ in scale. So each only raises a claim. The unknowns are then
rescaled, and TFP restarts. If that soon lowers the loss, the run goes on from there.
The check's steps count as one iteration, so a true claim uses up no budget.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Nest, TensorLike
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.problem import Loss
from tf_optim_extras.solver import rescaling
from tf_optim_extras.solver.protocol import Evidence, Solver
from tf_optim_extras.solver.rescaling import Scaling
from tf_optim_extras.solver.statuses import (
    Status,
    by_gradient,
    is_one_of,
    last_that_holds,
)
from tf_optim_extras.tensors import (
    Evaluation,
    largest,
    number,
    packed_loop,
    select,
    update_if,
)
from tf_optim_extras.tfp import iteration
from tf_optim_extras.tfp.iteration import Evaluate, TFPSettings, TFPState
from tf_optim_extras.tfp.methods import Algorithm

#: The most searches in one check. Few unknowns need only two searches each.
_MAX_SEARCHES = 20
_TOLERANCES = {
    Status.SMALL_GRADIENT: "tolerance",
    Status.SMALL_STEP: "x_tolerance",
    Status.SMALL_DECREASE: "f_relative_tolerance",
    Status.SMALL_ABSOLUTE_DECREASE: "f_absolute_tolerance",
}
# Ends with a large gradient, which noise in the loss can bring about.
_DOUBTFUL = (
    *(Status.SMALL_STEP, Status.SMALL_DECREASE, Status.SMALL_ABSOLUTE_DECREASE),
    *(Status.SMALL_GAIN, Status.NO_LOWER_POINT),
)
_FAILED = Status.NO_LOWER_POINT, Status.NON_FINITE, Status.NOISY, Status.UNBOUNDED


@dataclass(frozen=True)
class TFPSteps(Solver[Loss, TFPState]):
    """A step is one of TFP's line searches, and any check that follows from it."""

    method: Algorithm
    settings: TFPSettings
    stopping_condition: Callable[[tf.Tensor, tf.Tensor], TensorLike] | None

    def init(self, point: tf.Tensor) -> TFPState:
        return blank_state(point, self.method.blank())

    def step(self, loss: Loss, state: TFPState) -> tuple[TFPState, tf.Tensor]:
        evaluate: Evaluate = loss.evaluate
        if not tf.executing_eagerly():
            # TFP evaluates at about ten sites, which can share one trace.
            vector = tf.TensorSpec(state.point.shape, state.point.dtype)
            evaluate = programs.trace(lambda point: loss.evaluate(point), vector)
        return self.iterate(evaluate, loss.terms, state)

    def iterate(
        self, evaluate: Evaluate, terms: int, old: TFPState
    ) -> tuple[TFPState, tf.Tensor]:
        """Do what `step` does, for any function with this many terms."""
        fresh = old.status == Status.UNEVALUATED
        state = self._searches(evaluate, old, fresh)
        moved = state.iterations > old.iterations
        # TFP keeps no terms, and a doubtful end is evaluated twice to look for noise.
        doubtful = is_one_of(state.status, *_DOUBTFUL)
        wanted = tf.where(
            doubtful, count(2), tf.cast(fresh | (moved & bool(terms)), tf.int64)
        )

        def evaluated(carry: tuple[TFPState, tf.Tensor]) -> tuple[TFPState, tf.Tensor]:
            state, values = carry
            blank = Evaluation(state.point, state.value, state.gradient, values)
            _, first, found = tf.while_loop(
                lambda done, *_: done < wanted,
                lambda done, _, last: (done + 1, last.value, evaluate(state.point)),
                (count(0), state.value, blank),
                parallel_iterations=1,
            )
            noise = tf.sqrt(self.settings.epsilon) * tf.abs(first)
            noisy = doubtful & (tf.abs(first - found.value) > noise)
            state = select(fresh, _restarted(self.settings, state, found), state)
            status = tf.where(noisy, count(Status.NOISY), state.status)
            return state._replace(status=status), found.terms

        # Most steps want none of that, and skipping it saves many small kernels.
        blank = tf.zeros([terms], tf.float64)
        state, values = update_if(wanted > 0, evaluated, (state, blank))
        return state._replace(
            status=self._with_stopping_condition(state.status),
            iterations=old.iterations + tf.cast(moved, tf.int64),
            evaluations=state.evaluations + wanted,
        ), values

    def _searches(
        self, evaluate: Evaluate, state: TFPState, fresh: tf.Tensor
    ) -> TFPState:
        """Unless `fresh`, search once, and again for as long as a claim is open."""
        method, settings = self.method, self.settings
        limit = min(2 * method.size + 2, _MAX_SEARCHES)

        def step(
            old: TFPState, claim: tf.Tensor, searches: tf.Tensor
        ) -> tuple[Nest, ...]:
            new = iteration.search(method, settings, evaluate, old)
            new, pending = _review(settings, new, claim, searches >= limit)
            raised = (claim == Status.RUNNING) & (pending != Status.RUNNING)
            new = update_if(
                raised, lambda s: _rescale(method, settings, evaluate, s), new
            )
            return new, pending, searches + 1

        return packed_loop(
            lambda _, claim, searches: (
                ~fresh & ((searches == 0) | (claim != Status.RUNNING))
            ),
            step,
            (state, count(Status.RUNNING), count(0)),
        )[0]

    def _with_stopping_condition(self, status: tf.Tensor) -> tf.Tensor:
        if self.stopping_condition is None:
            return status
        running, failed = status == Status.RUNNING, is_one_of(status, *_FAILED)
        asked = tf.reduce_all(self.stopping_condition(~running & ~failed, failed))
        return tf.where(running & asked, count(Status.STOPPED), status)

    def vanishing(self, state: TFPState) -> tf.Tensor:
        # An early test fits in the short default budget.
        level = self.settings.epsilon * state.ceiling
        return tf.where(self.settings.tolerance > 0, scalar(0.0), level)

    def evidence(self, state: TFPState) -> Evidence:
        predictions = number(state.predicted), number(state.scaling.predicted)
        return Evidence(promised=float(np.max(predictions)))

    def limit(self, status: Status) -> str:
        if (name := _TOLERANCES.get(status)) is None:
            return f"{number(iteration.slack(self.settings)):.3g}"
        return f"`{name}` of {number(getattr(self.settings, name)):.3g}"


def blank_state(point: tf.Tensor, curvature: tuple[tf.Tensor, ...]) -> TFPState:
    """Return the state of a new run."""
    real, whole, status = scalar(0.0), count(0), count(Status.UNEVALUATED)
    return TFPState(
        *(point, scalar(math.nan), point, real, status, curvature, whole),
        *(tf.constant(True), scalar(1.0), real, real, whole, whole, real, whole, whole),
        *(rescaling.unscaled(point), tf.constant(False)),
    )


def _restarted(settings: TFPSettings, state: TFPState, found: Evaluation) -> TFPState:
    """Go on from `found` with the same curvature, and as before if nothing is new."""
    # TFP holds the loss in the dtype of the weights.
    value, norm = (
        scalar(tf.cast(found.value, found.point.dtype)),
        largest(found.gradient),
    )
    new = state._replace(
        point=found.point,
        value=value,
        gradient=found.gradient,
        gradient_norm=norm,
        ceiling=value,
        lowest=value,
        idle=count(0),
        failures=count(0),
        predicted=scalar(0.0),
        scaling=state.scaling._replace(value=scalar(math.inf)),
    )
    # XLA may round in another way at each of TFP's evaluation sites.
    same = tf.abs(value - state.value) <= 16 * settings.epsilon * tf.abs(value)
    same &= largest(found.gradient - state.gradient) <= tf.sqrt(settings.epsilon) * norm
    finite = tf.math.is_finite(value) & tf.math.is_finite(norm)
    status = last_that_holds(
        *by_gradient(norm, settings.tolerance),
        (~finite, Status.NON_FINITE),
    )
    return select(same & finite, state, new)._replace(status=status)


def _review(
    settings: TFPSettings, state: TFPState, claim: tf.Tensor, expired: tf.Tensor
) -> tuple[TFPState, tf.Tensor]:
    """Raise, uphold or refute a claim after a search. Returns the one left open."""
    status, scaling, running = state.status, state.scaling, count(Status.RUNNING)
    due = rescaling.is_due(scaling, state.value, settings.epsilon)
    fruitless, slow = status == Status.NO_LOWER_POINT, status == Status.SMALL_GAIN
    checking = claim != Status.RUNNING

    raised = ~checking & ((fruitless & due) | (slow & ~state.refuted))
    gain = tf.maximum(scaling.value - state.value, scaling.predicted)
    within = gain <= iteration.slack(settings) * tf.abs(state.value)
    refuted = checking & tf.where(claim == Status.NO_LOWER_POINT, due, ~within)
    upheld = checking & ~refuted & (fruitless | expired)
    final = (status != Status.RUNNING) & ~slow & ~(fruitless & (checking | due))

    pending = tf.where(final | refuted | upheld, running, claim)
    state = state._replace(
        status=tf.where(final, status, tf.where(upheld, claim, running)),
        refuted=state.refuted | refuted,
    )
    return state, tf.where(raised, status, pending)


def _rescale(
    method: Algorithm, settings: TFPSettings, evaluate: Evaluate, state: TFPState
) -> TFPState:
    """Measure the unknowns' scales, and start again from steepest descent."""
    center = Evaluation(state.point, state.value, state.gradient, scalar([]))

    def take(scaling: Scaling, found: Evaluation) -> tuple[Nest, ...]:
        return rescaling.advance(scaling, center, found, None, settings.epsilon)

    def probe(
        scaling: Scaling, offset: tf.Tensor, _: tf.Tensor, n: tf.Tensor
    ) -> tuple[Nest, ...]:
        return *take(scaling, evaluate(state.point + offset)), n + 1

    scaling, _, _, evaluations = packed_loop(
        lambda _, offset, done, n: ~done,
        probe,
        (*take(state.scaling._replace(probes=count(0)), center), state.evaluations),
    )
    state = state._replace(
        scaling=scaling,
        idle=count(0),
        failures=count(0),
        predicted=scalar(0.0),
        evaluations=evaluations,
    )
    return iteration.with_fresh_curvature(method, state, scalar(1.0))
