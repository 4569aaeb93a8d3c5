"""TensorFlow Probability's BFGS and L-BFGS, for Keras models."""

from collections.abc import Mapping

from tf_optim_extras import _checks
from tf_optim_extras._types import Switch
from tf_optim_extras.tfp.base import TFPSolver
from tf_optim_extras.tfp.methods import TFPBFGS, TFPLBFGS, Algorithm
from tf_optim_extras.tfp.options import Keywords
from tf_optim_extras.variables import Layout


class BFGSOptimizer(TFPSolver):
    """Runs `tfp.optimizer.bfgs_minimize` on a model's trainable weights.

    Call its `minimize`, or pass it to `minimize` or `fit_full_batch`. It is not
    a Keras optimizer: `BFGS` is one, is faster, and can be saved and resumed.

    Args:
        max_iterations: the budget of each run.
        tolerance: the default for TFP's `tolerance` (on the largest gradient
            entry), `x_tolerance` and `f_relative_tolerance`. At 1e-8 or below, the
            last two end a run only if a restart with rescaled unknowns confirms it.
            With None, a run ends at a minimum whatever the units.
        bfgs_kwargs: TFP's keyword arguments, as for `LBFGSOptimizer` but without
            `num_correction_pairs`. It also takes `scale_initial_inverse_hessian`,
            `validate_args` and `initial_inverse_hessian_estimate`, whose rows follow
            the order of the trainable variables, each row-major.
        trace_function: "auto" traces the run, or warns and runs eagerly if the
            loss cannot be traced. True demands a trace, and False runs eagerly.
        jit_compile: "auto" tries XLA if the budget is at least 1,000
            iterations. True demands XLA, and False skips it.
        verbose: show a progress bar. "auto" shows it in a terminal or notebook.
        max_matrix_bytes: refuse a larger inverse Hessian. The default allows
            16,384 float64 parameters. TFP's update needs several such matrices.

    Example:

    >>> x = tf.Variable([1.0, 2.0], dtype="float64")
    >>> solver = toe.BFGSOptimizer(trace_function=False)
    >>> x = solver.minimize(lambda x: tf.reduce_sum(tf.cosh(x)), x)
    >>> solver.result.status, round(solver.result.loss, 6)
    ('converged', 2.0)
    """

    _kwargs_name = "bfgs_kwargs"
    bfgs_kwargs: Keywords

    def __init__(
        self,
        max_iterations: int = 50,
        tolerance: float | None = None,
        bfgs_kwargs: Mapping[str, object] | None = None,
        trace_function: Switch = "auto",
        *,
        jit_compile: Switch = "auto",
        verbose: Switch = "auto",
        max_matrix_bytes: int = 2**31,
    ) -> None:
        super().__init__(
            max_iterations, tolerance, bfgs_kwargs, trace_function, jit_compile, verbose
        )
        self.max_matrix_bytes = _checks.integer(
            "max_matrix_bytes", max_matrix_bytes, at_least=1
        )

    def _method(self, layout: Layout, options: Keywords) -> Algorithm:
        size, dtype = layout.size, layout.dtype
        _checks.matrix_size(size, dtype, self.max_matrix_bytes, "LBFGSOptimizer")
        return TFPBFGS(size, dtype)


class LBFGSOptimizer(TFPSolver):
    """Runs `tfp.optimizer.lbfgs_minimize` on a model's trainable weights.

    Call its `minimize`, or pass it to `minimize` or `fit_full_batch`. It is not
    a Keras optimizer: `LBFGS` is one, is faster, and can be saved and resumed.

    Args:
        max_iterations: the budget of each run.
        tolerance: the default for TFP's `tolerance` (on the largest gradient
            entry), `x_tolerance` and `f_relative_tolerance`. At 1e-8 or below, the
            last two end a run only if a restart with rescaled unknowns confirms it.
            With None, a run ends at a minimum whatever the units.
        lbfgs_kwargs: TFP's keyword arguments, which override the two above. They are
            those tolerances, `f_absolute_tolerance` (0), `max_iterations`,
            `max_line_search_iterations` (50), `num_correction_pairs` (10), and
            `stopping_condition`. That is traced as `fn(converged, failed)`, and ends
            the run as "stopped". `parallel_iterations` and `name` have no effect.
            Tolerances on the position and the loss count only above rounding level,
            and after a search that succeeded.
        trace_function: "auto" traces the run, or warns and runs eagerly if the
            loss cannot be traced. True demands a trace, and False runs eagerly.
        jit_compile: "auto" tries XLA if the budget is at least 1,000
            iterations. True demands XLA, and False skips it.
        verbose: show a progress bar. "auto" shows it in a terminal or notebook.

    Example:

    >>> x = np.linspace(-1, 1, 20, dtype="float32")[:, None]
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> def loss(model, x, y):
    ...     return tf.reduce_mean((model(x) - y) ** 2)
    >>> solver = toe.LBFGSOptimizer(tolerance=1e-5, trace_function=False)
    >>> model = solver.minimize(loss, model, args=(x, 3 * x + 1))
    >>> solver.result.status, [round(w.item(), 3) for w in model.get_weights()]
    ('converged', [3.0, 1.0])
    """

    _kwargs_name = "lbfgs_kwargs"
    lbfgs_kwargs: Keywords

    def __init__(
        self,
        max_iterations: int = 50,
        tolerance: float | None = None,
        lbfgs_kwargs: Mapping[str, object] | None = None,
        trace_function: Switch = "auto",
        *,
        jit_compile: Switch = "auto",
        verbose: Switch = "auto",
    ) -> None:
        super().__init__(
            max_iterations,
            tolerance,
            lbfgs_kwargs,
            trace_function,
            jit_compile,
            verbose,
        )

    def _method(self, layout: Layout, options: Keywords) -> Algorithm:
        return TFPLBFGS(layout.size, layout.dtype, options["num_correction_pairs"])
