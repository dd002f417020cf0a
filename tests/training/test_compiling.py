import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from dinocli.model.vit.layers import run_block
from tests.helpers import TINY, assert_all_close, make_plan, run_dino
from tests.support.runs import process_settings
from tests.support.steps import first_gradients

SMALL = "model={depth: 2, drop_path: 0}", "crops.local.count=0"


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_compiled_blocks_give_the_same_gradients(images):
    plan, before = make_plan(images, *SMALL, "train.compile=true"), process_settings()
    graphs = counters["stats"]["unique_graphs"]
    assert_all_close(first_gradients(plan), first_gradients(make_plan(images, *SMALL)), 1e-5, 1e-4)
    assert counters["stats"]["unique_graphs"] == graphs + 2  # the teacher's and the student's
    assert process_settings() == before and not torch._dynamo.config.suppress_errors


def test_without_a_compiler_the_run_goes_on_and_records_it(images):
    environment = os.environ | {
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("cache"),
    }
    result = run_dino("train", TINY, "--data", images, "--set", "train.compile=true", env=environment)
    assert result.returncode == 0 and "goes on with train.compile=false" in result.stderr, result.stderr
    assert json.loads(Path("runs/tiny/dino-run.json").read_text())["resolved"]["train.compile"] is False


def test_a_step_that_will_not_compile_is_repeated_uncompiled(images, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr("dinocli.training.budget.can_compile", lambda _: True)
    monkeypatch.setattr(
        "dinocli.model.vit.execution._block_runner", lambda *_: torch.compile(run_block, backend=broken)
    )
    gradients = first_gradients(make_plan(images, *SMALL, "train.compile=true"))
    assert_all_close(gradients, first_gradients(make_plan(images, *SMALL)), 0)
    assert "goes on uncompiled" in caplog.text
