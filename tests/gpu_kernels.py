"""Checks a traced graph against the GPU kernels that TensorFlow's build lists."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels


def _has_gpu_kernel(node):
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(
            node.attr[c.name].type in c.allowed_values.list.type
            for c in kernel.constraint
        )
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def _is_error_text(node):
    """An assertion's message lives on the host, and is read only on failure."""
    return node.op == "Const" and node.attr["dtype"].type == tf.string.as_datatype_enum


def assert_runs_on_a_gpu(traced):
    """Require a GPU kernel for each op, and no call into Python. Return the ops."""
    if not tf.test.is_built_with_cuda():
        pytest.skip("This build of TensorFlow lists no GPU kernels.")
    graph = traced.graph.as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    unfit = {
        (node.op, *(tf.as_dtype(a.type).name for a in node.attr.values() if a.type))
        for node in nodes
        if "PyFunc" in node.op or not (_has_gpu_kernel(node) or _is_error_text(node))
    }
    assert not unfit, unfit
    return {node.op for node in nodes}
