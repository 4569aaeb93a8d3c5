"""Drawing a schedule."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tf_optim_extras import _checks, plots
from tf_optim_extras.rates.schedules import base

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MAX_POINTS = 10**7


def plot_schedule(
    schedule: LearningRateSchedule | float,
    steps: int | Sequence[int] | tf.Tensor,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a schedule's rate against the step.

    Args:
        schedule: Any Keras schedule, or a constant rate.
        steps: How many steps to draw, from 0 and at most ten million; or the
            steps themselves, such as `range(0, 10**9, 10**5)`.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = toe.plot_schedule(toe.OneCycleLearningRate(0.1, 500), 500)
        >>> ax.get_ylabel()
        'learning rate'
    """
    _checks.eager("`plot_schedule`")
    schedule = base.check_schedule("schedule", schedule)
    if np.ndim(steps) == 0:
        count = _checks.integer("steps", steps, at_least=1)
        if count > _MAX_POINTS:
            raise ValueError(
                f"`steps` must be at most {_MAX_POINTS:,}. For a longer run, pass the "
                f"steps to draw, such as `range(0, {count}, {count // 10**5})`."
            )
        steps = np.arange(count)
    steps = base.as_step(steps, "steps")
    if steps.shape.rank != 1 or not steps.shape[0]:
        raise ValueError(
            "`steps` must be a count or a flat, non-empty list of steps. "
            f"Received: shape {steps.shape}"
        )
    rates = base.evaluate(schedule, steps)
    ax = plots.axes(ax)
    label = "constant" if isinstance(schedule, float) else type(schedule).__name__
    ax.plot(steps.numpy(), rates.numpy(), label=label)
    ax.set(xlabel="step", ylabel="learning rate")
    return ax
