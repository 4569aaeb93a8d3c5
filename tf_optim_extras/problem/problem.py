"""An objective made ready to run: traced, checked, and in the best mode it allows."""

import copy
import functools
import math
import re
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras._types import Args, Concrete, Nest, Switch
from tf_optim_extras.operations import on_host, scalar
from tf_optim_extras.problem import gradients, mistakes, programs, traces
from tf_optim_extras.problem.activations import plain_tanh
from tf_optim_extras.problem.arguments import Arguments
from tf_optim_extras.problem.bounds import Box, clipped
from tf_optim_extras.problem.differences import MOST_UNKNOWNS
from tf_optim_extras.problem.objective import LossInfo, Objective
from tf_optim_extras.problem.programs import Closure, Kernel, Program
from tf_optim_extras.problem.traces import Trace
from tf_optim_extras.tensors import Evaluation, epsilon, nudged

Mode = Literal["xla", "graph", "eager"]
_TFP = "tensorflow_probability"


class Loss(NamedTuple):
    """A problem as a solver's `step` sees it: a function of x and of its inputs."""

    closure: Closure
    terms: int  # How many named terms it records.
    box: Box | None
    epsilon: float  # Of the least precise of the loss and the variables.

    def evaluate(self, point: tf.Tensor) -> Evaluation:
        """Return the value and the gradient. The weights are left at `point`."""
        if on_host(point):
            return Evaluation(*self.closure(point))
        shapes = point.shape, (), point.shape, (self.terms,)
        return Evaluation(*map(tf.ensure_shape, self.closure(point), shapes))


