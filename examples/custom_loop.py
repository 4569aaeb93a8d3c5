"""Use the package's parts in your own `tf.function` training loop."""

import argparse

import digits
import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe

cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def make_step(model, optimizer, pass_loss=False):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x))
        gradients = tape.gradient(loss, model.trainable_variables)
        extra = {"loss": loss} if pass_loss else {}
        optimizer.apply(gradients, model.trainable_variables, **extra)

    return step


def batches(x, y, steps):
    rows = tf.data.Dataset.from_tensor_slices((x, y))
    return rows.shuffle(len(x), seed=0).repeat().batch(32).take(steps)


def cyclical(model, x, y, steps):
    """`cyclic_learning_rate` reads a step variable, which your loop advances."""
    counter = tf.Variable(0, dtype="int64")
    rate = toe.cyclic_learning_rate(counter, 0.05, 0.6, step_size=steps)
    step = make_step(model, keras.optimizers.SGD(rate))
    for batch in batches(x, y, 10 * steps):
        step(*batch)
        counter.assign_add(1)


def per_step_function(model, x, y, steps):
    """The callback's `step` goes after each traced step."""
    optimizer = keras.optimizers.SGD(0.4)
    scheduler = toe.StepLearningRateScheduler(lambda rate, step: rate * 0.999)
    step = make_step(model, optimizer)
    for batch in batches(x, y, 10 * steps):
        step(*batch)
        scheduler.step(optimizer)


def rprop(model, x, y, steps):
    """Rprop wants the whole data set in each step."""
    step = make_step(model, toe.IRpropMinus(step_init=0.01))
    for _ in range(steps):
        step(x, y)


def lbfgs(model, x, y, steps):
    """Each step is one evaluation of the line search, which needs the loss too."""
    optimizer = toe.LBFGS()
    step = make_step(model, optimizer, pass_loss=True)
    for _ in range(steps):
        step(x, y)
    optimizer.finalize_variable_values(model.trainable_variables)


def tfp_solver(model, x, y, steps):
    """A TFP solver runs its whole solve inside your function."""
    solver = toe.LBFGSOptimizer(max_iterations=steps)

    @tf.function
    def solve(x, y):
        solver.minimize(lambda model: cross_entropy(y, model(x)), model)

    solve(x, y)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args(argv).steps

    (x, y), (x_test, y_test) = digits.load()
    accuracies = {}
    for train in (cyclical, per_step_function, rprop, lbfgs, tfp_solver):
        model = digits.make_model()
        train(model, tf.constant(x), tf.constant(y), steps)
        accuracy = np.mean(np.argmax(model(x_test), axis=1) == y_test)
        accuracies[train.__name__] = accuracy
        print(f"{train.__name__:18} held-out accuracy {accuracy:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
