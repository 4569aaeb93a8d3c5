"""A DeepXDE model's loss and residuals, as functions for the drivers.

DeepXDE's own traces keep the boundary values that they first saw, so these functions
run its Python code again, and the drivers notice when its constants change.
"""

import math
from contextlib import AbstractContextManager, nullcontext

import deepxde as dde
import numpy as np
import tensorflow as tf

from tf_optim_extras._internals import replaced
from tf_optim_extras._types import Args, Nest
from tf_optim_extras.integrations.deepxde import conditions
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.activations import plain_tanh
from tf_optim_extras.variables import layers_in


def batch_of(model: dde.Model) -> Args:
    """Return the inputs, targets and auxiliary variables in training."""
    state = model.train_state
    return state.X_train, state.y_train, state.train_aux_vars


def _has_a_pde(model: dde.Model) -> bool:
    return type(model.data) in (dde.data.PDE, dde.data.TimePDE)


class _Function:
    """Calling it runs `compute` in a graph, which DeepXDE's derivatives need."""

    def __init__(self, model: dde.Model, take_tensors: list[bool]) -> None:
        self.model, self.is_pde = model, _has_a_pde(model)
        self.take_tensors = take_tensors

    @property
    def has_only_args(self) -> bool:
        """Whether new points reach it through `args` alone, so that its trace holds."""
        return self.is_pde and all(self.take_tensors)

    def args(self) -> Args:
        """Return the arguments for the model's present training data."""
        known = conditions.known_values(self.model.data) if self.is_pde else []
        return *batch_of(self.model), known

    def _conditions(self, known: conditions.Known) -> list[conditions.Fed]:
        return list(map(conditions.Fed, self.model.data.bcs, known, self.take_tensors))

    def _feeding(self, known: conditions.Known) -> AbstractContextManager[None]:
        """Make DeepXDE's own losses use `_conditions` for a while."""
        if not self.is_pde:
            return nullcontext()
        return replaced(self.model.data, "bcs", self._conditions(known))

    def compute(self, *args: Nest) -> Nest:
        raise NotImplementedError

    def __call__(self, *args: Nest) -> Nest:
        if tf.executing_eagerly():

            def call() -> Nest:
                return self(*tf.nest.map_structure(_as_tensor, args))

            return programs.trace(call)()
        try:
            with plain_tanh(layers_in(self.model.net), dde.backend.tanh):
                return self.compute(*args)
        finally:
            dde.grad.clear()  # Its cache would keep every graph alive.


class WeightedLoss(_Function):
    """The sum of the model's weighted losses, and each as a named term."""

    def __init__(self, model: dde.Model) -> None:
        answers = conditions.take_tensors(model) if _has_a_pde(model) else []
        super().__init__(model, answers)
        self._own = model.outputs_losses_train.python_function

    def outputs_and_losses(self, *args: Nest) -> tuple[Nest, tf.Tensor]:
        """Do what the model's `outputs_losses_train` does."""
        *batch, known = args
        with self._feeding(known):
            return self._own(*batch)

    def compute(self, *args: Nest) -> Nest:
        losses = self.outputs_and_losses(*args)[1]
        return tf.reduce_sum(losses), _named(tf.unstack(losses))


class _Errors(_Function):
    """What any kind of data hands to its loss function, as blocks of residuals."""

    def compute(self, *args: Nest) -> dict[str, tf.Tensor]:
        errors, weights = self.errors(*args), self.model.loss_weights
        weights = tf.constant(1.0, "float64") if weights is None else weights
        roots = tf.sqrt(tf.convert_to_tensor(weights, dtype_hint=tf.float64))
        roots = tf.unstack(tf.broadcast_to(roots, [len(errors)]))
        pairs = zip(roots, errors, strict=True)
        return _named([tf.cast(root, error.dtype) * error for root, error in pairs])

    def errors(self, *args: Nest) -> list[tf.Tensor]:
        model, errors, means = self.model, [], []
        inputs, targets, model.net.auxiliary_vars, known = args

        def note(expected: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
            errors.append(found - expected)
            means.append(tf.zeros([], errors[-1].dtype))
            return means[-1]

        outputs = model.net(inputs, training=True)
        aux = [model.net] if dde.config.autodiff == "forward" else None
        with self._feeding(known):
            losses = model.data.losses_train(
                targets, outputs, note, inputs, model, aux=aux
            )
        blocks = []
        for loss in tf.nest.flatten(losses):
            # A loss may average several, as that of an operator does over functions.
            pairs = zip(errors, tf.gradients(loss, means), strict=True)
            parts = [error for error, factor in pairs if factor is not None]
            blocks.append(tf.concat(parts, 0) if len(parts) > 1 else parts[0])
        return blocks


class _PointwiseErrors(_Errors):
    """The errors of a `dde.data.PDE`, each computed on its own points.

    DeepXDE stacks all points and slices the results, which would hide from
    `least_squares` that a row of errors depends on one point only.
    """

    def args(self) -> Args:
        points, _, auxiliary, known = super().args()
        ranges = list(conditions.ranges(self.model.data))
        inside = slice(ranges[-1].stop if ranges else 0, None)
        extra = None if auxiliary is None else auxiliary[inside]
        return points[inside], extra, [points[rows] for rows in ranges], known

    def errors(self, *args: Nest) -> list[tf.Tensor]:
        (inside, auxiliary, edges, known), net = args, self.model.net
        data, errors = self.model.data, []
        if data.pde is not None:
            outputs = net(inside, training=True)
            if dde.config.autodiff == "forward":
                outputs = outputs, net
            more = [auxiliary] * (dde.utils.get_num_args(data.pde) == 3)
            errors = tf.nest.flatten(data.pde(inside, outputs, *more))
        for bc, inputs, rows in zip(
            self._conditions(known), edges, conditions.ranges(data), strict=True
        ):
            outputs = net(inputs, training=True)
            errors.append(
                bc.error(data.train_x[rows], inputs, outputs, 0, inputs.shape[0])
            )
        return errors


def residuals_of(loss: WeightedLoss) -> _Errors:
    """Return residuals whose mean squares are the model's present training losses."""
    model, terms = loss.model, loss(*loss.args())[1]
    wanted, cause = np.array([terms[name] for name in _named(terms)]), None
    for kind in [_PointwiseErrors] * loss.is_pde + [_Errors]:
        residuals = kind(model, loss.take_tensors)
        try:
            blocks = residuals(*residuals.args())
        except (ValueError, TypeError, IndexError, tf.errors.OpError) as error:
            cause = error  # The model's own loss has run, so this form is to blame.
            continue
        found = [np.mean(np.square(blocks[name])) for name in _named(blocks)]
        precision = math.sqrt(np.finfo(wanted.dtype).eps)
        if len(found) == len(wanted) and np.allclose(
            found, wanted, precision, precision**2 * wanted.sum(), equal_nan=True
        ):
            return residuals
    raise ValueError(
        "LevenbergMarquardt needs every loss to be a mean squared error, but this "
        f"model's losses, {wanted}, are not the mean squares of its errors. Compile it "
        'with loss="MSE" and leave out regularisers and dropout, or use `SSBroyden`.'
    ) from cause


def _as_tensor(leaf: Nest) -> Nest:
    return None if leaf is None else tf.constant(np.asarray(leaf))


def _named(items: Nest) -> dict[str, Nest]:
    return {f"term_{place}": item for place, item in enumerate(items)}
