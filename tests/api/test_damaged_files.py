"""A damaged or absurd file is read if all of it is there, and is otherwise refused with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import dinocli
from dinocli.errors import UserError
from dinocli.weights.native import read_tensors, write_tensors
from tests.helpers import ROOT, picture, save, scene

V1 = ROOT / "tests/formats/v1"


def changed(source, change):
    metadata, tensors = read_tensors(source)
    header = json.loads(metadata["dinocli"])
    change(header, tensors)
    write_tensors(Path("changed.safetensors"), tensors, {"dinocli": json.dumps(header)})
    return "changed.safetensors"


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(weights, progressive):
    whole = save(Image.fromarray(scene(0, 64, 64)), Path("whole.jpg"), progressive=progressive).read_bytes()
    Path("open.jpg").write_bytes(whole[:-2])
    Path("cut.jpg").write_bytes(whole[:-200])
    found = dinocli.embed(["whole.jpg", "open.jpg", "cut.jpg"], weights)
    assert list(found.paths) == ["whole.jpg", "open.jpg"]
    np.testing.assert_allclose(*found.embeddings, atol=1e-5)


def test_an_ome_tiff_that_states_millions_of_planes(weights):
    sizes = 'SizeX="4" SizeY="4" SizeC="1" SizeZ="2000" SizeT="1000"'
    pixels = f'<Pixels ID="P" DimensionOrder="XYCZT" Type="uint8" {sizes}><TiffData/></Pixels>'
    text = f'<?xml version="1.0"?><OME><Image ID="Image:0">{pixels}</Image></OME>'
    tifffile.imwrite("o.ome.tif", np.zeros((4, 4), np.uint8), metadata=None, description=text)
    with pytest.raises(UserError, match="states 2,000,000 planes"):
        dinocli.embed("o.ome.tif", weights, strict=True)


def test_weights_that_state_more_blocks_than_they_hold(weights):
    with pytest.raises(UserError, match="states 2,000 blocks"):
        dinocli.load_model(changed(weights, lambda header, _: header["architecture"].update(depth=2000)))


def test_outlines_that_state_an_absurd_size(dino, weights):
    shapes = [{"label": "x", "points": [[1, 1], [20, 1], [20, 20]]}]
    for number in range(2):
        save(picture(number), Path(f"d/{number}.png"))
        text = json.dumps({"shapes": shapes, "imageWidth": 10**9, "imageHeight": 10**9})
        Path(f"d/{number}.json").write_text(text)
    assert "1,000,000,000" in dino("knn-eval", "d", "-m", weights, status=2).stderr


def test_a_header_that_is_nested_too_deeply(dino):
    write_tensors(Path("m.safetensors"), {}, {"dinocli": "[" * 100_000})
    assert "m.safetensors" in dino("info", "m.safetensors", status=2).stderr


def without_a_tensor(_, tensors):
    del tensors[min(name for name in tensors if name.startswith("head."))]


def with_narrower_tensors(_, tensors):
    for name, each in tensors.items():
        if name.startswith("head.") and each.ndim:
            tensors[name] = each[..., 1:].contiguous()


@pytest.mark.parametrize("task", ["classes", "anomalies", "masks"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda header, _: header["head"].update(settings={}),
        lambda header, _: header["head"].update(features={"size": "x"}),
        lambda header, _: header["head"].update(task=[]),
        without_a_tensor,
        with_narrower_tensors,
    ],
)
def test_a_damaged_predictor(dino, task, damage):
    model, out = changed(V1 / f"{task}.safetensors", damage), "out" if task == "masks" else "out.csv"
    command = "anomalies" if task == "anomalies" else "predict"
    said = dino(command, V1 / "images", "-m", model, "-o", out, status=2).stderr
    assert "damaged" in said or "not linear" in said
