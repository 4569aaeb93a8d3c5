"""Runs any other Keras optimizer on a problem: one update per iteration."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_optim_extras.callbacks.rate_access import layers_of
from tf_optim_extras.full_batch import loop
from tf_optim_extras.full_batch.driver import Chunk
from tf_optim_extras.full_batch.objective import Objective, strategy_of
from tf_optim_extras.full_batch.problem import Problem
from tf_optim_extras.numerics.flatten import backing
from tf_optim_extras.numerics.tensors import count, largest, scalar, select, update_if
from tf_optim_extras.optimizers import verdict


class _State(NamedTuple):
    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    gradient_norm: tf.Tensor
    iterations: tf.Tensor
    evaluations: tf.Tensor
    failures: tf.Tensor  # Evaluations that were not finite.


class _Call(NamedTuple):
    """A bound function that picks its inputs from a longer list."""

    function: Callable[..., Any]
    places: tuple[int, ...]

    def __call__(self, arguments: Sequence[tf.Tensor], inputs: Sequence[Any]) -> Any:
        return self.function(arguments, [inputs[place] for place in self.places])


def attach(optimizer: keras.optimizers.Optimizer, objective: Objective) -> None:
    """Check that the optimizer can train the objective, and build it if need be."""
    if any(part.gradient_accumulation_steps for part in layers_of(optimizer)):
        raise ValueError(
            "`optimizer` accumulates gradients, but every iteration here already has "
            "the full gradient. Leave out `gradient_accumulation_steps`."
        )
    strategy = objective.strategy
    if strategy_of([backing(v) for v in optimizer.variables]) is not strategy:
        raise ValueError(
            "`optimizer` and the variables were not created under the same "
            "`tf.distribute` strategy. Create both inside `strategy.scope()`."
        )
    if not optimizer.built:
        with (strategy or tf.distribute.get_strategy()).scope():
            optimizer.build(objective.variables)


class GradientStepRunner:
    """A `driver.Runner`. The optimizer must be attached to the objective."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, problem: Problem) -> None:
        self.method = type(optimizer).__name__
        self._optimizer, self._problem = optimizer, problem
        self._layout = problem.objective.layout
        point, zero = self._layout.read(), scalar(0.0)
        state = _State(point, zero, point, zero, count(0), count(0), count(0))
        # Held in variables, so that Ctrl-C cannot part it from the optimizer's.
        self._state = tf.nest.map_structure(tf.Variable, state)
        self._updates: dict[bool, Any] = {}
        self._fresh = True

    def _update(self, point: tf.Tensor, value: tf.Tensor, gradient: tf.Tensor) -> Any:
        optimizer, objective = self._optimizer, self._problem.objective

        @tf.autograph.experimental.do_not_convert
        def apply(share: tf.Tensor) -> None:
            if getattr(optimizer, "needs_loss", False):
                options = {
                    "loss": tf.cast(value * scalar(share), objective.facts.dtype)
                }
                share *= optimizer.loss_scale_factor or 1
            else:
                options, share = {}, optimizer.scale_loss(share)
            parts = self._layout.unflatten(gradient * tf.cast(share, gradient.dtype))
            pairs = zip(
                parts, objective.variables, objective.facts.connected, strict=True
            )
            used = [
                (part, variable) for part, variable, connected in pairs if connected
            ]
            optimizer.apply([p for p, _ in used], [v for _, v in used], **options)

        self._layout.write(point)
        strategy = objective.strategy
        if strategy is None:
            apply(tf.constant(1.0))
        else:
            # The optimizer sums over replicas, and `gradient` is the sum already.
            shares = strategy.experimental_distribute_values_from_function(
                lambda replica: tf.constant(
                    float(replica.replica_id_in_sync_group == 0)
                )
            )
            strategy.run(apply, args=(shares,))
        return [self._layout.read()]

    def begin(self) -> None:
        self._state.point.assign(self._layout.read())
        self._state.failures.assign(0)
        self._fresh = True

    def advance(self, budget: int) -> Chunk:
        problem, state = self._problem, self._state
        eager = problem.mode == "eager"
        if eager not in self._updates:
            specs = (tf.TensorSpec(v.shape, v.dtype) for v in state[:3])
            self._updates[eager] = problem.bind(self._update, *specs)
        update, evaluator = self._updates[eager], problem.evaluator
        # Both use the weights, and XLA takes each variable only once.
        inputs = list({id(x): x for x in (*update.inputs, *evaluator.inputs)}.values())
        places = {id(x): place for place, x in enumerate(inputs)}
        calls = [
            _Call(bound.function, tuple(places[id(x)] for x in bound.inputs))
            for bound in (update, evaluator)
        ]
        output = problem.run(
            _loop,
            (*calls, len(problem.objective.facts.term_names)),
            inputs,
            state,
            *loop.request(self._fresh, budget),
        )
        self._fresh = False
        return loop.to_chunk(*output)

    def show(self) -> None:
        self._layout.write(tf.convert_to_tensor(self._state.point))

    def verdict(self) -> verdict.Verdict:
        state = self._state
        if not _finite(state.value, state.gradient_norm):
            return verdict.NON_FINITE_START
        if state.failures.numpy():
            return verdict.Verdict(
                "non_finite",
                "An update led to a loss or gradient that is not finite, so the "
                "weights are at the last finite point. Lower the learning rate.",
            )
        return verdict.Verdict(
            "max_iterations",
            "This optimizer has no tolerance and runs as long as it is asked to. Run "
            "more iterations to go on from here.",
        )


def _finite(value: tf.Tensor, gradient_norm: tf.Tensor) -> tf.Tensor:
    return tf.math.is_finite(value) & tf.math.is_finite(gradient_norm)


def _loop(
    update: _Call,
    function: Callable[..., Any],
    terms: int,
    inputs: Sequence[Any],
    variables: _State,
    fresh: tf.Tensor,
    budget: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    evaluate = loop.evaluation_site(function, inputs, terms)

    def iterate(state: _State, fresh: tf.Tensor) -> tuple[_State, tf.Tensor]:
        def step(point: tf.Tensor) -> tf.Tensor:
            moved = update([point, state.value, state.gradient], inputs)[0]
            return tf.ensure_shape(moved, point.shape)

        # Not `tf.cond`, in which the replicas of a strategy cannot meet.
        found = evaluate(update_if(~fresh, step, state.point))
        norm = largest(found.gradient)
        finite = _finite(found.value, norm) & tf.math.is_finite(largest(found.point))
        return _State(
            *select(finite | fresh, (*found[:3], norm), state[:4]),
            state.iterations + tf.cast(finite & ~fresh, tf.int64),
            state.evaluations + 1,
            state.failures + tf.cast(~finite, tf.int64),
        ), found.terms

    state, output = loop.repeat(
        iterate,
        lambda s: loop.Progress(
            s.iterations, s.evaluations, s.value, s.gradient_norm, s.failures > 0
        ),
        tf.nest.map_structure(tf.convert_to_tensor, variables),
        terms,
        fresh,
        budget,
    )
    for variable, value in zip(variables, state, strict=True):
        variable.assign(value)
    return output
