"""A fit as a table, and as a picture."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tf_optim_extras import plots
from tf_optim_extras.curve_fits.solutions import Solutions
from tf_optim_extras.curves.model import Curves
from tf_optim_extras.fitting.report import aligned
from tf_optim_extras.solver.statuses import Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def table(
    names: Sequence[str],
    values: np.ndarray,
    errors: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> str:
    """List the unknowns, each rounded to the second digit of its error."""
    rows = [("name", "value", "error")]
    for i, name in enumerate(names):
        value, error = _rounded(values[i], errors[i])
        if values[i] in (low[i], high[i]):
            error = "fixed" if low[i] == high[i] else "on its bound"
        rows.append((name, value, error))
    return aligned(rows)


def medians(names: Sequence[str], found: Solutions) -> str:
    """List the medians over the fits that have converged."""
    if not (kept := found.status == Status.MINIMUM).any():
        return "There are no values."
    values = np.median(found.values[kept], 0)
    variances = np.diagonal(found.covariance, 0, 1, 2)[kept]
    errors = np.sqrt(np.median(np.nan_to_num(variances, posinf=np.inf), 0))
    rows = [(n, *_rounded(v, e)) for n, v, e in zip(names, values, errors, strict=True)]
    return aligned([("name", "median value", "median error"), *rows])


def _rounded(value: float, error: float) -> tuple[str, str]:
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}", f"{error:.2g}"
    size = max(abs(value), error)
    top = math.floor(math.log10(size))
    place = max(int(f"{error:.1e}".partition("e")[2]) - 1, top - 15)
    power = 0 if -4 <= top < 6 and place <= 0 else top
    digits, suffix = power - place, f"e{power:+03}" * bool(power)
    shown = f"{value / 10.0**power:z.{digits}f}{suffix}"
    return shown, f"{error:#.2g}".replace(".e", "e").rstrip(".")


def plot(
    ax: "Axes | None",
    curves: Curves,
    band: Callable[..., tuple[np.ndarray, ...]],
    level: float,
    text: str,
) -> "Axes":
    """Draw one fit. `band(x)` gives the curve and its edges."""
    ax, function = plots.axes(ax), curves.function
    below = plots.strip_below(ax)
    count = math.prod(function.shape)
    has_one_x = isinstance(curves.x, np.ndarray) and curves.x.size == count
    x = curves.x.ravel() if has_one_x else np.arange(count)
    y = function.shaped(np.where(curves.weights > 0, curves.y, np.nan), ()).ravel()
    at_data = [np.ravel(part) for part in band()]
    order = np.argsort(x)
    grid, smooth = x[order], [part[order] for part in at_data]
    if has_one_x and (finer := _finer(band, curves.x, at_data[0])) is not None:
        grid, smooth = finer
    sigma = function.shaped(np.broadcast_to(curves.sigma(), curves.y.shape), ()).ravel()
    has_sigma = bool(np.nanmax(abs(curves.sigma() - 1)) > 0)
    parts: dict[str, Callable[[np.ndarray], np.ndarray]] = {"": np.real}
    if function.is_complex:
        parts = {", real part": np.real, ", imaginary part": np.imag}
    for number, (words, part) in enumerate(parts.items()):
        marks = {"fmt": ".", "color": f"C{2 * number}", "elinewidth": 0.7}
        bars = part(sigma) if has_sigma else None
        ax.errorbar(x, part(y), bars, label=f"data{words}", **marks)  # type: ignore[arg-type]
        below.errorbar(x, part(y - at_data[0]), bars, **marks)  # type: ignore[arg-type]
        curve, low, high = map(part, smooth)
        colour = f"C{2 * number + 1}"
        ax.plot(grid, curve, color=colour, label=f"fit{words}", zorder=3)
        ax.fill_between(
            grid,
            low,
            high,
            color=colour,
            alpha=0.3,
            lw=0,
            label=f"{100 * level:g}% band",
        )
    below.axhline(0, color="black", linewidth=0.7)
    below.set(xlabel="x" if has_one_x else "point", ylabel="residual")
    ax.set_ylabel("y")
    title = ax.legend(
        title=text, title_fontproperties={"family": "monospace"}
    ).get_title()
    title.set(parse_math=False, usetex=False)
    return ax


def _finer(
    band: Callable[..., tuple[np.ndarray, ...]], x: np.ndarray, curve: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Return the band between the points too, if `f` is a function of each x alone."""
    known = np.unique(x[np.isfinite(x)])
    between = np.interp(
        np.linspace(0, len(known) - 1, 400), np.arange(len(known)), known
    )
    grid = np.unique(np.r_[known, between, np.linspace(known[0], known[-1], 400)])
    try:
        found = [np.ravel(p) for p in band(grid if x.shape[-1] > 1 else grid[:, None])]
        again = found[0][np.searchsorted(grid, x[np.isfinite(x)])]
    except Exception:  # It needs the data's own x, as a convolution may.
        return None
    is_same = np.allclose(
        again, curve[np.isfinite(x).ravel()], 0, 1e-3 * np.ptp(abs(again))
    )
    return (grid, found) if is_same else None
