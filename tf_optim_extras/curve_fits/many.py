"""Many fits: all in step, and then further attempts for those that look wrong."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from tf_optim_extras import devices
from tf_optim_extras._types import Switch
from tf_optim_extras.curve_fits import finishing, single
from tf_optim_extras.curve_fits.solutions import FitOptions, Solutions
from tf_optim_extras.curves import affine, descent, search, symmetries
from tf_optim_extras.curves.compiled import CompiledDescent
from tf_optim_extras.curves.draws import Draws
from tf_optim_extras.curves.model import Curves, squares
from tf_optim_extras.drivers.loop import progress_bar
from tf_optim_extras.gauss_newton.lockstep import Ends
from tf_optim_extras.solver.statuses import Status

# From this many entries in all Jacobians, XLA repays the seconds of compiling.
_WORTH_COMPILING = 2 * 10**7
# A compiled chunk waits for its slowest fit. So those that need more go on together.
_FIRST_ITERATIONS = 5
# The fits that get a search of their own in each round.
_SEARCHED = 3
# After so many suspects in a row that are no aliases, the lesser ones are not checked.
_CLEARED = 3
# The starts that a round tries on each doubtful fit, beside the searches' results.
_VARIANTS = 48
# A fall of χ² by this many variances is no accident of the noise.
_SIGNIFICANT = 30.0


class ManyFits:
    """Holds the best attempt so far at each fit."""

    def __init__(
        self, curves: Curves, starts: np.ndarray, options: FitOptions, verbose: Switch
    ) -> None:
        self._curves, self._options, self._verbose = curves, options, verbose
        self._count, self._size = len(curves.y), starts.shape[1]
        self._starts = np.broadcast_to(starts, (self._count, self._size))
        self._is_open = np.isnan(starts).any()
        #: Whether a fit may have got its start from us.
        self._is_ours = np.full(self._count, self._is_open)
        self._absolute_sigma = options.noise.absolute_sigma
        self._random = np.random.default_rng(options.seed)
        self._best = Solutions.failed(self._count, self._size)
        #: Whether a fit has had a search of its own, or cannot be fitted at all.
        self._is_settled = np.zeros(self._count, bool)
        self._is_settled |= curves.rows < np.sum(curves.low < curves.high, 1)
        #: The searches' results, and the unknowns that they found to be affine.
        self._pool, self._affine = np.zeros((0, self._size)), list[int]()
        #: The lengths of J's columns where each fit's last descent has ended.
        self._norms = np.zeros((self._count, self._size))
        self._compiled: CompiledDescent | None = None

    def run(self, jit_compile: Switch) -> Solutions:
        """Fit them all. Those that fail get NaN."""
        best, options = self._best, self._options
        possible = np.flatnonzero(~self._is_settled)
        if self._is_open:
            for fit in self._strongest(possible):
                self._search(fit)
        self._compile(possible, jit_compile)
        if options.robust:
            for block in self._shown(np.split(possible, len(possible))):
                self._robustly(block[0])
        else:
            for block in self._shown(self._blocks(possible)):
                self._descend(block, self._starts_for(block, self._pool))
            if not self._is_open:
                self._undo_leaps()
            self._try_again()
            self._make_alike()
        has_failed = best.status != Status.MINIMUM
        for array in best[:-1]:
            array[has_failed] = np.nan
        return best

    def _blocks(self, fits: np.ndarray) -> list[np.ndarray]:
        """Split the fits into parts of about half a second."""
        residuals = 2**22 if self._compiled else 2**19
        size = max(residuals // self._curves.function.size, 1)
        return [fits[start : start + size] for start in range(0, len(fits), size)]

    def _by_block(
        self, measure: Callable[[Curves, np.ndarray], np.ndarray], fits: np.ndarray
    ) -> np.ndarray:
        """Return a number for each fit, from its data and its best point."""
        take, values = self._curves.take, self._best.values
        return np.concatenate([measure(take(b), values[b]) for b in self._blocks(fits)])

    def _shown(self, blocks: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the blocks, with a progress bar if that can be long."""
        is_brief = len(blocks) <= _SEARCHED and self._verbose == "auto"
        bar = progress_bar(sum(map(len, blocks)), not is_brief and self._verbose, "fit")
        for block in blocks:
            yield block
            if bar:
                bar.add(len(block))

    def _strongest(self, fits: np.ndarray) -> np.ndarray:
        """Return a few fits with much signal. Those without would teach nothing."""
        fits = self._random.permutation(fits)[:256]
        order = np.argsort(-squares(self._curves.take(fits).centred()))
        places = np.linspace(0, len(fits) // 4, _SEARCHED, dtype=int)
        return np.unique(fits[order[places]])

    def _compile(self, fits: np.ndarray, jit_compile: Switch) -> None:
        """Use XLA if that pays, and if it gives what NumPy does on some of the fits."""
        curves, some = self._curves, fits[:16]
        if jit_compile == "auto":
            is_large = curves.y.size * self._size >= _WORTH_COMPILING
            is_wanted = is_large and devices.suits_xla([])
        else:
            is_wanted = jit_compile
        if not is_wanted or self._options.robust or curves.whitener is not None:
            return
        starts, found = self._starts_for(some, self._pool), list[Ends]()
        try:
            compiled = CompiledDescent(curves)
            compiled(curves, some, starts, 0, lambda _, __, ends: found.append(ends))
        except Exception as error:
            if jit_compile is True:
                error.add_note("jit_compile=True needs an `f` that XLA can compile.")
                raise
            return
        wanted = descent.descend(own := curves.take(some), starts, 0)
        ours, theirs = (
            np.r_[e.norms * (own.low < own.high).T, [e.value]] for e in (*found, wanted)
        )
        differs = abs(ours - theirs) > 10 * curves.function.epsilon ** (1 / 3) * theirs
        if np.mean(differs, 1).max() < 0.5:
            self._compiled = compiled

    def _starts_for(
        self, fits: np.ndarray, candidates: np.ndarray, anew: bool = False
    ) -> np.ndarray:
        """Give each fit the candidate that suits it best, where its start is open."""
        given, curves = self._starts[fits], self._curves.take(fits)
        if anew:
            given = np.where(curves.low == curves.high, given, np.nan)
        if not np.isnan(given).any():
            return given
        linear = [j for j in self._affine if np.isnan(given[:, j]).all()]
        best, least = given.copy(), np.full(len(fits), np.inf)
        for candidate in candidates:
            inside = np.clip(candidate, curves.low, curves.high)
            points = np.where(np.isnan(given), inside, given)
            points, values = affine.solved(curves, points, linear)
            best[values < least] = points[values < least]
            least = np.minimum(values, least)
        return best

    def _descend(self, fits: np.ndarray, starts: np.ndarray) -> None:
        """Run XLA briefly and then at length, and NumPy on what is still not clear."""
        budget = self._options.iterations(self._size, finishing.QUICK_ITERATIONS)
        if self._compiled:
            for iterations in (min(_FIRST_ITERATIONS, budget), budget):
                fits, starts = self._left_by(self._compiled, fits, starts, iterations)
        if len(fits):
            curves = self._curves.take(fits)
            ends = descent.descend(curves, starts, budget)
            self._norms[fits] = ends.norms.T
            self._keep(fits, Solutions.of(curves, ends, self._absolute_sigma))

    def _left_by(
        self,
        compiled: CompiledDescent,
        fits: np.ndarray,
        starts: np.ndarray,
        steps: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Keep the clear ends. Return the other fits, and where they stand."""
        is_left, points = np.zeros(len(fits), bool), np.empty_like(starts)

        def use(chunk: slice, curves: Curves, ends: Ends) -> None:
            is_left[chunk], points[chunk] = ~ends.is_clear, ends.point.T
            self._norms[fits[chunk]] = ends.norms.T
            found = Solutions.of(curves, ends, self._absolute_sigma)
            self._keep(fits[chunk], found, ends.is_clear)

        compiled(self._curves, fits, starts, steps, use)
        return fits[is_left], points[is_left]

    def _keep(self, fits: np.ndarray, new: Solutions, counts: ArrayLike = True) -> None:
        """Take the attempts that count, where they are better."""
        is_better = (new.rank() < self._best.rank(fits)) & np.asarray(counts)
        for table, rows in zip(self._best, new, strict=True):
            table[fits[is_better]] = rows[is_better]

    def _search(self, fit: int) -> None:
        """Do all that is done for a single fit, and learn from it."""
        curves, self._is_settled[fit] = self._curves.take([fit]), True
        attempt = single.fit(curves, self._starts[fit], self._options)
        self._keep(np.array([fit]), attempt.solution)
        if attempt.findings is not None:
            self._affine = max(self._affine, attempt.findings.affine, key=len)
        if np.isfinite(attempt.solution.values).all():
            self._pool = np.r_[attempt.solution.values, self._pool]

    def _robustly(self, fit: int) -> None:
        """Each has its own scale and weights, so such fits run one by one."""
        if not self._is_settled[fit]:
            start = self._starts_for(np.array([fit]), self._pool)[0]
            attempt = single.fit(self._curves.take([fit]), start, self._options)
            self._keep(np.array([fit]), attempt.solution)

    def _undo_leaps(self) -> None:
        """Do for the fits that may be at an alias what is done for a single one.

        That is slow. But `leaps` ranks an unknown's aliases above its true values, so
        the check goes down those ranks only as far as it finds any.
        """
        best, take, starts = self._best, self._curves.take, self._starts
        values, leaps = best.values, np.zeros(starts.shape)
        for block in self._blocks(np.flatnonzero(best.status == Status.MINIMUM)):
            far = block[symmetries.has_strayed(values[block], starts[block]).any(1)]
            at = values[far], starts[far], self._norms[far]
            leaps[far] = symmetries.leaps(take(far), *at) if len(far) else 0
        for ranks in leaps.T:
            fits, cleared = np.flatnonzero(ranks), 0
            for fit in fits[np.argsort(-ranks[fits])]:
                own, end = take([fit]), values[fit]
                if plain := single.without_leap(own, end, starts[fit], self._options):
                    for table, rows in zip(best, plain.solution, strict=True):
                        table[fit] = rows[0]
                    leaps[fit], cleared = 0, 0
                elif (cleared := cleared + 1) == _CLEARED:
                    break

    def _try_again(self) -> None:
        """Search for the most doubtful fits, and start the others from the pool."""
        best, searched = self._best, _SEARCHED
        while len(doubtful := self._doubtful()):
            self._is_ours[doubtful] = True
            flat = self._by_block(lambda own, _: squares(own.centred()), doubtful)
            # Without a fit, the constant is all that is known to explain the data.
            has_failed = best.status[doubtful] != Status.MINIMUM
            before = np.where(has_failed, flat, best.chi_square[doubtful])
            for block in self._shown(list(doubtful[:searched, None])):
                self._search(block[0])
            others = doubtful[searched:] if len(self._pool) else doubtful[:0]
            for block in self._shown(self._blocks(others)):
                candidates = self._variants(block[0])
                self._descend(block, self._starts_for(block, candidates, anew=True))
            after, spare = best.chi_square[doubtful], best.degrees_of_freedom[doubtful]
            least = _SIGNIFICANT * after / np.fmax(spare, 1)
            has_gained = before - after > least + self._curves.function.epsilon * flat
            has_gained &= best.status[doubtful] == Status.MINIMUM
            if not has_gained.any():
                return
            if not has_gained[searched:].any():  # Only what a single fit gets will do.
                searched *= 2

    def _make_alike(self) -> None:
        """Give fits that stand out the others' signs and frequencies, if they serve."""
        best = self._best
        fits = np.flatnonzero(best.status == Status.MINIMUM)
        if not self._is_ours[fits].any():
            return
        typical, fits = np.median(best.values[fits], 0), fits[self._is_ours[fits]]
        if self._is_open and len(self._pool):  # A search has chosen the plainest signs.
            typical = np.copysign(typical, np.median(self._pool, 0))
        elif not self._is_open:  # The user has chosen them.
            starts = np.median(self._starts[fits], 0)
            typical = np.copysign(typical, np.where(starts == 0, typical, starts))
        ratios = best.values[fits] / typical
        is_odd = (ratios < 0.5) | (ratios > 2)
        is_odd[:, self._affine] = ratios[:, self._affine] < 0
        for block in self._blocks(fits[is_odd.any(1)]):
            curves, old = self._curves.take(block), best.values[block]
            new = symmetries.nearest(curves, old, self._affine, typical)
            block, new = block[(new != old).any(1)], new[(new != old).any(1)]
            misfits = best.chi_square[block]
            best.chi_square[block] = handicapped = 1.0002 * misfits
            self._descend(block, new)
            has_stayed = best.chi_square[block] == handicapped
            best.chi_square[block[has_stayed]] = misfits[has_stayed]

    def _doubtful(self) -> np.ndarray:
        """Return the fits that may have a better minimum, the most suspect first."""
        best, is_limited = self._best, self._options.maxfev is not None
        has_failed = best.status != Status.MINIMUM
        has_failed &= ~(is_limited & (best.status == Status.RUNNING))
        fits = np.flatnonzero(~self._is_settled & (has_failed | self._is_open))
        if not len(fits):
            return fits
        patterns = self._by_block(search.pattern, fits)
        misfits = best.chi_square[fits]
        is_odd = (patterns > search.UNLIKE_NOISE) | (misfits > 3 * np.median(misfits))
        order = np.argsort(-patterns, kind="stable")
        return fits[order[(has_failed[fits] | is_odd)[order]]]

    def _variants(self, fit: int) -> np.ndarray:
        """Return the pool's newest points, and others that differ in parts."""
        curves, pool = self._curves.take([fit]), self._pool[:8]
        nowhere = np.full(self._size, np.nan)
        draws = Draws(curves, np.zeros(curves.function.size), nowhere, self._random)
        varies = ~np.isin(np.arange(self._size), self._affine)
        parents, drawn = self._random.permutation(pool), draws(_VARIANTS)
        return np.r_[pool, search.mutated(parents, drawn, varies, self._random)]
