"""A chunk of iterations as one TensorFlow program.

Its numbers go in and come out as one vector each, because every tensor that is
passed costs about as much as an iteration of a small fit.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_optim_extras.full_batch.runners import loop
from tf_optim_extras.full_batch.runners.driver import Chunk
from tf_optim_extras.full_batch.runners.levenberg_marquardt import (
    linear_model,
    programs,
)
from tf_optim_extras.full_batch.runners.levenberg_marquardt.linear_model import (
    Dimensions,
)
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.full_batch.tracing.sharing import Closure
from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.least_squares import ending, iteration, on_device
from tf_optim_extras.numerics.least_squares.iteration import Memory
from tf_optim_extras.numerics.least_squares.model import Criteria
from tf_optim_extras.numerics.tensors import scalar


def advance(
    problem: Problem,
    closures: dict[str, Closure],
    dimensions: Dimensions,
    request: tuple[float, ...],
    point: np.ndarray,
    memory: Memory,
    box: Box | None,
    ridge: np.ndarray | None,
) -> tuple[Chunk, int, np.ndarray, Memory]:
    """Run a chunk, and return it with the status, the point and the memory.

    `request` is the budget, the target loss and the `Criteria`.
    """
    # XLA refuses a variable that is passed twice.
    inputs = {id(x): x for closure in closures.values() for x in closure.inputs}
    places = {key: place for place, key in enumerate(inputs)}
    functions = tuple(
        (name, function, tuple(places[id(x)] for x in fed))
        for name, (function, fed) in closures.items()
    )
    args = (
        list(inputs.values()),
        tf.constant(np.hstack([request, point, *memory])),
        box,
        ridge if ridge is None else scalar(ridge),
    )
    outputs = None
    if problem.mode == "xla":
        _, owners, feeds = zip(*functions, strict=True)
        settings = feeds, dimensions, box is None, ridge is None
        whole = functools.partial(_loop, functions, dimensions)
        outputs = programs.run(whole, args, owners, settings, xla=True)
    # If XLA has refused, the problem finds out why, and steps down.
    outputs = outputs or [problem.run(_loop, (functions, dimensions), *args)]
    packed = outputs[0].numpy()
    iterations, evaluations, loss, norm, ended, status = packed[:6].tolist()
    record = packed[9 + 3 * len(point) :].reshape(-1, 1 + dimensions.terms)
    chunk = Chunk(record[: int(iterations)], int(evaluations), loss, norm, bool(ended))
    return chunk, int(status), *_unpacked(packed[6:], len(point))


def _unpacked(vector: Any, n: int) -> tuple[Any, Memory]:
    """Return the point and the memory at the start of `vector`."""
    peaks, magnitudes = vector[n + 3 : 2 * n + 3], vector[2 * n + 3 : 3 * n + 3]
    damping, polished, unresolved = (vector[n + i] for i in range(3))
    return vector[:n], Memory(damping, polished, unresolved, peaks, magnitudes)


def _loop(
    functions: tuple[tuple[str, Any, tuple[int, ...]], ...],
    dimensions: Dimensions,
    inputs: Sequence[Any],
    packed: tf.Tensor,
    box: Box | None,
    ridge: tf.Tensor | None,
) -> tf.Tensor:
    calls = {
        name: functools.partial(
            linear_model.apply, name, function, dimensions, [inputs[i] for i in places]
        )
        for name, function, places in functions
    }
    model = linear_model.model(
        on_device,
        lambda name, *arguments: calls[name](*arguments),
        "gram" in calls,
        dimensions.plan,
        box,
        scalar(0.0) if ridge is None else ridge,
    )
    budget, target_loss, *settings = tf.unstack(packed[:6])
    criteria = Criteria(*settings)

    def iterate(state: Any, _: tf.Tensor) -> tuple[Any, tf.Tensor]:
        state = iteration.iterate(model, criteria, state)
        return state, state.at.terms

    state, (figures, record) = loop.repeat(
        iterate,
        lambda s: loop.Progress(
            s.iterations,
            s.evaluations,
            s.at.value,
            s.gradient_norm,
            s.status != ending.RUNNING,
        ),
        iteration.start(model, criteria, *_unpacked(packed[6:], dimensions.unknowns)),
        dimensions.terms,
        tf.constant(False),
        loop.Budget(tf.cast(budget, tf.int64), target_loss),
    )
    figures += scalar([0, 1, 0, 0, 0])  # The evaluation at the start.
    parts = figures, scalar(state.status), state.at.point, *state.memory, record
    return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)
