"""The scatter of what `least_squares` finds, from the residuals' Jacobian J.

Its loss weights a block of n residuals by 1/n, whatever their noise. With W those
weights and Σ the variances of the noise, the unknowns therefore have the covariance

    (JᵀWJ)⁻¹ · JᵀWΣWJ · (JᵀWJ)⁻¹,

which is σ²(JᵀJ)⁻¹ for one block. It comes from an SVD of J with columns of unit
length, so that units do not matter and the condition number is not squared.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tf_optim_extras._types import Args
from tf_optim_extras.fitting import noise
from tf_optim_extras.fitting.factor import (
    CovarianceFactor,
    FittedPoint,
    depends_on,
    is_negligible,
    require_finite,
)
from tf_optim_extras.gauss_newton.at_once import linearisation_of
from tf_optim_extras.gauss_newton.linearisation import (
    Linearisation,
    completed_part,
    entries_of,
)
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.problem.robust import Robust
from tf_optim_extras.tensors import as_vector


class NoiseModel(NamedTuple):
    """What is known of the residuals' distribution."""

    absolute_sigma: bool
    robust: Robust | None


class _Rows(NamedTuple):
    """Vectors with an entry for each residual."""

    values: np.ndarray
    block: np.ndarray
    group: np.ndarray  # Those of a group have one noise.


def of_residuals(
    problem: Problem, unknowns: FittedPoint, model: NoiseModel, max_bytes: int
) -> CovarianceFactor:
    """Return the factor for a problem whose objective is a `ResidualObjective`."""
    point, rows = unknowns.point, _rows_at(problem, unknowns.point)
    linearisation = linearisation_of(problem, max_bytes, at=point)
    parts = functools.partial(_parts, problem, linearisation, point)
    # A row that is 0 and that no unknown moves, as with a weight of 0, is no datum.
    is_data = rows.values != 0
    for entries, jacobian in parts() if not is_data.all() else ():
        is_data[entries] |= jacobian.any(1)
    names, precision = problem.info.term_names, problem.epsilon
    return _of_rows(rows, is_data, parts(), names, unknowns, model, precision)


def of_arrays(
    values: np.ndarray,
    jacobian: np.ndarray,
    unknowns: FittedPoint,
    model: NoiseModel,
    precision: float,
) -> CovarianceFactor:
    """Do the same for one vector of residuals, which are all data, and its Jacobian."""
    first, parts = np.zeros(len(values), int), [(np.arange(len(values)), jacobian)]
    rows = _Rows(values, first, first)
    return _of_rows(rows, first == 0, parts, (), unknowns, model, precision)


def _of_rows(
    rows: _Rows,
    is_data: np.ndarray,
    parts: Iterable[tuple[np.ndarray, np.ndarray]],
    names: tuple[str, ...],
    unknowns: FittedPoint,
    model: NoiseModel,
    precision: float,
) -> CovarianceFactor:
    point = unknowns.point
    slopes, curvatures = _robustly(rows, is_data, model.robust, len(point))

    groups = [is_data & (rows.group == group) for group in range(rows.group[-1] + 1)]
    owners = rows.block[np.searchsorted(rows.group, range(len(groups)))]
    bends = np.array([curvatures[g].mean() if g.any() else 1.0 for g in groups])
    weights = bends / np.bincount(rows.block)[owners]
    residuals = slopes / bends[rows.group]
    factors = _compressed(parts, residuals, rows.group, weights, len(point))
    stacked = np.concatenate(factors)
    jacobian, residual = stacked[:, :-1], stacked[:, -1]
    free = unknowns.free(residual @ jacobian)
    lengths = np.array([scipy.linalg.norm(column) for column in jacobian.T])
    jacobian = jacobian * (free / np.where(lengths > 0, lengths, 1))
    basis, inverse, unfixed = _decomposed(jacobian, unknowns.reported, precision)
    inverse /= np.where(lengths > 0, lengths, 1)[unknowns.reported, None]

    rank, count = basis.shape[1], int(is_data.sum())
    cuts = np.cumsum([len(factor) for factor in factors])
    bases = np.split(basis, cuts[:-1])
    along = basis.T @ residual
    found = CovarianceFactor(
        factor=np.zeros_like(inverse),
        unfixed=unfixed & free[unknowns.reported],
        step=-inverse @ along,
        settled=is_negligible(along, lengths * point, precision),
    )
    sigmas = np.ones(len(groups))
    if not model.absolute_sigma:
        if count <= rank:
            return found._replace(degrees_of_freedom=0, absorbs_all=True)
        live = [i for i, group in enumerate(groups) if group.any()]
        sigmas[:] = np.nan
        sigmas[live] = noise.deviations(
            [
                noise.BlockResidual(
                    names[owners[i]]
                    if names and sum(owners == owners[i]) == 1
                    else None,
                    int(groups[i].sum()),
                    weights[i],
                    scipy.linalg.norm(factors[i][:, -1]),
                    bases[i],
                )
                for i in live
            ]
        )
        # Huber's factor for small samples, which is 1 for plain squares.
        sigmas *= 1 + rank / count * (curvatures / bends[rows.group])[is_data].var()
        least = scipy.linalg.norm(residual - basis @ along)
        excess = scipy.linalg.norm(residual) / least if least else np.inf
        found = found._replace(excess=excess, degrees_of_freedom=count - rank)
    shares = zip(np.sqrt(weights) * np.nan_to_num(sigmas), bases, strict=True)
    by_block = [_one_or_all(sigmas[owners == block]) for block in np.unique(owners)]
    return found._replace(
        factor=np.hstack([size * (inverse @ rows.T) for size, rows in shares]),
        noise=dict(zip(names, by_block, strict=True)) if names else by_block[0],
    )


