import gc
import io
import re
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, regression, small_data, small_model
from tests.problem.spies import compilations, recordings
from tf_optim_extras import UsageWarning

pytestmark = pytest.mark.usefixtures("float64")


def run(optimizer, budgets, **options):
    model = small_model()
    loss = regression(model)
    results = [
        toe.minimize(
            loss, model, optimizer, args=small_data(), max_iterations=n, **options
        )
        for n in budgets
    ]
    return flat_weights(model), [v for r in results for v in r.history["loss"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [toe.LBFGS, toe.SSBroyden, toe.IRpropPlus, keras.optimizers.Adam]
)
@pytest.mark.parametrize("jit_compile", [True, False])
def test_ten_calls_of_ten_equal_one_of_a_hundred(make, jit_compile):
    whole = run(make(), [100], jit_compile=jit_compile)
    parts = run(make(), [10] * 10, jit_compile=jit_compile)
    reported = run(
        make(), [100], jit_compile=jit_compile, callbacks=[id], report_every=7
    )
    assert len(whole[1]) == 100
    np.testing.assert_equal(parts, whole)
    np.testing.assert_equal(reported, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        toe.IRpropMinus,
        toe.IRpropPlus,
        lambda: keras.optimizers.AdamW(0.01),
        lambda: toe.ScheduledOptimizer(
            keras.optimizers.SGD(), toe.LinearWarmup(0.1, 5), max_grad_norm=0.5
        ),
    ],
)
def test_gradient_step_optimizers_equal_a_plain_loop(make):
    model, optimizer, losses = small_model(), make(), []
    for _ in range(21):
        expected = flat_weights(model)
        with tf.GradientTape() as tape:
            loss = regression(model)(*small_data())
        losses.append(float(loss))
        options = {"loss": loss} if make is toe.IRpropPlus else {}
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables, **options)
    weights, history = run(make(), [20])
    np.testing.assert_allclose(weights, expected, atol=1e-10)
    np.testing.assert_allclose(history, losses[1:], atol=1e-10)


def test_divergence_keeps_the_last_finite_point():
    x = tf.Variable(2.0, dtype="float64")
    result = toe.minimize(lambda: x**4, x, keras.optimizers.SGD(1.0))
    assert result.status == "non_finite"
    assert result.loss == result.history["loss"][-1] == pytest.approx(float(x) ** 4)
    assert np.isfinite(result.loss)


@pytest.mark.slow
def test_an_inverse_problem_with_nested_tapes_and_named_terms():
    net = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    )
    rate = keras.Variable(0.0, dtype="float64")

    def loss(t):
        with tf.GradientTape() as tape:
            tape.watch(t)
            u = net(t)
        terms = {
            "equation": tf.reduce_mean((tape.gradient(u, t) + rate * u) ** 2),
            "data": tf.reduce_mean((u - tf.exp(-1.5 * t)) ** 2),
        }
        return sum(terms.values()), terms

    t = np.linspace(0, 1, 30)[:, None]
    unknowns = {"net": net, "more": [rate, net.layers[0]]}
    result = toe.minimize(
        loss, unknowns, toe.SSBroyden(), args=(t,), max_iterations=300
    )
    assert float(rate) == pytest.approx(1.5, abs=1e-4)
    history = result.history
    np.testing.assert_allclose(
        np.add(history["equation"], history["data"]), history["loss"]
    )
    assert [line.get_label() for line in result.plot().lines] == list(history)


def test_a_module_with_keras_layers_and_mixed_dtypes():
    module = tf.Module()
    module.parts = {"layer": keras.layers.Dense(1, use_bias=False)}
    module.parts["layer"].build((None, 1))
    module.offset = tf.Variable(0.0, dtype="float32")
    module.unused = tf.Variable(7.0, dtype="float64")
    x = np.linspace(0, 1, 5)[:, None]

    def loss():
        line = module.parts["layer"](x) + tf.cast(module.offset, "float64")
        return tf.reduce_sum((line - 2 * x - 3) ** 2)

    with pytest.warns(UsageWarning, match="no gradient"):
        assert toe.minimize(loss, module, jit_compile=False).success
    found = [module.parts["layer"].kernel[0, 0], module.offset, module.unused]
    np.testing.assert_allclose([float(v) for v in found], [2, 3, 7], rtol=1e-6)


@pytest.mark.parametrize("make", [toe.LBFGS, toe.LBFGSOptimizer])
def test_any_object_with_trainable_variables_is_trained(make):
    class Holder:
        def __init__(self):
            self.kept, self.free = tf.Variable(1.0), tf.Variable(1.0)
            self.trainable_variables = (self.free,)

    def loss(holder):
        return (holder.free * holder.kept - 3) ** 2

    holder = Holder()
    if make is toe.LBFGS:
        toe.minimize(loss, holder, args=(holder,), jit_compile=False)
    else:
        make(trace_function=False).minimize(loss, holder)
    assert (float(holder.free), float(holder.kept)) == pytest.approx((3, 1))


