import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import dinocli
from dinocli.data.preprocessing import Preprocessing
from dinocli.weights import export
from dinocli.weights.loading import load_model
from dinocli.weights.native import save_weights
from tests.helpers import TINY, assert_all_close, picture, random_model
from tests.support.models import features_in_timm, features_in_transformers
from tests.support.runtimes import assert_plain

VARIANTS = {
    "plain": {"model.layerscale": None},
    "registers": {
        "model": {"registers": 2, "ffn": "swiglu", "width": 44},
        "data": {"mean": [0.2, 0.5, 0.7], "std": [0.4, 0.3, 0.1]},
    },
}


@pytest.fixture(scope="module", params=VARIANTS)
def run(request, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    dinocli.train(
        TINY,
        images,
        out=folder,
        overrides={"optimizer.lr": 0.02, "teacher.momentum": 0, **VARIANTS[request.param]},
    )
    return folder


def features_in_onnxruntime(path, images):
    session = onnxruntime.InferenceSession(path)
    settings = json.loads(session.get_modelmeta().custom_metadata_map["dinocli"])["preprocessing"]
    (only_input,), size = session.get_inputs(), settings["size"]
    assert settings["fit"] == "squash"
    resized = np.stack([image.resize((size, size), Image.Resampling.BICUBIC) for image in images])
    pixels = (resized / 255 - settings["mean"]) / settings["std"]
    return torch.from_numpy(
        session.run(["cls"], {only_input.name: pixels.transpose(0, 3, 1, 2).astype(np.float32)})[0]
    )


OUTSIDE = {"hf": features_in_transformers, "timm": features_in_timm, "onnx": features_in_onnxruntime}


@pytest.mark.parametrize(
    ("form", "size"), [("hf", 16), ("hf", 28), ("timm", 16), ("timm", 12), ("timm", 28), ("onnx", 28)]
)
def test_a_model_trained_here_gives_the_same_features_elsewhere(dino, run, form, size):
    result = json.loads(
        dino("export", run, "--format", form, "-o", "it's out", "--size", size, "--json").stdout
    )
    assert result["max_difference"] < 1e-4 and result["checked_with"]
    pictures = [picture(seed, (40, 40)) for seed in range(5)]
    for index, image in enumerate(pictures):
        image.save(f"{index}.png")
    ours = dinocli.embed([f"{index}.png" for index in range(5)], run, size=size, precision="fp32").embeddings
    with torch.no_grad():
        # Resizers may round a few pixels differently.
        assert F.cosine_similarity(OUTSIDE[form]("it's out", pictures), torch.from_numpy(ours)).min() > 0.9999
    names = {}
    exec(result["snippet"], names)
    assert names["features"].shape == (1, ours.shape[1])


@pytest.mark.parametrize(("form", "path"), [("hf", "out"), ("dinov2", "out.pth")])
def test_an_export_loads_here_again_with_its_preprocessing(dino, form, path):
    model = random_model(preprocessing=Preprocessing(24, (0.1, 0.2, 0.3), (1, 2, 3), (0, 4095)), registers=1)
    save_weights(model, Path("m.safetensors"))
    assert "will not scale pixels" in dino("export", "m.safetensors", "--format", form, "-o", path).stderr
    loaded = load_model(path)
    assert (loaded.arch, loaded.preprocessing) == (model.arch, model.preprocessing)
    assert_all_close(loaded.state_dict(), model.state_dict(), 0)


@pytest.mark.parametrize("changes", [{}, {"registers": 2, "ffn": "swiglu"}, {"rotary_base": 100.0}])
def test_every_export_gives_the_same_features_when_loaded_back(dino, images, changes):
    model = random_model(norm_eps=1e-5 if "rotary_base" in changes else 1e-6, **changes)
    for block in model.backbone.blocks:  # equal tensors, which an ONNX optimiser would merge
        block.norm1.reset_parameters()
    save_weights(model, Path("m.safetensors"))
    wanted = dinocli.embed(images, model, pool="cls+mean", precision="fp32").embeddings
    paths = {"hf": "hf", "timm": "timm", "onnx": "m.onnx"} | (
        {} if "rotary_base" in changes else {"dinov2": "m.pth"}
    )
    for form, path in paths.items():
        dino("export", "m.safetensors", "--format", form, "-o", path)
        found = dinocli.embed(images, path, pool="cls+mean", precision="fp32").embeddings
        np.testing.assert_allclose(found, wanted, atol=1e-4, err_msg=form)


def test_timm_gets_the_whole_position_table_and_the_same_features_at_its_size(dino):
    model = random_model(grid=12)
    save_weights(model, Path("m.safetensors"))
    assert json.loads(dino("export", "m.safetensors", "-f", "timm", "-o", "t", "--json").stdout)[
        "checked_with"
    ]
    ours = model.backbone.pos_embed[0].detach()
    # A table that is cut down to the model's 4 × 4 and enlarged again has a cosine below 0.3.
    larger = timm.create_model("local-dir:t", pretrained=True, img_size=48)
    assert F.cosine_similarity(larger.pos_embed[0], ours).mean() > 0.5


def test_the_onnx_backbone_runs_in_opencv(dino, weights):
    dino("export", weights, "--format", "onnx", "-o", "m.onnx")
    assert_plain("m.onnx")
    pixels = torch.randn(1, 3, 16, 16)
    network = cv2.dnn.readNetFromONNX("m.onnx")
    network.setInput(pixels.numpy())
    np.testing.assert_allclose(
        network.forward("cls"), load_model(str(weights))(pixels).cls.detach(), atol=1e-4
    )


def test_other_onnx_files_are_refused_with_the_cause(dino, weights):
    dino("export", weights, "--format", "onnx", "-o", "m.onnx")
    file = onnx.load("m.onnx")
    file.graph.initializer[0].name = "folded"
    onnx.save(file, "folded.onnx")
    del file.metadata_props[:]
    onnx.save(file, "foreign.onnx")
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:5000])
    for name, said in {"folded": "folded into", "foreign": "not written by dino", "cut": "damaged"}.items():
        assert said in dino("info", f"{name}.onnx", status=2).stderr


