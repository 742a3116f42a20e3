"""The stub, which mypy and editors read, against the compiled module."""

import ast
import re
from pathlib import Path

import pft3a_fast
from pft3a_fast.backend import native

STUB = ast.parse(Path(pft3a_fast.__file__).with_name("_native.pyi").read_text()).body
MEMBERS = {name: value for name, value in vars(native).items() if not name.startswith("__")}


def test_stub_lists_all_constants():
    declared = {node.target.id for node in STUB if isinstance(node, ast.AnnAssign)}
    assert declared == {name for name, value in MEMBERS.items() if not callable(value)}


def test_stub_matches_function_signatures():
    """pybind11 writes a signature into the docstring's first line, with `arg0` for an argument without a name."""
    functions = [node for node in STUB if isinstance(node, ast.FunctionDef)]
    declared = {function.name: [argument.arg for argument in function.args.args] for function in functions}
    compiled = {
        name: re.findall(r"(\w+): ", value.__doc__.partition("\n")[0])
        for name, value in MEMBERS.items()
        if callable(value)
    }
    absent = set() if native.build_facts()["cuda"] else {"create_stream", "cuda_use_clusters"}
    assert {name: names for name, names in declared.items() if name not in absent} == compiled
