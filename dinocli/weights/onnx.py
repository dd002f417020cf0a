"""Exporting to ONNX, with or without the preprocessing in the graph, and reading such a file back."""

import json
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dinocli.data.preprocessing import Resizer
from dinocli.errors import UserError, optional_module
from dinocli.files import parse_json
from dinocli.model.vit.int8 import OnnxInt8Linear
from dinocli.weights.model import (
    Model,
    backbone_from,
    describe,
    preprocessing_from,
    shapes_of,
    with_table_for,
)
from dinocli.weights.native import architecture_from
from dinocli.weights.onnx_resizing import DOMAIN, with_plain_resizing

INPUT = "pixel_values"
OUTPUTS = ["cls", "patches"]
OPSET = 18
_IR_VERSION = 8  # the first with that opset; a runtime refuses a file that claims a later one than it knows
WORDS = "preprocessing"  # the metadata key that tells a person how to prepare the input
_LARGEST_FILE = 2**31 - 2**26
_HEADER = "dinocli"
_PREFIX = "backbone."


def _gelu(x: Any, approximate: str = "none") -> Any:
    """The factors in the order that OpenCV knows. It crashes on the exporter's own."""
    from onnxscript import opset18 as op
    from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu

    if approximate != "none":
        return aten_gelu(x, approximate)
    root_of_two, one, half = (op.Constant(value_float=each) for each in (math.sqrt(2), 1.0, 0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root_of_two)), one)), half)


