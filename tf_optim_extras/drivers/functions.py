"""The drivers for a function: of a loss, and of residuals."""

import functools
from collections.abc import Callable, Sequence

from tf_optim_extras import _checks
from tf_optim_extras._types import Nest, Optimizer, Switch, UserFunction, VariableBounds
from tf_optim_extras.data import with_plain_columns
from tf_optim_extras.drivers.loop import solve
from tf_optim_extras.drivers.options import (
    check_options,
    function_reports,
    function_task,
)
from tf_optim_extras.drivers.resampling import Resampler
from tf_optim_extras.drivers.robust_scales import RobustScales
from tf_optim_extras.gauss_newton.optimizer import UnsavedLevenbergMarquardt
from tf_optim_extras.problem.arguments import as_tuple
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.problem.robust import Robust
from tf_optim_extras.result import Result
from tf_optim_extras.solver.protocol import Method


def minimize(
    loss_fn: UserFunction,
    variables: Nest,
    optimizer: Optimizer | Method | None = None,
    *,
    args: Sequence[Nest] = (),
    max_iterations: int | None = None,
    callbacks: Sequence[Callable[[Result], object]] = (),
    report_every: int = 100,
    jit_compile: Switch = "auto",
    verbose: Switch = "auto",
    bounds: VariableBounds | None = None,
    target_loss: float | None = None,
    fixed_loss: bool = False,
) -> Result:
    """Minimise a loss over any variables.

    A second call with the same Keras optimizer continues the run: it evaluates
    afresh at the current weights and `args`, and keeps the curvature. However a
    call ends, Ctrl-C included, the weights are at an accepted point.

    Args:
        loss_fn: `loss_fn(*args)` gives the scalar loss, or `(loss, {name: term})`
            to have further scalars recorded in the history.
        variables: a model, layer, `tf.Module` or variable, or a nest of them.
        optimizer: a quasi-Newton optimizer or a TFP solver. Or Rprop or one of Keras's
            optimizers, which makes one update per iteration. With `use_ema`, that
            ends at its moving average. The default is `LBFGS()`.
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
            warns once if it steps down. It spares a short run of a small problem
            the wait for XLA. True demands XLA, and False skips it.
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
        optimizer, max_iterations, report_every, verbose, target_loss
    )
    objective = functools.partial(Objective, loss_fn, args=as_tuple(args))
    task = function_task(objective, variables, options, jit_compile, bounds, fixed_loss)
    return solve(task, options, function_reports(callbacks, options))


def least_squares(
    residual_fn: UserFunction,
    variables: Nest,
    optimizer: Optimizer | Method | None = None,
    *,
    args: Sequence[Nest] = (),
    resample: Callable[[int], Sequence[Nest]] | None = None,
    robust: str | None = None,
    robust_scale: float | None = None,
    max_iterations: int | None = None,
    callbacks: Sequence[Callable[[Result], object]] = (),
    report_every: int = 100,
    jit_compile: Switch = "auto",
    verbose: Switch = "auto",
    bounds: VariableBounds | None = None,
    target_loss: float | None = None,
    fixed_loss: bool = False,
) -> Result:
    """Minimise the mean square of residuals, over any variables.

    For a network, pass the data in `args`. Where row i of the residuals depends only
    on row i of the data, the whole Jacobian then takes one pass for each residual
    in a row.

    Args:
        residual_fn: `residual_fn(*args)` gives a tensor of any shape, or a dict of
            them, called blocks. The loss is the sum of each block's mean square,
            and the history has each under the block's name. A list of tensors is
            pooled into one block, so that each residual counts once.
        variables: a model, layer, `tf.Module` or variable, or a nest of them.
        optimizer: the default is `LevenbergMarquardt()`. Pass your own to continue
            or save a run. Any optimizer of `minimize` works too, on the same loss.
        args: arguments for `residual_fn`, as for `minimize`. A pandas series arrives
            as a vector, and a frame as a dict of its columns.
        resample: `resample(iteration)` replaces `args` before each iteration, as with
            fresh collocation points. Iterations are numbered as in
            `optimizer.iterations`. Arrays of the same shapes need no new trace. New
            points are tested for `target_loss` before their step.
        robust: "huber", "soft_l1" or "cauchy", to count large residuals for less.
            Each r² becomes C²ρ(r²/C²), with the ρ of SciPy's `least_squares`.
        robust_scale: C, the size from which a residual counts as large. By default
            each block's follows the median of its absolute residuals.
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
    if optimizer is None:
        optimizer = UnsavedLevenbergMarquardt()
    options = check_options(
        optimizer, max_iterations, report_every, verbose, target_loss
    )
    loss = Robust.checked(robust, robust_scale)
    arguments = with_plain_columns(as_tuple(args))
    if resample is not None:
        resampler = Resampler(resample, optimizer)
        options, arguments = options._replace(resample=resampler), resampler.first
    objective = functools.partial(
        ResidualObjective, residual_fn, args=arguments, robust=loss
    )
    task = function_task(objective, variables, options, jit_compile, bounds, fixed_loss)
    if loss is not None and loss.scale is None:
        options = options._replace(adapt=RobustScales())
    return solve(task, options, function_reports(callbacks, options))
