"""Reading one frame of a DICOM file, through pydicom."""

from functools import cache
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.raster import Raster, Unreadable, check_size
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.instruments import frames_are_there
from dinocli.errors import optional_module

_LOSSLESS_JPEG, _JPEG_LS = ("JPEGLossless", "JPEGLosslessSV1"), ("JPEGLSLossless", "JPEGLSNearLossless")


def is_available(syntax: str) -> bool:
    """With `decode_frame`, this module is a plugin of pydicom. Its own for lossless JPEG is under the GPL."""
    return True


def decode_frame(stream: bytes, runner: Any) -> bytearray:
    import imagecodecs

    if runner.transfer_syntax.keyword in _JPEG_LS:
        values = imagecodecs.jpegls_decode(stream)
    else:  # naming one colour space twice leaves any conversion to pydicom
        space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        values = imagecodecs.jpeg8_decode(stream, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", int(values.ndim == 3 and values.shape[2] != 3))
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytearray(values.tobytes())


@cache
def _pydicom() -> Any:
    pydicom = optional_module("pydicom", "DICOM")
    for syntax in (*_LOSSLESS_JPEG, *_JPEG_LS, "JPEGExtended12Bit"):
        pydicom.pixels.get_decoder(getattr(pydicom.uid, syntax)).add_plugin(
            "dinocli", (__name__, "decode_frame")
        )
    return pydicom


def _holder(header: Any, frame: int, sequence: str) -> Any:
    """An enhanced file keeps a frame's rescale and window with that frame, or once for all."""
    own = list(header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((each.get(sequence)[0] for each in groups if each.get(sequence)), header)


def _window(holder: Any, remarks: dict[str, str]) -> tuple[float, float] | None:
    """Black and white, by the standard's formula for the first window."""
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
    return None


def read_dicom(file: BinaryIO, frame: int, options: DecodeOptions) -> Raster:
    pydicom, pixels = _pydicom(), _pydicom().pixels
    header = pydicom.dcmread(file, stop_before_pixels=True)
    start, is_deflated = file.tell(), header.file_meta.TransferSyntaxUID.is_deflated
    if "Rows" not in header or not (file.read(1) or is_deflated):
        raise Unreadable("it is a DICOM without pixels")
    check_size(header.Columns, header.Rows, options)
    file.seek(start)
    if frame == 0 and not frames_are_there(header, file):  # such a file is listed as one image
        raise Unreadable(f"it states {header.NumberOfFrames:,} frames, which it does not hold")
    file.seek(0)  # one frame is read in place, unless the whole file must be inflated
    values = pixels.pixel_array(pydicom.dcmread(file) if is_deflated else file, index=frame)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return Raster(pixels.apply_color_lut(values, header))
    if values.ndim == 3:
        return Raster(values, window=(0, 2**header.BitsStored - 1), states_window=True)
    holder = _holder(header, frame, "PixelValueTransformationSequence")
    rescaled = values if holder.get("RescaleSlope", 1) is None else pixels.apply_modality_lut(values, holder)
    raster = Raster(
        rescaled[..., None], white_is_zero=header.PhotometricInterpretation == "MONOCHROME1", shade=0
    )
    if (padding := header.get("PixelPaddingValue")) is not None:
        # Writers mix up the signed and unsigned forms of these tags.
        ends = np.sort(
            np.array([padding, header.get("PixelPaddingRangeLimit", padding)]).astype(values.dtype)
        )
        raster.mark_missing(((values >= ends[0]) & (values <= ends[1]))[..., None])
    raster.window = _window(_holder(header, frame, "FrameVOILUTSequence"), raster.remarks)
    raster.states_window = raster.window is not None
    if not raster.window and rescaled.dtype != np.uint8:  # for runs and embedding files that store no range
        low, high = float(rescaled.min()), float(rescaled.max())
        raster.window = low, max(high, low + 1e-3 * max(abs(low), 1))
    return raster
