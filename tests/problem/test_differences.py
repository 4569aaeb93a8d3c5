"""Functions whose automatic derivatives are NaN, infinite or missing."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf

import tf_optim_extras as toe
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.problem.differences import Differences

slow = pytest.mark.slow
T, DOSES = np.linspace(0, 1, 30), np.r_[0, np.geomspace(0.01, 100, 15)]
ENERGIES = np.r_[np.linspace(-1, 1, 40), np.linspace(-0.01, 0.01, 30)]
TIGHT = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-14)


def hill(m, x, top, half, n):
    return top / (1 + (x / half) ** n)


def root(m, t, coefficient):
    return m.sqrt(4 * coefficient * t)


def edge(m, e, height, level, temperature):
    return height / (1 + m.exp((e - level) / temperature))


def sinc(m, x, height, frequency):
    return height * m.where(x == 0, frequency, m.sin(frequency * x) / x)


# The data, the truth, the noise and the start. The edge overflows only on the way.
CURVES = {
    hill: (DOSES, [100, 1.2, 0.8], 2, [90, 1, 1]),
    root: (T, [0.3], 0.02, [1]),
    edge: (ENERGIES, [1, 1e-3, 1e-3], 0.01, [1, 0, 2e-2]),
    sinc: (T, [2, 5], 0.05, [1, 4]),
}


def posed(curve, dtype="float64"):
    """Return the residuals, their variable, the data, and SciPy's values and errors."""
    x, truth, noise, start = CURVES[curve]
    with np.errstate(all="ignore"):
        y = curve(np, x, *truth) + np.random.default_rng(0).normal(0, noise, len(x))
        best, matrix = scipy.optimize.curve_fit(
            lambda x, *p: curve(np, x, *p), x, y, truth, **TIGHT
        )
    p = tf.Variable(np.array(start, dtype))

    def misfit(x, y):
        return curve(tf, x, *tf.unstack(p)) - y

    return misfit, p, (x.astype(dtype), y.astype(dtype)), best, matrix.diagonal() ** 0.5


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("centre", [0.0, 1e-17, 2000.0])
def test_neither_the_unit_nor_the_distance_from_0_matters(unit, centre):
    x = centre + np.linspace(-3, 3, 20)

    def peak(p):
        return p[0] * np.exp(-((x - p[1] / unit) ** 2))

    point = np.array([5.0, centre * unit])
    found = Differences(peak, None, 2.0**-52).completed(
        np.full((20, 2), np.nan), point, peak(point)
    )
    expected = 2 * (x - centre) * peak(point)
    # No step is longer than 1 or than the unknown itself.
    close = 1e-3 if unit > 1 and centre < 1 else 1e-6
    np.testing.assert_allclose(found[:, 1] * unit, expected, atol=close * 5)


@pytest.mark.parametrize("point", [1.0, 1.5, 2.0])
def test_no_difference_leaves_the_bounds(point):
    def cube(p):
        assert 1 <= p[0] <= 2
        return p**3

    differences = Differences(cube, Box(np.ones(1), np.full(1, 2.0)), 2.0**-52)
    point = np.array([point])
    found = differences.completed(np.full((1, 1), np.inf), point, point**3)
    np.testing.assert_allclose(found[0], 3 * point**2, rtol=1e-8)


@slow
@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("dtype", "close"), [("float64", 1e-6), ("float32", 3e-3)])
def test_values_and_errors_are_scipys(curve, dtype, close):
    misfit, p, data, best, errors = posed(curve, dtype)
    result = toe.least_squares(misfit, p, args=data, jit_compile=curve is hill)
    assert result.success, result
    np.testing.assert_allclose(p, best, rtol=close)
    found = toe.covariance(misfit, p, kind="residuals", args=data)
    np.testing.assert_allclose(found.standard_errors, errors, rtol=max(5 * close, 1e-4))


@slow
@pytest.mark.parametrize(
    ("method", "curve", "jit_compile"),
    [
        (toe.LBFGS, hill, True),
        (toe.LBFGS, edge, False),
        (toe.SSBroyden, sinc, False),
        (toe.IRpropMinus, root, "auto"),
        (toe.IRpropPlus, edge, False),
        (toe.LBFGSOptimizer, hill, False),
    ],
)
def test_each_method_gets_them(method, curve, jit_compile):
    misfit, p, data, best, _ = posed(curve)
    options = {"args": data, "jit_compile": jit_compile, "max_iterations": 1000}
    result = toe.least_squares(misfit, p, method(), **options)
    assert result.success, result
    np.testing.assert_allclose(p, best, rtol=1e-5)


@slow
def test_a_jacobian_in_parts_gets_them(monkeypatch):
    monkeypatch.setattr("tf_optim_extras.gauss_newton.planning.WHOLE_BYTES", 0)
    misfit, p, data, best, _ = posed(hill)
    optimizer = toe.LevenbergMarquardt(max_matrix_bytes=150)
    assert toe.least_squares(misfit, p, optimizer, args=data, jit_compile=False).success
    np.testing.assert_allclose(p, best, rtol=1e-6)


