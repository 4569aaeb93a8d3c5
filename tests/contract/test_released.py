import pathlib

from tests.contract.surface import surface


def test_released_names_arguments_and_defaults_are_all_there():
    released = pathlib.Path(__file__).with_name("released.txt").read_text().splitlines()
    assert not set(released) - set(surface())
