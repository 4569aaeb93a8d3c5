"""One iteration of Levenberg-Marquardt, in NumPy.

    r, J    the residuals, and their Jacobian
    λ       the damping
    D       the scale: a diagonal that says what counts as a long step

An iteration solves (JᵀJ + λD²)v = −Jᵀr, starting at the last λ and raising it until
the loss falls. If the predicted decrease sinks into rounding first, that may only mean
that λ or D hides the way down. So a second search, the sweep, gives each column unit
length and tries every damping from the least upwards. Only the sweep can end a run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras.gauss_newton.step import Damped, DampedStep, Effort
from tf_optim_extras.gauss_newton.systems import System, Vector
from tf_optim_extras.operations import ops_of
from tf_optim_extras.problem.bounds import Box, free_gradient
from tf_optim_extras.solver.protocol import Evidence, Solver
from tf_optim_extras.solver.statuses import Status
from tf_optim_extras.tensors import Evaluation

# A network's Jacobian costs as much as dozens of corrections, and a curve fit's as few.
_FOR_NETWORKS = Effort(corrections=24, secants=10, misses=2)
_FOR_CURVE_FITS = Effort(corrections=12, secants=1, misses=0)
# A curve fit's step is refused if its first correction is over this share of it.
_MOST_ACCELERATION = 0.5
_FIRST_DAMPING = 1e-2
#: Damping beyond this leaves no step.
MOST_DAMPING = 1e40
#: A damping within this factor of one that failed is likely to fail too.
NEAR_UNRESOLVED = 3.0
# With the first damping, this keeps a first step to a tenth of each unknown.
_CAUTION = 50.0
# How far from the rest a weight's column or size must be to get its own scale.
_OUTLIER = 100.0
# Below this a loss's own arithmetic underflows.
_SMALLEST_LOSS = 1e-290
# How far beyond its estimate a rounding error may be.
_SLACK = 64.0


class LeastSquares(NamedTuple):
    """The problem as an iteration sees it, in float64 arrays."""

    evaluate: Callable[[Vector], Evaluation]
    #: The same, for a point that the last system may have probed.
    evaluate_trial: Callable[[Vector], Evaluation]
    #: The flag asks for a system that resolves more than JᵀJ does, if there is one.
    linearise: Callable[[Evaluation, bool], System]
    box: Box | None
    epsilon: float  # Of the least precise of the residuals and the variables.
    rows: int  # The number of residuals.
    #: Whether the unknowns are a network's weights, and not each in its own unit.
    is_network: bool = False
    has_penalty: bool = False  # An L2 regulariser.


class Memory(NamedTuple):
    """What a run learns, and saves."""

    damping: float  # 0 before the first iteration.
    polished: float  # The last step's predicted decrease, if within rounding.
    unresolved: float  # The last damping at which a factorisation failed, or 0.
    max_norms: Vector  # The largest norm so far of each of J's columns.
    magnitudes: Vector  # The largest size so far of each unknown.
    # For `sampled_solver`:
    carry: Vector  # The last step, before it was shortened.
    draws: float = 0.0  # The samples so far.
    level: float = 0.0  # The running mean of the logarithm of their losses.
    record: float = 0.0  # That mean, when it had last halved.
    idle: float = 0.0  # About the iterations that it takes to halve, or 0 at first.

    @classmethod
    def blank(cls, unknowns: int) -> "Memory":
        """Return the memory of a new run."""
        return cls(0.0, 0.0, 0.0, *np.zeros((3, unknowns)))

    def seeing(self, norms: Vector, point: Vector) -> "Memory":
        """Return it with the norms of another J's columns, and another point."""
        grown = np.isfinite(norms) & (norms > self.max_norms)
        return self._replace(
            max_norms=np.where(grown, norms, self.max_norms),
            magnitudes=np.maximum(self.magnitudes, np.abs(point)),
        )


