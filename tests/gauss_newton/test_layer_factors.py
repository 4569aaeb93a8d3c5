"""Layer factors give the Jacobian that TensorFlow's own `jacobian` does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_optim_extras as toe
from tf_optim_extras.gauss_newton import by_rows
from tf_optim_extras.gauss_newton.algebra import SciPyAlgebra, TensorFlowAlgebra
from tf_optim_extras.gauss_newton.by_rows import ByRows, Factored
from tf_optim_extras.gauss_newton.jacobians import Wanted, jacobian_rows
from tf_optim_extras.gauss_newton.layer_factors import LayerFactors, as_matrix
from tf_optim_extras.gauss_newton.planning import plan_jacobian
from tf_optim_extras.problem import programs
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.problem import Problem
from tf_optim_extras.problem.residuals import ResidualObjective
from tf_optim_extras.variables import Layout, collect

pytestmark = pytest.mark.usefixtures("float64")
WIDTH, ROWS = 5, 7
FEATURES = (
    *("shared", "tied", "skip", "sequence", "coefficient"),
    *("logarithm", "frozen", "normalised", "derivatives", "edge"),
)


def generated(features, outputs):
    """Return a function of residuals, the layout of its variables, and data."""
    rng = np.random.default_rng(0)
    first, middle, other = (layers.Dense(WIDTH, toe.tanh) for _ in range(3))
    last, norm = layers.Dense(outputs), layers.LayerNormalization()
    plain, logarithm = (tf.Variable(value, dtype="float64") for value in (0.7, -0.2))
    other.trainable = "frozen" not in features

    def network(x):
        hidden = first(x)
        h = middle(hidden)
        h = middle(h) if "shared" in features else h
        h = other(h + hidden if "skip" in features else h)
        if "tied" in features:
            h = toe.tanh(h @ tf.transpose(middle.kernel))
            h = tf.matmul(h, other.kernel, transpose_b=True)
        return last(norm(h) if "normalised" in features else h)

    def residuals(x, edge):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                u = network(x)
            slope = inner.gradient(u, x) if "derivatives" in features else x
        blocks = {"u": u * (plain if "coefficient" in features else 1)}
        if "derivatives" in features:
            blocks["curvature"] = outer.gradient(slope, x) * slope
        if "logarithm" in features:
            blocks["u"] += tf.exp(logarithm) * u * u
        return blocks | ({"edge": network(edge)} if "edge" in features else {})

    shape = (3, 2) if "sequence" in features else (2,)
    args = tuple(tf.constant(rng.normal(size=(n, *shape))) for n in (ROWS, 4))
    residuals(*args)
    used = {"normalised": norm, "coefficient": plain, "logarithm": logarithm}
    owners = [first, middle, other, last, *(used[k] for k in used if k in features)]
    layout = Layout(collect(owners, "variables"))
    layout.write(layout.read() + 0.3 * rng.normal(size=layout.size))
    return residuals, layout, args


def plain_jacobian(objective, args):
    variables = objective.layout.variables
    with tf.GradientTape(persistent=True) as tape:
        flat = tf.unstack(
            tf.concat([tf.reshape(block, [-1]) for block in objective.outputs(args)], 0)
        )
    rows = (tape.gradient(output, variables) for output in flat)
    return np.stack([objective.layout.flatten(row) for row in rows])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 10))]
)
def test_generated_models(seed):
    chosen = np.random.default_rng(seed).random(len(FEATURES)) < 0.4
    features = {FEATURES[seed], *np.array(FEATURES)[chosen]}
    residuals, layout, args = generated(features, outputs=1 + seed % 3)
    objective = ResidualObjective(residuals, layout, args)
    plan = plan_jacobian(Problem(objective, jit_compile=False), 2**31)

    def pieces(*args):
        wanted = [
            Wanted(i, block, block.size, tf.range(block.size, dtype=tf.int64))
            for i, block in enumerate(plan.blocks)
        ]
        return jacobian_rows(objective, args, wanted)

    found = programs.trace(pieces, *args, xla=seed == 1)(*args)
    kernels = [variable.shape.rank == 2 for variable in layout.variables]
    assert [isinstance(piece, LayerFactors) for piece in found] == kernels
    expected = plain_jacobian(objective, args)
    np.testing.assert_allclose(as_matrix(found), expected, rtol=1e-11, atol=1e-12)


def random_pieces(rng, rows, with_columns):
    def normal(*shape):
        return tf.constant(rng.normal(size=(rows, *shape)))

    pieces = [
        LayerFactors(normal(1, 9), normal(1, 8)),
        LayerFactors(normal(2, 12), normal(2, 11)),
    ]
    narrow = [normal(3), LayerFactors(normal(3, 2), normal(3, 4))]
    return pieces + narrow * with_columns


@pytest.mark.parametrize("algebra", [SciPyAlgebra(), TensorFlowAlgebra()], ids=type)
@pytest.mark.parametrize("case", ["plain", "only layers", "ridge", "bounds"])
def test_the_system_of_factors_solves_the_damped_equations(algebra, case, monkeypatch):
    monkeypatch.setattr(by_rows, "_ENTRYWISE", 0)
    rng, rows = np.random.default_rng(0), 300
    pieces = random_pieces(rng, rows, case != "only layers")
    jacobian, r = as_matrix(pieces).numpy(), rng.normal(size=rows)
    size = jacobian.shape[1]
    scale, free, box, ridge = np.full(size, 2.0), None, None, None
    scale[204:] = rng.uniform(1, 3, size - 204)
    if case == "ridge":
        ridge = np.r_[np.full(72, 0.5), np.zeros(size - 72)]
        r = np.r_[r, np.sqrt(ridge) * rng.normal(size=size)]
        jacobian = np.r_[jacobian, np.diag(np.sqrt(ridge))]
    else:
        scale[:72] = np.outer(rng.uniform(1, 9, 9), rng.uniform(1, 2, 8)).ravel()
    if case == "bounds":
        free = (np.arange(size) != 80).astype(float)
        box = Box(np.where(free, -np.inf, 0), np.full(size, np.inf))
    system = ByRows(algebra, Factored(algebra, pieces, box), r, None, ridge)

    used = jacobian * (1 if free is None else free)
    expected = -np.linalg.solve(used.T @ used + 0.1 * np.diag(scale**2), used.T @ r)
    step = system.solve(system.factorise(system.prepare(scale, free), 0.1), r)
    np.testing.assert_allclose(step, expected, atol=1e-10)
    np.testing.assert_allclose(system.image(step), jacobian @ step, atol=1e-12)
    np.testing.assert_allclose(system.norms, np.linalg.norm(jacobian, axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["coupled", "time first", "scaled by the rows"])
def test_factors_that_are_wrong_are_found_out(case):
    """Each is linear, so a right Jacobian ends at NumPy's solution in a few steps."""
    rng, kernel = np.random.default_rng(0), tf.Variable(np.zeros((40, 2)))
    x, y = rng.normal(size=(60, 2, 40)), rng.normal(size=(60, 2))

    def outputs(x):
        if case == "time first":
            z = tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 40]) @ kernel
            return tf.reduce_sum(tf.reshape(z, [2, -1, 2]), 0)
        z = x[:, 0] @ kernel
        return tf.cumsum(z) if case == "coupled" else z / x.shape[0]

    design = {"coupled": x[:, 0].cumsum(0), "time first": x.sum(1)}.get(
        case, x[:, 0] / 60
    )
    result = toe.least_squares(
        lambda x, y: outputs(x) - y, kernel, args=(x, y), jit_compile=False
    )
    assert result.success
    assert result.iterations < 20
    np.testing.assert_allclose(kernel, np.linalg.lstsq(design, y)[0], atol=1e-7)


@pytest.mark.slow
def test_few_rows_fit_a_network_whose_jacobian_would_be_refused():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 4)), rng.normal(size=(200, 1))
    hidden = [layers.Dense(200, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(toe.LevenbergMarquardt(), "mse")
    model.layers[0].kernel.assign(rng.normal(size=(4, 200)))
    model.optimizer.max_matrix_bytes = 8 * 200 * model.count_params() // 10
    result = toe.fit_full_batch(model, x, y, target_loss=1e-20, max_iterations=40)
    assert result.success
    assert np.abs(model(x) - y).max() < 1e-9
