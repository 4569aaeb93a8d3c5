"""A file of `save_state` never loads wrong values, and stays where and as it was."""

import collections
import pathlib
import stat

import numpy as np
import pytest
import tensorflow as tf

import tf_optim_extras as toe


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run.weights.h5"


def as_module(**variables):
    module = tf.Module()
    for name, variable in variables.items():
        setattr(module, name, variable)
    return module


def as_named_tuple(**variables):
    return collections.namedtuple("Unknowns", variables)(**variables)


@pytest.mark.parametrize("nest", [dict, as_module, as_named_tuple])
def test_values_follow_their_keys_and_a_renamed_key_is_refused(nest, path):
    toe.save_state(path, [nest(height=tf.Variable(1.0), rate=tf.Variable(2.0))])
    a, b = tf.Variable(0.0), tf.Variable(0.0)
    with pytest.raises(ValueError, match=r"'height'.*'scale'"):
        toe.load_state(path, nest(scale=a, rate=b))
    assert a.numpy() == b.numpy() == 0
    toe.load_state(path, nest(rate=b, height=a))
    assert (a.numpy(), b.numpy()) == (1, 2)


def test_named_variables_in_another_order_get_their_own_values(path):
    toe.save_state(path, [tf.Variable(1.0, name="a"), tf.Variable(2.0, name="b")])
    swapped = [tf.Variable(0.0, name=name) for name in "ba"]
    toe.load_state(path, swapped)
    assert [v.numpy() for v in swapped] == [2, 1]


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e40, "float32"), (1e-50, "float32"), (2**40, "int32")]
)
def test_values_beyond_the_dtype_are_refused(value, dtype, path):
    toe.save_state(path, tf.Variable(np.array(value)))
    target = tf.Variable(np.ones((), dtype))
    with pytest.raises(ValueError, match=f"range of {dtype}"):
        toe.load_state(path, target)
    assert target.numpy() == 1


def test_no_damage_loads_other_values(path):
    def state(x, optimizer):
        return [x.numpy(), *(v.numpy() for v in optimizer.variables)]

    x, optimizer = tf.Variable(np.linspace(1, 2, 64)), toe.IRpropMinus()
    optimizer.apply([x * 1], [x])
    toe.save_state(path, x, optimizer)
    content, saved, refused = path.read_bytes(), state(x, optimizer), 0
    for start in range(0, len(content), 128):
        path.write_bytes(content[:start] + bytes(128) + content[start + 128 :])
        try:
            toe.load_state(path, x, optimizer)
        except ValueError:
            refused += 1
        np.testing.assert_equal(state(x, optimizer), saved)
    assert refused > 8


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_a_url_is_refused_and_makes_no_folder(kind, path):
    with pytest.raises(ValueError, match="URL"):
        toe.save_state(kind("ram://folder/run.weights.h5"), tf.Variable(1.0))
    assert not list(path.parent.iterdir())


def test_a_tilde_is_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    toe.save_state(f"~/{path.name}", tf.Variable(1.0))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("access", [0o600, 0o660], ids=oct)
def test_saving_again_keeps_who_may_read(access, path):
    toe.save_state(path, tf.Variable(1.0))
    path.chmod(access)
    toe.save_state(path, tf.Variable(2.0))
    assert stat.S_IMODE(path.stat().st_mode) == access
