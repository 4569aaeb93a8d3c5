"""The measurements and their targets. Each section runs without the others."""

import math
import statistics

import numpy as np

from benchmarks import workloads
from benchmarks.race import Arena, BenchmarkError, Entry, check_same_start
from benchmarks.report import Report

_LBFGS = {
    "LBFGS": "ours.Minimize",
    "optax": "with_optax.LBFGS",
    "torch": "with_torch.LBFGS",
    "SciPy": "with_scipy.Minimize",
    "TFP": "with_tfp.LBFGS",
}
_DENSE = ("BFGS", "SSBFGS", "SSBroyden")
_FIT = {"workload": "fit"}


def _lbfgs(arena: Arena, report: Report, workload: str, iterations: int, repeats: int):
    """Race all L-BFGS contestants, and return our time over our evaluations' time."""
    size = 10**5 if arena.quick and workload == "big" else None
    options = {"workload": workload, "size": size}
    paths = _LBFGS | {"evaluations alone": "ours.Evaluations"}
    entries = {name: Entry(path, iterations, options) for name, path in paths.items()}
    times = report.timings(f"L-BFGS on {workload}", arena.race(entries, repeats))
    ours = times["LBFGS"]
    for peer, goal in {"optax": 1.25, "torch": 1.5, "SciPy": 2.5, "TFP": 2.5}.items():
        measure = f"`LBFGS` per iteration on {workload}, speed over {peer}'s"
        report.at_least(measure, times[peer].over(ours), goal)
    return ours.over(times["evaluations alone"], "evaluations")


