import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import dinocli
from dinocli.embedding.embedder import Embedder
from dinocli.training.listeners import read_metrics
from dinocli.training.monitor import effective_rank
from dinocli.weights.native import read_checkpoint
from tests.helpers import TINY, assert_all_close, make_plan
from tests.support.runs import adapt

# A rate times a decay of 1 sets every matrix to zero, so all images get the same features.
RUINOUS = {
    "optimizer.patch_embed_lr_scale": 1,
    "optimizer.lr": {"peak": 1e-6, "end": 1e-6},
    "optimizer.weight_decay": 1e6,
    "optimizer.layer_decay": 1,
    "teacher.momentum": 0,
}


def test_step_0_scores_the_given_weights_and_training_starts_from_a_shrunk_table(dino, images, weights):
    summary = adapt(images, weights, **{"crops.global.size": 8, "train.precision": "fp32"})
    given = json.loads(
        dino("knn-eval", images, "-m", weights, "--size", 8, "--precision", "fp32", "--json").stdout
    )
    assert summary["knn"]["start"] == given["models"][0]["results"][0]["top1"]
    assert dinocli.load_model("runs/adapt/last.safetensors").arch.grid == 2


@pytest.mark.parametrize("size", [8, 16])
def test_ruined_weights_are_called_worse_and_best_is_the_start_at_its_own_size(dino, images, weights, size):
    summary = adapt(images, weights, **RUINOUS, **{"crops.global.size": size})
    assert summary["verdict"]["last"]["result"] == "worse" and summary["best_step"] == 0
    assert_all_close(
        dinocli.load_model("runs/adapt").state_dict(), dinocli.load_model(weights).state_dict(), 0
    )
    assert dinocli.load_model("runs/adapt").size == 16
    text = dino("train", "runs/adapt/recipe.yaml", "--out", "runs/adapt").stdout
    assert "Worse than the starting model" in text and "holds the starting weights" in text


def test_a_run_that_beats_step_0_and_loses_to_the_start_is_not_best(images, weights, monkeypatch):
    embed = Embedder.pooled

    def handicapped(embedder, pixels):
        """At the run's size, noise hides the classes: wholly at step 0, and partly after it."""
        model, vectors = embedder.model, embed(embedder, pixels)
        noise = 0 if model.size == 16 else 1.5 if model.step else 100
        return vectors + noise * torch.tensor(
            np.random.default_rng(0).standard_normal(vectors.shape, np.float32)
        )

    monkeypatch.setattr(Embedder, "pooled", handicapped)
    summary = adapt(images, weights, **{"crops.global.size": 8})
    assert summary["knn"]["start"] < summary["knn"]["last"] < summary["versus_start"]["knn"]["before"]
    assert (summary["best_step"], dinocli.load_model("runs/adapt").size) == (0, 16)


def test_the_verdict_travels_with_the_weights(dino, images, weights):
    arguments = "--data", images, "--eval-data", images, "--set", f"model.init={weights}"
    result = dino(
        "train", TINY, *arguments, *(f"--set={key}={json.dumps(each)}" for key, each in RUINOUS.items())
    )
    assert "Worse" in result.stdout and "dino export" not in result.stderr
    last = "runs/tiny/last.safetensors"
    assert json.loads(dino("info", last, "--json").stdout)["verdict"]["result"] == "worse"
    assert "Worse than the starting model" in dino("info", last).stdout
    assert "starting weights" in dino("info", "runs/tiny").stdout
    dino("export", last, "-f", "hf", "-o", "hf", "--size", 8)
    assert "Worse than the starting model" in Path("hf/README.md").read_text(encoding="utf-8")
    dino("export", last, "-f", "onnx", "-o", "last.onnx")
    assert "Worse than the starting model" in dino("info", "last.onnx").stdout


def test_without_labels_the_verdict_says_what_is_not_known(dino, images):
    assert "not known whether the features got better" in dino("train", TINY, "--data", images).stdout


def test_a_fresh_head_on_trained_weights_is_warmed_up_unless_told_not_to(images, weights):
    settings = f"model.init={weights}", "train.steps=100"
    assert make_plan(images, *settings).recipe.optimizer.head_warmup == 15
    assert make_plan(images, *settings, "optimizer.head_warmup=0").recipe.optimizer.head_warmup == 0


def test_the_command_for_training_further_reuses_the_heads(dino, images):
    dino("train", TINY, "--data", images)
    (line,) = [
        line
        for line in dino("train", TINY, "--data", images).stderr.splitlines()
        if line.startswith("  dino")
    ]
    result = dino(*shlex.split(line)[1:], "--set", "train.steps=1", "--set", "optimizer.lr=0")
    before, after = (
        {
            name: tensor
            for name, tensor in read_checkpoint(Path(path))[1].items()
            if name.startswith("teacher.")
        }
        for path in (
            "runs/tiny/checkpoints/step-00000006.safetensors",
            "runs/tiny-further/checkpoints/step-00000001.safetensors",
        )
    )
    assert_all_close(after, before, 0)
    assert "Warning" not in result.stderr and "optimizer.head_warmup=0" in result.stderr


@pytest.mark.parametrize(
    ("steps", "rate", "momentum", "warmup"), [(200, 6e-5, 0.925, 30), (256_000, 1.5e-5, 0.996, 500)]
)
def test_auto_values_follow_the_length(images, steps, rate, momentum, warmup):
    recipe = make_plan(images, "model.init=null", f"train.steps={steps}", recipe="adapt").recipe
    assert (recipe.optimizer.lr.peak, recipe.teacher.momentum.start, recipe.optimizer.head_warmup) == (
        rate,
        momentum,
        warmup,
    )


@pytest.mark.parametrize(
    ("overrides", "kind", "advice"),
    [
        ({"teacher": {"balance": "none", "temperature": 0.005}}, "one prototype", "teacher.balance=sinkhorn"),
        ({"teacher.temperature": 5, "student.temperature": 5}, "uniform", "Lower teacher.temperature"),
    ],
)
def test_a_collapse_draws_a_warning_that_names_the_key(images, caplog, overrides, kind, advice):
    summary = dinocli.train(
        TINY,
        images,
        overrides={"train.steps": 40, "teacher.momentum": 0.5, "optimizer.lr": 0.01, "loss.koleo": 0}
        | {"train.seed": 1}  # some seeds keep two prototypes, which is no collapse
        | overrides,
    )
    assert summary["collapse"] == kind and caplog.text.count(advice) == 1
    last = read_metrics(Path("runs/tiny/metrics.jsonl"))[-2]
    assert last["mean_entropy"] == pytest.approx(np.log(64) if kind == "uniform" else 0, abs=0.1)


@pytest.mark.parametrize("rank", [1, 7])
def test_the_effective_rank_counts_equal_directions(rank):
    assert effective_rank(torch.eye(20)[torch.arange(70) % rank].numpy()) == pytest.approx(rank)
