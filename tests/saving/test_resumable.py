import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras import UsageWarning
from tf_optim_extras.saving.formats import FORMAT_VERSION
from tf_optim_extras.saving.resumable import ResumableOptimizer


@keras.saving.register_keras_serializable(package="tests")
class Summing(ResumableOptimizer):
    """Moves by the sum of all gradients so far, plus one."""

    _kind = "Summing"

    def __init__(self, learning_rate=0.01, **kwargs):
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.tag = self._add_state("tag", [], "int64", 7)

    def _build_state(self, variables):
        for i, variable in enumerate(variables):
            self._add_state(f"sum_{i}", variable.shape, variable.dtype, 1)

    def update_step(self, gradient, variable, learning_rate):
        total = self._ledger.variables[f"sum_{self._get_variable_index(variable)}"]
        self.assign_add(total, gradient)
        self.assign_sub(variable, learning_rate * total)


def compiled(optimizer=None, width=5):
    model = small_model(width=width)
    model.compile(optimizer or Summing(), "mse", run_eagerly=True)
    return model


def train(model, steps=2):
    for _ in range(steps):
        model.train_on_batch(*small_data())
    return model


def state(optimizer):
    return [variable.numpy() for variable in optimizer.variables]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.weights.h5"


@pytest.fixture
def saved(path):
    model = train(compiled())
    model.optimizer.tag.assign(8)
    model.save_weights(path)
    return model


@pytest.mark.parametrize("steps_before_loading", [0, 1])
def test_resumes_whether_built_or_not(saved, path, steps_before_loading):
    model = train(compiled(), steps_before_loading)
    model.load_weights(path)
    assert model.optimizer.tag.numpy() == 8
    np.testing.assert_equal(flat_weights(train(model)), flat_weights(train(saved)))
    np.testing.assert_equal(state(model.optimizer), state(saved.optimizer))


def test_held_state_survives_saving_and_pickling(saved):
    held = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(saved.optimizer))))
    assert not held.built
    held.build(small_model().trainable_variables)
    np.testing.assert_equal(state(held), state(saved.optimizer))


def test_state_from_before_the_first_step_resets_a_used_optimizer(path):
    fresh, used = (compiled(Summing(use_ema=True)) for _ in range(2))
    fresh.save_weights(path)
    train(used).load_weights(path)
    fresh.optimizer.build(fresh.trainable_variables)
    np.testing.assert_equal(state(used.optimizer), state(fresh.optimizer))


@pytest.mark.parametrize("source", ["file", "checkpoint"])
def test_waiting_state_reaches_every_replica(saved, path, strategy, source):
    checkpoint = tf.train.Checkpoint(model=saved).save(str(path.parent / "run"))
    with strategy.scope():
        model = compiled()
        if source == "file":
            model.load_weights(path)
        else:
            tf.train.Checkpoint(model=model).restore(checkpoint)

    def step(model):
        variables = model.trainable_variables
        model.optimizer.apply([tf.zeros(v.shape) for v in variables], variables)

    tf.function(lambda: strategy.run(step, (model,)))()
    step(saved)
    for found, expected in zip(
        model.optimizer.variables, state(saved.optimizer), strict=True
    ):
        copies = strategy.experimental_local_results(found.value)
        np.testing.assert_equal([copy.numpy() for copy in copies], [expected] * 2)


def test_misfit_leaves_a_built_optimizer_alone(saved):
    store = {}
    saved.optimizer.save_own_variables(store)
    optimizer = train(compiled(width=4), 1).optimizer
    before = state(optimizer)
    with pytest.warns(UsageWarning, match=r"`sum_0`.*\(3, 5\).*\(3, 4\)"):
        optimizer.load_own_variables(store)
    np.testing.assert_equal(state(optimizer), before)


