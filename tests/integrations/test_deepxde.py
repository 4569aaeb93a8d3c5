"""The adapter, against the real DeepXDE and exact solutions."""

import doctest
import importlib
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe

slow = pytest.mark.slow


@pytest.fixture
def train():
    return importlib.import_module("tf_optim_extras.integrations.deepxde").train


def solution(x):
    return np.sin(2 * x) + x


def poisson(dde, coefficient=4.0, conditions=None, net=None, **options):
    """u″ = −coefficient·sin(2x), with a value on the left and a slope on the right."""
    line = dde.geometry.Interval(0, 1)
    left = dde.icbc.DirichletBC(line, solution, lambda x, on: on and x[0] < 0.5)
    right = dde.icbc.NeumannBC(
        line, lambda x: 2 * np.cos(2 * x) + 1, lambda x, on: on and x[0] > 0.5
    )
    data = dde.data.PDE(
        line,
        lambda x, u: dde.grad.hessian(u, x) + coefficient * tf.sin(2 * x),
        [left, right, *(conditions or ())],
        num_domain=30,
        num_boundary=2,
        train_distribution="pseudo",
        solution=solution,
        num_test=50,
    )
    model = dde.Model(data, net or dde.nn.FNN([1, 12, 1], "tanh", "Glorot normal"))
    options = {"optimizer": "L-BFGS", "metrics": ["l2 relative error"]} | options
    model.compile(verbose=0, **options)
    return model


@slow
@pytest.mark.parametrize("method", [toe.SSBroyden, toe.LevenbergMarquardt])
def test_a_weighted_forward_problem(dde, train, method, tmp_path, capsys):
    model = poisson(dde, loss_weights=[0.5, 10, 3], optimizer=method(tolerance=0))
    start = train(model, max_iterations=5, display_every=2)
    # DeepXDE's own evaluation is the reference for what was minimised.
    terms = [start.history[f"term_{i}"][-1] for i in range(3)]
    np.testing.assert_allclose(terms, model.train_state.loss_train, rtol=1e-7)
    assert start.loss == pytest.approx(sum(terms))
    assert start.method == method.__name__
    assert model.losshistory.steps == [0, 2, 4, 5]
    assert "Train loss" in capsys.readouterr().out

    result = train(model, max_iterations=5000, target_loss=1e-11, verbose=False)
    assert result.status == "converged"
    assert model.train_state.step == 5 + result.iterations
    assert len(result.history["loss"]) == result.iterations
    x = np.linspace(0, 1, 33)[:, None]
    np.testing.assert_allclose(model.predict(x), solution(x), atol=1e-5)
    dde.saveplot(model.losshistory, model.train_state, True, False, output_dir=tmp_path)
    assert np.loadtxt(tmp_path / "loss.dat")[-1, -1] < 1e-5


@slow
def test_samples_of_the_points(dde, train):
    model, optimizer = poisson(dde), toe.LevenbergMarquardt(rows=12)
    result = train(model, optimizer, max_iterations=150, verbose=False)
    assert result.status == "max_iterations"
    assert result.loss == pytest.approx(sum(model.train_state.loss_train))
    x = np.linspace(0, 1, 33)[:, None]
    np.testing.assert_allclose(model.predict(x), solution(x), atol=1e-4)


@slow
@pytest.mark.parametrize("method", [toe.SSBroyden, toe.LevenbergMarquardt])
def test_an_inverse_problem_within_bounds(dde, train, method, tmp_path):
    x, coefficient = np.linspace(0.1, 0.9, 9)[:, None], dde.Variable(0.5, "float64")
    seen = dde.icbc.PointSetBC(x, solution(x))
    model = poisson(dde, coefficient, [seen], external_trainable_variables=coefficient)
    log = dde.callbacks.VariableValue(coefficient, 20, tmp_path / "log", precision=8)
    options = {"bounds": [(coefficient, 0, None)], "target_loss": 1e-11}
    train(model, method(tolerance=0), callbacks=[log], verbose=False, **options)
    log.file.close()
    assert coefficient.numpy() == pytest.approx(4, abs=1e-4)
    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    step = model.train_state.step
    assert [int(line[0]) for line in lines] == [*range(0, step, 20), step]
    assert float(lines[-1][1].strip("[]")) == pytest.approx(coefficient.numpy())


