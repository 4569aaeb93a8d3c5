"""The adapter takes DeepXDE's conditions, counts and keywords as DeepXDE does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe

pytestmark = pytest.mark.slow

QUICKLY = {"jit_compile": False, "verbose": False}


@pytest.fixture
def train(dde):
    return pytest.importorskip("tf_optim_extras.integrations.deepxde").train


def compiled(dde, data, net=None, inputs=1, **options):
    start = keras.initializers.GlorotNormal(seed=0)
    model = dde.Model(data, net or dde.nn.FNN([inputs, 6, 1], "tanh", start))
    model.compile("adam", lr=1e-3, verbose=0, **options)
    return model


def at_zero(x, on_boundary):
    return on_boundary and np.isclose(x[0], 0)


@pytest.mark.parametrize("in_numpy", [True, False])
def test_an_unknown_in_a_conditions_value_is_trained(dde, train, in_numpy):
    c, line = dde.Variable(0.0, dtype="float64"), dde.geometry.Interval(0, 1)
    cos = np.cos if in_numpy else tf.cos
    start = dde.icbc.DirichletBC(line, lambda t: c * cos(t), at_zero)
    seen = dde.icbc.PointSetBC(np.array([[1.0]]), np.array([[3.0]]))
    data = dde.data.PDE(
        line, lambda t, u: dde.grad.jacobian(u, t) - 1, [start, seen], 12, 2
    )
    model = compiled(dde, data, external_trainable_variables=c)
    train(model, toe.LevenbergMarquardt(), iterations=30, target_loss=1e-9, **QUICKLY)
    assert c.numpy() == pytest.approx(2, abs=1e-3)


def operator(dde, batch_size=None):
    line = dde.geometry.Interval(0, 1)
    start = dde.icbc.DirichletBC(line, lambda t: 0, at_zero)
    pde = dde.data.PDE(line, lambda t, u, v: dde.grad.jacobian(u, t) - v, start, 6, 2)
    space, sensors = dde.data.PowerSeries(3), np.linspace(0, 1, 3)[:, None]
    data = dde.data.PDEOperatorCartesianProd(
        pde, space, sensors, 4, batch_size=batch_size
    )
    net = dde.nn.DeepONetCartesianProd([3, 6, 4], [1, 6, 4], "tanh", "Glorot normal")
    return compiled(dde, data, net)


def test_an_operator_is_trained_on_all_its_functions_or_refused(dde, train):
    with pytest.raises(ValueError, match="mini-batches"):
        train(operator(dde, batch_size=1), **QUICKLY)
    model = operator(dde)
    result = train(model, toe.LevenbergMarquardt(), iterations=20, **QUICKLY)
    losses = np.sum(model.losshistory.loss_test, 1)
    assert result.loss == pytest.approx(losses[-1], rel=1e-6)
    assert result.loss < losses[0] / 100


@pytest.mark.parametrize("method", [toe.LBFGS, toe.LevenbergMarquardt])
def test_new_boundary_points_cost_no_trace_and_the_result_is_theirs(dde, train, method):
    square, calls = dde.geometry.Rectangle([0, 0], [1, 1]), []

    def laplace(x, u):
        calls.append(1)
        return dde.grad.hessian(u, x) + dde.grad.hessian(u, x, i=1, j=1)

    edges = [
        kind(square, lambda x: np.sin(x[:, :1]), lambda _, on: on)
        for kind in (dde.icbc.DirichletBC, dde.icbc.NeumannBC)
    ]
    data = dde.data.PDE(square, laplace, edges, 20, 70, train_distribution="pseudo")
    model, counts = compiled(dde, data, inputs=2), []

    class Counter(dde.callbacks.Callback):
        period = 2

        def on_epoch_end(self):
            counts.append((self.model.train_state.iteration, len(calls)))

    callbacks = [dde.callbacks.PDEPointResampler(2, bc_points=True), Counter()]
    options = {"iterations": 6, "display_every": 2, "callbacks": callbacks}
    result = train(model, method(), **options, **QUICKLY)
    assert counts == [(i + 1, len(calls)) for i in range(6)]
    losses = model.outputs_losses_train(data.train_x, None, None)[1]
    assert result.loss == pytest.approx(np.sum(losses), rel=1e-9)


def test_the_keywords_of_the_models_own_train(dde, train, tmp_path):
    data = dde.data.Function(dde.geometry.Interval(0, 1), np.sin, 20, 20)
    first, second = compiled(dde, data), compiled(dde, data)
    saved = train(first, iterations=7, model_save_path=str(tmp_path / "m"), **QUICKLY)
    second.predict(np.zeros((1, 1)))
    path = str(tmp_path / "m-7.weights.h5")
    options = {"model_restore_path": path, "disregard_previous_best": True}
    assert train(second, iterations=0, **options, **QUICKLY).loss == saved.loss
    first.compile(toe.LBFGS(), verbose=0)
    with pytest.raises(ValueError, match=r"integrations\.deepxde"):
        first.train(iterations=1, verbose=0)
