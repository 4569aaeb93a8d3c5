"""The Keras class of a solver: its settings, and its state in saved variables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import tensorflow as tf

from tf_optim_extras._types import Config, Entries, Nest, Variable
from tf_optim_extras.operations import count
from tf_optim_extras.problem.bounds import require_only_bounds
from tf_optim_extras.saving import formats
from tf_optim_extras.saving.resumable import ResumableOptimizer
from tf_optim_extras.solver.protocol import Run, Solver, StateVariables, Task
from tf_optim_extras.variables import Layout, backing


@dataclass(eq=False)
class Built:
    """A built optimizer's parts, in a plain object that Keras does not track."""

    layout: Layout
    store: StateVariables


class SolverOptimizer(ResumableOptimizer):
    """An optimizer that chooses its own steps. A subclass gives `_kind` and `_solver`.

    Each field of the solver's state becomes a variable, which is saved by its name.
    """

    uses_learning_rate = False
    _store_class: type[StateVariables] = StateVariables
    _parts: Built

    def __init__(self, name: str | None = None, **options: object) -> None:
        super().__init__(learning_rate=1.0, name=name, **options)

    def _solver(self, layout: Layout) -> Solver:
        """Return the solver for these variables, with the settings as they are now."""
        raise NotImplementedError

    def _first_state(self, layout: Layout) -> Nest:
        """Return what is saved of a new run."""
        return self._solver(layout).init(tf.zeros([layout.size], layout.dtype))

    def _build_state(self, variables: Sequence[Variable]) -> None:
        layout = Layout(variables)
        state = self._first_state(layout)
        values = dict(_named(state))
        order = formats.in_order_of_creation(self._kind, values)
        made = {name: backing(self._add_saved(name, values[name])) for name in order}
        leaves = enumerate(tf.nest.flatten(state))
        flags = frozenset(place for place, leaf in leaves if leaf.dtype == tf.bool)
        nested = tf.nest.pack_sequence_as(state, [made[name] for name in values])
        self._parts = Built(layout, self._store_class(nested, flags))

    def _state_after_build(self) -> Entries:
        state = self._first_state(self._parts.layout)
        return {name: value.numpy() for name, value in _named(state)}

    def _attach(self, variables: Sequence[Variable]) -> Built:
        """Check that it may train `variables`, and build it if need be."""
        method = type(self).__name__
        require_only_bounds(method, variables)
        self.build(variables)
        if not self._parts.layout.holds(variables):
            raise ValueError(
                f"This {method} was built for {len(self._parts.layout.variables)} "
                f"variables, and the {len(variables)} received are not the same ones. "
                "Create a new optimizer for a new set of variables."
            )
        return self._parts

    def _count(self, iterations: int) -> None:
        if iterations:
            backing(self.iterations).assign_add(count(iterations), read_value=False)

    def start_run(self, task: Task) -> Run:
        """For the drivers: get ready to solve `task`."""
        parts = self._attach(task.variables)
        with task.posed(parts.layout) as problem:
            return Run(
                type(self).__name__,
                problem,
                parts.store,
                lambda: (self._solver(parts.layout), problem.loss),
                self._count,
            )

    def get_config(self) -> Config:
        return {"name": self.name}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Config | None = None) -> Self:
        config = formats.migrated_config(cls._kind, dict(config))
        return super().from_config(config, custom_objects)


def _named(state: Nest, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tf.Tensor]]:
    """Yield each field of nested named tuples, with its saved name."""
    if isinstance(state, tuple):
        for name, part in cast(NamedTuple, state)._asdict().items():
            yield from _named(part, (*path, name))
    else:
        # Whether a strategy can hold a boolean depends on the strategy.
        is_flag = state.dtype == tf.bool
        yield formats.saved_name(path), tf.cast(state, tf.int64) if is_flag else state
