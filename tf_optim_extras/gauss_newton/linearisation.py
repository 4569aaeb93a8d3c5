"""From an objective to its linear system at a point.

With slopes u and weights w (see `Expansion`), the least-squares problem has the
residuals r = u/√w, and J is the Jacobian of the outputs with its rows times √w. The
functions that end in `args` are traced by `Problem.derived`.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias, cast

import numpy as np
import tensorflow as tf

from tf_optim_extras._types import Args, TensorLike
from tf_optim_extras.gauss_newton import algebra, layer_factors, planning, systems
from tf_optim_extras.gauss_newton.by_rows import ByRows, Factored
from tf_optim_extras.gauss_newton.jacobians import BlockPlan, Wanted, jacobian_rows
from tf_optim_extras.gauss_newton.layer_factors import Piece
from tf_optim_extras.gauss_newton.planning import JacobianPlan, plan_jacobian
from tf_optim_extras.gauss_newton.solver import residual_rounding
from tf_optim_extras.gauss_newton.systems import NormalEquations, System, Vector
from tf_optim_extras.operations import count, scalar
from tf_optim_extras.problem.differences import Differences
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import GaussNewtonObjective
from tf_optim_extras.solver.protocol import BadRow
from tf_optim_extras.tensors import Evaluation, as_vector, without

Blocks: TypeAlias = tuple[BlockPlan, ...]


class Linearisation:
    """Gives the `System` at a point, with a Jacobian that agrees with the gradient."""

    def __init__(self, problem: Problem, plan: JacobianPlan, max_bytes: int) -> None:
        self._problem, self.plan, self._max_bytes = problem, plan, max_bytes
        self._algebra = algebra.algebra_for(problem.layout.variables[0])
        self._ridge = cast(GaussNewtonObjective, problem.objective).ridge
        self.has_penalty = self._ridge is not None
        self._box = problem.box and problem.box.on_host()
        self._programs: dict[Hashable, Callable[..., list[tf.Tensor]]] = {}

    def _run(
        self,
        function: Callable[..., list[tf.Tensor]],
        *arrays: TensorLike,
        planned: bool = True,
    ) -> list[tf.Tensor]:
        """Call one of the functions below. If `planned`, it first takes the blocks."""
        if (key := (function, self.plan)) not in self._programs:
            shapes, settings = map(np.shape, arrays), (self.plan.blocks,) * planned
            self._programs[key] = self._problem.derived(
                function, *shapes, settings=settings, any_length=not planned
            )
        return self._programs[key](*arrays)

    def evaluate(self, point: Vector) -> Evaluation:
        """Return the loss and its gradient, as they are now."""
        return self._problem.evaluate(point)

    def evaluate_trial(self, point: Vector) -> Evaluation:
        """Do the same for a point that the last system may have probed."""
        return self.evaluate(point)

    def __call__(self, at: Evaluation, fine: bool) -> System:
        try:
            system, is_right = self._checked(at, fine)
        except Exception:
            if not self.plan.is_guess:
                raise
            is_right = False
        # Whether the rows are independent can depend on the weights and on the data.
        if (
            is_right
            or (plan := plan_jacobian(self._problem, self._max_bytes, at.point))
            == self.plan
        ):
            return system
        self.plan = plan
        return self._checked(at, fine)[0]

    def _checked(self, at: Evaluation, fine: bool) -> tuple[System, bool]:
        """Return the system, and whether its 2Jᵀr is the gradient."""
        build = self._normal_equations if self.plan.normal else self._from_jacobian
        system, product, squares = build(at, fine)
        if self._ridge is not None:
            product = product + self._ridge * at.point
        precision, norms = self._problem.epsilon, system.norms
        blur = np.sqrt(precision * squares) + 16 * residual_rounding(
            norms, at.point, precision
        )
        allowed = blur * (norms + np.sqrt(precision) * norms.max())
        if self._problem.has_differenced:
            allowed += precision ** (1 / 3) * np.sqrt(squares) * norms
        return system, not np.any(np.abs(product - at.gradient / 2) > allowed)

    def _from_jacobian(
        self, at: Evaluation, fine: bool
    ) -> tuple[System, Vector, float]:
        """Return the system, Jᵀr and ‖r‖²."""
        outputs = self._run(_whole, at.point)
        residuals, roots, factors = (vector.numpy() for vector in outputs[:3])

        def probe(trial: Vector) -> tuple[float, Vector]:
            value, slopes = (
                t.numpy() for t in self._run(_slopes, trial, planned=False)
            )
            self._require_planned_size(slopes)
            return value, self._with_penalty(slopes * factors, trial)

        pieces = layer_factors.unflattened(outputs[3:])
        system, transposed = self._system(pieces, residuals, roots, probe, at, fine)
        return system, transposed(residuals), np.sum(residuals**2)

    def _with_penalty(self, residuals: Vector, point: Vector) -> Vector:
        if self._ridge is None:
            return residuals
        return np.r_[residuals, np.sqrt(self._ridge) * point]

    def _system(
        self,
        pieces: Sequence[Piece],
        residuals: Vector,
        roots: Vector,
        probe: systems.Probe,
        at: Evaluation,
        fine: bool,
    ) -> tuple[System, Callable[[Vector], Vector]]:
        """Return the system for all of J, with any finite differences, and u ↦ Jᵀu."""
        ops, (rows, unknowns) = self._algebra, (len(residuals), len(at.point))

        def built(pieces: Sequence[Piece]) -> tuple[System, Callable[[Vector], Vector]]:
            if unknowns > max(rows, systems.MOST_FOR_QR):
                factored = Factored(ops, pieces, self._box)
                both = self._with_penalty(residuals, at.point)
                system = ByRows(ops, factored, both, probe, self._ridge)
                return system, factored.transposed_times
            matrix = ops.joined(pieces)
            return (
                systems.of_jacobian(ops, matrix, residuals, probe, fine),
                functools.partial(ops.times, matrix, transpose=True),
            )

        found = built(pieces)
        if np.isfinite(found[0].norms).all() or 8 * rows * unknowns > self._max_bytes:
            return found
        return built([self._completed(ops.joined(pieces), at.point, roots, 0)])

    def _require_planned_size(self, residuals: Vector) -> None:
        if len(residuals) != self.plan.rows:
            raise ValueError(
                "The number of residuals must not depend on the unknowns, but it has "
                f"changed from {self.plan.rows:,} to {len(residuals):,}. Use "
                "`tf.where` to give 0 for those that do not count."
            )

    def automatic_parts(self, point: Vector) -> Iterator[np.ndarray]:
        """Yield each part of the outputs' Jacobian, unweighted, with no differences."""
        ones = np.ones(self.plan.rows)
        if self.plan.rows < len(point):  # It may be planned to stay in factors.
            planning.refuse_beyond(self._max_bytes, self.plan.rows, *[len(point)] * 2)
        for part in range(self.plan.parts):
            yield np.asarray(self._part(point, ones, ones, part)[0])

    def _part(
        self, point: Vector, residuals: TensorLike, roots: TensorLike, part: int
    ) -> tuple[algebra.Matrix, Vector]:
        own, *flat = self._run(_part, point, residuals, roots, float(part))
        return self._algebra.joined(layer_factors.unflattened(flat)), own.numpy()

    def _completed(
        self, rows: algebra.Matrix, point: Vector, roots: Vector, part: int
    ) -> algebra.Matrix:
        whole = completed_part(
            self._problem, self.plan, np.asarray(rows), point, roots, part
        )
        return self._algebra.matrix(whole)

    def first_bad_row(self, point: Vector) -> BadRow | None:
        """Return the first residual whose automatic derivative is not finite."""
        if self.plan.sharded:
            return None
        plan, bad, columns = self.plan, [], np.zeros(len(point), bool)
        for part, rows in enumerate(self.automatic_parts(point)):
            bad += entries_of(plan, part)[0][~np.isfinite(rows).all(1)].tolist()
            columns |= ~np.isfinite(rows).all(0)
        return BadRow(min(bad), np.flatnonzero(columns)) if bad else None

    def _normal_equations(
        self, at: Evaluation, _: bool
    ) -> tuple[System, Vector, float]:
        """Return the system, Jᵀr and ‖r‖², with one part of J in memory at a time."""
        if self.plan.sharded:
            tensor, *sums = self._run(_gram, at.point)
            gram, (product, squares) = (
                self._algebra.matrix(tensor),
                (s.numpy() for s in sums),
            )
        else:
            residuals, roots = self._run(_residuals, at.point)
            gram, product, squares = None, 0.0, np.sum(residuals.numpy() ** 2)
            for part in range(self.plan.parts):
                rows, own = self._part(at.point, residuals, roots, part)
                if not np.isfinite(self._algebra.column_norms(rows)).all():
                    rows = self._completed(rows, at.point, roots.numpy(), part)
                gram = self._algebra.gram(rows, add_to=gram)
                product += self._algebra.times(rows, own, transpose=True)

        def probe(trial: Vector) -> tuple[float, Vector]:
            value, gradient = self._run(_half_gradient, at.point, trial, planned=False)
            return value.numpy(), gradient.numpy()

        ridge = 0.0 if self._ridge is None else self._ridge
        both = squares + np.sum(ridge * at.point**2)
        system = NormalEquations(
            self._algebra, gram, at.gradient / 2, both, probe, ridge
        )
        return system, product, squares


