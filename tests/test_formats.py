"""Files from every released format version must still open."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dinocli
from dinocli.data.options import DecodeOptions
from dinocli.features.files import FORMATS, read_embeddings
from dinocli.recipe.loading import load_recipe
from dinocli.run.run import Run
from tests.helpers import ROOT

V1 = ROOT / "tests/formats/v1"


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_weights_give_the_stored_embeddings(version, suffix):
    now = dinocli.embed(V1 / "images", V1 / "run", precision="fp32")
    then = read_embeddings(V1.parent / version / f"embeddings{suffix}")
    np.testing.assert_allclose(then.vectors, now.embeddings, atol=1e-4)
    assert [then.labels[row] for row in range(len(then))] == now.labels


@pytest.mark.parametrize(
    "stored", sorted(run.parent for run in V1.parent.glob("v*/run")), ids=lambda path: path.name
)
def test_a_stored_run_resumes_and_reports(dino, stored):
    shutil.copytree(stored / "run", "run")
    shutil.copytree(V1 / "images", "images")  # the stored list is relative, and the recipe's path a stand-in
    summary = Run(load_recipe("run/recipe.yaml"), Path("run"), decoding=DecodeOptions(0)).train()
    assert (summary["resumed_from"], summary["steps"], summary["skipped_files"]) == (2, 4, 0)
    dino("report", "run")
    assert "Finished 4 steps" in Path("run/report.html").read_text(encoding="utf-8")
