"""The measurements of `LevenbergMarquardt`."""

import math
import statistics

from benchmarks.race import Arena, BenchmarkError, Entry, check_same_start
from benchmarks.report import Report

_PEERS = {
    "optimistix": "with_optimistix.LevenbergMarquardt",
    "tf-levenberg-marquardt": "levenberg_marquardt.TfLevenbergMarquardt",
    "SciPy": "levenberg_marquardt.SciPy",
}
_LM = "LevenbergMarquardt"
_OURS = (_LM, "SSBroyden")
_BURGERS = Entry("networks.Burgers", 0, {})


def _times_to(arena: Arena, report: Report, target: float, limit: float) -> dict:
    """Return each contestant's warm runs on fit. One shows that it does not arrive."""
    goal = {"target": target, "limit": limit}
    entries = {
        method: Entry("levenberg_marquardt.Ours", 50, goal | {"method": method})
        for method in _OURS
    } | arena.installed({name: Entry(path, 50, goal) for name, path in _PEERS.items()})
    runs = {name: [] for name in entries}
    with arena.workers(entries) as workers:
        variants = {name: t.variant for name, t in arena.warm_up(workers).items()}
        check_same_start(workers)
        for _ in arena.repeats(3):
            for name, done in runs.items():
                if not done or done[0]["loss"] <= target:
                    done.append(workers[name].ask("time", 10**4))
    median = {
        name: sorted(done, key=lambda run: run["seconds"])[len(done) // 2]
        for name, done in runs.items()
    }
    report.table(
        f"Towards a loss of {target:g} on fit, warm, for at most {limit:g} s",
        ["contestant", "seconds", "iterations", "loss", "variant"],
        [
            [name, run["seconds"], run["iterations"], run["loss"], variants[name] or ""]
            for name, run in median.items()
        ],
    )
    for method in _OURS:
        if median[method]["loss"] > target:
            raise BenchmarkError(f"{method} did not reach {target:g}: {median[method]}")
    return median


def lm_fit(arena: Arena, report: Report) -> None:
    """Levenberg-Marquardt's time to a loss of 1e-8 and of 1e-12."""
    limits = {1e-3: 2} if arena.quick else {1e-8: 12, 1e-12: 30}
    for target, limit in limits.items():
        runs = _times_to(arena, report, target, limit)
        seconds = {name: run["seconds"] for name, run in runs.items()}
        best = min(
            runs.keys() & _PEERS.keys(),
            key=lambda name: (runs[name]["loss"] > target, seconds[name]),
        )
        who = best if runs[best]["loss"] <= target else "none arrived, so a lower bound"
        measure = f"`LevenbergMarquardt` to {target:g} on fit, speed over"
        ours = seconds["LevenbergMarquardt"]
        report.figure(f"{measure} the best peer's ({who})", seconds[best] / ours)
    report.figure(f"{measure} `SSBroyden`'s", seconds["SSBroyden"] / ours)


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
