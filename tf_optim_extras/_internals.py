"""Every use of TensorFlow or Keras that no public API covers.

`tests/test_internals.py` pins the behaviour of each.
"""

import tensorflow as tf


def in_xla() -> bool:
    """Whether the code being traced will be compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None
