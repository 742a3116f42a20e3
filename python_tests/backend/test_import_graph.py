"""The package's import graph, which includes imports inside functions and under `TYPE_CHECKING`."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import pft3a_fast


def list_ancestors(module):
    """Return "a" and "a.b" for "a.b.c"."""
    parts = module.split(".")
    return {".".join(parts[:length]) for length in range(1, len(parts))}


def find_imports(path, package, modules):
    """Yield the module of each import in the file at `path`. `from a import b` gives "a.b" if that is in `modules`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in modules else base for alias in node.names)


def build_import_graph(directory):
    """Map each module under `directory` to the ones that it imports, and to the packages that those imports run."""
    paths = {
        ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in directory.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        imported = set(find_imports(path, package, paths))
        parent_packages = {ancestor for name in imported for ancestor in list_ancestors(name)}
        # The module's own ancestors have already started to run.
        graph[module] = (imported | (parent_packages - list_ancestors(module))) & (paths.keys() - {module})
    return graph


def find_cycle(graph):
    """Return the modules of one cycle, each of which imports the next, or an empty list."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_package_has_no_import_cycle():
    cycle = find_cycle(build_import_graph(Path(pft3a_fast.__file__).parent))
    assert not cycle, " -> ".join(cycle)


@pytest.mark.parametrize(
    "statement", ["import demo.inner.leaf", "from demo import inner", "from .inner.leaf import value"]
)
def test_import_graph_includes_deferred_imports(tmp_path, statement):
    sources = {
        "__init__.py": "",
        "base.py": f"def load():\n    {statement}",
        "inner/__init__.py": "from demo.base import load",
        "inner/leaf.py": "value = 1",
    }
    for name, source in sources.items():
        path = tmp_path / "demo" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    assert set(find_cycle(build_import_graph(tmp_path / "demo"))) == {"demo.base", "demo.inner"}
