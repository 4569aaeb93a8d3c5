"""The one set of statuses, and their words."""

import enum
import functools
import operator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import devices
from tf_optim_extras.operations import ops_of
from tf_optim_extras.problem.differences import MOST_UNKNOWNS
from tf_optim_extras.result import StatusName
from tf_optim_extras.variables import Layout


class Status(enum.IntEnum):
    """How a run stands. The numbers are saved, so they are fixed."""

    RUNNING = 0
    SMALL_GRADIENT = 1
    SMALL_DECREASE = 2  # Relative to the loss.
    #: The method can do no more. `minimum` decides what that means.
    NO_LOWER_POINT = 3
    NON_FINITE = 4
    #: The point is new, so the next step only evaluates it.
    UNEVALUATED = 5
    #: The run goes on once `Solver.rescale` has measured the unknowns' scales.
    UNSCALED = 6
    SMALL_STEP = 7
    SMALL_ABSOLUTE_DECREASE = 8
    SMALL_GAIN = 9
    ZERO_GRADIENT = 10
    DIVERGED = 11
    AT_THE_EDGE = 12
    INFINITE_JACOBIAN = 13
    STOPPED = 14
    LEFT_THE_DOMAIN = 28
    # What the test of a minimum finds.
    MINIMUM = 15
    NO_MINIMUM = 16
    NOISY = 17
    UNBOUNDED = 18
    PLATEAU = 19
    RUN_OFF = 20
    TOO_COARSE = 25
    AT_A_JUMP = 26
    UNTESTED = 27
    # What only a driver can know.
    AT_THE_TARGET = 21
    CHANGED = 22
    CREEPING = 23
    NO_GRADIENT = 24


#: The statuses of a run that has not ended.
UNFINISHED = Status.RUNNING, Status.UNEVALUATED, Status.UNSCALED

#: Those with which a method asks for the test of a minimum.
DOUBTFUL = (
    Status.NO_LOWER_POINT,
    Status.ZERO_GRADIENT,
    Status.SMALL_GAIN,
    Status.AT_THE_EDGE,
)

_GO_ON: tuple[StatusName, str] = (
    "max_iterations",
    "The run has not ended: the largest gradient entry is {norm:.3g}. Run more "
    "iterations to go on from here.",
)
_FAILED_UPDATE = (
    "An update led to a loss or gradient that is not finite, so the weights are at the "
    "last finite point."
)
_WORDS: dict[Status, tuple[StatusName, str]] = dict.fromkeys(UNFINISHED, _GO_ON) | {
    Status.SMALL_GRADIENT: (
        "converged",
        "The largest gradient entry, {norm:.3g}, is within the {limit}.",
    ),
    Status.SMALL_DECREASE: (
        "converged",
        "The last relative decrease is within the {limit}. The largest gradient entry "
        "is {norm:.3g}.",
    ),
    Status.SMALL_ABSOLUTE_DECREASE: (
        "converged",
        "The last decrease is within the {limit}. The largest gradient entry is "
        "{norm:.3g}.",
    ),
    Status.SMALL_STEP: (
        "converged",
        "The last change of any weight is within the {limit}. The largest gradient "
        "entry is {norm:.3g}.",
    ),
    Status.SMALL_GAIN: (
        "converged",
        "The default `x_tolerance` or `f_relative_tolerance` is met, and a restart "
        "with rescaled unknowns gained less than {limit} of the loss.",
    ),
    Status.ZERO_GRADIENT: (
        "converged",
        "The gradient is zero for every weight that is free.",
    ),
    Status.MINIMUM: (
        "converged",
        "No lower point was found, and the predicted decrease, {promised:.3g}, is "
        "within the loss's rounding error of {rounding:.3g}.",
    ),
    Status.AT_THE_TARGET: (
        "converged",
        "The loss has reached the target of {target:.3g}.",
    ),
    Status.NO_MINIMUM: (
        "stalled",
        "No lower point was found, even after rescaling the unknowns, but this does "
        "not look like a minimum. The likely cause is {precision}a loss that is not "
        "smooth here (a kink of `abs` or ReLU, or a pole at which it is unbounded "
        "below), a wrong gradient (`stop_gradient`, NumPy inside the loss), or a "
        "minimum at the edge of the loss's domain, which needs `bounds`.",
    ),
    Status.NOISY: (
        "stalled",
        "The loss is noisy: it differs at one and the same point. Take dropout and "
        "random sampling out of it.",
    ),
    Status.UNBOUNDED: (
        "stalled",
        "The loss is {loss:.3g}, and its slope stays negative as far as the search "
        "reaches. So it is probably unbounded below, or has a wrong gradient. Check "
        "its sign.",
    ),
    Status.CREEPING: (
        "stalled",
        "This is no minimum, but the method can do no more, and Newton steps only "
        "creep. The likely cause is {precision}a loss that is not smooth here (a kink "
        "of `abs` or ReLU, or a pole), a wrong gradient, or a long and narrow valley.",
    ),
    Status.PLATEAU: (
        "stalled",
        "The run is on a plateau: {name} has no effect on the loss here, as when an "
        "exponential has decayed to nothing, and moving it found no lower point. Start "
        "nearer to the solution, or set `bounds`.",
    ),
    Status.RUN_OFF: (
        "stalled",
        "The run is in a valley whose end rounding hides: {name} can be doubled or "
        "halved, and other unknowns make up for it. They are probably running off to "
        "infinity. Start nearer to the solution, set `bounds`, or use fewer unknowns.",
    ),
    Status.AT_A_JUMP: (
        "stalled",
        "The loss falls with {name} right up to a jump, a pole or the edge of its "
        "domain. Give an edge as `bounds`, and check that the loss is not unbounded.",
    ),
    Status.TOO_COARSE: (
        "stalled",
        "Rounding hides whether this is a minimum: the last digit of {name} changes "
        "the loss too much, as that of a huge frequency does. Start nearer to the "
        "solution, or set `bounds`.",
    ),
    Status.UNTESTED: (
        "stalled",
        "The gradient is zero at the starting weights, which may be a saddle or a "
        "plateau, as when all are 0. Start elsewhere, or use `fit_full_batch` or "
        "`minimize`, which can test that.",
    ),
    Status.NO_GRADIENT: (
        "non_finite",
        "The loss is finite at these weights, but its "
        "derivative by {name} is not{where}. Finite differences cannot stand in, since "
        "{reason}. Look for a power, root or logarithm at 0, an overflow, and the "
        "unused branch of a `where`.",
    ),
    Status.INFINITE_JACOBIAN: (
        "stalled",
        "The Jacobian is not finite here, or its squares overflow, although the "
        "gradient is finite. Rescale the residuals, or start elsewhere.",
    ),
    Status.NON_FINITE: (
        "non_finite",
        "The loss or its gradient is not finite at the starting weights, which are "
        "unchanged. Look for NaN or infinity in the data, and for a logarithm, root or "
        "division outside its domain.",
    ),
    Status.DIVERGED: ("non_finite", f"{_FAILED_UPDATE} Lower the learning rate."),
    Status.AT_THE_EDGE: (
        "non_finite",
        f"{_FAILED_UPDATE} The shortest step did so too. If this is the edge of the "
        "loss's domain, give it as `bounds`.",
    ),
    Status.LEFT_THE_DOMAIN: (
        "non_finite",
        "Steps on samples of the rows led to a loss or gradient that is not finite on "
        "others, so the weights are at the last point that was tested on all rows. "
        "Keep the function within its domain by `bounds` or by its form, or raise "
        "`rows`.",
    ),
    Status.STOPPED: ("stopped", "{who} asked to stop."),
    Status.CHANGED: (
        "stopped",
        "The run had ended as {before!r}, but the weights or the data were then "
        "changed, as by a callback. Run again to go on from here.",
    ),
}


