"""Files from every released format version must still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dinocli
from dinocli.data.annotations.mask_layouts import find_marked_images
from dinocli.data.annotations.object_set import ObjectSet
from dinocli.data.cropping import CENTRE, SPACING, TILT
from dinocli.data.loader import Stream, generator
from dinocli.data.preprocessing import to_unit_range
from dinocli.embedding.rows import FORMATS, read_embeddings
from dinocli.options import DecodeOptions
from dinocli.training.batches import DRAWS
from dinocli.training.listeners import read_metrics
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import ROOT
from tests.support.crops import tilted_crop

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


def draws_by_position(spec, step):
    """The random numbers from which 83efea3 cut its crops."""
    ((name, view),) = spec.views.items()
    draws = []
    for position in range(spec.size):
        rng = generator(spec.seed, Stream.GEOMETRY, step, position)
        draws.append(np.hstack([rng.random((view.count, DRAWS - 1)), rng.random((view.count, 1))]))
    return {name: np.stack(draws)}


def tilted_one_by_one(images, boxes, size, *_):
    """The crops that 83efea3 cut from those boxes."""
    crops = []
    for image, of_image in zip(images, boxes.double().numpy(), strict=True):
        for box in of_image:
            matrix = size * box[TILT] * box[SPACING, ::-1, None]
            sides = np.linalg.norm(matrix, axis=0)[::-1].round()
            corner_and_sides = np.concatenate([box[CENTRE] - sides / 2, sides]).tolist()
            degrees = np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0]))
            crops.append(tilted_crop(image, corner_and_sides, degrees, size))
    return to_unit_range(torch.stack(crops))


def test_given_the_same_crops_a_stored_run_of_refine_goes_on_as_it_would_have(monkeypatch):
    monkeypatch.setattr("dinocli.training.batches.crop_draws", draws_by_position)
    monkeypatch.setattr("dinocli.training.augment.cut_crops", tilted_one_by_one)
    shutil.copytree(V1.parent / "v2/refine", ".", dirs_exist_ok=True)
    assert dinocli.train("run/recipe.yaml", out="run", device="cpu")["resumed_from"] == 2
    losses = [row["loss"] for row in read_metrics(Path("run/metrics.jsonl")) if "loss" in row]
    assert losses == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)
    model = dinocli.load_model("run")
    assert (model.size, model.arch.grid) == (12, 3)


def test_version_4_of_the_weights_gives_its_stored_features():
    model = dinocli.load_model(V1.parent / "v4/deep.safetensors")
    now = dinocli.embed(np.arange(256, dtype=np.uint16).reshape(16, 16) * 3, model, precision="fp32")
    np.testing.assert_allclose(
        now.embeddings, json.loads((V1.parent / "v4/deep.json").read_text()), atol=1e-4
    )
    assert model.preprocessing.tile_mpp == 0.5


def test_version_5_of_the_weights_gives_its_stored_features():
    stored = V1.parent / "v5"
    now = dinocli.embed(V1 / "images", stored / "key-bias.safetensors", precision="fp32").embeddings
    np.testing.assert_allclose(now[:2], json.loads((stored / "key-bias.json").read_text()), atol=1e-4)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_run_keeps_its_centre_crop(version):
    shutil.copytree(V1.parent / version / "run", "run")
    shutil.copytree(V1 / "images", "images")
    Run(load_recipe("run/recipe.yaml"), Path("run"), decoding=DecodeOptions(0)).train()
    assert dinocli.load_model("run/last.safetensors").preprocessing.fit == "crop"


@pytest.mark.parametrize("name", ["classes", "anomalies", "../v2/classes"])
def test_a_stored_predictor_gives_its_stored_answers(name, monkeypatch, dino):
    monkeypatch.chdir(V1)
    answer, rows, figure = (
        (dinocli.anomalies, "scores", "score")
        if name == "anomalies"
        else (dinocli.predict, "predictions", "confidence")
    )
    now = answer("images", model=f"{name}.safetensors", precision="fp32")[rows]
    for ours, stored in zip(now, json.loads(Path(f"{name}.json").read_bytes()), strict=True):
        assert ours[figure] == pytest.approx(stored.pop(figure), abs=1e-3) and ours.items() >= stored.items()
    assert "Predictor" in dino("info", f"{name}.safetensors").stdout


def test_a_stored_predictor_gives_its_stored_objects():
    stored = V1.parent / "v4"
    dinocli.predict(stored / "discs.png", model=stored / "objects.safetensors", out="out", precision="fp32")
    now, then = (np.array(Image.open(path)) for path in ("out/discs.png", stored / "objects.png"))
    assert now.max() == then.max() > 3 and np.mean(now == then) > 0.99


def test_a_stored_file_of_marks_opens():
    (image,) = ObjectSet.read(find_marked_images(str(V1.parent / "v4/marks.json")), DecodeOptions()).marked
    assert [each.detail for each in image.objects] == [0, 1, 2, 2] and len(image.regions) == 1


@pytest.mark.parametrize("folder", sorted(V1.parent.glob("v[134]")), ids=lambda path: path.name)
def test_a_stored_predictor_gives_its_stored_mask(folder):
    image = min((V1 / "images").rglob("*.png"))
    dinocli.predict(image, model=folder / "masks.safetensors", out="out", precision="fp32")
    stored = np.array(Image.open(folder / "masks.png"))
    assert np.mean(np.array(Image.open(f"out/{image.name}")) == stored) > 0.98 and 0.1 < stored.mean() < 0.9
