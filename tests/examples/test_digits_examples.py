import pytest


@pytest.mark.slow
def test_quickstart(example, tmp_path):
    accuracies = example("quickstart").main(["--passes", "20"])
    assert len(accuracies) == 7
    assert min(accuracies.values()) > 0.9
    assert (tmp_path / "quickstart.png").stat().st_size > 10_000


@pytest.mark.slow
def test_custom_loop(example):
    accuracies = example("custom_loop").main(["--steps", "25"])
    assert len(accuracies) == 5
    assert min(accuracies.values()) > 0.9
