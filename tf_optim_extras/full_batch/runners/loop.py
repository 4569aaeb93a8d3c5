"""The compiled loop that every runner fills with its own iteration."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.full_batch.runners.driver import MAX_CHUNK, Chunk
from tf_optim_extras.numerics import packed_loop
from tf_optim_extras.numerics.tensors import Evaluation, count, scalar, with_row_if


class Progress(NamedTuple):
    """Where a runner's state stands."""

    iterations: tf.Tensor  # Both counts may start anywhere.
    evaluations: tf.Tensor
    loss: tf.Tensor
    gradient_norm: tf.Tensor
    ended: tf.Tensor


class Budget(NamedTuple):
    """When a loop returns although its run has not ended."""

    iterations: tf.Tensor
    target_loss: tf.Tensor


def evaluation_site(
    function: Callable[..., Any], inputs: Sequence[Any], terms: int
) -> Callable[[tf.Tensor], Evaluation]:
    """Turn the parts of `Problem.evaluator` into a function of the point."""

    def evaluate(point: tf.Tensor) -> Evaluation:
        shapes: tuple[Any, ...] = point.shape, [], point.shape, [terms]
        return Evaluation(*map(tf.ensure_shape, function([point], inputs), shapes))

    return evaluate


def repeat(
    iterate: Callable[[Any, tf.Tensor], tuple[Any, tf.Tensor]],
    progress: Callable[[Any], Progress],
    state: Any,
    terms: int,
    fresh: tf.Tensor,
    budget: Budget,
) -> tuple[Any, tuple[tf.Tensor, tf.Tensor]]:
    """Call `iterate(state, fresh)`, which gives the new state and the loss's terms.

    `fresh` is true in the first call at most, and asks only for an evaluation of
    the accepted point. Returns the last state, and the input of `to_chunk`.
    """
    first = progress(state)

    def go_on(state: Any, fresh: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        now = progress(state)
        left = now.iterations - first.iterations < budget.iterations
        return fresh | (~now.ended & left & (now.loss > budget.target_loss))

    def body(state: Any, fresh: tf.Tensor, record: tf.Tensor) -> tuple[Any, ...]:
        before = progress(state).iterations
        state, values = iterate(state, fresh)
        now = progress(state)
        row = tf.concat([now.loss[None], values], 0)
        record = with_row_if(
            now.iterations > before, record, before - first.iterations, row
        )
        return state, tf.constant(False), record

    record = tf.zeros([MAX_CHUNK, 1 + terms], tf.float64)
    state, _, record = packed_loop.while_loop(go_on, body, (state, fresh, record))
    now = progress(state)
    now = now._replace(
        iterations=now.iterations - first.iterations,
        evaluations=now.evaluations - first.evaluations,
    )
    return state, (tf.stack([scalar(figure) for figure in now]), record)


def request(
    fresh: bool, budget: int, target_loss: float = -math.inf
) -> tuple[tf.Tensor, Budget]:
    """Return the `fresh` and `budget` of `repeat`."""
    return tf.constant(fresh), Budget(count(budget), scalar(target_loss))


def to_chunk(figures: tf.Tensor, record: tf.Tensor) -> Chunk:
    """Bring the output of `repeat` to the host."""
    iterations, evaluations, loss, gradient_norm, ended = figures.numpy().tolist()
    rows = record.numpy()[: int(iterations)]
    return Chunk(rows, int(evaluations), loss, gradient_norm, bool(ended))
