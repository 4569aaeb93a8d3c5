import matplotlib.image
import pytest


@pytest.mark.slow
def test_cyclical_rate_beats_the_default_and_the_plot_is_saved(example, capsys):
    main = example("range_test_to_cyclical").main
    scores = main(["--epochs", "6", "--output", "plot.png"])

    assert scores["cyclical"]["accuracy"] > 0.93
    assert scores["cyclical"]["loss"] < scores["constant, default"]["loss"] / 3
    assert "constant, suggested" in capsys.readouterr().out
    assert matplotlib.image.imread("plot.png").std() > 0
