"""The one test of a minimum, for a method that can do no more.

1. `newton` takes steps, off a saddle too, until no model of the loss promises a
   decrease beyond its rounding error.
2. `plateaus` moves each unknown in which the loss is flat.
3. `valleys` follows the directions in which only combinations of them are.

Any of the three may find a lower point, from which the method then goes on.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.problem.bounds import Box, free_gradient, has_other_constraint
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.solver import constraints, newton, plateaus, valleys
from tf_optim_extras.solver.newton import Landing, Surface
from tf_optim_extras.solver.plateaus import Adrift
from tf_optim_extras.solver.protocol import Evidence, Solver, State
from tf_optim_extras.solver.statuses import Ending, Status
from tf_optim_extras.tensors import Evaluation, epsilon, number, rounding_error

# A method goes on after unfinished Newton steps if they gained this share of the loss.
_WORTHWHILE = 1e-2
# How generous a method is to its own point, in what it calls noise.
_SLACK = 16.0
_ROUNDS_ALONE = 6
_UNDERFLOW = 1e-280, 1e-36  # In float64 and in float32.


class Finding(NamedTuple):
    """What the test has led to."""

    ending: Ending | None  # None if the method is to go on.
    at: Evaluation | None = None  # The point to go on from or end at, if it is new.


def examine(problem: Problem, solver: Solver, state: State) -> Finding:
    """Test the state's point. The weights are left at the last point that was tried."""
    layout, surface = problem.layout, _surface(problem)
    at, evidence = _on_host(state), _evidence(solver, state)
    if any(map(has_other_constraint, layout.given)):
        found = constraints.descend(surface, layout, problem.box, at.point)
        if found is None or found.promised is None:
            return Finding(None, surface.at(at.point) if found is None else found.at)
        return Finding(_verdict(found, surface.epsilon), found.at)
    finding = search(surface, at, evidence, layout.name_of)
    # A method without a model of the loss, such as Rprop, could lose what was gained.
    goes_alone = evidence is None and layout.size <= newton.DIMENSIONS
    for _ in range(_ROUNDS_ALONE * goes_alone):
        if finding.ending is None and finding.at is not None:
            finding = search(surface, finding.at, None, layout.name_of)
    if finding.ending is None or finding.ending.status != Status.MINIMUM:
        return finding
    if layout.epsilon <= epsilon(problem.info.dtype):
        return finding
    coarse = max(layout.given, key=lambda variable: epsilon(variable.dtype))
    advice = (
        f"That error comes from {_checks.describe_variable(coarse)}, which is less "
        'precise than the loss. To go further, create it with dtype="float64".'
    )
    return finding._replace(ending=finding.ending.adding(advice))


def search(
    surface: Surface,
    at: Evaluation,
    evidence: Evidence | None,
    name_of: Callable[[int], str],
) -> Finding:
    """Do what `examine` does, for any loss. `evidence` is the method's, if any."""
    precision, known = surface.epsilon, evidence or Evidence(math.inf)
    own = judge(at, known, precision)
    if known.noisy or (known.unbounded and at.value < 0):
        return Finding(own)
    start, again = surface.at(at.point), surface.at(at.point)
    if abs(start.value - again.value) > math.sqrt(precision) * abs(start.value):
        return Finding(Ending.of(Status.NOISY))
    if not math.isfinite(start.value):
        return Finding(unfinished(precision))
    found = newton.descend(surface, start, known.scale)
    found = found._replace(noise=max(found.noise, known.noise / _SLACK))
    gain = start.value - found.at.value
    # A method with a model of its own keeps its point, unless it is clearly beaten.
    noise = max(surface.rounding(start), known.noise, 4 * found.hessian.jitter)
    new = found.at if evidence is None or gain > noise else None
    if new is None and own.status == Status.MINIMUM:
        ending = own
    elif found.promised is not None:
        ending = _verdict(found, precision)
    elif evidence is None or gain > _WORTHWHILE * abs(start.value):
        return Finding(None, new)
    else:
        return Finding(unfinished(precision), new)
    has_jacobian = known.scale is not None  # It resolves what differences cannot.
    return _unless_flat(surface, found, Finding(ending, new), name_of, has_jacobian)


def _unless_flat(
    surface: Surface,
    found: Landing,
    finding: Finding,
    name_of: Callable[[int], str],
    has_jacobian: bool,
) -> Finding:
    """Return `finding`, unless the loss is flat at its point for a bad reason."""

    def blaming(status: Status, unknown: int) -> Finding:
        return finding._replace(ending=Ending.of(status, name=name_of(unknown)))

    at, noise, precision = found.at, found.noise, surface.epsilon
    is_claimed = finding.ending and finding.ending.status == Status.MINIMUM
    with np.errstate(over="ignore"):
        slope = np.abs(at.point * free_gradient(surface.box, at)).sum()
    if not is_claimed and min(slope, found.promised or 0) > abs(at.value) / 1e4:
        return finding  # It is not flat at all, as at a kink.
    if noise > abs(at.value) / 1e3:
        # Little but rounding is left. That is an exact fit only if it can be far more.
        least, most = _contrasts(surface, at)
        # After one, a term that has died out was not needed. Underflow is no fit.
        if least * precision > noise > _UNDERFLOW[precision > 1e-10]:
            # What is left may still be far above the noise, and lie up a valley.
            seen = is_claimed and not has_jacobian and valleys.glance(surface, found)
            if isinstance(seen, Evaluation):
                return Finding(None, seen)
            if seen:
                doubt = Ending.of(Status.NO_MINIMUM, precision=_single(precision))
                return finding._replace(ending=doubt)
            return finding
        if is_claimed and at.value and noise > max(abs(at.value) / 10, most / 100):
            return blaming(Status.TOO_COARSE, _coarsest(at))
    flat = plateaus.search(surface, found) or valleys.search(surface, found)
    if isinstance(flat, Adrift):
        return blaming(*flat)
    if flat is not None:
        return Finding(None, flat)
    if is_claimed and at.value and _curves_down(found):
        # The slopes show a saddle, and the values do not: one of them is rounding.
        return blaming(Status.TOO_COARSE, _coarsest(at))
    return finding


