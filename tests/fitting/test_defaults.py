"""Pooled data sets, robust scales, rows of weight 0 and mean likelihoods."""

import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe

RNG = np.random.default_rng(0)
X = np.linspace(0, 5, 60)
Y = 2 * X + 1 + RNG.normal(0, 0.05, 60)
SPOILED = Y + 3.0 * (np.arange(60) > 55)
QUICK = {"jit_compile": False}


def line(start=(1.0, 1.0)):
    p = tf.Variable(np.array(start, float))
    return p, lambda x, y, weight=1.0: weight * (p[0] * x + p[1] - y)


@pytest.mark.parametrize("optimizer", [None, toe.LBFGS])
@pytest.mark.parametrize("cuts", [[57], range(1, 60)], ids=["two sets", "single rows"])
def test_a_list_is_one_chi_square(cuts, optimizer):
    p, misfit = line()

    def pooled(x, y):
        return tf.split(misfit(x, y), np.diff([0, *cuts, 60]))

    result = toe.least_squares(
        pooled, p, optimizer and optimizer(), args=(X, Y), **QUICK
    )
    found = toe.covariance(pooled, p, kind="residuals", args=(X, Y))
    best, matrix = np.polyfit(X, Y, 1, cov=True)
    squares = np.sum((np.polyval(best, X) - Y) ** 2)
    assert result.loss == pytest.approx(squares / 60)
    assert found.noise == pytest.approx((squares / 58) ** 0.5)
    np.testing.assert_allclose(p, best, rtol=1e-7)
    np.testing.assert_allclose(found.matrix, matrix, rtol=1e-6)


@pytest.mark.slow
def test_sets_with_many_unknowns_are_pooled_inside_a_dict(mode):
    design, w = RNG.normal(size=(300, 70)), tf.Variable(np.zeros(70))
    y = RNG.normal(size=300)

    def blocks(a, b, c, d):
        sets = tf.linalg.matvec(a, w) - b, tf.linalg.matvec(c, w) - d
        return {"data": sets, "prior": w}

    args = design[:200], y[:200], design[200:], y[200:]
    tf.config.run_functions_eagerly(mode == "eager")
    try:
        result = toe.least_squares(blocks, w, args=args, jit_compile=mode == "xla")
    finally:
        tf.config.run_functions_eagerly(False)
    best = np.linalg.solve(
        design.T @ design / 300 + np.eye(70) / 70, design.T @ y / 300
    )
    np.testing.assert_allclose(w, best, atol=1e-9)
    assert set(result.history) == {"loss", "data", "prior"}


@pytest.mark.parametrize("robust", [None, "huber"])
def test_rows_of_weight_zero_change_nothing(robust):
    found, kept = [], np.arange(60) % 3 == 0
    for args in [(X, SPOILED, kept), (X[kept], SPOILED[kept])]:
        p, misfit = line()
        toe.least_squares(misfit, p, args=args, robust=robust, **QUICK)
        found += [toe.covariance(misfit, p, kind="residuals", args=args, robust=robust)]
    assert found[0].degrees_of_freedom == 18
    np.testing.assert_allclose(found[0].values, found[1].values, rtol=1e-6)
    np.testing.assert_allclose(found[0].matrix, found[1].matrix, rtol=1e-4)


def by_scipy(loss, tuning):
    """Alternate between SciPy's robust fit and the scale of its residuals."""
    best = np.polyfit(X, SPOILED, 1)
    for _ in range(40):
        scale = tuning * np.median(np.sort(abs(np.polyval(best, X) - SPOILED))[1:])
        best = scipy.optimize.least_squares(
            lambda p: np.polyval(p, X) - SPOILED,
            best,
            loss=loss,
            f_scale=scale / 0.67449,
            ftol=1e-15,
            xtol=1e-15,
        ).x
    return best


@pytest.mark.parametrize(
    ("robust", "tuning", "optimizer", "xla"),
    [
        ("huber", 1.345, None, True),
        ("soft_l1", 1.287, None, False),
        ("cauchy", 2.385, None, False),
        pytest.param("huber", 1.345, toe.LBFGS, True, marks=pytest.mark.slow),
    ],
)
def test_the_robust_scale_follows_the_data_in_any_unit(robust, tuning, optimizer, xla):
    (p, misfit), best, errors = line(), by_scipy(robust, tuning), []
    for unit in (1e-9, 1.0, 1e6):
        p.assign([unit, unit])
        options = {"args": (X, unit * SPOILED), "robust": robust}
        chosen = optimizer and optimizer()
        result = toe.least_squares(misfit, p, chosen, jit_compile=xla, **options)
        assert result.success, result
        np.testing.assert_allclose(p / unit, best, rtol=1e-6)
        found = toe.covariance(misfit, p, kind="residuals", **options)
        errors.append(found.standard_errors / unit)
    np.testing.assert_allclose(errors, [errors[1]] * 3, rtol=1e-4)