class Quadratic:
    """Counts its evaluations in any mode."""

    def __init__(self):
        self.x = tf.Variable(np.zeros(3))
        self.calls = tf.Variable(0, dtype="int64")
        self.target, self.penalty = np.ones(3), 0.0

    def loss(self, shift=0.0, scale=1.0):
        self.calls.assign_add(1)
        error = np.array([1.0, 3.0, 9.0]) * (self.x - self.target - shift) ** 2
        return scale * tf.reduce_sum(error + self.penalty * self.x**2)


@pytest.mark.slow
def test_new_args_need_no_trace_and_keep_the_curvature(monkeypatch):
    quadratic, optimizer = Quadratic(), toe.BFGS()
    counts, traces = [], recordings(monkeypatch)
    for shift, chosen in enumerate([optimizer, optimizer, None, None]):
        quadratic.calls.assign(0)
        args = np.full(3, float(shift)), 1.0 + 1e-3 * shift
        result = toe.minimize(quadratic.loss, quadratic.x, chosen, args=args)
        np.testing.assert_allclose(quadratic.x, 1 + shift, atol=1e-7)
        assert result.evaluations == quadratic.calls.numpy()
        counts.append(result.iterations)
    assert len(traces) == 1
    assert counts[1] < counts[0] / 2


@pytest.mark.slow
def test_a_cached_trace_never_trains_on_stale_data():
    quadratic = Quadratic()

    def solution():
        quadratic.x.assign(np.zeros(3))
        toe.minimize(quadratic.loss, quadratic.x, toe.LBFGS(tolerance=1e-12))
        return quadratic.x.numpy()

    solution()
    quadratic.target += 1e-9
    np.testing.assert_allclose(solution(), 1 + 1e-9, rtol=1e-11)
    quadratic.penalty = 3.0  # At zero, this changes neither loss nor gradient.
    np.testing.assert_allclose(solution(), [1 / 4, 1 / 2, 3 / 4])


def test_callbacks_may_change_data_and_weights_and_stop_the_run():
    quadratic, seen = Quadratic(), []

    def callback(result):
        seen.append(result.iterations)
        if len(seen) == 1:
            quadratic.target = np.full(3, 5.0)
            quadratic.x.assign(np.full(3, -1.0))
        return 1  # Not True.

    assert toe.minimize(
        quadratic.loss, quadratic.x, callbacks=[callback], report_every=2
    ).success
    np.testing.assert_allclose(quadratic.x, 5)
    assert seen[:2] == [2, 4]
    quadratic.x.assign(np.zeros(3))
    result = toe.minimize(
        quadratic.loss, quadratic.x, callbacks=[lambda _: True], report_every=2
    )
    assert (result.status, result.iterations) == ("stopped", 2)


@pytest.mark.slow
def test_many_small_problems_share_programs_and_are_freed(monkeypatch):
    def fit_one(seed):
        rng = np.random.default_rng(seed)
        x, y, penalty = rng.normal(size=(9, 2)), rng.normal(size=9), rng.uniform()
        w = tf.Variable(np.zeros(2))

        def loss():
            return tf.reduce_sum(
                (tf.linalg.matvec(x, w) - y) ** 2
            ) + penalty * tf.tensordot(w, w, 1)

        toe.minimize(loss, w)
        exact = np.linalg.solve(x.T @ x + penalty * np.eye(2), x.T @ y)
        np.testing.assert_allclose(w, exact, atol=1e-8)
        return weakref.ref(w), weakref.ref(loss)

    references = [fit_one(seed) for seed in range(2)]
    compiled = compilations(monkeypatch)
    references += [fit_one(seed) for seed in range(2, 6)]
    gc.collect()
    assert not compiled
    assert all(reference() is None for pair in references for reference in pair)


@pytest.mark.slow
def test_problems_that_differ_in_an_op_or_a_nested_constant_share_nothing():
    def solution(sign, inner):
        x = tf.Variable(np.zeros(1))
        shifted = tf.function(lambda v: v - inner)
        toe.minimize(
            lambda: tf.reduce_sum(sign(shifted(x), 1) ** 2), x, jit_compile=False
        )
        return x.numpy()[0]

    found = [solution(tf.add, 3.0), solution(tf.subtract, 3.0), solution(tf.add, 4.0)]
    np.testing.assert_allclose(found, [2, 4, 3])


def test_numpy_float64_args_work_with_a_float32_model():
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    model = small_model()
    x, y = (part.astype("float64") for part in small_data())
    result = toe.minimize(
        regression(model), model, args=(x, y), max_iterations=5, jit_compile=False
    )
    assert result.loss == pytest.approx(float(regression(model)(x, y)), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (lambda x: x * tf.numpy_function(np.ones_like, [x], x.dtype), "plain graph"),
        (lambda x: tf.debugging.check_numerics(x, "x"), "assertions"),
        (lambda x: x + 0 * x.numpy(), "eagerly"),
    ],
)
def test_auto_steps_down_and_says_so_once(wrap, reason):
    x = tf.Variable(np.zeros(100))  # A smaller problem would not ask for XLA.

    def loss():
        return (wrap(tf.reduce_sum(x)) - 2) ** 2

    with pytest.warns(UsageWarning, match=reason) as warned:
        assert toe.minimize(loss, x).success
    assert sum(w.category is UsageWarning for w in warned) == 1
    x.assign(np.zeros(100))
    toe.minimize(loss, x)
    assert np.sum(x) == pytest.approx(2)


