"""Runs contestants in processes of their own, strictly one at a time."""

import contextlib
import json
import math
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ROOT = pathlib.Path(__file__).parents[1]
_ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
# The contestants share the GPU, so none may take all its memory at the start.
_ON_GPU = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_PEER_MODULES = ("with_torch.", "with_optax.", "with_optimistix.", "with_jax_ng.")
#: By the start of a contestant's path, a package that it needs and we do not.
_NEEDS = {module: module[5:-1] for module in _PEER_MODULES} | {
    "levenberg_marquardt.Tf": "tf_levenberg_marquardt",
    "networks.Diamonds": "plotnine",
}


class BenchmarkError(Exception):
    """A measurement that could not be made, or that would not be fair."""


class Entry(NamedTuple):
    """A class in `contestants`, as "module.Class", and the budget of one run."""

    path: str
    iterations: int
    options: dict[str, Any]
    environment: tuple[tuple[str, str], ...] = ()


class Worker:
    """The near end of one `benchmarks.worker` process."""

    def __init__(self, python: str, entry: Entry, log: Any) -> None:
        self.entry, self._log = entry, log
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT | dict(entry.environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )

    def send(self, request: str, *arguments: Any) -> None:
        print(json.dumps([request, arguments]), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")[-3000:]
        raise BenchmarkError(f"{self.entry.path} {self.entry.options} failed:\n{log}")

    def ask(self, request: str, *arguments: Any) -> Any:
        self.send(request, *arguments)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


@dataclass
class Timing:
    """A contestant's first call, which compiles, and its warm runs."""

    first: dict[str, Any]
    variant: Any
    runs: list[dict[str, Any]] = field(default_factory=list)

    def per(self, count: str = "iterations") -> float:
        """Return the median of the seconds per iteration, or per evaluation."""
        return statistics.median(run["seconds"] / run[count] for run in self.runs)

    def over(self, other: "Timing", count: str = "iterations") -> float:
        """Return the median over the rounds of this time over `other`'s.

        A machine's speed drifts, so each run is compared within its own round.
        """
        return statistics.median(
            (ours["seconds"] / ours[count]) / (theirs["seconds"] / theirs[count])
            for ours, theirs in zip(self.runs, other.runs, strict=True)
        )

    @property
    def evaluations_per_iteration(self) -> float:
        return statistics.median(r["evaluations"] / r["iterations"] for r in self.runs)


@dataclass
class Arena:
    """The settings of a benchmark run, and the versions that it has met."""

    peers_python: str = sys.executable
    quick: bool = False
    gpu: bool = False
    #: A checkout of another version of the package, to race as a peer.
    against: str | None = None
    versions: dict[str, str] = field(default_factory=dict)

    def _python(self, entry: Entry) -> str:
        peer = entry.path.startswith(_PEER_MODULES)
        return self.peers_python if peer else sys.executable

    def installed(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """Leave out the peers that are not installed, and note that."""
        found = dict(entries)
        for name, entry in entries.items():
            for start, package in _NEEDS.items():
                if entry.path.startswith(start) and not has_package(
                    self._python(entry), package
                ):
                    self.versions[package] = "not installed, so left out"
                    del found[name]
        return found

    def other_version(self, entry: Entry) -> dict[str, Entry]:
        """Return one of our entries as the version in `against` runs it, if any."""
        if self.against is None:
            return {}
        environment = (*entry.environment, ("BENCHMARK_CHECKOUT", self.against))
        return {"the other version": entry._replace(environment=environment)}

    def budget(self, iterations: int) -> int:
        return max(iterations // 20, 2) if self.quick else iterations

    def repeats(self, count: int) -> range:
        return range(1 if self.quick else count)

    @contextlib.contextmanager
    def workers(self, entries: dict[str, Entry]) -> Iterator[dict[str, Worker]]:
        """Start a process for each entry. They load together, and then sit idle."""
        with contextlib.ExitStack() as stack:
            workers = {}
            for name, entry in entries.items():
                place = (_ON_GPU if self.gpu else _ON_CPU).items()
                placed = entry._replace(environment=(*place, *entry.environment))
                log = stack.enter_context(tempfile.TemporaryFile())
                workers[name] = Worker(self._python(entry), placed, log)
                stack.callback(workers[name].close)
                workers[name].send("create", entry.path, entry.options)
            for worker in workers.values():
                self.versions = worker.receive() | self.versions
            yield workers

    def warm_up(self, workers: dict[str, Worker]) -> dict[str, Timing]:
        """Time a short first call of each worker, and let it pick its best variant."""
        timings = {}
        for name, worker in workers.items():
            short = max(self.budget(worker.entry.iterations) // 10, 2)
            timings[name] = Timing(worker.ask("time", short), worker.ask("tune", short))
        return timings

    def race(
        self, entries: dict[str, Entry], repeats: int, same_start: bool = True
    ) -> dict[str, Timing]:
        """Time the entries in turn, in an order that reverses every round."""
        with self.workers(entries) as workers:
            timings = self.warm_up(workers)
            if same_start:
                check_same_start(workers)
            order = list(workers)
            for _ in self.repeats(repeats):
                for name in order:
                    budget = self.budget(entries[name].iterations)
                    run = workers[name].ask("time", budget)
                    if not run["iterations"] or not math.isfinite(run["loss"] or 0):
                        raise BenchmarkError(f"{name} did not optimize: {run}")
                    timings[name].runs.append(run)
                order.reverse()
        return timings

    def from_starts(
        self, entries: dict[str, Entry], starts: int, iterations: int
    ) -> dict[str, Timing]:
        """Time each entry once from each of several sets of random weights."""
        with self.workers(entries) as workers:
            timings = self.warm_up(workers)
            for seed in self.repeats(starts):
                for worker in workers.values():
                    worker.ask("start_from", seed)
                check_same_start(workers)
                for name, worker in workers.items():
                    timings[name].runs.append(worker.ask("time", iterations))
        return timings


def has_package(python: str, package: str) -> bool:
    """Whether an interpreter can import a package."""
    code = f"import importlib.util as u; exit(not u.find_spec({package!r}))"
    return not subprocess.run([python, "-c", code], check=False).returncode


def has_gpu() -> bool:
    """Whether TensorFlow sees a GPU."""
    code = "import tensorflow as tf; exit(not tf.config.list_physical_devices('GPU'))"
    asked = subprocess.run([sys.executable, "-c", code], capture_output=True)
    return not asked.returncode


def check_same_start(workers: dict[str, Worker]) -> None:
    """Raise unless all the workers have the same loss at the start."""
    losses = {name: worker.ask("initial_loss") for name, worker in workers.items()}
    known = [loss for loss in losses.values() if loss is not None]
    if not all(math.isclose(loss, known[0], rel_tol=1e-10) for loss in known):
        raise BenchmarkError(f"The initial losses differ: {losses}")
