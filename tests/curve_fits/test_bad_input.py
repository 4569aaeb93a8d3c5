"""Each error names its argument."""

import numpy as np
import pandas as pd
import pytest

import tf_optim_extras as toe
from tests.curve_fits.aids import START, T, decay, noisy

Y, MANY = noisy(), noisy(7)


def changed(array, place, value):
    array = np.array(array)
    array[place] = value
    return array


CASES = [
    ({"ydata": Y[:-1]}, r"\(60,\) for `xdata`, but `ydata` has the shape \(59,\)"),
    ({"ydata": MANY.T}, "last axis of `ydata`"),
    ({"xdata": T[:2], "ydata": Y[:2]}, "`ydata` has 2 points.* 3 unknowns"),
    ({"xdata": [], "ydata": []}, "`ydata` is empty"),
    ({"ydata": ["a"] * 60}, "`ydata` must be"),
    ({"ydata": Y + 1j}, "`ydata` is complex128"),
    ({"ydata": changed(Y, 4, np.nan)}, r"`ydata\[4\]` is nan.*omit"),
    (
        {"ydata": changed(MANY, (2, 4), np.inf), "nan_policy": "omit"},
        r"\[2, 4\]` is inf",
    ),
    ({"xdata": changed(T, 5, np.nan)}, r"`xdata\[5\]` is nan"),
    ({"xdata": pd.Series(pd.date_range("2020", periods=60))}, "`xdata` holds dates"),
    ({"xdata": T + 1.7e9, "dtype": "float32"}, "`xdata` varies.*float64"),
    ({"ydata": Y + 1e9, "dtype": "float32"}, "`ydata` varies.*float64"),
    ({"ydata": Y * 1e160}, "`ydata` over `sigma`"),
    (
        {
            "f": lambda x, a, b, c: decay(x.t, a, b, c),
            "xdata": pd.DataFrame({"idle": np.nan, "t": changed(T, 5, np.nan)}),
        },
        r"`xdata\['t'\]\[5\]` is nan",
    ),
    ({"sigma": 0}, "`sigma` must be above 0"),
    ({"sigma": changed(np.ones(60), 7, -1)}, "`sigma`.* -1 at point 7"),
    ({"sigma": changed(np.ones(60), 7, np.nan)}, "`sigma`.* nan at point 7"),
    ({"sigma": np.ones(59)}, r"`sigma` has the shape \(59,\)"),
    ({"sigma": np.ones((60, 60))}, "`sigma`.*positive definite"),
    ({"sigma": np.eye(60), "ydata": noisy(60)}, "`sigma` may be"),
    ({"p0": {"tau": 1}}, "`p0` names 'tau'.*'lifetime'"),
    ({"p0": [1, 2]}, "`p0` has 2 entries"),
    ({"p0": [1, 2, 3, 4]}, "`p0` has 4 entries"),
    ({"p0": [1, np.inf, 3]}, "`p0` starts 'lifetime' at inf"),
    ({"p0": np.ones((6, 3)), "ydata": MANY}, r"`p0\['height'\]` has the shape \(6,\)"),
    ({"bounds": (2, 99)}, "`p0` starts 'lifetime' at 1.*`bounds`"),
    ({"bounds": {"tau": (0, 1)}}, "`bounds` names 'tau'"),
    ({"bounds": {"floor": (2, 1)}}, "'floor' in `bounds`"),
    ({"bounds": {"floor": 2}}, "`bounds` must be"),
    ({"bounds": [(0, 99), (0, 9), (0, 9)]}, "`bounds` must be"),
    ({"fixed": {"tau": 1}}, "`fixed` names 'tau'"),
    ({"fixed": ["floor"], "p0": None}, "`fixed` holds 'floor'"),
    ({"fixed": ["height", "lifetime", "floor"]}, "`fixed`.*no unknown"),
    ({"f": lambda t, *p: t, "p0": None}, "`f` have no names"),
    ({"f": lambda t, a, b, c: None}, "`f` must return"),
    ({"f": 3}, "`f` must be a function"),
    ({"nan_policy": "propagate"}, "`nan_policy`"),
    ({"dtype": "float16"}, "`dtype`"),
    ({"robust": "tukey"}, "`robust`"),
    ({"maxfev": -1}, "`maxfev`"),
    ({"absolute_sigma": np.ones(60)}, "`absolute_sigma`"),
]


@pytest.mark.parametrize(("changes", "message"), CASES)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        toe.curve_fit(**{"f": decay, "xdata": T, "ydata": Y, "p0": START} | changes)


@pytest.mark.parametrize("start", [[1], None])
def test_a_fault_in_the_function_is_raised_as_it_is(start):
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        toe.curve_fit(lambda x, a: a * x.nothing, T, Y, start)


def test_bad_requests_of_a_fit():
    fit = toe.curve_fit(decay, T, Y, START, np.linspace(1, 2, 60))
    with pytest.raises(ValueError, match="names 'tau'"):
        fit.interval("tau")
    with pytest.raises(ValueError, match="`level`"):
        fit.predict(T, level=95)
    with pytest.raises(ValueError, match=r"`fn` must be named.*fn\(tau\)"):
        fit.propagate(lambda tau: tau)
    with pytest.raises(ValueError, match="`noise`"):
        fit.predict([1, 2], noise=True)
    with pytest.raises(ValueError, match="`robust`"):
        toe.curve_fit(decay, T, Y, START, robust="huber").interval("floor")
    with pytest.raises(ValueError, match=r"fit.at\(0\)"):
        toe.curve_fit(decay, T, MANY, START).plot()
