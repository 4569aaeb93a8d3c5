import sys

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest

import tf_optim_extras as toe


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_draws_every_step_of_a_keras_schedule():
    ax = toe.plot_schedule(keras.optimizers.schedules.CosineDecay(1.0, 500), 500)
    steps, rates = ax.lines[0].get_data()
    np.testing.assert_array_equal(steps, np.arange(500))
    np.testing.assert_allclose(rates, (1 + np.cos(np.pi * steps / 500)) / 2, atol=1e-6)


def test_draws_chosen_steps_on_given_axes():
    _, ax = plt.subplots()
    assert toe.plot_schedule(toe.LinearWarmup(1.0, 4), range(0, 8, 2), ax) is ax
    toe.plot_schedule(0.3, 2, ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[0, 0.5, 1, 1], [0.3] * 2]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (("cosine", 10), TypeError, "`schedule`"),
        ((0.1, 0), ValueError, "`steps`"),
        ((0.1, []), ValueError, "`steps`"),
        ((0.1, 10**12), ValueError, "range"),
        ((0.1, 10, "ax"), TypeError, "`ax`"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        toe.plot_schedule(*arguments)
    assert not plt.get_fignums()


def test_missing_matplotlib_names_the_extra(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(ImportError, match="`plot` extra"):
            toe.plot_schedule(0.1, 10)