@slow
def test_a_likelihoods_errors():
    misfit, p, data, best, errors = posed(root)
    p.assign(best)
    variance = np.sum(misfit(*data) ** 2) / (len(T) - 1)

    def likelihood(*data):
        return tf.reduce_sum(misfit(*data) ** 2) / (2 * variance)

    found = toe.covariance(likelihood, p, kind="likelihood", args=data)
    np.testing.assert_allclose(found.standard_errors, errors, rtol=1e-4)


@slow
@pytest.mark.parametrize("method", [toe.LevenbergMarquardt, toe.LBFGS, toe.IRpropPlus])
@pytest.mark.parametrize(
    ("slope", "start", "best"), [(-1, 1, [0, 1.5]), (1, 0, [1, 2])]
)
def test_a_bound_with_an_infinite_slope(method, slope, start, best):
    p = tf.Variable([start, 1], dtype="float64")
    result = toe.least_squares(
        lambda y: tf.sqrt(p[0]) * T + p[1] - y,
        p,
        method(),
        args=(2 + slope * T,),
        bounds=[(p, [0, -np.inf], None)],
        jit_compile=False,
    )
    assert result.success, result
    np.testing.assert_allclose(p, best, atol=1e-6)


@slow
@pytest.mark.filterwarnings("ignore:The loss runs eagerly")
@pytest.mark.parametrize("method", [toe.LevenbergMarquardt, toe.LBFGS])
@pytest.mark.parametrize("style", ["all NumPy", "partly NumPy", "numpy_function"])
def test_a_function_written_with_scipy(method, style):
    def curve(t, height, rate):
        return height * scipy.special.j0(rate * t)

    y = curve(T, 2, 5) + 0.02 * np.cos(70 * T)
    best, matrix = scipy.optimize.curve_fit(curve, T, y, [1, 4], **TIGHT)
    p = tf.Variable([1.0, 4.0], dtype="float64")

    def misfit():
        if style == "all NumPy":
            return curve(T, *p.numpy()) - y
        if style == "partly NumPy":
            return p[0] * scipy.special.j0(p[1].numpy() * T) - y
        shape = tf.numpy_function(scipy.special.j0, [p[1] * T], tf.float64)
        return p[0] * tf.ensure_shape(shape, T.shape) - y

    assert toe.least_squares(misfit, p, method(), jit_compile=False).success
    np.testing.assert_allclose(p, best, rtol=1e-6)
    found = toe.covariance(misfit, p, kind="residuals")
    np.testing.assert_allclose(found.matrix, matrix, rtol=1e-4)


@slow
@pytest.mark.filterwarnings("ignore:The loss runs eagerly")
def test_a_loss_that_is_a_python_float():
    p = tf.Variable([-1.2, 1.0], dtype="float64")
    assert toe.minimize(lambda: float(scipy.optimize.rosen(p.numpy())) + 1, p).success
    np.testing.assert_allclose(p, 1, rtol=1e-6)


@slow
def test_too_many_are_refused_by_variable_and_row():
    level = tf.Variable(0.0, dtype="float64", name="level")
    w = tf.Variable(np.ones(101), name="w")
    x = np.random.default_rng(0).uniform(size=(120, 101))
    x[[7, 50]] = 0
    result = toe.least_squares(
        lambda x: tf.sqrt(tf.linalg.matvec(x, w)) - level,
        [level, w],
        args=(x,),
        jit_compile=False,
    )
    assert result.status == "non_finite"
    assert "'w'[0] is not, first for residual 7" in result.message
    assert "101 unknowns" in result.message
    np.testing.assert_array_equal(w, 1)


@pytest.mark.parametrize("call", [toe.minimize, toe.least_squares])
@pytest.mark.parametrize("cut", [0, 1], ids=["many", "one"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_part_in_numpy_is_refused_beyond_the_limit(call, cut, dtype):
    unknowns = [tf.Variable(np.ones(size, dtype), name=f"v{size}") for size in (150, 1)]

    def function():
        hidden = tf.constant(np.sum(unknowns[cut].numpy() ** 2, keepdims=True) - 9)
        rows = tf.concat([unknowns[0] - 2, unknowns[1] - 2, hidden], 0)
        return rows if call is toe.least_squares else tf.reduce_mean(rows**2)

    with pytest.raises(ValueError, match=f"{[150, 1][cut]}'.* misses a part.* 151"):
        call(function, unknowns, bounds=[(unknowns[0], 0.5, 1.5)])
    np.testing.assert_array_equal(tf.concat(unknowns, 0), 1)


@pytest.mark.filterwarnings("ignore:The loss runs eagerly")
@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("seed", range(3))
def test_a_network_that_only_logs_through_numpy_is_not_refused(rows, seed):
    rng, seen = np.random.default_rng(seed), []
    x, *starts = (
        rng.normal(size=shape).astype("float32")
        for shape in ((rows, 4), (4, 30), (30,), (30, 1))
    )
    first, bias, second = weights = list(map(tf.Variable, starts))

    def loss():
        value = tf.reduce_mean((tf.nn.relu(x @ first + bias) @ second - x[:, :1]) ** 2)
        seen.append(value.numpy())
        return value

    assert toe.minimize(loss, weights, max_iterations=2).loss < seen[0]