class Ending(NamedTuple):
    """A status, and its reason in words."""

    status: Status
    message: str

    @classmethod
    def of(cls, status: Status, **figures: float | str) -> "Ending":
        """Put a status into words, with the figures that those mention."""
        return cls(status, _WORDS[status][1].format(**figures))

    @property
    def name(self) -> StatusName:
        """The status as a `Result` gives it."""
        return _WORDS[self.status][0]

    def adding(self, sentences: str) -> "Ending":
        """Return it with more words."""
        return self._replace(message=f"{self.message} {sentences}")

    def under_tf32(self) -> "Ending":
        """Return the ending for a loss whose products TensorFloat-32 has rounded."""
        if self.name == "stalled":
            return self.adding(
                f"TensorFloat-32 may be the cause too. {devices.TF32_ADVICE}"
            )
        if self.status not in (Status.MINIMUM, Status.SMALL_GAIN):
            return self
        return Ending(
            Status.NO_MINIMUM,
            "No lower point was found, but TensorFloat-32 leaves the loss's matrix "
            "products only 3 digits, so this need not be a minimum. "
            f"{devices.TF32_ADVICE}",
        )


def no_gradient(layout: Layout, unknowns: np.ndarray, row: int | None = None) -> Ending:
    """Return the ending for unknowns whose derivatives nothing could supply."""
    reason = "the loss is not finite beside them, or is split among replicas"
    if len(unknowns) > MOST_UNKNOWNS:
        reason = (
            f"{len(unknowns):,} unknowns need them, and the limit is {MOST_UNKNOWNS}"
        )
    name = layout.name_of(int(unknowns[0]))
    where = "" if row is None else f", first for residual {row}"
    return Ending.of(Status.NO_GRADIENT, name=name, where=where, reason=reason)


def last_that_holds(*cases: tuple[tf.Tensor, Status]) -> tf.Tensor:
    """Return the status of the last case whose condition holds, or `RUNNING`."""
    xp = ops_of(cases[0][0])
    status = xp.count(Status.RUNNING)
    for holds, code in cases:
        status = xp.where(holds, xp.count(code), status)
    return status


def by_gradient(
    norm: tf.Tensor, tolerance: tf.Tensor
) -> list[tuple[tf.Tensor, Status]]:
    """Return the cases for `last_that_holds`. Without a tolerance, 0 proves nothing."""
    return [
        (norm == 0, Status.ZERO_GRADIENT),
        ((norm <= tolerance) & (tolerance > 0), Status.SMALL_GRADIENT),
    ]


def is_one_of(status: tf.Tensor, *codes: Status) -> tf.Tensor:
    """Whether a status, as a tensor, is among `codes`."""
    return functools.reduce(operator.or_, (status == code for code in codes))