@pytest.mark.parametrize("robust", ["huber", "soft_l1", "cauchy"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_exact_data_with_outliers_are_fitted_exactly(robust, dtype):
    p, y = tf.Variable(np.ones(2, dtype)), 2 * X + 1 + SPOILED - Y
    result = toe.least_squares(
        lambda x, y: p[0] * x + p[1] - y, p, args=(X, y), robust=robust, **QUICK
    )
    assert result.success, result
    np.testing.assert_allclose(p, [2, 1], rtol=1e-8 if dtype == "float64" else 1e-3)


def test_each_block_has_its_own_scale():
    (p, amps), (q, volts) = line([1e-9, 1e-9]), line([1e3, 1e3])

    def blocks(x, y):
        return {"amps": 1e12 * amps(x, 1e-9 * y), "volts": volts(x, 1e3 * y) / 10}

    toe.least_squares(blocks, [p, q], args=(X, SPOILED), robust="huber", **QUICK)
    np.testing.assert_allclose(p * 1e9, q / 1e3, rtol=1e-6)
    np.testing.assert_allclose(q / 1e3, by_scipy("huber", 1.345), rtol=1e-3)


@pytest.mark.slow
def test_replicas_share_one_scale(strategy):
    with strategy.scope():
        p = tf.Variable(np.ones(2))
    args = [
        strategy.experimental_distribute_values_from_function(
            lambda context, a=a: tf.constant(a[context.replica_id_in_sync_group :: 2])
        )
        for a in (X, SPOILED)
    ]
    toe.least_squares(lambda x, y: p[0] * x + p[1] - y, p, args=args, robust="huber")
    np.testing.assert_allclose(p.numpy(), by_scipy("huber", 1.345), rtol=1e-6)


MEAN = tf.Variable(Y.mean())
SQUARES = keras.losses.MeanSquaredError(dtype="float64")


def over_the_length(y):
    return tf.reduce_sum((y - MEAN) ** 2) / (2 * len(y))


def times_the_length(y):
    return len(y) / 2 * tf.reduce_mean((y - MEAN) ** 2)


@pytest.mark.filterwarnings("ignore:The loss runs eagerly")
@pytest.mark.parametrize(
    "fn",
    [
        lambda y: tf.reduce_mean(0.5 * (y - MEAN) ** 2),
        lambda y: -tf.reduce_mean(-((Y - MEAN) ** 2)) / 2 + 7,
        over_the_length,
        lambda y: 1 / 60 * tf.reduce_sum((y - MEAN) ** 2) + tf.reduce_sum(MEAN**2),
        lambda y: SQUARES(y[:, None], MEAN + 0 * y[:, None]),
        lambda y: np.mean((y.numpy() - MEAN.numpy()) ** 2),
        tf.function(lambda y: tf.reduce_mean((y - MEAN) ** 2)),
    ],
)
def test_a_mean_likelihood_is_refused(fn):
    with pytest.raises(ValueError, match=r"sum.*mean over 60"):
        toe.covariance(fn, MEAN, kind="likelihood", args=(Y,))


@pytest.mark.parametrize(
    ("fn", "sigma"),
    [
        (times_the_length, 1),
        (lambda y: tf.reduce_sum((y - MEAN) ** 2) / (2 * 3**2), 3),
        (lambda y: 30 * tf.math.log(tf.reduce_mean((y - MEAN) ** 2)), Y.std()),
        (lambda y: tf.reduce_sum(tf.reduce_mean((y[:, None] - MEAN) ** 2, 1)) / 2, 1),
        (tf.function(lambda y: tf.reduce_sum((y - MEAN) ** 2) / 2), 1),
    ],
)
def test_a_sum_that_holds_a_mean_is_taken(fn, sigma):
    found = toe.covariance(fn, MEAN, kind="likelihood", args=(Y,))
    assert found.standard_errors == pytest.approx(sigma / 60**0.5)


def test_squares_that_overflow_are_refused():
    p, x = tf.Variable([1.0, 1.0], dtype="float64"), np.linspace(0, 400, 30)
    with pytest.raises(ValueError, match="finite residuals and squares"):
        toe.covariance(lambda: p[0] * tf.exp(p[1] * x), p, kind="residuals")
