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
# The multiplications in an iteration that counts as quick: a second, on two cores.
_QUICK = 10**11
# With no more unknowns, all rows cost a few dozen gradients, however many they are.
_FEW_UNKNOWNS = 256


class SamplePlan(NamedTuple):
    #: How many rows are drawn from each table, by its length. See `problem.rows`.
    counts: dict[int, int]
    #: For each block of outputs, the rows that one of its drawn rows stands for.
    inflation: tuple[float, ...]

    @property
    def epoch(self) -> int:
        """The iterations that draw about as many rows as there are."""
        return round(max(self.inflation))


class Sampler:
    """Gives the problem on a sample of the rows, which depends on a number alone."""

    def __init__(self, whole: Problem, plan: SamplePlan, seed: int) -> None:
        self._whole, self._plan, self._seed = whole, plan, seed
        self._args = whole.arguments.packed()
        self._problem: Problem | None = None

    def __call__(self, number: int) -> Problem:
        random = np.random.default_rng([self._seed, number])
        chosen = {
            length: np.sort(random.choice(length, count, replace=False))
            for length, count in self._plan.counts.items()
        }
        args, whole = rows.take(self._args, chosen), self._whole
        if self._problem is None:
            objective = cast(GaussNewtonObjective, whole.objective)
            self._problem = whole.for_part(
                objective.on_sample(args, self._plan.inflation)
            )
        else:
            self._problem.feed(args)
        return self._problem


def plan_sample(
    problem: Problem, wanted: int | None, max_bytes: int
) -> SamplePlan | None:
    """Return the plan for samples of `wanted` residuals, or None to use all rows."""
    unknowns = problem.layout.size
    if wanted is None and unknowns <= _FEW_UNKNOWNS:
        return None
    survey = planning.survey(problem)
    total = sum(survey.sizes)
    size = wanted or _default_size(problem, survey, max_bytes)
    if size >= total:
        return None
    tables = problem.trace.noted("tables", lambda: _tables(problem, survey))
    counts = _counts(tables, survey.sizes, size) if tables else {}
    if counts and cast(GaussNewtonObjective, problem.objective).can_sample():
        return SamplePlan(
            counts, tuple(t / counts[t] if t in counts else 1.0 for t in tables)
        )
    if wanted is None:
        return None
    raise ValueError(
        f"rows={wanted} asks for a sample of the {total:,} residuals, but none can be "
        "drawn. For that, the data must be passed in `args` and be on one device, and "
        "each residual and its part of the loss must depend on one row alone."
    )


def _default_size(problem: Problem, survey: planning.Survey, max_bytes: int) -> int:
    total, unknowns = sum(survey.sizes), problem.layout.size
    side = min(total, unknowns)
    breadth = survey.breadth if total < unknowns else unknowns
    fits = 8 * side * max(side, breadth) <= max_bytes
    is_quick = total * side * breadth + side**3 / 3 <= _QUICK
    # A curve is fitted for its exact minimum, and needs few iterations.
    if fits and (is_quick or not planning.is_network(problem, total)):
        return total
    held = min(2 * planning.WHOLE_BYTES, max_bytes) // (8 * survey.breadth)
    # With few unknowns, more rows cost as little.
    return max(min(max(_SAMPLE, _SAMPLE**3 // unknowns**2), held), _LEAST_SAMPLE)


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
