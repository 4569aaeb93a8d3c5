"""The measurements of `LevenbergMarquardt`."""

import math
import statistics

from benchmarks.race import Arena, Entry
from benchmarks.report import Report

_PEERS = {
    "optimistix": "with_optimistix.LevenbergMarquardt",
    "tf-levenberg-marquardt": "levenberg_marquardt.TfLevenbergMarquardt",
    "SciPy": "levenberg_marquardt.SciPy",
}
_LM = "LevenbergMarquardt"
_BURGERS = Entry("networks.Burgers", 0, {})


def lm_fit(arena: Arena, report: Report) -> None:
    """Levenberg-Marquardt's time to a loss of 1e-8, from five starts."""
    goal = (
        {"target": 1e-3, "limit": 2} if arena.quick else {"target": 1e-8, "limit": 15}
    )
    entries = {
        method: Entry("levenberg_marquardt.Ours", 50, goal | {"method": method})
        for method in (_LM, "SSBroyden")
    } | arena.installed({name: Entry(path, 50, goal) for name, path in _PEERS.items()})
    times = arena.from_starts(entries, 5, 10**4)
    report.arrivals("fit", times, goal["target"], _LM, times.keys() & _PEERS.keys())


def _alone(arena: Arena, entry: Entry, *request):
    """Return a new process's first answer, so that compiling counts."""
    with arena.workers({"": entry}) as workers:
        return workers[""].ask(*request)


def _seeded(entry: Entry, seed: int) -> Entry:
    return entry._replace(options=entry.options | {"seed": seed})


def _arrival(curve: list, goal: float) -> float:
    """A run that never arrives counts as arriving at its end."""
    return next((seconds for seconds, error in curve if error <= goal), curve[-1][0])


def _curves(
    arena: Arena, report: Report, entries: dict[str, Entry], goal: float, limit: float
) -> dict[str, tuple[float, float]]:
    """Return the medians of the time to an error of 1e-6, and of the last error."""
    rows = []
    for seed in arena.repeats(3):
        for name, entry in entries.items():
            seconds = 1 if arena.quick else limit
            curve = _alone(arena, _seeded(entry, seed), "curve", goal, seconds)
            report.raw[f"{name} {seed}"] = curve
            rows.append([name, seed, _arrival(curve, 1e-6), *curve[-1]])
    header = ["contestant", "seed", "seconds to 1e-6", "seconds in all", "last error"]
    report.table("Relative L2 error", header, rows)
    return {
        name: tuple(
            statistics.median(r[i] for r in rows if r[0] == name) for i in (2, 4)
        )
        for name in entries
    }


def lm_burgers(arena: Arena, report: Report) -> None:
    """Burgers' equation: the time to an error of 1e-6."""

    def in_rounds(method: str, each: int) -> Entry:
        return Entry("networks.BurgersInRounds", 0, {"method": method, "each": each})

    entries = {_LM: _BURGERS, "`SSBroyden`": in_rounds("SSBroyden", 250)}
    entries |= arena.other_version(in_rounds(_LM, 3))
    medians = _curves(arena, report, entries, 1e-6, 900)
    ours = medians.pop(_LM)[0]
    for name, (seconds, _) in medians.items():
        report.figure(
            f"`{_LM}` on Burgers to 1e-6, speed over {name}'s", seconds / ours
        )


