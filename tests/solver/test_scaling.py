"""Problems with known minima, with each unknown in units from 1e-6 to 1e6."""

from typing import NamedTuple

import numpy as np
import pytest
import scipy.optimize

import tf_optim_extras as toe
from tests import hosted
from tests.fits import fits
from tests.mgh import PROBLEMS

pytestmark = pytest.mark.slow

#: The relative and absolute decrease that is clearly more than rounding.
CLEAR = {"float32": (1e-3, 1e-7), "float64": (1e-6, 1e-12)}


class Run(NamedTuple):
    name: str
    result: toe.Result
    solved: bool
    restarted: float  # The loss after SciPy has gone on, in the original units.
    false_claim: bool
    #: Whether an unknown has run off until its term died out, which is no minimum.
    has_run_off: bool


def run(problem, optimizer, dtype, seed):
    size = len(problem.start)
    plain = hosted.value_and_gradient(problem.loss, size, dtype)
    rng = np.random.default_rng([seed, *problem.name.encode()])
    units = 10 ** rng.uniform(-6, 6, size)

    def rescaled(x):
        value, gradient = plain(x / units)
        return value, gradient / units

    result, x = hosted.minimize(
        rescaled, problem.start * units, optimizer, dtype, max_iterations=2000
    )
    with np.errstate(all="ignore"):
        options = {"gtol": 0, "maxiter": 200}
        restart = scipy.optimize.minimize(plain, x / units, jac=True, options=options)
    relative, absolute = CLEAR[dtype]
    improved = result.loss - restart.fun > relative * abs(result.loss) + absolute
    solved = any(
        result.loss - best <= 1e-4 * abs(best) + 1e-8 for best in problem.minima
    )
    false_claim = result.success and improved
    end = x / units
    far = np.eye(size)[abs(end) > 100 * (1 + abs(np.asarray(problem.start)))]
    has_run_off = any(plain(end * (1 + axis))[0] == plain(end)[0] for axis in far)
    return Run(problem.name, result, solved, restart.fun, false_claim, has_run_off)


@pytest.fixture(scope="module")
def problems():
    return PROBLEMS + fits()


# Over 500 runs. Each size is traced anew, so two methods get only the small ones.
@pytest.mark.parametrize(
    ("method", "dtype", "seeds", "largest"),
    [
        (toe.LBFGS, "float64", [0, 1, 2], 100),
        (toe.SSBroyden, "float64", [0, 1, 2], 100),
        (toe.LBFGS, "float32", [3, 4], 100),
        (toe.SSBroyden, "float32", [3, 4], 100),
        (toe.BFGS, "float32", [5, 6], 4),
        (toe.SSBFGS, "float64", [7, 8], 4),
    ],
)
def test_converged_is_true_and_most_are_solved(
    problems, method, dtype, seeds, largest, whole
):
    if not whole:
        largest = 3
    problems = [problem for problem in problems if len(problem.start) <= largest]
    runs = [run(problem, method(), dtype, s) for s in seeds for problem in problems]
    solved = [run for run in runs if run.solved]
    minima = [run for run in solved if not run.has_run_off]
    claimed = sum(run.result.success for run in minima)
    print(f"{method.__name__} {dtype}: solved {len(solved)} of {len(runs)}, {claimed}")
    assert not [run for run in runs if run.false_claim]
    assert len(solved) >= (0.9 if dtype == "float64" else 0.75) * len(runs)
    assert claimed >= 0.97 * len(minima)


@pytest.mark.parametrize("seed", [5, 11])
def test_a_close_fit_in_float32_is_no_minimum_far_up_a_valley(seed):
    """Meyer's residuals are tiny beside its data, and yet far above their rounding."""
    (problem,) = (problem for problem in PROBLEMS if problem.name == "meyer")
    result = run(problem, toe.LBFGS(), "float32", seed).result
    assert result.status == "stalled" or result.loss < 1.01 * problem.minima[0]
