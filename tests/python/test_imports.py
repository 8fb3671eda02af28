"""The PyTorch layer's imports point one way, also those inside functions or for type checkers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import seqfuse.torch

PACKAGE = Path(seqfuse.torch.__file__).parent
# Each may import from those before it. The files beside the folders come first of all.
FOLDERS = ["frozen", "dispatch", "functional", "guard", "stored", "modules", "convert"]
FRONT = "seqfuse.torch"
FILES = {
    ".".join((FRONT, *file.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): file
    for file in PACKAGE.rglob("*.py")
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


IMPORTS = {name: FILES.keys() & set(imports_of(file)) for name, file in FILES.items()}


def height_of(name):
    if name == FRONT:
        return len(FOLDERS)
    part = name.split(".")[2]
    return FOLDERS.index(part) if (PACKAGE / part).is_dir() else -1


def test_no_import_leads_back_to_its_file():
    order = list(TopologicalSorter(IMPORTS).static_order())  # It raises, and names the circle.
    assert order.index(f"{FRONT}._internals") < order.index(FRONT)


def test_no_folder_imports_from_one_above_it():
    upward = [
        f"{name} imports {imported}"
        for name in IMPORTS
        for imported in IMPORTS[name]
        if height_of(imported) > height_of(name)
    ]
    assert not upward
