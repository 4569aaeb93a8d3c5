"""The driver: its results, its controls and its errors."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import tensorflow as tf

import tf_optim_extras as toe
from tests import mgh
from tests.gauss_newton.curve_fits import FITS, digits
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import flat_weights, small_data, small_model
from tests.problem.spies import compilations
from tf_optim_extras import devices
from tf_optim_extras.gauss_newton.step import Damped
from tf_optim_extras.problem import programs

pytestmark = pytest.mark.usefixtures("float64")
slow = pytest.mark.slow

T = np.linspace(0, 4, 40)
Y = 3 * np.exp(-0.7 * T) + 0.5 + 0.02 * np.cos(17 * T)
START = [1.0, 2.0, 0.0]
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "cs"}


def decay(m, p, t, y):
    return p[0] * m.exp(-p[1] * t) + p[2] - y


def decay_problem(dtype="float64"):
    p = tf.Variable(START, dtype=dtype)
    return lambda t, y: decay(tf, p, t, y), p


def by_scipy(y=Y, **options):
    return scipy.optimize.least_squares(
        lambda p: decay(np, p, T, y), START, **TIGHT, **options
    )


def network_problem(width=8):
    model = small_model(width=width)
    return lambda x, y: model(x) - y, model


@slow
@pytest.mark.parametrize("mode", ["eager", "graph", pytest.param("xla", marks=slow)])
def test_a_curve_fit_matches_scipy(mode):
    misfit, p = decay_problem()
    tf.config.run_functions_eagerly(mode == "eager")
    try:
        result = toe.least_squares(misfit, p, args=(T, Y), jit_compile=mode == "xla")
    finally:
        tf.config.run_functions_eagerly(False)
    assert (result.method, result.status) == ("LevenbergMarquardt", "converged")
    np.testing.assert_allclose(p, by_scipy().x, rtol=1e-8)
    assert result.loss == pytest.approx(np.mean(decay(np, p.numpy(), T, Y) ** 2))
    assert result.history["loss"][-1] == result.loss
    assert len(result.history["loss"]) == result.iterations < 25
    assert result.gradient_norm < 1e-10


@slow
@pytest.mark.parametrize("name", ["thermistor", "richards"])
def test_far_starts_under_xla(name):
    fit = next(fit for fit in FITS if fit.name == name)
    x, y = fit.data()
    b = tf.Variable(fit.starts[0])
    result = toe.least_squares(
        lambda x, y: fit.model(tf.math, b, x) - y, b, args=(x, y)
    )
    assert result.success
    assert digits(b.numpy(), fit.reference(y)) > 8


# Those with a singular Jacobian, a large residual or a bad scale at the minimum.
HARD = ("freudenstein", "jennrich", "brown_", "powell_", "meyer", "linear_rank_1_")


@slow
@pytest.mark.parametrize(
    "problem",
    [p for p in mgh.PROBLEMS if p.name.startswith(HARD)],
    ids=lambda problem: problem.name,
)
def test_the_problems_of_more_garbow_and_hillstrom(problem):
    x = tf.Variable(problem.start)
    result = toe.least_squares(lambda: problem.residuals(x), x, jit_compile=False)
    assert result.success
    found = float(problem.loss(x))
    assert any(found == pytest.approx(m, rel=1e-5, abs=1e-18) for m in problem.minima)


@slow
@pytest.mark.parametrize("robust", ["huber", "soft_l1", "cauchy"])
def test_robust_losses_match_scipy(robust):
    y = Y + 2.0 * (np.arange(40) % 9 == 4)
    misfit, p = decay_problem()
    result = toe.least_squares(
        misfit, p, args=(T, y), robust=robust, robust_scale=0.05, jit_compile=False
    )
    expected = by_scipy(y, loss=robust, f_scale=0.05)
    assert result.success
    assert result.loss == pytest.approx(2 * expected.cost / 40, rel=1e-12)
    np.testing.assert_allclose(p, expected.x, rtol=1e-6)


def test_blocks_add_their_mean_squares():
    a = tf.Variable(0.0, dtype="float64")
    blocks = {"many": np.zeros((5, 4)), "one": np.float64(3)}
    result = toe.least_squares(
        lambda: {name: a - b for name, b in blocks.items()}, a, jit_compile=False
    )
    assert float(a) == pytest.approx(1.5)
    last = {name: values[-1] for name, values in result.history.items()}
    assert last == pytest.approx({"loss": 4.5, "many": 2.25, "one": 2.25})


@slow
def test_another_optimizer_minimises_the_same_loss():
    misfit, p = decay_problem()
    result = toe.least_squares(misfit, p, toe.LBFGS(), args=(T, Y), jit_compile=False)
    assert result.method == "LBFGS"
    assert result.loss == pytest.approx(2 * by_scipy().cost / 40)


@slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_float32(jit_compile):
    misfit, p = decay_problem("float32")
    data = T.astype("float32"), Y.astype("float32")
    assert toe.least_squares(misfit, p, args=data, jit_compile=jit_compile).success
    np.testing.assert_allclose(p, by_scipy().x, rtol=2e-5)


@slow
def test_a_variable_that_limits_the_precision_is_named():
    (misfit, p), level = decay_problem(), tf.Variable(0.0, name="level")

    def blocks(t, y):
        return {"data": misfit(t, y), "level": tf.cast(level, "float64") - p[2]}

    options = {"args": (T, Y), "jit_compile": False}
    mixed = toe.least_squares(blocks, [p, level], **options)
    assert mixed.success
    assert "'level'" in mixed.message
    np.testing.assert_allclose(p, by_scipy().x, rtol=1e-4)
    assert "precise" not in toe.least_squares(misfit, p, **options).message


@slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_bounds_are_never_left(jit_compile):
    p = tf.Variable([9.0, 2.0, 0.0], dtype="float64")
    low, high = np.array([0, 0.9, -np.inf]), np.array([2.8, np.inf, np.inf])

    def misfit(t, y):
        return decay(tf, p, t, y) + 0 * tf.sqrt(tf.stop_gradient(2.8 - p[0]))

    result = toe.least_squares(
        misfit, p, args=(T, Y), bounds=[(p, low, high)], jit_compile=jit_compile
    )
    expected = by_scipy(bounds=(low, high))
    assert result.success
    assert result.gradient_norm < 1e-9
    assert p.numpy()[:2].tolist() == [2.8, 0.9]
    np.testing.assert_allclose(p, expected.x, rtol=1e-7)


@slow
def test_a_domain_is_kept_without_bounds():
    a = tf.Variable(50.0, dtype="float64")
    assert toe.least_squares(lambda: tf.math.log(a) + 7, a, jit_compile=False).success
    assert float(a) == pytest.approx(np.exp(-7), rel=1e-12)
    a.assign(-1)
    result = toe.least_squares(lambda: tf.math.log(a) + 7, a, jit_compile=False)
    assert (result.status, float(a)) == ("non_finite", -1)


@slow
@pytest.mark.parametrize(
    ("slope", "can_fall"),
    [
        (lambda p: -(p[0] ** 2), True),
        (lambda p: p[0] * p[1], True),
        (lambda p: -p[0] * p[1], True),
        (lambda p: p[0] ** 2, False),
    ],
)
def test_unknowns_without_a_slope_may_hide_a_saddle(slope, can_fall):
    p = tf.Variable(np.zeros(3))
    result = toe.least_squares(lambda: slope(p) * T + p[2] - Y, p, jit_compile=False)
    assert result.success
    expected = np.polyfit(T, Y, 1) if can_fall else [0, Y.mean()]
    np.testing.assert_allclose([slope(p), p[2]], expected, atol=1e-9)


@slow
def test_tolerances_and_the_target_end_a_run_early():
    misfit, p = decay_problem()

    def run(optimizer=None, **options):
        p.assign(START)
        return toe.least_squares(misfit, p, optimizer, args=(T, Y), **options)

    full = run()
    target = run(target_loss=1e-2, fixed_loss=True)
    assert target.history["loss"][-2] > 1e-2 >= target.loss
    by_gradient = run(toe.LevenbergMarquardt(tolerance=1e-3))
    assert by_gradient.gradient_norm <= 1e-3
    for early in (
        target,
        by_gradient,
        run(toe.LevenbergMarquardt(loss_tolerance=1e-2)),
    ):
        assert early.success
        assert early.history["loss"] == full.history["loss"][: early.iterations]
        assert early.iterations < full.iterations
    assert run(max_iterations=2).status == "max_iterations"
    stopped = run(callbacks=[lambda result: result.iterations == 4], report_every=2)
    assert (stopped.status, stopped.loss) == ("stopped", full.history["loss"][3])


@slow
@pytest.mark.parametrize(("rows", "width"), [(30, 14), (200, 14), (30, 3)])
def test_the_device_path_takes_the_hosts_steps(rows, width, request, monkeypatch):
    def run():
        misfit, model = network_problem(width)
        options = {"max_iterations": 8, "bounds": [(model.weights[0], -0.5, 0.5)]}
        data = small_data(rows)
        toe.least_squares(misfit, model, args=data, jit_compile=False, **options)
        return flat_weights(model)

    monkeypatch.setattr(programs, "CACHE", programs.Cache(64))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    traced = compilations(monkeypatch)
    expected = run()
    request.getfixturevalue("on_device")
    np.testing.assert_allclose(run(), expected, atol=1e-8)
    # The first two only plan the Jacobian.
    assert "MatMul" in set().union(*map(assert_runs_on_a_gpu, traced[2:]))


@slow
def test_a_jacobian_in_parts_takes_the_same_steps(request):
    def run():
        model, (x, y) = small_model(width=14), small_data(211)
        result = toe.least_squares(
            lambda x, y, edge: {"data": model(x) - y, "edge": model(edge)},
            model,
            args=(x, y, x[:7] / 9),
            max_iterations=8,
            robust="soft_l1",
            jit_compile=False,
        )
        return np.r_[flat_weights(model), result.history["edge"]]

    expected = run()
    request.getfixturevalue("small_parts")
    np.testing.assert_allclose(run(), expected, atol=1e-8)


@slow
def test_a_run_resumes_exactly_after_ctrl_c_and_from_a_checkpoint(
    tmp_path, monkeypatch
):
    options = {"args": small_data(), "jit_compile": False}
    misfit, model = network_problem()
    start = model.get_weights()
    toe.least_squares(misfit, model, max_iterations=12, **options)
    expected = flat_weights(model)

    def interrupted(*arguments):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return correct(*arguments)

    model.set_weights(start)
    optimizer, correct, calls = (
        toe.LevenbergMarquardt(),
        Damped.correct,
        iter(range(999)),
    )
    monkeypatch.setattr(Damped, "correct", interrupted)
    with pytest.raises(KeyboardInterrupt):
        toe.least_squares(misfit, model, optimizer, **options)
    done = int(optimizer.iterations.numpy())
    assert 0 < done < 8
    path = tf.train.Checkpoint(optimizer=optimizer).save(tmp_path / "run")
    loaded = toe.LevenbergMarquardt()
    tf.train.Checkpoint(optimizer=loaded).restore(path)
    toe.least_squares(misfit, model, loaded, max_iterations=12 - done, **options)
    np.testing.assert_array_equal(flat_weights(model), expected)

    model.set_weights(start)
    loaded.reset()
    toe.least_squares(misfit, model, loaded, max_iterations=12, **options)
    np.testing.assert_array_equal(flat_weights(model), expected)


@slow
def test_a_run_under_xla_resumes_exactly_from_a_saved_state(tmp_path):
    (misfit, p), path = decay_problem(), tmp_path / "run.weights.h5"
    whole = toe.least_squares(misfit, p, args=(T, Y))
    expected, first, second = p.numpy(), *(toe.LevenbergMarquardt() for _ in range(2))
    p.assign(START)
    toe.least_squares(misfit, p, first, args=(T, Y), max_iterations=3)
    toe.save_state(path, p, first)
    p.assign(START)
    toe.load_state(path, p, second)
    rest = toe.least_squares(misfit, p, second, args=(T, Y))
    assert rest.history["loss"] == whole.history["loss"][3:]
    np.testing.assert_array_equal(p, expected)


@slow
def test_a_callback_may_change_the_data():
    (misfit, p), y = decay_problem(), Y.copy()

    def shift(result):
        if result.iterations == 2:
            y[:] += 1

    options = {"callbacks": shift, "report_every": 2, "jit_compile": False}
    assert toe.least_squares(misfit, p, args=(T, y), **options).success
    np.testing.assert_allclose(p, by_scipy(Y + 1).x, rtol=1e-7)


@slow
def test_changed_data_is_seen_in_a_closure_and_in_pandas():
    p, y = tf.Variable(START, dtype="float64"), Y.copy()

    def misfit(t):
        return decay(tf, p, t, y)

    for _ in range(2):
        assert toe.least_squares(
            misfit, p, args=(pd.Series(T),), jit_compile=False
        ).success
        np.testing.assert_allclose(p, by_scipy(y).x, rtol=1e-7)
        y += T / 10


@pytest.mark.parametrize(
    ("residuals", "options", "error", "words"),
    [
        (lambda p: [p, [p]], {}, TypeError, "place 1.*a list.*dict"),
        (lambda p: {}, {}, ValueError, "empty dict"),
        (lambda p: {"a": p[:0]}, {}, ValueError, "'a' must not be empty"),
        (lambda p: {"loss": p}, {}, ValueError, "Rename"),
        (lambda p: tf.complex(p, p), {}, TypeError, "imaginary"),
        (lambda p: np.ones(2), {}, ValueError, "none of the variables"),
        (lambda p: p, {"robust": "l1"}, ValueError, "'huber'"),
        (lambda p: p, {"robust_scale": 0}, ValueError, "above 0"),
    ],
)
def test_bad_input_is_refused(residuals, options, error, words):
    p = tf.Variable([1.0, 2.0], dtype="float64")
    with pytest.raises(error, match=words):
        toe.least_squares(lambda: residuals(p), p, **options)
    assert p.numpy().tolist() == [1, 2]


def test_what_sees_no_residuals_names_what_does():
    model = small_model()
    model.compile(toe.LevenbergMarquardt(), "mse")
    x, y = small_data()
    with pytest.raises(ValueError, match=r"fit_full_batch.*least_squares"):
        model.fit(x, y, verbose=0)
    with pytest.raises(ValueError, match=r"fit_full_batch.*least_squares"):
        toe.minimize(lambda: tf.reduce_sum(model(x)), model, model.optimizer)


def test_a_large_system_and_other_variables_are_refused():
    p, optimizer = tf.Variable(tf.ones([10**6], "float64")), toe.LevenbergMarquardt()
    with pytest.raises(ValueError, match=r"1,000,000 × 1,000,000.*LBFGS"):
        toe.least_squares(lambda: p - 2, p, optimizer)
    q = keras.Variable(1.0)
    with pytest.raises(ValueError, match="new optimizer"):
        toe.least_squares(lambda: q - 2, q, optimizer)
