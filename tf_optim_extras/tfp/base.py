"""What `BFGSOptimizer` and `LBFGSOptimizer` have in common."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras.full_batch.objectives.arguments import as_tuple
from tf_optim_extras.full_batch.objectives.objective import Objective
from tf_optim_extras.full_batch.objectives.variables import collect, layers_in
from tf_optim_extras.full_batch.runners.driver import drive
from tf_optim_extras.full_batch.runners.registry import FAMILIES, Family
from tf_optim_extras.full_batch.runners.task import Options, Reports, Task
from tf_optim_extras.full_batch.tracing.problem import Problem
from tf_optim_extras.numerics.flatten import Layout
from tf_optim_extras.result import Result
from tf_optim_extras.tfp import options as tfp_options
from tf_optim_extras.tfp.iteration import SolverSpec
from tf_optim_extras.tfp.methods import Method
from tf_optim_extras.tfp.runner import TFPRunner
from tf_optim_extras.tfp.stitching import layout_of
from tf_optim_extras.tfp.traced import TracedRuns

#: The least budget for which "auto" uses XLA, which is about where it pays.
XLA_ITERATIONS = 1000

Model = TypeVar("Model")
Callback = TypeVar("Callback", bound=Callable[..., Any])


class TFPSolver:
    """A solver of TensorFlow Probability, run on a model's weights."""

    _kwargs_name: str  # Of the argument, and of the attribute that holds a copy.

    def __init__(
        self,
        max_iterations: int,
        tolerance: float,
        kwargs: Mapping[str, Any] | None,
        trace_function: bool | str,
        jit_compile: bool | str,
        verbose: bool | str,
    ) -> None:
        kwargs = {} if kwargs is None else kwargs
        self.max_iterations = _checks.integer("max_iterations", max_iterations)
        self.tolerance = _checks.real("tolerance", tolerance, at_least=0)
        options = tfp_options.resolve(self._kwargs_name, kwargs, self.tolerance)
        setattr(self, self._kwargs_name, dict(kwargs))
        if options["max_iterations"] is not None:
            self.max_iterations = options["max_iterations"]
        self.trace_function = _checks.switch("trace_function", trace_function)
        self.jit_compile = _checks.switch("jit_compile", jit_compile)
        self.verbose = _checks.switch("verbose", 1 if verbose == 2 else verbose)
        self._compilation(self.jit_compile, self.max_iterations)
        self._callbacks: list[Callable[..., Any]] = []
        self._result: Result | None = None
        self._traced: TracedRuns | None = None

    @property
    def result(self) -> Result | None:
        """The `Result` of the last run. It is None before one, and after an error."""
        _checks.eager("Reading `result`")
        traced = self._traced and self._traced.result(type(self).__name__)
        return traced or self._result

    def register_callback(self, fn: Callback) -> Callback:
        """Have `minimize` call `fn(model, info_dict=...)` after each iteration.

        Args:
            fn: gets the model at the accepted point, and a dict of eager tensors:
                `"iter"` (from 1), `"loss"`, and `"grad"` (one flat vector). It may
                assign to variables. Returning True stops the run.

        Returns:
            `fn`, so that this works as a decorator.

        Example:

        >>> solver = toe.LBFGSOptimizer(max_iterations=2, trace_function=False)
        >>> @solver.register_callback
        ... def show(model, info_dict):
        ...     print(int(info_dict["iter"]), info_dict["grad"].shape)
        >>> x = tf.Variable([1.0, 2.0])
        >>> _ = solver.minimize(lambda x: tf.reduce_sum(tf.cosh(x)), x)
        1 (2,)
        2 (2,)
        """
        _checks.function("fn", fn, "fn(model, info_dict=...)")
        try:
            inspect.signature(fn).bind(None, info_dict={})
        except TypeError as error:
            raise TypeError(
                f"`fn` will be called as `fn(model, info_dict=...)`, which it does not "
                f"accept ({error}). Define it as `def fn(model, info_dict)`."
            ) from None
        except ValueError:  # Some built-in functions have no signature.
            pass
        self._callbacks.append(fn)
        return fn

    def minimize(
        self, loss_func: Callable[..., Any], model: Model, *, args: Sequence[Any] = ()
    ) -> Model:
        """Minimise `loss_func(model, *args)`, and set `result`.

        Each call starts with fresh curvature. However it ends, the weights are
        finite and the loss is no higher than it was. Without callbacks it also
        works inside a `tf.function`.

        Args:
            loss_func: gives the scalar loss, or `(loss, {name: term})` to have
                further scalars recorded in the history.
            model: a built model, layer, `tf.Module` or variable, or a nest of them.
            args: further arguments for `loss_func`. New arrays of the same shape
                and new floats need no new trace.

        Returns:
            `model`, whose weights have been changed in place.

        Example:

        >>> solver = toe.LBFGSOptimizer(trace_function=False)
        >>> x = tf.Variable(0.0)
        >>> float(solver.minimize(lambda x, goal: (x - goal) ** 2, x, args=(3.0,)))
        3.0
        """
        run = self._minimize
        if not tf.executing_eagerly():  # Else warnings would point at this wrapper.
            run = tf.autograph.experimental.do_not_convert(run)
        run(loss_func, model, args)
        return model

    def _minimize(
        self, loss_func: Callable[..., Any], model: Any, args: Sequence[Any]
    ) -> None:
        _checks.function("loss_func", loss_func, "loss_func(model, *args)")
        arguments, variables = as_tuple(args), collect(model, "model")
        budget = _checks.integer("max_iterations", self.max_iterations)

        identity = loss_func, *tf.nest.flatten(model)

        def objective(layout: Layout) -> Objective:
            return Objective(
                lambda *a: loss_func(model, *a), layout, arguments, identity
            )

        task = Task(variables, objective, layers=layers_in(model))
        if not tf.executing_eagerly():
            self._trace(task, budget)
            return
        options = Options(self, budget, 1, self.jit_compile, self.verbose)
        runner, problem = self._prepare(task, options, bool(self._callbacks))
        reports = self._reports(model, runner, problem) if self._callbacks else None
        self._result = drive(runner, problem, options, reports)

    def _solve(self, task: Task, options: Options) -> Result:
        """Run for a full-batch driver, whose arguments prevail unless "auto"."""
        if self._callbacks:
            _checks.warn(
                "Callbacks from `register_callback` run only in the solver's own "
                "`minimize`. Here, pass functions as `callbacks`."
            )
        for name in ("jit_compile", "verbose"):
            if getattr(options, name) == "auto":
                options = options._replace(**{name: getattr(self, name)})
        runner, problem = self._prepare(task, options, task.reports is not None)
        self._result = drive(runner, problem, options, task.reports)
        return self._result

    def _method(self, layout: Layout, options: dict[str, Any]) -> Method:
        raise NotImplementedError

    def _spec(
        self, variables: list[Any], bounds: Any = None
    ) -> tuple[SolverSpec, dict[str, Any]]:
        name, layout = self._kwargs_name, Layout(variables)
        options = tfp_options.resolve(name, getattr(self, name), self.tolerance)
        options |= tfp_options.provisional(getattr(self, name), float(self.tolerance))
        if bounds or any(variable.constraint is not None for variable in variables):
            raise ValueError(
                f"{type(self).__name__} cannot honour bounds or a constraint on a "
                "variable. For bounds, use `tf_optim_extras.minimize` with `LBFGS`. "
                "For other constraints, use `IRpropMinus`."
            )
        tfp_options.check_size(options, layout.size)
        return SolverSpec(
            self._method(layout, options), options["stopping_condition"]
        ), options

    def _compilation(self, jit_compile: bool | str, budget: int) -> bool | str:
        """Return the `jit_compile` of a run's `Problem`."""
        if jit_compile is True and not self.trace_function:
            raise ValueError(
                "jit_compile=True needs tracing, but trace_function=False runs "
                "eagerly. Leave out one of the two."
            )
        if jit_compile == "auto" and not (
            self.trace_function and budget >= XLA_ITERATIONS
        ):
            return False
        return jit_compile

    def _prepare(
        self, task: Task, run: Options, watched: bool
    ) -> tuple[TFPRunner, Problem]:
        self._result = None
        if self._traced:
            self._traced.forget()
        spec, options = self._spec(task.variables, run.bounds)
        jit_compile = self._compilation(run.jit_compile, run.max_iterations)
        objective = task.objective(layout_of(task.variables, jit_compile is False))
        eager = task.eager or not self.trace_function
        problem = Problem(
            objective, jit_compile, eager, fixed_loss=run.fixed_loss, layers=task.layers
        )
        if self.trace_function is True and problem.trace.why_not_graph is not None:
            raise ValueError(
                "trace_function=True needs a loss that `tf.function` can trace. Pass "
                f"trace_function=False to run it eagerly. {problem.trace.why_not_graph}"
            )
        name, target = type(self).__name__, run.target_loss
        return TFPRunner(name, spec, options, problem, watched, target), problem

    def _reports(self, model: Any, runner: TFPRunner, problem: Problem) -> Reports:
        reported = 0

        def report(result: Result) -> bool:
            nonlocal reported
            if result.iterations == reported:
                return False
            reported, state = result.iterations, runner.state
            loss = tf.cast(state.value, state.point.dtype)
            info = {"iter": state.iterations, "loss": loss, "grad": state.gradient}
            answers = [fn(model, info_dict=dict(info)) for fn in self._callbacks]
            return any(answer is True or answer is np.True_ for answer in answers)

        def finish() -> None:
            # An eager check after every iteration would cost more than the run.
            concrete = problem.trace.concrete
            if (
                concrete is not None
                and reported
                and runner.verdict().status != "stalled"
            ):
                problem.refresh()
                if problem.trace.concrete is not concrete:
                    _checks.warn(
                        "The loss is random, or a callback changed a Python or NumPy "
                        "value in it, which the traced run did not see. Keep such a "
                        "value in a `tf.Variable`, or pass trace_function=False."
                    )

        return Reports(1, report, recheck=False, finish=finish)

    def _trace(self, task: Task, budget: int) -> None:
        if self._callbacks:
            _checks.eager("`minimize` with callbacks")
        spec, options = self._spec(task.variables)
        jit_compile = self.jit_compile is True
        stitch = not (jit_compile or _internals.in_xla())
        objective = task.objective(layout_of(task.variables, stitch))
        self._traced = self._traced or TracedRuns()
        self._traced.trace(spec, options, objective, budget, jit_compile)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_result": self.result, "_traced": None}

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(max_iterations={self.max_iterations}, "
            f"tolerance={self.tolerance})"
        )

    def __str__(self) -> str:
        # `model.compile` has no hook, but quotes this when it refuses the solver.
        return (
            f"{self!r}, which runs through its `minimize` method. For `model.compile`, "
            "use the Keras optimizer `tf_optim_extras.LBFGS()` or `BFGS()`."
        )


FAMILIES[TFPSolver] = Family(lambda task, run: run.optimizer._solve(task, run))
