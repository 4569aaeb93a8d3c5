import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.gpu_kernels import assert_runs_on_a_gpu
from tests.helpers import (
    compile_options,
    flat_weights,
    in_mode,
    small_data,
    small_model,
)
from tf_optim_extras.rprop.rule import FUSE_FROM

# Both bounds are reached within a few steps.
SIZES = {
    "step_inc": 1.7,
    "step_dec": 0.3,
    "step_init": 0.01,
    "step_min": 0.002,
    "step_max": 0.04,
}


@pytest.fixture(params=[toe.IRpropMinus, toe.IRpropPlus])
def kind(request):
    return request.param


class Reference:
    """The paper's pseudocode, which stores the gradient and the last move."""

    def __init__(self, kind, weights):
        self.backtracks = kind is toe.IRpropPlus
        self.weights = np.array(weights, float)
        self.step = np.full_like(self.weights, SIZES["step_init"])
        self.gradient = self.move = np.zeros_like(self.weights)
        self.loss, self.undone = np.inf, 0

    def update(self, gradient, loss, rate=1.0):
        gradient = np.nan_to_num(np.array(gradient, float))
        p = np.sign(self.gradient) * np.sign(gradient)
        grown = np.minimum(self.step * SIZES["step_inc"], SIZES["step_max"])
        shrunk = np.maximum(self.step * SIZES["step_dec"], SIZES["step_min"])
        self.step = np.select([p > 0, p < 0], [grown, shrunk], self.step)
        undo = self.backtracks and float(loss) > float(self.loss)
        self.undone += undo and (p < 0).any()
        descent = -rate * np.sign(gradient) * self.step
        self.move = np.where(p < 0, -self.move * undo, descent)
        self.gradient, self.loss = np.where(p < 0, 0, gradient), loss
        self.weights = self.weights + self.move
        return self.weights


def apply(optimizer, grads, variables, loss):
    optimizer.apply(
        grads, variables, **({"loss": loss} if optimizer.needs_loss else {})
    )


def stepper(optimizer, variable, mode):
    return in_mode(lambda g, loss: apply(optimizer, [g], [variable], loss), mode)


def random_steps(shape, count=14, dtype="float64"):
    """Gradients that mostly keep their sign, and losses that often rise."""
    rng = np.random.default_rng(0)
    grads = rng.normal(0.5, 1, (count, *shape)).astype(dtype)
    return grads, rng.random(count).astype(dtype)


def assert_close(actual, expected, tolerance=1e-13):
    np.testing.assert_allclose(np.array(actual), expected, rtol=0, atol=tolerance)


def follow(kind, model, x, y, steps):
    """Train `model` with the reference, and return its final flat weights."""
    variables = model.trainable_variables
    reference = Reference(kind, flat_weights(model))
    ends = np.cumsum([np.prod(v.shape) for v in variables])[:-1]
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        grads = map(tf.convert_to_tensor, tape.gradient(loss, variables))
        flat = reference.update(np.concatenate([np.ravel(g) for g in grads]), loss)
        for variable, part in zip(variables, np.split(flat, ends), strict=True):
            variable.assign(part.reshape(variable.shape))
    assert reference.undone or not reference.backtracks
    return reference.weights


def fit(model, x, y, steps):
    data = tf.data.Dataset.from_tensors((x, y)).repeat(steps)
    model.fit(data, verbose=0, shuffle=False)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "float64"), ((40,), "float32"), ((FUSE_FROM,), "float64")]
)
def test_follows_the_paper_step_for_step(kind, mode, shape, dtype):
    grads, losses = random_steps(shape, dtype=dtype)
    rng = np.random.default_rng(1)
    scales = [1, 1, 1e-30, 1e-30, 1e30, 1e30, 0, np.nan, np.inf]
    grads *= rng.choice(scales, grads.shape)
    variable = tf.Variable(np.zeros(shape, dtype))
    step = stepper(kind(**SIZES), variable, mode)
    reference = Reference(kind, variable.numpy())
    for gradient, loss in zip(grads, losses, strict=True):
        step(tf.constant(gradient), tf.constant(loss))
        expected = reference.update(gradient, loss)
        assert_close(variable, expected, 4 * np.finfo(dtype).eps)
    assert mode == "eager" or step.experimental_get_tracing_count() <= 2


def test_the_defaults_and_the_alias():
    config = toe.iRPROPm().get_config()
    assert [config[name] for name in SIZES] == [1.2, 0.5, 1e-3, 1e-7, 50]
    assert config | {"name": ""} == toe.IRpropPlus().get_config() | {"name": ""}
    assert toe.iRPROPm is toe.IRpropMinus


