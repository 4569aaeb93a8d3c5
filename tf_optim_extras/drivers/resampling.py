"""New arguments before each iteration."""

from collections.abc import Callable, Sequence

from tf_optim_extras import _checks
from tf_optim_extras._types import Args, Nest
from tf_optim_extras.data import with_plain_columns
from tf_optim_extras.problem.arguments import as_tuple
from tf_optim_extras.problem.problem import Problem


class Resampler:
    """Calls the user's function once for each iteration, by the optimizer's count."""

    def __init__(
        self, function: Callable[[int], Sequence[Nest]], optimizer: object
    ) -> None:
        _checks.function("resample", function, "resample(iteration)")
        counter = getattr(optimizer, "iterations", None)
        self._function, self._drawn = function, 0
        self._before = 0 if counter is None else int(counter.numpy())
        #: The arguments of this call's first iteration.
        self.first = self._draw(0)

    def __call__(self, problem: Problem, done: int) -> bool:
        """Feed the arguments that follow `done` iterations, and say if they are new."""
        if done == self._drawn:
            return False
        problem.feed(self._draw(done))
        self._drawn = done
        return True

    def _draw(self, done: int) -> Args:
        args = self._function(self._before + done)
        if not isinstance(args, tuple | list):
            raise TypeError(
                "`resample` must return a tuple of arguments for `residual_fn`, but it "
                f"returned a {type(args).__name__}. Write a single one as `(points,)`."
            )
        return with_plain_columns(as_tuple(args))
