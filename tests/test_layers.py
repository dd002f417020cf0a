"""Imports point one way, as docs/architecture.md says."""

import ast
import re

import pytest

from tests.helpers import ROOT

LAYERS = (
    "errors files outputs units limits launching hardware ranks execution recipe data model weights features "
    "analysis answers methods plan engine run pictures jobs api cli __main__"
)
SOURCES = sorted(path for path in (ROOT / "dinocli").rglob("*.py") if path != ROOT / "dinocli/__init__.py")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer_of(path):
    return path.relative_to(ROOT / "dinocli").parts[0].removesuffix(".py")


def test_a_layer_imports_only_from_those_before_it():
    order = ["__version__", *LAYERS.split()]
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path in SOURCES
        for name in imports_of(path)
        if name.startswith("dinocli.") and order.index(name.split(".")[1]) > order.index(layer_of(path))
    ]
    assert not upward


@pytest.mark.parametrize("layer", ["engine", "run"])
def test_the_engine_and_the_loop_name_no_method(layer):
    for path in (ROOT / "dinocli" / layer).glob("*.py"):
        assert not re.search(r"dinov2|koleo|prototype", path.read_text(encoding="utf-8").lower()), path


def test_only_the_planner_imports_a_method():
    importers = {
        str(path.relative_to(ROOT / "dinocli"))
        for path in SOURCES
        for name in imports_of(path)
        if re.match(r"dinocli\.methods\.(?!base)", name) and layer_of(path) != "methods"
    }
    assert importers == {"plan/planner.py"}
