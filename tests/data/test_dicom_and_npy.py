import io
import os
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_windowing

import dinocli
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images
from dinocli.options import DecodeOptions
from tests.helpers import RAMP, TINY, dicom, picture, save


def read(source, **options):
    images, issues = find_images([source]), DecodeIssues()
    decoded = [decode(images, row, DecodeOptions(**options), np.inf, issues) for row in range(len(images))]
    return [each.numpy() for each in decoded if each is not None], list(issues.unreadable.values())


@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
def test_the_rescale_and_the_window_are_pydicoms(kind):
    fields = {
        "RescaleSlope": 2,
        "RescaleIntercept": -1000,
        "WindowCenter": [900, 0],
        "WindowWidth": [2000, 9],
    }
    file = dicom("a.dcm", kind=kind, **fields)
    theirs = apply_windowing(apply_modality_lut(file.pixel_array, file), file)
    theirs = 255 * (theirs - theirs.min()) / np.ptp(theirs)
    ranged = np.clip((2.0 * RAMP - 1000) * 255 / 510, 0, 255)
    for wanted, options in ((theirs, {}), (ranged, {"range": (0, 510)})):
        wanted = 255 - wanted if kind == "MONOCHROME1" else wanted
        np.testing.assert_allclose(read("a.dcm", **options)[0][0][..., 1], wanted, atol=0.51)


def test_an_enhanced_files_frames_have_their_own_windows():
    def group(centre):
        holder, window = pydicom.Dataset(), pydicom.Dataset()
        window.WindowCenter, window.WindowWidth, holder.FrameVOILUTSequence = centre, 100, [window]
        return holder

    dicom("a.dcm", np.stack([RAMP, RAMP]), PerFrameFunctionalGroupsSequence=[group(-500), group(9000)])
    white, black = read("a.dcm")[0]
    assert white.min() == 255 and black.max() == 0


def test_colour_and_compressed_pixels():
    colour, stored = np.array(picture(0)), io.BytesIO()
    picture(0).save(stored, "JPEG2000", no_jp2=True, mct=0)

    def as_jpeg_2000(file):
        file.PixelData = encapsulate([stored.getvalue()])
        file.file_meta.TransferSyntaxUID = pydicom.uid.JPEG2000Lossless

    dicom("d/plain.dcm", colour, "RGB")
    dicom("d/rle.dcm", colour, "RGB", lambda file: file.compress(pydicom.uid.RLELossless))
    dicom("d/j2k.dcm", colour, "RGB", as_jpeg_2000)
    dicom("d/ybr.dcm", np.array(picture(0).convert("YCbCr")), "YBR_FULL")
    found, _ = read("d")
    np.testing.assert_allclose(np.int16(found), np.stack([colour] * 4), atol=3)


def test_frames_are_images_patients_are_groups_and_no_header_is_written(dino, weights):
    for name, patient in (("a/IM0001", "7731"), ("a/1.2.840.55", "7732"), ("b/x.DCM", "7731")):
        dicom(f"d/{name}", PatientID=f"ID{patient}", PatientName="Secret^Name")
    dicom("d/b/cine.dcm", np.stack([RAMP, RAMP.T]), PatientID="ID7733")
    dicom("d/DICOMDIR", None)
    Path("d/LICENSE").write_text("text")
    images = find_images(["d"])
    assert list(images.paths()) == [
        "d/a/1.2.840.55",
        "d/a/IM0001",
        "d/b/cine.dcm#0",
        "d/b/cine.dcm#1",
        "d/b/x.DCM",
    ]
    assert images.groups.codes.tolist() == [0, 1, 2, 2, 1]
    result = dino("embed", "d", "-m", weights)
    assert "ID773" not in result.output and "Secret" not in result.output
    Path("t.csv").write_text("path,label\nd/b/cine.dcm#1,x\n")
    assert np.array_equal(read("t.csv")[0][0], read("d")[0][2].swapaxes(0, 1))


def test_bad_dicom_files_are_named_and_the_others_go_on():
    for name in ("cut", "good"):
        dicom(f"d/{name}.dcm")
    os.truncate("d/cut.dcm", os.path.getsize("d/cut.dcm") - 100)
    dicom("d/report.dcm", None)
    found, reasons = read("d")
    assert len(found) == 1 and len(reasons) == 2 and reasons[1] == "it is a DICOM without pixels"


