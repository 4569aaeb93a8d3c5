"""The measurements. Each section runs without the others."""

import math
import statistics

import numpy as np

from benchmarks import curve_fits, fixed_costs, least_squares, small_problems, workloads
from benchmarks.race import Arena, BenchmarkError, Entry, check_same_start
from benchmarks.report import Report

_PEERS = {
    "optax": "with_optax.LBFGS",
    "torch": "with_torch.LBFGS",
    "SciPy": "with_scipy.Minimize",
    "TFP": "with_tfp.LBFGS",
}
_DENSE = ("BFGS", "SSBFGS", "SSBroyden")
_FIT = {"workload": "fit"}


def _lbfgs(arena: Arena, report: Report, workload: str, iterations: int, repeats: int):
    """Race all L-BFGS contestants."""
    size = 10**5 if arena.quick and workload == "big" else None
    options = {"workload": workload, "size": size}
    ours = {
        "LBFGS": Entry("ours.Minimize", iterations, options),
        "LBFGS, tuned": Entry("ours.Minimize", iterations, options | {"tuned": True}),
    }
    peers = {name: Entry(path, iterations, options) for name, path in _PEERS.items()}
    peers = arena.installed(peers) | arena.other_version(ours["LBFGS"])
    alone = {"evaluations alone": Entry("ours.Evaluations", iterations, options)}
    raced = arena.race(ours | peers | alone, repeats)
    times = report.timings(f"L-BFGS on {workload}", raced)
    for name in ours:
        for peer in peers:
            measure = f"{name}: speed per iteration on {workload} over {peer}'s"
            report.figure(measure, times[peer].over(times[name]))
        ratio = times[name].over(times["evaluations alone"], "evaluations")
        report.figure(f"{name}: time on {workload} over its evaluations'", ratio)


