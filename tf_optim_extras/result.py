"""What a full-batch run reports."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from tf_optim_extras import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

StatusName = Literal["converged", "max_iterations", "stalled", "non_finite", "stopped"]


@dataclass(frozen=True)
class Result:
    """How a run ended, or how it stands so far. `print` it for an explanation.

    Attributes:
        method: the optimizer's class name.
        status: `"converged"`, `"max_iterations"` (no other end yet),
            `"stalled"`, `"non_finite"` or `"stopped"` (as by a callback).
        message: the reason for the status, and what to do about it.
        loss: the loss at the last accepted point.
        gradient_norm: the largest absolute gradient entry there, among the weights
            that no bound holds.
        iterations: accepted steps, and on samples the refused ones too.
        evaluations: times that the loss and its gradient were computed, including
            the eager one before a trace and those that test a minimum.
        history: lists by name. `"loss"` and named loss terms have one entry
            per iteration, and validation metrics one per epoch. Where
            `LevenbergMarquardt` draws samples, most entries are estimates.

    Example:

    >>> x = tf.Variable(3.0)
    >>> result = toe.minimize(lambda: (x - 1) ** 2, x)
    >>> result.status, result.success, len(result.history["loss"])
    ('converged', True, 2)
    """

    method: str
    status: StatusName
    message: str
    loss: float
    gradient_norm: float
    iterations: int
    evaluations: int
    history: dict[str, list[float]] = field(default_factory=dict, repr=False)

    @property
    def success(self) -> bool:
        """Whether the run converged."""
        return self.status == "converged"

    def __str__(self) -> str:
        return (
            f"{self.method}: {self.status}\n"
            f"  {self.message}\n"
            f"  loss           {self.loss:.6g}\n"
            f"  gradient norm  {self.gradient_norm:.3g}\n"
            f"  iterations     {self.iterations}\n"
            f"  evaluations    {self.evaluations}"
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the loss and its named terms by iteration, and return the axes."""
        ax = plots.axes(ax)
        count = len(self.history.get("loss", []))
        curves = {
            name: values
            for name, values in self.history.items()
            if len(values) == count and not name.startswith("val_")
        }
        for name, values in curves.items():
            ax.plot(range(1, count + 1), values, label=name)
        drawn = [value for values in curves.values() for value in values]
        if drawn and min(drawn) >= 0 and max(drawn) > 0:
            ax.set_yscale("log")
        if len(curves) > 1:
            ax.legend()
        ax.set(xlabel="iteration", ylabel="loss", title=f"{self.method}: {self.status}")
        return ax
