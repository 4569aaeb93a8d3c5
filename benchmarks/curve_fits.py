"""`curve_fit` beside SciPy's, and beside Cpufit if $CPUFIT names its library."""

import math
import os
import statistics

from benchmarks.race import Arena, BenchmarkError, Entry
from benchmarks.report import Report
from benchmarks.usual_models import MODELS


def _rounds(
    arena: Arena, entries: dict[str, Entry], repeats: int, warm: bool, tolerance: float
) -> dict[str, list[float]]:
    """Return the seconds per fit in each round. A cold round has new processes."""
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    for _ in arena.repeats(1 if warm else repeats):
        with arena.workers(entries) as workers:
            for number in range(len(arena.repeats(repeats)) + 1 if warm else 1):
                for name, worker in workers.items():
                    run = worker.ask("time", entries[name].iterations)
                    if number or not warm:
                        seconds[name].append(run["seconds"] / run["iterations"])
            losses = {name: w.ask("initial_loss") for name, w in workers.items()}
        if not all(
            math.isclose(x, losses["SciPy"], rel_tol=tolerance) for x in losses.values()
        ):
            raise BenchmarkError(f"The fits end at different losses: {losses}")
    return seconds


def _compare(report: Report, what: str, seconds: dict[str, list[float]]) -> None:
    rows = [[name, 1e3 * statistics.median(each)] for name, each in seconds.items()]
    report.table(what, ["contestant", "ms per fit"], rows)
    for ours in (name for name in seconds if name.startswith("ours")):
        for peer in (name for name in seconds if not name.startswith("ours")):
            pairs = zip(seconds[ours], seconds[peer], strict=True)
            ratio = statistics.median(theirs / own for own, theirs in pairs)
            report.figure(f"{what}: speed of {ours} over {peer}'s", ratio)


def _pair(name: str, fits: int, **options) -> dict[str, Entry]:
    return {
        label: Entry(f"curves.{name}", fits, {"who": label.lower()} | options)
        for label in ("ours", "SciPy")
    }


def _with_tensorflow(entries: dict[str, Entry]) -> dict[str, Entry]:
    ours = entries["ours"]
    written = ours._replace(options=ours.options | {"library": "tf"})
    return {
        "ours, `tf.exp`": written,
        "ours, `np.exp`": ours,
        "SciPy": entries["SciPy"],
    }


def one_curve(arena: Arena, report: Report) -> None:
    """`curve_fit` from a start: a formula, and a model that calls `solve_ivp`."""
    formula = _pair("Formula", 1)
    _compare(report, "A first fit", _rounds(arena, formula, 5, False, 1e-7))
    _compare(report, "A later fit", _rounds(arena, formula, 25, True, 1e-7))
    for rtol in (1e-3, 1e-8):
        entries = _pair("Epidemic", arena.budget(20), rtol=rtol)
        _compare(
            report, f"`solve_ivp` at {rtol:g}", _rounds(arena, entries, 5, True, 1e-3)
        )


def many_curves(arena: Arena, report: Report) -> None:
    """2,000 decays in a first call, a million spots in a later one, and the memory."""
    decays = _with_tensorflow(_pair("Decays", arena.budget(2000)))
    _compare(report, "2,000 decays", _rounds(arena, decays, 3, False, 1e-7))
    count = arena.budget(10**6)
    spots = _with_tensorflow(_pair("Spots", count, count=count))
    spots["SciPy"] = _pair("Spots", 2000, count=2000)["SciPy"]
    if "CPUFIT" in os.environ:
        spots["Cpufit"] = Entry(
            "curves.Spots", count, {"who": "cpufit", "count": count}
        )
    _compare(report, "A million spots", _rounds(arena, spots, 3, True, 1e-4))
    peaks = []
    for fits in (count // 5, 2 * count):
        options = {"who": "ours", "count": fits, "library": "tf"}
        with arena.workers({"": Entry("curves.Spots", fits, options)}) as workers:
            workers[""].ask("time", fits)
            peaks.append([fits, workers[""].ask("peak_bytes")])
    report.table("Spots", ["fits", "peak bytes"], peaks)
    growth = (peaks[1][1] - peaks[0][1]) / (peaks[1][0] - peaks[0][0])
    report.figure("Growth of the peak memory with each spot", growth, " bytes")


def no_start(arena: Arena, report: Report) -> None:
    """Usual models in random units, with no starting values."""
    names, rows, seconds = list(MODELS)[: arena.budget(len(MODELS))], [], []
    with arena.workers({"": Entry("curves.NoStart", 0, {})}) as workers:
        for decades in (9, 0):
            runs = {
                name: [
                    workers[""].ask(
                        "train",
                        0,
                        {"name": name, "seed": 100 + seed, "decades": decades},
                    )
                    for seed in arena.repeats(4 if decades else 1)
                ]
                for name in names
            }
            report.raw[f"units within {decades} decades"] = runs
            seconds, ours, theirs = zip(
                *(run for own in runs.values() for run in own), strict=True
            )
            shares = [100 * statistics.mean(solved) for solved in (ours, theirs)]
            rows.append(
                [
                    decades,
                    len(ours),
                    *map(float, shares),
                    statistics.median(seconds),
                    max(seconds),
                ]
            )
    header = [
        "decades of the units",
        "fits",
        "solved, %",
        "by SciPy, %",
        "median s",
        "most s",
    ]
    report.table("The lowest minimum without a start", header, rows)
    report.figure("Fits in random units that need no start", rows[0][2], "%")


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (one_curve, many_curves, no_start)
}
