"""The scatter of what `least_squares` finds, from the residuals' Jacobian J.

Its loss weights a block of n residuals by 1/n, whatever their noise. With W those
weights and Σ the variances of the noise, the unknowns therefore have the covariance

    (JᵀWJ)⁻¹ · JᵀWΣWJ · (JᵀWJ)⁻¹,

which is σ²(JᵀJ)⁻¹ for one block. It comes from an SVD of J with columns of unit
length, so that units do not matter and the condition number is not squared.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tf_optim_extras import _checks
from tf_optim_extras.fitting import noise
from tf_optim_extras.fitting.factor import (
    CovarianceFactor,
    FittedPoint,
    depends_on,
    is_negligible,
    require_finite,
)
from tf_optim_extras.gauss_newton.linearisation import (
    completed_part,
    flat_outputs,
    jacobian_part,
)
from tf_optim_extras.gauss_newton.planning import JacobianPlan, plan_jacobian
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ROBUST
from tf_optim_extras.tensors import scalar


class NoiseModel(NamedTuple):
    """What is known of the residuals' distribution."""

    absolute_sigma: bool
    robust: str | None
    robust_scale: float


def of_residuals(
    problem: Problem, unknowns: FittedPoint, model: NoiseModel, max_bytes: int
) -> CovarianceFactor:
    """Return the factor for a problem whose objective is a `ResidualObjective`."""
    point = unknowns.point
    raw = [
        block.numpy() for block in problem.derived(flat_outputs, [len(point)])(point)
    ]
    sizes = np.array([len(block) for block in raw])
    if sizes.sum() == 1 < len(point):
        raise ValueError(
            'With kind="residuals", `fn` must give each residual, but it gives one '
            "number. Do not square or add them up. For a negative log-likelihood, pass "
            'kind="likelihood".'
        )
    require_finite("residuals", np.concatenate(raw))
    plan = plan_jacobian(problem, max_bytes, at=point)
    residuals, curvatures = zip(*(_as_squares(r, model) for r in raw), strict=True)
    weights = np.array([curvature.mean() for curvature in curvatures]) / sizes

    factors = _compressed(problem, plan, point, residuals, weights)
    stacked = np.concatenate(factors)
    jacobian, residual = stacked[:, :-1], stacked[:, -1]
    free = unknowns.free(residual @ jacobian)
    lengths = np.array([scipy.linalg.norm(column) for column in jacobian.T])
    jacobian = jacobian * (free / np.where(lengths > 0, lengths, 1))
    precision = problem.epsilon
    basis, inverse, unfixed = _decomposed(jacobian, unknowns.reported, precision)
    inverse /= np.where(lengths > 0, lengths, 1)[unknowns.reported, None]

    rank, names = basis.shape[1], problem.info.term_names or (None,)
    cuts = np.cumsum([len(factor) for factor in factors])
    bases = np.split(basis, cuts[:-1])
    along = basis.T @ residual
    found = CovarianceFactor(
        factor=np.zeros_like(inverse),
        unfixed=unfixed & free[unknowns.reported],
        step=-inverse @ along,
        settled=is_negligible(along, lengths * point, precision),
    )
    if model.absolute_sigma:
        sigmas = np.ones(len(sizes))
    elif plan.rows > rank:
        norms = [scipy.linalg.norm(factor[:, -1]) for factor in factors]
        blocks = map(noise.BlockResidual, names, sizes, weights, norms, bases)
        sigmas = noise.deviations(list(blocks)) * _correction(curvatures, rank)
        least = scipy.linalg.norm(residual - basis @ along)
        excess = scipy.linalg.norm(residual) / least if least else np.inf
        found = found._replace(excess=excess, degrees_of_freedom=plan.rows - rank)
    else:
        _checks.warn(
            f"The unknowns can fit all {plan.rows} residuals exactly, so the noise "
            "cannot be estimated, and the errors are infinite. Add data, or divide "
            "each residual by its standard deviation and pass absolute_sigma=True."
        )
        return found._replace(degrees_of_freedom=0)
    shares = zip(np.sqrt(weights) * sigmas, bases, strict=True)
    return found._replace(
        factor=np.hstack([size * (inverse @ rows.T) for size, rows in shares]),
        noise=dict(zip(names, sigmas.tolist(), strict=True)),
    )


def _compressed(
    problem: Problem,
    plan: JacobianPlan,
    point: np.ndarray,
    residuals: tuple[np.ndarray, ...],
    weights: np.ndarray,
) -> list[np.ndarray]:
    """Return the R of a QR factorisation of each block's √w·[J r].

    R has the same inner products of columns, and no more rows than columns.
    """
    size, rows = [len(point)], [plan.rows]
    part_of = problem.derived(
        jacobian_part, size, rows, rows, [], settings=(plan.blocks,)
    )
    joined, ones = scalar(np.concatenate(residuals)), np.ones(rows)
    factors = [np.zeros([0, len(point) + 1]) for _ in plan.blocks]
    cuts = np.cumsum([block.stride for block in plan.blocks])[:-1]
    for part in range(plan.parts):
        jacobian, values = (
            t.numpy() for t in part_of(point, joined, ones, float(part))
        )
        if not np.isfinite(jacobian).all():
            jacobian = completed_part(problem, plan, jacobian, point, ones, part)
        require_finite("derivatives", jacobian)
        for i, run in enumerate(np.split(np.c_[jacobian, values], cuts)):
            both = np.r_[factors[i], np.sqrt(weights[i]) * run]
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


def _as_squares(
    residuals: np.ndarray, model: NoiseModel
) -> tuple[np.ndarray, np.ndarray]:
    """Return ψ/mean(ψ′) and ψ′, where ψ is half the slope of a residual's loss.

    To first order, a robust fit scatters as plain least squares would with these
    residuals (Huber, Robust Statistics, 1981).
    """
    if model.robust is None:
        return residuals, np.ones_like(residuals)
    r = scalar(residuals)
    with tf.GradientTape() as tape:
        tape.watch(r)
        slopes = r * ROBUST[model.robust]((r / model.robust_scale) ** 2)[1]
    curvatures = tape.gradient(slopes, r).numpy()
    if curvatures.mean() * len(residuals) < 1:
        raise ValueError(
            f"Nearly all residuals of a block exceed robust_scale="
            f"{model.robust_scale:g}, so its loss has no curvature to measure. Fit "
            "with a scale near the size of the ordinary residuals."
        )
    return slopes.numpy() / curvatures.mean(), curvatures


def _correction(curvatures: tuple[np.ndarray, ...], rank: int) -> float:
    """Return Huber's factor for small samples, which is 1 for plain squares."""
    relative = np.concatenate([c / c.mean() for c in curvatures])
    return float(1 + rank / len(relative) * relative.var())
