"""An ONNX file with one input of any batch size, and the position table baked for one image size."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor

from dinocli.errors import UserError, optional_module
from dinocli.weights.model import Model, describe
from dinocli.weights.rebasing import with_table_for

INPUT, OUTPUTS = "pixel_values", ["cls", "patches"]
_LARGEST_FILE = 2**31 - 2**26


def write_file(model: Model, path: Path, size: int) -> None:
    for name in ("onnx", "onnxscript"):
        optional_module(name, "Exporting to ONNX")
    if sum(tensor.nbytes for tensor in model.parameters()) > _LARGEST_FILE:
        raise UserError(f"{model.name} is over the 2 GB that one ONNX file can hold. Use --format hf.")
    baked = with_table_for(model, size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            baked,
            (torch.zeros(2, model.arch.channels, size, size),),
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    program.model.metadata_props["dinocli"] = json.dumps(describe(baked))
    program.save(path, external_data=False)


def snippet(model: Model, path: str, size: int) -> str:
    return f"""\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path!r})
images = np.zeros((1, {size}, {size}, {model.arch.channels}), np.uint8)  # or your own, resized and cropped
pixels = ((images / 255 - {model.mean}) / {model.std}).transpose(0, 3, 1, 2)
features, patches = session.run(None, {{"{INPUT}": pixels.astype(np.float32)}})
"""


def run_exported(model: Model, path: Path, pixels: Tensor) -> Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    cls, patches = map(torch.from_numpy, session.run(None, {INPUT: pixels.numpy()}))
    return torch.cat([cls[:, None], patches], dim=1)
