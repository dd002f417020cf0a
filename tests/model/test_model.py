from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from dinocli.errors import UserError
from dinocli.hardware import Execution, Hardware
from dinocli.model.backbone import draw_scales, find_kept_rows, masked_readout
from dinocli.model.vit.cpu_blocks import CpuBlocks
from dinocli.model.vit.execution import choose_stack, cls_readout
from dinocli.model.vit.layers import Attention, AutogradBlocks
from dinocli.model.vit.transformer import Architecture
from dinocli.training.methods.dinov2.losses import Head
from tests import plain
from tests.helpers import random_model

CPU = torch.device("cpu")
seeds, sides = st.integers(0, 2**31), st.integers(1, 7)


@given(seeds, sides, sides, st.sampled_from([0, 2]), st.sampled_from(["mlp", "swiglu"]), st.booleans())
def test_any_grid_gives_the_plain_models_tokens(seed, rows, columns, registers, ffn, layerscale):
    backbone = random_model(seed, registers=registers, ffn=ffn, layerscale=layerscale).backbone
    pixels = torch.randn(2, 3, 4 * rows, 4 * columns)
    tokens = backbone.tokens(pixels)
    assert tokens.patches.shape == (2, rows * columns, 32)
    torch.testing.assert_close(tuple(tokens), plain.tokens(backbone, pixels), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(backbone.cls_tokens(pixels), tokens.cls)


@given(seeds, sides, sides, st.sampled_from([0, 2]))
def test_the_stem_as_matrix_products_equals_the_convolution_and_resize(seed, rows, columns, registers):
    backbone, pixels = (
        random_model(seed, registers=registers).backbone,
        torch.randn(2, 3, 4 * rows, 4 * columns),
    )
    with mock.patch("dinocli.model.vit.transformer._follows_transformers", return_value=False):
        products = backbone.to_tokens(pixels)
    torch.testing.assert_close(products, backbone.to_tokens(pixels))


@given(seeds, st.floats(0, 1))
def test_pruning_and_skipping_give_the_wanted_tokens(seed, share):
    backbone, rng = random_model(seed, registers=1).backbone, np.random.default_rng(seed)
    pixels, masks = torch.randn(6, 3, 16, 16), rng.random((6, 16)) < share
    scales = draw_scales(rng, [0.5, 0.5], 3, 2)
    wanted = backbone(
        pixels, masked_readout(masks, 2, masks.sum(1)), torch.tensor(masks), find_kept_rows(scales)
    )
    cls, patches = plain.tokens(backbone, pixels, torch.tensor(masks), torch.tensor(scales).flatten(0, 1))
    torch.testing.assert_close(wanted, torch.cat([cls, patches[torch.tensor(masks)]]), atol=1e-5, rtol=1e-4)


def test_the_last_block_feeds_forward_only_the_wanted_tokens():
    backbone, seen = random_model().backbone, []
    backbone.blocks[-1].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape))
    masks = np.arange(48).reshape(3, 16) % 10 == 0
    backbone(torch.randn(3, 3, 16, 16), masked_readout(masks, 1, masks.sum(1)))
    assert seen == [(3 + 5, 32)]


def test_the_cls_row_alone_has_the_whole_models_gradients():
    backbone, pixels, weights = random_model().backbone, torch.randn(3, 3, 16, 16), torch.randn(3, 32)
    short, whole = (
        torch.autograd.grad((cls * weights).sum(), list(backbone.blocks.parameters()))
        for cls in (backbone.cls_tokens(pixels), plain.tokens(backbone, pixels)[0])
    )
    torch.testing.assert_close(short, whole, atol=1e-5, rtol=1e-4)


def test_the_cls_row_alone_costs_what_is_planned():
    backbone, x = random_model(depth=1).backbone, torch.randn(1, 17, 32)
    with FlopCounterMode(display=False) as counter:
        backbone.from_tokens(x, cls_readout(1, CPU))
    assert counter.get_total_flops() == backbone.arch.flops(16, 1)[2]


@given(seeds, st.integers(1, 5))
def test_a_batch_gives_the_rows_of_its_images_one_by_one(seed, count):
    backbone, head, pixels = (
        random_model(seed).backbone,
        Head(32, 16, 8, 10, "scalar"),
        torch.randn(count, 3, 8, 12),
    )
    for compute in (backbone, lambda x: head(backbone.cls_tokens(x))):
        torch.testing.assert_close(
            compute(pixels), torch.cat([compute(one[None]) for one in pixels]), atol=1e-5, rtol=1e-4
        )


