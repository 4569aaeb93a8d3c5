"""The curve that a range test records, and the rates read from it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tf_optim_extras import _checks, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Losses averaged at either end of the curve. Fewer than this tell nothing.
WINDOW = 5

# The shares of the loss's whole fall at which the three rates are read. Levels
# stand mini-batch noise far better than the slope does. A heuristic.
_LOW, _SUGGESTION, _HIGH = 0.1, 0.5, 0.85

# A cycle stays near its peak far longer than the test stays at any rate, and a peak
# that is too high costs more than one that is too low. Chosen by experiment.
_PEAK = 0.4


@dataclass(frozen=True, eq=False)
class RangeTestResult:
    """What `find_learning_rate` found.

    Attributes:
        learning_rates: The rate of each update that was made.
        losses: The loss of the batch behind each update. All are finite.
        suggestion: A rate for constant-rate training.
        bounds: `(low, high)` for a cyclical schedule.
    """

    learning_rates: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)
    suggestion: float
    bounds: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.bounds
        return (
            f"suggestion {self.suggestion:.3g}, bounds ({low:.3g}, {high:.3g}), "
            f"peak {self.peak:.3g}"
        )

    @property
    def peak(self) -> float:
        """A `maximal_learning_rate` for one cycle.

        The loss is low from the upper bound until it has lost half of its fall
        again. This is 0.4 of that stretch's middle rate, on a log scale.
        """
        fall, high = _Fall.of(self.losses), self.bounds[1]
        if not fall.is_clear:
            return high
        risen = fall.smooth > fall.level - fall.depth / 2
        ends = np.flatnonzero(risen[fall.bottom :]) + fall.bottom - 1
        last = self.learning_rates[ends[0] if ends.size else -1]
        return _PEAK * float(np.sqrt(high * last))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the loss against the rate, with the suggested rates marked.

        Args:
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        ax = plots.axes(ax)
        low, high = self.bounds
        smooth = _smooth(self.losses)
        ax.plot(self.learning_rates, self.losses, color="0.7", label="batch loss")
        ax.plot(self.learning_rates, smooth, color="C0", label="smoothed")
        ax.axvspan(
            low, high, color="C2", alpha=0.2, label=f"bounds {low:.2g} to {high:.2g}"
        )
        ax.axvline(self.peak, color="C1", ls="--", label=f"peak {self.peak:.2g}")
        ax.axvline(
            self.suggestion, color="C3", label=f"suggestion {self.suggestion:.2g}"
        )
        # A diverging loss would flatten the part of the curve that matters.
        bottom, early = self.losses.min(), self.losses[:WINDOW].max()
        if self.losses.max() > 2 * early - bottom > bottom:
            ax.set_ylim(bottom - (early - bottom) / 10, early + (early - bottom) / 2)
        ax.set(xscale="log", xlabel="learning rate", ylabel="loss")
        ax.legend()
        return ax


def has_diverged(losses: list[float]) -> bool:
    """Whether the latest losses are all far above the early ones.

    Only differences count, so a constant in the loss makes none.
    """
    if len(losses) < 2 * WINDOW:
        return False
    ceiling = max(losses[: len(losses) // 2])
    margin = max(2 * (ceiling - min(losses)), _rounding(ceiling))
    return min(losses[-WINDOW:]) > ceiling + margin


def _rounding(loss: float) -> float:
    """The change that rounding alone can make in a loss summed in float32."""
    return 8 * float(np.finfo(np.float32).eps) * abs(loss)


class _Fall(NamedTuple):
    """How far the smoothed loss falls."""

    smooth: np.ndarray
    #: The loss before the rate is high enough to matter, and its noise.
    level: float
    noise: float
    depth: float

    @classmethod
    def of(cls, losses: np.ndarray) -> "_Fall":
        smooth = _smooth(losses)
        flat = losses[: max(WINDOW, int(np.argmin(smooth)) // 3)]
        level = float(np.median(flat))
        # Second differences measure the noise, and not a trend.
        noise = float(np.median(np.abs(np.diff(flat, 2)))) / 1.65
        return cls(smooth, level, noise, level - smooth.min())

    @property
    def is_clear(self) -> bool:
        return self.depth > max(2 * self.noise, _rounding(self.level))

    @property
    def bottom(self) -> int:
        """Where the first descent ends.

        After a spike the loss may fall again, at rates that are far too high.
        """
        return int(np.argmax(self.smooth <= self.level - _HIGH * self.depth))


def read_curve(
    rates: np.ndarray, losses: np.ndarray, diverged: bool
) -> RangeTestResult:
    """Choose the rates from at least `WINDOW` finite losses."""
    fall = _Fall.of(losses)
    smooth, level, best = fall.smooth, fall.level, int(np.argmin(fall.smooth))
    if not fall.is_clear:
        calm = np.flatnonzero(smooth <= max(level + 2 * fall.noise, smooth[best]))
        high = float(rates[calm[-1]]) / 10
        _checks.warn(
            f"The loss did not clearly fall at any rate from {rates[0]:.2g} to "
            f"{rates[-1]:.2g}, so the suggestion is only a rate that did no harm. The "
            "model may be trained already. Otherwise widen `start` and `end`, or "
            "raise `batch_size` or `num_steps`, and look at `plot()`."
        )
        return RangeTestResult(rates, losses, high / 3, (high / 10, high))
    lag = max(2, len(losses) // 10)
    drops = smooth[:-lag] - smooth[lag:]
    if not diverged and best >= len(drops) and drops[-1] > drops.max() / 2:
        _checks.warn(
            f"The loss was still falling fast at the last rate, {rates[-1]:.2g}, so "
            "the suggestion may be too low. Raise `end`."
        )

    def rate_at(share: float) -> float:
        """The rate at which the curve last crosses that share in its first descent."""
        target = level - share * fall.depth
        above = np.flatnonzero(smooth[: fall.bottom] > target)
        if not above.size:
            return float(rates[0])
        i = above[-1]
        part = (smooth[i] - target) / (smooth[i] - smooth[i + 1])
        return float(rates[i] * (rates[i + 1] / rates[i]) ** part)

    suggestion, high = rate_at(_SUGGESTION), rate_at(_HIGH)
    # Smith's rule of thumb: the bounds lie a factor of 3 or more apart.
    low = min(rate_at(_LOW), high / 3)
    return RangeTestResult(rates, losses, suggestion, (low, high))


def _smooth(losses: np.ndarray) -> np.ndarray:
    """A centred mean. A trailing one would lag, and so suggest too high a rate."""
    reach = max(1, len(losses) // 40)
    window = np.ones(2 * reach + 1)
    counts = np.convolve(np.ones_like(losses), window, "same")
    return np.convolve(losses, window, "same") / counts