def test_the_rate_multiplies_the_move_and_an_undo_uses_the_old_rate(kind, mode):
    rates = [1.0, 0.25, 0.0, 2.0, 0.5] * 3
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay(list(range(14)), rates)
    variable = keras.Variable(np.zeros(40), dtype="float64")
    step = stepper(kind(**SIZES, learning_rate=schedule), variable, mode)
    reference = Reference(kind, np.zeros(40))
    for gradient, loss, rate in zip(*random_steps((40,), 15), rates, strict=True):
        step(tf.constant(gradient), tf.constant(loss))
        assert_close(variable, reference.update(gradient, loss, rate))


def test_a_rate_from_a_function_keeps_float64_precision():
    variable = tf.Variable(0.0, dtype=tf.float64)
    toe.IRpropMinus(step_init=1, learning_rate=lambda: 0.1).apply([-1.0], [variable])
    assert variable.numpy() == 0.1


@pytest.mark.slow
def test_fit_follows_the_paper(kind, mode, float64):
    model, (x, y) = small_model(), small_data()
    model.compile(kind(**SIZES), "mse", **compile_options(mode))
    fit(model, x, y, 40)
    assert_close(flat_weights(model), follow(kind, small_model(), x, y, 40))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_replicas_sum_gradients_and_losses(kind, mode, strategy):
    grads, _ = random_steps((2, FUSE_FROM))
    losses = np.random.default_rng(2).random((len(grads), 2))
    with strategy.scope():
        variable = keras.Variable(np.zeros(FUSE_FROM), dtype="float64")
        optimizer = kind(**SIZES)

    def replica_step(grads, losses):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.scale_loss(losses[replica])
        optimizer.apply([grads[replica]], [variable])

    step = in_mode(lambda *args: strategy.run(replica_step, args), mode)
    reference = Reference(kind, np.zeros(FUSE_FROM))
    for gradient, loss in zip(grads, losses, strict=True):
        step(tf.constant(gradient), tf.constant(loss))
        expected = reference.update(gradient.sum(0), loss.sum())
        for copy in variable.value.values:
            assert_close(copy, expected)


@pytest.mark.slow
def test_mirrored_fit_follows_the_paper(kind, strategy, float64):
    x, y = small_data()
    with strategy.scope():
        model = small_model()
        model.compile(kind(**SIZES), "mse")
    fit(model, x, y, 40)
    assert_close(flat_weights(model), follow(kind, small_model(), x, y, 40))


def test_works_inside_a_compiled_loop(kind):
    grads, losses = random_steps((40,))
    variable, optimizer = tf.Variable(np.zeros(40)), kind(**SIZES)

    @tf.function(jit_compile=True)
    def run(grads, losses):
        for i in tf.range(len(losses)):
            apply(optimizer, [grads[i]], [variable], losses[i])

    run(grads, losses)
    reference = Reference(kind, np.zeros(40))
    for gradient, loss in zip(grads, losses, strict=True):
        reference.update(gradient, loss)
    assert_close(variable, reference.weights)
    assert optimizer.iterations.numpy() == len(losses)


@pytest.mark.slow
def test_repeated_sparse_rows_are_summed_before_the_sign(kind, mode):
    rows, losses = random_steps((5, 3))
    indices = np.random.default_rng(3).integers(0, 4, (len(rows), 5))
    variable, optimizer = tf.Variable(np.zeros((4, 3))), kind(**SIZES)

    def step(rows, indices, loss):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(tf.gather(variable, indices) * rows)
        gradient = tape.gradient(total, variable)
        assert isinstance(gradient, tf.IndexedSlices)
        apply(optimizer, [gradient], [variable], loss)

    step, reference = in_mode(step, mode), Reference(kind, np.zeros((4, 3)))
    for arguments in zip(rows, indices, losses, strict=True):
        step(*map(tf.constant, arguments))
        gradient = np.zeros((4, 3))
        np.add.at(gradient, arguments[1], arguments[0])
        assert_close(variable, reference.update(gradient, arguments[2]))


@pytest.mark.slow
def test_accumulation_and_a_loss_scale_act_on_the_whole_update(kind, mode):
    grads, losses = random_steps((40,), 30)
    variable = tf.Variable(np.zeros(40))
    optimizer = kind(**SIZES, gradient_accumulation_steps=3, loss_scale_factor=64)

    def step(gradient, loss):
        scale = optimizer.scale_loss(loss) / loss
        optimizer.apply([gradient * scale], [variable])
        return scale

    step, reference = in_mode(step, mode), Reference(kind, np.zeros(40))
    for i, (gradient, loss) in enumerate(zip(grads, losses, strict=True), 1):
        assert step(tf.constant(gradient), tf.constant(loss)) == 64
        if i % 3 == 0:
            reference.update(grads[i - 3 : i].mean(0), losses[i - 3 : i].mean())
        assert_close(variable, reference.weights)


