"""What `BFGSOptimizer` and `LBFGSOptimizer` have in common."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, _internals
from tf_optim_extras._types import Nest, Switch, UserFunction
from tf_optim_extras.drivers.loop import Options, Reports, drive
from tf_optim_extras.problem.arguments import as_tuple
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.result import Result
from tf_optim_extras.solver.protocol import Run, StateVariables, Task
from tf_optim_extras.tfp import options as tfp_options
from tf_optim_extras.tfp.methods import Algorithm
from tf_optim_extras.tfp.options import Keywords
from tf_optim_extras.tfp.steps import TFPSteps
from tf_optim_extras.tfp.stitching import layout_of
from tf_optim_extras.tfp.traced import TracedRuns
from tf_optim_extras.variables import Layout, collect, layers_in

#: The least budget for which "auto" uses XLA, which is about where it pays.
XLA_ITERATIONS = 1000

Model = TypeVar("Model")
Callback = TypeVar("Callback", bound=Callable[..., object])


class TFPSolver:
    """A solver of TensorFlow Probability, run on a model's weights."""

    _kwargs_name: str  # Of the argument, and of the attribute that holds a copy.

    def __init__(
        self,
        max_iterations: int,
        tolerance: float | None,
        kwargs: Mapping[str, object] | None,
        trace_function: Switch,
        jit_compile: Switch,
        verbose: Switch,
    ) -> None:
        kwargs = {} if kwargs is None else kwargs
        self.max_iterations = _checks.integer("max_iterations", max_iterations)
        if tolerance is not None:
            tolerance = _checks.real("tolerance", tolerance, at_least=0)
        self.tolerance = tolerance
        options = tfp_options.resolve(self._kwargs_name, kwargs, self.tolerance)
        setattr(self, self._kwargs_name, dict(kwargs))
        if options["max_iterations"] is not None:
            self.max_iterations = options["max_iterations"]
        self.trace_function = _checks.switch("trace_function", trace_function)
        self.jit_compile = _checks.switch("jit_compile", jit_compile)
        self.verbose = _checks.switch("verbose", 1 if verbose == 2 else verbose)
        self._compilation(self.jit_compile, self.max_iterations)
        self._callbacks: list[Callable[..., object]] = []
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

        That leaves the iterates as they are. It costs each iteration one evaluation,
        and some milliseconds to see whether the loss has changed.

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
        self, loss_func: UserFunction, model: Model, *, args: Sequence[Nest] = ()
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
        self, loss_func: UserFunction, model: Nest, args: Sequence[Nest]
    ) -> None:
        _checks.function("loss_func", loss_func, "loss_func(model, *args)")
        arguments, variables = as_tuple(args), collect(model, "model")
        budget = _checks.integer("max_iterations", self.max_iterations)

        identity = loss_func, *tf.nest.flatten(model)

        def objective(layout: Layout) -> Objective:
            return Objective(
                lambda *a: loss_func(model, *a), layout, arguments, identity
            )

        task = Task(variables, objective, budget, "auto", layers=layers_in(model))
        if not tf.executing_eagerly():
            self._trace(task)
            return
        run = self._start(task)
        reports = self._reports(model, run) if self._callbacks else None
        drive(run, Options(self, budget, 1, self.verbose), reports)

    def start_run(self, task: Task) -> Run:
        """For the drivers: get ready to solve `task`, whose arguments prevail."""
        if self._callbacks:
            _checks.warn(
                "Callbacks from `register_callback` run only in the solver's own "
                "`minimize`. Here, pass functions as `callbacks`."
            )
        return self._start(task)

    def _method(self, layout: Layout, options: Keywords) -> Algorithm:
        raise NotImplementedError

    def _checked(self, task: Task) -> tuple[Algorithm, Keywords]:
        name, layout = self._kwargs_name, Layout(task.variables)
        options = tfp_options.resolve(name, getattr(self, name), self.tolerance)
        options |= tfp_options.provisional(getattr(self, name), self.tolerance)
        if task.bounds or any(v.constraint is not None for v in task.variables):
            raise ValueError(
                f"{type(self).__name__} cannot honour bounds or a constraint on a "
                "variable. For bounds, use `tf_optim_extras.minimize` with `LBFGS`. "
                "For other constraints, use `IRpropMinus`."
            )
        tfp_options.check_size(options, layout.size)
        return self._method(layout, options), options

    def _compilation(self, jit_compile: Switch, budget: int) -> Switch:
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

    def _start(self, task: Task) -> Run:
        self._result = None
        if self._traced:
            self._traced.forget()
        method, options = self._checked(task)
        wanted = self.jit_compile if task.jit_compile == "auto" else task.jit_compile
        task = task._replace(
            jit_compile=self._compilation(wanted, task.max_iterations),
            eager=task.eager or not self.trace_function,
        )
        layout = layout_of(task.variables, stitch=task.jit_compile is False)
        with task.posed(layout) as problem:
            if self.trace_function is True and problem.trace.why_not_graph is not None:
                raise ValueError(
                    "trace_function=True needs a loss that `tf.function` can trace. "
                    "Pass trace_function=False to run it eagerly. "
                    f"{problem.trace.why_not_graph}"
                )
            settings = tfp_options.settings(options, problem.epsilon)
            solver = TFPSteps(method, settings, options["stopping_condition"])
            state = tfp_options.first_state(options, solver, layout.read())
            return Run(
                type(self).__name__,
                problem,
                StateVariables.of(state, layout),
                lambda: (solver, problem.loss),
                close=functools.partial(setattr, self, "_result"),
            )

    def _reports(self, model: Nest, run: Run) -> Reports:
        reported = 0

        def report(result: Result) -> bool:
            nonlocal reported
            if result.iterations == reported:
                return False
            reported, state = result.iterations, run.store.read()
            loss = tf.cast(state.value, state.point.dtype)
            info = {"iter": state.iterations, "loss": loss, "grad": state.gradient}
            answers = [fn(model, info_dict=dict(info)) for fn in self._callbacks]
            return any(answer is True or answer is np.True_ for answer in answers)

        return Reports(1, report)

    def _trace(self, task: Task) -> None:
        if self._callbacks:
            _checks.eager("`minimize` with callbacks")
        method, options = self._checked(task)
        jit_compile = self.jit_compile is True
        stitch = not (jit_compile or _internals.in_xla())
        objective = task.objective(layout_of(task.variables, stitch))
        self._traced = self._traced or TracedRuns()
        self._traced.trace(method, options, objective, task.max_iterations, jit_compile)

    def __getstate__(self) -> dict[str, object]:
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