class Problem:
    """Runs programs around an objective.

    Args:
        objective: the loss.
        jit_compile: True demands XLA, False avoids it, and "auto" tries it.
        eager: run without tracing.
        box: the bounds, within which the weights must be.
        fixed_loss: use a cached trace without checking that it is current.
        layers: the Keras layers that are known to take part in the loss.
    """

    trace: Trace
    loss: Loss

    def __init__(
        self,
        objective: Objective,
        jit_compile: Switch,
        eager: bool = False,
        *,
        box: Box | None = None,
        fixed_loss: bool = False,
        layers: Sequence[keras.Layer] = (),
    ) -> None:
        self.objective, self.layout, self.box = objective, objective.layout, box
        #: Evaluations spent on checks, which no solver has counted.
        self.checks = 0
        self._layers, self._fixed_loss = layers, fixed_loss
        self._demand_xla = jit_compile is True
        wanted = devices.suits_xla(layers) if jit_compile == "auto" else jit_compile
        self._try_xla = wanted and objective.strategy is None
        self._eager = eager or tf.config.functions_run_eagerly()
        self._named: set[int] = set()  # Variables said to have no gradient.
        #: Whether the function hides its derivatives, so that all are differences.
        self.is_opaque = False
        #: Whether `evaluate` has had to take a finite difference.
        self.has_differenced = False
        self._is_relayed = False
        #: Whether it is past its own checks, after which a method may yet refuse it.
        self._is_posed = False
        self._trace_anew()
        if self.trace.may_be_cut or not any(self.info.connected):
            self._look_for_hidden_derivatives()
        self._take_up()
        self._is_posed = True
        if self.layout.epsilon < epsilon(self.info.dtype):
            _checks.warn(
                f"The weights are more precise than the {self.info.dtype.name} "
                "loss, whose rounding will end the run early. For float64 throughout, "
                'call `keras.config.set_floatx("float64")` before you build and '
                "compile the model, and use float64 data."
            )
        #: Whether TensorFloat-32 rounds products in the loss.
        self.tf32 = self.trace.has_float32_products and devices.uses_tf32()
        if self.tf32:
            devices.warn_of_tf32()

    @property
    def info(self) -> LossInfo:
        """What evaluating the loss has shown about it."""
        info = self.trace.info
        if self.is_opaque:
            return info._replace(connected=(True,) * len(info.connected))
        return info

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the least precise of the loss and the variables."""
        return self._automatic.epsilon

    @property
    def mode(self) -> Mode:
        """How programs run. One that XLA cannot compile steps down by itself."""
        if self.trace.concrete is None:
            return "eager"
        fits = self._demand_xla or self.trace.why_not_xla is None
        return "xla" if self._try_xla and fits else "graph"

    @property
    def is_small(self) -> bool:
        """Whether compiling would take longer than most runs on it.

        Its evaluations and derivatives are then plain graphs, unless XLA is demanded.
        """
        is_free = self.objective.strategy is None and not self._demand_xla
        return is_free and self.layout.size <= traces.MOST_SMALL and self.trace.is_light

    @property
    def _evaluates_in_xla(self) -> bool:
        return self.mode == "xla" and not self.is_small

    @property
    def steps_eagerly(self) -> bool:
        """Whether `loss` can be called only eagerly."""
        return self._is_relayed or self.mode == "eager"

    @property
    def may_be_stale(self) -> bool:
        """Whether the user's code could have given `refresh` anything to do."""
        fixed = self._fixed_loss and self.arguments.are_current()
        # A variable may hold the indices, and a fixed loss lets variables change.
        return not fixed or self._hides_bad_indices

    @property
    def _hides_bad_indices(self) -> bool:
        return self.trace.has_indices and self.mode == "xla"

    def refresh(self) -> None:
        """Trace the loss if there is no trace yet, or if it has gone stale.

        Functions and programs from before are outdated then.
        """
        self._trace_anew()
        self._take_up()

    def feed(self, args: Args) -> None:
        """Do the same with new arguments, trusting that nothing else has changed."""
        self.objective = copy.copy(self.objective)
        self.objective.args = args
        self._trace_anew(trusting=True)
        self._take_up()

    def for_part(self, objective: Objective) -> "Problem":
        """Return the problem of the same function on a part of the data.

        Its traces hold for as long as this one's does.
        """
        part = copy.copy(self)
        part.objective = copy.copy(objective)
        part.objective.identity += (self.trace.concrete,)
        part.feed(objective.args)
        return part

    def _trace_anew(self, trusting: bool = False) -> None:
        objective, layout = self.objective, self.layout
        given = Arguments(objective.args, layout)
        # A loop over replicas cannot be compiled by XLA, but each one's share can.
        compile_replicas = self._demand_xla and objective.strategy is not None
        with plain_tanh(self._layers):
            wishes = (
                compile_replicas,
                self._eager,
                trusting or self._fixed_loss,
                self.box,
            )
            trace, spent = traces.current(objective, given, traces.Wishes(*wishes))
        self.trace, self.checks = trace, self.checks + spent
        if trace.has_float16 and objective.loss_scale is None:
            self.objective = objective.with_loss_scale()
            self._trace_anew(trusting)
            return
        if trace.why_not_graph is not None and self._demand_xla:
            raise ValueError(
                "jit_compile=True needs a loss that `tf.function` can trace. Pass "
                f'jit_compile="auto" to run it eagerly. {trace.why_not_graph}'
            )
        self.arguments = given.in_form(trace.form)
        with plain_tanh(self._layers):
            traces.refuse_rounding(objective, self.arguments, trace)
        closure = self._loss_closure(in_xla=self.mode == "xla", general=False)
        precision = max(layout.epsilon, epsilon(trace.info.dtype))
        self._automatic = Loss(closure, len(trace.info.term_names), self.box, precision)
        self._evaluate: Callable[[tf.Tensor], list[tf.Tensor]] | None = None
        if trace.concrete is not None and self._hides_bad_indices and not spent:
            # Outside XLA, an index that is out of range is an error.
            trace.concrete(layout.read(), self.arguments.tensors)
            self.checks += 1

    def _loss_closure(self, in_xla: bool, general: bool) -> Closure:
        trace = self.trace
        closure = self._fed(
            trace.closure_for_xla if in_xla else trace.closure,
            lambda objective, point, args: objective.evaluate(point, args)[0],
            general,
        )
        is_guarded = not in_xla and self.objective.strategy is None
        return self._guarded(closure) if is_guarded else closure

    def _look_for_hidden_derivatives(self) -> None:
        layout, start = self.layout, self.layout.read()
        try:
            if layout.size <= MOST_UNKNOWNS:
                self.is_opaque = self._is_relayed = gradients.is_cut(
                    self._checking, start, self.box, self.epsilon
                )
                return
            self.info.require_a_variable()
            place = gradients.cut_variable(
                self._checking, start, layout.sizes, self.box, self.epsilon
            )
        finally:
            layout.write(start)
        if place is not None:
            raise ValueError(
                f"The gradient by {_checks.describe_variable(layout.given[place])} "
                "misses a part of the loss: NumPy, `.numpy()` and `tf.stop_gradient` "
                f"cut it. Finite differences stand in for at most {MOST_UNKNOWNS} "
                f"unknowns, but there are {layout.size:,}. Write the loss with "
                "TensorFlow or Keras ops, and pass what is to be constant in `args`."
            )

    def _take_up(self) -> None:
        self.info.require_a_variable()
        self._name_unused_variables()
        self.loss = self._automatic
        if self._is_relayed:
            self.loss = self.loss._replace(closure=Closure(Kernel(self._relayed), []))

    def relay(self) -> bool:
        """Give `loss` the finite differences of `evaluate`, if it has needed any.

        A solver's steps then run eagerly, since a graph that waits for another in
        Python can use up TensorFlow's threads. Returns whether `loss` has changed.
        """
        if self._is_relayed or not self.has_differenced:
            return False
        self._is_relayed = True
        self._take_up()
        return True

    def _relayed(self, arguments: Sequence[tf.Tensor], _: Sequence[Nest]) -> Nest:
        found = self.evaluate(np.asarray(arguments[0], np.float64))
        dtypes = [self.layout.dtype, tf.float64] * 2
        return list(map(tf.cast, map(scalar, found), dtypes))

    def loss_on_host(self) -> Loss:
        """Return `loss` for NumPy arrays."""
        evaluate = self.evaluate if self._is_relayed else self.automatically
        dtype = self.layout.dtype.as_numpy_dtype

        def call(arguments: Sequence[np.ndarray], _: Sequence[Nest]) -> Nest:
            point, value, gradient, terms = evaluate(arguments[0].astype(np.float64))
            return point.astype(dtype), np.float64(value), gradient.astype(dtype), terms

        box = self.box and Box(*(side.numpy() for side in self.box))
        return self.loss._replace(closure=Closure(Kernel(call), []), box=box)

    def _name_unused_variables(self) -> None:
        unused = {i for i, used in enumerate(self.info.connected) if not used}
        new, self._named = sorted(unused - self._named), unused
        if new:
            given = self.layout.given
            names = ", ".join(_checks.describe_variable(given[i]) for i in new)
            _checks.warn(
                f"The loss has no gradient with respect to {names}, which training "
                "therefore cannot change. Compute whatever depends on a variable "
                "inside the loss, with TensorFlow or Keras ops, or do not pass it."
            )

    def _fed(
        self, closure: Closure | None, eagerly: Callable[..., Nest], general: bool
    ) -> Closure:
        """Give a traced function this call's `args`, or stand in for one eagerly."""
        objective, arguments = self.objective, self.arguments
        if closure is None:
            args, layers = arguments.packed(), self._layers

            def call(at: Sequence[tf.Tensor], _: Sequence[Nest]) -> Nest:
                with plain_tanh(layers):
                    return eagerly(objective, *at, args)

            return Closure(Kernel(call), [])
        if general:
            return closure.fed(traces.of_any_length(arguments))
        is_whole = objective.strategy is None
        return closure.fed(
            tf.nest.flatten(arguments.tensors, expand_composites=is_whole)
        )

    def _guarded(self, closure: Closure) -> Closure:
        """Make the loss NaN where TFP refuses a distribution's arguments.

        With `validate_args=True` it raises outside its domain, where it would otherwise
        give NaN. Both mean that the step was too long. A graph cannot catch an error,
        so such a loss is called through Python.
        """
        trace, terms = self.trace, len(self.info.term_names)
        if trace.concrete is None:
            return closure._replace(kernel=Kernel(_catching(closure.kernel, terms)))
        if trace.why_not_xla is None:  # It has no assertions.
            return closure
        kernel = trace.noted("guarded", lambda: _through_python(trace.concrete, terms))
        fed = tf.nest.flatten(self.arguments.tensors, expand_composites=True)
        return closure if kernel is None else Closure(kernel, fed)

    def closure_of(
        self, function: Callable[..., Nest], *specs: tf.TensorSpec
    ) -> Closure:
        """Trace another function of tensors, giving a list, for use in programs."""
        if self.steps_eagerly:
            return Closure(Kernel(lambda arguments, _: function(*arguments)), [])
        traced = programs.trace(lambda *a: function(*a[:-1]), *specs, [])
        return traces.bind(traced, self.objective)

    def program(
        self,
        function: Callable[..., Nest],
        args: Sequence[Nest],
        *specs: tf.TensorSpec,
        xla: bool | None = None,
    ) -> Callable[..., Nest]:
        """Return `function(*args, *tensors)` as a function of the tensors, in `mode`.

        See `programs.Program`. With `xla=True` it uses XLA in that mode, but does not
        insist where the user has. With False it is a plain graph.
        """
        insist = self._demand_xla and xla is None
        run: Callable[..., Nest] = functools.partial(function, *args)
        if self.mode != "eager":
            use_xla = self.mode == "xla" and xla is not False
            inline = xla is False and self.is_small and self.trace.is_plain
            run = Program(function, args, specs, use_xla, insist, inline)

        problem = weakref.proxy(self)  # A cycle would keep the user's data alive.

        def call(*tensors: tf.Tensor) -> Nest:
            with devices.beside(problem.layout.variables[0]):
                outputs = run(*tensors)
            problem.say_if_slow(getattr(run, "refusal", None))
            return outputs

        return call

    def derived(
        self,
        function: Callable[..., list[tf.Tensor]],
        *shapes: Sequence[int],
        settings: tuple[Hashable, ...] = (),
        xla: bool = True,
        any_length: bool = False,
    ) -> Callable[..., list[tf.Tensor]]:
        """Compile `function(*settings, objective, *tensors, args)`, such as a Jacobian.

        The result takes float64 arrays of the given `shapes`. Its trace is kept with
        the loss's, so neither `function` nor `settings` may hold the user's objects.
        With `any_length`, `function` does not need to know the length of the data.
        """
        specs = [tf.TensorSpec(shape, tf.float64) for shape in shapes]
        bound, in_xla = functools.partial(function, *settings), self._evaluates_in_xla
        general = any_length and self.trace.any_length and not in_xla

        def record() -> Closure:
            with plain_tanh(self._layers):
                traced = traces.traced(
                    bound, self.objective, specs, self.arguments, in_xla, general
                )
            return traces.bind(traced, self.objective)

        key, closure = (function, settings, in_xla), None
        if self.mode != "eager":
            closure = self.trace.noted(key, record, general)
        fed = self._fed(closure, bound, general)
        run = self.program(_apply, [fed], *specs, xla=xla and in_xla)
        return lambda *arrays: run(*map(scalar, arrays))

    def evaluate(self, point: np.ndarray) -> Evaluation:
        """Evaluate from Python, in float64 arrays. The weights are left at `point`.

        Where the loss is finite and its automatic gradient is not, that is completed
        by finite differences.
        """
        found = self.automatically(point)
        if self.is_opaque:
            found = gradients.without_gradient(found)
        if np.isfinite(found.gradient).all() or not math.isfinite(found.value):
            return found
        found = gradients.completed(self._checking, found, self.box, self.epsilon)
        self.has_differenced |= bool(np.isfinite(found.gradient).all())
        self.layout.write(tf.cast(scalar(point), self.layout.dtype))
        return found

    def automatically(self, point: np.ndarray) -> Evaluation:
        """Do what `evaluate` does, but for the finite differences."""
        if self._evaluate is None:
            spec = tf.TensorSpec([self.layout.size], tf.float64)
            in_xla = self._evaluates_in_xla
            closure = self._loss_closure(in_xla, self.trace.any_length and not in_xla)
            args, xla = [closure, self.layout.dtype], None if in_xla else False
            self._evaluate = self.program(traces.in_float64, args, spec, xla=xla)
        return Evaluation(*(part.numpy() for part in self._evaluate(scalar(point))))

    def _checking(self, point: np.ndarray) -> Evaluation:
        self.checks += 1
        return self.automatically(point)

    def near(self, point: tf.Tensor) -> tf.Tensor:
        """Return a point within the bounds that has nothing special about it."""
        return clipped(self.box, nudged(point))

    def missing_data(self) -> str:
        """Say where the data are not finite, or return no words."""
        return mistakes.first_missing(self.arguments, self.trace.concrete)

    def say_if_slow(self, refusal: str | None = None) -> None:
        """Warn, once for each trace, that it runs in a slower mode than was wanted."""
        trace = self.trace
        if trace.why_not_graph is not None:
            message = (
                "The loss runs eagerly, which is slow, because `tf.function` cannot "
                f"trace it ({_headline(trace.why_not_graph)})."
            )
        elif refusal is not None or (self._try_xla and self.mode == "graph"):
            reason = trace.why_not_xla
            if refusal is not None:
                reason = f"XLA cannot compile it or a derivative ({_headline(refusal)})"
            message = (
                f"The loss runs as a plain graph, because {reason}. Pass "
                "jit_compile=False to ask for that."
            )
        else:
            return
        if self._is_posed and not trace.notes.get("announced"):
            trace.notes["announced"] = True
            _checks.warn(message)


