"""The sections' arithmetic, with workers whose times are known."""

import pytest

from benchmarks import least_squares, race, report
from tests.test_benchmarks import KnownWorker


class KnownSolver(KnownWorker):
    """Ours take 1 s and 3 s. SciPy takes 30 s, and the other peers give up sooner."""

    def ask(self, request, *arguments):
        options = self.entry.options
        name = options.get("method") or self.entry.path.rpartition(".")[2]
        arrives = "method" in options or name == "SciPy"
        seconds = {"LevenbergMarquardt": 1, "SSBroyden": 3, "SciPy": 30}.get(name, 5)
        if "optimistix" in self.entry.path:
            seconds = 7
        if name in ("Burgers", "Flow"):
            seconds = 2 if "jax" in self.entry.path else 1
        if request == "train":
            return [(60, 1e-3 * seconds)]
        if request == "peak_bytes":
            return 2**30
        if request == "curve":
            return [(10 * seconds, 1e-6), (350, 4e-8), (370, 1e-9)]
        if request == "time":
            counts = {"iterations": 1, "evaluations": 1}
            return {"seconds": seconds, "loss": float(not arrives), **counts}
        return super().ask(request, *arguments)


@pytest.mark.parametrize(
    ("section", "figures"),
    [
        ("lm-fit", [5] * 3),  # A peer that gives up counts as arriving then.
        ("lm-burgers", [3]),
        ("lm-flow", [1, 10, 1e-9, 20, 1e-9]),
        ("lm-wide", [5, 5]),
        ("lm-noisy", [5] * 4),
        ("lm-million", [5]),
        ("lm-long", [2.05e-8]),
    ],
)
def test_figures(section, figures, monkeypatch):
    monkeypatch.setattr(race, "Worker", KnownSolver)
    monkeypatch.setattr(race, "has_package", lambda python, package: True)
    found = report.Report(section)
    least_squares.SECTIONS[section](race.Arena(), found)
    assert [row["value"] for row in found.figures] == pytest.approx(
        figures, rel=1e-12, abs=0
    )
