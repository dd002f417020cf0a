"""A setting is followed or refused, never ignored."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import dinocli
from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from dinocli.training.learner import Learner
from dinocli.training.recipe.keys import MODEL_KEYS, all_keys, flatten
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from dinocli.weights.native import save_weights
from tests.helpers import ROOT, TINY, make_plan, random_model
from tests.support.runs import arguments_for, crash_at

# Another value for each key that is not a number, a flag or a choice of words.
OTHER_VALUES = {
    "data.bands": [2],
    "data.channels": 1,
    "data.rgb_bands": [3, 2, 1],
    "data.range": [0, 100],
    "data.mean": [0.4, 0.5, 0.6],
    "data.std": [0.2, 0.3, 0.4],
    "data.fps": 2,
    "data.tile": 16,
    "data.tile_overlap": 2,
    "data.tile_scale": 0.5,
    "data.tile_mpp": 0.5,
    "model.width": 64,
    "model.depth": 5,
    "model.heads": 4,
    "model.ffn": "swiglu",
    "model.layerscale": 0.5,
    "model.patch_size": 2,
    "crops.global.size": 4,
    "crops.local.size": 12,
    "crops.blur_sigma": [0.3, 0.4],
    "head.prototypes": 48,
    "head.patch_prototypes": 48,
    "teacher.momentum.start": 0.5,
    "teacher.momentum.end": 0.6,
    "optimizer.lr.peak": 0.002,
    "optimizer.lr.start": 1e-7,
    "optimizer.head_warmup": 7,
    "train.epochs": 3,
    "train.steps": 77,
    "train.minutes": 2,
    "train.compile": True,
    "train.course": [[0, 50], [9, 100]],
    "train.keep_every": 5,
    "eval.k": 20,
    "eval.task": "classes",
    "method": "refine",
    "model.frozen_blocks": 1,
    "crops.quarter_turns": True,
    "refine.images": 33,
    "refine.bank_size": 34,
    "refine.keep": 0.4,
    "refine.small_size": 4,
    "distill.images": 33,
    "model.arch": "tiny",
    "eval.max_images": 9,
    "crops.rotation": 20,
    **{f"data.{role}_column": "name" for role in ("path", "label", "split", "group")},
}


def other_value(key, value):
    if value in ("refine", "distill", "coding_rate", "auto") and key in ("method", "crops.quarter_turns"):
        return {"method": "dinov2", "crops.quarter_turns": False}[key]
    if (key, value) == ("model.frozen_blocks", "auto"):  # one of two
        return 0
    if value == "auto" and key in ("refine.anchor_middle", "optimizer.muon"):  # on, without examples
        return False
    if key in OTHER_VALUES:
        return OTHER_VALUES[key]
    words = getattr(all_keys()[key].annotation, "__args__", ())
    if words and all(isinstance(word, str) for word in words):
        return next(word for word in words if word not in (value, "auto", "fp32"))
    if isinstance(value, list):
        return [each * 0.9 or 0.1 for each in value]
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return 11 if value == "auto" else "17%"
    return value + 1 if isinstance(value, int) else value * 0.9 or 0.1


def what_is_followed(plan):
    """All but the recipes, which are only stored."""
    facts = {each.name: getattr(plan, each.name) for each in fields(plan)}
    del facts["requested"], facts["recipe"]
    start = plan.start and [
        each.sum().item()
        for model in (plan.start.init_model, plan.start.reference_model)
        for each in model.parameters()
    ]
    sets = {name: facts[name] and list(facts[name].paths()) for name in ("images", "labelled")}
    return facts | sets | {"start": start}


@pytest.mark.parametrize("start", ["tiny", "scratch", "adapt", "refine", "distill"])
def test_changing_any_key_changes_the_plan_or_is_refused(images, weights, start, monkeypatch):
    monkeypatch.setattr("dinocli.training.budget.can_compile", lambda _: True)
    base = {"data": {"train": str(images), "eval": str(images)}, "train": {"steps": 100, "precision": "fp32"}}
    base |= {"extends": TINY}
    if start == "scratch":
        base |= {"extends": start}
    elif start != "tiny":
        base |= {"extends": start, "model": {"init": str(weights)}, "crops": {"global": {"size": 8}}}
    if start == "distill":
        base["distill"] = {"teacher": str(weights)}
    Path("base.yaml").write_text(json.dumps(base))
    save_weights(random_model(1), Path("other.safetensors"))
    shutil.copytree(images, "d")
    paths = {
        **dict.fromkeys(("data.train", "data.eval", "data.examples"), "d"),
        **dict.fromkeys(MODEL_KEYS, "other.safetensors"),
    }

    def planned(*overrides):
        run = Run(load_recipe("base.yaml", overrides), Path("run"), "cpu", DecodeOptions(0))
        return what_is_followed(run.preview())

    before, ignored, refused = planned(), [], []
    for key, value in flatten(load_recipe("base.yaml")).items():
        try:
            if planned(f"{key}={paths.get(key) or json.dumps(other_value(key, value))}") == before:
                ignored.append(key)
        except UserError as error:
            assert key in str(error) and "but it takes" not in str(error)
            refused.append(key)
    # The first is a line of text, and these labels are classes anyway. From scratch, data.rgb_bands chooses
    # the bands that pictures show.
    from_scratch = ["data.rgb_bands"] if start in ("tiny", "scratch") else []
    assert ignored == ["description", *from_scratch, "eval.task"]
    assert ("masks.ratio" in refused) == (start != "tiny") and "train.seed" not in refused


@pytest.mark.parametrize("setting", ["model.arch=base", "model.arch=small", "model.patch_size=14"])
def test_a_shape_that_the_starting_weights_lack_is_refused(dino, images, weights, setting):
    arguments = "--set", f"model.init={weights}", "--set", setting, "--set", "train.steps=9", "--dry-run"
    assert setting.partition("=")[0] in dino("train", "adapt", "--data", images, *arguments, status=2).stderr


def test_a_setting_that_a_file_switches_off_is_refused_unless_it_is_inherited(images, caplog):
    make_plan(images, "loss.koleo=0", "crops.local.count=0")
    assert not caplog.text
    Path("r.yaml").write_text(f"extends: {TINY}\noptimizer: {{head_lr: 0.5}}")
    with pytest.raises(UserError, match="head_lr has no effect while"):
        make_plan(images, recipe="r.yaml")


@pytest.fixture
def unusual():
    own = Preprocessing(16, (0.1, 0.2, 0.3), (0.3, 0.3, 0.3), (0, 100), fit="squash")
    save_weights(random_model(preprocessing=own), Path("unusual.safetensors"))
    return own


def test_defaults_that_are_written_out_are_followed(images, unusual):
    init, default = "model.init=unusual.safetensors", Preprocessing(16, fit="squash")
    assert make_plan(images, init).preprocessing == unusual
    given = "data.range=null", f"data.mean={list(default.mean)}", f"data.std={list(default.std)}"
    assert make_plan(images, init, *given).preprocessing == default
    assert make_plan(images, "data.bands=[3, 2, 1]", *given).preprocessing.mean == default.mean
    assert make_plan(images, "data.bands=[3, 2, 1]").preprocessing.mean != default.mean


def test_a_recipe_printed_in_full_still_follows_other_weights(dino, images, unusual):
    text = dino("recipes", "adapt", "--full").stdout
    Path("r.yaml").write_text(text.replace("facebook/dinov2-small", "unusual.safetensors"))
    assert (
        make_plan(images, "crops.global.size=16", "train.steps=9", recipe="r.yaml").preprocessing == unusual
    )


def test_a_default_written_out_on_a_resume_is_a_change(dino, images, unusual):
    settings = ["model.init=unusual.safetensors"]
    crash_at(3, images, settings)
    errors = dino(*arguments_for(images, [*settings, "data.range=null"]), status=2).stderr
    assert "data.range: was [0, 100], is now null" in errors


@pytest.mark.parametrize("options", [{"range": (5, 5)}, {"range": (1,)}, {"workers": -1}])
def test_the_library_checks_what_the_command_checks(images, weights, options):
    with pytest.raises(UserError, match=r"black first|workers"):
        dinocli.embed(images, weights, **options)


def test_reused_heads_keep_their_shape_and_leave_their_centre_unused_without_centering(images):
    dinocli.train(TINY, images)
    settings = "model.init=runs/tiny/last.safetensors", "head.reuse=true"
    for balance in ("centering", "none"):
        plan = make_plan(images, *settings, f"teacher.balance={balance}")
        targets = Learner(plan).gradients(next(plan.training_batches())).targets
        assert torch.any(targets.distributions["cls"].offset != 0) == (balance == "centering")
    with pytest.raises(UserError, match=r"head\.width is 8, but head\.reuse takes it from"):
        make_plan(images, *settings, "head.width=8")


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval", "neighbors"])
@pytest.mark.parametrize(
    "option", [["--range", 0, 9], ["--size", 16], ["--full-decode"], ["-m", "x"], ["--min-tissue", 0]]
)
def test_options_for_images_are_refused_where_there_are_none(dino, images, weights, command, option):
    dino("embed", images, "-m", weights, "-o", "e.npz")
    assert "embedded already" in dino(command, "e.npz", *option, status=2).stderr


def test_a_recipe_that_version_1_printed_keeps_its_meaning(images, unusual):
    stored = str(ROOT / "tests/formats/v1/run/recipe.yaml")
    assert make_plan(images, "model.init=unusual.safetensors", recipe=stored).preprocessing == unusual
    assert make_plan(images, "data.bands=[3, 2, 1]", recipe=stored).preprocessing.mean != Preprocessing().mean
