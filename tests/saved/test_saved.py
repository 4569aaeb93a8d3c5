"""Files from each released format open whole, and damaged ones never pass silently."""

import json
import pathlib
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe
from tests.contract.table import OPTIMIZERS, compiled, each
from tests.helpers import small_model
from tests.saved.make import train

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.parametrize("folder", [pathlib.Path(__file__).parent / "format_1"]),
]


def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


@each(OPTIMIZERS)
def test_training_continues_to_the_recorded_weights(folder, entry):
    from_file = keras.models.load_model(folder / f"{entry.name}.keras")
    restored = compiled(entry, seed=9)
    state = tf.train.Checkpoint(weights=restored.weights, optimizer=restored.optimizer)
    status = state.read(str(folder / entry.name))
    for model in (from_file, restored):
        expected = recorded(folder)["weights"][entry.name]
        np.testing.assert_allclose(train(model), expected, atol=1e-9)
    status.assert_existing_objects_matched().expect_partial()


def test_configs_give_the_recorded_rates(folder):
    saved = recorded(folder)
    for config, rates in zip(saved["configs"], saved["rates"], strict=True):
        made = keras.saving.deserialize_keras_object(config)
        schedule = made.schedule if isinstance(made, toe.ReduceOnPlateau) else made
        np.testing.assert_allclose([schedule(s) for s in range(15)], rates, rtol=1e-12)


@each(OPTIMIZERS)
def test_a_truncated_file_is_an_error(folder, entry, tmp_path):
    whole = (folder / f"{entry.name}.keras").read_bytes()
    (tmp_path / "cut.keras").write_bytes(whole[: len(whole) // 2])
    with pytest.raises((ValueError, zipfile.BadZipFile), match="zip"):
        keras.models.load_model(tmp_path / "cut.keras")


@each(OPTIMIZERS)
def test_state_for_other_variables_is_an_error(folder, entry):
    model = compiled(entry)
    model.load_weights(folder / f"{entry.name}.keras")
    others = small_model(width=4).trainable_variables
    with pytest.raises(ValueError, match="does not fit"):
        model.optimizer.build(others)
    optimizer = entry.make()
    optimizer.build(others)
    with pytest.raises(ValueError, match="shape"):
        tf.train.Checkpoint(optimizer=optimizer).read(str(folder / entry.name))