COLOUR = np.array(picture(0))
SIGNED = (COLOUR[..., 0].astype(np.int16) - 128) * 16


@pytest.mark.parametrize(("values", "kind"), [(SIGNED, "MONOCHROME2"), (COLOUR, "RGB")], ids=["CT", "colour"])
@pytest.mark.parametrize("syntax", ["JPEGLosslessSV1", "JPEGLSLossless", "DeflatedExplicitVRLittleEndian"])
def test_lossless_compressions_give_the_same_pixels(syntax, values, kind):
    def compress(file):
        file.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
        bits, stored = 8 * values.itemsize, values.view(f"u{values.itemsize}")
        if "JPEG" in syntax:
            lossless = imagecodecs.jpeg8_encode(stored, lossless=True, predictor=1, bitspersample=bits)
            file.PixelData = encapsulate([imagecodecs.jpegls_encode(stored) if "LSL" in syntax else lossless])
            file["PixelData"].is_undefined_length, file["PixelData"].VR = True, "OB"

    dicom("d/a.dcm", values, kind)
    dicom("d/b.dcm", values, kind, compress)
    (plain, compressed), reasons = read("d")
    assert not reasons and (plain == compressed).all()


def test_arrays_read_as_the_same_picture_however_they_are_laid_out():
    colour = np.array(picture(0))
    Path("d").mkdir()
    ways = [
        colour,
        colour.transpose(2, 0, 1),
        colour / 255,
        (colour.astype(">u2") * 257).astype(">u2"),
        np.asfortranarray(colour),
    ]
    for number, values in enumerate(ways):
        np.save(f"d/{number}.npy", values)
    found, _ = read("d")
    assert len(found) == 5 and all(np.array_equal(each, colour) for each in found)
    assert dinocli.train(TINY, "d", overrides={"train.batch_size": 4})["skipped_files"] == 0


def test_an_array_is_never_unpickled_and_a_stack_is_not_guessed_at():
    class Marks:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("d").mkdir()
    np.save("d/a.npy", np.array([[Marks()]]), allow_pickle=True)
    np.save("d/b.npy", np.zeros((7, 20, 20)))
    found, reasons = read("d")
    assert not found and "type object" in reasons[0] and "7 bands" in reasons[1] and not Path("ran").exists()
    assert read("d/b.npy", channels=7)[0][0].shape == (20, 20, 7)


def test_arrays_beside_pictures_are_passed_over_unless_they_are_the_set():
    for name in "ab":
        save(Image.new("RGB", (8, 8)), Path(f"d/{name}.png"))
    np.save("d/a_seg.npy", RAMP)
    assert list(find_images(["d"]).paths()) == ["d/a.png", "d/b.png"]
    for number in range(5):
        np.save(f"d/scan{number}.npy", RAMP)
    assert len(find_images(["d"])) == 7  # and a_seg is the mask of a


def test_frames_that_are_not_there_are_not_listed():
    dicom("d/good.dcm")
    dicom("d/liar.dcm", NumberOfFrames=99_999)
    assert len(find_images(["d"])) == 2
    found, (reason,) = read("d")
    assert len(found) == 1 and "99,999" in reason


def write_slide_level(path, pixels, kind):
    """Its frames are tiles of 32 px."""
    height, width, _ = pixels.shape
    frames = pixels.reshape(height // 32, 32, width // 32, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    fields = {
        "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
        "SOPInstanceUID": f"1.2.3.{width}",
        "SeriesInstanceUID": "1.2.4",
        "ImageType": kind,
        "DimensionOrganizationType": "TILED_FULL",
        "TotalPixelMatrixColumns": width,
        "TotalPixelMatrixRows": height,
        "TotalPixelMatrixFocalPlanes": 1,
    }
    dicom(path, frames, "RGB", **fields)


def test_a_slides_frames_and_levels_are_one_picture():
    pixels = np.array(picture(0, (128, 128)))
    write_slide_level("slide/a.dcm", pixels[::2, ::2], ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"])
    write_slide_level("slide/b.dcm", pixels, ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"])
    (whole,), faults = read("slide")
    assert not faults
    np.testing.assert_array_equal(whole, pixels)
