import numpy as np
import pytest


@pytest.mark.slow
def test_warms_up_cuts_and_resumes_exactly(example, capsys):
    history, difference = example("warmup_plateau_resume").main(["--epochs", "12"])

    # An epoch is 43 updates, and the warm-up 100.
    rates = np.array(history["learning_rate"])
    np.testing.assert_allclose(rates[:3], [0.03 * 0.43, 0.03 * 0.86, 0.03], rtol=1e-6)
    assert set(rates[3:] / rates[2:-1]) == {1, 0.5}
    assert history["val_accuracy"][-1] > 0.95
    assert difference == 0
    assert "loaded again" in capsys.readouterr().out
