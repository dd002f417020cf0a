"""Adapters, sharded checkpoints and bare weights, judged by the libraries that write them."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dinocli
from dinocli.errors import UserError
from dinocli.weights.loading import load_model
from dinocli.weights.model import tensors_of
from tests.helpers import assert_all_close, random_model
from tests.support.models import SIZES, V3, from_transformers, perturbed, save_transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@torch.no_grad()
def assert_same_cls(ours, theirs, channels=3, side=20):
    pixels = torch.randn(2, channels, side, side)
    expected = theirs(pixel_values=pixels).last_hidden_state[:, 0]
    torch.testing.assert_close(ours.backbone.cls_tokens(pixels), expected, atol=1e-4, rtol=1e-4)


def adapted(name, **settings):
    """Saves base/ and tuned/, and returns the backbone with its adapter."""
    saved = from_transformers(name)
    saved.save_pretrained("base")
    base = type(saved).from_pretrained("base")
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", **settings)).eval()
    for parameter in tuned.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    tuned.save_pretrained("tuned")
    return getattr(base, "dinov2", base)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("v3", {"lora_alpha": 12, "bias": "all"}),
        ("v3 plus", {"use_dora": True, "rank_pattern": {"q_proj": 2}}),
        ("v2 classifier", {"use_rslora": True, "modules_to_save": ["classifier", "layernorm"]}),
    ],
)
def test_a_lora_adapter_computes_what_peft_does(name, settings):
    theirs = adapted(name, **settings)
    for given in ("tuned", "tuned/adapter_model.safetensors"):
        assert_same_cls(load_model(given), theirs)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("tuned")
    assert load_model("tuned").size == 32


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"base_model_name_or_path": None}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": "/gone/base"}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "narrower"}, "does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(change, said):
    adapted("v3")
    save_transformers_model("narrower")
    config = Path("tuned/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=said):
        load_model("tuned")


def test_rotary_keys_keep_their_bias_in_training_and_exports(dino, images):
    theirs = perturbed(transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**SIZES | V3, key_bias=True)))
    theirs.save_pretrained("m")
    assert_same_cls(load_model("m"), theirs)
    settings = {"model.init": "m", "train": {"steps": 2, "batch_size": 8}, "crops.global.size": 16}
    run = dinocli.train("refine", images, overrides=settings)["run"]
    dino("export", run, "-f", "hf", "-o", "hf")
    exported = transformers.AutoModel.from_pretrained("hf")
    assert exported.config.key_bias
    assert_same_cls(load_model(run), exported)
    assert "bias on its keys" in dino("export", run, "-f", "timm", "-o", "timm", status=2).stderr


def test_dinov3s_convnext_embeds_as_in_transformers():
    theirs = transformers.DINOv3ConvNextModel(transformers.DINOv3ConvNextConfig(layer_scale_init_value=0.5))
    theirs.eval().save_pretrained("m")
    ours = load_model("m")
    assert_same_cls(ours, theirs, side=64)
    assert ours.origin == {"licence": "dinov3-license"}
    transformers.DINOv3ConvNextConfig(depths=[1, 1, 1, 1]).save_pretrained("m")
    with pytest.raises(UserError, match="four ConvNeXts"):
        load_model("m")


def save_sharded(**seeds):
    backbones = {
        role: tensors_of(random_model(seed, width=64, heads=1).backbone) for role, seed in seeds.items()
    }
    state = {"model": {role: {"backbone": each} for role, each in backbones.items()}, "iteration": 9}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("ckpt", thread_count=2), no_dist=True)
    return backbones


def test_a_sharded_checkpoint_gives_its_teacher():
    teacher = save_sharded(student=1, teacher=0, model_ema=0)["teacher"]
    assert_all_close(tensors_of(load_model("ckpt").backbone), teacher, 0)


def test_a_teacher_and_another_average_are_refused():
    save_sharded(student=1, teacher=0, model_ema=2)
    with pytest.raises(UserError, match="several backbones"):
        load_model("ckpt")


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: Path("ckpt/__0_1.distcp").unlink(), "all of its shards"),
        (lambda: Path("ckpt/.metadata").unlink(), "hidden file"),
        (lambda: Path("ckpt/.metadata").write_bytes(b""), "cannot be read"),
        (lambda: Path("ckpt/.metadata").write_bytes(pickle.dumps(RunsCode())), "could run code"),
    ],
)
def test_a_damaged_sharded_checkpoint_is_refused(damage, said):
    save_sharded(teacher=0)
    damage()
    with pytest.raises(UserError, match=said):
        load_model("ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", ["Dinov2", "DINOv3ViT"])
@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels_load_with_and_without_a_configuration(kind, channels, caplog):
    sizes = SIZES | {"num_channels": channels, "num_attention_heads": 1}
    theirs = perturbed(getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)))
    theirs.save_pretrained("m", max_shard_size="100KB")
    configured = load_model("m")
    Path("m/config.json").unlink()
    image = np.random.default_rng(0).integers(0, 256, (1, 30, 30, channels), np.uint8)
    for ours in (configured, load_model("m")):
        assert_same_cls(ours, theirs, channels)
        assert dinocli.embed(image, ours, size=20).embeddings.shape == (1, 64)
    assert "0.449" in caplog.text and "are assumed" in caplog.text
