"""The user's function and data, as residuals for any number of points at a time."""

import contextlib
import itertools
import math
import sys
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from tf_optim_extras._types import Nest, UserFunction

#: Chooses among the fits.
Index: TypeAlias = np.ndarray | slice | list[int]
# For fewer points than this, a loop is about as quick as a batch and its check.
_LEAST_BATCH = 16
# The numbers in an array that stays in the processor's cache.
_CACHED = 2**16
# The calls within SciPy's integrators that make about a hundred steps.
_FEW_CALLS = 2000


class CurveFunction(NamedTuple):
    """`f(x, *unknowns)`. A complex curve is a row of real and imaginary parts."""

    f: UserFunction
    names: tuple[str, ...]
    constants: dict[int, Nest]  # Fixed values by place, as they were given.
    dtype: np.dtype  # Of the arguments.
    shape: tuple[int, ...] = ()  # Of one curve.
    is_complex: bool = False
    epsilon: float = 0.0  # Of the least precise of the arguments and the result.
    most_calls: int | None = None  # See `Curves.impatient`.

    def __call__(self, x: Nest, unknowns: Iterable[Nest]) -> Nest:
        return self.f(x, *(self.constants.get(i, u) for i, u in enumerate(unknowns)))

    def seeing(self, curve: np.ndarray, shape: tuple[int, ...]) -> "CurveFunction":
        """Return it with what one result has shown."""
        dtypes = self.dtype, np.result_type(curve.dtype, 1.0)
        epsilon = float(max(np.finfo(dtype).eps for dtype in dtypes))
        is_complex = np.iscomplexobj(curve)
        return self._replace(shape=shape, is_complex=is_complex, epsilon=epsilon)

    @property
    def size(self) -> int:
        """The real numbers in one curve."""
        return math.prod(self.shape) * (1 + self.is_complex)

    def one(self, x: Nest, point: np.ndarray) -> np.ndarray:
        """Return a curve. Where `f` fails, the point is outside its domain."""
        if np.isfinite(point).all():  # A NaN can send `solve_ivp` into an endless loop.
            with contextlib.suppress(Exception), _at_most(self.most_calls):
                curve = np.asarray(self(x, point.astype(self.dtype)))
                whole = curve if curve.ndim else np.broadcast_to(curve, self.shape)
                return self._rows(whole, 1)[0]
        return np.full(self.size, np.nan)

    def batch(self, x: Nest, points: np.ndarray, own_x: bool) -> np.ndarray | None:
        """Return all curves from one call, if `f` broadcasts over its unknowns.

        It may mix the points up without failing, as a sum or a convolution does. So
        every such call is checked against single ones.
        """
        axes = 1 if own_x else max(len(self.shape), getattr(x, "ndim", 1))
        columns = np.ascontiguousarray(points.T, self.dtype)
        with contextlib.suppress(Exception):
            with _at_most(self.most_calls):
                found = self(x, columns.reshape(columns.shape + (1,) * axes))
            curves = self._rows(np.asarray(found), len(points))
            finite = np.flatnonzero(np.isfinite(curves[:, self.size // 2]))
            for i in finite[[0, -1]] if len(finite) else [0]:
                wanted = self.one(x[i] if own_x else x, points[i])
                limit = 1e3 * self.epsilon * np.fmax.reduce(abs(wanted))
                differs = np.isnan(wanted) != np.isnan(curves[i])
                if (differs | (abs(curves[i] - wanted) > limit)).any():
                    return None
            return curves
        return None

    def each(self, x: Nest, points: np.ndarray, own_x: bool = False) -> np.ndarray:
        """Return a curve for each row of `points`, and of `x` if each has its own."""
        if own_x:
            x = np.broadcast_to(x, (len(points), x.shape[1]))
        curves = self.batch(x, points, own_x) if len(points) >= _LEAST_BATCH else None
        if curves is None:
            rows = [self.one(x[i] if own_x else x, p) for i, p in enumerate(points)]
            return np.reshape(rows, (len(points), self.size))
        return curves

    def _rows(self, curves: np.ndarray, count: int) -> np.ndarray:
        if self.is_complex:
            curves = np.ascontiguousarray(curves, complex).view(float)
        elif np.iscomplexobj(curves):
            curves = np.where(curves.imag == 0, curves.real, np.nan)
        return np.asarray(curves, float).reshape(count, self.size)

    def shaped(self, rows: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        """Give rows the shape and the kind of numbers that `f` gives."""
        if self.is_complex:
            rows = np.ascontiguousarray(rows, float).view(complex)
        return rows.reshape(leading + self.shape)


class Curves(NamedTuple):
    """Fits of one function. Each array has a row for each fit, or one for all."""

    function: CurveFunction
    x: Nest
    own_x: bool  # Whether `x` is such an array too.
    y: np.ndarray  # 0 where it is left out.
    weights: np.ndarray  # 1/σ, or 0 for a point that is left out.
    #: For correlated noise with the covariance LLᵀ, L⁻ᵀ.
    whitener: np.ndarray | None
    low: np.ndarray
    high: np.ndarray  # Equal to `low` for an unknown that is fixed.

    @property
    def rows(self) -> np.ndarray:
        """The residuals that count in each fit."""
        counts = np.count_nonzero(self.weights, 1)
        return counts * (self.function.size // self.weights.shape[1])

    @property
    def is_bounded(self) -> bool:
        """Whether any unknown has a limit, or is fixed."""
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def take(self, chosen: Index) -> "Curves":
        """Return some of the fits."""
        names = ["y", "weights", "low", "high", *["x"] * self.own_x]
        arrays = {name: getattr(self, name) for name in names}
        return self._replace(**{k: v[chosen] for k, v in arrays.items() if len(v) > 1})

    def chunks(self, count: int) -> list[slice]:
        """Split a number of fits, or of points for one fit, into quick parts."""
        size = max(_CACHED // self.function.size, 1)
        return [slice(start, start + size) for start in range(0, count, size)]

    def impatient(self, points: np.ndarray) -> "Curves":
        """Return one fit that gives up an ODE which takes far more steps than at these.

        A wild value can make it so stiff that `solve_ivp` never ends. The work is
        counted in calls, so that no result depends on the clock.
        """
        x = self.x[0] if self.own_x else self.x
        for calls in (0, *(_FEW_CALLS * 4**power for power in range(6))):
            function = self.function._replace(most_calls=calls)
            if any(np.isfinite(function.one(x, point)).any() for point in points):
                break
        return self._replace(function=function._replace(most_calls=8 * calls or None))

    def misfits(self, points: np.ndarray) -> np.ndarray:
        """Return f − y for each row of `points`."""
        return self.function.each(self.x, points, self.own_x) - self.y

    def residuals(self, points: np.ndarray) -> np.ndarray:
        """Return those in units of the noise."""
        return self.weighted(self.misfits(points))

    def weighted(self, rows: np.ndarray) -> np.ndarray:
        """Divide by the noise."""
        if self.weights.size > 1 or self.weights[0, 0] != 1:
            rows = np.where(self.weights > 0, rows * self.weights, 0.0)
        return rows if self.whitener is None else rows @ self.whitener

    def sigma(self) -> np.ndarray:
        """Return each point's standard deviation, or NaN if it is left out."""
        sigma = 1 / np.where(self.weights > 0, self.weights, np.nan)
        if self.whitener is None:
            return sigma
        return sigma * np.sqrt(squares(np.linalg.pinv(self.whitener).T))

    def centred(self) -> np.ndarray:
        """Return the residuals of the best constant, with their sign changed."""
        weights = np.broadcast_to(self.weights**2, self.y.shape)
        parts = (len(self.y), -1, 1 + self.function.is_complex)
        y, weights = self.y.reshape(parts), weights.reshape(parts)
        mean = (weights * y).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
        return self.weighted((y - mean).reshape(self.y.shape))


@contextlib.contextmanager
def _at_most(calls: int | None) -> Iterator[None]:
    """Raise after so many calls in `scipy.integrate`, unless a profiler is at work."""
    if calls is None or sys.getprofile() is not None:
        yield
        return
    counter = itertools.count()

    def count(frame: types.FrameType, event: str, _: object) -> None:
        module = frame.f_globals.get("__name__", "") if event == "call" else ""
        if module.startswith("scipy.integrate") and next(counter) >= calls:
            raise TimeoutError

    try:
        sys.setprofile(count)
        yield
    finally:
        sys.setprofile(None)


def squares(rows: np.ndarray) -> np.ndarray:
    """Return the sum of squares along the last axis."""
    return np.einsum("...i,...i", rows, rows)
