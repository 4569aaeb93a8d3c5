"""The harness's arithmetic and checks, with workers whose times are known."""

import json

import pytest

from benchmarks import race, report
from benchmarks.sections import SECTIONS

#: Milliseconds an iteration, for a contestant with this path or this option. No two
#: sides of a ratio are equal, so that an inverted one shows.
PACES = {
    "ours.Evaluations": 0.25,
    "ours.ModelFit": 5,
    ("iterations_per_step", 200): 3,
    ("method", "Adam"): 4,
    ("setup", "wrapper"): 1.25,
    ("setup", "callback"): 3,
    ("setup", "empty callback"): 2,
    ("trace_function", False): 10,
    ("ours", True): 8,
    ("fixed_loss", True): 4,
    ("new", "length"): 12,
    ("ours", False): 2,
    ("who", "scipy"): 4,
}


class KnownWorker:
    """Stops after half its budget. Others of ours take 1 ms an iteration, peers 2."""

    call_cost = 0

    def __init__(self, python, entry, log):
        self.entry = entry
        pace = 2 if entry.path.startswith("with_") else 1
        for key in (entry.path, *entry.options.items()):
            pace = PACES.get(key, pace)
        self.pace = 1e-3 * pace * (entry.options.get("size") or 1) ** 1.5

    def send(self, request, *arguments):
        pass

    def receive(self):
        return {}

    def close(self):
        pass

    def ask(self, request, *arguments):
        if request == "time":
            count = arguments[0] // 2
            count = count or int(self.entry.path.startswith(("small.", "curves.")))
            counts = {"iterations": count, "evaluations": count}
            seconds = count * self.pace + self.call_cost
            seconds *= 1.5 if arguments[1:] else 1  # Watched.
            loss = 0.0 if "target_loss" in self.entry.options else 1.0
            return {"seconds": seconds, "loss": loss, **counts}
        if request == "curve":
            return [(1.0, 1.0 if self.entry.path.startswith("with_") else 0.0)]
        peak = 10**9 + 4 * 10**8 * (self.entry.path == "ours.Minimize")
        return {"initial_loss": 1.0, "peak_bytes": peak}.get(request)


@pytest.fixture(autouse=True)
def _known_workers(monkeypatch):
    monkeypatch.setattr(race, "Worker", KnownWorker)
    monkeypatch.setattr(race, "has_package", lambda python, package: True)


@pytest.mark.parametrize(
    ("section", "figures"),
    [
        ("fit", [2, 2, 2, 2, 4] * 2),
        ("bounds", [2, 2]),
        ("dense", [2] * 6),
        ("accuracy", [20]),
        ("starts", [2] * 3),
        ("one-curve", [4] * 4),
        ("calls", [1000 * 2 / 500, 1.5] * 2),
        ("model-fit", [5, 3]),
        ("first-call", [0.5] * 3),
        ("first-fit", [4] * 3),
        ("warm-fit", [4, 2, 1.5]),
        ("closures", [4]),
        ("tensors", [0.25, 0.25]),
        ("memory", [400 / 160]),  # The history is 160 MB.
        ("growth", [1.5] * 3),
        ("rprop", [2, 4, 2, 4]),
        ("overhead", [1.25, 1.5]),
        ("tracing", [10]),
    ],
)
def test_figures(section, figures, tmp_path, monkeypatch):
    monkeypatch.setattr(KnownWorker, "call_cost", 2e-3 * (section == "calls"))
    found = report.Report(section)
    SECTIONS[section](race.Arena(), found)
    report.write(found, tmp_path)
    written = json.loads((tmp_path / f"{section}.json").read_text())["figures"]
    assert [row["value"] for row in written] == pytest.approx(figures)
    assert len(report.summarise(SECTIONS, tmp_path).splitlines()) == 2 + len(figures)


def test_a_peer_that_is_not_installed_is_left_out_and_named(monkeypatch):
    monkeypatch.setattr(race, "has_package", lambda _, package: package != "torch")
    arena, found = race.Arena(), report.Report("fit")
    SECTIONS["fit"](arena, found)
    assert len(found.figures) == 8
    assert "not installed" in arena.versions["torch"]


@pytest.mark.parametrize("gpu", [False, True])
def test_the_gpu_is_hidden_unless_it_is_asked_for(gpu):
    with race.Arena(gpu=gpu).workers({"": race.Entry("ours.A", 1, {})}) as workers:
        environment = dict(workers[""].entry.environment)
    assert ("CUDA_VISIBLE_DEVICES" in environment) != gpu


def test_another_version_races_from_its_own_checkout():
    arena, found = race.Arena(against="elsewhere"), report.Report("first-fit")
    SECTIONS["first-fit"](arena, found)
    assert [row["value"] for row in found.figures] == [4, 1] * 3
    (entry,) = arena.other_version(race.Entry("ours.A", 1, {})).values()
    assert dict(entry.environment) == {"BENCHMARK_CHECKOUT": "elsewhere"}


def test_a_ratio_compares_runs_of_the_same_round():
    def timing(*seconds):
        return race.Timing({}, None, [{"seconds": s, "iterations": 1} for s in seconds])

    # The machine slows down in the middle of the second round.
    assert timing(3, 6, 6).over(timing(1, 1, 2)) == 3


def test_each_start_is_compared_with_its_own_best_peer():
    def timing(*seconds, loss=0.0):
        runs = [{"seconds": s, "iterations": 1, "loss": loss} for s in seconds]
        return race.Timing(runs[0], None, runs)

    times = {"ours": timing(1, 2, 4), "a": timing(3, 30, 30), "b": timing(9, 10, 2)}
    found = report.Report("")
    found.arrivals("fit", times, 0.5, "ours", ["a", "b"])
    assert [row["value"] for row in found.figures] == [3, 0.5, 5]
    for name in ("ours", "also ours"):
        short = times | {name: timing(1, loss=1.0)}
        with pytest.raises(race.BenchmarkError, match=f"^{name} did not reach"):
            found.arrivals("fit", short, 0.5, "ours", ["a", "b"])


def test_different_starts_are_refused(monkeypatch):
    ask = KnownWorker.ask
    monkeypatch.setattr(
        KnownWorker,
        "ask",
        lambda self, r, *a: self.pace if r == "initial_loss" else ask(self, r, *a),
    )
    with pytest.raises(race.BenchmarkError, match="initial losses differ"):
        SECTIONS["fit"](race.Arena(), report.Report("fit"))
