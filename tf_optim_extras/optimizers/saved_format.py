"""The saved format: what is in a file, and how older files are brought up to date.

A `.keras` file, a weights file or a pickle holds an optimizer's variables by
name, beside `format_version`, `kind` and `built`. `tf.train.Checkpoint` holds
those of format 1 by order of creation. It holds the version, and any variable of a
later format, in one further entry, which a checkpoint of format 1 lacks.

| kind | variables after Keras's own, in order |
|---|---|
| IRpropMinus | `step_i` for each variable i, then `trend_i` (see `rprop_rule`) |
| IRpropPlus | the same, `loss`, `accumulated_loss`, `last_loss_i`, `last_rate_i` |
| ScheduledOptimizer | `last_grad_norm`, `skipped_steps`, `plan`, `plateau`, and |
| | `rate_table`. The inner optimizer's are `inner_<name>` |
| | Since 2: `max_grad_norm`, and a negative `min_delta` in `plateau` is relative. |
| | With `rate_multipliers`: `rate_factors`, one for each trained variable. |
| | With `momentum`: `momentum`, `momentum_table`, `momentum_plan` |
| LBFGS, BFGS | `quasi_newton_table` |

To change it, raise `FORMAT_VERSION` and add a migration. New variables take that
version as their `since`. Released entries keep their name, order and shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

FORMAT_VERSION = 2

Entries = dict[str, np.ndarray]

#: The saved `max_grad_norm` while the constructor's holds.
UNCHANGED = -1.0


def _add_scaling(kind: str, entries: Entries) -> Entries:
    """Format 2 adds the quasi-Newton scaling. Zeros, with their stamp, mean none."""
    if kind not in ("LBFGS", "BFGS") or "point" not in entries:
        return entries
    rows = quasi_newton_table(kind, entries["point"].size, 1)
    return entries | {row.name: np.zeros(row.shape) for row in rows if row.since == 2}


def _to_format_2(kind: str, entries: Entries) -> Entries:
    if kind == "ScheduledOptimizer":
        return entries | {"max_grad_norm": np.array(UNCHANGED)}
    return _add_scaling(kind, entries)


#: For each older version, what turns a kind's entries into those of the next.
MIGRATIONS: dict[int, Callable[[str, Entries], Entries]] = {1: _to_format_2}


def migrated(kind: str, entries: Entries, version: int) -> Entries:
    """Return the entries of an optimizer, saved in `version`, in today's format."""
    for older in range(version, FORMAT_VERSION):
        entries = MIGRATIONS[older](kind, entries)
    return entries


class SavedField(NamedTuple):
    """One saved variable of the quasi-Newton optimizers."""

    name: str
    dtype: str  # "weights" stands for their dtype.
    shape: tuple[int, ...]
    #: Where the engine's state has it. Only this column follows the code.
    path: str
    since: int = 1


def dense_slots(size: int) -> int:
    """Return how many updates a dense method buffers. Few, if the matrix is small."""
    return min(max(size // 32, 1), 32)


def default_history(size: int, item_bytes: int) -> int:
    """Return how many pairs `LBFGS` keeps by default: what fits in 256 MiB."""
    return min(max(2**28 // (2 * max(size, 1) * item_bytes), 10), 100)


def quasi_newton_table(kind: str, n: int, m: int) -> list[SavedField]:
    """Return the variables that follow `phase`, for n weights and m slots."""
    real, whole = "float64", "int64"
    curvature: dict[str, list[tuple[str, str, tuple[int, ...]]]] = {
        "LBFGS": [
            ("curvature.rows", "weights", (2 * m, n)),
            ("curvature.products", real, (m, 2)),
            ("curvature.r_inverse", real, (m, m)),
            ("curvature.yy", real, (m, m)),
            ("curvature.sy", real, (m,)),
            ("curvature.gamma", real, ()),
        ],
        "BFGS": [
            ("curvature.matrix", "weights", (n, n)),
            ("curvature.rows", "weights", (2 * m, n)),
            ("curvature.blocks", real, (m, 2, 2)),
            ("curvature.diagonal", real, ()),
            ("curvature.scale", real, ()),
        ],
    }
    # Flags are integers: whether a strategy can hold a boolean depends on it.
    format_1 = [
        ("point", "weights", (n,)),
        ("value", real, ()),
        ("gradient", "weights", (n,)),
        ("gradient_norm", real, ()),
        ("status", whole, ()),
        ("course.direction", "weights", (n,)),
        ("course.length", real, ()),
        ("course.search.stage", whole, ()),
        ("course.search.step", real, ()),
        ("course.search.trials", whole, ()),
        ("course.search.value", real, ()),
        ("course.search.slope", real, ()),
        ("course.search.low.step", real, ()),
        ("course.search.low.rise", real, ()),
        ("course.search.low.slope", real, ()),
        ("course.search.high.step", real, ()),
        ("course.search.high.rise", real, ()),
        ("course.search.high.slope", real, ()),
        ("course.search.rounding", real, ()),
        ("course.search.strict", whole, ()),
        ("course.search.gain", real, ()),
        ("course.search.jitter", real, ()),
        ("course.steepest", whole, ()),
        ("course.exhausted", whole, ()),
        ("course.predicted", real, ()),
        ("course.noisy", whole, ()),
        ("course.relative_decrease", real, ()),
        ("course.lowest_value", real, ()),
        ("course.lowest_norm", real, ()),
        ("course.idle", whole, ()),
        *curvature[kind],
        ("pairs", whole, ()),
        ("unit", real, ()),
        ("decrease", real, ()),
        ("epsilon", real, ()),
        ("iterations", whole, ()),
        ("evaluations", whole, ()),
        ("record", real, (4096,)),
    ]
    format_2 = [
        ("scaling.scale", "weights", (n,)),
        ("scaling.squares", "weights", (n,)),
        ("scaling.probes", whole, ()),
        ("scaling.value", real, ()),
        ("scaling.predicted", real, ()),
        ("scaled_norm", real, ()),
        # `evaluations` and `value`, when the entries above were written. A checkpoint
        # of format 1 replaces only those two, and the mismatch then shows it.
        ("stamp", real, (2,)),
    ]
    return [
        SavedField(name, dtype, shape, name.replace("course.", "descent."), since)
        for since, rows in enumerate([format_1, format_2], 1)
        for name, dtype, shape in rows
    ]
