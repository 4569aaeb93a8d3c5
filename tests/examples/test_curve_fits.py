import numpy as np
import pytest
import scipy.optimize
from sklearn.datasets import load_wine

pytestmark = pytest.mark.slow


def test_the_wines_give_what_scipy_does_from_a_good_start(example, tmp_path):
    wine, data = example("wine_curve"), load_wine().data
    popt, pcov = wine.main()
    wanted = scipy.optimize.curve_fit(
        wine.sigmoid, data[:, 6], data[:, 11], [1.5, 3, 1.5, 0.2], ftol=1e-14
    )
    np.testing.assert_allclose(popt, wanted[0], 1e-5)
    np.testing.assert_allclose(pcov, wanted[1], 1e-3)
    assert (tmp_path / "wine.png").stat().st_size > 10_000


def test_the_lifetimes_scatter_by_their_errors(example, tmp_path):
    misses = example("lifetime_image").main(["--side", "40"])
    assert abs(misses.mean()) < 0.1
    assert misses.std() == pytest.approx(1, abs=0.06)
    assert (tmp_path / "lifetimes.png").stat().st_size > 10_000
