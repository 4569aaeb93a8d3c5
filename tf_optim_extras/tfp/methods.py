"""One iteration of TFP's BFGS or L-BFGS at a time. Only this module uses TFP."""

import functools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_optim_extras._types import Nest
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.tensors import dot, matvec, times

Function = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

# No comparison with NaN holds. At a tolerance of 0, TFP would take an unchanged
# loss for convergence and skip the curvature update.
_NO_TOLERANCES = dict.fromkeys(
    ("tolerance", "x_tolerance", "f_relative_tolerance", "f_absolute_tolerance"),
    math.nan,
)


class Iterate(NamedTuple):
    """What TFP needs in order to go on."""

    point: tf.Tensor
    value: tf.Tensor
    gradient: tf.Tensor
    curvature: tuple[tf.Tensor, ...]


class Outcome(NamedTuple):
    """Where one line search ended."""

    end: Iterate
    failed: tf.Tensor
    evaluations: tf.Tensor


@functools.cache
def _optimizers() -> types.ModuleType:
    with tf.init_scope():
        try:
            import tensorflow_probability as tfp
        except ImportError as error:
            raise ImportError(
                f"TensorFlow Probability cannot be imported ({error}). Run `pip "
                'install "tensorflow-probability[tf]" setuptools`, or use '
                "`tf_optim_extras.minimize`, whose default optimizer does not need it."
            ) from error
        return tfp.optimizer


@functools.cache
def _lbfgs_results() -> type:
    """Return the class of TFP's L-BFGS state, which TFP does not export."""
    with tf.init_scope():
        return type(
            _optimizers().lbfgs_minimize(
                lambda x: (x[0], x), tf.zeros([1]), max_iterations=0
            )
        )


def _outcome(
    results: Nest, curvature: tuple[tf.Tensor, ...], start: Iterate
) -> Outcome:
    end = Iterate(
        results.position, results.objective_value, results.objective_gradient, curvature
    )
    return Outcome(
        tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), end, start),
        tf.ensure_shape(results.failed, []),
        # The first of those that TFP counts was answered from `start`.
        tf.ensure_shape(tf.cast(results.num_objective_evaluations, tf.int64) - 1, []),
    )


@dataclass(frozen=True)
class TFPBFGS:
    """`tfp.optimizer.bfgs_minimize`. The curvature is the inverse Hessian."""

    size: int
    dtype: tf.DType

    def blank(self) -> tuple[tf.Tensor, ...]:
        """Return the curvature of steepest descent."""
        return (tf.eye(self.size, dtype=self.dtype),)

    def step(
        self,
        function: Function,
        start: Iterate,
        pairs: tf.Tensor,
        rescale: tf.Tensor,
        limit: tf.Tensor,
    ) -> Outcome:
        """Search once. `pairs` counts updates, and `limit` bounds the search."""
        held = [(start.value, start.gradient)]
        results = _optimizers().bfgs_minimize(
            lambda point: held.pop() if held else function(point),
            start.point,
            initial_inverse_hessian_estimate=start.curvature[0],
            scale_initial_inverse_hessian=rescale & (pairs == 0),
            validate_args=False,
            max_iterations=1,
            max_line_search_iterations=tf.cast(limit, tf.int32),
            **_NO_TOLERANCES,
        )
        return _outcome(results, (results.inverse_hessian_estimate,), start)

    def quadratic_form(self, at: Iterate) -> tf.Tensor:
        """Return gᵀHg, which is twice the predicted decrease."""
        return dot(at.gradient, matvec(at.curvature[0], at.gradient))


@dataclass(frozen=True)
class TFPLBFGS:
    """`tfp.optimizer.lbfgs_minimize`. The curvature is its queues of s and y."""

    size: int
    dtype: tf.DType
    history: int

    def blank(self) -> tuple[tf.Tensor, ...]:
        """Return the curvature of steepest descent."""
        return (tf.zeros([self.history, self.size], self.dtype),) * 2

    def step(
        self,
        function: Function,
        start: Iterate,
        pairs: tf.Tensor,
        rescale: tf.Tensor,
        limit: tf.Tensor,
    ) -> Outcome:
        """Search once, as `TFPBFGS.step` does. L-BFGS always rescales."""
        done = tf.cast(tf.minimum(pairs, self.history), tf.int32)
        previous = _lbfgs_results()(
            converged=tf.constant(False),
            failed=tf.constant(False),
            num_iterations=done,
            num_objective_evaluations=tf.constant(1),
            position=start.point,
            objective_value=start.value,
            objective_gradient=start.gradient,
            position_deltas=start.curvature[0],
            gradient_deltas=start.curvature[1],
        )
        results = _optimizers().lbfgs_minimize(
            function,
            None,
            previous_optimizer_results=previous,
            max_iterations=done + 1,
            max_line_search_iterations=tf.cast(limit, tf.int32),
            **_NO_TOLERANCES,
        )
        queues = results.position_deltas, results.gradient_deltas
        return _outcome(results, queues, start)

    def quadratic_form(self, at: Iterate) -> tf.Tensor:
        """Return gᵀHg, for which the first of the two loops is enough."""
        steps, changes = at.curvature

        def remove(
            i: tf.Tensor, rest: tf.Tensor, total: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            s, y = tf.gather(steps, i), tf.gather(changes, i)
            along = dot(s, rest)
            alpha = tf.math.divide_no_nan(along, dot(s, y))
            return i - 1, rest - times(alpha, y), total + alpha * along

        _, rest, total = tf.while_loop(
            lambda i, *_: i >= 0,
            remove,
            (count(self.history - 1), at.gradient, scalar(0.0)),
        )
        s, y = steps[-1], changes[-1]
        return total + tf.math.divide_no_nan(dot(s, y), dot(y, y)) * dot(rest, rest)


Algorithm: TypeAlias = TFPBFGS | TFPLBFGS
