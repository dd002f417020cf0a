"""`refine` with labelled examples, and keeping every later score honest."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import Ridge

import dinocli
from dinocli.data.seen_examples import seen_in_training_by
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from dinocli.training.examples import rows_to_use, with_examples_repeated
from dinocli.training.listeners import read_metrics
from dinocli.training.methods.self_training import UNKNOWN, class_scores, surer_guesses
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import run_dino, save, write_classes
from tests.support.runs import Crash, outcome

SETTINGS = [
    "train={steps: 9, batch_size: 8, threads: 1, precision: fp32, checkpoint_every: 2}",
    "optimizer.lr=1e-3",
]


def start(images, examples, weights, folder="run", *more, scored=None):
    sources = {"data.train": images, "data.examples": examples, "data.eval": scored, "model.init": weights}
    recipe = load_recipe(
        "refine", [*SETTINGS, *more], {key: path and str(path) for key, path in sources.items()}
    )
    return Run(recipe, Path(folder), "cpu", DecodeOptions(0))


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("examples"), 20, seed=5)


@pytest.fixture(scope="module")
def run(images, examples, weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    start(images, examples, weights, folder, scored=images).train()
    return folder


@pytest.fixture(scope="module")
def model(run):
    return run / "last.safetensors"


def test_unlabelled_images_improve_the_guesses():
    torch.manual_seed(0)
    truth = torch.arange(600) % 3
    features = torch.randn(600, 40) + 0.5 * torch.randn(3, 40)[truth]
    labels = torch.where(torch.arange(600) < 9, truth, UNKNOWN)
    alone = Ridge().fit(features[:9], F.one_hot(truth[:9])).predict(features).argmax(1)
    ours = class_scores(features, labels, 3, width=8).argmax(1)
    assert (ours != truth).sum() < (alone != truth.numpy()).sum() / 2


def test_a_hard_class_keeps_as_many_guesses_as_an_easy_one():
    margins = torch.tensor([9.0, 8, 7, 6, 0.1, 0.4, 0.3, 0.2])
    scores = F.one_hot(torch.arange(8) // 4) * margins[:, None]
    assert surer_guesses(scores, 0.5).tolist() == [0, 0, -1, -1, -1, 1, 1, -1]


@given(st.lists(st.integers(-1, 3), min_size=8, max_size=200), st.data())
def test_a_sample_takes_examples_first_and_evenly(classes, data):
    classes, count = np.array(classes), data.draw(st.integers(8, len(classes)))
    rows = rows_to_use(classes, count)
    had, got = (np.bincount(each[each >= 0], minlength=4) for each in (classes, classes[rows]))
    assert len(set(rows)) == count and got.sum() >= min(had.sum(), count * 3 // 4)
    assert ((got == had) | (got >= got.max() - 1)).all()


def test_examples_fill_their_share_of_a_pass():
    classes = np.r_[np.full(1000, -1), np.arange(40) % 2]
    rows = with_examples_repeated(classes, 0.375)
    assert (classes[rows] >= 0).mean() == 0.375 and len(set(rows)) == len(classes)


def test_the_bank_counts_for_less_only_beside_examples(images, weights, run):
    start(images, None, weights, "plain").train()
    for folder, bank_weight in (run, 0.2), (Path("plain"), 1):
        row = [row for row in read_metrics(folder / "metrics.jsonl") if "loss" in row][-1]
        others = 10 * row["anchor"] + 5 * row.get("classes", 0)
        assert row["loss"] == pytest.approx(bank_weight * row["neighbours"] + others, rel=1e-4)


def test_labels_teach_which_of_many_differences_matters(weights):
    for folder, count in (("pool", 60), ("known", 40), ("new", 120)):
        for index in range(count):
            rng, kind = np.random.default_rng([len(folder), index]), index % 2
            red, blue = rng.integers(30, 220, 2)
            image = Image.new("RGB", (16, 16), (red, 120 + 12 * kind, blue))  # only green tells
            save(image, Path(folder, "" if folder == "pool" else "ab"[kind], f"{index}.png"))
    more = "train={steps: 90, batch_size: 16, checkpoint_every: 90}", "crops.jitter.probability=0"
    # Both runs take the settings for examples, so that only the labels differ.
    more += ("refine.readout=plain", "optimizer.muon=false")
    scores = []
    for name, known in (("with", "known"), ("without", None)):
        start("pool", known, weights, name, *more, "optimizer.lr=3e-3", "refine.anchor=0").train()
        scores.append(dinocli.knn_eval("new", models=name)["models"][0]["results"][0]["top1"])
    assert scores[0] > scores[1] + 5


def test_examples_choose_the_settings_that_suit_labels(images, examples, weights):
    def chosen(examples, *more):
        recipe = (
            start(images, examples, weights, "run", "optimizer.lr=auto", "refine.keep=0.3", *more)
            .preview()
            .recipe
        )
        return (
            recipe.refine.readout,
            recipe.refine.anchor_middle,
            recipe.optimizer.muon,
            recipe.optimizer.lr.peak,
        )

    assert chosen(None) == ("rich", True, True, 1e-4)
    assert chosen(examples) == ("plain", False, False, 5e-5)
    assert chosen(examples, "optimizer.muon=true", "refine.readout=rich") == ("rich", False, True, 1e-4)


@pytest.mark.parametrize("step", [3, 5])
def test_a_resume_is_exact_also_after_a_move(images, examples, weights, run, step):
    shutil.copytree(examples, "here/examples")
    with pytest.raises(Crash):
        start(images, "here/examples", weights, "here/run", scored=images).train([Crash(step)])
    Path("here").rename("there")
    start(images, "there/examples", weights, "there/run", scored=images).train()
    assert outcome("there/run") == outcome(run)


def test_two_ranks_equal_one(run):
    result = run_dino("train", run / "recipe.yaml", "-o", "two", "--ranks", 2)
    assert result.returncode == 0, result.stderr
    two, one = (
        [row.get("classes", 0) for row in read_metrics(Path(each, "metrics.jsonl"))] for each in ("two", run)
    )
    assert two == pytest.approx(one, rel=2e-3) and any(one)


def test_folders_of_the_training_images_are_not_read_as_labels(images, examples, weights):
    plan = start(images, examples, weights).preview()
    assert plan.examples.labels.counts() == {"blue": 16, "green": 16, "red": 16}
    assert len(plan.images) == 96 and all(path.startswith(str(examples)) for path in plan.examples.paths())
    assert len(start(examples, examples, weights).preview().images) == 60
    assert len(start(images, examples, weights, "run", "data.use_every_label=true").preview().examples) == 60
    assert len(start(examples, images, weights).preview().examples) == 36  # a fifth would be too few


def test_predict_is_tested_only_on_examples_that_were_held_out(images, examples, model, caplog):
    for path in examples.rglob("*.png"):
        Path("renamed", path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("renamed", path.parent.name, f"x{path.name}"))
    summary = dinocli.predict(images, "renamed", model)
    assert (summary["examples"], summary["held_out"]) == (60, 12) and "trained on 48 of the" in caplog.text
    assert dinocli.predict(examples, images, model)["held_out"] == 36


def test_embedding_files_and_exports_remember_the_examples(dino, images, examples, model):
    shutil.copytree(examples, "known")
    dino("export", model, "--format", "hf", "-o", "hf")
    assert "the labels of 48 examples" in Path("hf/README.md").read_text(encoding="utf-8")
    dino("embed", "known", "-m", "hf", "-o", "known.npz")
    assert dinocli.predict(images, "known.npz")["held_out"] == 12
    assert dinocli.knn_eval("known.npz")["queries"] == 12
    shutil.rmtree("known")
    assert dinocli.predict(images, "known.npz")["expected_accuracy"] is None
    assert "not here to check" in dino("knn-eval", "known.npz", status=2).stderr


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval"])
def test_no_model_of_a_comparison_is_scored_on_the_examples(dino, images, examples, weights, model, command):
    result = dino(command, images, examples, "-m", weights, "-m", model, "--json")
    assert json.loads(result.stdout)["queries"] == 12 and "Left out 48 of the 60" in result.stderr
    assert json.loads(dino(command, examples, images, "-m", model, "--json").stdout)["queries"] == 36


def test_a_student_inherits_its_teachers_examples(images, examples, model):
    settings = {"train": {"steps": 1, "batch_size": 8}}
    with pytest.raises(UserError, match="48 are examples"):
        dinocli.train("distill", images, teacher=model, eval_data=examples, overrides=settings)
    dinocli.train("distill", images, teacher=model, overrides=settings)
    assert len(seen_in_training_by(dinocli.load_model("runs/distill").origin)) == 48


def test_scoring_on_examples_or_their_groups_is_refused(images, examples, weights):
    shutil.copytree(images, "scored")
    shutil.copy(examples / "red/07.png", "scored/red/copy.png")
    with pytest.raises(UserError, match=r"1 are examples.*copy\.png"):
        start(images, examples, weights, scored="scored").train()
    for name, folder in (("a", examples), ("b", images)):
        rows = [f"{path},{path.parent.name},{path.stem}" for path in folder.rglob("*.png")]
        Path(f"{name}.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    with pytest.raises(UserError, match="same group as an example"):
        start(images, "a.csv", weights, scored="b.csv").train()
    assert not Path("run").exists()


def test_one_set_with_splits_serves_all_three_roles(split_images, weights):
    summary = start(split_images, split_images, weights, scored=split_images).train()
    assert (summary["versus_start"]["knn"]["queries"], summary["trained_on"]) == (15, 0)


def test_a_bad_example_is_skipped(images, examples, weights):
    shutil.copytree(examples, "known")
    for index in range(2):
        Path(f"known/red/0{index}.png").write_bytes(b"")
    assert start(images, "known", weights).train()["skipped_files"] == 2


@pytest.mark.parametrize(
    ("recipe", "more", "message"),
    [("adapt", "", "learns from no labels"), ("refine", "red", "has no labels")],
)
def test_examples_that_cannot_be_used_are_refused(dino, images, examples, recipe, more, message):
    assert message in dino("train", recipe, "--data", images, "--examples", examples / more, status=2).stderr
