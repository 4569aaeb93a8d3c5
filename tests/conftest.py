import gc
import importlib
import os
import pathlib
import random
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ["DDE_BACKEND"] = "tensorflow"

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf

# Logical devices can only be set before TensorFlow starts.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0],
    [tf.config.LogicalDeviceConfiguration()] * 2,
)
tf.config.experimental.enable_tensor_float_32_execution(False)
tf.random.set_seed(0)

# Tests press Ctrl-C, which a shell's background job ignores by default.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_keras_settings():
    # Keras draws its seeds from these. Seeding TensorFlow anew in each test
    # would make it optimise every cached graph again.
    random.seed(0)
    np.random.seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=True)
def _collected_garbage():
    # Keras leaves its `tf.data` iterators in cycles, and deleting one can wait for as
    # long as it has lived, up to a minute. Freezing the rest keeps collections quick.
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


@pytest.fixture
def dde(float64):
    """DeepXDE, in float64."""
    module = importlib.import_module("deepxde")
    module.config.set_default_float("float64")
    return module


@pytest.fixture(params=["eager", "graph", "xla"])
def mode(request):
    return request.param


@pytest.fixture(
    params=[False, pytest.param(True, marks=[pytest.mark.study, pytest.mark.slow])],
    ids=["sample", "study"],
)
def whole(request):
    """Whether to run all of a study, or only a seeded sample of it."""
    return request.param


@pytest.fixture(scope="session")
def strategy():
    """Two replicas. TensorFlow copes with only one such object per process."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports an example by name. Files that it writes land in `tmp_path`."""
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module
