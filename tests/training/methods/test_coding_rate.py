"""The `scratch` recipe: its loss, its sizes, and the model that it gives."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.flop_counter import FlopCounterMode

import dinocli
from dinocli.errors import UserError
from dinocli.hardware import Hardware
from dinocli.training.learner import Learner
from dinocli.training.listeners import read_metrics
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from dinocli.training.sizes import batch_sizes
from tests.helpers import ROOT, assert_all_close, gradients_of, make_plan, picture, run_dino, save
from tests.support.crops import crops_of
from tests.support.runs import Crash
from tests.support.steps import first_gradients

SMALL = [
    "model={width: 32, stem: 8}",
    "coding_rate={head_width: 32, dimensions: 16}",
    "train={steps: 6, batch_size: 12, precision: fp32, checkpoint_every: 2, log_every: 1}",
]


def as_options(settings):
    return [word for text in settings for word in ("--set", text)]


@pytest.mark.parametrize("dimensions", [16, 40])
def test_the_step_equals_the_loss_as_it_is_written(images, dimensions):
    settings = (
        f"coding_rate={{dimensions: {dimensions}, weight: 0.7, cls_weight: 0.3}}",
        "train.micro_batch_size=5",
    )
    plan = make_plan(images, *SMALL, *settings, recipe="scratch")
    learner, network = Learner(plan), plan.first_network().double()
    batch = next(plan.training_batches())
    total = learner.gradients(batch).total
    cls = network.backbone(crops_of(batch, "global", plan.preprocessing).double())[:, 0]
    z = F.normalize(network.heads["projection"](cls), dim=1)
    # The determinant of the other product, by Sylvester's identity.
    rate, cls_rate = (
        torch.logdet(torch.eye(24) + rows.shape[1] / (24 * 0.5**2) * rows @ rows.T) / min(rows.shape)
        for rows in (z, F.normalize(cls, dim=1))
    )
    loss = (1 - F.cosine_similarity(*z.view(12, 2, -1).unbind(1))).mean() - 0.7 * rate - 0.3 * cls_rate
    loss.backward()
    assert total.item() == pytest.approx(loss.item(), abs=1e-5)
    assert_all_close(gradients_of(learner.student), gradients_of(network.float()), 1e-5, 1e-3)


def test_a_resume_is_exact(images):
    def run(folder):
        return Run(load_recipe("scratch", SMALL, {"data.train": str(images)}), Path(folder))

    run("whole").train()
    with pytest.raises(Crash):
        run("broken").train([Crash(3)])
    assert run("broken").train()["resumed_from"] == 2
    assert Path("broken/last.safetensors").read_bytes() == Path("whole/last.safetensors").read_bytes()


def test_two_ranks_equal_one(dino, images):
    arguments = "train", "scratch", "--data", images, "--eval-data", images, "--set", "eval.pixels=true"
    alone = json.loads(dino(*arguments, *as_options(SMALL), "-o", "one", "--json").stdout)
    result = run_dino(*arguments, *as_options(SMALL), "-o", "two", "--ranks", 2, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["versus_pixels"]["before"] == alone["versus_pixels"]["before"]
    for one, two in zip(*(read_metrics(Path(run, "metrics.jsonl")) for run in ("one", "two")), strict=True):
        for key in ("alignment", "spread", "cls_spread", "gradient_norm"):
            assert two.get(key, 0) == pytest.approx(one.get(key, 0), rel=1e-2, abs=1e-5)


def test_images_that_are_all_alike_are_a_collapse(caplog):
    for index in range(12):
        save(Image.new("RGB", (32, 32), "black"), Path(f"d/{index}.png"))
    settings = [*SMALL, "train.steps=26", "data={mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}"]
    summary = Run(load_recipe("scratch", settings, {"data.train": "d"}), Path("run")).train()
    assert summary["collapse"] == "one direction" and "same output" in caplog.text


@pytest.mark.parametrize(
    ("side", "settings", "expected"),
    [
        (20, [], (96, 2, 3, 8, 32)),
        (300, [], (96, 2, 3, 8, 32)),
        (300, ["train.steps=60000"], (128, 3, 4, 8, 48)),
        (300, ["train.steps=10000000"], (384, 12, 12, 16, 224)),
        (60, ["train.steps=10000000"], (384, 12, 12, 8, 64)),
        (60, ["crops.global.size=28", "model.width=64"], (64, 2, 2, 7, 28)),
        (60, ["model.arch=tiny", "model.patch_size=14"], (192, 12, 3, 14, 28)),
    ],
)
def test_sizes_follow_the_images_and_the_length(side, settings, expected):
    for index in range(16):
        save(picture(index, (side, side)), Path(f"d/{index}.png"))
    plan = make_plan("d", "train.steps=100", *settings, recipe="scratch")
    arch = plan.model.arch
    assert (arch.width, arch.depth, arch.heads, arch.patch_size, plan.preprocessing.size) == expected
    assert plan.batches.size == plan.recipe.train.batch_size == 16


def test_sizes_follow_the_device(images, monkeypatch):
    widths = []
    for rate in (1e8, 1e14):
        monkeypatch.setattr("dinocli.training.timing.step_rate", lambda *_, rate=rate: rate)
        widths.append(make_plan(images, "train.minutes=60", recipe="scratch").model.arch.width)
    assert widths[0] < widths[1]
    card = Hardware(torch.device("cuda"), "bf16")
    recipe = load_recipe("scratch", ["train.steps=9"])
    assert [batch_sizes(recipe, count, card) for count in (10, 1000, 50_000)] == [[10], [250], [512]]


@pytest.mark.parametrize("patch", [7, 8, 12])
def test_a_stems_work_is_counted(images, patch):
    settings = f"model.patch_size={patch}", f"crops.global.size={3 * patch}"
    plan = make_plan(images, *SMALL, *settings, recipe="scratch")
    with FlopCounterMode(display=False) as counter:
        patches = plan.first_network().backbone.patch_embed(torch.zeros(1, 3, 3 * patch, 3 * patch))
    for_cls = 2 * 32 * plan.model.arch.projected[0] * plan.model.arch.projected[1] ** 2
    assert patches.shape == (1, 9, 32)
    assert counter.get_total_flops() + for_cls == plan.model.arch.flops(3 * patch, 1)[0]


def test_mimetic_attention_starts_near_the_identity(images):
    attention = make_plan(images, *SMALL, recipe="scratch").first_network().backbone.blocks[0].attn
    queries, keys, values = attention.qkv.weight.detach().chunk(3)  # one head
    for product, identity in ((queries.T @ keys, 0.7), (attention.proj.weight.detach() @ values, -0.4)):
        assert product.diagonal().mean().item() == pytest.approx(identity, abs=0.07)
        noise = product - identity * torch.eye(32)
        assert noise.std().item() == pytest.approx(abs(identity) / 32**0.5, rel=0.15)


def test_a_stem_exports_to_onnx_alone_and_trains_further(dino, images, split_images):
    result = dino("train", "scratch", "--data", images, *as_options(SMALL))
    assert "--format onnx" in result.stderr
    for form in ("hf", "timm", "dinov2"):
        assert "--format onnx" in dino("export", "runs/scratch", "-f", form, "-o", form, status=2).stderr
    assert dinocli.export("runs/scratch", "onnx", "m.onnx")["max_difference"] < 1e-4
    ours, loaded = (dinocli.embed(images, each).embeddings for each in ("runs/scratch", "m.onnx"))
    np.testing.assert_array_equal(ours, loaded)
    further = dino("train", "scratch", "--data", images, *as_options(SMALL)).stderr.splitlines()[-1].split()
    dino(*further[1:])
    for recipe in ("scratch", "refine"):
        settings = as_options(["model.init=m.onnx", SMALL[2]])
        dino("train", recipe, "--data", split_images, "-o", recipe, *settings)
        trained = dinocli.load_model(recipe)
        assert (trained.arch.stem, trained.mean) == (8, dinocli.load_model("m.onnx").mean)


def test_the_raw_pixels_score_as_in_scikit_learn():
    rng, sides = np.random.default_rng(0), {}
    for split in ("train", "test"):
        labels = np.arange(60) % 3
        pixels = rng.integers(0, 240, (60, 32, 32, 3), np.uint8)
        pixels[np.arange(60), :, :, labels] += 9
        for index, (each, label) in enumerate(zip(pixels, labels, strict=True)):
            save(Image.fromarray(each), Path(f"d/{split}/{label}/{index}.png"))
        sides[split] = pixels.reshape(60, -1).astype(float), labels
    judge = KNeighborsClassifier(20, weights=lambda distances: np.exp(-distances / 0.07), metric="cosine")
    expected = 100 * judge.fit(*sides["train"]).score(*sides["test"])
    recipe = load_recipe("scratch", [*SMALL, "eval.pixels=true"], {"data.train": "d", "data.eval": "d"})
    assert 40 < expected < 95
    assert Run(recipe, Path("run")).train()["versus_pixels"]["before"] == pytest.approx(expected)


def test_labelled_images_that_are_too_many_to_keep_score_the_same(images, monkeypatch):
    sources = {"data.train": str(images), "data.eval": str(images)}
    recipe = load_recipe("scratch", [*SMALL, "eval.pixels=true"], sources)
    kept = Run(recipe, Path("kept")).train()
    monkeypatch.setattr("dinocli.data.decoded.room_on", lambda _: 0)
    read_again = Run(recipe, Path("again")).train()
    assert all(kept[key] == read_again[key] for key in ("knn", "effective_rank", "versus_pixels"))


def test_a_side_that_only_tiny_patches_divide_is_refused(images):
    assert make_plan(images, "crops.global.size=36", recipe="scratch").model.arch.patch_size == 9
    with pytest.raises(UserError, match="32 or 40 would do"):
        make_plan(images, "crops.global.size=37", recipe="scratch")


def test_a_batch_of_one_is_refused(images):
    with pytest.raises(UserError, match="2 or more"):
        make_plan(images, *SMALL, "train.batch_size=1", recipe="scratch")


def test_mixed_precision_gives_nearly_the_same_gradients(images):
    half, full = (
        first_gradients(make_plan(images, *SMALL, f"train.precision={each}", recipe="scratch"))
        for each in ("bf16", "fp32")
    )
    assert F.cosine_similarity(*(torch.cat([g.flatten() for g in s.values()]) for s in (half, full)), 0) > 0.9


def test_the_demo_with_dinov2s_keys_is_refused_and_names_their_recipe(dino):
    assert "demo-dinov2" in dino("train", "demo", "--set", "head.prototypes=256", status=2).stderr


def test_version_3_of_the_weights_gives_its_stored_features():
    stored = ROOT / "tests/formats/v3"
    now = dinocli.embed(ROOT / "tests/formats/v1/images", stored / "stem.safetensors", precision="fp32")
    np.testing.assert_allclose(now.embeddings[:2], json.loads((stored / "stem.json").read_text()), atol=1e-4)
