import numpy as np
import pytest
import scipy.integrate

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def test_a_short_run_approaches_the_reference(example, tmp_path, monkeypatch):
    allen_cahn = example("allen_cahn_pinn")
    reference = allen_cahn.reference
    monkeypatch.setattr(allen_cahn, "reference", lambda *grid: reference(*grid, 192))
    error = allen_cahn.main(["--iterations", "80", "--depth", "3"])
    assert error < 1e-2
    assert (tmp_path / "allen_cahn.png").stat().st_size > 10_000


def test_the_reference_agrees_with_finite_differences(example):
    allen_cahn = example("allen_cahn_pinn")
    x, h = np.linspace(-1, 1, 1001, retstep=True)

    def rate(_, u):
        u_xx = np.diff(u, 2, prepend=-1, append=-1) / h**2
        return allen_cahn.DIFFUSION * u_xx + 5 * (u - u**3)

    inner = x[1:-1]
    start = inner**2 * np.cos(np.pi * inner)
    expected = scipy.integrate.solve_ivp(rate, (0, 1), start, rtol=1e-8).y[:, -1]
    found = allen_cahn.reference(inner, [0.0, 1.0], 256)
    np.testing.assert_allclose(found, [start, expected], atol=1e-3)
