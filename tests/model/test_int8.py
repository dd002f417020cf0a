import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import dinocli
from dinocli.errors import DinoError, UserError
from dinocli.hardware import choose_hardware
from dinocli.model.vit.int8 import Int8Linear
from dinocli.weights.native import save_weights
from tests.helpers import ROOT, random_model
from tests.support.models import KINDS


@given(seed=st.integers(0, 2**32), large=st.sampled_from([1, 300]), offset=st.sampled_from([0, 50]))
def test_a_layer_is_close_to_float_even_with_large_channels(seed, large, offset):
    torch.manual_seed(seed)
    weight, bias, (first, x) = torch.randn(48, 64), torch.randn(48), torch.randn(2, 3, 50, 64)
    for rows in (first, x):
        rows[..., 5] *= large
        rows[..., 9] += offset
    weight[:, 5] /= large
    layer, wanted = Int8Linear(weight, bias), F.linear(x, weight, bias)
    layer(first)
    assert 0 < (layer(x) - wanted).norm() / (wanted - wanted.mean((0, 1))).norm() < 0.03


def test_the_largest_products_do_not_overflow():
    layer, x = Int8Linear(torch.ones(64, 64), torch.zeros(64)), torch.ones(4, 64)
    layer(torch.tensor([[1.0], [-1.0]]).expand(2, 64))
    x[:, 0] = 0
    torch.testing.assert_close(layer(x), torch.full((4, 64), 63.0), rtol=1 / 126, atol=0)  # half a level


@pytest.mark.parametrize("inputs", [31, 64, 385, 1536, 4096])
@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize(("apart", "tolerance"), [(False, 1 / 126), (True, 1e-5)])
def test_large_weights_do_not_overflow_however_they_are_paired(inputs, rows, apart, tolerance):
    first = torch.randint(2, (48, inputs // 2 + 1), generator=torch.Generator().manual_seed(0))
    weight = torch.stack([first, 1 - first], dim=2).flatten(1)[:, :inputs].float()
    if apart:  # then no bit of the weights is given up
        weight[:, 1:] *= 1 - weight[:, :-1]
    layer, x = Int8Linear(weight, torch.zeros(48)), torch.ones(rows, inputs)
    layer(torch.tensor([[1.0], [-1.0]]).expand(2, inputs))
    x[:, 0] = 0
    torch.testing.assert_close(layer(x), x @ weight.T, rtol=tolerance, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pool", ["cls", "patches"])
def test_every_kind_of_block_agrees_with_float_whatever_the_batch(images, kind, pool):
    model = random_model(depth=4, **kind)
    plain, together, alone = (
        dinocli.embed(images, model, pool=pool, l2=True, precision=precision, batch_size=size).embeddings
        for precision, size in (("fp32", 36), ("int8", 36), ("int8", 1))
    )
    assert not np.array_equal(plain, together) and (plain * together).sum(-1).min() > 0.995
    # Float rounding follows the batch, and now and then tips a value into the next level.
    assert np.median(np.abs(alone - together)) < 1e-6 and (alone * together).sum(-1).min() > 0.9999


@pytest.mark.parametrize("name", ["attn.qkv.bias", "mlp.fc1.weight", "norm2.weight"])
def test_a_broken_weight_is_not_hidden_by_the_cast_to_bytes(images, name):
    model = random_model(depth=3)
    model.backbone.blocks[1].get_parameter(name).detach().view(-1)[-1] = torch.nan
    with pytest.raises(DinoError, match="not finite"):
        dinocli.embed(images, model, precision="int8")


def test_it_is_never_chosen_and_is_refused_where_it_cannot_run(dino):
    assert choose_hardware().precision != "int8"
    with pytest.raises(UserError, match="--device cpu"):
        choose_hardware("cuda", "int8")
    assert "train.precision" in dino("train", "demo", "--precision", "int8", status=2).stderr


@pytest.mark.parametrize(("seconds", "warns"), [(0.5, False), (2, True)])
def test_the_user_is_told_where_it_is_slower(dino, images, weights, monkeypatch, seconds, warns):
    def timed(blocks, hardware, *_):
        return seconds if hardware.precision == "int8" else 1

    monkeypatch.setattr("dinocli.model.vit.int8.seconds_for", timed)
    errors = dino("knn-eval", images, "-m", weights, "--precision", "int8").stderr
    assert ("2.0 times as long" in errors) == warns and ("Leave out --precision int8" in errors) == warns


@pytest.mark.parametrize(("kind", "more"), [(KINDS[1], []), (KINDS[2], ["--raw-input"])])
def test_the_onnx_graph_is_in_integers_and_agrees_with_embed(dino, images, kind, more):
    save_weights(random_model(depth=3, **kind), Path("m.safetensors"))
    arguments = "-f", "onnx", "-o", "m.onnx", "--int8", "--calibrate", images, "--json", *more
    result = json.loads(dino("export", "m.safetensors", *arguments).stdout)
    assert 0.995 < result["agreement"]["lowest_cosine"] < 1 and result["checked_with"] == "onnxruntime"
    graph = onnx.load("m.onnx").graph
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 6
    assert not [
        each.name
        for each in graph.initializer
        if each.name.endswith("blocks.0.attn.qkv.weight") and each.data_type == 1
    ]
    if not more:
        session, pixels = (
            onnxruntime.InferenceSession("m.onnx"),
            np.random.default_rng(0).normal(size=(5, 3, 16, 16)),
        )
        together, alone = (
            session.run(["cls"], {"pixel_values": np.float32(part)})[0] for part in (pixels, pixels[:1])
        )
        np.testing.assert_allclose(together[:1], alone, atol=1e-5)
    assert "quantised" in dino("info", "m.onnx", status=2).stderr


@pytest.mark.parametrize("options", ["-f onnx --int8", "-f onnx --calibrate x", "-f hf --int8 --calibrate x"])
def test_int8_export_needs_onnx_and_images(dino, weights, options):
    assert "--int8" in dino("export", weights, "-o", "out", *options.split(), status=2).stderr


@pytest.mark.hub
def test_the_released_model_keeps_its_features(released):
    model = released("facebook/dinov2-small")
    pictures = sorted((ROOT / "docs").glob("*.png"))
    plain, ours = (
        dinocli.embed(pictures, model, l2=True, precision=each).embeddings for each in ("fp32", "int8")
    )
    assert (plain * ours).sum(1).mean() > 0.99