@pytest.mark.slow
def test_branches_compile_and_outlive_the_trace_that_made_them():
    for jit_compile in (True, False):
        x = tf.Variable(5.0, dtype="float64")

        def huber(x):
            if abs(x) > 1:
                return abs(x) - 0.5
            return tf.sin(x) ** 2 / 2

        result = toe.minimize(huber, x, args=(x,), jit_compile=jit_compile)
        assert result.loss == pytest.approx(0)
        del x, huber
        gc.collect()


@pytest.mark.slow
def test_a_recurrent_model_compiles():
    model = keras.Sequential([keras.Input((3, 1)), keras.layers.SimpleRNN(1)])
    x, y = small_data()
    loss, args = regression(model), (x[..., None], y)
    result = toe.minimize(loss, model, args=args, max_iterations=5)
    assert result.loss == pytest.approx(float(loss(*args)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tf_optim_extras.UsageWarning")
@pytest.mark.parametrize("eager", [False, True])
def test_the_users_exception_is_raised_and_leaves_an_accepted_point(eager):
    x = tf.Variable(0.0, dtype="float64")

    def loss():
        if eager and x.numpy() > 2:
            raise KeyError("too far")
        tf.debugging.assert_less(x, np.float64(2), "too far")
        return (x - 3) ** 2

    with pytest.raises(KeyError if eager else tf.errors.OpError, match="too far"):
        toe.minimize(loss, x)
    assert float(x) == 1.0  # The first step has length 1, and the second fails.


def test_the_progress_bar_shows_only_in_a_terminal(monkeypatch):
    shown = []
    for terminal in (False, True):
        screen = io.StringIO()
        screen.isatty = lambda terminal=terminal: terminal
        monkeypatch.setattr(sys, "stdout", screen)
        run(toe.LBFGS(), [3])
        shown.append(screen.getvalue())
    assert shown[0] == ""
    assert re.search("3/3.*loss: .*gradient_norm: ", shown[1])


def constrained():
    return tf.Variable(1.0, constraint=tf.abs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loss_fn": 1.0}, TypeError, "`loss_fn` must be a function"),
        (
            {"loss_fn": lambda x: x * x},
            ValueError,
            r"scalar.*shape \(2,\).*reduce_mean",
        ),
        ({"loss_fn": lambda x: None}, TypeError, "must return `loss`"),
        ({"loss_fn": lambda x: tf.constant(1.0)}, ValueError, "none of the variables"),
        (
            {"loss_fn": lambda x: (x[0], {"a": x})},
            ValueError,
            "term 'a' must be a scalar",
        ),
        ({"loss_fn": lambda x: (x[0], {"loss": x[0]})}, ValueError, "Rename"),
        ({"variables": np.ones(2)}, TypeError, "wrap it in `tf.Variable`"),
        ({"variables": []}, ValueError, "no trainable variables"),
        ({"variables": lambda: keras.layers.Dense(1)}, ValueError, "not built"),
        ({"variables": lambda: tf.Variable(1)}, TypeError, "floating-point"),
        ({"variables": lambda: tf.Variable(1j)}, TypeError, "imaginary parts"),
        ({"variables": constrained}, ValueError, "constraint"),
        ({"optimizer": "lbfgs"}, TypeError, "optimizer object"),
        ({"optimizer": lambda: toe.BFGS(max_matrix_bytes=15)}, ValueError, "L-BFGS"),
        (
            {"optimizer": lambda: keras.optimizers.SGD(gradient_accumulation_steps=2)},
            ValueError,
            "full gradient",
        ),
        ({"args": np.ones(2)}, TypeError, r"args=\(value,\)"),
        ({"max_iterations": -1}, ValueError, "`max_iterations`"),
        ({"report_every": 0}, ValueError, "`report_every`"),
        ({"jit_compile": "yes"}, ValueError, "`jit_compile`"),
        ({"callbacks": [3]}, TypeError, "`callbacks`"),
        (
            {"loss_fn": lambda x: x[0] * x.numpy()[0], "jit_compile": True},
            ValueError,
            "can trace",
        ),
    ],
)
def test_bad_input_is_refused_before_any_change(change, error, message):
    x = tf.Variable([1.0, 2.0])
    options = {"loss_fn": lambda x: tf.reduce_sum(x * x), "variables": x, "args": (x,)}
    for name, value in change.items():
        options[name] = value() if callable(value) and name != "loss_fn" else value
    with pytest.raises(error, match=message):
        toe.minimize(**options)
    np.testing.assert_array_equal(x, [1, 2])
