"""Reading one frame of a DICOM file, through pydicom."""

from typing import Any, BinaryIO

from dinocli.data.decode.options import DecodeOptions
from dinocli.data.decode.raster import Raster, Unreadable, Values, check_size
from dinocli.data.sources.instruments import frames_are_there
from dinocli.errors import optional_module


def _holder(header: Any, frame: int, sequence: str) -> Any:
    """An enhanced file keeps a frame's rescale and window with that frame, or once for all."""
    own = list(header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((each.get(sequence)[0] for each in groups if each.get(sequence)), header)


def _window(holder: Any, values: Values, remarks: dict[str, str]) -> tuple[float, float]:
    """Black and white, by the standard's formula for the first window; or else the frame's own extremes."""
    kind, given = (
        holder.get("VOILUTFunction") or "LINEAR",
        [holder.get(f"Window{key}") for key in ("Center", "Width")],
    )
    if kind == "SIGMOID" or (None in given and holder.get("VOILUTSequence")):
        remarks["curve"] = "asks to be shown through a curve. A straight line is used, in all such files."
    if None not in given:
        centre, width = (float(each if isinstance(each, float) else each[0]) for each in given)
        centre, width = (centre - 0.5, width - 1) if kind == "LINEAR" else (centre, width)
        if width > 0:
            return centre - width / 2, centre + width / 2
    low, high = (0, 255) if values.dtype == "uint8" else (float(values.min()), float(values.max()))
    return low, max(high, low + 1e-3 * max(abs(low), 1))


def read_dicom(file: BinaryIO, frame: int, options: DecodeOptions) -> Raster:
    pydicom, pixels = (optional_module(name, "DICOM") for name in ("pydicom", "pydicom.pixels"))
    header = pydicom.dcmread(file, stop_before_pixels=True)
    start = file.tell()
    if "Rows" not in header or not file.read(1):
        raise Unreadable("it is a DICOM without pixels")
    check_size(header.Columns, header.Rows, options)
    file.seek(start)
    if frame == 0 and not frames_are_there(header, file):  # such a file is listed as one image
        raise Unreadable(f"it states {header.NumberOfFrames:,} frames, which it does not hold")
    values, kind = pixels.pixel_array(file, index=frame), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        return Raster(pixels.apply_color_lut(values, header))
    if values.ndim == 3:
        return Raster(values, window=None if values.itemsize == 1 else (0, 2**header.BitsStored - 1))
    values = pixels.apply_modality_lut(values, _holder(header, frame, "PixelValueTransformationSequence"))
    raster = Raster(values[..., None], white_is_zero=kind == "MONOCHROME1")
    raster.window = _window(_holder(header, frame, "FrameVOILUTSequence"), values, raster.remarks)
    return raster
