"""What a run costs apart from its iterations: compiling, each call, and callbacks."""

import statistics
import tempfile

from benchmarks.race import Arena, Entry, check_same_start
from benchmarks.report import Report

_FIT = {"workload": "fit"}
_SETTINGS = {"LBFGS": _FIT, "LBFGS, tuned": _FIT | {"tuned": True}}


def calls(arena: Arena, report: Report) -> None:
    """A warm call of no iterations, and a callback every 50."""
    count = arena.budget(1000)
    entries = {n: Entry("ours.Minimize", count, o) for n, o in _SETTINGS.items()}
    requests = {"plain": (count,), "watched": (count, True), "empty": (0,)}
    seconds = {name: {kind: [] for kind in requests} for name in entries}
    with arena.workers(entries) as workers:
        arena.warm_up(workers)
        for _ in arena.repeats(15):
            for name, worker in workers.items():
                for kind, request in requests.items():
                    seconds[name][kind].append(worker.ask("time", *request)["seconds"])
    rows = []
    for name, times in seconds.items():
        rows.append([name, *(1e3 * statistics.median(t) for t in times.values())])
        rounds = list(zip(*times.values(), strict=True))
        empty = statistics.median(e * count / (p - e) for p, _, e in rounds)
        report.figure(f"{name}: a call of no iterations, in iterations", empty, "")
        watched = statistics.median(w / p for p, w, _ in rounds)
        report.figure(f"{name}: time with a callback every 50, over none", watched)
    header = ["contestant", f"{count} iterations", "with a callback", "no iterations"]
    report.table("Milliseconds of a warm call on fit", header, rows)


def model_fit(arena: Arena, report: Report) -> None:
    """`LBFGS` in `model.fit`, beside `fit_full_batch`."""
    entries = {
        "fit_full_batch": Entry("ours.FitFullBatch", 1000, {}),
        "defaults": Entry("ours.ModelFit", 200, {}),
        "long steps": Entry(
            "ours.ModelFit", 1000, {"iterations_per_step": 200, "jit_compile": True}
        ),
    }
    times = report.timings("`LBFGS` on fit", arena.race(entries, 5))
    for form in ("defaults", "long steps"):
        measure = f"`model.fit`, {form}: time per evaluation over `fit_full_batch`'s"
        report.figure(measure, times[form].over(times["fit_full_batch"], "evaluations"))


def _first_calls(arena: Arena, entries: dict[str, Entry], repeats: int) -> dict:
    """Return the median seconds of each entry's first call in a new process."""
    seconds = {name: [] for name in entries}
    for _ in arena.repeats(repeats):
        with arena.workers(entries) as workers:
            for name, worker in workers.items():
                run = worker.ask("time", worker.entry.iterations)
                seconds[name].append(run["seconds"])
            check_same_start(workers)
    return {name: statistics.median(times) for name, times in seconds.items()}


def first_call(arena: Arena, report: Report) -> None:
    """The first call in a new process, compile included."""
    entries = {n: Entry("ours.Minimize", 100, o) for n, o in _SETTINGS.items()}
    with tempfile.TemporaryDirectory() as folder:
        flags = (("TF_XLA_FLAGS", f"--tf_xla_persistent_cache_directory={folder}"),)
        cached = entries["LBFGS, tuned"]._replace(environment=flags)
        _first_calls(arena, {"filling the cache": cached}, 1)
        entries["LBFGS, tuned, from XLA's cache on disk"] = cached
        peer = {"optax": Entry("with_optax.LBFGS", 100, _FIT)}
        peer |= arena.other_version(entries["LBFGS"])
        seconds = _first_calls(arena, entries | peer, 3)
    rows = list(map(list, seconds.items()))
    report.table("First call on fit, 100 iterations", ["contestant", "seconds"], rows)
    for name in entries:
        measure = f"{name}: time of the first call on fit over optax's"
        report.figure(measure, seconds[name] / seconds["optax"])


def tensors(arena: Arena, report: Report) -> None:
    """The first call on a model of many weight tensors, beside Adam under XLA."""
    rows = []
    for method, count in {"LBFGS": 1000, "IRpropMinus": 300}.items():
        options = {"tensors": 10 if arena.quick else count}
        entries = {
            name: Entry("steps.ManyTensors", 2, options | {"method": name})
            for name in (method, "Adam")
        }
        ours, adam = _first_calls(arena, entries, 1).values()
        rows.append([method, count, ours, adam])
        measure = f"`{method}`: first call with {count:,} tensors, time over Adam's"
        report.figure(measure, ours / adam)
    report.table("First calls", ["method", "tensors", "seconds", "Adam's"], rows)


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (calls, model_fit, first_call, tensors)
}
