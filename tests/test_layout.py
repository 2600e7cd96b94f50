"""The shape of the source, beyond the layers that `lint-imports` checks."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in (ROOT / "duckopt", ROOT / "udfs" / "duckopt_udfs")
    for path in folder.rglob("*.py")
}


def imports_of(path):
    """The modules that a file imports, inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in SOURCES else node.module


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imports_of(path)) & SOURCES.keys() for name, path in SOURCES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in SOURCES.values() if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}