def test_weight_decay_constraints_and_averaging(kind, float64):
    variable = keras.Variable(np.full(40, 0.05))
    variable.constraint = keras.constraints.NonNeg()
    optimizer = kind(
        **SIZES, weight_decay=0.125, clipnorm=0.1, use_ema=True, ema_momentum=0.5
    )
    reference, average = Reference(kind, variable.numpy()), None
    for gradient, loss in zip(*random_steps((40,)), strict=True):
        apply(optimizer, [gradient], [variable], loss)
        reference.weights *= 1 - 0.125
        moved = reference.update(gradient, loss)
        average = moved if average is None else (average + moved) / 2
        reference.weights = np.maximum(moved, 0)
        assert_close(variable, reference.weights)
    optimizer.finalize_variable_values([variable])
    assert_close(variable, average)


def test_variables_that_take_turns_keep_their_own_history(kind):
    variables = [tf.Variable(np.zeros(40)) for _ in range(2)]
    references = [Reference(kind, np.zeros(40)) for _ in range(2)]
    optimizer = kind(**SIZES)
    optimizer.build(variables)
    for i, (gradient, loss) in enumerate(zip(*random_steps((40,), 20), strict=True)):
        apply(optimizer, [gradient], [variables[i % 2]], loss)
        assert_close(variables[i % 2], references[i % 2].update(gradient, loss))


