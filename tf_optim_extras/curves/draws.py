"""Random values of the sizes that an unknown can have, given the data's own scales."""

import numpy as np
import scipy.fft
import tensorflow as tf

from tf_optim_extras.curves.model import Curves

# The values of each kind in a pool.
_EACH = 1024
_NEGATIVE = 0.15
# The spectrum's peaks that are tried, and the most cells in its grid.
_PEAKS, _CELLS = 6, 2**16


class Draws:
    """Each unknown's role is unknown, so each is drawn from a pool of all kinds.

    Args:
        curves: one fit.
        signal: what is left to explain, with an entry for each residual.
        hints: a failed start, with NaN where there was none.
        random: the generator.
    """

    def __init__(
        self,
        curves: Curves,
        signal: np.ndarray,
        hints: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self._random, self._hints = random, hints
        self._low, self._high = curves.low[0], curves.high[0]
        used = np.broadcast_to(curves.weights[0] > 0, signal.shape)
        y = curves.y[0, used].astype(float)
        self._height = np.abs(y).max() or 1.0
        kinds = [self._of_y(y)]
        every = 1 + curves.function.is_complex
        for x in (variables := variables_of(curves)):
            if len(x) * every == len(signal):
                known = np.isfinite(x := np.repeat(x, every))
                known &= used if (known & used).any() else True
                own = self._of_x(x[known], signal[known])
            else:
                own = self._of_x(x[np.isfinite(x)], None)
            kinds.append(random.choice(own, len(own) // len(variables)))
        pool = np.concatenate(kinds)
        self._pool = pool[np.isfinite(pool)]

    def __call__(self, count: int) -> np.ndarray:
        """Return points within the bounds, as rows."""
        limits = zip(self._low, self._high, self._hints, strict=True)
        return np.stack([self._within(*own, count) for own in limits], 1)

    def _within(self, low: float, high: float, hint: float, count: int) -> np.ndarray:
        pool, uniform = self._pool, self._random.uniform
        sources = [pool]
        if np.isfinite(high - low):
            shares = np.r_[uniform(size=_EACH), self._decades(-6, 0)]
            sources.append(low + (high - low) * shares)
        elif np.isfinite(low) or np.isfinite(high):
            sources.append(low + abs(pool) if np.isfinite(low) else high - abs(pool))
        if np.isfinite(hint) and hint != 0:
            sources.append(hint * self._signed(self._decades(-1.5, 1.5)))
        inside = [values[(low <= values) & (values <= high)] for values in sources]
        drawn = [self._random.choice(v, count) for v in inside if len(v) > _EACH / 64]
        return self._random.choice(np.concatenate(drawn), count, replace=False)

    def _of_y(self, y: np.ndarray) -> np.ndarray:
        """Return the kinds that do not depend on x."""
        height, levels = self._height, self._random.choice(y, _EACH)
        sizes = [
            *(self._decades(-1, 0.7) for _ in range(3)),  # Exponents, phases, shares.
            np.r_[self._decades(-3, 3), self._decades(-25, 25)][::2],
            height * self._decades(-1.5, 0.5),
        ]
        logs = np.log(abs(levels)) / self._random.choice([1, np.log(10)], _EACH)
        return np.concatenate([*map(self._signed, sizes), levels[::2], logs[::4]])

    def _of_x(self, x: np.ndarray, signal: np.ndarray | None) -> np.ndarray:
        random, span = self._random, np.ptp(x) or abs(x).max() or 1.0
        chances = np.ones(len(x))
        if signal is not None and (power := (signal - np.median(signal)) ** 2).any():
            chances += 3 * power / power.mean()
        places = random.choice(x, 3 * _EACH, p=chances / chances.sum())
        places += random.normal(
            0, np.median(np.diff(np.unique(np.r_[x, x.min() + span]))) / 2, 3 * _EACH
        )

        def lengths() -> np.ndarray:
            widths = span * self._decades(-2.3, 0.5)
            sizes = abs(random.choice(x, _EACH)) * self._decades(-0.7, 1.5)
            return np.where(random.uniform(size=_EACH) < 0.7, widths, sizes)

        powers = random.choice([-3, -2, -2, -1, -1, 1, 2, 2], _EACH)
        heights = self._height ** random.choice([-1.0, 0.0, 0.0, 1.0], _EACH)
        sizes = [
            *(lengths() ** power for power in (1, 1, 1, -1, -1)),
            lengths() ** powers * heights,
            lengths() ** random.choice([-1, 1], _EACH) * self._height,
        ]
        logs = np.log(abs(places[::6])) / random.choice([1, np.log(10)], _EACH // 2)
        kinds = [*map(self._signed, sizes), places, logs]
        if signal is not None and len(peaks := _frequencies(x, signal)):
            odds = 1 / np.arange(1, len(peaks) + 1)
            cycles = random.choice(peaks, 2 * _EACH, p=odds / odds.sum())
            cycles += random.normal(0, 0.05 / span, 2 * _EACH)
            turn = 2 * np.pi
            forms = [
                cycles,
                turn * cycles,
                1 / cycles,
                turn / 2 * cycles,
                1 / cycles / turn,
            ]
            form = random.choice(5, 2 * _EACH, p=[0.3, 0.35, 0.25, 0.05, 0.05])
            kinds.append(np.choose(form, forms))
        return np.concatenate(kinds)

    def _decades(self, low: float, high: float) -> np.ndarray:
        return 10 ** self._random.uniform(low, high, _EACH)

    def _signed(self, sizes: np.ndarray) -> np.ndarray:
        return np.where(
            self._random.uniform(size=len(sizes)) < _NEGATIVE, -sizes, sizes
        )


def variables_of(curves: Curves) -> list[np.ndarray]:
    """Return each variable in one fit's x, as a vector."""
    points, found = curves.function.size // (1 + curves.function.is_complex), []
    for leaf in tf.nest.flatten(curves.x):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" and leaf.size:
            leaf = leaf.astype(float)
            if leaf.size % points:
                found.append(leaf.ravel())
            else:
                by_column = leaf.ndim > 1 and len(leaf) == points
                found += list((leaf.T if by_column else leaf).reshape(-1, points))
    return [x for x in found if np.isfinite(x).any()] or [np.arange(float(points))]


def _frequencies(x: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return the spectrum's highest peaks, in cycles per unit. x may be uneven."""
    if len(gaps := np.diff(np.unique(x))) < 4:
        return np.zeros(0)
    cell = max(np.quantile(gaps, 0.25), np.ptp(x) / _CELLS)
    cells = np.round((x - x.min()) / cell).astype(int)
    trend = np.polynomial.Polynomial.fit(cells, signal, 1)
    grid = np.bincount(cells, signal - trend(cells))
    length = scipy.fft.next_fast_len(8 * len(grid), real=True)
    power = abs(scipy.fft.rfft(grid, length))
    peaks = np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:])) + 1
    return peaks[np.argsort(-power[peaks])[:_PEAKS]] / (length * cell)
