"""Checks a traced graph against the GPU kernels that TensorFlow's build lists."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

#: Shapes, sizes and flags have fewer entries than this, and tests' weights more.
FEW = 16


def _gpu_kernels(node):
    """Return the GPU's own kernels for a node, or else those for any device."""
    fitting = [
        kernel
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
        if all(
            node.attr[c.name].type in c.allowed_values.list.type
            for c in kernel.constraint
        )
    ]
    by_device = ([k for k in fitting if k.device_type == d] for d in ("GPU", "DEFAULT"))
    return next(filter(None, by_device), [])


def _by_name(node, arguments, tensors):
    """Yield each of a node's input or output tensors with its argument's name."""
    tensors = iter(tensors)
    for argument in arguments:
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        yield from ((argument.name, next(tensors)) for _ in range(count))


def _operations(graph):
    """Yield the ops of a graph, and of its loops, branches and calls."""
    yield from graph.get_operations()
    for function in graph.as_graph_def(add_shapes=True).library.function:
        with graph.as_default():
            inner = function_def_to_graph(function)
        yield from inner.get_operations()


def _kept_on_the_host(graph):
    """Return the large tensors that GPU kernels take or leave in host memory."""
    found = set()
    for op in _operations(graph):
        if op.outputs and not any(tensor.consumers() for tensor in op.outputs):
            continue  # TensorFlow prunes it.
        node = op.node_def
        on_host = {name for k in _gpu_kernels(node)[:1] for name in k.host_memory_arg}
        sides = (op.op_def.input_arg, op.inputs), (op.op_def.output_arg, op.outputs)
        found |= {
            (op.type, name)
            for side in sides
            for name, tensor in _by_name(node, *side)
            if name in on_host and (tensor.shape.num_elements() or 0) >= FEW
        }
    return found


def _is_error_text(node):
    """An assertion's message lives on the host, and is read only on failure."""
    return node.op == "Const" and node.attr["dtype"].type == tf.string.as_datatype_enum


def assert_runs_on_a_gpu(traced):
    """Require GPU kernels, no Python, and no vector on the host. Return the ops."""
    if not tf.test.is_built_with_cuda():
        pytest.skip("This build of TensorFlow lists no GPU kernels.")
    graph = traced.graph.as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    unfit = {
        (node.op, *(tf.as_dtype(a.type).name for a in node.attr.values() if a.type))
        for node in nodes
        if "PyFunc" in node.op or not (_gpu_kernels(node) or _is_error_text(node))
    }
    assert not unfit, unfit
    assert not (on_host := _kept_on_the_host(traced.graph)), on_host
    return {node.op for node in nodes}
