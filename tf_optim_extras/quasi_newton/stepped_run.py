"""A built optimizer's run in `model.fit`, or in the user's own loop."""

import keras
import tensorflow as tf

from tf_optim_extras.operations import count
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.quasi_newton.searches import Origin
from tf_optim_extras.quasi_newton.state import FIRST_TRIAL, START, EngineState
from tf_optim_extras.quasi_newton.stepwise import next_point, undisturbed
from tf_optim_extras.result import Result, StatusName
from tf_optim_extras.solver.loss_inbox import DeferredError
from tf_optim_extras.solver.optimizer import Built
from tf_optim_extras.solver.statuses import Status


class SteppedRun:
    """The state between steps, and what the user's code may do to it there."""

    def __init__(self, parts: Built, errors: tuple[DeferredError, ...]) -> None:
        self.layout, self.store, self.errors = parts.layout, parts.store, errors
        #: The variables that hold the state.
        self.state: EngineState = parts.store.state
        blank = Origin(count(0), tf.zeros_like(self.state.point), count(0))
        #: It is not saved, since a loaded run begins a new `fit`.
        self.origin = Origin(*map(_unsaved, blank))
        #: The bounds of the variables' constraints, as of the last step's trace.
        self.box: Box | None = None
        #: Whether TensorFloat-32 has rounded products in the last loss.
        self.tf32 = False
        self._ends: dict[bytes, tuple[StatusName, str]] = {}

    def note_end(self, result: Result) -> None:
        """Keep what a driver's test of a minimum has found, which the state lacks."""
        is_tested = result.status in ("converged", "stalled")
        self._ends = (
            {self._stamp(): (result.status, result.message)} if is_tested else {}
        )

    def noted_end(self) -> tuple[StatusName, str] | None:
        """Return the noted status and message, unless the run has gone on since."""
        return self._ends.get(self._stamp())

    def _stamp(self) -> bytes:
        return self.state.stamp.numpy().tobytes()

    @property
    def has_ended(self) -> bool:
        """Whether the run is over, and a second step has shown that its data stay."""
        is_confirmed = (
            self.state.phase.numpy() >= FIRST_TRIAL or self.origin.steps.numpy() > 1
        )
        return bool(is_confirmed and self.state.status.numpy() != Status.RUNNING)

    def raise_pending(self) -> None:
        """Raise an error that a traced step could not."""
        for error in self.errors:
            error.check()

    def show_accepted(self) -> None:
        """Move the weights from the trial point, if there, to the accepted one."""
        state, weights = self.store.read(), self.layout.read()
        ours = undisturbed(state, weights, self.box)
        self.layout.write(tf.where(ours, state.point, weights))

    def show_trial(self) -> None:
        """Undo `show_accepted`, unless the weights have been changed since."""
        state, weights = self.store.read(), self.layout.read()
        ours = tf.reduce_all(weights == state.point)
        self.layout.write(tf.where(ours, next_point(state, self.box), weights))

    def suspend(self) -> None:
        """Rest on the accepted point. The next step evaluates afresh."""
        self.origin.steps.assign(count(0))
        if tf.executing_eagerly() and self.state.phase.numpy() == START:
            return
        self.show_accepted()
        self.state.phase.assign(count(START))


def _unsaved(value: tf.Tensor) -> tf.Variable:
    shape, dtype = tuple(value.shape), value.dtype.name
    return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False).value