@slow
@pytest.mark.parametrize("method", [toe.LBFGS, toe.LevenbergMarquardt])
def test_resampling_renews_the_points_and_their_boundary_values(dde, train, method):
    square = dde.geometry.Rectangle([0, 0], [1, 1])

    def saddle(p):
        return p[:, :1] ** 2 - p[:, 1:] ** 2

    data = dde.data.PDE(
        square,
        lambda p, u: sum(dde.grad.hessian(u, p, i=i, j=i) for i in range(2)),
        dde.icbc.DirichletBC(square, saddle, lambda _, on: on),
        num_domain=30,
        num_boundary=20,
        train_distribution="pseudo",
    )
    model = dde.Model(data, dde.nn.FNN([2, 8, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-3, verbose=0)
    first = data.train_x.copy()
    resampler = dde.callbacks.PDEPointResampler(4, bc_points=True)
    result = train(
        model, method(), max_iterations=10, callbacks=[resampler], verbose=False
    )
    edge = data.train_x[:20]
    assert not np.isclose(data.train_x, first).all(axis=1).any()
    expected = np.mean((model.predict(edge) - saddle(edge)) ** 2)
    assert result.history["term_1"][-1] == pytest.approx(expected, rel=1e-8)
    assert model.train_state.loss_train[1] == pytest.approx(expected, rel=1e-8)


@slow
def test_callbacks_see_each_iteration_and_change_no_step(dde, train):
    class Watch(dde.callbacks.Callback):
        def on_train_begin(self):
            self.seen = []

        def on_epoch_end(self):
            self.seen.append(float(self.model.net(np.array([[0.5]]))[0, 0]))
            self.model.stop_training = self.model.train_state.iteration == 7

    model, watch = poisson(dde), Watch()
    model.net(np.zeros([1, 1]))
    start = model.net.get_weights()
    watched = train(model, callbacks=[watch], verbose=False)
    assert (watched.status, watched.iterations) == ("stopped", 7)
    assert len(set(watch.seen)) == 7
    assert model.losshistory.steps == [0, 7]
    model.net.set_weights(start)
    assert train(model, max_iterations=7, verbose=False).history == watched.history


@slow
def test_least_squares_on_data_without_an_equation(dde, train):
    x = np.linspace(0, 1, 30)[:, None]
    data = dde.data.DataSet(x, solution(x), x, solution(x))
    model = dde.Model(data, dde.nn.FNN([1, 8, 1], "tanh", "Glorot normal"))
    model.compile("L-BFGS", verbose=0)
    train(model, toe.LevenbergMarquardt(), target_loss=1e-12, verbose=False)
    assert np.mean((model.predict(x) - solution(x)) ** 2) <= 1e-12


@slow
@pytest.mark.parametrize("fault", ["MAE", "regulariser"])
def test_least_squares_refuses_other_losses(dde, train, fault):
    penalty = ["l2", 0.1] if fault == "regulariser" else None
    net = dde.nn.FNN([1, 4, 1], "tanh", "Glorot normal", regularization=penalty)
    model = poisson(dde, net=net, loss="MSE" if penalty else fault)
    net(np.zeros([1, 1]))
    start = net.get_weights()
    with pytest.raises(ValueError, match="mean squared error"):
        train(model, toe.LevenbergMarquardt(), verbose=False)
    np.testing.assert_equal(net.get_weights(), start)
    assert not model.losshistory.steps


def test_bad_arguments(dde, train, monkeypatch):
    model = poisson(dde)
    with pytest.raises(TypeError, match=r"dde\.Model"):
        train(model.net)
    with pytest.raises(ValueError, match="not compiled"):
        train(dde.Model(model.data, model.net))
    with pytest.raises(TypeError, match=r"model\.train"):
        train(model, toe.IRpropMinus())
    with pytest.raises(TypeError, match=r"dde\.callbacks\.Callback"):
        train(model, callbacks=[print])
    monkeypatch.setattr(dde.backend, "backend_name", "pytorch")
    with pytest.raises(ValueError, match="DDE_BACKEND=tensorflow"):
        train(model)


@slow
def test_the_docstring(dde, train):
    names = {"np": np, "toe": toe}
    (test,) = doctest.DocTestFinder().find(train, globs=names)
    assert doctest.DocTestRunner(verbose=False).run(test) == (0, len(test.examples))


@slow
def test_the_package_does_not_import_it():
    code = "import sys, tf_optim_extras; sys.exit('deepxde' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
