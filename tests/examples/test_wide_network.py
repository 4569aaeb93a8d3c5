import numpy as np
import pytest

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def test_a_short_run_trains_both_and_plots_them(example, tmp_path):
    options = ["--seconds", "1", "--rows", "3000", "--width", "12"]
    errors = example("wide_network").main(options)
    assert len(errors) == 2
    np.testing.assert_array_less([*errors.values()], 0.3)
    assert (tmp_path / "wide_network.png").stat().st_size > 10_000
