"""Judging ONNX files by other runtimes than onnxruntime."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image


def clothes(count):
    """Real images, as one batch of mosaics that are larger than any test's model, and not square."""
    with zipfile.ZipFile(Path(__file__).parents[2] / "examples/fashion-mnist.zip") as archive:
        names = np.random.default_rng(0).choice(archive.namelist(), count * 6, replace=False)
        tiles = np.stack([Image.open(archive.open(name)).convert("RGB") for name in names])
    return tiles.reshape(count, 2, 3, 28, 28, 3).swapaxes(2, 3).reshape(count, 56, 84, 3)


def run_in_openvino(path, images):
    openvino = pytest.importorskip("openvino", reason="needs `pip install --no-deps openvino`")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return list(openvino.Core().compile_model(path, "CPU", settings)(images).values())


def share_alike(found, expected):
    assert found.shape == expected.shape
    if expected.dtype.kind != "f":
        return np.mean(found == expected)
    return np.isclose(found, expected, rtol=0.01, atol=0.005, equal_nan=True).mean()


def assert_plain(path):
    """The file has nothing that OpenVINO ignores, or that TensorRT or an older onnxruntime refuses."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import)
    assert not model.functions
    for node in model.graph.node:
        assert node.domain == "" and node.op_type != "CenterCropPad"
        assert not any(each.name == "antialias" and each.i for each in node.attribute)
