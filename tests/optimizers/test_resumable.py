import pickle

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import flat_weights, small_data, small_model
from tf_optim_extras._checks import UsageWarning
from tf_optim_extras.optimizers.resumable import FORMAT_VERSION, ResumableOptimizer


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
    with pytest.raises(ValueError, match=r"`sum_0`.*\(3, 5\).*\(3, 4\)"):
        optimizer.load_own_variables(store)
    np.testing.assert_equal(state(optimizer), before)


def test_misfit_at_build_fails_until_fitting_state_is_loaded(saved):
    model = compiled(pickle.loads(pickle.dumps(saved.optimizer)), width=4)
    before = flat_weights(model)
    for _ in range(2):
        with pytest.raises(ValueError, match="Summing state does not fit"):
            train(model)
    np.testing.assert_equal(flat_weights(model), before)

    other, store = train(compiled(width=4)), {}
    other.optimizer.save_own_variables(store)
    model.optimizer.load_own_variables(store)
    model.set_weights(other.get_weights())
    np.testing.assert_equal(flat_weights(train(model)), flat_weights(train(other)))


def test_truncated_file(saved, path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(OSError, match="truncated"):
        compiled().load_weights(path)


@pytest.mark.parametrize("name", ["kind", "format_version", "built", "tag", "sum_3"])
def test_missing_entry(saved, path, name):
    with h5py.File(path, "a") as file:
        del file[f"optimizer/vars/{name}"]
    with pytest.raises(ValueError, match=f"`{name}`.* is absent"):
        train(compiled(), 1).load_weights(path)


def test_newer_format(saved, path):
    with h5py.File(path, "a") as file:
        file["optimizer/vars/format_version"][()] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="Upgrade tf_optim_extras"):
        compiled().load_weights(path)


class Other(Summing):
    _kind = "Other"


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