def fit(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a small network."""
    _lbfgs(arena, report, "fit", iterations=1000, repeats=15)


def pinn(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a physics-informed network."""
    _lbfgs(arena, report, "pinn", iterations=250, repeats=5)


def big(arena: Arena, report: Report) -> None:
    """L-BFGS per iteration on a million parameters."""
    _lbfgs(arena, report, "big", iterations=40, repeats=5)


def bounds(arena: Arena, report: Report) -> None:
    """Time to the loss at which L-BFGS-B stops, on a million bounded unknowns."""
    options = {"workload": "image", "size": 10**4 if arena.quick else None}
    default = {"ftol": 2.2e-9}
    peer = {"SciPy": Entry("with_scipy.Minimize", 20, options | default)}
    runs = {"LBFGS": [], "SciPy": [], "SciPy, first iteration": []}
    with arena.workers(peer) as workers:
        arena.warm_up(workers)
        runs["SciPy"].append(workers["SciPy"].ask("time", 1000))
        goal = {"target_loss": runs["SciPy"][0]["loss"]}
        with arena.workers(
            {"LBFGS": Entry("ours.Minimize", 20, options | goal)}
        ) as ours:
            arena.warm_up(ours)
            check_same_start(workers | ours)
            for _ in arena.repeats(3):
                runs["LBFGS"].append(ours["LBFGS"].ask("time", 1000))
                runs["SciPy, first iteration"].append(workers["SciPy"].ask("time", 1))
            runs["SciPy"].append(workers["SciPy"].ask("time", 1000))
    if runs["LBFGS"][0]["loss"] > goal["target_loss"]:
        raise BenchmarkError(f"LBFGS did not reach SciPy's loss: {runs}")
    seconds = {n: statistics.median(r["seconds"] for r in runs[n]) for n in runs}
    counts = ["iterations", "evaluations", "loss"]
    rows = [[n, seconds[n], *(runs[n][0][c] for c in counts)] for n in runs]
    report.table("Restoring an image, warm", ["contestant", "seconds", *counts], rows)
    measure = "`LBFGS` within bounds, speed to SciPy's final loss over SciPy's"
    report.figure(measure, seconds["SciPy"] / seconds["LBFGS"])
    # SciPy first converts the bounds one by one, which is no part of its method.
    solving = seconds["SciPy"] - seconds["SciPy, first iteration"]
    measure += ", without its set-up"
    report.figure(measure, solving / seconds["LBFGS"])


def _dense_entries(methods, **options):
    options |= _FIT
    ours = {m: Entry("ours.Minimize", 500, options | {"method": m}) for m in methods}
    return ours | {
        "TFP BFGS": Entry("with_tfp.BFGS", 200, _FIT),
        "SciPy BFGS": Entry("with_scipy.Minimize", 20, _FIT | {"method": "BFGS"}),
    }


def dense(arena: Arena, report: Report) -> None:
    """The dense methods per iteration."""
    times = report.timings("Dense on fit", arena.race(_dense_entries(_DENSE), 3))
    for method in _DENSE:
        for peer in ("TFP BFGS", "SciPy BFGS"):
            measure = f"`{method}` per iteration on fit, speed over {peer}'s"
            report.figure(measure, times[peer].over(times[method]))


def accuracy(arena: Arena, report: Report) -> None:
    """Time to a loss of 1e-8, and the plot of loss against time."""
    target, limit = (1e-4, 1.0) if arena.quick else (1e-8, 20.0)
    # A longer history than in "fit" serves every L-BFGS better at this accuracy.
    longer, tuned = _FIT | {"history": 50}, {"tuned": True}
    entries = _dense_entries(["SSBroyden", "BFGS"], **tuned)
    entries["LBFGS"] = Entry("ours.Minimize", 1000, longer | tuned)
    entries |= arena.installed(
        {f"{name} L-BFGS": Entry(path, 1000, longer) for name, path in _PEERS.items()}
    )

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
    report.figure(
        f"`SSBroyden` to a loss of {target:g} on fit, speed over the best peer's "
        + (f"({best})" if arrived else "(none arrived, so a lower bound)"),
        (peers[best] if arrived else limit) / arrival(median["SSBroyden"]),
    )


def starts(arena: Arena, report: Report) -> None:
    """L-BFGS to a loss of 1e-8 from ten starts, beside optax."""
    target = 1e-4 if arena.quick else 1e-8
    # The default history is 100 for `LBFGS` on this network, and 10 for optax.
    options = _FIT | {"history": 100, "target_loss": target}
    peers = {
        f"optax, history of {n}": Entry(_PEERS["optax"], 1000, options | {"history": n})
        for n in (100, 10)
    }
    entries = {"LBFGS": Entry("ours.Minimize", 1000, options)} | peers
    report.arrivals(
        "fit", arena.from_starts(entries, 10, 10**5), target, "LBFGS", peers
    )


def memory(arena: Arena, report: Report) -> None:
    """Peak resident memory on a million parameters, and on a million rows."""
    options = {"workload": "big"}
    entries = {
        "one evaluation": Entry("ours.Evaluations", 1, options),
        "LBFGS": Entry("ours.Minimize", 25, options | {"jit_compile": True}),
    } | {
        f"a million rows of fit, batch_size={size}": Entry(
            "ours.FitFullBatch", 1, {"size": 10**6, "batch_size": size}
        )
        for size in (None, 2000)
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
    report.table("Peak memory of the process", ["what", "MB"], rows)
    ratio = (peaks["LBFGS"] - peaks["one evaluation"]) / history
    measure = "`LBFGS` on big, peak memory above one evaluation's, over the history"
    report.figure(measure, ratio)


def growth(arena: Arena, report: Report) -> None:
    """How time grows with parameters and rows."""

    def measure(what, count, path, options, budgets):
        budgets = {n // 10 if arena.quick else n: b for n, b in budgets.items()}
        entries = {
            f"{size:,}": Entry(path, budget, options | {"size": size})
            for size, budget in budgets.items()
        }
        times = report.timings(what, arena.race(entries, 3, same_start=False))
        seconds = [timing.per(count) for timing in times.values()]
        slope = np.polyfit(np.log(list(budgets)), np.log(seconds), 1)[0]
        report.figure(f"{what}, p where the time grows as sizeᵖ", float(slope), "")

    quadratic = {"workload": "big"}
    sizes = {10**5: 200, 10**6: 40, 10**7: 15}
    measure("`LBFGS` by parameters", "iterations", "ours.Minimize", quadratic, sizes)
    sizes, options = {10**4: 100, 10**5: 20, 10**6: 6}, {"batch_size": 10**4}
    what = "`fit_full_batch` by rows"
    measure(what, "evaluations", "ours.FitFullBatch", options, sizes)
    sizes, options = (
        {2000: 200, 4000: 100, 8000: 50},
        quadratic | {"method": "SSBroyden"},
    )
    measure("`SSBroyden` by parameters", "iterations", "ours.Minimize", options, sizes)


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
        report.figure(f"{measure} torch's Rprop", torch.over(ours))
        report.figure(f"{measure} Keras's Adam", adam.over(ours))


def overhead(arena: Arena, report: Report) -> None:
    """What the wrapper and the per-step callback add to a step of `fit`."""
    setups = ("wrapper", "inner", "callback", "empty callback")
    entries = {setup: Entry("steps.Fit", 1000, {"setup": setup}) for setup in setups}
    times = report.timings("A step of `fit` on the digits", arena.race(entries, 25))
    wrapper, inner, callback, empty = (times[setup] for setup in setups)
    measure = "`ScheduledOptimizer` per step, time over its inner optimizer's"
    report.figure(measure, wrapper.over(inner))
    measure = "`StepLearningRateScheduler` per step, time over an empty callback's"
    report.figure(measure, callback.over(empty))


def tracing(arena: Arena, report: Report) -> None:
    """`LBFGSOptimizer` with XLA against `trace_function=False`."""
    entries = {
        "XLA": Entry("ours.TfpSolver", 300, _FIT | {"jit_compile": True}),
        "eager": Entry("ours.TfpSolver", 25, _FIT | {"trace_function": False}),
    }
    times = report.timings("`LBFGSOptimizer` on fit", arena.race(entries, 3))
    measure = "`LBFGSOptimizer` per iteration on fit, speed with XLA over eager"
    report.figure(measure, times["eager"].over(times["XLA"]))


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (
        *(fit, pinn, big, bounds, dense, accuracy, starts),
        *(memory, growth, rprop, overhead, tracing),
    )
}
SECTIONS |= fixed_costs.SECTIONS | small_problems.SECTIONS | least_squares.SECTIONS
SECTIONS |= curve_fits.SECTIONS
#: They take 5 to 45 minutes each, and run only when they are named.
LONG = ("lm-burgers", "lm-flow", "lm-wide", "lm-noisy", "lm-million", "lm-long")
