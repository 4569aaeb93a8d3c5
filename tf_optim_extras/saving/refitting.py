"""Carries an optimizer's state over to the variables that remain after freezing.

The entry `roster` is JSON. It lists the trained variables as [name, shape, trainable],
and the entries that belong to one of them as [entry, place], in order of creation.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tf_optim_extras._internals import slots_of, trained_variables
from tf_optim_extras._types import Entries, Optimizer, Variable
from tf_optim_extras.wrappers import chain

ENTRY = "roster"
#: The one entry that is a vector with a number for each trained variable.
FACTORS = "rate_factors"


class _Trained(NamedTuple):
    name: str
    shape: list[int]
    trainable: bool


class Roster(NamedTuple):
    """What a built optimizer trains, and whose each entry of its state is."""

    trained: list[_Trained]
    owners: dict[str, int]

    @classmethod
    def of(cls, optimizer: Optimizer, state: Mapping[str, Variable]) -> "Roster":
        """Describe an optimizer whose variables are `state`."""
        trained = [
            # Whether a path starts with the model's name depends on how it was built.
            _Trained(
                "/".join(getattr(v, "path", v.name).split("/")[-2:]),
                list(v.shape),
                bool(v.trainable),
            )
            for v in trained_variables(optimizer)
        ]
        places = {id(v): i for part in chain(optimizer) for i, v in slots_of(part)}
        owners = {name: places[id(v)] for name, v in state.items() if id(v) in places}
        return cls(trained, owners)

    @classmethod
    def read(cls, entry: np.ndarray) -> "Roster":
        """Undo `entry`."""
        trained, owners = json.loads(entry.tobytes())
        return cls([_Trained(*each) for each in trained], dict(owners))

    def entry(self) -> np.ndarray:
        """Return it as an array of bytes."""
        text = json.dumps([self.trained, list(self.owners.items())])
        return np.frombuffer(text.encode(), np.uint8)

    def with_trainable(self, flags: Sequence[bool]) -> "Roster":
        """Return it with the variables frozen as they are now."""
        pairs = zip(self.trained, flags, strict=True)
        return self._replace(trained=[v._replace(trainable=bool(f)) for v, f in pairs])

    def slots(self) -> dict[int | None, list[str]]:
        """Return the names of the entries of each variable."""
        names: dict[int | None, list[str]] = defaultdict(list)
        for name, place in self.owners.items():
            names[place].append(name)
        return names


def sources(saved: Roster, present: Roster) -> list[int | None] | None:
    """Return each present variable's saved place, if some were frozen or unfrozen."""
    old, new = saved.trained, present.trained
    if len(old) == len(new):
        return None
    unfrozen = [place for place, variable in enumerate(old) if variable.trainable]
    if [old[place].shape for place in unfrozen] == [v.shape for v in new]:
        return list(unfrozen)
    before, after = ([(v.name, *v.shape) for v in each] for each in (old, new))
    are_unique = len({*before}) == len(before) and len({*after}) == len(after)
    if are_unique and ({*before} < {*after} or {*after} < {*before}):
        return [before.index(key) if key in before else None for key in after]
    return None


def refitted(
    entries: Entries,
    saved: Roster,
    present: Roster,
    sources: list[int | None],
    names: list[str],
    blank: Entries,
) -> Entries | None:
    """Return saved `entries` under the present `names`, or None if they cannot be.

    `blank` has the values of a new run for all that `build` made. It serves for new
    variables, and for curvature, which belongs to all variables at once.
    """
    old, new = saved.slots(), present.slots()
    shared = {k: v for k, v in entries.items() if k not in saved.owners}
    found = dict(blank)
    # Keras numbers its variables, so those of no weight move up behind the slots.
    own = [name for name in names if name not in present.owners]
    if len(own) != len(shared):
        return None
    pairs = list(zip(_in_order(own), _in_order(list(shared)), strict=True))
    fits = all(shared[b].shape == blank[a].shape for a, b in pairs if a in blank)
    found |= {a: shared[b] for a, b in pairs if fits or a not in blank}
    for place, source in enumerate(sources):
        if source is not None and len(new[place]) != len(old[source]):
            return None
        found |= {a: entries[b] for a, b in zip(new[place], old[source], strict=False)}
    if len(found.get(FACTORS, ())):  # An empty table is filled anew.
        known = [] if None in sources else sources
        found[FACTORS] = found[FACTORS][np.array(known, int)]
    return found


def _in_order(names: list[str]) -> list[str]:
    """Sort names, with the numbers at their ends by value."""
    return sorted(
        names, key=lambda name: re.sub(r"\d+$", lambda n: n[0].zfill(9), name)
    )
