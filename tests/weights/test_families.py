"""Other programs' weights, judged by `transformers` and timm. Every tensor is random."""

import argparse
import json
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision import transforms

import dinocli
from dinocli.errors import UserError
from dinocli.weights.loading import load_model
from dinocli.weights.model import tensors_of
from tests.helpers import ROOT, TINY, assert_all_close, picture, random_model
from tests.support.models import (
    CROP,
    SQUARE,
    TRANSFORMERS,
    features_in_timm,
    features_in_transformers,
    from_transformers,
    perturbed,
)

TIMM = [
    "vit_small_patch16_224",
    "vit_small_patch14_dinov2",
    "vit_small_patch14_reg4_dinov2",
    "vit_giant_patch14_dinov2",
    "vit_small_patch16_dinov3",
    "vit_small_plus_patch16_dinov3_qkvb",
]


def from_timm(name, heads=4):
    arguments = {"embed_dim": 64, "depth": 2, "num_heads": heads, "patch_size": 4, "img_size": 20}
    arguments |= {"mlp_ratio": 5} if "giant" in name else {}  # its own gives an odd width here
    torch.manual_seed(0)
    model = perturbed(timm.create_model(name, **arguments, dynamic_img_size=True))
    model.pretrained_cfg |= {"input_size": (3, 20, 20)}
    timm.models._hub.save_for_hf(model, "m", model_args=arguments, safe_serialization=True)
    return model


def released_processor(name, side):
    """Of the kind that the family's released folders have."""
    square = {"height": side, "width": side}
    if name.startswith("v2"):
        return transformers.BitImageProcessor(size={"shortest_edge": round(side * 8 / 7)}, crop_size=square)
    return getattr(transformers, "ViTImageProcessor" if name == "v1" else "DINOv3ViTImageProcessor")(
        size=square
    )


