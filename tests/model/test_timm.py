"""timm's networks as students, with timm as the judge."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

import dinocli
from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.model.timm_network import TimmArchitecture
from dinocli.weights.native import save_weights
from tests.helpers import make_plan, random_model, run_dino
from tests.support.distilling import planned, start
from tests.support.runs import Crash, outcome

RESNET = "model.arch=timm/test_resnet"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "teacher.safetensors"
    save_weights(random_model(preprocessing=Preprocessing(48), patch_size=8), path)
    return path


@pytest.fixture(scope="module")
def student(images, teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("student")
    start(images, teacher, folder, RESNET).train()
    return folder


def timms_folder(name):
    torch.manual_seed(0)
    theirs = timm.create_model(name)
    theirs(torch.randn(2, *theirs.pretrained_cfg["input_size"]))  # moves BatchNorm's statistics
    save_for_hf(theirs.eval(), name)
    theirs.reset_classifier(0)
    return theirs


def timms_features(model, paths):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return model(torch.stack([transform(Image.open(path)) for path in paths])).numpy()


# With BatchNorm; with LayerNorm; with a head that widens; channels last, of one size, with unstored buffers.
@pytest.mark.parametrize(
    "name", ["test_resnet", "test_convnext", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"]
)
def test_a_folder_embeds_as_in_timm(images, name):
    theirs, paths = timms_folder(name), sorted((images / "red").iterdir())[:2]
    wanted = timms_features(theirs, paths)
    ours = dinocli.embed(paths, name, precision="fp32", fit="crop").embeddings
    np.testing.assert_allclose(ours, wanted, atol=0.02 * np.abs(wanted).max())
    side = theirs.pretrained_cfg["input_size"][1] // 32
    assert dinocli.embed(paths, name, pool="patches").embeddings.shape == (2, side, side, wanted.shape[1])
    if theirs.pretrained_cfg["fixed_input_size"]:
        with pytest.raises(UserError, match="size of 224 only"):
            dinocli.embed(paths, name, size=256)


def test_a_folder_that_lacks_a_tensor_is_refused():
    timms_folder("test_resnet")
    config = json.loads(Path("test_resnet/config.json").read_text())
    for name, message in (("resnet18", "not a whole resnet18"), ("local-dir:x", "has no architecture")):
        Path("test_resnet/config.json").write_text(json.dumps(config | {"architecture": name}))
        with pytest.raises(UserError, match=message):
            dinocli.load_model("test_resnet")
    Path("test_resnet/config.json").write_text(json.dumps(config | {"model_args": {"global_pool": "max"}}))
    with pytest.raises(UserError, match="pools its features otherwise"):
        dinocli.load_model("test_resnet")


def test_a_student_starts_from_the_folders_weights_and_normalisation(images, teacher):
    theirs = timms_folder("test_resnet")
    plan = planned(images, teacher, "model.init=test_resnet")
    assert (plan.preprocessing.size, plan.preprocessing.mean) == (64, theirs.pretrained_cfg["mean"])
    torch.testing.assert_close(plan.first_network().backbone.network.state_dict(), theirs.state_dict())


def test_a_resume_is_exact_and_the_stored_recipe_repeats_the_run(images, teacher, student):
    with pytest.raises(Crash):
        start(images, teacher, "run", RESNET).train([Crash(6)])
    start(images, teacher, "run", RESNET).train()
    dinocli.train(student / "recipe.yaml", out="again", device="cpu")
    assert outcome("run") == outcome("again") == outcome(student)
    counts = [
        each for name, each in dinocli.load_model("run/last.safetensors").named_buffers() if "tracked" in name
    ]
    assert set(map(int, counts)) == {12}  # only the steps moved the statistics


def test_batch_norm_on_part_of_a_batch_is_named_and_ranks_share_its_statistics(images, student):
    result = run_dino(
        "train",
        student / "recipe.yaml",
        "-o",
        "two",
        "--ranks",
        2,
        "--json",
        "--set",
        "train.micro_batch_size=auto",
    )
    assert result.returncode == 0 and "BatchNorm, which will see 4" in result.stderr
    scored = json.loads(
        run_dino("knn-eval", images, "-m", "two/last.safetensors", "--precision", "fp32", "--json").stdout
    )
    assert scored["models"][0]["results"][0]["top1"] == json.loads(result.stdout)["knn"]["last"]


def test_an_images_features_do_not_depend_on_its_batch(images, student):
    alone, together = (dinocli.embed(images, student, batch_size=size, precision="fp32") for size in (1, 36))
    np.testing.assert_allclose(alone.embeddings, together.embeddings, atol=1e-4)


def test_it_exports_to_timm_and_onnx(dino, images, student):
    last = student / "last.safetensors"
    ours = dinocli.embed(images, last, precision="fp32")
    dino("export", last, "-f", "timm", "-o", "out")
    theirs = timms_features(timm.create_model("local-dir:out", pretrained=True).eval(), ours.paths)
    np.testing.assert_allclose(ours.embeddings, theirs, atol=0.02 * np.abs(theirs).max())
    assert np.array_equal(dinocli.embed(images, "out", precision="fp32").embeddings, ours.embeddings)
    arguments = "-f", "onnx", "-o", "m.onnx", "--raw-input", "--check-on", images, "--json"
    assert json.loads(dino("export", last, *arguments).stdout)["agreement"]["lowest_cosine"] > 0.999
    assert np.array_equal(dinocli.embed(images, "m.onnx", precision="fp32").embeddings, ours.embeddings)
    assert "test_resnet" in dino("info", student).stdout
    assert "Use --format timm or onnx" in dino("export", student, "-f", "hf", "-o", "hf", status=2).stderr
    assert "int8 is for" in dino("embed", images, "-m", student, "--precision", "int8", status=2).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "model.depth=3",
        "model.drop_path=0.1",
        "model.frozen_blocks=1",
        "model.registers=2",
        "optimizer.layer_decay=0.8",
        "train.parallel=fsdp",
        "distill.centre_on=9",
        "crops.global.size=48",
    ],
)
def test_what_it_cannot_follow_is_refused(images, teacher, setting):
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        planned(images, teacher, RESNET, setting)


def test_other_methods_and_unknown_names_are_refused(images, teacher, student):
    for settings in ([RESNET], [f"model.init={student}"]):
        with pytest.raises(UserError, match="distill"):
            make_plan(images, *settings, recipe="refine")
    with pytest.raises(UserError, match="Did you mean resnet18"):
        planned(images, teacher, "model.arch=timm/resnet188")
    with pytest.raises(UserError, match="has no first blocks"):
        planned(images, student)


@pytest.mark.hub
def test_released_resnet_embeds_as_in_timm(images, released):
    name = "timm/resnet18.a1_in1k"
    ours = dinocli.embed(images / "red", released(name), precision="fp32", fit="crop", l2=True)
    theirs = timms_features(timm.create_model(name[5:], pretrained=True, num_classes=0).eval(), ours.paths)
    assert ((ours.embeddings * theirs).sum(1) / np.linalg.norm(theirs, axis=1)).min() > 0.999


def test_a_network_with_batch_norm_gets_a_higher_rate(images, teacher):
    plain, normed = (planned(images, teacher, "optimizer.lr.peak=auto", *more) for more in ([], [RESNET]))
    assert normed.recipe.optimizer.lr.peak == pytest.approx(15 * plain.recipe.optimizer.lr.peak)


def test_the_export_that_a_run_suggests_works(dino, images, teacher):
    sources = "--data", images, "--teacher", teacher
    said = dino("train", "distill", *sources, "--set", RESNET, "--set", "train.steps=2").stderr
    dino(*said[said.index("dino export") :].splitlines()[0].split()[1:])
    assert Path("runs/distill/timm/model.safetensors").exists()


@pytest.mark.parametrize("name", ["vit_tiny_r_s16_p8_224", "vit_wee_patch16_reg1_gap_256"])
def test_transformers_that_are_not_like_ours_are_left_to_timm(images, name):
    theirs, paths = timms_folder(name), sorted((images / "red").iterdir())[:2]
    wanted = timms_features(theirs, paths)
    ours = dinocli.embed(paths, name, precision="fp32", fit="crop").embeddings
    np.testing.assert_allclose(ours, wanted, atol=0.02 * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["mambaout_femto", "xcit_nano_12_p16_224"])
@torch.no_grad()
def test_patches_keep_their_places_on_input_that_is_not_square(name):
    backbone = replace(TimmArchitecture.named(name, 3), fixed_size=None).build()
    pixels = torch.randn(1, 3, 64, 128)
    theirs = backbone.network.forward_features(pixels)
    if name == "mambaout_femto":  # its head widens each place
        theirs = backbone.network.forward_head(theirs.reshape(-1, 1, 1, theirs.shape[3]))[None]
    patches = backbone.tokens(pixels).patches
    torch.testing.assert_close(patches, theirs.flatten(1, -2)[:, -patches.shape[1] :])
