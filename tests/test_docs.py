"""The code in the README, the manual and the docstrings runs."""

import doctest
import pathlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda p: p.name)
def test_a_pages_code_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        if "import gpflow" in block:
            pytest.importorskip("gpflow")
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_each_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert not [name for name in toe.__all__ if f"`{name}`" not in text]


@pytest.mark.parametrize("name", toe.__all__)
def test_each_public_name_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "np": np, "tf": tf, "toe": toe}
    tests = doctest.DocTestFinder().find(getattr(toe, name), name, False, names)
    assert any(test.examples for test in tests if test.name == name)
    runner = doctest.DocTestRunner(verbose=False)
    assert not sum(runner.run(test).failed for test in tests)
