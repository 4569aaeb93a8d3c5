"""A section's figures, and the files that they are written to."""

import dataclasses
import datetime
import json
import os
import pathlib
import platform
import re
import statistics
from collections.abc import Collection, Iterable
from typing import Any

from benchmarks.race import BenchmarkError, Timing

_FIGURE_HEADER = ["measure", "figure"]


@dataclasses.dataclass
class Report:
    """What one section measured, and where."""

    section: str
    figures: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tables: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    raw: dict[str, Any] = dataclasses.field(default_factory=dict)
    curves: dict[str, list] = dataclasses.field(default_factory=dict)
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)

    def figure(self, measure: str, value: float, unit: str = "×") -> None:
        self.figures.append({"measure": measure, "value": value, "unit": unit})

    def table(self, title: str, header: list[str], rows: list[list[Any]]) -> None:
        self.tables.append({"title": title, "header": header, "rows": rows})

    def timings(self, title: str, times: dict[str, Timing]) -> dict[str, Timing]:
        """Add the table of a race, and return `times`."""
        self.raw[title] = {name: dataclasses.asdict(t) for name, t in times.items()}
        header = ["contestant", "ms per iteration", "range", "iterations"]
        header += ["evaluations per iteration", "final loss", "compile s"]
        self.table(title, header, [_timing_row(name, t) for name, t in times.items()])
        return times

    def arrivals(
        self,
        workload: str,
        times: dict[str, Timing],
        target: float,
        ours: str,
        peers: Collection[str],
    ) -> None:
        """Add the times to a loss, and our speed over that of each start's best peer.

        A peer that gives up counts as arriving then, which can only flatter it.
        """
        for name in times.keys() - set(peers):
            if any(run["loss"] > target for run in times[name].runs):
                raise BenchmarkError(f"{name} did not reach {target:g}: {times[name]}")
        title = f"To a loss of {target:g} on {workload}, warm"
        self.raw[title] = {name: dataclasses.asdict(t) for name, t in times.items()}
        header = ["contestant", "seconds", "iterations", "arrived", "short first call"]
        rows = [
            [
                name,
                *(_spread([r[key] for r in timing.runs]) for key in header[1:3]),
                sum(run["loss"] <= target for run in timing.runs),
                timing.first["seconds"],
            ]
            for name, timing in times.items()
        ]
        self.table(title, header, rows)
        ratios = [
            min(times[peer].runs[start]["seconds"] for peer in peers) / run["seconds"]
            for start, run in enumerate(times[ours].runs)
        ]
        measure = f"`{ours}` to {target:g} on {workload}, speed over the best peer's"
        for which in (statistics.median, min, max):
            self.figure(f"{measure}, {which.__name__}", which(ratios))

    def figure_rows(self) -> list[list[str]]:
        return [[f["measure"], _cell(f["value"]) + f["unit"]] for f in self.figures]

    def markdown(self) -> str:
        parts = [f"## {self.section}", _table(_FIGURE_HEADER, self.figure_rows())]
        for table in self.tables:
            parts += [f"### {table['title']}", _table(table["header"], table["rows"])]
        parts.append("; ".join(f"{k}: {v}" for k, v in self.environment.items()))
        return "\n\n".join(parts) + "\n"


def _timing_row(name: str, timing: Timing) -> list[Any]:
    each = [1e3 * run["seconds"] / run["iterations"] for run in timing.runs]
    last, first = timing.runs[-1], timing.first
    optimized = last["evaluations"] > 0
    return [
        name,
        1e3 * timing.per(),
        f"{_cell(min(each))} to {_cell(max(each))}",
        last["iterations"],
        timing.evaluations_per_iteration if optimized else "",
        last["loss"] if optimized else "",
        # What the first call took beyond the same work when warm.
        f"{max(first['seconds'] - first['iterations'] * timing.per(), 0):.1f}",
    ]


def _spread(values: list[float]) -> str:
    middle = statistics.median(values)
    return f"{_cell(middle)} ({_cell(min(values))} to {_cell(max(values))})"


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 100 <= value < 1e5 else f"{value:#.3g}"


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def environment(versions: dict[str, str]) -> dict[str, Any]:
    """Describe this machine, and the packages that took part."""
    cpu, info = platform.processor(), pathlib.Path("/proc/cpuinfo")
    if info.exists() and (found := re.search(r"model name\s*: (.*)", info.read_text())):
        cpu = found[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        "date": datetime.date.today().isoformat(),
        "CPU": cpu,
        "cores": os.cpu_count(),
        "memory": f"{memory / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
        **dict(sorted(versions.items())),
    }


def write(report: Report, folder: pathlib.Path) -> None:
    """Write `<section>.json`."""
    text = json.dumps(dataclasses.asdict(report), indent=1)
    (folder / f"{report.section}.json").write_text(text)


def summarise(sections: Iterable[str], folder: pathlib.Path) -> str:
    """Join the latest results into `summary.md`, and return the table of figures."""
    paths = [folder / f"{section}.json" for section in sections]
    reports = [Report(**json.loads(p.read_text())) for p in paths if p.exists()]
    rows = [row for report in reports for row in report.figure_rows()]
    figures = _table(_FIGURE_HEADER, rows)
    parts = [f"# Benchmarks\n\n{figures}\n", *(report.markdown() for report in reports)]
    (folder / "summary.md").write_text("\n".join(parts), encoding="utf-8")
    return figures


def plot(curves: dict[str, list], path: pathlib.Path) -> None:
    """Draw loss against time: ours in solid lines, and the peers in dashed ones."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    ax = figure.subplots()
    for name, points in curves.items():
        ours = " " not in name  # A peer's name starts with its library's.
        style = {"linewidth": 2.4} if ours else {"linewidth": 1.3, "linestyle": "--"}
        label = f"toe.{name}" if ours else name
        ax.loglog(*zip(*points, strict=True), label=label, **style)
    ax.set(xlabel="seconds, after compiling", ylabel="loss")
    ax.set_title("Fitting sin(3a)·cos(2b) with a 2-32-32-1 network, float64")
    # Curves that are sampled every 50 iterations start at about this time.
    ax.set_xlim(left=0.02)
    ax.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)
