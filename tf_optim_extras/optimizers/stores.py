"""The state of any Keras optimizer as arrays by name, and its checked return."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tf_optim_extras.optimizers.resumable import MisfitError as MisfitError
from tf_optim_extras.optimizers.resumable import (
    ResumableOptimizer,
    checked_writer,
    loader_of,
)


def parts(optimizer: Any) -> list[Any]:
    """Return the optimizer, and those inside it whose state it does not save."""
    return [optimizer, *(part for each in _inside(optimizer) for part in parts(each))]


def entries_of(part: Any) -> dict[str, Any]:
    """Return the state of one of `parts`."""
    if not isinstance(part, ResumableOptimizer):
        return {name: variable.numpy() for name, variable in _own(part).items()}
    entries: dict[str, Any] = {}
    part.save_own_variables(entries)
    return entries


def loader(part: Any, entries: Mapping[str, np.ndarray]) -> Callable[[], None]:
    """Return a call that loads what `entries_of` gave, or raise `MisfitError`."""
    if isinstance(part, ResumableOptimizer):
        return loader_of(part, entries)
    return checked_writer(type(part).__name__, entries, _own(part))


def _inside(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, ResumableOptimizer):
        return []
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", [] if inner is None else [inner]))


def _own(optimizer: Any) -> dict[str, Any]:
    others = {
        id(variable) for each in _inside(optimizer) for variable in each.variables
    }
    own = [variable for variable in optimizer.variables if id(variable) not in others]
    return {str(place): variable for place, variable in enumerate(own)}
