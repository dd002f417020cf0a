"""DICOM files, through pydicom: finding them, naming their patients, and reading a frame."""

import hmac
import os
import re
import secrets
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dinocli.data.decode.raster import Raster, Unreadable, check_size
from dinocli.data.image_set import Column
from dinocli.data.names import extension
from dinocli.errors import optional_module
from dinocli.options import DecodeOptions

_NOBODY = re.compile(r"anon(ym(ous|i[sz]ed)?)?|unknown|none|removed|n/?a|0*", re.IGNORECASE)
_GROUP = re.compile(r"patient ([0-9a-f]{8})-[0-9a-f]{16}")
_VERSION_1_GROUP = "the patient of "
_KEY_BYTES = 32


def key_file() -> Path:
    return (
        Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "dinocli" / "patient-key"
    )


@cache
def _key(path: Path) -> bytes:
    """Where none can be stored, it lasts for this command, and `comparable` refuses its files later."""
    key = secrets.token_bytes(_KEY_BYTES)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():  # of two commands that start together, the first to append wins
                file.write(key)
    with suppress(OSError):
        key = path.read_bytes()[:_KEY_BYTES] or key
    return key


def patient_group(patient_id: str, study: str) -> str | None:
    """The study stands in for an ID that is blank, or the same for everyone."""
    subject = study if _NOBODY.fullmatch(patient_id) else patient_id.casefold()
    owner, name = (hmac.digest(_key(key_file()), text.encode(), "sha256").hex() for text in ("", subject))
    return f"patient {owner[:8]}-{name[:16]}" if subject else None


def comparable(first: Column, second: Column) -> bool:
    """Whether a patient who is in both sets has one name in both."""
    keys: list[set[object]] = []
    for side, groups in enumerate((first, second)):
        keys.append({match[1] for name in groups.names if (match := _GROUP.fullmatch(name))})
        if any(name.startswith(_VERSION_1_GROUP) for name in groups.names):
            keys[-1].add(side)
    return not all(keys) or len(keys[0] | keys[1]) == 1


_DICOM_EXTENSIONS = ("dcm", "dicom", "ima")
_MARK_AT = 128
_MOST_FRAMES = 100_000  # more is a damaged header
_PIXEL_TAG_BYTES = 12
_KEYS = [
    "PatientID",
    "StudyInstanceUID",
    "NumberOfFrames",
    "Rows",
    "Columns",
    "SamplesPerPixel",
    "BitsAllocated",
    "PhotometricInterpretation",
]


def starts_as_dicom(start: bytes) -> bool:
    return start[_MARK_AT : _MARK_AT + 4] == b"DICM"


def is_dicom(path: str) -> bool:
    """Scanners often give no extension, or name a file by its dotted number."""
    kind = extension(name := os.path.basename(path))
    if kind in _DICOM_EXTENSIONS:
        return True
    if (kind and not kind.isdigit()) or name.upper() == "DICOMDIR" or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return starts_as_dicom(file.read(_MARK_AT + 4))
    except OSError:
        return False


def is_instrument_file(path: str) -> bool:
    if extension(path) == "npy":  # unless it is from dino embed
        return not os.path.exists(path[: -len("npy")] + "paths.txt")
    return is_dicom(path)


def frames_are_there(header: Any, file: BinaryIO) -> bool:
    """Whether the pixel data, at which `file` stands, has room for the frames that the header states."""
    stated = int(header.get("NumberOfFrames") or 1)
    syntax = header.file_meta.TransferSyntaxUID
    if stated == 1 or syntax.is_deflated:
        return 0 < stated <= _MOST_FRAMES
    if syntax.is_encapsulated:  # each frame takes a fragment at least
        encaps = optional_module("pydicom.encaps", "DICOM")
        file.seek(_PIXEL_TAG_BYTES, os.SEEK_CUR)
        encaps.parse_basic_offsets(file)
        return bool(1 < stated <= min(encaps.parse_fragments(file)[0], _MOST_FRAMES))
    needed = optional_module("pydicom.pixels.utils", "DICOM").get_expected_length(header)
    start = file.tell()
    return bool(1 < stated <= _MOST_FRAMES and needed <= file.seek(0, os.SEEK_END) - start)


def frames_and_patient(path: str) -> tuple[int, str | None]:
    pydicom = optional_module("pydicom", "DICOM")
    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            header = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=_KEYS)
            number, study = (str(header.get(key) or "").strip() for key in ("PatientID", "StudyInstanceUID"))
            count = int(header.get("NumberOfFrames") or 1) if frames_are_there(header, file) else 1
    except Exception:  # decoding will name it
        return 1, None
    return count, patient_group(number, study) or path


_WHOLE_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"


def slide_series(path: str) -> tuple[str, str] | None:
    """The folder and the series of a whole slide in colour, whose files OpenSlide reads as one picture."""
    pydicom = optional_module("pydicom", "DICOM")
    tags = ["SOPClassUID", "SeriesInstanceUID", "SamplesPerPixel"]
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # decoding will name a fault
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=tags)
        if (header.SOPClassUID, header.SamplesPerPixel) == (_WHOLE_SLIDE, 3):
            return os.path.dirname(path), str(header.SeriesInstanceUID)
    return None


def pixel_spacing(file: BinaryIO, frame: int) -> tuple[float, float]:
    """In millimetres."""
    header = _pydicom().dcmread(file, stop_before_pixels=True)
    down, across = _holder(header, frame, "PixelMeasuresSequence").PixelSpacing
    return float(down), float(across)


_LOSSLESS_JPEG = ("JPEGLossless", "JPEGLosslessSV1")
_JPEG_LS = ("JPEGLSLossless", "JPEGLSNearLossless")


def is_available(syntax: str) -> bool:
    """This and `decode_frame` make a plugin of pydicom, whose own for lossless JPEG is under the GPL."""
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
    """An enhanced file keeps a frame's spacing, rescale and window with that frame, or once for all."""
    own = list(header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    groups = [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]
    return next((each.get(sequence)[0] for each in groups if each.get(sequence)), header)


def _window(holder: Any, remarks: dict[str, str]) -> tuple[float, float] | None:
    """Black and white, by the standard's formula for the first window."""
    kind = holder.get("VOILUTFunction") or "LINEAR"
    given = [holder.get(f"Window{key}") for key in ("Center", "Width")]
    if kind == "SIGMOID" or (None in given and holder.get("VOILUTSequence")):
        remarks["curve"] = "asks to be shown through a curve. A straight line is used, in all such files."
    if None not in given:
        centre, width = (float(each if isinstance(each, float) else each[0]) for each in given)
        centre, width = (centre - 0.5, width - 1) if kind == "LINEAR" else (centre, width)
        if width > 0:
            return centre - width / 2, centre + width / 2
    return None


def read_dicom(file: BinaryIO, frame: int, options: DecodeOptions) -> Raster:
    pydicom = _pydicom()
    pixels = _pydicom().pixels
    header = pydicom.dcmread(file, stop_before_pixels=True)
    start = file.tell()
    is_deflated = header.file_meta.TransferSyntaxUID.is_deflated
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
        low = float(rescaled.min())
        high = float(rescaled.max())
        raster.window = low, max(high, low + 1e-3 * max(abs(low), 1))
    return raster
