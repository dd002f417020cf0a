"""Imports point one way, as docs/architecture.md says."""

import ast
import re

from tests.helpers import ROOT

LAYERS = (
    "errors files launching distributed hardware options data model weights "
    "embedding heads evaluation training reports api cli __main__"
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
    order = ["__version__", "DEFAULT_MODEL", *LAYERS.split()]
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path in SOURCES
        for name in imports_of(path)
        if name.startswith("dinocli.") and order.index(name.split(".")[1]) > order.index(layer_of(path))
    ]
    assert not upward


def test_only_a_method_names_a_method():
    """Apart from the schema, which lists them, and the planner, which imports them."""
    for path in (ROOT / "dinocli/training").glob("*.py"):
        if path.name in ("step.py", "learner.py", "optimizer.py", "loop.py", "run.py"):
            assert not re.search(r"dinov2|koleo|prototype", path.read_text(encoding="utf-8").lower()), path