def assert_same_tokens(ours, theirs, shapes=((20, 20), (12, 28))):
    for shape in shapes:
        pixels = torch.randn(2, 3, *shape)
        expected = theirs(pixels)
        with torch.no_grad():
            cls, patches = ours(pixels)
            torch.testing.assert_close(ours.backbone.cls_tokens(pixels), cls, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            (cls, patches), (expected[:, 0], expected[:, -patches.shape[1] :]), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("files", ["whole", "shards", "bin"])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_folders(name, files):
    theirs = from_transformers(name)
    theirs.save_pretrained("m", max_shard_size="100KB" if files == "shards" else "1GB")
    if files == "bin":
        Path("m/model.safetensors").unlink()
        torch.save(theirs.state_dict(), "m/pytorch_model.bin")
    backbone = getattr(theirs, "dinov2", theirs)
    more = {"interpolate_pos_encoding": True} if name == "v1" else {}
    assert_same_tokens(load_model("m"), lambda pixels: backbone(pixels, **more).last_hidden_state)
    processor = released_processor(name, 20)
    processor.save_pretrained("m")
    assert_same_from_a_file(
        lambda _, images: backbone(**processor(images, return_tensors="pt")).last_hidden_state[:, 0]
    )


def assert_same_from_a_file(features_in, folder="m", fit="crop"):
    picture(0, (90, 60)).save("a.png")
    ours = torch.from_numpy(dinocli.embed("a.png", folder, fit=fit, precision="fp32").embeddings)
    with torch.no_grad():
        assert F.cosine_similarity(features_in(folder, [picture(0, (90, 60))]), ours) > 0.999


@pytest.mark.parametrize("name", TIMM)
def test_timm_folders(name):
    theirs = from_timm(name)
    assert_same_tokens(load_model("m"), theirs.forward_features)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    assert_same_from_a_file(lambda _, images: theirs.forward_features(transform(images[0])[None])[:, 0])


def as_meta_prepares_it(theirs, is_v3, mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD):
    """A single file names no preprocessing, so the judge is its family's usual one, in torchvision."""
    cropping = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
    resizing = [transforms.Resize((256, 256))] if is_v3 else cropping
    transform = transforms.Compose([*resizing, transforms.ToTensor(), transforms.Normalize(mean, std)])
    return lambda _, images: theirs.forward_features(transform(images[0])[None])[:, 0]


@pytest.mark.parametrize("name", TIMM)
def test_timms_weights_alone(name):
    theirs = from_timm(name, heads=1)
    save_file(theirs.state_dict(), "alone.safetensors")
    # Nothing tells a bare DINO file of timm's from Meta's, so its table shrinks as in transformers.
    shapes = [(20, 20), *([] if name == TIMM[0] else [(12, 28)])]
    assert_same_tokens(load_model("alone.safetensors"), theirs.forward_features, shapes)
    assert_same_from_a_file(as_meta_prepares_it(theirs, "dinov3" in name), "alone.safetensors")


def test_metas_dinov3_file_as_timm_reads_it():
    model = random_model(width=64, heads=4, registers=4, ffn="swiglu", ffn_width=256, rotary_base=100.0)
    state = {"rope_embed.periods": (100 ** (torch.arange(4) / 4)).bfloat16()}
    for name, tensor in tensors_of(model.backbone).items():
        if ".w12." in name:
            state[name.replace("w12", "w1")], state[name.replace("w12", "w2")] = tensor.chunk(2)
        else:
            state[name.replace("register_tokens", "storage_tokens")] = tensor
        if name.endswith("qkv.bias"):
            state[name + "_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(64)
    torch.save(state, "dinov3_sat493m.pth")
    theirs, ours = from_timm(TIMM[-1]), load_model("dinov3_sat493m.pth")
    theirs.load_state_dict(timm.models.eva.checkpoint_filter_fn(state, theirs))
    assert_same_tokens(ours, theirs.forward_features)
    satellite = timm.get_pretrained_cfg("vit_large_patch16_dinov3.sat493m")
    assert (ours.mean, ours.std) == (satellite.mean, satellite.std)
    assert_same_from_a_file(
        as_meta_prepares_it(theirs, True, satellite.mean, satellite.std), "dinov3_sat493m.pth"
    )


def under(prefix, seed):
    tensors = tensors_of(random_model(seed, width=64, heads=1, layerscale=False).backbone)
    return {prefix + name: each for name, each in tensors.items() if name != "mask_token"}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: under("module.", 0), "Took module from"),
        (
            lambda: (
                {"student": under("module.backbone.", 1), "args": argparse.Namespace(arch="vit_small")}
                | {"teacher": under("backbone.", 0) | {"head.mlp.bias": torch.ones(1)}}
            ),
            "Took teacher.backbone from m.ckpt, and left student, teacher.head.",
        ),
        (
            lambda: {
                "epoch": 3,
                "state_dict": under("student_backbone.", 1) | under("teacher_backbone.vit.", 0),
            },
            "left state_dict.student_backbone",
        ),
    ],
)
def test_training_checkpoints_give_their_teacher(content, said, caplog):
    torch.save(content(), "m.ckpt")
    tensors = tensors_of(load_model("m.ckpt").backbone)
    assert not tensors.pop("mask_token").any() and said in caplog.text
    assert_all_close(tensors, under("", 0), 0)
    theirs = timm.create_model(
        TIMM[0], embed_dim=64, depth=2, num_heads=1, patch_size=4, img_size=16, num_classes=0
    )
    theirs.load_state_dict(under("", 0))
    assert_same_tokens(load_model("m.ckpt"), theirs.eval().requires_grad_(False).forward_features, [(16, 16)])
    theirs.set_input_size(img_size=(224, 224))
    assert_same_from_a_file(as_meta_prepares_it(theirs, False), "m.ckpt")


def test_two_backbones_and_no_teacher_are_refused():
    torch.save(under("left.", 0) | under("right.", 1), "m.pth")
    with pytest.raises(UserError, match="several backbones"):
        load_model("m.pth")


PROCESSORS = [
    ("Bit", {"size": SQUARE, "do_center_crop": False}),
    ("Bit", {"size": {"shortest_edge": 40}, "crop_size": CROP, "resample": 2}),
    ("Bit", {"size": SQUARE, "crop_size": CROP, "do_normalize": False}),
    ("ViT", {"size": SQUARE, "rescale_factor": 1 / 127.5}),
    ("DINOv3ViT", {"size": SQUARE, "image_mean": [0.43, 0.411, 0.296], "image_std": [0.213, 0.156, 0.143]}),
]


