"""Transcripts: every op that the user's function runs in one eager call.

Recording a graph costs about ten times as much for each op as running a small one. A
graph with no branch, loop, state or inner function does nothing that a transcript
misses. So while the transcript stays the same, in its ops, its constants and its
variables, such a graph is still current.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim_extras._internals import (
    running_custom_gradient,
    shape_of,
    tensor_id,
    watching_ops,
)
from tf_optim_extras._types import Nest, Variable
from tf_optim_extras.problem.arguments import Arguments
from tf_optim_extras.problem.graphs import Op
from tf_optim_extras.problem.objective import Objective
from tf_optim_extras.variables import backing


class Transcript(NamedTuple):
    """Two with equal `steps` and `result` differ at most in their fed arguments."""

    #: Each op's type and attributes, and where its inputs came from.
    steps: list[tuple[Hashable, ...]]
    result: Nest  # Where the parts of the function's result came from.
    ops: list[Op]  # As a graph would have them, with their shapes in this call.

    def matches(self, other: "Transcript") -> bool:
        """Whether the same graph stands for both."""
        return self.steps == other.steps and self.result == other.result


def take(objective: Objective, arguments: Arguments) -> Transcript:
    """Call the user's function at the present weights."""
    # New tensors, since the function may also hold one of its arguments by itself.
    fed = [tf.raw_ops.Identity(input=tensor) for tensor in arguments.tensors]
    places: dict[int, Hashable] = {tensor_id(t): i for i, t in enumerate(fed)}
    steps: list[tuple[Hashable, ...]] = []
    ops = [Op("Placeholder", [], [*map(shape_of, fed)])]

    def source(value: Nest) -> Hashable:
        if isinstance(value, tf.Tensor):
            if (key := tensor_id(value)) in places:
                return places[key]
            if value.dtype == tf.resource:
                return "variable", key
        elif isinstance(value, Variable):
            return "variable", tensor_id(backing(value).handle)
        array = np.asarray(value)
        ops.append(Op("Const", [], [array.shape]))
        data = repr(array.tolist()) if array.dtype == object else array.tobytes()
        return array.dtype, array.shape, data

    def note(
        kind: str, inputs: list[tf.Tensor], attributes: Nest, outputs: list[tf.Tensor]
    ) -> None:
        if kind == "Identity":  # All that an eager call shows of a custom gradient.
            attributes = attributes, running_custom_gradient()
        steps.append((kind, attributes, *map(source, inputs)))
        ops.append(Op(kind, [*map(shape_of, inputs)], [*map(shape_of, outputs)]))
        for port, output in enumerate(outputs):
            places[tensor_id(output)] = len(steps), port

    with watching_ops(note):
        result = objective.loss_fn(*arguments.packed(fed))
    return Transcript(steps, tf.nest.map_structure(source, result), ops)
