import matplotlib.image
import numpy as np
import pytest


@pytest.mark.slow
def test_both_tasks_are_learned_and_the_cycle_spans_the_unfreezing(example):
    main = example("one_cycle_fine_tuning").main
    first, frozen, unfrozen = main(["--epochs", "10", "--output", "plot.png"]).values()

    assert min(first["val_accuracy"][-1], unfrozen["val_accuracy"][-1]) > 0.95
    assert unfrozen["val_loss"][-1] < frozen["val_loss"][-1] / 2
    # The two cycles differ in length by at most one batch per epoch.
    momenta = frozen["momentum"] + unfrozen["momentum"]
    np.testing.assert_allclose(momenta, first["momentum"], atol=0.002)
    assert matplotlib.image.imread("plot.png").std() > 0
