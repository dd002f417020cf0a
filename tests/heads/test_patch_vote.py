"""The vote that scores features on masks."""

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
from dinocli.embedding.patches import patch_embedder, patch_grid
from dinocli.evaluation.iou import miou_change
from dinocli.hardware import choose_hardware
from dinocli.heads import patch_vote
from dinocli.options import DecodeOptions
from dinocli.training.listeners import read_metrics
from tests.helpers import TINY, picture, save
from tests.support.masks import marked, write_marked
from tests.support.runs import Crash, outcome, start

CPU = torch.device("cpu")


@pytest.fixture
def tiles():
    write_marked("set/train", range(8))
    write_marked("set/test", range(8, 14))
    return Path("set")


def test_the_vote_scores_as_a_plain_one_does_in_scikit_learn(dino, tiles, weights):
    embedder = patch_embedder(dinocli.load_model(weights), choose_hardware("cpu"), DecodeOptions(), (64, 64))
    grids = [patch_grid(embedder, torch.tensor(np.array(marked(seed)[0]))) for seed in range(14)]
    truth = torch.tensor(np.stack([marked(seed)[1] for seed in range(14)]))
    planes = F.one_hot(truth[:8].long()).permute(0, 3, 1, 2).float()
    shares = F.adaptive_avg_pool2d(planes, grids[0].shape[:2]).permute(0, 2, 3, 1).flatten(0, 2)
    cosines, places = (torch.stack(grids[8:]) @ torch.stack(grids[:8]).flatten(0, 2).T).topk(30)
    votes = ((cosines / 0.02).softmax(3)[..., None] * shares[places]).sum(3).permute(0, 3, 1, 2)
    guesses = F.interpolate(votes, (48, 96), mode="bilinear").argmax(1)
    theirs = 100 * jaccard_score(truth[8:].ravel(), guesses.ravel(), average=None)
    first, second = dinocli.knn_eval(tiles, models=[weights, weights], size=64)["models"]
    assert list(first["per_class"].values()) == pytest.approx(theirs, abs=0.1) and theirs.min() > 60
    assert first["results"] == [{"k": 30, "miou": pytest.approx(theirs.mean(), abs=0.1)}]
    assert second["versus_first"]["result"] == "no clear change"
    assert "mIoU" in dino("knn-eval", "set/train", "set/test", "-m", weights, "--size", 64).stdout


def test_an_image_never_votes_for_itself(weights):
    for seed in range(6):
        save(picture(seed, (32, 32)), Path(f"set/images/{seed}.png"))
        save(Image.new("L", (32, 32), seed), Path(f"set/masks/{seed}.png"))
    assert dinocli.knn_eval("set", models=weights, size=32, k=1)["models"][0]["results"][0]["miou"] == 0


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
    monkeypatch.setattr(patch_vote, "CAPACITY", 2000)
    bank, is_rare = patch_vote.PatchBank(CPU), torch.arange(1000) < 10
    for owner in range(50):
        bank.add(F.one_hot(is_rare.long()).float(), owner, 1 + 999.0 * is_rare, is_rare[:, None])
    kept_rare = bank.class_fractions[:, 0]
    assert len(bank) == 2000 and kept_rare.sum() == 500
    assert bank.sampling_weight[~kept_rare].sum() == pytest.approx(49_500, rel=0.08)
    assert bank.vectors[kept_rare, 1].all()
