"""Which runner serves which optimizer, and the checks that the drivers share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.runners import gradient_step, quasi_newton
from tf_optim_extras.full_batch.runners.levenberg_marquardt import runner
from tf_optim_extras.full_batch.runners.task import Options, Task
from tf_optim_extras.optimizers.levenberg_marquardt import LevenbergMarquardt
from tf_optim_extras.optimizers.quasi_newton.base import QuasiNewton
from tf_optim_extras.optimizers.quasi_newton.methods import LBFGS
from tf_optim_extras.optimizers.rprop import Rprop
from tf_optim_extras.result import Result

_DEFAULT_ITERATIONS = 1000


class Family(NamedTuple):
    """How the drivers treat a class of optimizers and its subclasses."""

    solve: Callable[[Task, Options], Result]
    #: Whether `fit_full_batch` uses it unasked, if the model is compiled with it.
    full_batch: bool = True


FAMILIES: dict[type, Family] = {
    keras.optimizers.Optimizer: Family(gradient_step.solve, full_batch=False),
    Rprop: Family(gradient_step.solve),
    QuasiNewton: Family(quasi_newton.solve),
    LevenbergMarquardt: Family(runner.solve),
}


def family_of(optimizer: Any) -> Family:
    """Return the entry of the optimizer's nearest registered class."""
    for kind in type(optimizer).__mro__:
        if kind in FAMILIES:
            return FAMILIES[kind]
    raise TypeError(
        "`optimizer` must be an optimizer object, such as "
        "`tf_optim_extras.LBFGS()` or `keras.optimizers.Adam()`. "
        f"Received: optimizer={optimizer!r}"
    )


def solve(task: Task, options: Options) -> Result:
    """Run the optimizer of `options` on `task`."""
    return family_of(options.optimizer).solve(task, options)


def check_options(
    optimizer: Any,
    max_iterations: Any,
    report_every: Any,
    jit_compile: Any,
    verbose: Any,
    *,
    bounds: Any = None,
    target_loss: Any = None,
    fixed_loss: Any = False,
) -> Options:
    """Check the arguments, and fill in their defaults."""
    _checks.not_legacy("optimizer", optimizer)
    if optimizer is None:
        optimizer = LBFGS()
    family_of(optimizer)
    _checks.tensorflow_backend(type(optimizer).__name__)
    if max_iterations is None:
        max_iterations = getattr(optimizer, "max_iterations", _DEFAULT_ITERATIONS)
    if fixed_loss not in (True, False):
        raise ValueError(
            f"`fixed_loss` must be True or False. Received: fixed_loss={fixed_loss!r}"
        )
    return Options(
        optimizer,
        _checks.integer("max_iterations", max_iterations),
        _checks.integer("report_every", report_every, at_least=1),
        _checks.switch("jit_compile", jit_compile),
        _checks.switch("verbose", 1 if verbose == 2 else verbose),
        bounds,
        -math.inf if target_loss is None else _checks.real("target_loss", target_loss),
        bool(fixed_loss),
    )