def lm_long(arena: Arena, report: Report) -> None:
    """Burgers' equation: the error after 45 minutes."""
    curve = _alone(arena, _seeded(_BURGERS, 2), "curve", 0, 1 if arena.quick else 2700)
    report.table(
        "Burgers' equation", ["seconds", "error"], curve[:: -max(len(curve) // 10, 1)]
    )
    late = [error for seconds, error in curve if seconds >= curve[-1][0] - 300]
    report.raw["the last five minutes"] = late
    measure = f"`{_LM}` on Burgers, median error in the last five minutes"
    report.figure(measure, statistics.median(late), "")


def lm_flow(arena: Arena, report: Report) -> None:
    """Kovasznay's flow with 7,953 weights: the first step, and 2 minutes of JAX-NG."""
    ours = Entry("networks.Flow", 0, {"seed": 0})
    first = {
        name: statistics.median(
            _alone(arena, entry, "time", 1)["seconds"] for _ in arena.repeats(3)
        )
        for name, entry in ({_LM: ours} | arena.other_version(ours)).items()
    }
    report.table(
        "The first step", ["contestant", "seconds"], [*map(list, first.items())]
    )
    report.figure(f"`{_LM}` on the flow, first step", first[_LM], " s")
    peer = arena.installed({"JAX-NG": Entry("with_jax_ng.Flow", 0, {})})
    for name, medians in _curves(arena, report, {_LM: ours} | peer, 0, 120).items():
        report.figure(
            f"{name} on the flow, time to 1e-6 or to the end", medians[0], " s"
        )
        report.figure(f"{name} on the flow, error after 2 minutes", medians[1], "")


def _trained(arena: Arena, entry: Entry, seconds: float, **options) -> list:
    """Return the last time and error of a run, and its process's peak memory in MiB."""
    with arena.workers({"": entry}) as workers:
        curve = workers[""].ask("train", 1 if arena.quick else seconds, options)
        return [*curve[-1], workers[""].ask("peak_bytes") // 2**20]


def _for_equal_times(
    arena: Arena,
    report: Report,
    what: str,
    runs: list[dict],
    seconds: float,
    every: int,
) -> None:
    """A run ends at its first report after the time, `every` iterations apart."""
    rows = []
    for options in runs:
        entry = Entry("networks.Wide", 0, options)
        found = _trained(arena, entry, seconds, report_every=every)
        rows.append([options["method"], options["seed"], *found])
    report.table(what, ["method", "seed", "seconds", "error", "peak MiB"], rows)
    errors = {
        method: statistics.median(row[3] for row in rows if row[0] == method)
        for method, *_ in rows
    }
    ours = errors.pop(_LM)
    for method, error in errors.items():
        report.figure(f"{what}, the error of {method} over `{_LM}`'s", error / ours)


def lm_wide(arena: Arena, report: Report) -> None:
    """A minute on 33,921 weights and 50,000 rows, beside Adam and `LBFGS`."""
    methods = {_LM: "float64", "Adam": "float32", "LBFGS": "float32"}
    runs = [
        {"method": method, "dtype": dtype, "seed": seed}
        for seed in arena.repeats(3)
        for method, dtype in methods.items()
    ]
    _for_equal_times(arena, report, "A wide network", runs, 60, every=15)


def lm_million(arena: Arena, report: Report) -> None:
    """Five minutes on 250,977 weights and a million rows, beside Adam."""
    size = {"width": 32 if arena.quick else 352, "rows": 10**6, "seed": 0}
    runs = [{"method": method} | size for method in (_LM, "Adam")]
    _for_equal_times(arena, report, "A million rows", runs, 280, every=60)


def lm_noisy(arena: Arena, report: Report) -> None:
    """Noisy and real data: a whole default run, beside Adam for as long."""
    entries = {
        "noise of 0.02": Entry("networks.Wide", 0, {"seed": 0, "noise": 0.02}),
        "digits": Entry("networks.Digits", 0, {"penalty": 0}),
        "digits with L2": Entry("networks.Digits", 0, {"penalty": 1e-4}),
        "diamonds": Entry("networks.Diamonds", 0, {}),
    }
    rows = []
    for name, entry in arena.installed(entries).items():
        ours, adam = (
            entry._replace(options=entry.options | {"method": m}) for m in (_LM, "Adam")
        )
        seconds, error, _ = _trained(arena, ours, math.inf, max_iterations=None)
        # More time can make Adam overfit, so it also gets a tenth.
        theirs = [_trained(arena, adam, seconds / n)[1] for n in (1, 10)]
        rows.append([name, seconds, error, *theirs])
        report.figure(
            f"{name}, Adam's better error over `{_LM}`'s", min(theirs) / error
        )
    header = ["data", "seconds", _LM, "Adam", "Adam in a tenth of the time"]
    report.table("Errors on rows that were held out", header, rows)


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (lm_fit, lm_burgers, lm_flow, lm_wide, lm_noisy, lm_million, lm_long)
}
