"""The package's structure, read from its source."""

import ast
import collections
import graphlib
import pathlib

import tf_optim_extras as toe

ROOT = pathlib.Path(toe.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in ROOT.rglob("*.py")
}

#: A module may import only from its own entry and those before it.
ORDER = [
    *("_checks", "_internals", "devices", "data"),
    *("numerics", "numerics.quasi_newton", "numerics.least_squares"),
    *("activations", "constraints", "schedules", "plots", "result"),
    *("optimizers", "optimizers.quasi_newton", "optimizers.scheduled", "callbacks"),
    *("full_batch.objectives", "full_batch.tracing", "full_batch.runners"),
    *("full_batch", "tfp", "range_test", "uncertainty", "state", "integrations"),
    *("_moved", "__init__"),
]
#: The places where TensorFlow's and Keras's private attributes may be used.
NON_PUBLIC = {
    "_internals",
    "optimizers.scheduled.inner",
    "integrations.deepxde.training",
}


def rank(module):
    entries = [entry for entry in ORDER if f"{module}.".startswith(f"{entry}.")]
    return ORDER.index(max(entries, key=len))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(ROOT.name):
            source = node.module.removeprefix(ROOT.name)
            for alias in node.names:
                whole = f"{source}.{alias.name}"[1:]
                yield whole if whole in TREES else source[1:]


def test_imports_point_one_way():
    graph = {module: set(imports(tree)) for module, tree in TREES.items()}
    assert sum(map(len, graph.values())) > 200
    backwards = [(a, b) for a in graph for b in graph[a] if rank(b) > rank(a)]
    assert not backwards
    graphlib.TopologicalSorter(graph).prepare()  # A circle is an error.


def test_no_two_classes_share_a_name():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = collections.Counter(
        node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)
    )
    assert not [name for name, count in names.items() if count > 1]


def test_no_module_uses_anothers_private_attributes():
    trespasses = []
    for module in TREES.keys() - NON_PUBLIC:
        nodes = list(ast.walk(TREES[module]))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {"_replace", "_asdict", "_fields", "_make"}  # A named tuple's API.
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {
            node.attr
            for node in attributes
            if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
        trespasses += [
            (module, ast.unparse(node))
            for node in attributes
            if node.attr.startswith("_")
            and not node.attr.endswith("__")
            and node.attr not in own
            and ast.unparse(node.value) not in ("self", "super()")
        ]
    assert not trespasses
