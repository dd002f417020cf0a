import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F

import dinocli
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.training.learner import Learner
from dinocli.training.listeners import read_metrics
from dinocli.training.passes import ImagePasses
from dinocli.training.sizes import Survey
from dinocli.training.verdict import verdict_sentences
from dinocli.weights.native import save_weights
from tests.helpers import random_model, run_dino
from tests.support.distilling import SETTINGS, planned, start
from tests.support.runs import Crash, outcome


def saved(name, **changes):
    save_weights(random_model(**changes), Path(name))
    return name


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("teacher") / "teacher.safetensors", depth=12)


def cosines(images, model):
    features = torch.from_numpy(dinocli.embed(images, model, precision="fp32").embeddings)
    unit = F.normalize(features - features.mean(0), dim=1)
    return unit @ unit.T


@pytest.fixture(scope="module")
def unbroken(images, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled")
    return start(images, teacher, folder).train(), folder


def test_the_default_student_is_the_teachers_first_blocks(images, teacher):
    theirs = dinocli.load_model(teacher).backbone.state_dict()
    for settings, depth in (([], 8), (["model.depth=3"], 3)):
        student = planned(images, teacher, "crops.global.size=16", *settings).first_network().backbone
        assert len(student.blocks) == depth
        assert all(torch.equal(tensor, theirs[name]) for name, tensor in student.state_dict().items())


def test_only_a_student_cut_from_its_teacher_sees_fewer_pixels(images, teacher, weights):
    assert planned(images, teacher).preprocessing.size == 12
    assert planned(images, teacher, f"model.init={weights}").preprocessing.size == 16


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ([], (12, 8)),
        (["crops.global.size=12"], (12, 12)),
        (["crops.global.size=16"], (8, 16)),  # or it would be the teacher itself
        (["model.depth=3"], (3, 8)),
    ],
)
def test_a_student_for_photos_keeps_every_block_at_half_the_side(
    images, teacher, monkeypatch, settings, shape
):
    monkeypatch.setattr("dinocli.training.planner.survey", lambda *_: Survey(0.8, True))
    plan = planned(images, teacher, *settings)
    assert (plan.model.arch.depth, plan.preprocessing.size) == shape


