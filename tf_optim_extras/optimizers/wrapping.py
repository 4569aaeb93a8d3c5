"""The walks over optimizers that wrap others."""

from typing import Any


def chain(optimizer: Any) -> list[Any]:
    """Return `optimizer` and those that it wraps, from the outside in."""
    found = [optimizer]
    while (inner := getattr(found[-1], "inner_optimizer", None)) is not None:
        found.append(inner)
    return found


def members(optimizer: Any) -> list[Any]:
    """Return `chain(optimizer)`, and then all inside a `MultiOptimizer` at its end."""
    found = chain(optimizer)
    branches = getattr(found[-1], "optimizers", [])
    return found + [member for branch in branches for member in members(branch)]
