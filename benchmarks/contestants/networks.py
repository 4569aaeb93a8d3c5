"""Large networks, trained as the examples do. A run shows `watch` the test error."""

import functools
import itertools
import sys

import keras
import numpy as np
import tensorflow as tf

import tf_optim_extras as toe
from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome
from benchmarks.race import ROOT

sys.path.append(str(ROOT / "examples"))
import burgers_pinn
import wide_network


class _InFloat64(Contestant):
    packages = ("tensorflow", "keras", "scipy", "tf_optim_extras")

    def __init__(self, seed):
        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        keras.utils.set_random_seed(seed)
        self.seed = seed


class Burgers(_InFloat64):
    """The example's own training."""

    def __init__(self, seed):
        super().__init__(seed)
        self.network = burgers_pinn.make_network(width=20, depth=5)
        self.grid = burgers_pinn.Grid()
        self.grid.error(self.network)

    def run(self, iterations, watch=None):
        result = burgers_pinn.train(
            self.network,
            burgers_pinn.residual,
            iterations,
            lambda _: watch(self.grid.error(self.network)),
            seed=self.seed,
        )
        return Outcome(result.iterations, result.evaluations, result.loss)


class BurgersInRounds(Burgers):
    """A call for each set of 6,000 points, which are drawn as in the example."""

    def __init__(self, seed, method, each):
        super().__init__(seed)
        self.optimizer, self.each = getattr(toe, method)(tolerance=0), each

    def run(self, iterations, watch=None):
        equation = functools.partial(burgers_pinn.residual, self.network)
        find_residual = tf.function(equation, jit_compile=True)
        rng = np.random.default_rng(self.seed)
        for done in itertools.count(self.each, self.each):
            result = toe.least_squares(
                equation,
                self.network,
                self.optimizer,
                args=burgers_pinn.draw_points(find_residual, rng, 6000),
                max_iterations=self.each,
                fixed_loss=True,
            )
            if watch(self.grid.error(self.network)) or done >= iterations:
                return Outcome(done, done, result.loss)
        raise AssertionError("The rounds are endless.")


class Flow(_InFloat64):
    """Kovasznay's flow, with the network and the points of JAX-NG's example."""

    def __init__(self, seed):
        super().__init__(seed)
        hidden = [keras.layers.Dense(50, toe.tanh) for _ in range(4)]
        self.network = keras.Sequential(
            [keras.Input((2,)), *hidden, keras.layers.Dense(3)]
        )

    def residuals(self, inside, edge, velocities):
        with tf.GradientTape(persistent=True) as outer:
            x, y = inside[:, :1], inside[:, 1:]
            outer.watch([x, y])
            with tf.GradientTape(persistent=True) as inner:
                inner.watch([x, y])
                u, v, p = tf.split(self.network(tf.concat([x, y], 1)), 3, 1)
            (u_x, u_y), (v_x, v_y) = (inner.gradient(w, [x, y]) for w in (u, v))
        p_x, p_y = inner.gradient(p, [x, y])

        def friction(by_x, by_y):
            return (
                outer.gradient(by_x, x) + outer.gradient(by_y, y)
            ) / workloads.REYNOLDS

        return {
            "mass": u_x + v_y,
            "x": u * u_x + v * u_y + p_x - friction(u_x, u_y),
            "y": u * v_x + v * v_y + p_y - friction(v_x, v_y),
            "edge": self.network(edge)[:, :2] - velocities,
        }

    def points(self, iteration):
        inside, edge = workloads.flow_points(
            np.random.default_rng([self.seed, iteration])
        )
        return inside, edge, workloads.flow(edge)

    def run(self, iterations, watch=None):
        def report(_):
            return watch(
                workloads.flow_error(lambda points: self.network(points)[:, :2])
            )

        # A single iteration needs no new points, so that any version can run it.
        options = {"args": self.points(0)}
        if iterations > 1:
            options = {
                "resample": self.points,
                "callbacks": [report],
                "report_every": 10,
            }
        result = toe.least_squares(
            self.residuals,
            self.network,
            max_iterations=iterations,
            fixed_loss=True,
            **options,
        )
        return Outcome(result.iterations, result.evaluations, result.loss)


class Wide(Contestant):
    """The example's regression. `train` answers with (seconds, error) pairs."""

    packages = _InFloat64.packages
    loss = "mse"

    def __init__(
        self, method, seed, dtype="float32", width=128, rows=50_000, noise=0.0
    ):
        self.method, self.model = method, wide_network.make_network(width, dtype, seed)
        self.data = wide_network.make_data(rows, 0, noise)
        self.unseen = wide_network.make_data(5000, 1)

    def error(self, model):
        return wide_network.relative_error(model, *self.unseen)

    def train(self, seconds, options):
        common = self.data, seconds, self.error, self.loss
        if self.method == "Adam":
            return wide_network.train_adam(self.model, *common)
        optimizer = getattr(toe, self.method)()
        return wide_network.train_full_batch(self.model, optimizer, *common, **options)


class _Table(Wide):
    """Real data, of which a fifth is held out. The error is the loss there."""

    def _pose(self, method, x, y, *layers):
        order = np.random.default_rng(0).permutation(len(x))
        self.unseen, self.data = (
            (x[rows].astype("float32"), y[rows])
            for rows in np.split(order, [len(x) // 5])
        )
        keras.utils.set_random_seed(0)
        self.method = method
        self.model = keras.Sequential([keras.Input(x.shape[1:]), *layers])

    def error(self, model):
        x, y = self.unseen
        return float(np.mean(keras.losses.get(self.loss)(y, model(x))))


class Digits(_Table):
    """scikit-learn's 1,797 digits."""

    loss = "sparse_categorical_crossentropy"

    def __init__(self, method, penalty):
        from sklearn.datasets import load_digits

        x, y = load_digits(return_X_y=True)
        l2 = keras.regularizers.L2(penalty) if penalty else None
        hidden = [
            keras.layers.Dense(128, "tanh", kernel_regularizer=l2) for _ in range(2)
        ]
        self._pose(method, x / 16, y, *hidden, keras.layers.Dense(10, "softmax"))


class Diamonds(_Table):
    """The logarithms of the prices of plotnine's 53,940 diamonds."""

    def __init__(self, method):
        import pandas as pd
        from plotnine.data import diamonds

        table = pd.get_dummies(diamonds, dtype=float).assign(
            price=np.log(diamonds.price)
        )
        table = (table - table.mean()) / table.std()
        y = table.pop("price").to_numpy("float32")[:, None]
        hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
        self._pose(method, table.to_numpy(), y, *hidden, keras.layers.Dense(1))
