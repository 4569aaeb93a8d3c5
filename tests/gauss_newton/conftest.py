import pytest

from tf_optim_extras.gauss_newton import algebra, planning


@pytest.fixture
def on_device(monkeypatch):
    """Keeps the matrices in TensorFlow, as on a GPU."""
    monkeypatch.setattr(algebra, "algebra_for", lambda _: algebra.TensorFlowAlgebra())


@pytest.fixture
def small_parts(monkeypatch):
    """Makes even a small Jacobian too large to hold."""
    monkeypatch.setattr(planning, "WHOLE_BYTES", 0)
    monkeypatch.setattr(planning, "PART_BYTES", 8000)
