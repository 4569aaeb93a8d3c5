"""The iterates, the endings and the callbacks of the TFP solvers."""

import copy
import functools

import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import rosen, rosen_der

import tf_optim_extras as toe
from tests.tfp.problems import (
    MODES,
    SOLVERS,
    START,
    direct_tfp,
    rosenbrock,
    solve,
)
from tf_optim_extras import UsageWarning

EAGER = MODES["eager"]
reference = functools.cache(direct_tfp)


@pytest.fixture(params=list(SOLVERS))
def method(request):
    return request.param


@pytest.fixture(params=["graph", "xla"])
def compiled(request, method):
    """Makes solvers that share the compiled programs."""
    return functools.partial(SOLVERS[method], **MODES[request.param])


# Twelve iterations wrap the ten pairs of L-BFGS. By then TFP itself turns a
# change in the start's last bit into 1e-8.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "iterations", "error"),
    [*((mode, 3, 1e-11) for mode in MODES), ("graph", 12, 1e-7), ("xla", 12, 1e-7)],
)
def test_iterates_are_those_of_one_tfp_call(method, mode, iterations, error):
    expected = reference(method, iterations)
    solver = SOLVERS[method](iterations, **MODES[mode])
    x = solve(solver)
    np.testing.assert_allclose(x, expected.position, rtol=0, atol=error)
    result = solver.result
    assert (result.status, result.iterations) == ("max_iterations", iterations)
    assert result.method == SOLVERS[method].__name__
    assert result.loss == result.history["loss"][-1] == pytest.approx(rosen(x))
    assert result.gradient_norm == pytest.approx(abs(rosen_der(x)).max())
    # The rest are checks of the loss. That of a cached trace evaluates nothing.
    assert 0 <= result.evaluations - int(expected.num_objective_evaluations) <= 3


@pytest.mark.parametrize(
    ("method", "kwargs"),
    [
        ("lbfgs", {"num_correction_pairs": 1}),
        ("bfgs", {"scale_initial_inverse_hessian": False}),
        ("bfgs", {"initial_inverse_hessian_estimate": [[2e-3, 1e-3], [1e-3, 4e-3]]}),
    ],
)
def test_kwargs_act_as_in_tfp_and_are_not_modified(method, kwargs):
    before = copy.deepcopy(kwargs)
    x = solve(
        SOLVERS[method](
            3, 1e-8, kwargs, **MODES["graph" if method == "bfgs" else "eager"]
        )
    )
    assert kwargs == before
    np.testing.assert_allclose(x, direct_tfp(method, 3, **kwargs).position, rtol=1e-9)
    assert not np.allclose(x, reference(method, 3).position, rtol=1e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["tolerance", "x_tolerance", "f_relative_tolerance", "f_absolute_tolerance"]
)
def test_each_tolerance_stops_where_tfp_does(name):
    value = {"tolerance": 3.0, "f_relative_tolerance": 0.02}.get(name, 0.1)
    expected = direct_tfp("lbfgs", 50, **{name: value})
    solver = toe.LBFGSOptimizer(50, 0, {name: value}, **MODES["graph"])
    np.testing.assert_allclose(solve(solver), expected.position, rtol=1e-8)
    assert solver.result.iterations == expected.num_iterations
    assert solver.result.success
    assert name in solver.result.message


@pytest.mark.slow
def test_tolerance_is_the_default_of_three_tolerances():
    names = ["tolerance", "x_tolerance", "f_relative_tolerance"]
    for name in names:
        others = {other: 0 for other in names if other != name}
        solver = toe.LBFGSOptimizer(50, 20, others, **MODES["graph"])
        solve(solver)
        assert solver.result.success
        assert solver.result.iterations <= 2


def test_budgets_in_the_kwargs():
    solver = toe.LBFGSOptimizer(50, 0, {"max_iterations": 4}, **MODES["graph"])
    solve(solver)
    assert solver.result.iterations == solver.max_iterations == 4
    ends = []
    for limit in (1, 50):
        kwargs = {"max_line_search_iterations": limit}
        solver = toe.LBFGSOptimizer(1, 0, kwargs, **MODES["graph"])
        ends.append(solve(solver, "unbounded"))
    assert abs(ends[0]).max() < 100 < abs(ends[1]).max()


def test_stopping_condition():
    x = tf.Variable(START, dtype=tf.float64)
    kwargs = {"stopping_condition": lambda converged, failed: x[0] > -1.1}
    solver = toe.BFGSOptimizer(bfgs_kwargs=kwargs, **EAGER)
    solver.minimize(rosenbrock, x)
    assert (solver.result.status, solver.result.iterations) == ("stopped", 1)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.0, 1e-20, 1e20])
def test_solves_rosenbrock_at_any_scale(compiled, factor):
    solver = compiled(200, 0, {"tolerance": 1e-8 * factor})
    np.testing.assert_allclose(solve(solver, factor=factor), 1, rtol=1e-7)
    assert solver.result.status == "converged"


@pytest.mark.slow
def test_first_step_leaves_the_domain(compiled):
    solver = compiled(100, 0, {"tolerance": 1e-6})
    np.testing.assert_allclose(solve(solver, "barrier", [1.0, 3.0]), 0.02, rtol=1e-6)
    assert solver.result.success


def test_retries_with_a_shorter_step_where_tfp_gives_up(compiled):
    # The slope along TFP's first step overflows.
    solver = compiled(200, 0, {"tolerance": 1e192})
    np.testing.assert_allclose(solve(solver, factor=1e200), 1, rtol=1e-7)
    assert solver.result.success


