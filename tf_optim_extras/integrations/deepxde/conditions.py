"""DeepXDE's conditions, with what they compute in NumPy turned into data.

A condition takes its values and normals from the points in NumPy, so a trace of it
holds them as constants. Fed instead, they let one trace serve new points, and show
`least_squares` that each error depends on one row. The condition's own `error` still
does the rest.
"""

import copy
from collections.abc import Iterator

import deepxde as dde
import numpy as np
import tensorflow as tf

from tf_optim_extras import _internals
from tf_optim_extras._types import Nest
from tf_optim_extras.problem import programs

#: For each condition, the values of some of its attributes on its points.
Known = list[dict[str, tf.Tensor]]
_WITH_VALUES = dde.icbc.DirichletBC, dde.icbc.NeumannBC, dde.icbc.IC


def ranges(data: dde.data.PDE) -> Iterator[slice]:
    """Yield the rows of each condition in the training points."""
    ends = np.cumsum([0, *data.num_bcs]).tolist()
    return map(slice, ends, ends[1:])


def known_values(data: dde.data.PDE) -> Known:
    """Evaluate what each condition needs, unless that depends on an unknown."""
    known: Known = []
    for bc, rows in zip(data.bcs, ranges(data), strict=True):
        known.append({})
        if isinstance(getattr(bc, "values", None), tf.Tensor):
            known[-1]["values"] = bc.values
        names = ["func"] * (type(bc) in _WITH_VALUES)
        names += ["boundary_normal"] * (
            type(bc) in (dde.icbc.NeumannBC, dde.icbc.RobinBC)
        )
        for name in names:
            with tf.GradientTape() as tape:
                values = getattr(bc, name)(data.train_x, rows.start, rows.stop, None)
            if not tape.watched_variables():
                known[-1][name] = tf.convert_to_tensor(values)
    return known


class Fed:
    """Stands in for a condition.

    Args:
        bc: the condition.
        known: its entry of `Known`.
        takes_tensors: whether it can do without its points as a NumPy array.
    """

    def __init__(
        self, bc: Nest, known: dict[str, tf.Tensor], takes_tensors: bool
    ) -> None:
        self._bc, self._takes_tensors = copy.copy(bc), takes_tensors
        for name, values in known.items():
            given = values if name == "values" else lambda *_, values=values: values
            setattr(self._bc, name, given)

    def error(self, points: np.ndarray, inputs: tf.Tensor, *rest: Nest) -> tf.Tensor:
        """Return the condition's error."""
        return self._bc.error(inputs if self._takes_tensors else points, inputs, *rest)


def take_tensors(model: dde.Model) -> list[bool]:
    """Return which conditions give their errors from a tensor of their points."""
    data = model.data

    def takes(bc: Nest, rows: slice, known: dict[str, tf.Tensor]) -> bool:
        def error(inputs: tf.Tensor) -> tf.Tensor:
            outputs = model.net(inputs, training=True)
            fed = Fed(bc, known, takes_tensors=True)
            return fed.error(inputs, inputs, outputs, 0, inputs.shape[0])

        try:
            with _internals.function_graph().as_default(), programs.own_scope():
                error(tf.identity(data.train_x[rows]))
        except Exception:  # Its own errors come again, with the array.
            return False
        finally:
            dde.grad.clear()
        return True

    return list(map(takes, data.bcs, ranges(data), known_values(data)))
