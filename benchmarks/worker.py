"""The process that holds one contestant and answers one JSON request per line."""

import importlib
import json
import os
import sys
import time

from benchmarks.contestants import WATCH_EVERY, Contestant


class Requests:
    """Each public method is a request."""

    contestant: Contestant

    def create(self, path: str, options: dict) -> dict:
        module, name = path.split(".")
        module = importlib.import_module(f"benchmarks.contestants.{module}")
        self.contestant = getattr(module, name)(**options)
        packages = map(importlib.import_module, ("numpy", *self.contestant.packages))
        versions = {package.__name__: package.__version__ for package in packages}
        return versions | self.contestant.devices()

    def start_from(self, seed: int) -> None:
        self.contestant.workload = self.contestant.workload.restarted(seed)

    def initial_loss(self) -> float | None:
        self.contestant.rewind()
        return self.contestant.initial_loss()

    def time(self, iterations: int, watched: bool = False) -> dict:
        self.contestant.rewind()
        began = time.perf_counter()
        outcome = self.contestant.run(
            iterations, (lambda _: False) if watched else None
        )
        return {"seconds": time.perf_counter() - began, **outcome._asdict()}

    def tune(self, iterations: int) -> object:
        """Switch to the fastest variant, and return it."""
        best = dict.fromkeys(self.contestant.variants, float("inf"))
        if not best:
            return None
        for variant in [*best, *best]:
            self.contestant.use(variant)
            run = self.time(iterations)
            best[variant] = min(best[variant], run["seconds"] / run["iterations"])
        fastest = min(best, key=best.get)
        self.contestant.use(fastest)
        return fastest

    def warm_watched(self) -> None:
        """Compile whatever only a watched run needs."""
        self.contestant.rewind()
        looks = iter([False, True])
        self.contestant.run(2 * WATCH_EVERY, lambda _: next(looks, True))

    def curve(self, target: float, limit: float) -> list:
        """Return (seconds, loss) pairs, up to the loss `target` or the time `limit`."""
        points = []

        def watch(loss):
            points.append((time.perf_counter() - began, float(loss)))
            return points[-1][1] <= target or points[-1][0] >= limit

        self.contestant.rewind()
        began = time.perf_counter()
        self.contestant.run(10**7, watch)
        return points

    def train(self, seconds: float, options: dict) -> list:
        """Do the same for a contestant that must know its time in advance."""
        return self.contestant.train(seconds, options)

    def peak_bytes(self) -> int:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


def main() -> None:
    # Answers get the real standard output. Whatever libraries print goes to the log.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if checkout := os.environ.get("BENCHMARK_CHECKOUT"):
        sys.path.insert(0, checkout)
    requests = Requests()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(getattr(requests, name)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
