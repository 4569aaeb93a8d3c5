"""The driver for any loss function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_optim_extras import _checks
from tf_optim_extras.full_batch.objectives.arguments import as_tuple
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.objectives.variables import collect, layers_in
from tf_optim_extras.full_batch.runners.registry import check_options, solve
from tf_optim_extras.full_batch.runners.task import Options, Reports, Task
from tf_optim_extras.result import Result


def minimize(
    loss_fn: Callable[..., Any],
    variables: Any,
    optimizer: Any = None,
    *,
    args: Sequence[Any] = (),
    max_iterations: int | None = None,
    callbacks: Sequence[Callable[[Result], Any]] = (),
    report_every: int = 100,
    jit_compile: bool | str = "auto",
    verbose: bool | str = "auto",
    bounds: Sequence[tuple[Any, Any, Any]] | None = None,
    target_loss: float | None = None,
    fixed_loss: bool = False,
) -> Result:
    """Minimise a loss over any variables, in one compiled loop.

    A second call with the same Keras optimizer continues the run: it evaluates
    afresh at the current weights and `args`, and keeps the curvature. However a
    call ends, Ctrl-C included, the weights are at an accepted point.

    Args:
        loss_fn: `loss_fn(*args)` gives the scalar loss, or `(loss, {name: term})`
            to have further scalars recorded in the history.
        variables: a model, layer, `tf.Module` or variable, or a nest of them.
        optimizer: a quasi-Newton optimizer, a TFP solver, or any Keras
            optimizer, which makes one update per iteration. The default is
            `LBFGS()`.
        args: arguments for `loss_fn`. New arrays of the same shape and new
            floats need no new trace. If they hold per-replica values, the loss
            is the sum of `loss_fn` over the replicas.
        max_iterations: this call's budget. The default is 1,000, or a TFP
            solver's own.
        callbacks: functions called as `fn(result_so_far)` every `report_every`
            iterations and at the end. They may change weights or data.
            Returning True stops the run.
        report_every: iterations between callbacks.
        jit_compile: "auto" tries XLA, then a graph, then eager execution, and
            warns once if it steps down. True demands XLA, and False skips it.
        verbose: show a progress bar. "auto" shows it in a terminal or notebook.
        bounds: `(variable, low, high)` for each variable that has limits. A limit
            is a number, an array that broadcasts, or None. The loss is never
            evaluated outside them, and a start outside is moved in.
        target_loss: stop at the first accepted point whose loss is at most this.
        fixed_loss: promise that the loss changes only through `args` and
            variables. A cached trace is then used without a check.

    Returns:
        A `Result` for this call.

    Example:

    >>> rate = tf.Variable(1.0, dtype="float64")
    >>> t = np.linspace(0, 1, 20)
    >>> loss = lambda t, y: tf.reduce_mean((tf.exp(-rate * t) - y) ** 2)
    >>> result = toe.minimize(loss, rate, args=(t, np.exp(-2.5 * t)))
    >>> result.status, round(float(rate), 4)
    ('converged', 2.5)
    """
    _checks.eager("`minimize`")
    _checks.function("loss_fn", loss_fn, "loss_fn(*args)")
    options = check_options(
        optimizer,
        max_iterations,
        report_every,
        jit_compile,
        verbose,
        bounds=bounds,
        target_loss=target_loss,
        fixed_loss=fixed_loss,
    )
    arguments = as_tuple(args)
    task = Task(
        collect(variables, "variables"),
        lambda layout: Objective(loss_fn, layout, arguments),
        function_reports(callbacks, options),
        layers=layers_in(variables),
    )
    return solve(task, options)


def function_reports(callbacks: Any, options: Options) -> Reports | None:
    """Check `callbacks`, and return the reports that call them."""
    functions = list(callbacks or ()) if not callable(callbacks) else [callbacks]
    for function in functions:
        _checks.function("callbacks", function, "fn(result_so_far)")

    def report(result: Result) -> bool:
        answers = [function(result) for function in functions]
        return any(answer is True or answer is np.True_ for answer in answers)

    return Reports(options.report_every, report) if functions else None