def completed_part(
    problem: Problem,
    plan: JacobianPlan,
    rows: np.ndarray,
    point: Vector,
    roots: Vector,
    part: int,
) -> np.ndarray:
    """Give finite differences to a part of J where it is not finite."""
    outputs = problem.derived(flat_outputs, [len(point)], any_length=True)
    entries, exist = entries_of(plan, part)
    factors = roots[entries] * exist

    def function(point: Vector) -> Vector:
        problem.checks += 1
        with contextlib.suppress(tf.errors.OpError):  # Outside the function's domain.
            return np.concatenate(outputs(point))[entries] * factors
        return np.full(len(entries), np.nan)

    box = problem.box and problem.box.on_host()
    differences = Differences(function, box, problem.epsilon)
    return differences.completed(rows, point, function(point))


def entries_of(plan: JacobianPlan, part: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the residual behind each row of a part, and which rows are no padding."""
    entries, exist, before = [], [], 0
    for block in plan.blocks:
        wanted = part * block.stride + np.arange(block.stride)
        entries.append(before + np.minimum(wanted, block.size - 1))
        exist.append(wanted < block.size)
        before += block.size
    return np.concatenate(entries), np.concatenate(exist)


def flat_outputs(
    objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return each block of outputs as a vector."""
    objective.move_to(point)
    return list(map(as_vector, objective.outputs(args)))


def _joined(blocks: Blocks, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reshape(tf.concat(vectors, 0), [sum(block.size for block in blocks)])


def _inverse(roots: tf.Tensor) -> tf.Tensor:
    return tf.where(roots > 0, 1 / roots, scalar(0.0))


def _slopes(
    objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return the loss, and u."""
    objective.move_to(point)
    value, slopes, _ = objective.expand(args)
    return [value, tf.concat(slopes, 0)]


def _residuals(
    blocks: Blocks, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return r, and √w. The rows must be on one device."""
    objective.move_to(point)
    _, slopes, weights = objective.expand(args)
    roots = tf.sqrt(_joined(blocks, weights))
    return [_joined(blocks, slopes) * _inverse(roots), roots]


def _whole(
    blocks: Blocks, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return r, √w, 1/√w and the pieces of J."""
    residuals, roots = _residuals(blocks, objective, point, args)
    by_block = (
        tf.split(v, [block.size for block in blocks]) for v in (residuals, roots)
    )
    residuals, pieces = _rows(blocks, objective, args, count(0), *by_block)
    return [residuals, roots, _inverse(roots), *tf.nest.flatten(pieces)]


def _part(
    blocks: Blocks,
    objective: GaussNewtonObjective,
    point: tf.Tensor,
    residuals: tf.Tensor,
    roots: tf.Tensor,
    part: tf.Tensor,
    args: Args,
) -> list[tf.Tensor]:
    """Return one part of r and the pieces of J for it, given all of r and of √w."""
    objective.move_to(point)
    by_block = (
        tf.split(v, [block.size for block in blocks]) for v in (residuals, roots)
    )
    found = _rows(blocks, objective, args, tf.cast(part, tf.int64), *by_block)
    return tf.nest.flatten(found)


def _gram(
    blocks: Blocks, objective: GaussNewtonObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return JᵀJ, Jᵀr and ‖r‖², summed part by part and replica by replica."""

    def share(args: Args) -> list[tf.Tensor]:
        _, slopes, weights = objective.expand(args)
        roots = list(map(tf.sqrt, weights))
        residuals = [u * _inverse(root) for u, root in zip(slopes, roots, strict=True)]
        pairs = zip(roots, blocks, strict=True)
        parts = tf.reduce_max(
            [-(-tf.size(root, tf.int64) // b.stride) for root, b in pairs]
        )

        def add(
            part: tf.Tensor, sums: list[tf.Tensor]
        ) -> tuple[tf.Tensor, list[tf.Tensor]]:
            r, pieces = _rows(blocks, objective, args, part, residuals, roots)
            rows = layer_factors.as_matrix(pieces)
            gram, product = tf.matmul(rows, rows, True), tf.linalg.matvec(rows, r, True)
            return part + 1, list(
                map(tf.add, sums, [gram, product, tf.reduce_sum(r * r)])
            )

        zeros = [
            tf.zeros([objective.layout.size] * rank, tf.float64) for rank in (2, 1, 0)
        ]
        return tf.while_loop(
            lambda part, _: part < parts, add, (count(0), zeros), parallel_iterations=1
        )[1]

    objective.move_to(point)
    return objective.summed(share, args)


def _rows(
    blocks: Blocks,
    objective: GaussNewtonObjective,
    args: Args,
    part: tf.Tensor,
    residuals: Sequence[tf.Tensor],
    roots: Sequence[tf.Tensor],
) -> tuple[tf.Tensor, list[Piece]]:
    """Return a run of each block's rows of r and of J, with zeros beyond its end."""
    is_split = any(plan.stride != plan.size for plan in blocks)
    wanted, runs = [], []
    for block, (plan, r, root) in enumerate(zip(blocks, residuals, roots, strict=True)):
        size = root.shape[0] or tf.size(root, tf.int64)
        entries = tf.range(count(plan.stride))
        if root.shape[0] != plan.stride or is_split:
            places = entries + part * plan.stride
            entries = tf.minimum(places, size - 1)
            r, root = (
                without(places >= size, tf.gather(v, entries)) for v in (r, root)
            )
        wanted.append(Wanted(block, plan, size, entries))
        runs.append((r, root))
    r, root = (tf.concat(parts, 0) for parts in zip(*runs, strict=True))
    pieces = jacobian_rows(objective, args, wanted)
    return r, [layer_factors.weighted(piece, root) for piece in pieces]


def _half_gradient(
    objective: GaussNewtonObjective, point: tf.Tensor, trial: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return the loss at `trial`, and Jᵀr with J at `point` and r at `trial`."""
    objective.move_to(trial)
    at_trial = objective.on_each(lambda args: objective.expand(args)[:2], args)
    objective.move_to(point)
    value, product = objective.summed(
        lambda args, found: [found[0], scalar(objective.vjp(args, found[1]))],
        args,
        at_trial,
    )
    if objective.ridge is None:
        return [value, product]
    return [value, product + objective.ridge * trial]
