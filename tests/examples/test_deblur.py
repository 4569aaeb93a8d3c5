import matplotlib.image
import pytest


@pytest.mark.slow
def test_bounds_beat_clipping_and_the_pictures_are_saved(example):
    errors = example("deblur").main(["--side", "96"])

    assert errors["bounded"] < 0.9 * errors["clipped afterwards"] < errors["blurred"]
    for name in ("sharp", "blurred", "clipped_afterwards", "bounded"):
        assert matplotlib.image.imread(f"deblurred/{name}.png").shape[:2] == (96, 96)