@pytest.mark.parametrize(
    "kind", [{}, {"ffn": "swiglu", "registers": 2}, {"rotary_base": 100, "ffn_width": 48}]
)
def test_a_narrower_student_takes_evenly_spaced_slices(images, kind):
    teacher = saved("t.safetensors", width=48, heads=4, **kind)
    student, theirs = (
        planned(images, teacher, "model.width=24").first_network().backbone,
        dinocli.load_model(teacher),
    )
    assert (student.arch.width, student.arch.heads, student.arch.hidden) == (24, 2, theirs.arch.hidden // 2)
    for name, tensor in student.blocks[0].state_dict().items():
        assert torch.equal(
            tensor, theirs.backbone.blocks[0].state_dict()[name][(slice(None, None, 2),) * tensor.ndim]
        )


@pytest.mark.parametrize(
    "theirs",
    [
        {"patch_size": 8, "preprocessing": Preprocessing(32, (0.5,) * 3, (0.4,) * 3, fit="squash")},
        {"width": 64},
        {"width": 16, "rotary_base": 100},
    ],
)
def test_the_bank_has_the_cosines_of_any_teacher(images, weights, theirs):
    teacher = saved("t.safetensors", **theirs)
    learner = Learner(plan := planned(images, teacher, f"model.init={weights}"))
    learner.teacher.prepare(ImagePasses(learner, BadFiles(36, plan.decoding), lambda *_: None))
    bank = learner.teacher.vectors
    torch.testing.assert_close(bank @ bank.T, cosines(images, teacher), atol=2e-3, rtol=0)
    assert (
        plan.model.arch == dinocli.load_model(weights).arch
        and learner.step(next(plan.training_batches()))["finite"]
    )


def test_the_student_comes_to_find_its_teachers_neighbours(images, teacher):
    still = "crops={global: {scale: [0.95, 1]}, horizontal_flip: 0, jitter: {probability: 0}}"
    run = start(
        images,
        teacher,
        "run",
        "train.steps=120",
        "optimizer.lr=2e-3",
        "model.depth=2",
        "crops.quarter_turns=false",
        still,
    )
    first = run.preview().start.init_model
    run.train()
    wanted = (cosines(images, teacher) / 0.1).softmax(1)
    before, after = (
        F.kl_div((cosines(images, model) / 0.1).log_softmax(1), wanted, reduction="batchmean")
        for model in (first, "run/last.safetensors")
    )
    assert after < before / 2


def test_the_verdict_is_against_the_teacher(dino, images, teacher, unbroken):
    summary, folder = unbroken
    versus, models = summary["versus_teacher"], (teacher, folder / "last.safetensors")
    for name, moment, model in zip(("teacher", "student"), ("before", "after"), models, strict=True):
        scored = json.loads(dino("knn-eval", images, "-m", model, "--precision", "fp32", "--json").stdout)
        assert scored["models"][0]["results"][0]["top1"] == versus["knn"][moment]
        assert json.loads(dino("info", model, "--json").stdout)["parameters"] == versus[name]["parameters"]
    assert "versus_start" not in summary
    text = dino("train", folder / "recipe.yaml", "-o", folder).stdout
    assert "its teacher: k-NN" in text and "times as fast" in text
    lost = summary | {"classes": {"cat": {"points": -50, "result": "worse"}}}
    assert "Lost in k-NN: cat (-50), against the teacher." in " ".join(verdict_sentences(lost))


def test_the_command_names_its_teacher_and_claims_no_score_without_labels(dino, images, teacher):
    result = dino("train", "distill", "--data", images, "--teacher", teacher, "--set", *SETTINGS)
    assert f"The teacher is {teacher}" in result.stderr
    assert "it is not known" in result.stdout and "times as fast" in result.stdout
    assert f"part of its teacher, {teacher.name}" in Path("runs/distill/report.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize("step", [2, 7])
def test_a_resume_is_exact_and_needs_no_teacher(images, teacher, unbroken, step):
    shutil.copy(teacher, "gone.safetensors")
    with pytest.raises(Crash):
        start(images, "gone.safetensors").train([Crash(step)])
    Path("gone.safetensors").unlink()
    summary = start(images, "gone.safetensors").train()
    assert outcome("run") == outcome(unbroken[1])
    assert summary["versus_teacher"]["knn"] == unbroken[0]["versus_teacher"]["knn"]


def test_the_stored_recipe_repeats_the_run_on_one_rank_and_on_two(unbroken):
    dinocli.train(unbroken[1] / "recipe.yaml", out="again", device="cpu")
    assert outcome("again") == outcome(unbroken[1])
    result = run_dino("train", unbroken[1] / "recipe.yaml", "-o", "two", "--ranks", 2)
    assert result.returncode == 0, result.stderr
    one, two = (
        [row.get("loss", 0) for row in read_metrics(Path(run, "metrics.jsonl"))] for run in ("again", "two")
    )
    assert two == pytest.approx(one, rel=2e-3)


def test_bands_follow_the_teacher_or_are_named(weights):
    Path("d").mkdir()
    for index in range(12):
        pixels = np.random.default_rng(index).integers(0, 300 * (index + 1), (16, 16, 5), np.uint16)
        tifffile.imwrite(f"d/{index}.tif", pixels, photometric="minisblack", planarconfig="contig")
    inputs = Preprocessing(16, (0.3,) * 5, (0.2,) * 5, (0, 4000), 5, fit="squash")
    five = saved("five.safetensors", channels=5, preprocessing=inputs)
    assert planned("d", five, "crops.global.size=16").preprocessing == inputs
    with pytest.raises(UserError, match=r"data\.rgb_bands"):
        planned("d", five, f"model.init={weights}")
    with pytest.raises(UserError, match="takes 5 bands"):
        planned("d", five, "data.channels=3")
    rgb = "data.rgb_bands=[3, 2, 1]"
    start("d", five, "a", f"model.init={weights}", rgb, labels=False).train()
    start("d", weights, "b", "data={channels: 5, range: auto}", rgb, labels=False).train()
    assert dinocli.embed("d", "a").embeddings.shape == dinocli.embed("d", "b").embeddings.shape == (12, 32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["distill.teacher=null"], "Give --teacher"),
        (["model.depth=13"], "model.depth comes to 13"),
        (["model.arch=tiny"], "model.width comes to 192"),
        (["model.patch_size=8"], "model.patch_size is 8"),
        (["model={width: 20, heads: 3}"], "3 heads do not divide"),
        (["refine.keep=0.5"], "refine.keep has no effect"),
    ],
)
def test_a_student_that_cannot_be_made_is_refused(images, teacher, settings, message):
    with pytest.raises(UserError, match=message):
        planned(images, teacher, *settings)


def test_other_methods_refuse_a_teacher_and_a_run_never_overwrites_its_own(dino, images, teacher, unbroken):
    assert "distill.teacher" in dino("train", "demo", "--teacher", teacher, status=2).stderr
    shutil.copytree(unbroken[1], "run")
    arguments = "--data", images, "--teacher", "run", "-o", "run", "--overwrite", "--set", *SETTINGS
    assert "would overwrite" in dino("train", "distill", *arguments, status=2).stderr
    assert outcome("run") == outcome(unbroken[1])


def test_the_teachers_licence_goes_with_another_student(images, weights):
    model = random_model()
    model.origin = {"licence": "dinov3-license"}
    save_weights(model, Path("t.safetensors"))
    assert planned(images, "t.safetensors").origin == {"licence": "dinov3-license"}
    assert planned(images, "t.safetensors", f"model.init={weights}").origin == {
        "teacher licence": "dinov3-license"
    }
