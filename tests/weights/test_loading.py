import json
import os
import socket
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.weights import native as container
from dinocli.weights.loading import load_model
from dinocli.weights.model import describe, tensors_of
from dinocli.weights.native import save_weights
from tests.helpers import assert_all_close, random_model, run_dino
from tests.support.models import save_transformers_model


def assert_same_model(loaded, model):
    assert loaded.arch == model.arch
    assert_all_close(loaded.state_dict(), model.state_dict(), 0)


def test_our_file_carries_architecture_preprocessing_and_step(dino):
    model = random_model(
        preprocessing=Preprocessing(24, (0.1, 0.2, 0.3), (1, 2, 3), (0, 4095)), ffn="swiglu", norm_eps=1e-5
    )
    save_weights(model, Path("m.safetensors"))
    loaded = load_model("m.safetensors")
    assert_same_model(loaded, model)
    assert (loaded.preprocessing, loaded.step) == (model.preprocessing, 7)
    result = dino("info", "m.safetensors", "--json")
    assert (
        json.loads(result.stdout)["preprocessing"]["range"] == [0, 4095]
        and "m.safetensors (step 7)" in result.stderr
    )
    assert "SwiGLU" in dino("info", "m.safetensors").stdout


def test_a_run_gives_its_best_weights_or_else_its_last():
    for name in ("last", "best"):
        save_weights(random_model(), Path(f"run/{name}.safetensors"))
        assert load_model("run").source == f"run/{name}.safetensors"


@pytest.mark.parametrize("layout", ["backbone", "teacher", "chunked teacher"])
@pytest.mark.parametrize("changes", [{}, {"registers": 4, "ffn": "swiglu"}])
def test_metas_layouts(layout, changes):
    model = random_model(width=128, heads=2, depth=4, **changes)
    content = tensors_of(model.backbone)
    if "chunked" in layout:
        content = {
            (f"blocks.{int(name[7]) // 2}.{name[7:]}" if name.startswith("blocks") else name): t
            for name, t in content.items()
        }
    if "teacher" in layout:
        content = {
            "teacher": {f"backbone.{name}": t for name, t in content.items()}
            | {"dino_head.mlp.0.bias": torch.zeros(3)}
        }
    torch.save(content, "m.pth")
    loaded = load_model("m.pth")
    assert_same_model(loaded, model)
    assert loaded.size == 224


@pytest.mark.parametrize(("registers", "swiglu"), [(0, False), (3, True)])
def test_a_folder_that_transformers_saved(registers, swiglu):
    theirs, pixels = save_transformers_model("m", registers, use_swiglu_ffn=swiglu), torch.randn(2, 3, 12, 28)
    expected = theirs(pixels).last_hidden_state
    torch.testing.assert_close(
        tuple(load_model("m")(pixels)), (expected[:, 0], expected[:, 1 + registers :]), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "lacks .*norm.bias"),
        (lambda tensors, name: tensors.update(stray=torch.zeros(1)), "unexpected stray"),
        (lambda tensors, name: tensors.update({name: torch.zeros(5)}), r"norm.bias has the shape \[5\]"),
    ],
)
def test_loading_is_strict_in_every_format(damage, message):
    model = random_model(width=64, heads=1)
    ours = tensors_of(model.backbone)
    damage(ours, "norm.bias")
    torch.save(ours, "m.pth")
    container.save_container(Path("m.safetensors"), "weights", 1, describe(model), ours)
    save_transformers_model("m")
    theirs = {name: tensor.clone() for name, tensor in load_file("m/model.safetensors").items()}
    damage(theirs, "layernorm.bias")
    save_file(theirs, "m/model.safetensors")
    for name in ("m.pth", "m.safetensors", "m"):
        with pytest.raises(UserError, match=message):
            load_model(name)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/typo", "no model file or folder runs/typo"),
        ("vit/typo", "no model file or folder"),
        ("some/typo.pth", "no model file or folder"),
        ("dinov2-small", "has the form facebook/dinov2-small"),
        ("vit", "is a resnet model"),
        (".", "holds no model"),
        ("vit/config.json", "is not a model"),
        ("code.pth", "could run code"),
        ("resnet.pth", "not a DINO backbone"),
        ("cut.pth", "damaged"),
        ("cut.safetensors", "damaged"),
        ("foreign.safetensors", "not a DINO backbone"),
        ("future.safetensors", "format version 99"),
    ],
)
def test_what_is_not_a_model_is_refused_with_the_reason(name, message, weights):
    transformers.ResNetConfig().save_pretrained("vit")
    torch.save({"x": RunsCode()}, "code.pth")
    torch.save({"conv1.weight": torch.zeros(9)}, "resnet.pth")
    Path("cut.pth").write_bytes(Path("resnet.pth").read_bytes()[:300])
    Path("cut.safetensors").write_bytes(weights.read_bytes()[:-9])
    save_file({"x": torch.zeros(1)}, "foreign.safetensors")
    container.save_container(Path("future.safetensors"), "weights", 99, {}, {})
    with pytest.raises(UserError, match=message):
        load_model(name)
    assert not Path("ran").exists()


def test_without_a_network_a_cached_model_loads_and_another_gets_advice(tmp_path):
    cached = tmp_path / "cache" / "models--owner--cached"
    save_transformers_model(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        environment = os.environ | {
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ENDPOINT": endpoint,
            "NO_PROXY": "127.0.0.1",
        }
        found, missing = (run_dino("info", f"owner/{name}", env=environment) for name in ("cached", "other"))
    assert found.returncode == 0 and "width 32" in found.stdout
    assert (
        missing.returncode == 2 and "cannot be reached" in missing.stderr and "Retrying" not in missing.stderr
    )
