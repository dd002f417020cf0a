import importlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY


def test_the_shell_pipeline(split_images, weights):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        ["sh", ROOT / "examples/pipeline.sh", split_images, weights],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
    for part in ("15 queries, 30 references", '{"path":', "AutoModel.from_pretrained('exported')"):
        assert part in result.stdout


# The peer's driver runs in another program's environment, and the tools are no benchmark.
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("benchmarks/*.py")} - {"peer_driver", "tools"})
)
def test_every_benchmark_starts(name):
    assert f"python -m benchmarks.{name}" in importlib.import_module(f"benchmarks.{name}").__doc__


def test_the_python_example(images, capsys):
    runpy.run_path(str(ROOT / "examples/similar_images.py"))["main"](str(images), TINY)
    assert [line.count("/blue/") for line in capsys.readouterr().out.splitlines()] == [2] * 5


def test_the_benchmark_for_a_card_runs_on_a_cpu():
    names = ["embed", "refine", "dinov2-vits14", "dinov2-vitb14", "scratch", "distill"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--only", *names]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.partition(":")[0] for line in result.stdout.splitlines() if "images/s" in line] == names