def _program(module: nn.Module, example: Tensor, outputs: list[str], varying: dict[int, Any]) -> Any:
    for name in ("onnx", "onnxscript"):
        optional_module(name, "Exporting to ONNX")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _LARGEST_FILE:
        raise UserError("The model is over the 2 GB that one ONNX file can hold. Use --format hf.")
    for name in ("torch.onnx", "onnx_ir", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(
            module.eval(),
            (example,),
            input_names=[INPUT],
            output_names=outputs,
            dynamic_shapes=(varying,),
            opset_version=OPSET,
            dynamo=True,
            custom_translation_table={torch.ops.aten.gelu.default: _gelu},
            optimize=False,
            verbose=False,
        )


def _tidy(graph: Any) -> None:
    for name in [name for name, each in graph.initializers.items() if not each.uses()]:
        del graph.initializers[name]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths


def traced(module: nn.Module, example: Tensor, outputs: list[str], sides_vary: bool = False) -> Any:
    """The ONNX model of a module that takes normalised pixels. `example` has two images or more."""
    sides = dict.fromkeys((2, 3) if sides_vary else (), torch.export.Dim.DYNAMIC)
    program = _program(module, example, outputs, {0: torch.export.Dim("batch")} | sides)
    program.optimize()
    _tidy(program.model.graph)
    return program.model_proto


def write_onnx(model: Model, path: Path, size: int, calibration: Tensor | None = None) -> None:
    """Write the graph. With normalised pixels as `calibration`, the blocks are in int8."""
    baked = with_table_for(model, size)
    if calibration is not None:
        baked.vit.quantise(calibration, OnnxInt8Linear)
    program = _program(
        baked, torch.zeros(2, model.arch.channels, size, size), OUTPUTS, {0: torch.export.Dim("batch")}
    )
    graph = program.model.graph
    # While they are inputs, the weights are not folded into nameless constants, so the file can be read back.
    graph.inputs.extend(each for name, each in graph.initializers.items() if name.startswith(_PREFIX))
    program.optimize()
    del graph.inputs[1:]
    _tidy(graph)
    program.model.metadata_props[_HEADER] = json.dumps(describe(baked))
    program.model.metadata_props[WORDS] = (
        f"{baked.preprocessing.in_words()} Give {INPUT} as float32 [images, channels, height, width]."
    )
    _save(program.model_proto, path)


def _save(graph: Any, path: Path) -> None:
    import onnx

    plain = with_plain_resizing(graph, OPSET)
    plain.ir_version = _IR_VERSION
    onnx.save(plain, path, format="protobuf")


def load_onnx(path: Path) -> Model:
    """The weights of our own export. Its graph is not run."""
    onnx = optional_module("onnx", "Reading an ONNX file")
    from google.protobuf.message import DecodeError

    try:
        file = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise UserError(f"{path} is damaged or not an ONNX file ({error}).") from error
    notes = {entry.key: entry.value for entry in file.metadata_props}
    if "task" in notes:
        raise UserError(
            f"{path} is a predictor for onnxruntime. Give the .safetensors that it was made from."
        )
    if _HEADER not in notes:
        raise UserError(f"{path} was not written by dino export. Give the weights that it was made from.")
    header = parse_json(notes[_HEADER])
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


def onnx_snippet(model: Model, path: str, size: int) -> str:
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


def run_onnx(model: Model, path: Path, pixels: Tensor) -> Tensor:
    cls, patches = map(torch.from_numpy, open_session(path).run(None, {INPUT: pixels.numpy()}))
    return torch.cat([cls[:, None], patches], dim=1)


RAW_INPUT = "image"
# Each makes `resized`, the height and width to resize to, from the image's `sides`.
_SIZING = {
    "squash": "resized = Identity(target)",
    "crop": """
        other_sides = Gather(sides, swapped)
        other_targets = Gather(target, swapped)
        scaled = Mul(sides, other_targets)
        in_proportion = Div(scaled, other_sides)
        resized = Max(in_proportion, target)""",
    "pad": """
        have = Cast<to=11>(sides)
        want = Cast<to=11>(target)
        scales = Div(want, have)
        scale = ReduceMin(scales)
        exact = Mul(have, scale)
        rounded = Round(exact)
        positive = Max(rounded, one)
        resized = Cast<to=7>(positive)""",
    # As `grid_for`. Here `target` is the number of patches, and a patch's side.
    "area": """
        have = Cast<to=11>(sides)
        want = Cast<to=11>(target)
        high, broad = Split<num_outputs=2>(have)
        patches, patch = Split<num_outputs=2>(want)
        product = Mul(patches, high)
        square = Div(product, broad)
        root = Sqrt(square)
        rounded = Round(root)
        positive = Max(rounded, one)
        down = Min(positive, patches)
        quotient = Div(patches, down)
        nearest = Round(quotient)
        along = Max(nearest, one)
        grid = Concat<axis=0>(down, along)
        exact = Mul(grid, patch)
        resized = Cast<to=7>(exact)""",
    # As `in_whole_patches`. Here `target` is a patch's side, twice.
    "zoom": """
        have = Cast<to=11>(sides)
        patch = Cast<to=11>(target)
        zoomed = Mul(have, zoom)
        quotient = Div(zoomed, patch)
        rounded = Round(quotient)
        grid = Max(rounded, one)
        exact = Mul(grid, patch)
        resized = Cast<to=7>(exact)""",
}


class Zoom(NamedTuple):
    """Every image is enlarged by this factor, to whole patches."""

    factor: float


def raw_input_runner(path: Path) -> Callable[[Tensor], dict[str, Any]]:
    """A function from one image's uint8 pixels to the graph's outputs for it, by name."""
    session = open_session(path)
    names = [each.name for each in session.get_outputs()]

    def run(pixels: Tensor) -> dict[str, Any]:
        outputs = session.run(None, {RAW_INPUT: pixels[None].numpy()})
        return {name: each[0] for name, each in zip(names, outputs, strict=True)}

    return run


def check_raw_input(model: Model) -> None:
    inputs = model.preprocessing
    if steps := replace(inputs, range=None if inputs.deep_only else inputs.range).steps_before_normalising():
        raise UserError(f"--raw-input takes 8-bit pixels as they are, and for {model.name} one must {steps}.")


def _rounded(product: str, result: str) -> str:
    """Pillow rounds to 8 bits after each direction, and in an enlarged image the features show it."""
    return f"""
        {result}_exact = {product}
        {result}_rounded = Round({result}_exact)
        {result} = Clip({result}_rounded, black, white)"""


def _matrix(axis: str, resample: str) -> str:
    return f"""
        {axis}_side = Gather(sides, {axis})
        {axis}_resized = Gather(resized, {axis})
        {axis}_kept = Gather(kept, {axis})
        {axis}_matrix, {axis}_inside = {DOMAIN}.{resample}_matrix({axis}_side, {axis}_resized, {axis}_kept)"""


def _graph_text(model: Model, sizing: Resizer | Zoom | int) -> str:
    """A number as `sizing` keeps the image's shape, with about so many patches."""
    channels = model.arch.channels
    fit = "area"
    resample = "bicubic"
    sides = "rows, columns"
    kept = "Identity(resized)"
    if isinstance(sizing, Resizer):
        fit = sizing.fit
        resample = sizing.resample
        sides = f"{sizing.height}, {sizing.width}"
        target = [
            round(side / (1 if fit == "pad" else sizing.share)) for side in (sizing.height, sizing.width)
        ]
        kept = f"Constant<value_ints=[{sides}]>()"
    elif isinstance(sizing, Zoom):
        fit = "zoom"
        target = [model.patch_size] * 2
    else:
        target = [sizing, model.patch_size]
    mean, std = (", ".join(f"{255 * each:.6f}" for each in values) for values in (model.mean, model.std))
    # Padding is zero after normalising, which is the mean colour.
    return f"""
        prepare (uint8[batch, height, width, {channels}] {RAW_INPUT})
            => (float[batch, {channels}, {sides}] prepared, int64[2] sides)
        <int64[2] target = {{{target[0]}, {target[1]}}}, int64[2] swapped = {{1, 0}}, double one = {{1}},
         int64 vertical = {{0}}, int64 horizontal = {{1}}, int64[1] second = {{1}},
         double zoom = {{{sizing.factor if isinstance(sizing, Zoom) else 1:.17f}}},
         float black = {{0}}, float white = {{255}},
         float[{channels}, 1, 1] mean = {{{mean}}}, float[{channels}, 1, 1] std = {{{std}}}>
        {{
            values = Cast<to=1>({RAW_INPUT})
            planes = Transpose<perm=[0, 3, 1, 2]>(values)
            sides = Shape<start=2>(planes)
            {_SIZING[fit]}
            kept = {kept}
            {_matrix("vertical", resample)}
            {_matrix("horizontal", resample)}
            turned = Transpose<perm=[1, 0]>(horizontal_matrix)
            {_rounded("MatMul(planes, turned)", "across")}
            {_rounded("MatMul(vertical_matrix, across)", "fitted")}
            centred = Sub(fitted, mean)
            normalised = Div(centred, std)
            rows_inside = Unsqueeze(vertical_inside, second)
            inside = Mul(rows_inside, horizontal_inside)
            prepared = Mul(normalised, inside)
        }}"""


def _pixels_in_words(model: Model) -> str:
    order = "RGB, not BGR" if model.arch.channels == 3 else "bands in the files' order"
    return f"{order}; {model.preprocessing.steps_before_normalising() or 'divide 16-bit values by 257'}"


def save_with_raw_input(
    model: Model,
    middle: Any,
    path: Path,
    sizing: Resizer | Zoom | int,
    notes: dict[str, str],
    after: str = "",
) -> None:
    """Puts the preparation before the ONNX model `middle`.

    `after` is the text of a graph that takes its one output, and the image's sides.
    """
    import onnx

    def parsed(text: str, prefix: str, **renames: bool) -> Any:
        versions = f'<ir_version: {middle.ir_version}, opset_import: ["" : {OPSET}, "{DOMAIN}" : 1]>'
        part = onnx.parser.parse_model(versions + text)
        used = {name for node in part.graph.node for name in node.input}
        for unused in [each for each in part.graph.initializer if each.name not in used]:
            part.graph.initializer.remove(unused)  # onnxruntime would warn of it
        return onnx.compose.add_prefix(part, prefix, **renames)

    front = parsed(_graph_text(model, sizing), "prepare.", rename_inputs=False)
    if not after:
        del front.graph.output[1:]
    merged = onnx.compose.merge_models(front, middle, [("prepare.prepared", INPUT)], name="dino")
    if after:
        back = parsed(after, "after.", rename_outputs=False)
        joins = zip(
            (middle.graph.output[0].name, "prepare.sides"),
            (each.name for each in back.graph.input),
            strict=True,
        )
        merged = onnx.compose.merge_models(merged, back, list(joins), name="dino")
    tiles = model.preprocessing.tiles_in_words()
    words = (
        f"Give {RAW_INPUT} as uint8 [images, height, width, {model.arch.channels}], upright and of any size "
        f"({_pixels_in_words(model)}). The graph resizes and normalises it."
    )
    onnx.helper.set_model_props(
        merged, notes | {WORDS: (tiles and f"Cut a large image into {tiles}. ") + words}
    )
    _save(merged, path)


def add_raw_input(model: Model, path: Path, size: int) -> None:
    """Rewrites a plain export."""
    import onnx

    plain = onnx.load(path, format="protobuf")
    notes = {entry.key: entry.value for entry in plain.metadata_props}
    save_with_raw_input(model, plain, path, model.preprocessing.resizer(size, size), notes)


def raw_input_snippet(model: Model, path: str, outputs: str = "features, patches") -> str:
    return f"""\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path!r})
image = np.zeros((480, 640, {model.arch.channels}), np.uint8)  # or your own, of any size
# {_pixels_in_words(model)}
{outputs} = session.run(None, {{"{RAW_INPUT}": image[None]}})
"""