class LMState(NamedTuple):
    point: Vector
    value: float
    gradient: Vector
    terms: Vector
    memory: Memory
    gradient_norm: float = math.inf
    status: Status = Status.UNEVALUATED
    iterations: int = 0
    evaluations: int = 0
    evidence: Evidence | None = None

    @classmethod
    def at(cls, point: tf.Tensor) -> "LMState":
        """Return the state of a new run."""
        start = np.asarray(point, np.float64)
        return cls(start, math.nan, start, np.zeros(0), Memory.blank(len(start)))


@dataclass(frozen=True)
class LMSolver(Solver[LeastSquares, LMState]):
    """It runs in Python: compiling the iteration would cost more than it saves."""

    tolerance: float = 0.0
    loss_tolerance: float = 0.0
    compiles = False

    def init(self, point: tf.Tensor) -> LMState:
        return LMState.at(point)

    def step(self, problem: LeastSquares, state: LMState) -> tuple[LMState, Vector]:
        with np.errstate(all="ignore"):
            if state.status == Status.UNEVALUATED:
                state = evaluated(problem.evaluate, state)
            else:
                state = self._iterate(problem, state)
            return judged(state, problem.box, self.tolerance), state.terms

    def evidence(self, state: LMState) -> Evidence | None:
        return state.evidence

    def _iterate(self, problem: LeastSquares, state: LMState) -> LMState:
        """Move to a lower point, or find why there is none."""
        at, memory = Evaluation(*state[:4]), state.memory
        damping = memory.damping if memory.damping > 0 else _FIRST_DAMPING
        system = problem.linearise(at, damping < NEAR_UNRESOLVED * memory.unresolved)
        memory = memory.seeing(system.norms, at.point)
        if problem.is_network:
            scale = shared_scale(system.norms, memory, at)
        else:
            scale = own_scales(system.norms, memory.magnitudes, at.value)
        search = _DampingSearch(problem, system, at, memory)
        if found := search.run(scale, damping):
            exact = (
                abs(at.value - found.value - search.predicted) < 1e-2 * search.predicted
            )
            factor = 1.5 if search.damping > damping else 10 if exact else 3
            # Less would only let rounding push redundant unknowns far out.
            is_enough = search.is_undamped and search.damping < problem.epsilon ** (
                2 / 3
            )
            damping = search.damping / (1 if is_enough else factor)
        elif (found := search.sweep()) and not search.flat:
            # A sweep's damping belongs to another scale. Its success says only "less".
            damping /= 100
        memory = memory._replace(
            damping=max(damping, problem.epsilon**2), unresolved=search.unresolved
        )
        state = state._replace(
            memory=memory, evaluations=state.evaluations + search.evaluations + 1
        )
        if found is None:
            if not math.isfinite(system.norms.sum()):
                return state._replace(status=Status.INFINITE_JACOBIAN)
            return state._replace(
                status=Status.NO_LOWER_POINT, evidence=search.evidence()
            )
        gain = max(at.value - found.value, search.predicted)
        small = self.loss_tolerance > 0 and gain <= self.loss_tolerance * abs(at.value)
        return state._replace(
            **found._asdict(),
            memory=memory._replace(polished=search.predicted if search.flat else 0.0),
            status=Status.SMALL_DECREASE if small else Status.RUNNING,
            iterations=state.iterations + 1,
        )


def evaluated(evaluate: Callable[[Vector], Evaluation], state: LMState) -> LMState:
    """Answer the status `UNEVALUATED`."""
    at, spent = evaluate(state.point), state.evaluations + 1
    return state._replace(**at._asdict(), status=Status.RUNNING, evaluations=spent)


def judged(state: LMState, box: Box | None, tolerance: float) -> LMState:
    """Fill in the gradient norm, and apply the tests that need no linear model."""
    if not (at := Evaluation(*state[:4])).is_finite():
        return state._replace(status=Status.NON_FINITE, gradient_norm=math.inf)
    norm = np.abs(free_gradient(box, at)).max()
    small = tolerance > 0 and norm <= tolerance
    status = Status.SMALL_GRADIENT if small else state.status
    return state._replace(status=status, gradient_norm=norm)


