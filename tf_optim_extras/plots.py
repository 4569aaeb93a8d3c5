"""Plots. Matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING

from tf_optim_extras import _checks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None" = None) -> "Axes":
    """Return `ax`, or the axes of a new figure."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"Plotting needs matplotlib. Install {_checks.PACKAGE} with its `plot` "
            "extra, or run `pip install matplotlib`."
        ) from error
    if ax is None:
        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, pyplot.Axes):
        raise TypeError(
            "`ax` must be one matplotlib Axes, or None for a new figure. "
            f"Received: ax={ax!r}"
        )
    return ax


def strip_below(ax: "Axes") -> "Axes":
    """Give the lowest quarter of `ax` to new axes with the same x."""
    if (place := ax.get_subplotspec()) is None:
        below = ax.inset_axes((0, -0.35, 1, 0.3), sharex=ax)
    else:
        grid = place.subgridspec(2, 1, height_ratios=(3, 1))
        ax.set_subplotspec(grid[0])
        below = ax.figure.add_subplot(grid[1], sharex=ax)
    ax.tick_params(labelbottom=False)
    return below
