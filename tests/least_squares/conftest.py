import pytest

from tf_optim_extras.full_batch.runners.levenberg_marquardt import planning, runner


@pytest.fixture
def on_device(monkeypatch):
    """Keeps the whole iteration in TensorFlow ops, as on a GPU."""
    monkeypatch.setattr(runner, "runs_on_host", lambda *_: False)


@pytest.fixture
def small_parts(monkeypatch):
    """Makes even a small Jacobian too large to hold."""
    monkeypatch.setattr(planning, "WHOLE_BYTES", 0)
    monkeypatch.setattr(planning, "PART_BYTES", 8000)
