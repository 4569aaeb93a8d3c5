"""How long small problems make a user wait, with default settings."""

import math
import statistics

from benchmarks.race import Arena, BenchmarkError, Entry
from benchmarks.report import Report


def _entries(arena: Arena, name: str, fits: int, **options) -> dict[str, Entry]:
    ours = Entry(f"small.{name}", fits, options | {"ours": True})
    scipy = ours._replace(options=options | {"ours": False})
    return {"ours": ours, "SciPy": scipy} | arena.other_version(ours)


def _require_one_loss(runs: dict[str, dict]) -> None:
    losses = {name: run["loss"] for name, run in runs.items()}
    if not all(math.isclose(x, losses["SciPy"], rel_tol=1e-8) for x in losses.values()):
        raise BenchmarkError(f"The fits end at different losses: {losses}")


def first_fit(arena: Arena, report: Report) -> None:
    """The first fit of a process: a curve with its errors, a likelihood and an ODE."""
    problems = {
        "a curve, with `covariance`": (_entries(arena, "Curve", 1, errors=True), 5),
        "a likelihood": (_entries(arena, "Likelihood", 1), 5),
        "an ODE in `tf.scan`": (_entries(arena, "Ode", 1), 1),
    }
    rows = []
    for problem, (entries, repeats) in problems.items():
        rounds = []
        for _ in arena.repeats(repeats):
            with arena.workers(entries) as workers:
                rounds.append({n: w.ask("time", 1) for n, w in workers.items()})
            _require_one_loss(rounds[-1])
        seconds = {name: [run[name]["seconds"] for run in rounds] for name in entries}
        rows.append([problem, *map(statistics.median, seconds.values())])
        for peer in list(entries)[1:]:
            pairs = zip(seconds["ours"], seconds[peer], strict=True)
            ratio = statistics.median(ours / theirs for ours, theirs in pairs)
            report.figure(f"The first fit of {problem}: time over {peer}'s", ratio)
    report.table("Seconds of the first fit, after the import", ["", *entries], rows)


def warm_fit(arena: Arena, report: Report) -> None:
    """Further fits of a curve: to the same data, and to data of a new length each."""
    warm = Entry("small.Curve", 40, {"ours": True})
    entries = {
        "default": warm,
        "`fixed_loss`": warm._replace(options=warm.options | {"fixed_loss": True}),
        "SciPy": warm._replace(options={"ours": False}),
        "a new length": warm._replace(options=warm.options | {"new": "length"}),
    }
    times = report.timings("A whole fit per iteration", arena.race(entries, 15))
    _require_one_loss({name: times[name].runs[0] for name in list(entries)[:3]})
    for name in ("default", "`fixed_loss`"):
        ratio = times[name].over(times["SciPy"])
        report.figure(f"A warm curve fit, {name}: time over `curve_fit`'s", ratio)
    ratio = times["a new length"].over(times["default"])
    report.figure("A curve fit at a new length: time over a warm one's", ratio)


def closures(arena: Arena, report: Report) -> None:
    """200 curve fits, each with a new closure over its own data and variable."""
    fits, runs, rows = arena.budget(200), {}, []
    entries = _entries(arena, "Curve", fits, new="closure")
    with arena.workers({name: entries[name] for name in ("ours", "SciPy")}) as workers:
        for name, worker in workers.items():
            worker.ask("time", 1)
            before = worker.ask("peak_bytes")
            runs[name] = worker.ask("time", fits)
            growth = (worker.ask("peak_bytes") - before) / 2**20
            rows.append([name, runs[name]["seconds"] / fits, growth])
    _require_one_loss(runs)
    header = ["contestant", "seconds each", "growth of the peak memory in MiB"]
    report.table(f"{fits} fits after the first", header, rows)
    measure = "A fit with a new closure: time over `curve_fit`'s"
    report.figure(measure, rows[0][1] / rows[1][1])


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (first_fit, warm_fit, closures)
}
