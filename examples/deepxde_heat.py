"""One DeepXDE problem, trained by DeepXDE's L-BFGS and by ours in the same time.

The heat equation u_t = 0.1·u_xx on [0, 1]², with cold ends and a start of two sine
waves. It needs the `deepxde` extra. All times include compiling.
"""

import argparse
import os
import time

os.environ["DDE_BACKEND"] = "tensorflow"

import deepxde as dde
import keras
import numpy as np

import tf_optim_extras as toe
from tf_optim_extras.integrations.deepxde import train

DIFFUSIVITY = 0.1


def exact(points):
    x, t = points[:, :1], points[:, 1:]
    waves = (
        np.sin(k * np.pi * x) * np.exp(-DIFFUSIVITY * (k * np.pi) ** 2 * t) / k
        for k in (1, 2)
    )
    return sum(waves)


def heat(points, u):
    u_t = dde.grad.jacobian(u, points, j=1)
    return u_t - DIFFUSIVITY * dde.grad.hessian(u, points, i=0, j=0)


def make_model(seed):
    """Plain DeepXDE: nothing here knows which optimizer will follow."""
    keras.utils.set_random_seed(seed)
    region = dde.geometry.GeometryXTime(
        dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1)
    )
    conditions = [
        dde.icbc.DirichletBC(region, exact, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(region, exact, lambda _, at_start: at_start),
    ]
    data = dde.data.TimePDE(
        region,
        heat,
        conditions,
        num_domain=1000,
        num_boundary=100,
        num_initial=100,
        solution=exact,
        num_test=5000,
    )
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))
    model.compile("L-BFGS", metrics=["l2 relative error"], verbose=0)
    return model


def report(name, model, began):
    """Print one row of the table, and return its seconds and error."""
    seconds, state = time.perf_counter() - began, model.train_state
    print(f"{name:20} {state.step:10} {seconds:8.1f} {state.metrics_test[0]:10.1e}")
    return seconds, state.metrics_test[0]


def main(iterations=150, seed=0):
    dde.config.set_default_float("float64")
    dde.optimizers.set_LBFGS_options(maxiter=iterations)
    print(f"{'optimizer':20} iterations  seconds   L2 error")
    model, began = make_model(seed), time.perf_counter()
    model.train(verbose=0)
    seconds, _ = report("DeepXDE's L-BFGS", model, began)

    for optimizer in (toe.SSBroyden(tolerance=0), toe.LevenbergMarquardt()):
        model, began = make_model(seed), time.perf_counter()
        timer = dde.callbacks.Timer(seconds / 60)
        timer.t_start = time.time()
        train(model, optimizer, max_iterations=10**6, callbacks=[timer], verbose=False)
        report(type(optimizer).__name__, model, began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--iterations", type=int, default=150, help="the budget of DeepXDE's L-BFGS"
    )
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
