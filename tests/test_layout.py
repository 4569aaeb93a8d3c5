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
    *(
        "_types",
        "_checks",
        "_internals",
        "devices",
        "operations",
        "tensors",
        "variables",
    ),
    *("wrappers", "casts", "data", "plots", "result", "saving", "problem", "solver"),
    *("quasi_newton", "gauss_newton", "rprop", "drivers", "tfp", "fitting", "curves"),
    *("curve_fits", "rates", "integrations", "__init__"),
]
METHODS = {"quasi_newton", "gauss_newton", "rprop", "tfp"}
#: The places where TensorFlow's and Keras's private attributes may be used.
NON_PUBLIC = {"_internals", "rates.inner", "integrations.deepxde.training"}


def folder(module):
    return module.partition(".")[0]


def rank(module):
    return ORDER.index(folder(module))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths = (alias.name.partition(".") for alias in node.names)
            yield from (rest for top, _, rest in paths if top == ROOT.name and rest)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(ROOT.name):
            source = node.module.removeprefix(ROOT.name)
            for alias in node.names:
                whole = f"{source}.{alias.name}"[1:]
                yield whole if whole in TREES else source[1:]


def test_every_spelling_of_an_import_is_seen():
    source = """
import numpy
import tf_optim_extras.tensors
from tf_optim_extras import data
from tf_optim_extras.solver import minimum
def late():
    from tf_optim_extras.result import Result
"""
    found = set(imports(ast.parse(source)))
    assert found == {"tensors", "data", "solver.minimum", "result"}


def test_imports_point_one_way():
    graph = {module: set(imports(tree)) for module, tree in TREES.items()}
    backwards = [(a, b) for a in graph for b in graph[a] if rank(b) > rank(a)]
    assert not backwards
    graphlib.TopologicalSorter(graph).prepare()  # A circle is an error.


def test_methods_do_not_know_each_other_and_the_drivers_know_only_their_defaults():
    pairs = {(a, b) for a, tree in TREES.items() for b in imports(tree)}
    assert {
        (a, b)
        for a, b in pairs
        if folder(a) in {*METHODS, "drivers"} and folder(b) in METHODS - {folder(a)}
    } == {
        ("drivers.options", "quasi_newton.methods"),
        ("drivers.functions", "gauss_newton.optimizer"),
    }


def test_one_module_compiles():
    compilers = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node) == "tf.function"
    }
    # The adapter puts back a function of DeepXDE's own.
    assert compilers == {"problem.programs", "integrations.deepxde.training"}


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
            and ast.unparse(node.value) not in ("self", "cls", "super()")
        ]
    assert not trespasses
