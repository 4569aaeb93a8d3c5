"""Series and frames in `args`, in SI units, against SciPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe

START = [2e-12, 6.562e-7, 3e-10]


def line(m, x, height, centre, width):
    return height * m.exp(-0.5 * ((x - centre) / width) ** 2)


@pytest.fixture
def frame():
    x = np.linspace(6.55e-7, 6.575e-7, 60)
    y = np.random.default_rng(0).normal(line(np, x, 3e-12, 6.563e-7, 2e-10), 5e-14)
    return pd.DataFrame({"x": x, "y": y, "note": "text"}, index=np.arange(60)[::-1])


FORMS = {
    "series": (lambda f: (f.x, f.y), lambda x, y: (x, y)),
    "nullable": (
        lambda f: (f.x.astype("Float64"), f.y.to_numpy()),
        lambda x, y: (x, y),
    ),
    "frame": (lambda f: (f,), lambda f: (f["x"], f.y)),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("driver", ["least_squares", "minimize"])
def test_a_fit_and_its_errors_equal_curve_fits(frame, form, driver):
    given, unpack = FORMS[form]
    p = [tf.Variable(start, dtype="float64") for start in START]

    def misfit(*args):
        x, y = unpack(*args)
        return (line(tf, x, *p) - y) / 5e-14

    if driver == "minimize":
        loss = lambda *args: tf.reduce_sum(misfit(*args) ** 2)  # noqa: E731
        result = toe.minimize(loss, p, toe.BFGS(tolerance=0), args=given(frame))
    else:
        result = toe.least_squares(misfit, p, args=given(frame))
    best, matrix = scipy.optimize.curve_fit(
        lambda x, *q: 1e12 * line(np, x, *np.multiply(q, START)),
        frame.x.to_numpy(),
        1e12 * frame.y.to_numpy(),
        np.ones(3),
    )
    assert result.success
    np.testing.assert_allclose([v.numpy() for v in p], best * START, rtol=1e-5)
    errors = toe.covariance(misfit, p, kind="residuals", args=given(frame))
    expected = np.sqrt(np.diag(matrix)) * START
    np.testing.assert_allclose(errors.standard_errors, expected, rtol=1e-3)


def test_minimize_leaves_a_frame_alone_if_the_loss_can_use_it(frame):
    w = tf.Variable(0.0, dtype="float64")

    def loss(table):
        return (w - 1e7 * table.x.loc[:30].mean()) ** 2

    toe.minimize(loss, w, args=(frame,), jit_compile=False)
    assert w.numpy() == pytest.approx(1e7 * frame.x.to_numpy()[:30].mean())


def test_a_frames_methods_are_refused_with_advice(frame):
    w = tf.Variable(0.0, dtype="float64")
    with pytest.raises(AttributeError, match="dict of its columns"):
        toe.least_squares(lambda table: w - table.to_numpy(), w, args=(frame,))