def test_metas_format_has_the_names_and_shapes_of_metas_own_weights(dino):
    from safetensors.torch import load_file

    from tests.helpers import ROOT

    save_weights(random_model(width=24, registers=2, ffn="swiglu"), Path("m.safetensors"))
    dino("export", "m.safetensors", "--format", "dinov2", "-o", "m.pth")
    golden, prefix = load_file(ROOT / "tests/golden/step-sinkhorn.safetensors"), "teacher.backbone."
    theirs = {
        name.removeprefix(prefix): tensor.shape for name, tensor in golden.items() if name.startswith(prefix)
    }
    assert {name: tensor.shape for name, tensor in torch.load("m.pth", weights_only=True).items()} == theirs


def test_without_the_library_export_says_that_it_did_not_check(dino, weights, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda _: None)
    result = dino("export", weights, "--format", "hf", "-o", "out")
    assert (
        "Not checked, because transformers is not installed" in result.stderr and "AutoModel" in result.stdout
    )
    assert "2 registers" in Path("out/README.md").read_text(encoding="utf-8")


def test_an_export_that_fails_its_check_is_not_written(dino, weights, monkeypatch):
    form = export.FORMATS["timm"]
    wrong = replace(form, write=lambda _, *rest: form.write(random_model(seed=1, registers=2), *rest))
    monkeypatch.setitem(export.FORMATS, "timm", wrong)
    assert "differ by up to" in dino("export", weights, "--format", "timm", "-o", "out", status=1).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("form", ["timm", "dinov2"])
def test_a_model_that_the_format_cannot_express_is_refused(dino, form):
    save_weights(random_model(norm_eps=1e-5), Path("m.safetensors"))
    assert "1e-05" in dino("export", "m.safetensors", "--format", form, "-o", "out.pth", status=2).stderr


def test_nothing_of_the_users_is_lost(dino, weights):
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    Path("out/other").write_text("mine")
    assert "--overwrite" in dino("export", weights, "--format", "hf", "-o", "out", status=2).stderr
    assert Path("out/README.md").read_text() == "mine"
    dino("export", weights, "--format", "hf", "-o", "out", "--overwrite")
    assert Path("out/other").exists() and Path("out/config.json").exists()
    assert "never replaced" in dino("export", weights, "--format", "onnx", "-o", weights, status=2).stderr
    assert "16 or 20" in dino("export", weights, "--format", "hf", "-o", "new", "--size", 18, status=2).stderr


@pytest.mark.parametrize(("fault", "status"), [(TypeError, 1), (ImportError, 0)])
def test_only_a_library_that_will_not_import_excuses_the_check(dino, weights, monkeypatch, fault, status):
    def fail(*_):
        raise fault("unexpected keyword")

    monkeypatch.setitem(export.FORMATS, "timm", replace(export.FORMATS["timm"], run_exported=fail))
    result = dino("export", weights, "--format", "timm", "-o", "out", status=status)
    assert "unexpected keyword" in result.stderr and Path("out").exists() == (status == 0)
