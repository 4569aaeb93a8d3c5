"""`curve_fit` itself."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, DTypeLike

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Switch, UserFunction
from tf_optim_extras.curve_fits import single
from tf_optim_extras.curve_fits.fit import Fit
from tf_optim_extras.curve_fits.many import ManyFits
from tf_optim_extras.curve_fits.solutions import FitOptions
from tf_optim_extras.curves import inputs
from tf_optim_extras.fitting.covariance import noise_model

_Limits = tuple[ArrayLike | None, ArrayLike | None]


def curve_fit(
    f: UserFunction,
    xdata: Nest,
    ydata: ArrayLike,
    p0: ArrayLike | Mapping[str, ArrayLike] | None = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    *,
    bounds: _Limits | Mapping[str, _Limits] | None = None,
    fixed: Mapping[str, ArrayLike] | Sequence[str] | None = None,
    robust: str | None = None,
    robust_scale: float | None = None,
    nan_policy: str | None = "raise",
    maxfev: int | None = None,
    dtype: DTypeLike = "float64",
    seed: int = 0,
    jit_compile: Switch = "auto",
    verbose: Switch = "auto",
) -> Fit:
    """Fit `f(x, a, b, ...)` to data, and return the unknowns with their errors.

    Args:
        f: gives the curve, real or complex. It may use NumPy, SciPy, TensorFlow or
            `keras.ops`. Where it raises or gives NaN, a point is outside its domain.
            Only an error at a complete `p0` is raised.
        xdata: what `f` gets first: an array, several as rows or in a tuple, or a
            frame, which arrives as a dict of its columns.
        ydata: the data, in the shape of the curve. Each entry along any further
            leading axes is a fit of its own. `xdata`, `p0` and `sigma` broadcast over
            those, and so do values in dicts.
        p0: starting values, as a list or as a dict by name. Those that are left out,
            None or NaN are searched for. So are all, if the fit from them fails.
        sigma: the data's standard deviations, or their covariance matrix.
        absolute_sigma: trust the size of `sigma`. By default only its ratios count,
            and the residuals give the size of the noise.
        bounds: `(lows, highs)`, or a dict of `(low, high)` by name, with None for no
            limit. `f` is never called outside them.
        fixed: a dict of values to hold, or the names to hold at their `p0`.
        robust: as for `least_squares`. It does not go with `absolute_sigma`.
        robust_scale: likewise, in units of `sigma`.
        nan_policy: "raise", or "omit" to leave out the points with a NaN.
        maxfev: about the most calls of `f` from one start. A search takes more.
        dtype: that of the arguments of `f`, "float64" or "float32".
        seed: that of the search.
        jit_compile: for many fits. "auto" uses XLA where that repays its seconds of
            compiling and TensorFlow can trace `f`. True raises if XLA cannot compile
            `f`, and False skips it.
        verbose: show a progress bar for many fits. "auto" shows it in a terminal or
            notebook.

    Returns:
        A `Fit`. It also unpacks into the unknowns and their covariance matrix.

    Example:

    >>> def decay(t, height, lifetime):
    ...     return height * np.exp(-t / lifetime)
    >>> t = np.linspace(0, 5e-9, 50)
    >>> counts = np.random.default_rng(0).normal(decay(t, 900, 1.2e-9), 10)
    >>> fit = toe.curve_fit(decay, t, counts)
    >>> fit.status, f"{fit.values['lifetime']:.1e}"
    ('converged', '1.2e-09')
    """
    _checks.eager("`curve_fit`")
    _checks.function("f", f, "f(x, a, b, ...)")
    noise = noise_model("residuals", absolute_sigma, robust, robust_scale)
    options = FitOptions(
        noise,
        None if maxfev is None else _checks.integer("maxfev", maxfev) or None,
        _checks.integer("seed", seed),
    )
    policy = _checks.choice("nan_policy", nan_policy or "raise", ["raise", "omit"])
    jit_compile = _checks.switch("jit_compile", jit_compile)
    verbose = _checks.switch("verbose", verbose)
    with np.errstate(all="ignore"):
        curves, starts, leading, shape = inputs.read(
            *(f, xdata, ydata, p0, sigma),
            bounds=bounds,
            fixed=fixed,
            omits=policy == "omit",
            dtype=_float_type(dtype),
        )
        if leading:
            found, message = (
                ManyFits(curves, starts, options, verbose).run(jit_compile),
                None,
            )
        else:
            found, message, doubts, *_ = single.fit(curves, starts[0], options)
    fit = Fit(
        *(curves, found, (leading, shape)),
        absolute_sigma=noise.absolute_sigma,
        is_robust=noise.robust is not None,
        message=message,
    )
    if not leading:
        for doubt in doubts if fit.success else [f"The fit has failed. {message}"]:
            _checks.warn(doubt)
    return fit


def _float_type(dtype: DTypeLike) -> np.dtype:
    names = {"float32": np.float32, "float64": np.float64}
    name = (
        dtype
        if isinstance(dtype, str)
        else tf.as_dtype(np.float64 if dtype is float else dtype).name
    )
    return np.dtype(names[_checks.choice("dtype", name, list(names))])
