"""Optimizers that wrap others, and what lies inside them."""

import keras

from tf_optim_extras import _checks
from tf_optim_extras._types import Optimizer


def chain(optimizer: Optimizer) -> list[Optimizer]:
    """Return `optimizer` and those that it wraps, from the outside in."""
    found = [optimizer]
    while (inner := getattr(found[-1], "inner_optimizer", None)) is not None:
        found.append(inner)
    return found


def members(optimizer: Optimizer) -> list[Optimizer]:
    """Return `chain(optimizer)`, and then all inside a `MultiOptimizer` at its end."""
    found = chain(optimizer)
    branches = getattr(found[-1], "optimizers", [])
    return found + [member for branch in branches for member in members(branch)]


def require_rate(optimizer: Optimizer, user: str) -> None:
    """Refuse anything but a Keras 3 optimizer that has one learning rate."""
    _checks.not_legacy("optimizer", optimizer)
    _checks.tensorflow_backend(user)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"{user} needs a `keras.optimizers.Optimizer`. Compile the model with "
            f"one, such as `SGD` or `Adam`. Received: optimizer={optimizer!r}"
        )
    for layer in chain(optimizer):
        name = type(layer).__name__
        if not getattr(layer, "uses_learning_rate", True):
            raise ValueError(
                f"{user} needs a learning rate, but {name} has none: it "
                "chooses each step itself. Use an optimizer such as `SGD` or `Adam`."
            )
        if hasattr(layer, "optimizers"):
            raise ValueError(
                f"{user} needs one learning rate, but {name} has one for each of its "
                "optimizers. Use a single optimizer."
            )
