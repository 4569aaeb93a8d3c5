"""An objective made ready to run: traced, checked, and in the best mode it allows."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras.activations import plain_tanh
from tf_optim_extras.full_batch.objectives.arguments import Arguments
from tf_optim_extras.full_batch.objectives.objective import Facts, Objective
from tf_optim_extras.full_batch.tracing import (
    loops,
    recording,
    sharing,
    traces,
    trial_points,
)
from tf_optim_extras.full_batch.tracing.sharing import Closure
from tf_optim_extras.full_batch.tracing.traces import Trace
from tf_optim_extras.numerics.flatten import epsilon
from tf_optim_extras.numerics.tensors import Evaluation

Mode = Literal["xla", "graph", "eager"]

# What running a trace has shown. Each entry dies with its trace.
_uncompilable: WeakKeyDictionary[Trace, str] = WeakKeyDictionary()
_announced: WeakSet[Trace] = WeakSet()
_derived: WeakKeyDictionary[Trace, dict[Any, Closure]] = WeakKeyDictionary()
_own_programs: WeakKeyDictionary[Trace, Any] = WeakKeyDictionary()
_program = loops.cache()


class Problem:
    """Runs loops around an objective.

    Args:
        objective: the loss.
        jit_compile: True demands XLA, False avoids it, and "auto" tries it.
        eager: run without tracing.
        fixed_loss: use a cached trace without checking that it is current.
        layers: the Keras layers that are known to take part in the loss.
    """

    trace: Trace
    #: Gives the parts of an `Evaluation` at the point `arguments[0]`.
    evaluator: Closure

    def __init__(
        self,
        objective: Objective,
        jit_compile: bool | str,
        eager: bool = False,
        *,
        fixed_loss: bool = False,
        layers: Sequence[Any] = (),
    ) -> None:
        self.objective, self._layers = objective, layers
        #: Evaluations spent on checks, outside any loop.
        self.checks = 0
        self._demand_xla = jit_compile is True
        wanted = devices.suits_xla(layers) if jit_compile == "auto" else jit_compile
        self._try_xla = wanted and objective.strategy is None
        #: Whether each replica's share is to be compiled by XLA.
        self.compile_replicas = self._demand_xla and objective.strategy is not None
        self._eager = eager or tf.config.functions_run_eagerly()
        self._fixed_loss = fixed_loss
        self._has_run = False
        self._named: set[int] = set()  # Variables said to have no gradient.
        self.refresh()
        if objective.layout.epsilon < epsilon(self.facts.dtype):
            _checks.warn(
                f"The weights are more precise than the {self.facts.dtype.name} "
                "loss, whose rounding will end the run early. For float64 throughout, "
                'call `keras.config.set_floatx("float64")` before you build and '
                "compile the model, and use float64 data."
            )
        #: Whether TensorFloat-32 rounds products in the loss.
        self.tf32 = self.trace.has_float32_products and devices.uses_tf32()
        if self.tf32:
            devices.warn_of_tf32()

    @property
    def facts(self) -> Facts:
        """What evaluating the loss has shown about it."""
        return self.trace.facts

    @property
    def mode(self) -> Mode:
        """How loops run."""
        if self.trace.concrete is None:
            return "eager"
        fits = self._demand_xla or self._why_not_xla is None
        return "xla" if self._try_xla and fits else "graph"

    @property
    def _why_not_xla(self) -> str | None:
        return _uncompilable.get(self.trace, self.trace.why_not_xla)

    @property
    def may_be_stale(self) -> bool:
        """Whether the user's code could have given `refresh` anything to do."""
        fixed = self._fixed_loss and self._arguments.are_current()
        # A variable may hold the indices, and a fixed loss lets variables change.
        return not fixed or self._hides_bad_indices

    @property
    def _hides_bad_indices(self) -> bool:
        return self.trace.has_indices and self.mode == "xla"

    def keep(self) -> None:
        """Keep the trace, but renew `evaluator`, by which runners notice a refresh."""
        self.evaluator = Closure(*self.evaluator)

    def refresh(self) -> None:
        """Trace the loss if there is no trace yet, or if it has gone stale."""
        objective = self.objective
        given = Arguments(objective.args, objective.layout, cast=False)
        with plain_tanh(self._layers):
            trace, spent = traces.current(
                objective, given, self.compile_replicas, self._eager, self._fixed_loss
            )
        self.trace, self.checks = trace, self.checks + spent
        if trace.has_float16 and objective.loss_scale is None:
            self.objective = objective.with_loss_scale()
            self.refresh()
            return
        if trace.why_not_graph is not None and self._demand_xla:
            raise ValueError(
                "jit_compile=True needs a loss that `tf.function` can trace. Pass "
                f'jit_compile="auto" to run it eagerly. {trace.why_not_graph}'
            )
        self._arguments = given.with_cast(trace.cast)
        self.evaluator = self._fed(
            trace.closure_for_xla if self.mode == "xla" else trace.closure,
            lambda _, point, args: objective.evaluate(point, args)[0],
        )
        if self.mode != "xla" and objective.strategy is None:
            self.evaluator = trial_points.guarded(self.evaluator, trace, objective)
        if self._hides_bad_indices and not spent:
            self._try_indices()
        self._name_unused_variables()

    def _try_indices(self) -> None:
        """Evaluate once outside XLA, where an index out of range is an error."""
        self.trace.concrete(self.objective.layout.read(), self._arguments.tensors)
        self.checks += 1

    def _name_unused_variables(self) -> None:
        unused = {i for i, used in enumerate(self.facts.connected) if not used}
        new, self._named = sorted(unused - self._named), unused
        if new:
            given = self.objective.layout.given
            names = ", ".join(_checks.describe_variable(given[i]) for i in new)
            _checks.warn(
                f"The loss has no gradient with respect to {names}, which training "
                "therefore cannot change. Compute whatever depends on a variable "
                "inside the loss, with TensorFlow or Keras ops, or do not pass it."
            )

    def derive(self, function: Callable[..., Any], *specs: tf.TensorSpec) -> Closure:
        """Prepare `function(objective, *tensors, args)`, giving a list, for loops.

        Its trace is cached under `function` for as long as the loss's is current,
        so `function` must not hold the user's objects. Ask again after `refresh`.
        """
        if self.mode == "eager":
            return self._fed(None, function)
        known, xla = _derived.setdefault(self.trace, {}), self.mode == "xla"
        key = function, specs, xla
        if key not in known:
            with plain_tanh(self._layers):
                traced = recording.traced(
                    function, self.objective, specs, self.trace.cast, xla
                )
            known[key] = traces.bind(traced, self.objective)
        return self._fed(known[key], function)

    def _fed(self, closure: Closure | None, eagerly: Callable[..., Any]) -> Closure:
        """Give a traced function this call's `args`, or stand in for one eagerly."""
        objective, arguments = self.objective, self._arguments
        if closure is None:
            args, layers = arguments.packed(), self._layers

            def call(at: Sequence[tf.Tensor], _: Sequence[Any]) -> Any:
                with plain_tanh(layers):
                    return eagerly(objective, *at, args)

            return Closure(call, [])
        fed = arguments.tensors
        if objective.strategy is None:
            fed = tf.nest.flatten(fed, expand_composites=True)
        return Closure(closure.function, [*fed, *closure.inputs])

    def bind(self, function: Callable[..., Any], *specs: tf.TensorSpec) -> Closure:
        """Prepare another function of tensors, returning a list, for use in loops."""
        if self.mode == "eager":
            return Closure(lambda arguments, _: function(*arguments), [])
        traced = tf.function(lambda *a: function(*a[:-1]), autograph=False)
        return traces.bind(traced.get_concrete_function(*specs, []), self.objective)

    def evaluate(self, point: tf.Tensor) -> Evaluation:
        """Evaluate once, outside any loop. The weights are left at `point`."""
        function, inputs = self.evaluator
        return Evaluation(*self.run(_once, (function,), point, inputs))

    def through(self, transform: Callable[[tf.Tensor], tf.Tensor]) -> "Problem":
        """Return the problem of minimising f(transform(z)), until the next refresh."""
        function, inputs = self.evaluator

        def evaluate(point: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                tape.watch(point)
                inner = transform(point)
            found = Evaluation(*function([inner], inputs))
            slope = tf.ensure_shape(found.gradient, point.shape)
            gradient = tape.gradient(inner, point, slope)
            return list(found._replace(point=tf.identity(point), gradient=gradient))

        layout, other = self.objective.layout, copy.copy(self)
        spec = tf.TensorSpec([layout.size], layout.dtype)
        other.evaluator = self.bind(evaluate, spec)
        return other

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
            _uncompilable[trace] = f"XLA cannot compile it ({_headline(error.message)})"
            result = self._run(loop, tuple(fixed), args)
        self._has_run = True
        if trace not in _announced:
            if trace.why_not_graph is not None:
                _announced.add(trace)
                _checks.warn(
                    "The loss runs eagerly, which is slow, because `tf.function` "
                    f"cannot trace it ({_headline(trace.why_not_graph)})."
                )
            elif self._try_xla and self.mode == "graph":
                _announced.add(trace)
                _checks.warn(
                    f"The loss runs as a plain graph, because {self._why_not_xla}. "
                    "Pass jit_compile=False to ask for that."
                )
        return result

    def _run(
        self, loop: Any, fixed: tuple[Hashable, ...], args: tuple[Any, ...]
    ) -> Any:
        if self.mode == "eager":
            return loop(*fixed, *args)
        programs = _program
        if not sharing.is_shared(self.evaluator):
            # Its loops hold the user's data, so they die with the trace.
            programs = _own_programs.setdefault(self.trace, loops.cache())
        program = programs(loop, fixed, self.mode == "xla")
        if self.objective.strategy is not None:
            return program.function(*args)
        with devices.beside(self.objective.layout.variables[0]):
            return program.call_directly(args)


def _once(function: Callable[..., Any], point: tf.Tensor, inputs: Any) -> Any:
    return function([point], inputs)


def _headline(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    causes = [line for line in lines if "unsupported" in line.lower()]
    return (causes or lines or ["no reason given"])[0][:300]
