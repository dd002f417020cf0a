"""Imports point one way, as docs/architecture.md says."""

import ast
import re
import subprocess
import sys

import pytest

from dinocli.tasks import TASKS
from dinocli.training.methods import POLICIES
from tests.helpers import ROOT

LAYERS = (
    "errors files launching distributed hardware options data model weights "
    "embedding heads evaluation training reports tasks api cli __main__"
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


def test_only_the_methods_test_a_methods_name():
    tests = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare) and "methods" not in path.parts
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in POLICIES and "method" in ast.unparse(node)
    ]
    assert not tests


@pytest.mark.parametrize("name", ["step", "learner", "optimizer", "loop", "run"])
def test_the_engine_and_the_loop_name_no_method(name):
    text = (ROOT / f"dinocli/training/{name}.py").read_text(encoding="utf-8").lower()
    assert not re.search("|".join([*POLICIES, "koleo", "prototype"]), text)


def test_predicting_imports_nothing_of_training():
    code = "import sys, dinocli; dinocli.predict; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "dinocli.api.answering" in modules and "dinocli.training" not in modules


def test_no_two_modules_have_one_name():
    names = [path.name for path in SOURCES if path.name != "__init__.py"]
    assert len(names) == len(set(names))


def test_only_the_tasks_test_a_tasks_name():
    tests = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare) and layer_of(path) != "tasks"
        for part in ast.walk(node)
        if isinstance(part, ast.Constant)
        and part.value in TASKS
        and re.search("task|kind", ast.unparse(node))
    ]
    assert not tests
