"""The driver for residuals."""

from collections.abc import Callable, Sequence
from typing import Any

from tf_optim_extras import _checks
from tf_optim_extras.data import with_plain_columns
from tf_optim_extras.full_batch.minimize import function_reports
from tf_optim_extras.full_batch.objectives.arguments import as_tuple
from tf_optim_extras.full_batch.objectives.gauss_newton.residuals import (
    ROBUST,
    ResidualObjective,
)
from tf_optim_extras.full_batch.objectives.variables import collect, layers_in
from tf_optim_extras.full_batch.runners.levenberg_marquardt import runner
from tf_optim_extras.full_batch.runners.registry import check_options, solve
from tf_optim_extras.full_batch.runners.task import Task
from tf_optim_extras.result import Result


def least_squares(
    residual_fn: Callable[..., Any],
    variables: Any,
    optimizer: Any = None,
    *,
    args: Sequence[Any] = (),
    robust: str | None = None,
    robust_scale: float = 1.0,
    max_iterations: int | None = None,
    callbacks: Sequence[Callable[[Result], Any]] = (),
    report_every: int = 100,
    jit_compile: bool | str = "auto",
    verbose: bool | str = "auto",
    bounds: Sequence[tuple[Any, Any, Any]] | None = None,
    target_loss: float | None = None,
    fixed_loss: bool = False,
) -> Result:
    """Minimise the mean square of residuals, over any variables.

    For a network, pass the data in `args`. Where row i of the residuals depends only
    on row i of the data, the whole Jacobian then takes one pass.

    Args:
        residual_fn: `residual_fn(*args)` gives a tensor of any shape, or a dict of
            them, called blocks. The loss is the sum of each block's mean square,
            and the history has each under the block's name.
        variables: a model, layer, `tf.Module` or variable, or a nest of them.
        optimizer: the default is `LevenbergMarquardt()`. Pass your own to continue
            or save a run. Any optimizer of `minimize` works too, on the same loss.
        args: arguments for `residual_fn`, as for `minimize`. A pandas series arrives
            as a vector, and a frame as a dict of its columns.
        robust: "huber", "soft_l1" or "cauchy", to count large residuals for less.
            Each r² becomes C²ρ(r²/C²), with the ρ of SciPy's `least_squares`.
        robust_scale: C, the size from which a residual counts as large.
        max_iterations: this call's budget. The default is 1,000.
        callbacks: as for `minimize`.
        report_every: iterations between callbacks.
        jit_compile: as for `minimize`.
        verbose: as for `minimize`.
        bounds: as for `minimize`.
        target_loss: as for `minimize`.
        fixed_loss: as for `minimize`.

    Returns:
        A `Result` for this call.

    Example:

    >>> p = tf.Variable([1.0, 1.0], dtype="float64")
    >>> t = np.linspace(0, 1, 20)
    >>> misfit = lambda t, y: p[0] * tf.exp(-p[1] * t) - y
    >>> result = toe.least_squares(misfit, p, args=(t, 300 * np.exp(-2.5 * t)))
    >>> result.status, p.numpy().round(8).tolist()
    ('converged', [300.0, 2.5])
    """
    _checks.eager("`least_squares`")
    _checks.function("residual_fn", residual_fn, "residual_fn(*args)")
    options = check_options(
        runner.default_optimizer() if optimizer is None else optimizer,
        max_iterations,
        report_every,
        jit_compile,
        verbose,
        bounds=bounds,
        target_loss=target_loss,
        fixed_loss=fixed_loss,
    )
    if robust is not None:
        robust = _checks.choice("robust", robust, list(ROBUST))
    scale = _checks.real("robust_scale", robust_scale, above=0)
    arguments = with_plain_columns(as_tuple(args))
    task = Task(
        collect(variables, "variables"),
        lambda layout: ResidualObjective(residual_fn, layout, arguments, robust, scale),
        function_reports(callbacks, options),
        layers=layers_in(variables),
    )
    return solve(task, options)
