"""An objective made ready to run: traced, checked, and in the best mode it allows."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.full_batch import traces
from tf_optim_extras.full_batch.arguments import Arguments
from tf_optim_extras.full_batch.objective import Objective
from tf_optim_extras.full_batch.sharing import Bound
from tf_optim_extras.numerics.engine import Evaluation
from tf_optim_extras.numerics.flatten import epsilon
from tf_optim_extras.numerics.tensors import nudged

Mode = Literal["xla", "graph", "eager"]


class Problem:
    """Runs loops around an objective.

    Creating one evaluates the loss eagerly, so the user's own exceptions come
    first, with their own tracebacks. The weights are left as they were.

    Args:
        objective: the loss.
        jit_compile: True demands XLA, False avoids it, and "auto" tries it.
        eager: run without tracing.
    """

    def __init__(
        self, objective: Objective, jit_compile: bool | str, eager: bool = False
    ) -> None:
        self.objective = objective
        #: Evaluations spent on checks, outside any loop.
        self.checks = 0
        self._demand_xla = jit_compile is True
        self._try_xla = bool(jit_compile) and objective.strategy is None
        objective.compile_replicas = self._demand_xla and objective.strategy is not None
        self._eager = eager or tf.config.functions_run_eagerly()
        self._has_run = False
        self.trace = traces.Trace() if self._eager else traces.cached(objective)
        self.refresh()
        if self.objective.layout.epsilon < epsilon(objective.facts.dtype):
            _checks.warn(
                f"The weights are more precise than the {objective.facts.dtype.name} "
                "loss, whose rounding will end the run early. For float64 throughout, "
                'call `keras.config.set_floatx("float64")` before you build and '
                "compile the model, and use float64 data."
            )

    @property
    def mode(self) -> Mode:
        """How loops run."""
        if self.trace.concrete is None:
            return "eager"
        fits = self._demand_xla or self.trace.why_not_xla is None
        return "xla" if self._try_xla and fits else "graph"

    def refresh(self) -> None:
        """Trace the loss if there is no trace yet, or if it has gone stale."""
        objective, trace = self.objective, self.trace
        start = objective.layout.read()
        try:
            if trace.concrete is None or not self._is_current(start):
                self._try_arguments(start)
                if not self._eager and trace.why_not_graph is None:
                    traces.record(objective, trace)
        finally:
            objective.layout.write(start)
        if trace.why_not_graph is not None and self._demand_xla:
            raise ValueError(
                "jit_compile=True needs a loss that `tf.function` can trace. Pass "
                f'jit_compile="auto" to run it eagerly. {trace.why_not_graph}'
            )
        self.evaluator = self._evaluator()

    def _arguments(self) -> Arguments:
        return Arguments(self.objective.args, self.objective.layout, self.trace.cast)

    def _eagerly(self, point: tf.Tensor) -> Evaluation:
        self.checks += 1
        sample = self.objective.sample(self._arguments().packed())
        return self.objective.evaluate(point, sample)

    def _try_arguments(self, point: tf.Tensor) -> None:
        """Evaluate with arrays as they are, or failing that in the weights' dtype."""
        self.trace.cast = False
        try:
            self._eagerly(point)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):
            plain = self._arguments().signature()
            self.trace.cast = True
            if self._arguments().signature() == plain:
                raise
            self._eagerly(point)

    def _is_current(self, start: tf.Tensor) -> bool:
        """Whether the trace still computes what the Python function does.

        They are compared away from the weights if possible: at zero, or at a
        minimum, a change in the data can vanish or drown in rounding.
        """
        objective, layout = self.objective, self.objective.layout
        args = self._arguments().packed()
        sample = Arguments(objective.sample(args), layout, cast=False).tensors
        for point in (nudged(start), start):
            try:
                fresh = self._eagerly(point)
            except Exception:  # Outside the loss's domain. A real error comes again.
                continue
            # Given a tensor, a NumPy ufunc can crash the process on Ctrl-C.
            value, gradient = fresh.value.numpy(), fresh.gradient.numpy()
            if np.isfinite(value) and np.isfinite(gradient).all():
                self.checks += 1
                precision = max(layout.epsilon, epsilon(objective.facts.dtype))
                with contextlib.suppress(tf.errors.OpError):
                    traced = Evaluation(*self.trace.concrete(point, sample))
                    return _same(fresh, traced, 256 * precision)
        return False

    def _evaluator(self) -> Bound:
        objective, trace, arguments = self.objective, self.trace, self._arguments()
        bound = trace.bound_for_xla if self.mode == "xla" else trace.bound
        if bound is None:
            args = arguments.packed()
            return Bound(lambda at, _: objective.evaluate(at[0], args), [])
        fed = arguments.tensors
        if objective.strategy is None:
            fed = tf.nest.flatten(fed, expand_composites=True)
        return Bound(bound.function, [*fed, *bound.inputs])

    def bind(self, function: Callable[..., Any], *specs: tf.TensorSpec) -> Bound:
        """Prepare another function of tensors, returning a list, for use in loops."""
        if self.mode == "eager":
            return Bound(lambda arguments, _: function(*arguments), [])
        traced = tf.function(lambda *a: function(*a[:-1]), autograph=False)
        return traces.bind(traced.get_concrete_function(*specs, []), self.objective)

    def run(self, loop: Callable[..., Any], fixed: Sequence[Any], *args: Any) -> Any:
        """Return `loop(*fixed, *args)`, compiled once for each `loop` and `fixed`.

        `args` are tensors and variables, whose shapes `fixed` must determine.
        """
        trace = self.trace
        try:
            result = self._run(loop, tuple(fixed), args)
        except tf.errors.OpError as error:
            if self.mode != "xla" or self._demand_xla or self._has_run:
                raise
            trace.why_not_xla = f"XLA cannot compile it ({_headline(error.message)})"
            result = self._run(loop, tuple(fixed), args)
        self._has_run = True
        if not trace.announced:
            if trace.why_not_graph is not None:
                trace.announced = True
                _checks.warn(
                    "The loss runs eagerly, which is slow, because `tf.function` "
                    f"cannot trace it ({_headline(trace.why_not_graph)})."
                )
            elif self._try_xla and self.mode == "graph":
                trace.announced = True
                _checks.warn(
                    f"The loss runs as a plain graph, because {trace.why_not_xla}. "
                    "Pass jit_compile=False to ask for that."
                )
        return result

    def _run(
        self, loop: Any, fixed: tuple[Hashable, ...], args: tuple[Any, ...]
    ) -> Any:
        if self.mode == "eager":
            return loop(*fixed, *args)
        return _program(loop, fixed, self.mode == "xla")(*args)


@functools.lru_cache(maxsize=64)
def _program(loop: Any, fixed: tuple[Hashable, ...], jit_compile: bool) -> Any:
    # A partial has no code object, by which TensorFlow would count the traces
    # of different programs as retraces of one.
    return tf.function(
        functools.partial(loop, *fixed), jit_compile=jit_compile, autograph=False
    )


def _same(fresh: Evaluation, traced: Evaluation, tolerance: float) -> bool:
    value, gradient, terms = (np.asarray(part) for part in fresh[1:])
    return bool(
        abs(value - traced.value.numpy()) <= tolerance * abs(value)
        and abs(gradient - traced.gradient.numpy()).max()
        <= tolerance * abs(gradient).max()
        and terms.shape == traced.terms.shape
        and np.allclose(terms, traced.terms, tolerance**0.5, 0, equal_nan=True)
    )


def _headline(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    causes = [line for line in lines if "unsupported" in line.lower()]
    return (causes or lines or ["no reason given"])[0][:300]
