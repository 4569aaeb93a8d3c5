"""The iteration and its linear algebra, on NumPy functions."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

from tests.gauss_newton.curve_fits import FITS, digits
from tests.gpu_kernels import assert_runs_on_a_gpu
from tf_optim_extras.gauss_newton import algebra as algebra_module
from tf_optim_extras.gauss_newton import systems
from tf_optim_extras.gauss_newton.algebra import SciPyAlgebra, TensorFlowAlgebra
from tf_optim_extras.gauss_newton.by_rows import ByRows, Factored
from tf_optim_extras.gauss_newton.layer_factors import LayerFactors
from tf_optim_extras.gauss_newton.solver import LeastSquares, LMSolver
from tf_optim_extras.operations import scalar
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.bounds import Box, free_gradient
from tf_optim_extras.solver import minimum
from tf_optim_extras.solver.newton import Surface
from tf_optim_extras.solver.statuses import UNFINISHED, Status
from tf_optim_extras.tensors import Evaluation

CONVERGED = (Status.MINIMUM,)
ALGEBRAS = pytest.mark.parametrize(
    "algebra", [SciPyAlgebra(), TensorFlowAlgebra()], ids=["SciPy", "TensorFlow"]
)


def by_rows(algebra, matrix, residuals, probe):
    return ByRows(algebra, Factored(algebra, [matrix]), residuals, probe)


def run(residuals, jacobian, start, box=None):
    def probe(point):
        assert box is None or np.all((box.low <= point) & (point <= box.high))
        return np.sum(residuals(point) ** 2), residuals(point)

    def evaluate(point):
        value, r = probe(point)
        return Evaluation(point, value, 2 * jacobian(point).T @ r, np.zeros(0))

    def linearise(at, fine):
        r, matrix = residuals(at.point), jacobian(at.point)
        if len(at.point) > max(len(r), systems.MOST_FOR_QR):
            return by_rows(SciPyAlgebra(), matrix, r, probe)
        return systems.of_jacobian(SciPyAlgebra(), matrix, r, probe, fine)

    solver, start = LMSolver(), np.array(start, float)
    problem = LeastSquares(
        evaluate, evaluate, linearise, box, 2.0**-52, len(residuals(start))
    )
    unlimited = Box(*np.full((2, len(start)), [[-np.inf], [np.inf]]))
    surface, state = Surface(evaluate, box or unlimited, 2.0**-52), solver.init(start)
    while state.status in UNFINISHED and state.iterations < 1000:
        state, _ = solver.step(problem, state)
        if state.status == Status.NO_LOWER_POINT:
            at = surface.at(state.point)
            at = at._replace(gradient=free_gradient(box, at))
            with np.errstate(all="ignore"):
                ending, new = minimum.search(surface, at, state.evidence, str)
            status = ending.status if ending else Status.UNEVALUATED
            state = state._replace(status=status, **(new._asdict() if new else {}))
    return state


def fitted(fit, start, y, units=1.0, size=1.0):
    state = run(
        lambda b: size * (fit.model(np, b * units, fit.x) - y),
        lambda b: size * fit.jacobian(b * units) * units,
        start / units,
    )
    return state, state.point * units


@pytest.mark.slow
def test_hard_curve_fits_from_far_starts():
    found = {}
    for index, fit in enumerate(FITS):
        for seed in range(2):
            y = fit.data(seed)[1]
            reference = fit.reference(y)
            for number, start in enumerate(fit.starts):
                state, point = fitted(fit, start, y)
                assert state.status in CONVERGED, fit.name
                if fit.name == "narrow_peak":  # Negating both gives the same curve.
                    point[:2] *= np.sign(point[1])
                found[index, fit.name, seed, number] = digits(point, reference)
    assert not {case: d for case, d in found.items() if d < 6}
    assert np.mean(list(found.values())) > 10


@pytest.mark.parametrize("fit", FITS[:3], ids=lambda fit: fit.name)
def test_units_change_no_step(fit):
    y, units = fit.data()[1], 2.0 ** np.array([70, -60, 30][: len(fit.truth)])
    plain, point = fitted(fit, fit.starts[0], y)
    scaled, same = fitted(fit, fit.starts[0], y, units, size=2.0**-90)
    assert scaled.iterations == plain.iterations
    np.testing.assert_array_equal(same, point)


@ALGEBRAS
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (systems.ByQR, []),
        (systems.ByColumns, [False]),
        (systems.ByColumns, [True]),
        (by_rows, []),
    ],
)
@pytest.mark.parametrize("free", [None, np.array([1.0, 0, 1, 1, 0])])
def test_each_system_solves_the_damped_equations(algebra, kind, flags, free):
    rng = np.random.default_rng(0)
    jacobian, r, scale = (
        rng.normal(size=(7, 5)),
        rng.normal(size=7),
        rng.uniform(1, 3, 5),
    )
    used = jacobian if free is None else jacobian * free
    expected = -np.linalg.solve(used.T @ used + 0.1 * np.diag(scale**2), used.T @ r)
    system = kind(algebra, algebra.matrix(tf.constant(jacobian)), r, None, *flags)
    step = system.solve(system.factorise(system.prepare(scale, free), 0.1), r)
    np.testing.assert_allclose(step, expected, atol=1e-13)
    np.testing.assert_allclose(system.norms, np.linalg.norm(jacobian, axis=0))
    slope, square = system.decrease(step, system.image(step))
    assert float(slope - square) == pytest.approx(
        r @ r - np.sum((r + used @ expected) ** 2)
    )


@ALGEBRAS
def test_a_failed_factorisation_gives_nan(algebra):
    factor = algebra.cholesky(algebra.matrix(scalar([[1.0, 2], [2, 1]])), 0.0)
    assert np.isnan(algebra.cholesky_solve(factor, np.ones(2))).any()


def test_tensorflows_algebra_is_made_of_gpu_ops(monkeypatch):
    """Its methods run op by op, so they are traced here with their vectors left in."""
    algebra, vector = TensorFlowAlgebra(), np.ones(20)
    monkeypatch.setattr(tf.Tensor, "numpy", tf.identity, raising=False)
    monkeypatch.setattr(algebra_module, "Program", lambda f, args: lambda: f(*args))

    def everything(matrix):
        gram = algebra.gram(matrix, add_to=algebra.gram(matrix, of_rows=True))
        return (
            algebra.times(
                matrix, algebra.symmetric_times(gram, vector), transpose=True
            ),
            algebra.column_norms(matrix) + algebra.diagonal(gram),
            algebra.cholesky_solve(algebra.cholesky(gram, vector), vector),
            algebra.cholesky_by_qr(algebra.triangle(matrix), vector),
            algebra.damped_qr(matrix, 0.5),
            algebra.joined([matrix, LayerFactors(matrix[:, None], matrix[:, None])]),
            algebra.row_products(algebra.product(matrix, matrix, True), matrix),
            algebra.gram_of_layers([[(matrix, matrix)] * 2], gram),
        )

    traced = programs.trace(everything, tf.TensorSpec([20, 20], tf.float64))
    ops = assert_runs_on_a_gpu(traced)
    assert ("Cholesky" in ops, "Qr" in ops) == (True, False)


def test_a_polynomial_too_ill_conditioned_for_the_normal_equations():
    x = np.linspace(-9, -3, 80)
    design, y = x[:, None] ** np.arange(11), np.sin(x) + 1e-2 * np.cos(40 * x)
    state = run(lambda b: design @ b - y, lambda _: design, np.zeros(11))
    best = np.polynomial.Chebyshev.fit(x, y, 10)(x)
    assert state.status in CONVERGED
    assert state.value == pytest.approx(np.sum((best - y) ** 2), rel=1e-6)


@pytest.mark.parametrize("smallest", [1e-9, 1e-11])
def test_many_unknowns_too_ill_conditioned_for_the_normal_equations(smallest):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, 80)))[0] for n in (200, 80))
    design, y = left * np.geomspace(1, smallest, 80) @ right, rng.normal(size=200)
    state = run(lambda b: design @ b - y, lambda _: design, np.zeros(80))
    assert state.status in CONVERGED
    assert state.value == pytest.approx(y @ y - np.sum((y @ left) ** 2), rel=1e-4)


@pytest.mark.parametrize("shape", [(30, 6), (200, 50), (200, 90), (20, 90), (3, 8)])
@pytest.mark.parametrize("spread", [0, 8])
def test_rank_deficient_and_badly_scaled_linear_problems(shape, spread):
    rng = np.random.default_rng(1)
    plain, y = rng.normal(size=shape), rng.normal(size=shape[0])
    plain[:, 1], plain[:, 2] = plain[:, 0], 0
    design = plain * np.logspace(-spread, spread, shape[1])
    state = run(lambda b: design @ b - y, lambda _: design, np.zeros(shape[1]))
    best = np.linalg.lstsq(plain, y, rcond=None)[0]
    assert state.status in CONVERGED
    assert state.value == pytest.approx(np.sum((plain @ best - y) ** 2), abs=1e-10)
    assert state.point[2] == 0
    assert state.iterations < 60


@pytest.mark.parametrize("shape", [(30, 8), (60, 40), (200, 100), (40, 100)])
@pytest.mark.parametrize("seed", range(3))
def test_bounds_match_nnls(shape, seed):
    rng = np.random.default_rng(seed)
    design, y = rng.uniform(size=shape), rng.normal(1, 1, shape[0])
    box = Box(np.zeros(shape[1]), np.full(shape[1], np.inf))
    state = run(lambda b: design @ b - y, lambda _: design, np.ones(shape[1]), box)
    expected = scipy.optimize.nnls(design, y)[0]
    assert state.status in CONVERGED
    np.testing.assert_allclose(state.point, expected, atol=1e-8)
    np.testing.assert_array_equal(state.point == 0, expected == 0)
    assert state.iterations < 40


@pytest.mark.parametrize("fit", FITS[:9], ids=lambda fit: fit.name)
def test_bounded_curve_fits_meet_the_optimality_conditions(fit):
    y, size = fit.data()[1], np.abs(fit.truth)
    low, high = fit.truth - 0.5 * size, fit.truth + 0.5 * size
    high[0] = fit.truth[0] - 0.3 * size[0]
    start = np.clip(fit.starts[-1], low, high)
    state = run(
        lambda b: fit.model(np, b, fit.x) - y, fit.jacobian, start, Box(low, high)
    )
    point, value, gradient = state[:3]
    cosine = gradient / np.linalg.norm(fit.jacobian(point), axis=0) / np.sqrt(value)
    assert state.status in CONVERGED
    assert np.all(cosine[point > low] < 1e-6)
    assert np.all(cosine[point < high] > -1e-6)


X = np.arange(1.0, 9)


@pytest.mark.parametrize(
    ("residuals", "jacobian", "start"),
    [
        pytest.param(lambda b: b - 3, lambda b: -np.eye(1), [1], id="wrong sign"),
        pytest.param(
            lambda b: np.where(b < 2, b - 3, np.nan),
            lambda b: np.eye(1),
            [1],
            id="wall",
        ),
        pytest.param(
            lambda b: np.abs(b - 1) + 1,
            lambda b: np.where(b < 1, -1.0, 1.0)[:, None],
            [3.3],
            id="kink",
        ),
        pytest.param(
            lambda b: np.exp(-b * X) + 1,
            lambda b: (-X * np.exp(-b * X))[:, None],
            [1],
            id="minimum at infinity",
        ),
    ],
)
def test_what_is_no_smooth_minimum_is_a_stall(residuals, jacobian, start):
    status = run(residuals, jacobian, start).status
    assert status in (Status.NO_MINIMUM, Status.PLATEAU)


def test_a_run_leaves_a_maximum():
    state = run(lambda b: b * b - 1, lambda b: 2 * b[None], [0.0])
    assert state.status in CONVERGED
    assert abs(state.point[0]) == pytest.approx(1, abs=1e-12)


def test_a_minimum_where_the_jacobian_vanishes():
    state = run(lambda b: b * b + 1, lambda b: 2 * b[None], [3.0])
    assert state.status in CONVERGED
    assert abs(state.point[0]) < 1e-6


def test_rounding_from_a_large_offset_is_no_stall():
    y = 1e7 + np.exp(-0.3 * X) + 1e-3 * np.cos(5 * X)
    state = run(
        lambda b: 1e7 + np.exp(-b * X) - y,
        lambda b: (-X * np.exp(-b * X))[:, None],
        [1],
    )
    assert state.status in CONVERGED
    assert state.point[0] == pytest.approx(0.3, abs=2e-3)
