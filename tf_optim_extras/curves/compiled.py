"""Runs `lockstep` in one XLA loop, on automatic derivatives."""

import concurrent.futures
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras.curves.model import Curves
from tf_optim_extras.gauss_newton import lockstep
from tf_optim_extras.gauss_newton.lockstep import Ends, Fits, LockstepState, Quadratic
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.programs import Closure, Program

# The residuals in a chunk. On a CPU its arrays must stay in the cache.
_ON_CPU, _ON_GPU = 2**15, 2**23


class CompiledDescent:
    """Raises an exception if TensorFlow cannot trace or differentiate the function."""

    def __init__(self, curves: Curves, fits: int) -> None:
        function = curves.function
        self._dtype, unknowns = function.dtype, len(function.names)
        most = (_ON_GPU if devices.has_gpu() else _ON_CPU) // function.size
        self._chunk = 1 << (min(max(most, 16), 2 * fits).bit_length() - 1)
        self._is_bounded = curves.is_bounded
        specs = [tf.TensorSpec([unknowns], self._dtype)]
        specs += [tf.TensorSpec(function.shape, self._dtype)] * curves.own_x

        def with_columns(point: tf.Tensor, x: tf.Tensor = curves.x) -> list[tf.Tensor]:
            return _with_columns(lambda p: function(x, p), tf.unstack(point))

        closure = programs.share(programs.trace(with_columns, *specs))
        arrays = self._arrays(curves, np.zeros((1, unknowns)), slice(0, 1))
        specs = [tf.TensorSpec([], tf.int64), *map(tf.TensorSpec.from_tensor, arrays)]
        args = closure, repr(function.epsilon), self._is_bounded
        self._program = Program(_descend, args, specs, xla=True, insist=True)
        self._threads = 2 if devices.has_gpu() else os.cpu_count()

    def __call__(self, curves: Curves, starts: np.ndarray, iterations: int) -> Ends:
        """Do what `descent.descend` does. A small loop gets one core, so several run."""

        def run(first: int) -> list[np.ndarray]:
            arrays = self._arrays(curves, starts, slice(first, first + self._chunk))
            return [part.numpy() for part in self._program(count(iterations), *arrays)]

        with concurrent.futures.ThreadPoolExecutor(self._threads) as pool:
            parts = list(pool.map(run, range(0, len(starts), self._chunk)))
        columns = zip(*parts, strict=True)
        return Ends(*(np.concatenate(c, -1)[..., : len(starts)] for c in columns))

    def _arrays(
        self, curves: Curves, starts: np.ndarray, chunk: slice
    ) -> list[tf.Tensor]:
        """Return a chunk's inputs. A short one repeats its fits."""
        own = curves.take(chunk)
        tables = [starts[chunk], own.y, own.weights]
        tables += [own.low, own.high] * self._is_bounded + [own.x] * own.own_x
        rows = np.arange(self._chunk)
        return [
            tf.constant(table.astype(self._dtype).take(rows, 0, mode="clip"))
            for table in tables
        ]


def _with_columns(
    function: Callable[[list[tf.Tensor]], tf.Tensor], unknowns: list[tf.Tensor]
) -> list[tf.Tensor]:
    """Return the curve, and its derivative by each unknown."""
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            inner.watch(unknowns)
            curve = tf.convert_to_tensor(function(unknowns))
            if curve.dtype.is_complex:
                curve = tf.stack([tf.math.real(curve), tf.math.imag(curve)], -1)
            curve = tf.cast(tf.reshape(curve, [-1]), unknowns[0].dtype)
        # Jᵀv is linear in v, so its own derivative by v gives J.
        outer.watch(seed := tf.zeros_like(curve))
        products = inner.gradient(curve, unknowns, seed, unconnected_gradients="zero")
    columns = [outer.gradient(p, seed, unconnected_gradients="zero") for p in products]
    return [curve, *columns]


def _descend(
    closure: Closure,
    epsilon: str,
    is_bounded: bool,
    iterations: tf.Tensor,
    starts: tf.Tensor,
    y: tf.Tensor,
    weights: tf.Tensor,
    *more: tf.Tensor,
) -> list[tf.Tensor]:
    box = Box(*map(tf.transpose, more[:2])) if is_bounded else None
    x = more[2 * is_bounded :]
    y, weights = tf.transpose(y), tf.transpose(weights)
    # In these units no square of the data leaves the range of float32.
    unit = tf.reduce_max(tf.abs(y * weights), 0)
    unit = tf.where(unit > 0, unit, tf.ones_like(unit))
    weights /= unit
    is_used = tf.broadcast_to(weights > 0, y.shape)

    def weighted(rows: tf.Tensor) -> tf.Tensor:
        return tf.where(is_used, rows * weights, tf.zeros_like(rows))

    def expand(point: tf.Tensor, _: Quadratic | None = None) -> Quadratic:
        rows = tf.vectorized_map(
            lambda inputs: list(closure(*inputs)), (tf.transpose(point), *x), warn=False
        )
        curve, *columns = map(tf.transpose, rows)
        vectors = [*map(weighted, columns), weighted(curve - y)]
        size = len(columns)
        sums = {
            (i, j): tf.reduce_sum(vectors[i] * vectors[j], 0)
            for i in range(size + 1)
            for j in range(i + 1)
        }
        gram = [[sums[max(i, j), min(i, j)] for j in range(size)] for i in range(size)]
        return Quadratic(
            point,
            sums[size, size],
            tf.stack([sums[size, i] for i in range(size)]),
            tf.stack(gram),
            tf.sqrt(tf.stack([sums[i, i] for i in range(size)])),
        )

    rows = tf.reduce_sum(tf.cast(is_used, y.dtype), 0)
    fits = Fits(expand, box, rows, float(epsilon))

    def goes_on(done: tf.Tensor, state: LockstepState) -> tf.Tensor:
        return (done < iterations) & ~tf.reduce_all(state.ended)

    state = tf.while_loop(
        goes_on,
        lambda done, state: (done + 1, lockstep.step(fits, state)),
        (count(0), lockstep.begin(fits, expand(tf.transpose(starts)))),
    )[1]
    ends, unit = lockstep.conclude(fits, state), scalar(unit)
    return list(
        ends._replace(
            point=scalar(ends.point),
            value=scalar(ends.value) * unit**2,
            inverse=scalar(ends.inverse) / unit**2,
            norms=scalar(ends.norms) * unit,
        )
    )
