import json
import pickle

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_optim_extras as toe
from tests.helpers import small_model
from tests.rates.scheduling import Probe, ramp


@pytest.mark.slow
@given(
    st.lists(st.integers(0, 6).map(lambda i: 0.1 * i), min_size=8, max_size=25),
    st.fixed_dictionaries(
        {
            "factor": st.sampled_from([0.1, 0.7]),
            "patience": st.integers(0, 3),
            "min_delta": st.sampled_from([0, 1e-4, 0.1]),
            "mode": st.sampled_from(["auto", "min", "max"]),
            "cooldown": st.integers(0, 3),
            "min_lr": st.sampled_from([0, 0.01, 0.3]),
        }
    ),
)
def test_same_cuts_as_keras(metrics, settings):
    model = small_model()
    model.compile(keras.optimizers.SGD(0.3), "mse")
    stock = keras.callbacks.ReduceLROnPlateau(**settings)
    stock.set_model(model)
    stock.on_train_begin()
    ours = Probe(toe.ReduceOnPlateau(**settings), rate=0.3).optimizer
    for epoch, metric in enumerate(metrics):
        stock.on_epoch_end(epoch, {"val_loss": metric})
        ours.update(metric)
        assert ours.get_lr() == float(model.optimizer.learning_rate.numpy())


@pytest.mark.parametrize("direction", ["min", "max"])
def test_nan_is_no_improvement_and_never_the_best(direction):
    probe = Probe(toe.ReduceOnPlateau(0.5, patience=1, mode=direction), rate=1.0)
    better = -1.0 if direction == "min" else 1.0
    rates = []
    for metric in [np.nan, 0.0, better, np.nan, 2 * better]:
        probe.optimizer.update(metric)
        rates += probe.rates(1)
    assert rates == [0.5, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    "rule",
    [
        toe.ReduceOnPlateau(0.5, 2, 0.1, "max", 3, 1e-3),
        toe.ReduceOnPlateau(schedule=toe.LinearWarmup(ramp(), 3)),
        toe.WarmupReduceOnPlateau(0.1, 5, 0.01, factor=0.3, cooldown=2),
    ],
)
def test_round_trips(rule):
    text = json.dumps(keras.saving.serialize_keras_object(rule))
    loaded = keras.saving.deserialize_keras_object(json.loads(text))
    for copy in (loaded, pickle.loads(pickle.dumps(rule))):
        assert type(copy) is type(rule)
        assert vars(copy) | {"schedule": None} == vars(rule) | {"schedule": None}
        assert Probe(copy).rates(6) == Probe(rule).rates(6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("factor", 1.0),
        ("factor", 0.0),
        ("patience", -1),
        ("min_delta", -1.0),
        ("mode", "down"),
        ("cooldown", 0.5),
        ("min_lr", -1.0),
        ("schedule", 0.1),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}={value!r}"):
        toe.ReduceOnPlateau(**{name: value})


def test_bad_warmup():
    with pytest.raises(ValueError, match="two schedules at once"):
        toe.WarmupReduceOnPlateau(0.1, 5, schedule=ramp())
    with pytest.raises(ValueError, match="warmup_steps=-5"):
        toe.WarmupReduceOnPlateau(0.1, -5)


@pytest.mark.parametrize("scale", [1e-9, 1e6])
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_relative_threshold_suits_any_scale(scale, mode, sign):
    rule = toe.ReduceOnPlateau(0.5, 1, 0.1, mode, threshold_mode="rel")
    optimizer, rates = Probe(rule, rate=1.0).optimizer, []
    for metric in [1, 0.89, 0.81, 0.8, 0.73]:
        optimizer.update(sign * scale * metric)
        rates.append(optimizer.get_lr())
    assert rates == [1, 1, 0.5, 0.5, 0.25]
