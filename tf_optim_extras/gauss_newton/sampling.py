"""Whether a problem is too large for all its rows at once, and its samples if so."""

from typing import NamedTuple, cast

import numpy as np

from tf_optim_extras.gauss_newton import planning
from tf_optim_extras.problem import rows
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import GaussNewtonObjective

# The residuals in a sample. Fewer teach less, and the cost grows with their cube.
_SAMPLE = 2000
_LEAST_SAMPLE = 250
# Far from a fit, a small sample does as well. Each size has to be compiled.
_EARLY_SAMPLE, _EARLY_DRAWS = 1000, 60
# The operations in an iteration that counts as quick: a second, on two cores.
_QUICK = 10**11
# With no more unknowns, all rows cost a few dozen gradients, however many they are.
_FEW_UNKNOWNS = 256


class _SamplePlan(NamedTuple):
    #: How many rows are drawn from each table, by its length. See `problem.rows`.
    counts: dict[int, int]
    #: For each block of outputs, the rows that one of its drawn rows stands for.
    inflation: tuple[float, ...]


class Sampler:
    """Gives the problem on a sample of the rows, which depends on its number alone.

    Args:
        whole: the problem on all rows.
        wanted: the residuals in a sample, or None to choose.
        seed: that of the draws.
        max_bytes: the limit on a matrix.
    """

    def __init__(
        self, whole: Problem, wanted: int | None, seed: int, max_bytes: int
    ) -> None:
        self._whole, self._seed = whole, seed
        self._plan: _SamplePlan | None = None  # None stands for all rows.
        self._starts_small = False
        if wanted is None and whole.layout.size <= _FEW_UNKNOWNS:
            return
        survey, unknowns = planning.survey(whole, max_bytes), whole.layout.size
        self._survey, total = survey, sum(survey.sizes)
        size = min(wanted or _default_size(whole, survey, max_bytes), total)
        self._plan = _plan(whole, survey, size)
        if wanted is not None and wanted < total and self._plan is None:
            raise ValueError(
                f"rows={wanted} asks for a sample of the {total:,} residuals, but none "
                "can be drawn. For that, the data must be passed in `args` and be on "
                "one device, and each residual and its part of the loss must depend on "
                "one row alone."
            )
        saved = _work(size, survey, unknowns) - _work(_EARLY_SAMPLE, survey, unknowns)
        self._starts_small = (
            wanted is None and size >= 2 * _EARLY_SAMPLE and saved > _QUICK / 25
        )

    @property
    def is_needed(self) -> bool:
        """Whether all rows are too many for any iteration."""
        return self._plan is not None

    @property
    def epoch(self) -> int:
        """The iterations that draw about as many rows as there are."""
        return 1 if self._plan is None else round(max(self._plan.inflation))

    def __call__(self, number: int) -> Problem:
        whole, plan = self._whole, self._plan
        if self._starts_small and number < _EARLY_DRAWS:
            plan = _plan(whole, self._survey, _EARLY_SAMPLE)
        if plan is None:
            return whole
        random = np.random.default_rng([self._seed, number])
        chosen = {
            length: np.sort(random.choice(length, count, replace=False))
            for length, count in plan.counts.items()
        }
        args = rows.take(whole.arguments.packed(), chosen)
        objective = cast(GaussNewtonObjective, whole.objective)
        return whole.for_part(objective.on_sample(args, plan.inflation))


def _plan(problem: Problem, survey: planning.Survey, size: int) -> _SamplePlan | None:
    """Plan samples of this many residuals, unless that is all or none can be drawn."""
    if size >= sum(survey.sizes):
        return None
    if not (tables := problem.trace.noted("tables", lambda: _tables(problem, survey))):
        return None
    counts = _counts(tables, survey.sizes, size)
    if not (counts and cast(GaussNewtonObjective, problem.objective).can_sample()):
        return None
    return _SamplePlan(
        counts, tuple(t / counts[t] if t in counts else 1.0 for t in tables)
    )


def _work(residuals: int, survey: planning.Survey, unknowns: int) -> float:
    """Return the operations that forming and factorising the system takes."""
    side = min(residuals, unknowns)
    breadth = survey.breadth if residuals < unknowns else unknowns
    return residuals * side * breadth + side**3 / 3


def _default_size(problem: Problem, survey: planning.Survey, max_bytes: int) -> int:
    total, unknowns = sum(survey.sizes), problem.layout.size
    held = total * max(total, survey.breadth) if total < unknowns else unknowns**2
    is_quick = _work(total, survey, unknowns) <= _QUICK
    # A curve is fitted for its exact minimum, and needs few iterations.
    if 8 * held <= max_bytes and (is_quick or not planning.is_network(problem, total)):
        return total
    fitting = min(2 * planning.WHOLE_BYTES, max_bytes) // (8 * survey.breadth)
    # With few unknowns, more rows cost as little.
    return max(min(max(_SAMPLE, _SAMPLE**3 // unknowns**2), fitting), _LEAST_SAMPLE)


def _tables(problem: Problem, survey: planning.Survey) -> list[int | None] | None:
    """Return the table that each block follows, or None if there can be no sample."""
    objective = cast(GaussNewtonObjective, problem.objective)
    if objective.is_sharded(objective.args):
        return None
    lengths = sorted({survey.rows[i] for i in survey.leaders if i is not None})
    args = problem.arguments.packed()
    with objective.elsewhere(problem.box):
        return rows.tables_of(objective.outputs, args, lengths, problem.epsilon)


def _counts(tables: list[int | None], sizes: list[int], size: int) -> dict[int, int]:
    """Share out the sample. Small tables get more than their part, or stay whole."""
    residuals = dict.fromkeys(tables, 0)
    for table, own in zip(tables, sizes, strict=True):
        residuals[table] += own
    left = max(size - residuals.pop(None, 0), size / 2)
    rest, least, counts = sum(residuals.values()), left / 4 / max(len(residuals), 1), {}
    for table in sorted(cast(dict[int, int], residuals), key=residuals.__getitem__):
        own = residuals[table]
        count = min(max(round(max(left * own / rest, least) * table / own), 1), table)
        left, rest = left - count * own / table, rest - own
        if count < table:
            counts[table] = count
    return counts