def _one_or_all(sigmas: np.ndarray) -> float | list[float]:
    return float(sigmas[0]) if len(np.unique(sigmas)) == 1 else sigmas.tolist()


def _rows_at(problem: Problem, point: np.ndarray) -> _Rows:
    sets_at = problem.derived(_sets, [len(point)], any_length=True)
    counts, *sets = (tensor.numpy() for tensor in sets_at(point))
    values, sizes = np.concatenate(sets), np.array([len(part) for part in sets])
    if len(values) == 1 < len(point):
        raise ValueError(
            'With kind="residuals", `fn` must give each residual, but it gives one '
            "number. Do not square or add them up. For a negative log-likelihood, pass "
            'kind="likelihood".'
        )
    with np.errstate(over="ignore"):
        require_finite(problem, "residuals and squares of them", values @ values)
    blocks = np.repeat(np.arange(len(counts)), counts)
    # A single residual shows no noise of its own, so a run of them is one group.
    is_new = (np.diff(blocks) > 0) | (sizes[1:] > 1) | (sizes[:-1] > 1)
    groups = np.r_[0, np.cumsum(is_new)]
    return _Rows(values, np.repeat(blocks, sizes), np.repeat(groups, sizes))


def _sets(
    objective: ResidualObjective, point: tf.Tensor, args: Args
) -> list[tf.Tensor]:
    """Return how many sets each block has, and then each set as a vector."""
    objective.move_to(point)
    blocks = objective.blocks(args).values()
    flat = [as_vector(part) for sets in blocks for part in sets]
    return [tf.constant(list(map(len, blocks)), tf.int64), *flat]


def _parts(
    problem: Problem, linearisation: Linearisation, point: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers of some residuals with their rows of J, until all have come."""
    plan = linearisation.plan
    ones = np.ones(plan.rows)
    for part, jacobian in enumerate(linearisation.automatic_parts(point)):
        if not np.isfinite(jacobian).all():
            jacobian = completed_part(problem, plan, jacobian, point, ones, part)
        require_finite(problem, "derivatives", jacobian)
        entries, exist = entries_of(plan, part)
        yield entries[exist], jacobian[exist]


def _compressed(
    parts: Iterable[tuple[np.ndarray, np.ndarray]],
    residuals: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    unknowns: int,
) -> list[np.ndarray]:
    """Return the R of a QR factorisation of each group's √w·[J r].

    R has the same inner products of columns, and no more rows than columns.
    """
    factors = [np.zeros([0, unknowns + 1]) for _ in weights]
    for entries, jacobian in parts:
        rows, own = np.c_[jacobian, residuals[entries]], groups[entries]
        for i in np.unique(own):
            both = np.r_[factors[i], np.sqrt(weights[i]) * rows[own == i]]
            factors[i] = np.asarray(np.linalg.qr(both, mode="r"))
    return factors


def _decomposed(
    jacobian: np.ndarray, reported: np.ndarray, precision: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For J = USVᵀ, return U, the reported rows of VS⁻¹, and which are not fixed."""
    u, values, vt = scipy.linalg.svd(jacobian, full_matrices=False)
    floor = max(4 * precision, 1e-14) * max(values[0], 1)
    kept = values > floor
    rows = vt[kept].T[reported]
    # What is left of each unknown's axis outside the directions that the data fix.
    rest = -rows @ vt[kept]
    rest[np.arange(len(reported)), reported] += 1
    rest -= rest @ vt[kept].T @ vt[kept]  # A second pass removes the first's rounding.
    inverse = rows / values[kept]
    return u[:, kept], inverse, depends_on(rest / floor, inverse)


def _robustly(
    rows: _Rows, is_data: np.ndarray, robust: Robust | None, unknowns: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return ψ, which is half the slope of a residual's loss, and ψ′.

    To first order, a robust fit scatters as plain least squares would with the
    residuals ψ/mean(ψ′) (Huber, Robust Statistics, 1981). A group that is too small to
    show that mean has its block's.
    """
    if robust is None:
        return rows.values, np.ones_like(rows.values)
    blocks = [is_data & (rows.block == block) for block in range(rows.block[-1] + 1)]
    scales = [robust.scale_for(rows.values[block], unknowns) for block in blocks]
    # A scale of 0 means that most residuals are, and then so are the errors.
    scale = np.maximum(scales, 1e-100 * np.abs(rows.values).max() or 1.0)[rows.block]
    r = scalar(rows.values)
    with tf.GradientTape() as tape:
        tape.watch(r)
        slopes = r * robust.terms(r, scale)[1]
    curvatures = tape.gradient(slopes, r).numpy()
    for block, size in zip(blocks, scales, strict=True):
        if block.any() and curvatures[block].sum() < 1:
            raise ValueError(
                f"Nearly all residuals of a block exceed robust_scale={size:g}, so its "
                "loss has no curvature to measure. Fit with a scale near the size of "
                "the ordinary residuals, as the default is."
            )
        for group in np.unique(rows.group[block]):
            if curvatures[own := block & (rows.group == group)].sum() < 1:
                curvatures[own] = curvatures[block].mean()
    return slopes.numpy(), curvatures