def fit(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a small network."""
    ratio = _lbfgs(arena, report, "fit", iterations=1000, repeats=21)
    report.at_most("`LBFGS` on fit, time over its evaluations'", ratio, 1.4)


def pinn(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a physics-informed network."""
    ratio = _lbfgs(arena, report, "pinn", iterations=250, repeats=9)
    report.at_most("`LBFGS` on pinn, time over its evaluations'", ratio, 1.15)


def big(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a million parameters."""
    _lbfgs(arena, report, "big", iterations=40, repeats=9)


def _dense_entries(methods):
    ours = {m: Entry("ours.Minimize", 500, _FIT | {"method": m}) for m in methods}
    return ours | {
        "TFP BFGS": Entry("with_tfp.BFGS", 200, _FIT),
        "SciPy BFGS": Entry("with_scipy.Minimize", 20, _FIT | {"method": "BFGS"}),
    }


def dense(arena: Arena, report: Report) -> None:
    """The dense methods per iteration."""
    times = report.timings("Dense on fit", arena.race(_dense_entries(_DENSE), 3))
    for method in _DENSE:
        for peer, goal in {"TFP BFGS": 5, "SciPy BFGS": 50}.items():
            measure = f"`{method}` per iteration on fit, speed over {peer}'s"
            report.at_least(measure, times[peer].over(times[method]), goal)


def accuracy(arena: Arena, report: Report) -> None:
    """Time to a loss of 1e-8, and the plot of loss against time."""
    target, limit = (1e-4, 1.0) if arena.quick else (1e-8, 20.0)
    # A longer history than in "fit" serves every L-BFGS better at this accuracy.
    entries = _dense_entries(["SSBroyden", "BFGS"]) | {
        name if name == "LBFGS" else f"{name} L-BFGS": Entry(
            path, 1000, _FIT | {"history": 50}
        )
        for name, path in _LBFGS.items()
    }

    def arrival(curve):
        return curve[-1][0] if curve[-1][1] <= target else math.inf

    curves = {name: [] for name in entries}
    with arena.workers(entries) as workers:
        arena.warm_up(workers)
        check_same_start(workers)
        for worker in workers.values():
            worker.ask("warm_watched")
        for _ in arena.repeats(3):
            for name, runs in curves.items():
                # One run shows that a contestant does not arrive.
                if not runs or math.isfinite(arrival(runs[0])):
                    runs.append(workers[name].ask("curve", target, limit))
    median = {
        n: sorted(runs, key=arrival)[len(runs) // 2] for n, runs in curves.items()
    }
    report.curves = median
    report.table(
        f"Towards a loss of {target:g} on fit, warm, for at most {limit:g} s",
        ["contestant", "seconds", "loss", "arrived"],
        [[n, *c[-1], "yes" if c[-1][1] <= target else "no"] for n, c in median.items()],
    )
    peers = {n: arrival(c) for n, c in median.items() if n not in ("LBFGS", *_DENSE)}
    best = min(peers, key=peers.get)
    arrived = math.isfinite(peers[best])
    report.at_least(
        f"`SSBroyden` to a loss of {target:g} on fit, speed over the best peer's "
        + (f"({best})" if arrived else "(none arrived, so a lower bound)"),
        (peers[best] if arrived else limit) / arrival(median["SSBroyden"]),
        10,
    )


def first_call(arena: Arena, report: Report) -> None:
    """The first call in a new process, compile included."""
    entries = {name: Entry(_LBFGS[name], 100, _FIT) for name in ("LBFGS", "optax")}
    seconds = {name: [] for name in entries}
    for _ in arena.repeats(3):
        with arena.workers(entries) as workers:
            for name, worker in workers.items():
                seconds[name].append(worker.ask("time", 100)["seconds"])
            check_same_start(workers)
    ours, optax = map(statistics.median, seconds.values())
    rows = [["LBFGS", ours], ["optax", optax]]
    report.table("First call on fit, 100 iterations", ["contestant", "seconds"], rows)
    report.at_most("`LBFGS` first call on fit, time over optax's", ours / optax, 1)


def memory(arena: Arena, report: Report) -> None:
    """Peak resident memory on a million parameters."""
    options = {"workload": "big"}
    entries = {
        "one evaluation": Entry("ours.Evaluations", 1, options),
        "LBFGS": Entry("ours.Minimize", 25, options | {"jit_compile": True}),
    }
    peaks = {}
    with arena.workers(entries) as workers:
        for name, worker in workers.items():
            worker.ask("time", worker.entry.iterations)
            peaks[name] = worker.ask("peak_bytes")
    workload = workloads.make("big")
    history = 2 * workload.history * workload.flat().nbytes
    rows = [
        [name, round(n / 1e6)] for name, n in (peaks | {"history": history}).items()
    ]
    report.table("Peak memory of the process on big", ["what", "MB"], rows)
    ratio = (peaks["LBFGS"] - peaks["one evaluation"]) / history
    measure = "`LBFGS` on big, peak memory above one evaluation's, over the history"
    report.at_most(measure, ratio, 1.5)


def growth(arena: Arena, report: Report) -> None:
    """How time grows with parameters and rows."""

    def measure(what, power, count, path, options, budgets):
        budgets = {n // 10 if arena.quick else n: b for n, b in budgets.items()}
        entries = {
            f"{size:,}": Entry(path, budget, options | {"size": size})
            for size, budget in budgets.items()
        }
        times = report.timings(what, arena.race(entries, 3, same_start=False))
        seconds = [timing.per(count) for timing in times.values()]
        slope = np.polyfit(np.log(list(budgets)), np.log(seconds), 1)[0]
        # Larger sizes fall out of the caches, so the power has a margin of 15%.
        report.at_most(
            f"{what}, power of the time", float(slope), 1.15 * power, unit=""
        )

    quadratic = {"workload": "big"}
    sizes = {10**5: 200, 10**6: 40, 10**7: 15}
    measure("`LBFGS` by parameters", 1, "iterations", "ours.Minimize", quadratic, sizes)
    sizes, options = {10**4: 100, 10**5: 20, 10**6: 6}, {"batch_size": 10**4}
    what = "`fit_full_batch` by rows"
    measure(what, 1, "evaluations", "ours.FitFullBatch", options, sizes)
    sizes, options = (
        {2000: 200, 4000: 100, 8000: 50},
        quadratic | {"method": "SSBroyden"},
    )
    measure(
        "`SSBroyden` by parameters", 2, "iterations", "ours.Minimize", options, sizes
    )


def rprop(arena: Arena, report: Report) -> None:
    """The update of `IRpropMinus` alone."""
    modes = {"graph": False, "XLA": True}
    entries = {"torch Rprop": Entry("with_torch.Rprop", 30, {})} | {
        f"{method}, {mode}": Entry(
            "steps.Update", 30, {"method": method, "jit_compile": jit}
        )
        for mode, jit in modes.items()
        for method in ("IRpropMinus", "Adam")
    }
    times = report.timings("One update of 4.2 million weights", arena.race(entries, 5))
    torch = times["torch Rprop"]
    for mode in modes:
        ours, adam = times[f"IRpropMinus, {mode}"], times[f"Adam, {mode}"]
        if not math.isclose(ours.first["loss"], torch.first["loss"], rel_tol=1e-5):
            raise BenchmarkError("IRpropMinus and torch's Rprop took different steps.")
        measure = f"`IRpropMinus` on update ({mode}), speed over"
        report.at_least(f"{measure} torch's Rprop", torch.over(ours), 6)
        report.at_least(f"{measure} Keras's Adam", adam.over(ours), 1)


def overhead(arena: Arena, report: Report) -> None:
    """What the wrapper and the per-step callback add to a step of `fit`."""
    setups = ("wrapper", "inner", "callback", "empty callback")
    entries = {setup: Entry("steps.Fit", 1000, {"setup": setup}) for setup in setups}
    times = report.timings("A step of `fit` on the digits", arena.race(entries, 25))
    wrapper, inner, callback, empty = (times[setup] for setup in setups)
    measure = "`ScheduledOptimizer` per step, time over its inner optimizer's"
    report.at_most(measure, wrapper.over(inner), 1.1)
    measure = "`StepLearningRateScheduler` per step, time over an empty callback's"
    report.at_most(measure, callback.over(empty), 1.1)


def tracing(arena: Arena, report: Report) -> None:
    """`LBFGSOptimizer` with XLA against `trace_function=False`."""
    entries = {
        "XLA": Entry("ours.TfpSolver", 300, _FIT | {"jit_compile": True}),
        "eager": Entry("ours.TfpSolver", 25, _FIT | {"trace_function": False}),
    }
    times = report.timings("`LBFGSOptimizer` on fit", arena.race(entries, 3))
    measure = "`LBFGSOptimizer` per iteration on fit, speed with XLA over eager"
    report.at_least(measure, times["eager"].over(times["XLA"]), 50)


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        *(fit, pinn, big, dense, accuracy, first_call),
        *(memory, growth, rprop, overhead, tracing),
    )
}
