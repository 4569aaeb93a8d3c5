"""One iteration of a TFP solver, with the check of any ending that proves little.

A short step, a small decrease and a fruitless search also occur far from a minimum,
where the unknowns differ in scale. So each only raises a claim. The unknowns are then
rescaled, and TFP restarts. If that soon lowers the loss, the run goes on from there.
The check's steps count as one iteration, so a true claim uses up no budget.
"""

import tensorflow as tf

from tf_optim_extras.numerics import packed_loop
from tf_optim_extras.numerics.quasi_newton import rescaling
from tf_optim_extras.numerics.quasi_newton.rescaling import Scaling
from tf_optim_extras.numerics.tensors import Evaluation, count, scalar, update_if
from tf_optim_extras.tfp import iteration
from tf_optim_extras.tfp.iteration import (
    DEFAULT_TOLERANCE,
    NO_LOWER_POINT,
    RUNNING,
    Evaluate,
    SolverSpec,
    TFPSettings,
    TFPState,
)

#: The most searches in one check. Few unknowns need only two searches each.
_MAX_SEARCHES = 20


def iterate(
    spec: SolverSpec,
    settings: TFPSettings,
    evaluate: Evaluate,
    terms: int,
    state: TFPState,
) -> tuple[TFPState, tf.Tensor]:
    """Run one line search, and any check. Returns the loss's named terms too."""
    limit = min(2 * spec.method.size + 2, _MAX_SEARCHES)

    def step(old: TFPState, claim: tf.Tensor, searches: tf.Tensor) -> tuple:
        new = iteration.search(spec.method, settings, evaluate, old)
        new, pending = _review(settings, new, claim, searches >= limit)
        raised = (claim == RUNNING) & (pending != RUNNING)
        new = update_if(raised, lambda s: _rescale(spec, settings, evaluate, s), new)
        return new, pending, searches + 1

    new, _, _ = packed_loop.while_loop(
        lambda _, claim, searches: (searches == 0) | (claim != RUNNING),
        step,
        (state, count(RUNNING), count(0)),
    )
    moved = new.iterations > state.iterations
    new = new._replace(
        iterations=state.iterations + tf.cast(moved, tf.int64),
        status=iteration.with_stopping_condition(spec, new.status),
    )
    blank = tf.zeros([terms], tf.float64)
    if not terms:
        return new, blank
    # TFP keeps nothing of an evaluation but the value and the gradient.
    values = tf.cond(moved, lambda: evaluate(new.point).terms, lambda: blank)
    return new._replace(evaluations=new.evaluations + tf.cast(moved, tf.int64)), values


def _review(
    settings: TFPSettings, state: TFPState, claim: tf.Tensor, expired: tf.Tensor
) -> tuple[TFPState, tf.Tensor]:
    """Raise, uphold or refute a claim after a search. Returns the one left open."""
    status, scaling, running = state.status, state.scaling, count(RUNNING)
    due = rescaling.is_due(scaling, state.value, settings.epsilon)
    fruitless, slow = status == NO_LOWER_POINT, status == DEFAULT_TOLERANCE
    checking = claim != RUNNING

    raised = ~checking & ((fruitless & due) | (slow & ~state.refuted))
    gain = tf.maximum(scaling.value - state.value, scaling.predicted)
    within = gain <= iteration.slack(settings) * tf.abs(state.value)
    refuted = checking & tf.where(claim == NO_LOWER_POINT, due, ~within)
    upheld = checking & ~refuted & (fruitless | expired)
    final = (status != RUNNING) & ~slow & ~(fruitless & (checking | due))

    pending = tf.where(final | refuted | upheld, running, claim)
    state = state._replace(
        status=tf.where(final, status, tf.where(upheld, claim, running)),
        refuted=state.refuted | refuted,
    )
    return state, tf.where(raised, status, pending)


def _rescale(
    spec: SolverSpec, settings: TFPSettings, evaluate: Evaluate, state: TFPState
) -> TFPState:
    """Measure the unknowns' scales, and start again from steepest descent."""
    center = Evaluation(state.point, state.value, state.gradient, scalar([]))

    def take(scaling: Scaling, found: Evaluation) -> tuple:
        return rescaling.advance(scaling, center, found, None, settings.epsilon)

    def probe(scaling: Scaling, offset: tf.Tensor, _: tf.Tensor, n: tf.Tensor) -> tuple:
        return *take(scaling, evaluate(state.point + offset)), n + 1

    scaling, _, _, evaluations = packed_loop.while_loop(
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
    return iteration.with_fresh_curvature(spec.method, state, scalar(1.0))