class _DampingSearch:
    """Raises the damping until a step lowers the loss, and notes what it sees."""

    def __init__(
        self, problem: LeastSquares, system: System, at: Evaluation, memory: Memory
    ) -> None:
        self._problem, self._system, self._at, self._memory = (
            problem,
            system,
            at,
            memory,
        )
        self._rounding = self._rounding_at(at.point)
        self.evaluations = 0
        #: Those of the last step.
        self.damping = self.predicted = 0.0
        #: Whether the damping has made next to no difference to it.
        self.is_undamped = False
        self.unresolved = memory.unresolved
        #: Whether a sweep's first step predicted a decrease within rounding.
        self.flat = False
        # The most that a parabola through a sweep's refused step promised, and the
        # largest rise in a sweep that looked like noise.
        self._gain = self._jitter = 0.0

    def sweep(self) -> Evaluation | None:
        """Try all dampings, with columns of unit length."""
        least = max(self._problem.epsilon**2, self._system.least_damping)
        return self.run(_unit_columns(self._system.norms), least, sweep=True)

    def run(
        self, scale: Vector, damping: float, sweep: bool = False
    ) -> Evaluation | None:
        """Return a lower point, or None once no higher damping can give one."""
        if not math.isfinite(self._rounding):
            return None
        steps = Damped(self._system, self._at, self._problem.box, scale)
        growth, is_first = 3.0, True
        while True:
            step = steps.solve(damping)
            self.damping, self.predicted = damping, step.predicted
            # The two differ by λ‖Dv‖².
            self.is_undamped = step.predicted - step.slope / 2 < 1e-4 * step.predicted
            if not sweep and not math.isfinite(step.predicted):
                self.unresolved = damping
            if abs(step.predicted) <= self._rounding:
                self.flat = sweep and is_first
                return self._polish(step) if self.flat else None
            if step.predicted > 0 and (found := self._try(steps, step, sweep)):
                return found
            if damping > MOST_DAMPING:
                return None
            damping *= 10 if sweep else growth
            growth, is_first = min(2 * growth, 16.0), False

    def _try(self, steps: Damped, step: DampedStep, sweep: bool) -> Evaluation | None:
        at, is_network = self._at, self._problem.is_network
        best = steps.correct(step, _FOR_NETWORKS if is_network else _FOR_CURVE_FITS)
        self.evaluations += best.evaluations
        rise = best.plain_value - at.value
        if sweep:
            gain = step.slope**2 / (4 * max(rise + step.slope, step.slope))
            self._gain = np.maximum(
                self._gain, gain if math.isfinite(rise) else math.inf
            )
            if (
                8 * step.predicted
                < rise
                < math.sqrt(self._problem.epsilon) * abs(at.value)
            ):
                self._jitter = max(self._jitter, rise)
        elif not is_network and not (
            best.acceleration <= _MOST_ACCELERATION or -rise >= step.predicted
        ):
            return None
        # A huge step in a direction that changes nothing lowers only the rounding.
        margin = 16 * max(self._rounding_at(best.point) - 2 * self._rounding, 0.0)
        ceiling = at.value - (margin + self._rounding if sweep else margin)
        return (
            self._evaluated_below(best.point, ceiling) if best.value < ceiling else None
        )

    def _polish(self, step: DampedStep) -> Evaluation | None:
        """Take a step that the loss is too coarse to show.

        Such steps add digits to the unknowns for as long as they shrink. And a bound
        may be a negligible step away, with the minimum on it.
        """
        predicted, last = step.predicted, self._memory.polished
        shrinks = predicted > 1e-9 * self._rounding and (
            last <= 0 or predicted < last / 2
        )
        if not (shrinks or (step.pinned and predicted > 0 and last <= 0)):
            return None
        value = self._at.value
        allowance = min(self._rounding, 1024 * self._problem.epsilon * abs(value))
        return self._evaluated_below(step.end, value + allowance)

    def _evaluated_below(self, point: Vector, ceiling: float) -> Evaluation | None:
        self.evaluations += 1
        found = self._problem.evaluate_trial(point)
        return found if found.is_finite() and found.value < ceiling else None

    def _rounding_at(self, point: Vector) -> float:
        problem, size, norms = self._problem, abs(self._at.value), self._system.norms
        rounding = loss_rounding(size, norms, point, problem.rows, problem.epsilon)
        return rounding + _SMALLEST_LOSS

    def evidence(self) -> Evidence:
        """Say what a sweep that found nothing has shown.

        At a minimum with residuals left and a singular J, the undamped model predicts
        a decrease that does not exist. Then the slope must decide.
        """
        at, norms, box = self._at, self._system.norms, self._problem.box
        # What the best move of a single unknown would gain.
        promised = np.max((free_gradient(box, at) / (2 * _unit_columns(norms))) ** 2)
        if self._gain > 0:
            promised = min(promised, self._gain)
        if self.flat:
            promised = abs(self.predicted)
        noise = max(_SLACK * self._rounding, 4 * self._jitter)
        # A column of nearly zeros does not mean that a huge move is harmless.
        sizes = np.where(self._memory.magnitudes > 0, self._memory.magnitudes, np.inf)
        scale = np.fmin(np.sqrt(abs(at.value)) / (10 * norms), sizes)
        scale = np.where(scale < np.inf, scale, 1e-3)
        scale = np.maximum(scale, 4 * self._problem.epsilon ** (2 / 3) * abs(at.point))
        return Evidence(promised, noise, scale=scale)


