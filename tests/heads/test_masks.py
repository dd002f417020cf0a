"""Masks from examples."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score

import dinocli
from dinocli.evaluation.iou import miou_change
from dinocli.heads import patch_bank
from dinocli.training.listeners import read_metrics
from tests.helpers import TINY, picture, save
from tests.support.masks import marked
from tests.support.runs import Crash, outcome, start

CPU = torch.device("cpu")


@pytest.fixture
def tiles():
    for split, seeds in (("train", range(8)), ("test", range(8, 14))):
        for seed in seeds:
            image, mask = marked(seed)
            save(image, Path(f"set/{split}/images/{seed}.png"))
            save(Image.fromarray(mask), Path(f"set/{split}/masks/{seed}.png"))
    return Path("set")


def predicted(dino, weights, folder="out"):
    dino("predict", "set/test/images", "--examples", "set", "-m", weights, "-o", folder, "--size", 64)
    return np.stack([Image.open(f"{folder}/{seed}.png") for seed in range(8, 14)])


def test_masks_are_at_the_images_size_and_score_as_in_scikit_learn(dino, tiles, weights):
    guesses, truth = predicted(dino, weights), np.stack([marked(seed)[1] for seed in range(8, 14)])
    theirs = 100 * jaccard_score(truth.ravel(), guesses.ravel(), average=None)
    result = dinocli.knn_eval(tiles, models=[weights, weights], size=64)
    first, second = result["models"]
    assert list(first["per_class"].values()) == pytest.approx(theirs) and theirs.min() > 60
    assert first["results"] == [{"k": 30, "miou": pytest.approx(theirs.mean())}]
    assert second["versus_first"]["result"] == "no clear change" and Path("out/overlays.jpg").exists()
    assert "mIoU" in dino("knn-eval", "set/train", "set/test", "-m", weights, "--size", 64).stdout


def test_every_way_of_saving_a_mask_gives_the_same(dino, tiles, weights):
    def palette(mask):
        image = Image.fromarray(mask)
        image.putpalette([9, 200, 9, 200, 9, 9])
        return image

    ways = [
        Image.fromarray,
        palette,
        lambda mask: Image.fromarray(mask * 255),
        lambda mask: Image.fromarray(mask * 255).convert("RGBA"),
        lambda mask: Image.fromarray(mask > 0),
        lambda mask: Image.fromarray(mask.astype(np.uint16)),
    ]
    found = []
    for number, way in enumerate(ways):
        for seed in range(8):
            way((marked(seed)[1] == 1).astype(np.uint8)).save(f"set/train/masks/{seed}.png")
        found.append(predicted(dino, weights, f"out{number}"))
    assert set(np.unique(found[0])) == {0, 1} and all(np.array_equal(each, found[0]) for each in found)


def test_an_image_never_votes_for_itself(weights):
    for seed in range(6):
        save(picture(seed, (32, 32)), Path(f"set/images/{seed}.png"))
        save(Image.new("L", (32, 32), seed), Path(f"set/masks/{seed}.png"))
    assert dinocli.knn_eval("set", models=weights, size=32, k=1)["models"][0]["results"][0]["miou"] == 0


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (48, 96)), "is 48 × 96 pixels"),
        (None, "no mask for 1 image"),
        (Image.new("RGB", (96, 48), "red"), "has colours"),
        (
            Image.linear_gradient("L")
            .resize((48, 96))
            .transpose(Image.Transpose.TRANSPOSE)
            .point(lambda v: v + 2),
            "soft edges",
        ),
    ],
)
def test_a_bad_mask_is_named(dino, tiles, weights, mask, message):
    path = tiles / "train/masks/3.png"
    path.unlink()
    if mask:
        mask.save(path)
    assert (
        message
        in dino(
            "predict", "set/test/images", "--examples", tiles, "-m", weights, "-o", "out", status=2
        ).stderr
    )
    assert not Path("out").exists()


def test_an_empty_class_is_named_and_the_inputs_are_never_overwritten(dino, tiles, weights):
    for seed in range(8):
        mask = marked(seed)[1]
        Image.fromarray(mask * (mask == 2)).save(f"set/train/masks/{seed}.png")
    errors = dino("knn-eval", tiles, "-m", weights, "--size", 32).stderr
    assert "class 1, so it is never predicted" in errors and "class 1, so its IoU is 0" in errors
    for folder in ("set/test/images", "set/train/masks"):
        arguments = "--examples", tiles, "-m", weights, "-o", folder, "--overwrite"
        assert "never replaced" in dino("predict", "set/test/images", *arguments, status=2).stderr


def test_a_run_is_judged_by_masks_and_resumes(dino, tiles, weights):
    shutil.copytree("set/train/images", "d")
    settings = [
        f"model.init={weights}",
        "train={steps: 6, checkpoint_every: 2, batch_size: 4}",
        "crops.global.size=16",
    ]
    arguments = (
        "train",
        TINY,
        "--data",
        "d",
        "--eval-data",
        tiles,
        *(w for each in settings for w in ("--set", each)),
    )
    summary = json.loads(dino(*arguments, "--json").stdout)
    scored = dinocli.knn_eval(tiles, models=[weights, "runs/tiny/last.safetensors"], size=64)["models"]
    assert [summary["knn"]["start"], summary["knn"]["last"]] == pytest.approx(
        [each["results"][0]["miou"] for each in scored], abs=0.2
    )
    assert summary["score"] == "miou" and list(summary["classes"]) == ["0", "1", "2"]
    assert (
        "miou" in read_metrics(Path("runs/tiny/metrics.jsonl"))[-1]
        and "took mIoU from" in dino(*arguments).stdout
    )
    assert "took mIoU from" in Path("runs/tiny/report.html").read_text(encoding="utf-8")
    start(tiles, settings, "whole").train()
    with pytest.raises(Crash):
        start(tiles, settings, "broken").train([Crash(3)])
    assert start(tiles, settings, "broken").train()["score"] == "miou" and outcome("broken") == outcome(
        "whole"
    )


def test_chance_differences_between_masks_are_rarely_called_clear():
    rng = np.random.default_rng(0)

    def overlaps():
        return np.stack([rng.integers(0, 100, (30, 3)), np.full((30, 3), 100)], axis=1)

    assert sum(miou_change(overlaps(), overlaps())["result"] != "no clear change" for _ in range(40)) <= 5
    assert miou_change(overlaps(), overlaps() + np.array([[30], [0]]))["result"] == "better"


def test_a_full_bank_stays_full_and_knows_what_it_left_out(monkeypatch):
    monkeypatch.setattr(patch_bank, "CAPACITY", 2000)
    bank, is_rare = patch_bank.PatchBank(CPU), torch.arange(1000) < 10
    for owner in range(50):
        bank.add(F.one_hot(is_rare.long()).float(), owner, 1 + 999.0 * is_rare, is_rare[:, None])
    kept_rare = bank.class_fractions[:, 0]
    assert len(bank) == 2000 and kept_rare.sum() == 500
    assert bank.sampling_weight[~kept_rare].sum() == pytest.approx(49_500, rel=0.08)
    assert kept_rare[bank.index()(torch.tensor([[0.0, 1]]), 500)[1]].all()
