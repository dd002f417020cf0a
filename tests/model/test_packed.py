import numpy as np
import pytest
import torch

import dinocli
from dinocli.embedding.embedder import ready_for_inference
from dinocli.hardware import choose_hardware, cpu_has_bf16
from dinocli.model.vit.int8 import PackedLinear
from tests.helpers import random_model
from tests.support.models import KINDS

pytestmark = pytest.mark.skipif(not cpu_has_bf16(), reason="This CPU has no bf16 instructions.")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pool", ["cls", "patches"])
def test_every_kind_of_block_agrees_with_float(images, kind, pool):
    model = random_model(depth=4, **kind)
    before, packed, after = (
        dinocli.embed(images, model, pool=pool, l2=True, device="cpu", precision=each).embeddings
        for each in ("fp32", "bf16", "fp32")
    )
    assert not np.array_equal(before, packed) and (before * packed).sum(-1).min() > 0.999
    assert np.array_equal(before, after)


@pytest.mark.parametrize(("precision", "layers"), [("fp32", 0), ("bf16", 12), ("int8", 2)])
def test_what_is_packed(precision, layers):
    ready = ready_for_inference(random_model(depth=4), choose_hardware("cpu", precision))
    assert sum(isinstance(module, PackedLinear) for module in ready.modules()) == layers


@pytest.mark.parametrize(("tokens", "dtype"), [(257, torch.bfloat16), (1601, torch.float32)])
def test_int8_attends_in_bf16_only_where_that_is_faster(tokens, dtype):
    model = random_model(depth=2)
    block = ready_for_inference(model, choose_hardware("cpu", "int8")).vit.body_blocks[0]
    x = torch.randn(1, tokens, model.width, generator=torch.Generator().manual_seed(0))
    assert block.attn.project(x, None)[0].dtype == dtype
    assert torch.cosine_similarity(block(x), model.vit.body_blocks[0](x), dim=-1).min() > 0.995
