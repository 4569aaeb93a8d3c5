"""What `curve_fit` returns."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest
from tf_optim_extras.curve_fits import display
from tf_optim_extras.curve_fits.profiles import profile_end
from tf_optim_extras.curve_fits.solutions import Solutions
from tf_optim_extras.curves import inputs, unknowns
from tf_optim_extras.curves.model import CurveFunction, Curves, squares
from tf_optim_extras.fitting import propagation
from tf_optim_extras.solver.statuses import Ending, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A number for one fit, and for many an array with their axes.
ByFit: TypeAlias = np.ndarray


class Fit:
    """The result of `curve_fit`. `print` it, or unpack it as `popt, pcov`.

    For many fits, each attribute has their axes first, and NaN where a fit has failed.
    Unpacking a single one that has failed raises a `RuntimeError`, as SciPy would.

    Attributes:
        names: the unknowns, in the order of `f`'s arguments.
        message: how the fit has ended, or how many have ended in which way.

    Example:

    >>> x, y = [0, 1, 2, 3, 4], [1.1, 2.9, 5.2, 6.8, 9.0]
    >>> fit = toe.curve_fit(lambda x, offset, slope: offset + slope * x, x, y)
    >>> np.round(fit.propagate(lambda offset, slope: -offset / slope), 3).tolist()
    [-0.538, 0.081]
    >>> np.round(fit.interval("slope"), 3).tolist()
    [1.795, 2.145]
    """

    def __init__(
        self,
        curves: Curves,
        solutions: Solutions,
        shapes: tuple[tuple[int, ...], tuple[int, ...]],
        *,
        absolute_sigma: bool,
        is_robust: bool,
        message: str | None = None,
    ) -> None:
        self._curves, self._found = curves, solutions
        self._leading, self._shape = shapes
        self._absolute_sigma, self._is_robust = absolute_sigma, is_robust
        self.names = curves.function.names
        self.message = message or self._summary()

    @functools.cached_property
    def values(self) -> dict[str, ByFit]:
        """The unknowns by name."""
        return self._named(self._found.values)

    @functools.cached_property
    def errors(self) -> dict[str, ByFit]:
        """Their standard errors: 0 if fixed, NaN on a bound, infinite if not known."""
        return self._named(self._errors)

    @property
    def covariance(self) -> np.ndarray:
        """Their covariances, in the order of `names`."""
        return self._by_fit(self._found.covariance)

    @functools.cached_property
    def correlation(self) -> np.ndarray:
        """Their correlation coefficients."""
        errors = np.where(self._errors == 0, 1, self._errors)
        with np.errstate(invalid="ignore"):
            matrix = self._found.covariance / errors[:, None] / errors[..., None]
        is_own = np.eye(len(self.names), dtype=bool) & np.isfinite(matrix)
        return self._by_fit(np.where(is_own, 1, np.clip(matrix, -1, 1)))

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        """`ydata` less the curve, not divided by `sigma`. NaN for a point left out."""
        curves, values = self._curves, self._found.values
        with np.errstate(all="ignore"):
            parts = [
                curves.take(c).misfits(values[c]) for c in curves.chunks(len(values))
            ]
        rows = np.where(curves.weights > 0, -np.concatenate(parts), np.nan)
        return curves.function.shaped(rows, (-1,)).reshape(self._leading + self._shape)

    @property
    def chi_square(self) -> ByFit:
        """The sum of the squared residuals, each divided by its `sigma`."""
        return self._by_fit(self._found.chi_square)

    @property
    def degrees_of_freedom(self) -> ByFit:
        """The points, less the unknowns that they determine."""
        return self._by_fit(self._found.degrees_of_freedom)

    @property
    def reduced_chi_square(self) -> ByFit:
        """χ² over the degrees of freedom."""
        spare = self._found.degrees_of_freedom
        return self._by_fit(self._found.chi_square / np.where(spare > 0, spare, np.nan))

    @functools.cached_property
    def r_squared(self) -> ByFit:
        """The share of the data's variance that the curve explains, without weights."""
        curves = self._curves
        plain = curves._replace(weights=1.0 * (curves.weights > 0), whitener=None)
        with np.errstate(all="ignore"):
            shares = [
                squares(plain.take(c).residuals(self._found.values[c]))
                / squares(plain.take(c).centred())
                for c in curves.chunks(len(curves.y))
            ]
        return self._by_fit(1 - np.concatenate(shares))

    @property
    def aic(self) -> ByFit:
        """n·ln(χ²/n) + 2k, for n points and k unknowns. An absolute σ gives χ² + 2k."""
        return self._criterion(2.0)

    @property
    def bic(self) -> ByFit:
        """The same with k·ln n in place of 2k."""
        return self._criterion(np.log(np.maximum(self._curves.rows, 1)))

    @functools.cached_property
    def status(self) -> ByFit:
        """`"converged"`, `"max_iterations"`, `"stalled"` or `"non_finite"`."""
        codes, places = np.unique(self._found.status, return_inverse=True)
        names = np.array([Ending(Status(code), "").name for code in codes], object)
        return self._by_fit(names[places])

    @property
    def success(self) -> ByFit:
        """Whether the status is `"converged"`."""
        return self._by_fit(self._found.status == Status.MINIMUM)

    def propagate(self, fn: Callable[..., ArrayLike]) -> tuple[ByFit, ByFit]:
        """Return the value and the standard error of a function of the unknowns.

        Its arguments are named after those that it needs, as in
        `lambda width: 2.355 * width`. For many fits it gets arrays, and must give one
        number for each fit. The error allows for correlations, to first order.
        """
        found, limits = self._found, (self._curves.low, self._curves.high)
        if not self._leading:
            places = {name: np.array(i) for i, name in enumerate(self.names)}
            arrays = found.values[0], found.covariance[0]
            return propagation.of_named(fn, places, *arrays, limits)
        asked = propagation.arguments_of(fn, self.names)

        def call(points: np.ndarray) -> np.ndarray:
            named = self._named(points)
            result = np.asarray(fn(**{name: named[name] for name in asked}))
            if result.shape != self._leading or np.iscomplexobj(result):
                raise ValueError(
                    "`fn` must give a real number for each fit, in the shape "
                    f"{self._leading}, but it gives {result.dtype} of {result.shape}."
                )
            return result.reshape(-1, 1)

        epsilon = float(np.finfo(np.result_type(call(found.values), 1.0)).eps)
        value, variance = propagation.propagated(call, *found[:2], epsilon, limits)
        return self._by_fit(value[:, 0]), self._by_fit(np.sqrt(variance[:, 0]))

    def predict(
        self, x: Nest = None, level: float = 0.95, noise: bool | ArrayLike = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the curve, and the lower and upper edges of its band.

        Args:
            x: as `xdata`, which is the default.
            level: how often the band holds the true curve, at any one point.
            noise: True widens it to hold a new measurement. If `sigma` differs between
                points and `x` is new, pass the `sigma` at `x` in place of True.
        """
        curves, found, factor = self._curves, self._found, self._quantile(level)
        own = curves
        if x is not None:
            own = inputs.at_other_x(curves, x, found.values, self._leading)
        function, edges = own.function, []
        # An unknown on its bound is held there, as it is for the errors of the others.
        covariance = np.nan_to_num(found.covariance, nan=0.0, posinf=np.inf)
        sigma = np.broadcast_to(
            self._sigma(noise, function, x is None), (len(factor), function.size)
        )
        for chunk in own.chunks(len(factor)):
            part = own.take(chunk)
            curve, variance = propagation.propagated(
                functools.partial(function.each, part.x, own_x=part.own_x),
                *(found.values[chunk], covariance[chunk], function.epsilon),
                (part.low, part.high),
            )
            if noise is not False:
                variance += found.variance[chunk, None] * sigma[chunk] ** 2
            half = factor[chunk, None] * np.sqrt(variance)
            half[np.isnan(found.variance[chunk])] = np.nan
            edges.append((curve, curve - half, curve + half))
        curve, low, high = (
            function.shaped(np.concatenate(parts), self._leading)[()]
            for parts in zip(*edges, strict=True)
        )
        return curve, low, high

    def interval(self, name: str, level: float = 0.95) -> tuple[ByFit, ByFit]:
        """Return the range of an unknown that the data allow, from the profile of χ².

        Unlike a standard error, it does not assume that the curve is linear in the
        unknowns. An end that the data leave open is the bound, or infinite. A robust
        fit has no such profile.
        """
        unknowns.by_name({name: None}, self.names, "name")
        if self._is_robust:
            raise ValueError("A `robust` fit has no profile of χ². Use its `errors`.")
        if not self._leading:
            self._require_success()
        found, unknown = self._found, self.names.index(name)
        rise = self._quantile(level) ** 2 * found.variance
        with np.errstate(all="ignore"):
            low, high = (
                profile_end(self._curves, found, unknown, rise, s) for s in (-1, 1)
            )
        return self._by_fit(low), self._by_fit(high)

    def at(self, *index: int) -> "Fit":
        """Return one of many fits, by its place in the leading axes of `ydata`."""
        numbers = np.arange(len(self._found.status)).reshape(self._leading)
        if np.ndim(number := numbers[index]):
            raise ValueError(
                f"`at` needs one number for each axis of {self._leading}. "
                f"Received: {index}"
            )
        return Fit(
            self._curves.take([number]),
            Solutions(*(table[[number]] for table in self._found)),
            ((), self._shape),
            absolute_sigma=self._absolute_sigma,
            is_robust=self._is_robust,
        )

    def plot(self, ax: "Axes | None" = None, level: float = 0.95) -> "Axes":
        """Draw the data, the curve and its band, with the residuals below.

        Returns the upper axes. For many fits, call `fit.at(...).plot()`.
        """
        if self._leading:
            raise ValueError(
                f"These are {len(self._found.status):,} fits. Draw one, as in "
                f"`fit.at({', '.join('0' * len(self._leading))}).plot()`."
            )
        band = functools.partial(self.predict, level=level)
        return display.plot(ax, self._curves, band, level, self._table())

    def __iter__(self) -> Iterator[np.ndarray]:
        if not self._leading:
            self._require_success()
            return iter((self._found.values[0].copy(), self.covariance.copy()))
        return iter((self._by_fit(self._found.values), self.covariance))

    def __getitem__(self, index: int) -> np.ndarray:
        return tuple(self)[index]

    def __repr__(self) -> str:
        if self._leading:
            return f"{self.message}\n{display.medians(self.names, self._found)}"
        return (
            f"{self.status}: {self.message}\n{self._table()}\n"
            f"χ² = {self.chi_square:.6g} for {self.degrees_of_freedom:.0f} degrees of "
            f"freedom, R² = {self.r_squared:.6g}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Name no class but this one, so that no move of a file can break a pickle."""
        state = {
            "function": self._curves.function._asdict(),
            "curves": self._curves._replace(function=None)._asdict(),  # type: ignore[arg-type]
            "solutions": self._found._asdict(),
            "shapes": (self._leading, self._shape),
            "absolute_sigma": self._absolute_sigma,
            "is_robust": self._is_robust,
            "message": self.message,
        }
        return object.__new__, (Fit,), state

    def __setstate__(self, state: dict[str, Nest]) -> None:
        rest = dict(state)
        function = {"function": CurveFunction(**rest.pop("function"))}
        curves = Curves(**rest.pop("curves") | function)
        Fit.__init__(self, curves, Solutions(**rest.pop("solutions")), **rest)

    @property
    def _errors(self) -> np.ndarray:
        return np.sqrt(np.diagonal(self._found.covariance, 0, 1, 2))

    def _by_fit(self, table: np.ndarray) -> ByFit:
        shaped = table.reshape(self._leading + table.shape[1:])
        return shaped if shaped.ndim else shaped.item()

    def _named(self, table: np.ndarray) -> dict[str, ByFit]:
        return dict(zip(self.names, map(self._by_fit, table.T), strict=True))

    def _table(self) -> str:
        curves = self._curves
        return display.table(
            self.names,
            self._found.values[0],
            self._errors[0],
            curves.low[0],
            curves.high[0],
        )

    def _summary(self) -> str:
        if not self._leading:
            return "It is one of many fits."
        codes = collections.Counter(self.status.ravel().tolist())
        counts = ", ".join(f"{count:,} {name}" for name, count in codes.most_common())
        return f"Of {self.status.size:,} fits: {counts}."

    def _require_success(self) -> None:
        if not self.success:
            raise RuntimeError(f"The fit has failed as {self.status!r}. {self.message}")

    def _criterion(self, cost: float | np.ndarray) -> ByFit:
        rows, misfit = self._curves.rows, self._found.chi_square
        if not self._absolute_sigma:
            with np.errstate(all="ignore"):
                misfit = rows * np.log(misfit / rows)
        return self._by_fit(
            misfit + cost * np.sum(self._curves.low < self._curves.high, 1)
        )

    def _quantile(self, level: float) -> np.ndarray:
        """Return the standard errors that hold the truth so often, for each fit."""
        share = (1 + _checks.real("level", level, above=0, below=1)) / 2
        spare = self._found.degrees_of_freedom
        if self._absolute_sigma:
            return np.full(len(spare), scipy.special.ndtri(share))
        return np.where(spare == 0, np.inf, scipy.special.stdtrit(spare, share))

    def _sigma(
        self, noise: bool | ArrayLike, function: CurveFunction, at_data: bool
    ) -> np.ndarray:
        """Return a new measurement's `sigma`, as a table."""
        curves = self._curves
        if not isinstance(noise, bool | np.bool_):
            return inputs.sigma_table(noise, function, self._leading)
        if not noise:
            return np.zeros((1, 1))
        sigma = curves.sigma()
        least, most = np.fmin.reduce(sigma, 1), np.fmax.reduce(sigma, 1)
        if not np.any(least < most):
            return least[:, None]
        if not at_data:
            raise ValueError(
                "`sigma` differs between the points, so that at `x` is not known. Pass "
                "it as `noise`, or leave `x` out."
            )
        return sigma