def judge(at: Evaluation, evidence: Evidence, precision: float) -> Ending:
    """Tell a minimum from a stall. `at` has the gradient of the free unknowns."""
    if evidence.noisy:
        return Ending.of(Status.NOISY)
    if evidence.unbounded:
        return Ending.of(Status.UNBOUNDED, loss=at.value)
    rounding = max(rounding_error(at, precision), evidence.noise)
    if evidence.promised <= rounding < math.inf:
        return Ending.of(Status.MINIMUM, promised=evidence.promised, rounding=rounding)
    return Ending.of(Status.NO_MINIMUM, precision=_single(precision))


def unfinished(precision: float) -> Ending:
    """Return the ending of a run to which the test keeps showing lower points."""
    return Ending.of(Status.CREEPING, precision=_single(precision))


def ending_of(solver: Solver, state: State, precision: float) -> Ending:
    """Put a state into words. It evaluates nothing, so it needs no driver."""
    status = Status(int(number(state.status)))
    if status == Status.NO_LOWER_POINT:
        evidence = solver.evidence(state) or Evidence(promised=math.inf)
        return judge(_on_host(state), evidence, precision)
    loss, has_moved = number(state.value), number(state.iterations)
    if status == Status.ZERO_GRADIENT and loss and not has_moved:
        return Ending.of(Status.UNTESTED)
    return worded(solver, status, loss, number(state.gradient_norm))


def worded(solver: Solver, status: Status, loss: float, norm: float) -> Ending:
    """Put into words a status that needs no test."""
    limit, who = solver.limit(status), "The `stopping_condition`"
    return Ending.of(status, loss=loss, norm=norm, limit=limit, who=who)


def _contrasts(surface: Surface, at: Evaluation) -> list[float]:
    """Return how the loss changes as the unknowns shrink alike or not, least first."""
    factors = 0.5, np.random.default_rng(0).uniform(0.4, 0.9, len(at.point))
    changes = [
        abs(surface.at(factor * at.point).value - at.value) for factor in factors
    ]
    return sorted(change if math.isfinite(change) else math.inf for change in changes)


def _curves_down(found: Landing) -> bool:
    """Whether the Hessian has an eigenvalue that is clearly negative."""
    values = found.hessian.values
    clear = max(values.max(initial=0) / 2, 1e3 * found.noise, abs(found.at.value) / 100)
    return bool(-values.min(initial=0) > clear)


def _coarsest(at: Evaluation) -> int:
    """Return the unknown whose last digit changes the loss most."""
    return int(np.argmax(np.abs(at.point * at.gradient)))


def _verdict(found: Landing, precision: float) -> Ending:
    promised = math.inf if found.promised is None else found.promised
    # A loss of 0 hides any decrease that underflows.
    noise = max(found.noise, _UNDERFLOW[precision > 1e-10] * (found.at.value == 0))
    if promised <= noise < math.inf:
        return Ending.of(Status.MINIMUM, promised=promised, rounding=noise)
    return Ending.of(Status.NO_MINIMUM, precision=_single(precision))


def _single(precision: float) -> str:
    advice = (
        'float32 rounding (call `keras.config.set_floatx("float64")` before you build '
        "the model), "
    )
    return advice * (precision > 1e-10)


def _evidence(solver: Solver, state: State) -> Evidence | None:
    status = number(state.status)
    if status == Status.ZERO_GRADIENT:
        return Evidence(promised=0.0)
    return solver.evidence(state) if status == Status.NO_LOWER_POINT else None


def _surface(problem: Problem) -> Surface:
    """Return the loss, which is NaN where the test has strayed out of its domain."""

    def evaluate(point: np.ndarray) -> Evaluation:
        problem.checks += 1
        try:
            return problem.evaluate(point)
        except (tf.errors.OpError, ArithmeticError, ValueError):
            terms = np.full(problem.loss.terms, math.nan)
            return Evaluation(point, math.nan, point * math.nan, terms)

    unlimited = Box(*np.full((2, problem.layout.size), [[-np.inf], [np.inf]]))
    return Surface(evaluate, (problem.box or unlimited).on_host(), problem.epsilon)


def _on_host(state: State) -> Evaluation:
    point, gradient = (
        np.asarray(part.numpy() if tf.is_tensor(part) else part, np.float64)
        for part in (state.point, state.gradient)
    )
    # Larger entries than the projected gradient's belong to weights on their bounds.
    gradient = np.where(np.abs(gradient) <= number(state.gradient_norm), gradient, 0)
    return Evaluation(point, number(state.value), gradient, np.zeros(0))