def test_a_variable_without_a_gradient_stays(kind):
    variables, optimizer = [tf.Variable(0.0), tf.Variable(0.0)], kind(step_init=1)
    optimizer.build(variables)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        apply(optimizer, [None, 3.0], None, 1.0)
    assert [v.numpy() for v in variables] == [0, -1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_steps_regrow_from_the_minimum(kind, dtype):
    variable, optimizer = keras.Variable(0.0, dtype=dtype), kind(step_init=1e-7)
    step = stepper(optimizer, variable, "graph")
    for _ in range(70):
        step(tf.constant(-1, dtype), tf.constant(1, dtype))
    assert float(variable.numpy()) == pytest.approx(5e-7 * (1.2**70 - 1), rel=0.03)


@pytest.mark.slow
def test_mixed_precision(kind):
    keras.config.set_dtype_policy("mixed_float16")
    model, (x, y) = small_model(), small_data()
    model.compile(kind(**SIZES), "mse")
    if kind.needs_loss:
        with pytest.raises(ValueError, match="auto_scale_loss=False"):
            fit(model, x, y, 1)
        model.compile(kind(**SIZES), "mse", auto_scale_loss=False)
    fit(model, x, y, 3)
    keras.config.set_dtype_policy("float32")
    twin = small_model()
    twin.compile(kind(**SIZES), "mse")
    fit(twin, x, y, 3)
    # Rounding may flip the sign of a gradient entry that is close to zero.
    assert np.mean(np.abs(flat_weights(model) - flat_weights(twin)) < 1e-6) > 0.9


def test_a_nan_loss_counts_as_infinite():
    variable, optimizer = tf.Variable(0.0), toe.IRpropPlus(step_init=1)
    path = []
    for gradient, loss in [(-1.0, 1.0), (1.0, np.nan), (1.0, np.nan), (-1.0, 9.0)]:
        optimizer.apply([gradient], [variable], loss=loss)
        path.append(variable.numpy())
    assert path == [1, 0, -0.5, -0.5]


def test_a_step_without_a_loss_changes_nothing(mode):
    variable, optimizer = tf.Variable(1.0), toe.IRpropPlus(weight_decay=0.5)
    step = in_mode(lambda: optimizer.apply([tf.ones([])], [variable]), mode)
    with pytest.raises(ValueError, match="IRpropPlus needs the loss"):
        step()
    assert not optimizer.built
    optimizer.build([variable])
    optimizer.scale_loss(1.0)
    step()
    before = [v.numpy() for v in [variable, *optimizer.variables]]
    if mode == "xla":
        step()
    errors = (ValueError, tf.errors.InvalidArgumentError)
    with pytest.raises(errors, match="IRpropPlus needs the loss"):
        optimizer.finalize_variable_values([variable]) if mode == "xla" else step()
    assert [v.numpy() for v in [variable, *optimizer.variables]] == before


def test_a_mirrored_step_without_a_loss_changes_nothing(strategy):
    with strategy.scope():
        variable, optimizer = keras.Variable(1.0), toe.IRpropPlus(weight_decay=0.5)
    strategy.run(lambda: optimizer.scale_loss(1.0))
    step = tf.function(lambda: strategy.run(optimizer.apply, ([1.0], [variable])))
    step()
    before = variable.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs the loss"):
        step()
    assert [copy.numpy() for copy in variable.value.values] == [before] * 2


@pytest.mark.slow
@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(kind, route, tmp_path):
    def compiled(seed):
        model = small_model(seed)
        model.compile(kind(**SIZES, gradient_accumulation_steps=2), "mse")
        return model

    def train(model, steps):
        for i in steps:
            model.train_on_batch(x[i % 2 :: 2], y[i % 2 :: 2])

    model, (x, y) = compiled(0), small_data()
    train(model, range(21))
    if route == "keras":
        model.save(tmp_path / "model.keras")
        resumed = keras.models.load_model(tmp_path / "model.keras")
    elif route == "weights":
        model.save_weights(tmp_path / "model.weights.h5")
        resumed = compiled(5)
        resumed.load_weights(tmp_path / "model.weights.h5")
    elif route == "checkpoint":
        path = tf.train.Checkpoint(model=model).save(str(tmp_path / "state"))
        resumed = compiled(5)
        tf.train.Checkpoint(model=resumed).restore(path).expect_partial()
    else:
        resumed = compiled(5)
        resumed.set_weights(model.get_weights())
        resumed.compile(pickle.loads(pickle.dumps(model.optimizer)), "mse")
    train(model, range(21, 40))
    train(resumed, range(21, 40))
    np.testing.assert_array_equal(flat_weights(resumed), flat_weights(model))
    for a, b in zip(
        resumed.optimizer.variables, model.optimizer.variables, strict=True
    ):
        np.testing.assert_array_equal(a.numpy(), b.numpy())


def test_a_rate_lowered_to_zero_still_loads(kind):
    optimizer = kind(**SIZES)
    optimizer.learning_rate = 0.0
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert copy.get_config() == optimizer.get_config()


@pytest.mark.parametrize("size", [3, FUSE_FROM])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_op_has_a_gpu_kernel_and_large_updates_are_fused(kind, size, dtype):
    variable = tf.Variable(tf.zeros(size, dtype))
    step = stepper(kind(), variable, "graph")
    traced = step.get_concrete_function(tf.ones(size, dtype), tf.ones([], dtype))
    graph = traced.graph.as_graph_def()
    functions = graph.library.function
    assert any(f.attr["_XlaMustCompile"].b for f in functions) == (size == FUSE_FROM)
    assert_runs_on_a_gpu(traced)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step_inc", 1),
        ("step_inc", np.nan),
        ("step_dec", 1),
        ("step_dec", 0),
        ("step_init", -1),
        ("step_init", 51),
        ("step_min", 0),
        ("step_min", 0.1),
        ("step_max", 1e-8),
        ("step_max", np.inf),
        ("step_max", "50"),
        ("learning_rate", 0),
        ("learning_rate", np.nan),
        ("learning_rate", None),
        ("learning_rate", tf.Variable(1.0)),
        ("weight_decay", np.nan),
        ("clipnorm", -1),
        ("loss_scale_factor", 0),
        ("gradient_accumulation_steps", 2.5),
        ("alpha", 0.1),
    ],
)
def test_bad_arguments_are_named(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        kind(**{name: value})


def test_ordinary_spellings_of_numbers(kind):
    optimizer = kind(2, np.float32(0.5), tf.constant(1.0), learning_rate=1)
    assert (optimizer.step_inc, optimizer.step_dec, optimizer.step_init) == (2, 0.5, 1)
    assert type(optimizer.step_dec) is float
    with pytest.raises(AttributeError):
        optimizer.step_max = 1.0


def test_bad_steps_are_refused_before_any_change(kind):
    a, b, whole = tf.Variable([1.0, 1.0]), tf.Variable([1.0, 1.0]), tf.Variable(1)
    g = tf.ones(2)
    for options, grads, variables, message in [
        ({}, [], [], "nothing to train"),
        ({}, [g], None, "needs the variables"),
        ({}, [g], [a, b], "one gradient per variable"),
        ({}, [g, g], [a, a], "appears twice"),
        ({}, [g, tf.ones([])], [a, b], r"shape \(2,\)"),
        ({}, [g, tf.ones([])], [a, whole], "dtype int32"),
        ({}, [tf.ones([])], [tf.Variable(1j)], "real and imaginary"),
        ({}, [None], [a], "No gradients"),
        ({"step_min": 1e-50}, [g], [a], "float32's range"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            apply(kind(**options), grads, variables, 1.0)
        assert_close([a, b], 1, 0)


def test_a_refused_step_does_not_leave_its_loss_behind():
    variable, optimizer = tf.Variable(0.0), toe.IRpropPlus(step_init=1)
    optimizer.apply([-1.0], [variable], loss=2.0)
    with pytest.raises(ValueError, match="Unknown variable"):
        optimizer.apply([1.0], [tf.Variable(0.0)], loss=5.0)
    optimizer.apply([1.0], [variable], loss=1.0)
    assert variable.numpy() == 1
