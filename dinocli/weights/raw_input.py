"""The front of an ONNX graph that takes an image of any size, and prepares it as `embed` does."""

from dataclasses import replace
from pathlib import Path

from dinocli.data.views.fitting import Frame
from dinocli.errors import UserError
from dinocli.weights.model import Model
from dinocli.weights.onnx import INPUT, OPSET, WORDS

RAW_INPUT = "image"
# Pillow's filters, and so torch's with antialiasing.
_MODES = {"bicubic": 'mode="cubic", cubic_coeff_a=-0.5', "bilinear": 'mode="linear"'}
# Each makes `resized`, the height and width to resize to, from the image's `sides`.
_SIZING = {
    "squash": "resized = Identity(target)",
    "crop": """
        shortest = ReduceMin(sides)
        scaled = Mul(sides, target)
        resized = Div(scaled, shortest)""",
    "pad": """
        longest = ReduceMax(sides)
        scaled = Mul(sides, target)
        above = Cast<to=11>(scaled)
        below = Cast<to=11>(longest)
        exact = Div(above, below)
        rounded = Round(exact)
        whole = Cast<to=7>(rounded)
        one = Constant<value_int=1>()
        resized = Max(whole, one)""",
}


def check_possible(model: Model) -> None:
    inputs = model.preprocessing
    if steps := replace(inputs, range=None if inputs.deep_only else inputs.range).steps_before_normalising():
        raise UserError(f"--raw-input takes 8-bit pixels as they are, and for {model.name} one must {steps}.")


def _one_pass(source: str, shape: str, result: str, resample: str) -> str:
    """Pillow rounds to 8 bits after each direction, and in an enlarged image the features show it."""
    return f"""
        {result}_exact = Resize<{_MODES[resample]}, antialias=1, exclude_outside=1>({source}, , , {shape})
        {result}_rounded = Round({result}_exact)
        {result} = Clip({result}_rounded, black, white)"""


def _graph_text(model: Model, frame: Frame) -> str:
    channels, size = model.arch.channels, frame.height
    target = size if frame.fit == "pad" else round(size / frame.share)
    mean, std = (", ".join(f"{255 * each:.6f}" for each in values) for values in (model.mean, model.std))
    # CenterCropPad also pads, with zeros, which after normalising are the mean colour.
    return f"""
        prepare (uint8[1, height, width, {channels}] {RAW_INPUT})
            => (float[1, {channels}, {size}, {size}] prepared)
        <int64[2] target = {{{target}, {target}}}, int64[2] size = {{{size}, {size}}},
         float black = {{0}}, float white = {{255}},
         float[{channels}, 1, 1] mean = {{{mean}}}, float[{channels}, 1, 1] std = {{{std}}}>
        {{
            planes = Transpose<perm=[0, 3, 1, 2]>({RAW_INPUT})
            values = Cast<to=1>(planes)
            sides = Shape<start=2>(values)
            {_SIZING[frame.fit]}
            rows, columns = Split<num_outputs=2>(resized)
            front = Shape<end=3>(values)
            wide = Concat<axis=0>(front, columns)
            {_one_pass("values", "wide", "across", frame.resample)}
            first = Shape<end=2>(values)
            shape = Concat<axis=0>(first, resized)
            {_one_pass("across", "shape", "fitted", frame.resample)}
            centred = Sub(fitted, mean)
            normalised = Div(centred, std)
            prepared = CenterCropPad<axes=[2, 3]>(normalised, size)
        }}"""


def _pixels_in_words(model: Model) -> str:
    order = "RGB, not BGR" if model.arch.channels == 3 else "bands in the files' order"
    return f"{order}; {model.preprocessing.steps_before_normalising() or 'divide 16-bit values by 257'}"


def add_raw_input(model: Model, path: Path, size: int) -> None:
    """Rewrites a plain export."""
    import onnx

    plain = onnx.load(path, format="protobuf")
    versions = f'<ir_version: {plain.ir_version}, opset_import: ["" : {OPSET}]>'
    front = onnx.parser.parse_model(versions + _graph_text(model, model.preprocessing.frame(size, size)))
    front = onnx.compose.add_prefix(front, "prepare.", rename_inputs=False)
    merged = onnx.compose.merge_models(front, plain, [("prepare.prepared", INPUT)], name="dino")
    notes = {entry.key: entry.value for entry in plain.metadata_props}
    notes[WORDS] = (
        f"Give {RAW_INPUT} as uint8 [1, height, width, {model.arch.channels}], upright and of any size "
        f"({_pixels_in_words(model)}). The graph resizes and normalises it."
    )
    onnx.helper.set_model_props(merged, notes)
    onnx.save(merged, path, format="protobuf")


def snippet(model: Model, path: str) -> str:
    return f"""\
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({path!r})
image = np.zeros((480, 640, {model.arch.channels}), np.uint8)  # or your own, of any size
# {_pixels_in_words(model)}
features, patches = session.run(None, {{"{RAW_INPUT}": image[None]}})
"""
