"""Imports point down."""

import ast
import graphlib
import subprocess
import sys

from tests.support import ROOT

PACKAGE = ROOT / "detvis"
# From the top. Each may import those after it.
FLOORS = """__main__ __init__ cli commands launch runtime tasks report training nn sources images
    config settings system errors urls stock install_missing""".split()  # noqa: SIM905
TASKS = ("detection", "translation", "classification")


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """What each module imports, inside functions and for type checks too."""
    files = {module_of(file): file for file in PACKAGE.rglob("*.py")}
    found = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                found[module] |= {name if name in files else node.module for name in names}
    return found


def is_allowed(module, imported):
    ours, theirs = ([*name.split("."), "__init__", ""] for name in (module, imported))
    if theirs[0] == "determined":
        return ours[1] in ("runtime", "launch")
    if theirs[0] != "detvis":
        return theirs[0] not in ("data", "model_def")
    if ours[1] == "stock" or (ours[1] == "tasks" and theirs[2] in TASKS and ours[2] != theirs[2]):
        return False
    return FLOORS.index(ours[1]) <= FLOORS.index(theirs[1])


def test_no_module_imports_one_above_it():
    pairs = [(module, name) for module, names in imports().items() for name in names]

    assert len(pairs) > 1000
    assert [pair for pair in pairs if not is_allowed(*pair)] == []


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())

    assert order.index("detvis.runtime.board") < order.index("detvis.runtime.trial")


def test_help_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "detvis", "--help"]

    result = subprocess.run(command, capture_output=True, text=True, check=True)

    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "click" in modules
    assert not {"torch", "numpy", "determined", "pydantic"} & modules
