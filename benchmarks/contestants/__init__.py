"""What is timed. A worker process imports only its own contestant's module."""

from collections.abc import Callable
from typing import NamedTuple

#: Iterations between two looks at the loss, where a look costs time.
WATCH_EVERY = 50

#: Takes the current loss, and returns True to stop the run.
Watch = Callable[[float], bool]


class Outcome(NamedTuple):
    """True counts, which may fall short of the budget, and the final loss."""

    iterations: int
    evaluations: int = 0
    loss: float | None = None


class Contestant:
    """One optimizer on one workload. The constructor is not timed."""

    #: The packages whose versions are recorded.
    packages: tuple[str, ...] = ()
    #: Settings that an expert would try. The fastest is used.
    variants: tuple = ()

    def use(self, variant) -> None:
        """Switch to one of `variants`."""
        raise NotImplementedError

    def devices(self) -> dict[str, str]:
        """Say where the work is done, for a contestant that can use a GPU."""
        return {}

    def initial_loss(self) -> float | None:
        """Return the loss at the start, to check that all solve one problem."""
        return None

    def rewind(self) -> None:
        """Put the weights back at the start. This is not timed."""

    def run(self, iterations: int, watch: Watch | None = None) -> Outcome:
        """Optimize from the start, and return only when the work is finished."""
        raise NotImplementedError
