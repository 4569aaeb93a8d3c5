"""The curve that a range test records, and the rates read from it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tf_optim_extras import _checks, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Losses averaged at either end of the curve. Fewer than this tell nothing.
WINDOW = 5

# The shares of the loss's whole fall at which the three rates are read. Levels
# stand mini-batch noise far better than the slope does. A heuristic.
_LOW, _SUGGESTION, _HIGH = 0.1, 0.5, 0.85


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

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the loss against the rate, with the suggestion and bounds marked.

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
    """Whether the latest losses are far above the first, which may be negative."""
    if len(losses) < 2 * WINDOW:
        return False
    first = np.mean(losses[:WINDOW])
    margin = 2 * max(abs(first), first - min(losses))
    return bool(np.median(losses[-WINDOW:]) > first + margin)


def read_curve(
    rates: np.ndarray, losses: np.ndarray, diverged: bool
) -> RangeTestResult:
    """Choose the rates from at least `WINDOW` finite losses."""
    smooth = _smooth(losses)
    best = int(np.argmin(smooth))
    # The level before the rate is high enough to matter.
    flat = losses[: max(WINDOW, best // 3)]
    level = float(np.median(flat))
    fall = level - smooth[best]
    # Second differences measure the noise, and not a trend.
    noise = np.median(np.abs(np.diff(flat, 2))) / 1.65
    if fall <= max(2 * noise, 1e-3 * abs(level)):
        calm = np.flatnonzero(smooth <= max(level + 2 * noise, smooth[best]))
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

    # Only the first descent counts: after a spike the loss may fall again, at
    # rates that are far too high.
    bottom = int(np.argmax(smooth <= level - _HIGH * fall))

    def rate_at(share: float) -> float:
        """The rate at which the curve last crosses that share in that descent."""
        target = level - share * fall
        above = np.flatnonzero(smooth[:bottom] > target)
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
