"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import stillsame

SOURCE = Path(stillsame.__file__).parent
# Each imports only from those before it.
ORDER = [
    "errors", "wording", "portable", "worker", "core", "report", "backends", "comparison",
    "generation", "randomness", "weights", "stages", "traces", "checks", "targets", "api", "cli",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
    if path.stem != "__main__" and path != SOURCE / "__init__.py"
}


def imported_by(module, *, in_functions):
    path = MODULES[module]
    package = path.relative_to(SOURCE).parent.parts
    tree = ast.parse(path.read_text())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    inner = (node for function in functions for node in ast.walk(function)) if in_functions else ()
    for node in (*tree.body, *inner):
        if isinstance(node, ast.ImportFrom):
            parts = (node.module or "").split(".")
            if node.level or parts[0] == "stillsame":
                base = [*package[: len(package) + 1 - node.level], *parts] if node.level else parts[1:]
                for alias in node.names:
                    options = (".".join(filter(None, [*base, last])) for last in (alias.name, ""))
                    yield from [name for name in options if name in MODULES and name != module][:1]


def test_each_folder_imports_only_from_those_before_it():
    def rank(module):
        return ORDER.index(module.partition(".")[0])

    imports = [(module, other) for module in MODULES for other in imported_by(module, in_functions=True)]
    assert len(imports) > len(MODULES)
    assert [(module, other) for module, other in imports if rank(other) > rank(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module, in_functions=False)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)