@given(seeds, st.floats(0.1, 20), st.sampled_from(["scalar", "per_prototype", "fixed"]))
def test_logits_lie_within_the_gain(seed, gain, kind):
    torch.manual_seed(seed)
    head = Head(6, 8, 2, 30, kind)
    assert (head.gain == 1).all() and head.gain.requires_grad == (kind != "fixed")
    assert head.gain.numel() == (30 if kind == "per_prototype" else 1)
    head.gain.data.fill_(gain)
    largest = (head(100 * torch.randn(9, 6)) @ head.scaled_prototypes().T).abs().max()
    assert 0.9 * gain < largest <= gain * (1 + 1e-5)


@given(seeds, st.integers(1, 9))
def test_a_fresh_layer_norm_standardises_each_row(seed, rows):
    torch.manual_seed(seed)
    normed = Architecture(32, 1, 2, 4, 2).build().norm(5 * torch.randn(rows, 32) + 3)
    torch.testing.assert_close(normed.mean(-1), torch.zeros(rows), atol=1e-5, rtol=0)
    torch.testing.assert_close(normed.var(-1, correction=0), torch.ones(rows), atol=1e-4, rtol=0)


def test_start_values():
    torch.manual_seed(0)
    backbone = Architecture(192, 1, 3, 4, 8, registers=4).build(layerscale=1e-5).requires_grad_(False)
    block = backbone.blocks[0]
    for tensor, std in (
        (block.mlp.fc1.weight, 0.02),
        (backbone.pos_embed, 0.02),
        (backbone.cls_token, 1e-6),
        (backbone.register_tokens, 1e-6),
    ):
        assert float(tensor.std()) == pytest.approx(std, rel=0.15)
    assert not backbone.mask_token.any() and not block.attn.qkv.bias.any() and (block.ls2.gamma == 1e-5).all()
    assert Architecture(1536, 40, 24, 14, 37, ffn="swiglu").hidden == 4096


@given(seeds, st.integers(1, 40), st.integers(1, 8), st.floats(0, 0.99))
def test_stochastic_depth_keeps_each_branchs_mean(seed, images, crops, rate):
    scales = draw_scales(np.random.default_rng(seed), [0, rate], images, crops)
    assert (scales[..., :2] == 1).all()
    np.testing.assert_allclose(scales.mean(axis=(0, 1)), 1, rtol=1e-5)


def test_stochastic_depth_drops_its_share_and_each_branch_on_its_own():
    dropped = draw_scales(np.random.default_rng(0), [0.3], 1600, 8) == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.005)
    assert dropped.all(axis=-1).mean() == pytest.approx(0.09, abs=0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Architecture(0, 1, 1, 4, 2), "width must be above 0"),
        (lambda: Architecture(10, 1, 3, 4, 2), "3 heads do not divide"),
        (lambda: Head(8, 0, 4, 4, "scalar"), "width must be above 0"),
        (lambda: Head(8, 8, 4, 0, "scalar"), "prototype count must be above 0"),
        (lambda: random_model()(torch.zeros(1, 3, 16, 15)), "multiples of 4"),
        (lambda: random_model()(torch.zeros(1, 1, 16, 16)), "not the shape"),
        (
            lambda: random_model().backbone(torch.zeros(1, 3, 16, 16), masks=torch.ones(1, 9).bool()),
            "do not fit",
        ),
    ],
)
def test_impossible_sizes_say_so(build, message):
    with pytest.raises(UserError, match=message):
        build()


class Rotary(Attention):
    pass


@pytest.mark.parametrize(
    "alter",
    [
        lambda block: setattr(block, "attn", Rotary(32, 2)),
        lambda block: block.attn.add_module("rope", torch.nn.Identity()),
        lambda block: block.attn.register_buffer("periods", torch.ones(4)),
        lambda block: block.register_parameter("extra", torch.nn.Parameter(torch.ones(4))),
        lambda block: setattr(block.attn.qkv, "bias", None),
    ],
)
def test_the_cpus_blocks_take_only_what_they_compute(alter):
    blocks, execution = random_model().backbone.body_blocks, Execution(Hardware(CPU, "fp32"))
    assert isinstance(choose_stack(blocks, execution, 17), CpuBlocks)
    alter(blocks[0])
    assert isinstance(choose_stack(blocks, execution, 17), AutogradBlocks)
    with pytest.raises(TypeError, match="does not compute"):
        CpuBlocks(blocks, torch.float32)
