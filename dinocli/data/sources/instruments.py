"""Listing DICOM and NumPy files. A DICOM's patient is its group."""

import os
import warnings
from typing import Any, BinaryIO

from dinocli.data.sources.file_names import extension
from dinocli.data.sources.patients import patient_group
from dinocli.errors import optional_module

_DICOM_EXTENSIONS, _MARK_AT = ("dcm", "dicom", "ima"), 128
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
    stated, syntax = int(header.get("NumberOfFrames") or 1), header.file_meta.TransferSyntaxUID
    if stated == 1 or syntax.is_deflated:
        return 0 < stated <= _MOST_FRAMES
    if syntax.is_encapsulated:  # each frame takes a fragment at least
        encaps = optional_module("pydicom.encaps", "DICOM")
        file.seek(_PIXEL_TAG_BYTES, os.SEEK_CUR)
        encaps.parse_basic_offsets(file)
        return bool(1 < stated <= min(encaps.parse_fragments(file)[0], _MOST_FRAMES))
    needed, start = optional_module("pydicom.pixels.utils", "DICOM").get_expected_length(header), file.tell()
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
