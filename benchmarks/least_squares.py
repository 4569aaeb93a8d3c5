"""The measurements of `LevenbergMarquardt`."""

import statistics

from benchmarks.race import Arena, BenchmarkError, Entry, check_same_start
from benchmarks.report import Report

_PEERS = {
    "optimistix": "with_optimistix.LevenbergMarquardt",
    "tf-levenberg-marquardt": "levenberg_marquardt.TfLevenbergMarquardt",
    "SciPy": "levenberg_marquardt.SciPy",
}
_OURS = ("LevenbergMarquardt", "SSBroyden")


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


def _burgers(arena: Arena, method: str, seed: int, goal: float, limit: float):
    """Return (seconds, error) after each round of a new process's first run."""
    options = {"method": method, "seed": seed}
    with arena.workers(
        {"": Entry("levenberg_marquardt.Burgers", 0, options)}
    ) as workers:
        return workers[""].ask("curve", goal, 1 if arena.quick else limit)


def lm_burgers(arena: Arena, report: Report) -> None:
    """Burgers' equation: time to an error of 1e-6, and the error after 6 minutes."""
    rows, arrivals, errors = [], {method: [] for method in _OURS}, []
    for seed in arena.repeats(3):
        for method, goal, limit in zip(_OURS, (0, 1e-6), (360, 900), strict=True):
            curve = _burgers(arena, method, seed, goal, limit)
            report.raw[f"{method} {seed}"] = curve
            # A run that never arrives counts as arriving at its end.
            arrival = next((s for s, error in curve if error <= 1e-6), curve[-1][0])
            arrivals[method].append(arrival)
            rows.append([method, seed, arrival, *curve[-1]])
            if not goal:
                errors.append([curve[0][1], *(e for s, e in curve if s <= limit)][-1])
    header = ["method", "seed", "seconds to 1e-6", "seconds in all", "last error"]
    report.table("Burgers' equation, relative L2 error", header, rows)
    ours, theirs = map(statistics.median, arrivals.values())
    measure = "`LevenbergMarquardt` on Burgers"
    report.figure(f"{measure} to 1e-6, speed over `SSBroyden`'s", theirs / ours)
    report.figure(f"{measure}, error after 6 minutes", statistics.median(errors), "")


def lm_long(arena: Arena, report: Report) -> None:
    """Burgers' equation: the error after 45 minutes."""
    curve = _burgers(arena, "LevenbergMarquardt", 2, 0, 2700)
    report.table(
        "Burgers' equation", ["seconds", "error"], curve[:: -max(len(curve) // 10, 1)]
    )
    report.figure("`LevenbergMarquardt` on Burgers, last error", curve[-1][1], "")


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (lm_fit, lm_burgers, lm_long)
}
