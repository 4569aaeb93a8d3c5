"""What the drivers ask of a method. They know none by name.

A `Solver` is the mathematics: plain functions from one `State` to the next, which know
nothing of callbacks, progress or files. A `Method` is the object that the user holds.
Given a `Task`, it starts a `Run`: a solver, its problem, and a `Store` for its state.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks, devices
from tf_optim_extras._types import Switch, Variable, VariableBounds
from tf_optim_extras.data import Data
from tf_optim_extras.operations import count
from tf_optim_extras.problem.batches import SplitLoss
from tf_optim_extras.problem.bounds import box_of, moved_into
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.result import Result
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.variables import Layout


class State(Protocol):
    """A `NamedTuple` of tensors, with these fields and any others."""

    @property
    def point(self) -> tf.Tensor:
        """The last accepted point."""

    @property
    def value(self) -> tf.Tensor:
        """The loss there, in float64."""

    @property
    def gradient(self) -> tf.Tensor:
        """The gradient there."""

    @property
    def gradient_norm(self) -> tf.Tensor:
        """Its largest absolute entry, among the weights that no bound holds."""

    @property
    def status(self) -> tf.Tensor:
        """A `Status`, in int64."""

    @property
    def iterations(self) -> tf.Tensor:
        """The accepted steps so far, in int64."""

    @property
    def evaluations(self) -> tf.Tensor:
        """The evaluations so far, in int64."""


#: The rounding error of a loss, in units of epsilon·|loss|, that a step may add.
ROUNDING = 4.0
#: Iterations without a new lowest loss or gradient, after which a search is strict.
PATIENCE = 10

P = TypeVar("P")
S = TypeVar("S", bound=State)


class Evidence(NamedTuple):
    """What a method that finds no lower point knows about the one that it is at."""

    #: The largest decrease that its models of the loss still predict.
    promised: float
    #: The noise that it has seen in the loss, if more than rounding would explain.
    noise: float = 0.0
    noisy: bool = False  # The loss differed at one and the same point.
    unbounded: bool = False  # The slope stayed negative however far it searched.
    #: For each unknown, a move that changes the loss by about a hundredth.
    scale: np.ndarray | None = None


class BadRow(NamedTuple):
    """Where a Jacobian is not finite."""

    row: int  # The first.
    columns: np.ndarray  # All of them.


class Solver(abc.ABC, Generic[P, S]):
    """A method's steps. Subclasses are frozen dataclasses of its settings.

    P is what a step sees of the problem, which for most methods is a `Loss`.
    """

    #: Whether `step` is made of TensorFlow ops, so that a loop of them can be compiled.
    compiles: ClassVar[bool] = True
    #: Whether a state of NumPy arrays serves too, for a run that would not repay that.
    takes_arrays: ClassVar[bool] = False
    #: Whether the last evaluation of every step is at the accepted point.
    ends_on_its_point: ClassVar[bool] = False
    #: Whether the loss after an iteration is only an estimate, from a sample.
    estimates: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, point: tf.Tensor) -> S:
        """Return the state of a new run, with the status `UNEVALUATED`."""

    @abc.abstractmethod
    def step(self, problem: P, state: S) -> tuple[S, tf.Tensor]:
        """Try for one iteration. Return the state, and the loss's terms at its point.

        If the status is `UNEVALUATED`, only evaluate `state.point`. That is how a run
        starts, and how it goes on after the user's code may have changed anything.
        """

    def status(self, state: S) -> tf.Tensor:
        """Return the `Status` of the run."""
        return state.status

    def rescale(self, problem: P, state: S) -> S:
        """Answer the status `UNSCALED`. It is rare, so it is compiled apart."""
        raise NotImplementedError

    def evidence(self, state: S) -> Evidence | None:
        """Support the status `NO_LOWER_POINT`, if the method models the loss."""
        return None

    def vanishing(self, state: S) -> tf.Tensor | float:
        """Return a loss so far below the first that the minimum may well be 0.

        Rounding never ends the approach to such a minimum. So the run is tested once
        as it passes this level.
        """
        return 0.0

    def limit(self, status: Status) -> str:
        """Name the tolerance behind a status, with its value."""
        names = {
            Status.SMALL_GRADIENT: "tolerance",
            Status.SMALL_DECREASE: "loss_tolerance",
        }
        name = names.get(status)
        return "" if name is None else f"`{name}` of {getattr(self, name):.3g}"


class Store(Protocol[S]):
    """Where a run's state is between steps."""

    @property
    def state(self) -> S:
        """The state as it is kept: variables, or arrays."""

    def read(self) -> S:
        """Return the state for a step."""

    def write(self, state: S, before: S) -> None:
        """Keep what differs from `before`, which `read` gave."""

    def restart(self, point: tf.Tensor) -> None:
        """Make `point` the accepted one, `UNEVALUATED`. What was learned stays."""


