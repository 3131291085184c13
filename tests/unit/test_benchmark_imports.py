"""Benchmarks run rarely, so these tests notice when something that they import was renamed."""

import ast
import importlib
import inspect
import sys

import pytest

from tests.support.command import CHECKOUT

BENCHMARKS = sorted(CHECKOUT.glob("benchmarks/*.py"))
ON_HOST = {
    path.stem: ast.parse(path.read_text()) for path in CHECKOUT.glob("benchmarks/on_host/*.py")
}


def defined_in(script):
    nodes = list(ast.walk(ON_HOST[script]))
    definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    names = {node.name for node in nodes if isinstance(node, definition)}
    return names | {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def missing_names(tree):
    """Run only the imports, since the rest needs a host. Return what they fail to provide."""
    imported, scripts, wanted = {}, set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in ON_HOST:
            wanted |= {(node.module, alias.name) for alias in node.names}
        elif isinstance(node, ast.Import) and node.names[0].name in ON_HOST:
            scripts.add(node.names[0].name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), imported)
    # A host's Python is newer than this one may be, so the standard library is left out.
    modules = {
        name: module
        for name, module in imported.items()
        if inspect.ismodule(module) and module.__name__ not in sys.stdlib_module_names
    }
    used = {
        (node.value.id, node.attr)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    wanted |= {(owner, name) for owner, name in used if owner in scripts}
    missing = {(script, name) for script, name in wanted if name not in defined_in(script)}
    return missing | {
        (m, name) for m, name in used if m in modules and not hasattr(modules[m], name)
    }


@pytest.mark.parametrize("script", sorted(ON_HOST))
def test_a_script_for_the_host_uses_only_names_that_exist(script):
    assert missing_names(ON_HOST[script]) == set()


def test_a_name_that_is_gone_is_noticed():
    source = (
        "import wake; from bare import a; from fleetspec.contract import control; control.B, wake.c"
    )
    assert missing_names(ast.parse(source)) == {("bare", "a"), ("control", "B"), ("wake", "c")}


@pytest.mark.parametrize("name", [path.stem for path in BENCHMARKS])
def test_a_benchmark_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
