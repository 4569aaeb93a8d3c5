"""What both drivers do once they have an objective: pick a runner and drive it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tf_optim_extras import _checks
from tf_optim_extras.full_batch import gradient_step_runner
from tf_optim_extras.full_batch.driver import Reports, Runner, drive
from tf_optim_extras.full_batch.gradient_step_runner import GradientStepRunner
from tf_optim_extras.full_batch.objective import Objective
from tf_optim_extras.full_batch.problem import Problem
from tf_optim_extras.full_batch.quasi_newton_runner import QuasiNewtonRunner
from tf_optim_extras.full_batch.tfp_solvers import TFPSolver
from tf_optim_extras.optimizers.quasi_newton import QuasiNewton
from tf_optim_extras.optimizers.quasi_newton_methods import LBFGS
from tf_optim_extras.result import Result

_DEFAULT_ITERATIONS = 1000


class Options(NamedTuple):
    """The checked arguments that the drivers have in common."""

    optimizer: Any
    max_iterations: int
    report_every: int
    jit_compile: bool | str
    verbose: bool | str


def check_options(
    optimizer: Any,
    max_iterations: Any,
    report_every: Any,
    jit_compile: Any,
    verbose: Any,
) -> Options:
    """Check the arguments, and fill in their defaults."""
    _checks.not_legacy("optimizer", optimizer)
    if optimizer is None:
        optimizer = LBFGS()
    if not isinstance(optimizer, keras.optimizers.Optimizer | TFPSolver):
        raise TypeError(
            "`optimizer` must be an optimizer object, such as "
            "`tf_optim_extras.LBFGS()` or `keras.optimizers.Adam()`. "
            f"Received: optimizer={optimizer!r}"
        )
    if max_iterations is None:
        own = isinstance(optimizer, TFPSolver)
        max_iterations = optimizer.max_iterations if own else _DEFAULT_ITERATIONS
    return Options(
        optimizer,
        _checks.integer("max_iterations", max_iterations),
        _checks.integer("report_every", report_every, at_least=1),
        _checks.switch("jit_compile", jit_compile),
        _checks.switch("verbose", 1 if verbose == 2 else verbose),
    )


def solve(
    make_objective: Callable[..., Objective],
    variables: list[Any],
    options: Options,
    reports: Reports | None,
    eager: bool = False,
) -> Result:
    """Minimise `make_objective(variables, stitch)`."""
    optimizer = options.optimizer
    if isinstance(optimizer, TFPSolver):
        return optimizer._solve(make_objective, variables, options, reports, eager)
    runner: Runner
    if isinstance(optimizer, QuasiNewton):
        in_its_order = optimizer._attach(variables).layout.variables
        problem = Problem(
            make_objective(in_its_order, False), options.jit_compile, eager
        )
        runner = QuasiNewtonRunner(optimizer, problem)
    else:
        objective = make_objective(variables, False)
        gradient_step_runner.attach(optimizer, objective)
        problem = Problem(objective, options.jit_compile, eager)
        runner = GradientStepRunner(optimizer, problem)
    return drive(runner, problem, options.max_iterations, reports, options.verbose)