@dataclass(frozen=True)
class StateVariables(Generic[S]):
    """A `Store` of variables.

    A compiled loop updates them in place, so no large matrix is copied, and Ctrl-C
    cannot part the state from the optimizer's other variables.
    """

    state: S
    #: The places, in the flattened state, of booleans that are kept as integers.
    flags: frozenset[int] = frozenset()

    @classmethod
    def of(cls, state: S, layout: Layout) -> "StateVariables[S]":
        """Put a state that is never saved into new variables."""
        with devices.beside(layout.variables[0]):
            variable = functools.partial(tf.Variable, trainable=False)
            return cls(tf.nest.map_structure(variable, state))

    def read(self) -> S:
        values = list(map(tf.convert_to_tensor, tf.nest.flatten(self.state)))
        for place in self.flags:
            values[place] = tf.cast(values[place], tf.bool)
        return tf.nest.pack_sequence_as(self.state, values)

    def write(self, state: S, before: S) -> None:
        rows = zip(*map(tf.nest.flatten, (self.state, state, before)), strict=True)
        with _checks.uninterrupted():  # Eagerly, these are many steps.
            for variable, new, old in rows:
                if new is not old:
                    variable.assign(tf.cast(new, variable.dtype))

    def restart(self, point: tf.Tensor) -> None:
        self.state.point.assign(point, read_value=False)
        self.state.status.assign(count(Status.UNEVALUATED), read_value=False)


class Training(NamedTuple):
    """A compiled model and its data."""

    model: keras.Model
    data: Data
    batch_size: int
    split: SplitLoss | None


class Task(NamedTuple):
    """What to minimise, and how. The method chooses the layout of the variables."""

    variables: list[Variable]
    objective: Callable[[Layout], Objective]
    max_iterations: int
    jit_compile: Switch
    bounds: VariableBounds | None = None
    fixed_loss: bool = False
    eager: bool = False
    layers: Sequence[keras.Layer] = ()  # Those that are known to take part.
    training: Training | None = None  # From `fit_full_batch`.
    is_resampled: bool = False  # Whether each iteration gets new arguments.

    @contextlib.contextmanager
    def posed(self, layout: Layout) -> Iterator[Problem]:
        """Trace with the weights moved into their bounds. An error moves them back."""
        box = box_of(layout, self.bounds)
        with moved_into(box, layout):
            yield Problem(
                self.objective(layout),
                self.jit_compile,
                self.eager,
                box=box,
                fixed_loss=self.fixed_loss,
                layers=self.layers,
            )


@dataclass(eq=False)
class Run(Generic[P, S]):
    """One method at work on one problem."""

    method: str
    problem: Problem
    store: Store[S]
    #: Gives the solver and what its steps see, for the present problem and settings.
    prepare: Callable[[], tuple[Solver[P, S], P]]
    #: Takes a number of new iterations, before the user's code can see the optimizer.
    commit: Callable[[int], None] = lambda iterations: None
    #: Gives the weights their final values, if those are not the accepted point.
    finalise: Callable[[], None] | None = None
    #: Takes the result of the call.
    close: Callable[[Result], None] = lambda result: None
    #: Finds the first residual with a derivative that is not finite, and by which.
    first_bad_row: Callable[[np.ndarray], BadRow | None] = lambda point: None
    #: The iterations that it takes to use about as many rows as there are.
    epoch: int = 1

    def __post_init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Take up what the user's code may have changed."""
        self.solver, self.view = self.prepare()


@runtime_checkable
class Method(Protocol):
    """An optimizer that says how the drivers run it. Any other takes gradient steps."""

    def start_run(self, task: Task) -> Run:
        """Check that it can solve `task`, and get ready to."""