@pytest.mark.parametrize(("kind", "settings"), PROCESSORS)
def test_the_image_processor_is_followed_and_exported(dino, kind, settings, caplog):
    from_transformers("v3").save_pretrained("m")
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained("m")
    assert_same_from_a_file(features_in_transformers)
    assert "will differ" not in caplog.text
    for form, features_in in (("hf", features_in_transformers), ("timm", features_in_timm)):
        dino("export", "m", "-f", form, "-o", form)
        assert load_model(form).preprocessing == load_model("m").preprocessing
        assert_same_from_a_file(features_in, form, fit=None)


def test_what_is_not_followed_is_named(caplog):
    from_transformers("v3").save_pretrained("m")
    transformers.ViTImageProcessor(size={"height": 32, "width": 48}, resample=1).save_pretrained("m")
    load_model("m")
    assert "32 × 48" in caplog.text and "the filter 1" in caplog.text


@pytest.mark.parametrize(("recipe", "name"), [("refine", "v3"), ("adapt", "v3 plus")])
def test_dinov3_trains_and_exports_with_its_licence(dino, images, recipe, name):
    from_transformers(name).save_pretrained("m")
    settings = {"model.init": "m", "train": {"steps": 4, "batch_size": 8}, "crops.global.size": 16}
    settings |= {"optimizer.lr": 0.01} | (
        {"head.width": 32, "optimizer.head_warmup": 1} if recipe == "adapt" else {}
    )
    ours = dinocli.load_model(dinocli.train(recipe, images, overrides=settings)["run"])
    bias, before = (each.backbone.blocks[-1].attn.qkv.bias.chunk(3) for each in (ours, load_model("m")))
    assert not bias[1].any() and not torch.equal(bias[0], before[0])
    for form in ("hf", "timm", "onnx")[: 3 if recipe == "adapt" else 2]:
        result = json.loads(dino("export", f"runs/{recipe}", "-f", form, "-o", form, "--json").stdout)
        assert result["max_difference"] < 1e-4
    theirs = transformers.AutoModel.from_pretrained("hf").eval()
    for model in (ours, load_model("hf"), load_model("timm")):
        assert_same_tokens(model, lambda pixels: theirs(pixels).last_hidden_state)
    assert 'license_name: "dinov3-license"' in Path("hf/README.md").read_text(encoding="utf-8")
    dino("visualize", "attention", images, "-m", "hf", "-o", "a.png")
    dino("export", "hf", "-f", "dinov2", "-o", "m.pth", status=2)


def test_rotary_positions_from_scratch(dino, images):
    dino("train", TINY, "--data", images, "--set", "model.positions=rotary")
    assert not any("pos_embed" in name for name in load_model("runs/tiny").state_dict())
    assert (
        json.loads(dino("export", "runs/tiny", "-f", "hf", "-o", "hf", "--json").stdout)["max_difference"]
        < 1e-4
    )


@pytest.mark.parametrize("changes", [{}, {"registers": 2, "ffn": "swiglu"}])
def test_our_timm_export_loads_back(dino, changes):
    model = random_model(**changes)
    dinocli.weights.native.save_weights(model, Path("m.safetensors"))
    dino("export", "m.safetensors", "-f", "timm", "-o", "timm")
    assert load_model("timm").preprocessing == model.preprocessing
    assert_same_tokens(load_model("timm"), lambda x: model.backbone(x).detach(), [(16, 16)])


def test_version_2_of_the_weights_gives_its_stored_features():
    stored = ROOT / "tests/formats/v2"
    now = dinocli.embed(ROOT / "tests/formats/v1/images", stored / "rotary.safetensors", precision="fp32")
    then = torch.tensor(json.loads((stored / "rotary.json").read_text()))
    torch.testing.assert_close(torch.from_numpy(now.embeddings[:2]), then, atol=1e-4, rtol=0)
