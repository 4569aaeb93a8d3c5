"""Runs `lockstep` in one XLA loop, on automatic derivatives."""

import concurrent.futures
import functools
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras._types import Nest
from tf_optim_extras.curves.model import CurveFunction, Curves
from tf_optim_extras.gauss_newton import lockstep
from tf_optim_extras.gauss_newton.lockstep import Ends, Fits, LockstepState, Quadratic
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.programs import Closure, Program

# The residuals in a chunk. On a CPU its arrays must stay in the cache.
_ON_CPU, _ON_GPU = 2**16, 2**23


class CompiledDescent:
    """Raises an exception if TensorFlow cannot trace or differentiate the function."""

    def __init__(self, curves: Curves) -> None:
        function = curves.function
        self._dtype, unknowns = function.dtype, len(function.names)
        most = (_ON_GPU if devices.has_gpu() else _ON_CPU) // function.size
        self._chunk = 1 << (max(min(most, 2 * len(curves.y)), 16).bit_length() - 1)
        self._is_bounded = curves.is_bounded
        specs = [tf.TensorSpec([unknowns], self._dtype)]
        specs += [tf.TensorSpec(function.shape, self._dtype)] * curves.own_x

        def with_columns(point: tf.Tensor, x: tf.Tensor = curves.x) -> list[tf.Tensor]:
            return _with_columns(
                functools.partial(_curve, function, x), tf.unstack(point)
            )

        closure = programs.share(programs.trace(with_columns, *specs))
        arrays = self._arrays(curves.take([0]), np.zeros((1, unknowns)))
        specs = [tf.TensorSpec([], tf.int64), *map(tf.TensorSpec.from_tensor, arrays)]
        args = closure, repr(function.epsilon), self._is_bounded
        self._program = Program(_descend, args, specs, xla=True, insist=True)
        self._threads = 2 if devices.has_gpu() else 2 * (os.cpu_count() or 1)

    def __call__(
        self,
        curves: Curves,
        fits: np.ndarray,
        starts: np.ndarray,
        iterations: int,
        use: Callable[[slice, Curves, Ends], None],
    ) -> None:
        """Descend, and `use` each chunk's ends. Threads keep all cores busy."""

        def run(first: int) -> None:
            chunk = slice(first, min(first + self._chunk, len(starts)))
            own = curves.take(fits[chunk])
            parts = self._program(count(iterations), *self._arrays(own, starts[chunk]))
            with np.errstate(all="ignore"):
                use(
                    chunk,
                    own,
                    Ends(*(p.numpy()[: chunk.stop - first].T for p in parts)),
                )

        pool = concurrent.futures.ThreadPoolExecutor(self._threads)
        try:
            list(pool.map(run, range(0, len(starts), self._chunk)))
        finally:
            pool.shutdown(cancel_futures=True)

    def _arrays(self, own: Curves, starts: np.ndarray) -> list[tf.Tensor]:
        """Return a chunk's inputs. A short one repeats its last fit."""
        tables = [starts, own.y, own.weights]
        tables += [own.low, own.high] * self._is_bounded + [own.x] * own.own_x
        rows = np.arange(self._chunk)
        return [
            tf.constant(table.astype(self._dtype).take(rows, 0, mode="clip"))
            for table in tables
        ]


class _AsArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor on which functions of NumPy and SciPy call their TensorFlow twins."""

    def __init__(self, tensor: tf.Tensor, dtype: np.dtype) -> None:
        self.tensor, self._dtype = tensor, dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Nest) -> "_AsArray":
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, (), args, {})

    def __array_function__(
        self, function: Callable[..., Nest], _: object, args: Nest, keywords: Nest
    ) -> "_AsArray":
        def plain(value: Nest) -> tf.Tensor:
            if isinstance(value, _AsArray):
                return value.tensor
            kind = {"b": np.dtype(bool), "c": np.result_type(self._dtype, 1j)}
            array = np.asarray(value)
            return tf.constant(array.astype(kind.get(array.dtype.kind, self._dtype)))

        name = function.__name__
        twin = getattr(tf.experimental.numpy, name, None) or getattr(tf.math, name)
        tensors = list(map(plain, args))
        if any(t.dtype.is_complex for t in tensors):  # A cast's gradient would warn.
            tensors = [
                tf.complex(t, tf.zeros_like(t)) if t.dtype.is_floating else t
                for t in tensors
            ]
        return _AsArray(twin(*tensors, **keywords), self._dtype)

    def __bool__(self) -> bool:
        raise TypeError("A branch on an unknown cannot be traced.")

    def ravel(self) -> "_AsArray":
        return _AsArray(tf.reshape(self.tensor, [-1]), self._dtype)


def _curve(function: CurveFunction, x: Nest, unknowns: list[tf.Tensor]) -> tf.Tensor:
    try:
        return function(x, unknowns)
    except (NotImplementedError, TypeError, AttributeError):  # It is written in NumPy.
        x = _AsArray(x, function.dtype) if tf.is_tensor(x) else x
        return function(x, [_AsArray(u, function.dtype) for u in unknowns]).tensor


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
    ends = ends._replace(
        point=scalar(ends.point),
        value=scalar(ends.value) * unit**2,
        inverse=scalar(ends.inverse) / unit**2,
        norms=scalar(ends.norms) * unit,
    )
    return list(map(tf.transpose, ends))  # NumPy wants each fit in one piece.