def _apply(closure: Closure, *tensors: tf.Tensor) -> list[tf.Tensor]:
    return list(closure(*tensors))


def _headline(message: str) -> str:
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    causes = [line for line in lines if "unsupported" in line.lower()]
    return (causes or lines or ["no reason given"])[0][:300]


def _through_python(concrete: Concrete, terms: int) -> Kernel | None:
    """Return a kernel that catches TFP's errors, or None if TFP makes no checks."""
    operations = concrete.graph.get_operations()
    checks = (op for op in operations if op.type in ("Assert", "If"))
    if not any(_TFP in frame.filename for op in checks for frame in op.traceback):
        return None
    args = concrete.structured_input_signature[0][-1]

    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Nest]) -> Nest:
        fed = tf.nest.pack_sequence_as(args, inputs, expand_composites=True)
        return concrete(*arguments, fed)

    safely = _catching(call, terms)
    return Kernel(
        lambda arguments, inputs: tf.py_function(
            lambda point, *fed: safely([point], list(fed)),
            [*arguments, *inputs],
            [output.dtype for output in concrete.outputs],
        )
    )


def _catching(function: Callable[..., Nest], terms: int) -> Callable[..., Nest]:
    def call(arguments: Sequence[tf.Tensor], inputs: Sequence[Nest]) -> Nest:
        try:
            return function(arguments, inputs)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            if not _is_from_tfp(error):
                raise
        (point,) = arguments
        nans = tf.constant(math.nan, tf.float64, [1 + terms])
        return [point, nans[0], point * math.nan, nans[1:]]

    return call


def _is_from_tfp(error: Exception) -> bool:
    """Whether TFP made the check. A graph's error quotes where its op was defined."""
    files = re.findall(r'File "(.*?)"', "".join(traceback.format_exception(error)))
    folders = [set(re.split(r"[/\\]", file)) for file in files]
    callers = [path for path in folders if not path & {"tensorflow", "keras"}]
    return _TFP in callers[-1]
