"""A quasi-Newton optimizer's state in variables: what runners and callbacks use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_optim_extras.numerics.box import Box
from tf_optim_extras.numerics.flatten import Layout, backing, epsilon
from tf_optim_extras.numerics.quasi_newton import rescaling, stepwise
from tf_optim_extras.numerics.quasi_newton.curvature import Curvature
from tf_optim_extras.numerics.quasi_newton.state import Settings, State, specs
from tf_optim_extras.numerics.tensors import count, scalar, select
from tf_optim_extras.optimizers import saved_format, verdict
from tf_optim_extras.optimizers.loss_inbox import Alarm


class Stored(NamedTuple):
    """The engine's state as variables, and the stamp of `saved_format`."""

    state: State
    stamp: tf.Variable


def read(hessian: Curvature, stored: Stored) -> State:
    """Read the variables. Those of format 2 count only if their stamp is current."""
    state = tf.nest.map_structure(
        lambda variable, spec: tf.cast(tf.convert_to_tensor(variable), spec.dtype),
        stored.state,
        specs(hessian),
    )
    current = tf.reduce_all(stored.stamp == _stamp(state)) & (state.evaluations > 0)
    scaling, norm = select(
        current,
        (state.scaling, state.scaled_norm),
        (rescaling.unscaled(state.point), state.gradient_norm),
    )
    return state._replace(scaling=scaling, scaled_norm=norm)


def write(stored: Stored, state: State) -> None:
    """Write the variables, but for the parts of `state` that are None."""
    values = tf.nest.flatten(Stored(state, _stamp(state)))
    for variable, value in zip(tf.nest.flatten(stored), values, strict=True):
        if value is not None:
            variable.assign(tf.cast(value, variable.dtype))


def _stamp(state: State) -> tf.Tensor:
    value = tf.where(tf.math.is_nan(state.value), scalar(0.0), state.value)
    return tf.stack([scalar(state.evaluations), value])


class Run:
    """A built optimizer's parts, in a plain object that Keras does not track."""

    def __init__(
        self,
        kind: str,
        layout: Layout,
        hessian: Curvature,
        add_variable: Callable[..., Any],
        alarms: tuple[Alarm, ...],
    ) -> None:
        self.layout, self.hessian, self.alarms = layout, hessian, alarms
        self.phase = backing(add_variable("phase", (), tf.int64))
        #: The bounds of the variables' constraints, as of the last `attach`.
        self.box: Box | None = None
        #: Whether TensorFloat-32 has rounded products in the last loss.
        self.tf32 = False
        made = {}
        for row in saved_format.quasi_newton_table(kind, layout.size, hessian.slots):
            dtype = layout.dtype if row.dtype == "weights" else row.dtype
            variable = add_variable(row.name, row.shape, dtype, since=row.since)
            made[row.path] = backing(variable)

        def at(path: str, spec: Any) -> Any:
            if isinstance(spec, tf.TensorSpec):
                return made[path[1:]]
            parts = spec._asdict().items()
            return type(spec)(*(at(f"{path}.{name}", part) for name, part in parts))

        #: A `State` of variables.
        self.state: State = at("", specs(hessian))
        self.stored = Stored(self.state, made["stamp"])

    def settings(
        self, optimizer: Any, loss_dtype: tf.DType, box: Box | None
    ) -> Settings:
        """Return the engine's settings for the optimizer as it is now."""
        precision = max(epsilon(loss_dtype), self.layout.epsilon)
        values = optimizer.tolerance, optimizer.loss_tolerance, precision
        return Settings._make([*map(scalar, values), box])

    def verdict(self, optimizer: Any) -> verdict.Verdict:
        """Say how the run stands."""
        return verdict.of_engine(
            self.state, optimizer.tolerance, optimizer.loss_tolerance
        )

    def raise_pending(self) -> None:
        """Raise an error that a step under XLA could not."""
        for alarm in self.alarms:
            alarm.check()

    def load(self) -> tuple[State, tf.Tensor]:
        """Read the state and the phase."""
        state = read(self.hessian, self.stored)
        return state, tf.convert_to_tensor(self.phase)

    def show_accepted(self) -> None:
        """Move the weights from the trial point, if there, to the accepted one."""
        state, phase = self.load()
        weights = self.layout.read()
        ours = stepwise.undisturbed(state, phase, weights, self.box)
        self.layout.write(tf.where(ours, state.point, weights))

    def show_trial(self) -> None:
        """Undo `show_accepted`, unless the weights have been changed since."""
        state, phase = self.load()
        weights = self.layout.read()
        ours = tf.reduce_all(weights == state.point)
        self.layout.write(
            tf.where(ours, stepwise.next_point(state, phase, self.box), weights)
        )

    def suspend(self) -> None:
        """Rest on the accepted point. The next step evaluates afresh."""
        if tf.executing_eagerly() and self.phase.numpy() == stepwise.START:
            return
        self.show_accepted()
        self.phase.assign(count(stepwise.START))