def residual_rounding(norms: Vector, point: Vector, precision: float) -> float:
    """Return what rounding each unknown does to ‖r‖. Their errors partly cancel."""
    xp = ops_of(norms)
    return precision * xp.sqrt(xp.reduce_sum((norms * point) ** 2, 0))


def loss_rounding(
    size: float, norms: Vector, point: Vector, rows: int | Vector, precision: float
) -> float:
    """Estimate the loss's rounding error: its own, and that of the residuals."""
    blur = residual_rounding(norms, point, precision)
    crossed = 2 * blur * ops_of(norms).sqrt(size / rows)
    return 4 * precision * size + crossed + blur * blur


def _unit_columns(norms: Vector) -> Vector:
    """Give each column unit length. An unknown that has no effect does not move."""
    xp = ops_of(norms)
    return xp.where(norms > 0, norms, xp.ones_like(norms))


def own_scales(norms: Vector, magnitudes: Vector, loss: float) -> Vector:
    """Return a D that follows each unknown's unit.

    By its column alone, an unknown with little effect would take a huge step, to where
    it has none: a rate that kills its exponential, a peak beside the data. So relative
    changes stay small far from a fit.
    """
    xp = ops_of(norms)
    relative = _CAUTION * xp.sqrt(abs(loss)) / magnitudes
    return xp.maximum(
        _unit_columns(norms), xp.where(magnitudes > 0, relative, magnitudes)
    )


def shared_scale(_: Vector, memory: Memory, at: Evaluation) -> Vector:
    """Return a network's D: one scale for all, but for unknowns in other units.

    With any D that follows each weight's own size or column, some weights run off and
    saturate their units, and the loss ends many powers of ten higher.
    """
    large = np.maximum(np.abs(at.point) / _OUTLIER, 1.0)
    return np.maximum(typical_norm(memory) / large, memory.max_norms / _OUTLIER)


def typical_norm(memory: Memory) -> float:
    """Return the geometric mean of the norms of the columns that are not 0."""
    logs = np.log(_unit_columns(memory.max_norms))
    return np.exp(np.sum(logs) / max(np.count_nonzero(memory.max_norms), 1))
