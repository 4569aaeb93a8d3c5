"""The engine on NumPy functions, with no variables, traces or drivers around it."""

import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

from tf_optim_extras.operations import scalar
from tf_optim_extras.problem.bounds import Box
from tf_optim_extras.quasi_newton import engine, state, stepwise
from tf_optim_extras.quasi_newton.limited_memory import LimitedMemory
from tf_optim_extras.quasi_newton.solver import QuasiNewtonSolver
from tf_optim_extras.solver import rescaling
from tf_optim_extras.tensors import Evaluation

HESSIAN = LimitedMemory(2, tf.float64, 4)
EPSILON, NONE = scalar(np.finfo(float).eps), tf.zeros([0], tf.float64)


def at(start):
    return QuasiNewtonSolver(HESSIAN, 0.0, 0.0).init(tf.constant(start, tf.float64))


def rosenbrock(point):
    x = point.numpy()
    value, gradient = scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)
    return Evaluation(point, scalar(value), tf.constant(gradient), NONE)


@pytest.mark.parametrize("box", [None, Box(scalar([-1.2, 1.1]), scalar([-1.05, 2]))])
def test_both_ways_of_running_it_accept_the_same_points(box):
    settings, start = (
        state.Settings(scalar(1e-9), scalar(0.0), EPSILON, box),
        [-1.2, 1.2],
    )
    looped = at(start)
    for fresh in [True, False, False, False]:
        looped, _ = engine.iterate(
            HESSIAN, settings, rosenbrock, looped, tf.constant(fresh), NONE
        )
    step = stepwise.Step(at(start), scalar(start), False)
    while step.state.iterations < 3:
        found, halt = rosenbrock(step.weights), tf.constant(False)
        step = stepwise.step(HESSIAN, settings, step.state, found, halt)
    assert looped.iterations == 3
    assert looped.value == scipy.optimize.rosen(looped.point.numpy())
    np.testing.assert_array_equal(step.state.point, looped.point)
    assert step.state.evaluations == looped.evaluations + 1  # The start, twice.


def test_a_fresh_evaluation_that_finds_nothing_new_keeps_the_search():
    settings = state.Settings(scalar(0.0), scalar(0.0), EPSILON)

    def iterate(before, fresh, function=rosenbrock):
        fresh = tf.constant(fresh)
        return engine.iterate(HESSIAN, settings, function, before, fresh, NONE)[0]

    moved = iterate(iterate(at([-1.2, 1]), True), False)
    same = iterate(moved, True)
    np.testing.assert_equal(
        *([part.numpy() for part in tf.nest.flatten(s.descent)] for s in (moved, same))
    )
    flipped = iterate(
        moved, True, lambda x: rosenbrock(x)._replace(gradient=-moved.gradient)
    )
    np.testing.assert_allclose(flipped.descent.direction, -moved.descent.direction)


@pytest.mark.parametrize("kinked", [False, True])
def test_rescaling_equilibrates_and_tells_a_kink_from_a_minimum(kinked):
    units = np.logspace(-7, 7, 6)
    coupling = np.eye(6) + 0.2

    def evaluate(point):
        z = point.numpy() / units - 1
        value, gradient = 1 + z @ coupling @ z / 2, coupling @ z
        if kinked:
            value, gradient = value + abs(z).sum(), gradient + np.where(z < 0, -1, 1)
        return Evaluation(point, scalar(value), tf.constant(gradient / units), NONE)

    center = found = evaluate(tf.constant(units))
    scaling, done = rescaling.unscaled(center.point), False
    while not done:
        scaling, offset, done = rescaling.advance(scaling, center, found, None, EPSILON)
        found = evaluate(center.point + offset)
    relative = scaling.scale.numpy() / units
    assert relative.max() / relative.min() < 5
    assert (scaling.predicted > 1e-4) if kinked else (scaling.predicted == 0)