@pytest.mark.slow
def test_rounding_floor_is_convergence_also_from_the_minimum(compiled):
    solver, x = compiled(200, 0), [0.0, 0.0]
    for _ in range(2):
        x = solve(solver, "offset", x)
        np.testing.assert_allclose(x, np.log([3, 7]), rtol=1e-7)
        assert solver.result.status == "converged"


@pytest.mark.slow
@pytest.mark.parametrize("tolerance", [0, 1e-8])
def test_wrong_gradient_stalls_with_the_weights_unchanged(compiled, tolerance):
    solver = compiled(tolerance=tolerance)
    assert solve(solver, "wrong_gradient").tolist() == START
    assert (solver.result.status, solver.result.iterations) == ("stalled", 0)
    assert "wrong gradient" in solver.result.message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unbounded", "edge"])
def test_no_minimum_is_no_success(compiled, name):
    solver = compiled(200)
    assert np.isfinite(solve(solver, name, [2.0, 3.0])).all()
    assert solver.result.status == "stalled"
    assert name in solver.result.message
    losses = solver.result.history["loss"]
    assert np.isfinite(losses).all()
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize(("name", "start"), [("barrier", [-1, 1]), ("edge", [0, 2])])
def test_a_loss_that_is_not_finite_at_the_start(compiled, name, start):
    solver = compiled()
    assert solve(solver, name, np.array(start, float)).tolist() == start
    assert (solver.result.status, solver.result.iterations) == ("non_finite", 0)


def test_nothing_to_do():
    solver = toe.LBFGSOptimizer(**EAGER)
    assert solve(solver, start=[1.0, 1.0]).tolist() == [1, 1]
    assert (solver.result.status, solver.result.iterations) == ("converged", 0)
    solver = toe.LBFGSOptimizer(0, **EAGER)
    assert solve(solver).tolist() == START
    assert solver.result.status == "max_iterations"
    assert solver.result.loss == pytest.approx(rosen(START))


def test_noisy_loss_is_no_success():
    random = np.random.default_rng(0)
    x = tf.Variable([1.0, 2.0], dtype=tf.float64)
    solver = toe.LBFGSOptimizer(lbfgs_kwargs={"x_tolerance": 5}, **EAGER)
    solver.minimize(
        lambda x: tf.reduce_sum(x**2) + 1e-3 * random.random() + x[0] ** 4, x
    )
    assert solver.result.status == "stalled"
    assert "noisy" in solver.result.message


@pytest.mark.slow
def test_callbacks_see_each_iterate_and_change_none(compiled):
    plain, watched, seen = compiled(15), compiled(15), []

    @watched.register_callback
    def record(model, info_dict):
        seen.append({"x": model.numpy()} | {k: v.numpy() for k, v in info_dict.items()})

    np.testing.assert_array_equal(solve(watched), solve(plain))
    assert [info["iter"] for info in seen] == list(range(1, 16))
    assert [info["loss"] for info in seen] == plain.result.history["loss"]
    for info in seen:
        assert info["loss"] == pytest.approx(rosen(info["x"]))
        np.testing.assert_allclose(info["grad"], rosen_der(info["x"]), rtol=1e-9)


def test_callback_may_move_the_weights_and_stop_the_run():
    solver = toe.LBFGSOptimizer(**MODES["graph"])
    solver.register_callback(lambda model, info_dict: model.assign([1.0, 1.0]))
    assert solve(solver).tolist() == [1, 1]
    assert (solver.result.iterations, solver.result.loss) == (1, 0)

    solver = toe.LBFGSOptimizer(**MODES["graph"])
    solver.register_callback(lambda model, info_dict: int(info_dict["iter"]) == 3)
    np.testing.assert_allclose(solve(solver), reference("lbfgs", 3).position)
    assert (solver.result.status, solver.result.iterations) == ("stopped", 3)


def test_evaluations_are_counted_and_terms_recorded():
    calls, points = [], []

    def loss(x):
        calls.append(1)
        return rosenbrock(x), {"first": x[0]}

    solver = toe.BFGSOptimizer(3, **EAGER)
    solver.register_callback(lambda x, info_dict: points.append(x.numpy()[0]))
    solver.minimize(loss, tf.Variable(START, dtype=tf.float64))
    assert solver.result.evaluations == len(calls)
    assert solver.result.history["first"] == points


def test_interrupt_leaves_an_accepted_point():
    x, points = tf.Variable(START, dtype=tf.float64), []

    def loss(x):
        if points and not np.array_equal(x, points[-1]):
            raise KeyboardInterrupt
        return rosenbrock(x)

    solver = toe.LBFGSOptimizer(**EAGER)
    solver.register_callback(lambda x, info_dict: points.append(x.numpy()))
    with pytest.raises(KeyboardInterrupt):
        solver.minimize(loss, x)
    np.testing.assert_array_equal(x, points[0])
    assert solver.result is None


def test_progress_bar_only_when_asked_for(capsys):
    solve(toe.LBFGSOptimizer(3, **MODES["graph"]))
    assert not capsys.readouterr().out
    solve(toe.LBFGSOptimizer(3, verbose=True, **MODES["graph"]))
    assert "3/3" in capsys.readouterr().out


def test_as_the_optimizer_of_minimize():
    x, reports = tf.Variable(START, dtype=tf.float64), []
    solver = toe.LBFGSOptimizer(3, **EAGER)
    result = toe.minimize(
        lambda: rosenbrock(x), x, solver, callbacks=[reports.append], report_every=2
    )
    assert result is solver.result
    assert [report.iterations for report in reports] == [2, 3]
    np.testing.assert_allclose(x, reference("lbfgs", 3).position, rtol=1e-9)
    solver.register_callback(lambda model, info_dict: None)
    with pytest.warns(UsageWarning, match="register_callback"):
        result = toe.minimize(lambda: rosenbrock(x), x, solver, max_iterations=1)
    assert result.iterations == 1
