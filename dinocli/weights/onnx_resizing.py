"""Resizing with antialiasing, as ONNX matrix products.

ONNX's own Resize has `antialias`, but OpenVINO ignores that attribute and TensorRT refuses it.
"""

from typing import Any

DOMAIN = "dino"

# Pillow's filters, and so torch's with antialiasing. Each makes `weights` from the absolute `distance`.
_FILTERS = {
    "bilinear": """
        falling = Sub(one, distance)
        weights = Relu(falling)""",
    # With a = -0.5, it is (1 - d)(1 + d - 1.5d²) up to 1, and (1 - d)(2 - d)²/2 up to 2.
    "bicubic": """
        two = Constant<value_float=2.0>()
        half = Constant<value_float=0.5>()
        three_halves = Constant<value_float=1.5>()
        within = Min(distance, two)
        scaled = Mul(three_halves, within)
        slope = Sub(one, scaled)
        rise = Mul(slope, within)
        near = Add(one, rise)
        left = Sub(two, within)
        square = Mul(left, left)
        far = Mul(square, half)
        is_near = Less(within, one)
        factor = Where(is_near, near, far)
        falling = Sub(one, within)
        weights = Mul(falling, factor)""",
}
_FILTER_OF_MODE = {b"linear": "bilinear", b"cubic": "bicubic"}


def _matrix_text(name: str) -> str:
    """`matrix` is [kept, have]: it resizes `have` pixels to `want`, and keeps the `kept` in the middle.

    Where `kept` is the larger, the rows beyond the image repeat its edge, and `inside` is 0 for them.
    The places are whole numbers until their differences are taken, since a runtime may compute in bf16.
    """
    return f"""
        {name}_matrix (have, want, kept) => (matrix, inside)
        {{
            zero = Constant<value_int=0>()
            unit = Constant<value_int=1>()
            double = Constant<value_int=2>()
            second = Constant<value_ints=[1]>()
            one = Constant<value_float=1.0>()
            spare = Sub(want, kept)
            first = Div(spare, double)
            counted = Range(zero, kept, unit)
            shifted = Add(counted, first)
            last = Sub(want, unit)
            from_first = Max(shifted, zero)
            targets = Min(from_first, last)
            is_inside = Equal(targets, shifted)
            inside = Cast<to=1>(is_inside)
            sources = Range(zero, have, unit)
            column = Unsqueeze(targets, second)
            of_targets = Mul(column, have)
            of_sources = Mul(sources, want)
            between_edges = Sub(of_sources, of_targets)
            doubled = Mul(between_edges, double)
            to_centres = Sub(want, have)
            between_centres = Add(doubled, to_centres)
            larger = Max(have, want)
            reach = Mul(larger, double)
            numerator = Cast<to=1>(between_centres)
            denominator = Cast<to=1>(reach)
            signed = Div(numerator, denominator)
            distance = Abs(signed)
            {_FILTERS[name]}
            sums = ReduceSum(weights, second)
            matrix = Div(weights, sums)
        }}"""


def _resize_text(name: str) -> str:
    """It stands in for a Resize of [images, channels, height, width]."""
    return f"""
        {name} (planes, sizes) => (resized)
        {{
            third = Constant<value_int=2>()
            fourth = Constant<value_int=3>()
            shape = Shape(planes)
            height = Gather(shape, third)
            width = Gather(shape, fourth)
            rows = Gather(sizes, third)
            columns = Gather(sizes, fourth)
            down, all_rows = {DOMAIN}.{name}_matrix(height, rows, rows)
            across, all_columns = {DOMAIN}.{name}_matrix(width, columns, columns)
            turned = Transpose<perm=[1, 0]>(across)
            narrowed = MatMul(planes, turned)
            resized = MatMul(down, narrowed)
        }}"""


def with_plain_resizing(model: Any, opset: int) -> Any:
    """Write out each call of `dino.FILTER_matrix` in plain operators, and each Resize with antialiasing."""
    import onnx
    import onnx.inliner

    for node in model.graph.node:
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Resize" and given.get("antialias"):
            node.domain = DOMAIN
            node.op_type = _FILTER_OF_MODE[given["mode"]]
            del node.input[1:3]  # the region and the scales, which torch leaves empty
            del node.attribute[:]
    head = f'<domain: "{DOMAIN}", opset_import: ["" : {opset}, "{DOMAIN}" : 1]>'
    for name in _FILTERS:
        for text in (_matrix_text(name), _resize_text(name)):
            model.functions.append(onnx.parser.parse_function(head + text))
    imports = [onnx.helper.make_opsetid("", opset)]
    del model.opset_import[:]
    model.opset_import.extend([*imports, onnx.helper.make_opsetid(DOMAIN, 1)])
    plain = onnx.inliner.inline_local_functions(model)
    del plain.opset_import[:]
    plain.opset_import.extend(imports)
    return plain