def test_misfit_at_build_warns_once_and_starts_afresh(saved):
    model = compiled(pickle.loads(pickle.dumps(saved.optimizer)), width=4)
    with pytest.warns(UsageWarning, match="Summing state does not fit"):
        train(model, 1)
    expected = flat_weights(train(compiled(width=4)))
    np.testing.assert_equal(flat_weights(train(model, 1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
@pytest.mark.parametrize(
    "make",
    [
        toe.LBFGS,
        toe.IRpropPlus,
        lambda: toe.ScheduledOptimizer(keras.optimizers.Adam()),
    ],
)
def test_a_model_with_a_layer_frozen_since_training_loads(make, suffix, tmp_path):
    model, path = train(compiled(make()), 4), tmp_path / f"model.{suffix}"
    model.layers[0].trainable = False

    def reloaded():
        if suffix == "keras":
            model.save(path)
            return keras.models.load_model(path)
        model.save_weights(path)
        other = compiled(make())
        other.layers[0].trainable = False
        other.load_weights(path)
        other.optimizer.build(other.trainable_variables)
        return other

    loaded = reloaded()
    assert loaded.optimizer.iterations.numpy() == model.optimizer.iterations.numpy()
    np.testing.assert_equal(flat_weights(loaded), flat_weights(model))
    assert (flat_weights(train(loaded, 4)) != flat_weights(model)).any()


@pytest.mark.parametrize("steps_before_loading", [0, 1])
def test_held_state_survives_a_checkpoint(saved, path, steps_before_loading):
    between, last = compiled(), train(compiled(), steps_before_loading)
    between.load_weights(path)
    written = tf.train.Checkpoint(model=between).write(path.parent / "run")
    tf.train.Checkpoint(model=last).read(written)
    np.testing.assert_equal(flat_weights(train(last)), flat_weights(train(saved)))


def test_state_that_waits_in_a_checkpoint_is_not_dropped_in_silence(saved, path):
    model, written = (
        compiled(),
        tf.train.Checkpoint(model=saved).write(path.parent / "a"),
    )
    tf.train.Checkpoint(model=model).read(written)
    with pytest.warns(UsageWarning, match="will lack it"):
        model.save_weights(path)
    with pytest.warns(UsageWarning, match="will lack it"):
        tf.train.Checkpoint(model=model).write(path.parent / "b")
    model.optimizer.build(model.trainable_variables)
    model.save_weights(path)
    last = compiled()
    last.load_weights(path)
    np.testing.assert_equal(flat_weights(train(last)), flat_weights(train(saved)))


@pytest.mark.parametrize("name", ["kind", "format_version", "built", "tag", "sum_3"])
def test_missing_entry(saved, path, name):
    with h5py.File(path, "a") as file:
        del file[f"optimizer/vars/{name}"]
    damaged = name in ("kind", "format_version", "built")
    expect, kind = (
        (pytest.raises, ValueError) if damaged else (pytest.warns, UsageWarning)
    )
    with expect(kind, match=f"`{name}`.* is absent"):
        train(compiled(), 1).load_weights(path)


def test_newer_format(saved, path):
    with h5py.File(path, "a") as file:
        file["optimizer/vars/format_version"][()] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="Upgrade tf_optim_extras"):
        compiled().load_weights(path)


class Other(Summing):
    _kind = "Other"


@pytest.mark.slow
@pytest.mark.parametrize("make", [Other, keras.optimizers.Adam, None])
def test_file_of_another_optimizer_warns_and_loads_the_weights(path, make):
    source = train(compiled(make())) if make else small_model(seed=3)
    source.save_weights(path)
    model = train(compiled(), 1)
    before = state(model.optimizer)
    with pytest.warns(UsageWarning, match="holds no Summing state"):
        model.load_weights(path)
    np.testing.assert_equal(flat_weights(model), flat_weights(source))
    np.testing.assert_equal(state(model.optimizer), before)


def test_a_saved_model_can_hold_an_optimizer_with_newer_state(tmp_path):
    holder = tf.Module()
    holder.optimizer = train(compiled(toe.LBFGS())).optimizer
    holder.scale = tf.Variable(3.0)
    tf.saved_model.save(holder, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.scale.numpy() == 3
