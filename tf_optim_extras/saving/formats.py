"""The saved formats, and all that is needed to open what earlier releases saved.

A `.keras` file, a weights file or a pickle holds an optimizer's variables by name,
beside `format_version`, `kind` and `built`. `tf.train.Checkpoint` finds variables by
their order of creation, and calls a file incomplete if it lacks one. So it tracks only
those that a kind had when it was first released. All later ones, and the version, go
into one further entry.

| kind | variables after Keras's own, in order |
|---|---|
| IRpropMinus | `step_i` for each variable i, then `trend_i` (see `rprop.rule`) |
| IRpropPlus | the same, `loss`, `accumulated_loss`, `last_loss_i`, `last_rate_i` |
| ScheduledOptimizer | `last_grad_norm`, `skipped_steps`, `plan`, `plateau`, and |
| | `rate_table`. The inner optimizer's are `inner_<name>` |
| | Since 2: `max_grad_norm`, and a negative `min_delta` in `plateau` is relative. |
| | With `rate_multipliers`: `rate_factors`, one for each trained variable. |
| | With `momentum`: `momentum`, `momentum_table`, `momentum_plan` |
| the solvers | the fields of their state: those in `_FIRST_RELEASED`, then any others |

Since 3, a built optimizer also saves the `roster` of `refitting`, and
LevenbergMarquardt the state of its samples.

To change the format, raise `FORMAT_VERSION` and add a migration. Released entries
keep their name and shape.
"""

import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tf_optim_extras._types import Config, Entries

FORMAT_VERSION = 3

#: The saved `max_grad_norm` while the constructor's holds.
UNCHANGED = -1.0


_ENGINE = """
    phase point value gradient gradient_norm status course.direction course.length
    course.search.stage course.search.step course.search.trials course.search.value
    course.search.slope course.search.low.step course.search.low.rise
    course.search.low.slope course.search.high.step course.search.high.rise
    course.search.high.slope course.search.rounding course.search.strict
    course.search.gain course.search.jitter course.steepest course.exhausted
    course.predicted course.noisy course.relative_decrease course.lowest_value
    course.lowest_norm course.idle {} pairs unit decrease epsilon iterations
    evaluations record
"""
_FIRST_RELEASED = {
    "LBFGS": _ENGINE.format(
        "curvature.rows curvature.products curvature.r_inverse curvature.yy "
        "curvature.sy curvature.gamma"
    ).split(),
    "BFGS": _ENGINE.format(
        "curvature.matrix curvature.rows curvature.blocks curvature.diagonal "
        "curvature.scale"
    ).split(),
    "LevenbergMarquardt": ["damping", "polished", "unresolved", "peaks", "magnitudes"],
}
#: Fields that the code has renamed, with the names that files have.
_SAVED_AS = {"descent": "course", "max_norms": "peaks"}

#: Where released pickles look for the public names. Newer ones name the package.
_OLD_MODULES = """
    constraints state range_curve
    callbacks callbacks.one_cycle_scheduler callbacks.optimizer_logger
    callbacks.plateau_monitor callbacks.quasi_newton_monitor callbacks.step_scheduler
    full_batch full_batch.fit full_batch.least_squares full_batch.minimize
    full_batch.tfp_solvers
    optimizers optimizers.levenberg_marquardt optimizers.plateau optimizers.rprop
    optimizers.quasi_newton optimizers.quasi_newton.methods optimizers.rate_table
    optimizers.quasi_newton_methods optimizers.scheduled optimizers.scheduled.optimizer
    optimizers.scheduled.plateau optimizers.scheduled.rate_table
    range_test range_test.curve range_test.sweep
    schedules schedules.composite schedules.cyclic_function schedules.cyclical
    schedules.inverse_sqrt schedules.momentum schedules.one_cycle
    uncertainty uncertainty.estimate uncertainty.report activations
"""
_CALLBACK = {"optimizer": None, "_signs": None, "_has_stepped": False}
#: Attributes that the pickles of format 1 lack.
_ADDED_ATTRIBUTES: dict[str, Mapping[str, object]] = {
    "ReduceOnPlateau": {"threshold_mode": "abs"},
    "PlateauMonitor": _CALLBACK | {"verbose": 0, "_epoch": 0, "_met_rule": None},
    "StepLearningRateScheduler": _CALLBACK,
}


def admit_old_pickles(package: types.ModuleType) -> None:
    """Let released pickles find their classes in `package`, with all attributes."""
    for path in _OLD_MODULES.split():
        sys.modules[f"{package.__name__}.{path}"] = package
    for name, defaults in _ADDED_ATTRIBUTES.items():
        for attribute, value in defaults.items():
            setattr(getattr(package, name), attribute, value)


def saved_name(path: Sequence[str]) -> str:
    """Return the name in files of a field of a solver's state."""
    return ".".join(_SAVED_AS.get(part, part) for part in path)


def in_order_of_creation(kind: str, names: Iterable[str]) -> list[str]:
    """Sort the saved names of a solver's state as checkpoints expect them."""
    first = _FIRST_RELEASED.get(kind, [])
    return first + [name for name in names if name not in first]


def is_added(kind: str, name: str) -> bool:
    """Whether a variable came after its kind's first release."""
    if kind in _FIRST_RELEASED:
        return name not in _FIRST_RELEASED[kind]
    return (kind, name) == ("ScheduledOptimizer", "max_grad_norm")


def _to_format_2(kind: str, entries: Entries) -> Entries:
    if kind == "ScheduledOptimizer":
        return entries | {"max_grad_norm": np.array(UNCHANGED)}
    if kind not in ("LBFGS", "BFGS") or "point" not in entries:
        return entries
    # A stamp of zeros says that no scales have been measured.
    vectors = "scaling.scale", "scaling.squares"
    scalars = "scaling.probes", "scaling.value", "scaling.predicted", "scaled_norm"
    added = dict.fromkeys(vectors, np.zeros(entries["point"].size))
    return (
        entries | added | dict.fromkeys(scalars, np.zeros(())) | {"stamp": np.zeros(2)}
    )


def _to_format_3(kind: str, entries: Entries) -> Entries:
    """There is no roster, so the variables must be the same."""
    if kind != "LevenbergMarquardt" or "peaks" not in entries:
        return entries
    scalars = dict.fromkeys(("draws", "level", "record", "idle"), np.zeros(()))
    return entries | scalars | {"carry": np.zeros(entries["peaks"].size)}


#: For each older version, what turns a kind's entries into those of the next.
MIGRATIONS: dict[int, Callable[[str, Entries], Entries]] = {
    1: _to_format_2,
    2: _to_format_3,
}


def migrated(kind: str, entries: Entries, version: int) -> Entries:
    """Return the entries of an optimizer, saved in `version`, in today's format."""
    for older in range(version, FORMAT_VERSION):
        entries = MIGRATIONS[older](kind, entries)
    return entries


def migrated_config(kind: str, config: Config) -> Config:
    """Return an optimizer's config with the arguments that an older one lacks."""
    if kind != "LBFGS":
        return config
    # Format 1 had no limit, and its configs must open whatever their history.
    needed = 3 * 8 * (config.get("history_size") or 0) ** 2
    return {"max_matrix_bytes": max(needed, 2**31)} | config
