"""An ONNX file with one input of any batch size, and the position table baked for one image size."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError, optional_module
from dinocli.model.int8 import OnnxInt8Linear
from dinocli.weights.model import Model, backbone_from, describe, preprocessing_from, shapes_of
from dinocli.weights.native import architecture_from
from dinocli.weights.rebasing import with_table_for

INPUT, OUTPUTS, OPSET = "pixel_values", ["cls", "patches"], 18
WORDS = "preprocessing"  # the metadata key that tells a person how to prepare the input
_LARGEST_FILE = 2**31 - 2**26
_HEADER, _PREFIX = "dinocli", "backbone."


def write_file(model: Model, path: Path, size: int, calibration: Tensor | None = None) -> None:
    """With normalised pixels as `calibration`, the blocks are in int8."""
    for name in ("onnx", "onnxscript"):
        optional_module(name, "Exporting to ONNX")
    if sum(tensor.nbytes for tensor in model.parameters()) > _LARGEST_FILE:
        raise UserError(f"{model.name} is over the 2 GB that one ONNX file can hold. Use --format hf.")
    baked = with_table_for(model, size)
    if calibration is not None:
        baked.vit.quantise(calibration, OnnxInt8Linear)
    for name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            baked,
            (torch.zeros(2, model.arch.channels, size, size),),
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    graph = program.model.graph
    # While they are inputs, the weights are not folded into nameless constants, so the file can be read back.
    graph.inputs.extend(each for name, each in graph.initializers.items() if name.startswith(_PREFIX))
    program.optimize()
    del graph.inputs[1:]
    for name in [name for name, each in graph.initializers.items() if not each.uses()]:
        del graph.initializers[name]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    program.model.metadata_props[_HEADER] = json.dumps(describe(baked))
    program.model.metadata_props[WORDS] = (
        f"{baked.preprocessing.in_words()} Give {INPUT} as float32 [images, channels, height, width]."
    )
    program.save(path, external_data=False)


def load_file(path: Path) -> Model:
    """The weights of our own export. Its graph is not run."""
    onnx = optional_module("onnx", "Reading an ONNX file")
    from google.protobuf.message import DecodeError

    try:
        file = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise UserError(f"{path} is damaged or not an ONNX file ({error}).") from error
    notes = {entry.key: entry.value for entry in file.metadata_props}
    if _HEADER not in notes:
        raise UserError(f"{path} was not written by dino export. Give the weights that it was made from.")
    header = json.loads(notes[_HEADER])
    arch = architecture_from(header["architecture"])
    tensors = {
        each.name.removeprefix(_PREFIX): torch.tensor(onnx.numpy_helper.to_array(each))
        for each in file.graph.initializer
        if each.name.startswith(_PREFIX) and not onnx.external_data_helper.uses_external_data(each)
    }
    # Inference does not read these, so the graph lacks them.
    unused = {
        name: torch.zeros(shape)
        for name, shape in shapes_of(arch).items()
        if name.endswith(("mask_token", "num_batches_tracked"))
    }
    try:
        backbone = backbone_from(arch, unused | tensors, str(path))
    except UserError as error:
        raise UserError(
            f"The weights in {path} have been quantised, folded into its graph, or changed. Give those "
            "that it was made from."
        ) from error
    preprocessing = preprocessing_from(header["preprocessing"])
    model = Model(backbone, preprocessing, str(path), header["step"], header.get("origin"))
    model.verdict = header.get("verdict")
    return model


def snippet(model: Model, path: str, size: int) -> str:
    return f"""\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path!r})
print(session.get_modelmeta().custom_metadata_map["{WORDS}"])
images = np.zeros((1, {size}, {size}, {model.arch.channels}), np.uint8)  # or your own, resized and cropped
pixels = ((images / 255 - {model.mean}) / {model.std}).transpose(0, 3, 1, 2)
features, patches = session.run(None, {{"{INPUT}": pixels.astype(np.float32)}})
"""


def open_session(path: Path) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def run_exported(model: Model, path: Path, pixels: Tensor) -> Tensor:
    cls, patches = map(torch.from_numpy, open_session(path).run(None, {INPUT: pixels.numpy()}))
    return torch.cat([cls[:, None], patches], dim=1)
