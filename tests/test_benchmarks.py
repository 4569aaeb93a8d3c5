"""The harness's arithmetic and checks, with workers whose times are known."""

import json

import pytest

from benchmarks import race, report
from benchmarks.sections import SECTIONS


class KnownWorker:
    """Stops after half its budget. Ours take 1 ms an iteration, and peers 2 ms."""

    def __init__(self, python, entry, log):
        self.entry = entry
        self.pace = 2e-3 if entry.path.startswith("with_") else 1e-3
        self.pace *= (entry.options.get("size") or 1) ** 1.5

    def send(self, request, *arguments):
        pass

    def receive(self):
        return {}

    def close(self):
        pass

    def ask(self, request, *arguments):
        if request == "time":
            count = arguments[0] // 2
            counts = {"iterations": count, "evaluations": count}
            return {"seconds": count * self.pace, "loss": 1.0, **counts}
        if request == "curve":
            return [(1.0, 1.0 if self.entry.path.startswith("with_") else 0.0)]
        return {"initial_loss": 1.0, "peak_bytes": 10**9}.get(request)


@pytest.fixture(autouse=True)
def _known_workers(monkeypatch):
    monkeypatch.setattr(race, "Worker", KnownWorker)


@pytest.mark.parametrize(
    ("section", "figures", "met"),
    [
        ("fit", [2, 2, 2, 2, 1], [True, True, False, False, True]),
        ("dense", [2] * 6, [False] * 6),
        ("accuracy", [20], [True]),
        ("first-call", [0.5], [True]),
        ("memory", [0], [True]),
        ("growth", [1.5] * 3, [False, False, True]),
        ("rprop", [2, 1, 2, 1], [False, True, False, True]),
        ("overhead", [1, 1], [True, True]),
        ("tracing", [1], [False]),
    ],
)
def test_figures_and_verdicts(section, figures, met, tmp_path):
    found = report.Report(section)
    SECTIONS[section](race.Arena(), found)
    report.write(found, tmp_path)
    targets = json.loads((tmp_path / f"{section}.json").read_text())["targets"]
    assert [row["figure"] for row in targets] == pytest.approx(figures)
    assert [row["met"] for row in targets] == met
    assert report.summarise(SECTIONS, tmp_path).count("missed") == met.count(False)


def test_a_ratio_compares_runs_of_the_same_round():
    def timing(*seconds):
        return race.Timing({}, None, [{"seconds": s, "iterations": 1} for s in seconds])

    # The machine slows down in the middle of the second round.
    assert timing(3, 6, 6).over(timing(1, 1, 2)) == 3


def test_different_starts_are_refused(monkeypatch):
    ask = KnownWorker.ask
    monkeypatch.setattr(
        KnownWorker,
        "ask",
        lambda self, r, *a: self.pace if r == "initial_loss" else ask(self, r, *a),
    )
    with pytest.raises(race.BenchmarkError, match="initial losses differ"):
        SECTIONS["fit"](race.Arena(), report.Report("fit"))
