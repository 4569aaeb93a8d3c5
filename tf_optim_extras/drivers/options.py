"""The arguments that the drivers have in common."""

import math
from collections.abc import Callable

import numpy as np

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Optimizer, VariableBounds
from tf_optim_extras.drivers.loop import Options, Reports
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.quasi_newton.methods import LBFGS
from tf_optim_extras.result import Result
from tf_optim_extras.solver.protocol import Method, Task
from tf_optim_extras.variables import Layout, collect, layers_in

_DEFAULT_ITERATIONS = 1000


def check_options(
    optimizer: Optimizer | Method | None,
    max_iterations: object,
    report_every: object,
    verbose: object,
    target_loss: object,
) -> Options:
    """Check the arguments, and fill in their defaults."""
    if optimizer is None:
        optimizer = LBFGS()
    _checks.optimizer(optimizer)
    _checks.tensorflow_backend(type(optimizer).__name__)
    if max_iterations is None:
        max_iterations = getattr(optimizer, "max_iterations", _DEFAULT_ITERATIONS)
    return Options(
        optimizer,
        _checks.integer("max_iterations", max_iterations),
        _checks.integer("report_every", report_every, at_least=1),
        _checks.switch("verbose", 1 if verbose == 2 else verbose),
        -math.inf if target_loss is None else _checks.real("target_loss", target_loss),
    )


def function_task(
    objective: Callable[[Layout], Objective],
    variables: Nest,
    options: Options,
    jit_compile: object,
    bounds: VariableBounds | None,
    fixed_loss: object,
) -> Task:
    """Check the arguments that describe a function's problem."""
    if fixed_loss not in (True, False):
        raise ValueError(
            f"`fixed_loss` must be True or False. Received: fixed_loss={fixed_loss!r}"
        )
    return Task(
        collect(variables, "variables"),
        objective,
        options.max_iterations,
        _checks.switch("jit_compile", jit_compile),
        bounds,
        bool(fixed_loss),
        layers=layers_in(variables),
        is_resampled=options.resample is not None,
    )


def function_reports(callbacks: Nest, options: Options) -> Reports | None:
    """Check `callbacks`, and return the reports that call them."""
    functions = list(callbacks or ()) if not callable(callbacks) else [callbacks]
    for function in functions:
        _checks.function("callbacks", function, "fn(result_so_far)")

    def report(result: Result) -> bool:
        answers = [function(result) for function in functions]
        return any(answer is True or answer is np.True_ for answer in answers)

    return Reports(options.report_every, report) if functions else None
