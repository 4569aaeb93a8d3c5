"""A DeepXDE model's loss and residuals, as functions for the drivers.

DeepXDE's own traces keep the boundary values that they first saw, so these functions
run its Python code again, and the drivers notice when its constants change.
"""

import math

import deepxde as dde
import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args, Nest
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.activations import plain_tanh
from tf_optim_extras.variables import layers_in

#: Conditions whose error is one output minus a known value, row by row.
_ON_VALUES = (dde.icbc.DirichletBC, dde.icbc.IC, dde.icbc.PointSetBC)


def batch_of(model: dde.Model) -> Args:
    """Return the inputs, targets and auxiliary variables in training."""
    state = model.train_state
    return state.X_train, state.y_train, state.train_aux_vars


class _Function:
    """Calling it runs `compute` in a graph, which DeepXDE's derivatives need."""

    def __init__(self, model: dde.Model) -> None:
        self.model = model

    def args(self) -> Args:
        """Return the arguments for the model's present training data."""
        return batch_of(self.model)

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

    def compute(self, *batch: Nest) -> Nest:
        losses = self.model.outputs_losses_train.python_function(*batch)[1]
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

    def errors(self, *batch: Nest) -> list[tf.Tensor]:
        model, errors = self.model, []
        inputs, targets, model.net.auxiliary_vars = batch

        def note(expected: tf.Tensor, found: tf.Tensor) -> tf.Tensor:
            errors.append(found - expected)
            return tf.reduce_mean(tf.square(errors[-1]))

        outputs = model.net(inputs, training=True)
        aux = [model.net] if dde.config.autodiff == "forward" else None
        model.data.losses_train(targets, outputs, note, inputs, model, aux=aux)
        return errors


class _PointwiseErrors(_Errors):
    """The errors of a `dde.data.PDE`, each computed on its own points.

    DeepXDE stacks all points and slices the results, which would hide from
    `least_squares` that a row of errors depends on one point only.
    """

    def args(self) -> Args:
        data, (points, _, auxiliary) = self.model.data, batch_of(self.model)
        ends = np.cumsum([0, *data.num_bcs]).tolist()
        known = []
        for bc, first, end in zip(data.bcs, ends, ends[1:], strict=False):
            if type(bc) in _ON_VALUES:
                zeros = tf.zeros([end, bc.component + 1], points.dtype)
                values = -bc.error(points, None, zeros, first, end).numpy()
                known.append((points[first:end], values))
        inside = slice(ends[-1], None)
        return points[inside], None if auxiliary is None else auxiliary[inside], known

    def errors(self, *args: Nest) -> list[tf.Tensor]:
        (inside, auxiliary, known), net, data = args, self.model.net, self.model.data
        errors, known, first = [], iter(known), 0
        if data.pde is not None:
            outputs = net(inside, training=True)
            if dde.config.autodiff == "forward":
                outputs = outputs, net
            more = [auxiliary] * (dde.utils.get_num_args(data.pde) == 3)
            errors = tf.nest.flatten(data.pde(inside, outputs, *more))
        for bc, rows in zip(data.bcs, data.num_bcs, strict=True):
            own, first = data.train_x[first : first + rows], first + rows
            if type(bc) in _ON_VALUES:
                inputs, values = next(known)
                errors.append(
                    net(inputs, training=True)[:, bc.component, None] - values
                )
            else:
                inputs = tf.constant(own)
                outputs = net(inputs, training=True)
                errors.append(bc.error(own, inputs, outputs, 0, rows))
        return errors


def residuals_of(model: dde.Model) -> _Errors:
    """Return residuals whose mean squares are the model's present training losses."""
    pointwise = type(model.data) in (dde.data.PDE, dde.data.TimePDE)
    terms = WeightedLoss(model)(*batch_of(model))[1]
    wanted, cause = np.array([terms[name] for name in _named(terms)]), None
    for kind in [_PointwiseErrors] * pointwise + [_Errors]:
        residuals = kind(model)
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
