import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image

import dinocli
from dinocli.data.preprocessing import Preprocessing
from dinocli.weights import onnx as raw_input
from dinocli.weights.model import fingerprint
from dinocli.weights.native import save_weights
from tests.helpers import random_model, save

SHAPES = [(16, 16), (9, 13), (61, 40), (50, 171), (300, 200), (1, 70)]
RAW = "-f", "onnx", "-o", "m.onnx", "--raw-input"


def noise(shape, channels=3):
    """Fine detail, on which a wrong filter or an offset of one pixel shows."""
    return np.random.default_rng(shape).integers(0, 256, (*shape, channels), np.uint8)


def saved(preprocessing):
    model = random_model(preprocessing=preprocessing, channels=len(preprocessing.mean))
    save_weights(model, Path("m.safetensors"))
    return model


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(16),
        Preprocessing(16, (0.4,), (0.2,), channels=1, fit="squash", crop_share=0.875, resample="bilinear"),
        Preprocessing(16, fit="pad"),
    ],
    ids=lambda each: each.fit,
)
def test_the_graph_prepares_images_of_any_size_as_embed_does(dino, preprocessing):
    model = saved(preprocessing)
    result = json.loads(dino("export", "m.safetensors", *RAW, "--json").stdout)
    assert result["agreement"]["images"] == 32 and result["agreement"]["lowest_cosine"] > 0.999
    session = onnxruntime.InferenceSession("m.onnx")
    for shape in SHAPES:
        pixels = noise(shape, preprocessing.channels)
        Image.fromarray(pixels[..., 0] if preprocessing.channels == 1 else pixels).save("a.png")
        ours = dinocli.embed("a.png", model, pool="patches", precision="fp32").embeddings
        theirs = session.run(["patches"], {"image": pixels[None]})[0]
        cosines = F.cosine_similarity(torch.from_numpy(theirs[0]), torch.from_numpy(ours).flatten(0, 2))
        assert cosines.mean() > 0.999, shape
    names = {}
    exec(result["snippet"], names)
    assert names["features"].shape == (1, model.width)
    assert "uint8" in session.get_modelmeta().custom_metadata_map["preprocessing"]
    loaded = dinocli.load_model("m.onnx")
    loaded.backbone.mask_token = model.backbone.mask_token
    assert (loaded.preprocessing, fingerprint(loaded)) == (preprocessing, fingerprint(model))


def test_a_graph_that_disagrees_with_embed_is_not_written(dino, monkeypatch):
    saved(Preprocessing(16))
    save(Image.fromarray(noise((40, 90))), Path("d/a.png"))
    monkeypatch.setitem(raw_input._SIZING, "crop", raw_input._SIZING["squash"])
    assert "nothing was written" in dino("export", "m.safetensors", *RAW, "--check-on", "d", status=1).stderr
    assert not Path("m.onnx").exists()


@pytest.mark.parametrize(
    ("preprocessing", "arguments", "said"),
    [
        (Preprocessing(16, range=(0, 4095)), RAW, "4095"),
        (Preprocessing(16, (0.5,) * 5, (0.5,) * 5, channels=5), RAW, "--check-on"),
        (Preprocessing(16), ("-f", "hf", "-o", "m", "--raw-input"), "--format onnx"),
        (Preprocessing(16), (*RAW[:-1], "--check-on", "."), "--raw-input"),
    ],
)
def test_what_cannot_be_followed_is_refused(dino, preprocessing, arguments, said):
    saved(preprocessing)
    assert said in dino("export", "m.safetensors", *arguments, status=2).stderr


def test_a_graph_for_many_bands_takes_16_bit_files_as_it_says(dino):
    saved(Preprocessing(16, (0.5,) * 5, (0.2,) * 5, channels=5))
    pixels = np.random.default_rng(0).integers(0, 2**16, (30, 24, 5), np.uint16)
    tifffile.imwrite("a.tif", pixels, photometric="minisblack", planarconfig="contig")
    dino("export", "m.safetensors", *RAW, "--check-on", "a.tif")
    session = onnxruntime.InferenceSession("m.onnx")
    words = session.get_modelmeta().custom_metadata_map["preprocessing"]
    assert "by 257" in words and "RGB" not in words
    (theirs,) = session.run(["cls"], {"image": (pixels[None] / 257).round().astype(np.uint8)})
    np.testing.assert_allclose(theirs, dinocli.embed("a.tif", "m.safetensors").embeddings, atol=0.02)


def test_a_plain_graph_says_how_to_prepare_its_input(dino):
    saved(Preprocessing(16, range=(0, 4095)))
    dino("export", "m.safetensors", *RAW[:-1], "--size", 28)
    words = onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map["preprocessing"]
    for part in (
        "4095",
        "RGB",
        "short side is 32 px",
        "bicubic with antialiasing",
        "28 × 28",
        "0.485",
        "0.229",
    ):
        assert part in words
