"""Masks as people save them."""

import io
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image, ImageFilter

from dinocli.data.annotations.mask_layouts import find_mask_set, is_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.errors import UserError
from dinocli.options import DecodeOptions
from tests.helpers import ON_A_MAP, save
from tests.support.masks import marked, write_marked

TRUTH = np.stack([marked(seed)[1] for seed in range(4)])
COLOURS = np.uint8([[0, 0, 0], [51, 221, 255], [250, 50, 83]])


def read(unmarked=None, source="set"):
    (found,) = MaskSet.checked([find_mask_set(source)], DecodeOptions(), unmarked)
    return found, np.stack([found.mask(row) for row in range(len(found.images))])


def written(way, masks=TRUTH):
    """`way` takes a mask and its number, and returns a picture, or the name and content of a file."""
    Path("set/masks").mkdir(parents=True)
    for seed, mask in enumerate(masks):
        save(marked(seed)[0], Path(f"set/images/{seed}.png"))
        made = way(mask.copy(), seed)
        kind, content = made if isinstance(made, tuple) else encoded(made)
        Path(f"set/masks/{seed}.{kind}").write_bytes(content)


def encoded(picture, form="png", **options):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(file := io.BytesIO(), form, **options)
    return form, file.getvalue()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return "tif", file.getvalue()


def paletted(mask, order=(0, 1, 2), colours=COLOURS):
    picture = Image.fromarray(np.uint8(order)[mask])
    picture.putpalette(colours[np.argsort(order)].tobytes())
    return picture


def packed(mask, bits):
    """Pillow writes few bits only with a palette, so that file's header is changed to grey."""
    import zlib

    content = encoded(paletted(mask), bits=bits)[1]
    header, start = content[12:25] + b"\0" + content[26:29], content.index(b"IDAT") - 4
    return "png", content[:12] + header + zlib.crc32(header).to_bytes(4) + content[start:]


def with_stray(mask, value):
    mask[0, -1] = value
    return mask


def with_alpha(colours, alpha):
    return np.dstack([colours, alpha * np.uint8(255)]).astype(np.uint8)


THREE_CLASSES = {
    "numbers": lambda mask, _: mask,
    "palette": lambda mask, _: paletted(mask),
    "palettes that differ": lambda mask, seed: paletted(mask, np.roll([0, 1, 2], seed)),
    "palettes and colours": lambda mask, seed: paletted(mask, (2, 0, 1)) if seed else COLOURS[mask],
    "palettes and numbers": lambda mask, seed: paletted(mask) if seed else mask,
    "colours": lambda mask, _: COLOURS[mask],
    "colours on nothing": lambda mask, _: with_alpha(np.where(mask[..., None], COLOURS[mask], 255), mask > 0),
    "faint paint": lambda mask, _: np.dstack([COLOURS[mask], np.uint8([0, 100, 255])[mask]]),
    "a clear index": lambda mask, _: encoded(paletted(mask, (2, 0, 1)), transparency=2),
    "numbers in the red band": lambda mask, _: np.dstack([mask, 0 * mask, 0 * mask]),
    "black, grey and white": lambda mask, _: np.uint8([0, 127, 255])[mask],
    "down from 255": lambda mask, _: np.uint8([0, 254, 255])[mask],
    "2 bits": lambda mask, _: packed(mask, 2),
    "4 bits": lambda mask, _: packed(mask, 4),
    "16 bits": lambda mask, _: mask.astype(np.uint16),
    "large numbers": lambda mask, _: tiff(mask.astype(np.int32) * 1000),
    "int64": lambda mask, _: tiff(mask.astype(np.int64)),
    "floats on a map": lambda mask, _: tiff(mask.astype(np.float32), extratags=ON_A_MAP),
    "0 tagged as nodata": lambda mask, _: tiff(mask, extratags=[(42113, "s", 0, "0", True)]),
    "colours in a TIFF": lambda mask, _: tiff(COLOURS[mask], tile=(16, 16)),
}
TWO_CLASSES = {
    "white": lambda mask, _: mask * 255,
    "1 bit": lambda mask, _: mask > 0,
    "1 bit in a TIFF": lambda mask, _: tiff(mask > 0),
    "RGBA": lambda mask, _: Image.fromarray(mask * 255).convert("RGBA"),
    "black paint": lambda mask, _: with_alpha(np.zeros((*mask.shape, 3)), mask),
    "16 bits": lambda mask, _: mask.astype(np.uint16) * 65535,
    "one file with 254": lambda mask, seed: mask * (255 if seed else 254),
    "1 or 255": lambda mask, seed: mask * (255 if seed else 1),
    "a stray 1": lambda mask, _: with_stray(mask * 255, 1),
    "a stray grey": lambda mask, _: with_stray(mask * 255, 100),
    "a stray 254": lambda mask, _: np.where(
        mask.cumsum().reshape(mask.shape) * mask == 1, 254, mask * 255
    ).astype(np.uint8),
    "white first": lambda mask, _: paletted(mask, (1, 0), np.uint8([[0] * 3, [255] * 3])),
    "fractions": lambda mask, _: tiff(mask * np.float32(0.8) + np.float32(0.1)),
}


def soft(values):
    return Image.fromarray(values).filter(ImageFilter.GaussianBlur(1))


BLURRED = {
    "JPEG": (2, lambda mask, _: encoded(mask * 255, "jpeg", quality=60)),
    "JPEG as PNG": (2, lambda mask, _: Image.open(io.BytesIO(encoded(mask * 255, "jpeg")[1])).convert("RGB")),
    "soft edges": (2, lambda mask, _: soft(mask * 255)),
    "soft in 16 bits": (2, lambda mask, _: np.array(soft(mask * 255), np.uint16) * 257),
    "three greys in a JPEG": (3, lambda mask, _: encoded(np.uint8([0, 127, 255])[mask], "jpeg")),
    "colours in a JPEG": (3, lambda mask, _: encoded(COLOURS[mask], "jpeg")),
    "soft colours": (3, lambda mask, _: soft(COLOURS[mask])),
}


@pytest.mark.parametrize("way", THREE_CLASSES)
def test_three_classes_are_read_however_they_were_saved(way):
    written(THREE_CLASSES[way])
    found, masks = read()
    np.testing.assert_array_equal(masks, TRUTH)
    np.testing.assert_array_equal(found.pixels.sum(0)[:3], np.bincount(TRUTH.ravel()))
    np.testing.assert_array_equal(found.mask(1, (5, 7, 60, 30)), TRUTH[1, 7:30, 5:60])


@pytest.mark.parametrize("way", TWO_CLASSES)
def test_two_classes_are_read_however_they_were_saved(way):
    written(TWO_CLASSES[way], TRUTH % 2)
    np.testing.assert_array_equal(read()[1], TRUTH % 2)


@pytest.mark.parametrize("way", BLURRED)
def test_blurred_masks_keep_their_classes(way):
    count, change = BLURRED[way]
    written(change, TRUTH % count)
    found, masks = read()
    assert found.classes == list(range(count)) and np.mean(masks == TRUTH % count) > 0.98


def test_an_empty_layer_is_background():
    masks = TRUTH % 2 * np.uint8([0, 1, 1, 1])[:, None, None]
    written(lambda mask, _: with_alpha(np.full((*mask.shape, 3), 255), mask), masks)
    np.testing.assert_array_equal(read()[1], masks)


@pytest.mark.parametrize(("values", "lines"), [((0, 127, 255), "background a b"), ((0, 1, 2), "a b")])
def test_a_list_of_names_fits_greys_and_may_lack_the_background(values, lines):
    written(lambda mask, _: np.uint8(values)[mask])
    Path("set/class_names.txt").write_text(lines.replace(" ", "\n"))
    assert read()[0].names == {0: "background", 1: "a", 2: "b"}


def test_a_hairline_in_a_jpeg_is_a_class():
    lines = np.stack([np.eye(48, 96, 9 * seed, np.uint8) for seed in range(4)])
    written(lambda mask, _: encoded(mask * 255, "jpeg"), lines)
    np.testing.assert_array_equal(read()[1], lines)


@pytest.mark.parametrize(
    "way",
    [
        lambda mask, _: mask,
        lambda mask, _: np.where(mask == 255, 65535, mask.astype(np.uint16)),
        lambda mask, _: tiff(np.where(mask == 255, np.nan, mask)),
        lambda mask, _: tiff(np.where(mask == 255, -1, mask.astype(np.int16))),
        lambda mask, _: tiff(np.minimum(mask, 9), extratags=[(42113, "s", 0, "9", True)]),
        lambda mask, _: np.vstack([COLOURS, np.uint8([224, 224, 192])])[np.minimum(mask, 3)],
    ],
)
def test_what_is_unmarked_stays_so(way):
    masks = TRUTH.copy()
    masks[:, :10] = 255
    written(way, masks)
    np.testing.assert_array_equal(read()[1], masks)


def cells(count):
    mask = np.zeros((48, 96), np.uint16)
    for number in range(count):
        mask[number // 24 * 4 :, number % 24 * 4 :][:3, :3] = number + 1
    return mask


@pytest.mark.parametrize("counts", [(9, 12, 0), (280,)])
def test_instances_are_one_class(counts, caplog):
    written(lambda mask, _: mask, masks := np.stack(list(map(cells, counts))))
    np.testing.assert_array_equal(read()[1], masks > 0)
    assert "instances" in caplog.text


def test_numbers_that_may_be_instances_are_classes_only_if_named():
    written(lambda mask, _: mask, [cells(9)] * 2)
    with pytest.raises(UserError, match="instances or classes"):
        read()
    Path("set/class_names.txt").write_text("\r\n".join("abcdefghij"), encoding="utf-8-sig")
    assert read()[0].names == dict(enumerate("abcdefghij"))


@pytest.mark.parametrize("is_as_stored", [False, True])
def test_masks_are_turned_with_photos_only_if_they_fit_so(is_as_stored):
    for seed, (orientation, degrees) in enumerate([(6, 90), (8, 270), (3, 180), (1, 0)]):
        (image, mask), exif = marked(seed), Image.Exif()
        exif[274] = orientation
        save(Image.fromarray(mask).rotate(degrees * is_as_stored, expand=True), Path(f"set/masks/{seed}.png"))
        Path("set/images").mkdir(exist_ok=True)
        image.rotate(degrees, expand=True).save(f"set/images/{seed}.jpg", exif=exif)
    np.testing.assert_array_equal(read()[1], TRUTH)


def test_a_tiff_is_read_in_parts_whatever_its_size(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Path("set/masks").mkdir(parents=True), Path("set/images").mkdir()
    tifffile.imwrite("set/images/a.tif", np.zeros((16, 5000, 3), np.uint8), tile=(16, 16))
    tifffile.imwrite("set/masks/a.tif", np.tile(np.uint8(np.arange(5000) >= 4500), (16, 1)), tile=(16, 16))
    (found,) = MaskSet.checked([find_mask_set("set")], DecodeOptions(max_pixels=1000))
    assert found.pixels[0, 1] == 500 * 16 and found.mask(0, (4498, 0, 4502, 1)).tolist() == [[0, 0, 1, 1]]


def test_the_two_sides_of_a_split_share_their_classes():
    write_marked("a", [0], lambda mask: COLOURS[mask])
    write_marked("b", [1], lambda mask: COLOURS[mask * (mask == 2)])
    first, second = MaskSet.checked([find_mask_set("a"), find_mask_set("b")], DecodeOptions())
    assert first.names == {0: "#000000", 1: "#33ddff", 2: "#fa3253"} and second.classes == [0, 2]


def test_cvats_label_map_names_and_numbers_the_colours():
    written(lambda mask, _: COLOURS[mask])
    lines = "# label:color_rgb:parts:actions\nzinc:250,50,83::\nbackground:0,0,0::\nash:51,221,255::\n"
    Path("set/labelmap.txt").write_text(lines)
    found, masks = read()
    assert found.names == {0: "background", 1: "zinc", 2: "ash"}
    np.testing.assert_array_equal(masks, np.uint8([0, 2, 1])[TRUTH])


def scribbled(mask):
    strokes = np.zeros_like(mask)
    for number in (1, 2):
        top, left = np.argwhere(mask == number)[0]
        strokes[top + 8 : top + 11, left + 5 : left + 15] = number
    strokes[20:23, 46:50] = 3 * (mask[20:23, 46:50] == 0)
    return strokes


def test_scribbles_are_refused_until_0_is_explained_and_small_objects_are_not(caplog):
    write_marked("set", range(6), scribbled)
    with pytest.raises(UserError, match="--unmarked 0"):
        read()[0].check_as_examples()
    (found, masks), (other, _) = read(0), read(255)
    found.check_as_examples(), other.check_as_examples()
    assert (found.classes, other.classes) == ([1, 2, 3], [0, 1, 2, 3]) and np.mean(masks == 255) > 0.9
    assert "class 1 0.651%, class 2 0.651%" in caplog.text
    for seed in range(6):
        pixels, mask = (
            np.array(marked(seed)[0].crop((0, 0, 192, 96))),
            np.pad(marked(seed)[1], ((0, 48), (0, 96))),
        )
        save(Image.fromarray(pixels), Path(f"set/images/{seed}.png"))
        save(Image.fromarray(mask), Path(f"set/masks/{seed}.png"))
    read()[0].check_as_examples()


@pytest.mark.parametrize(
    ("way", "message"),
    [
        (lambda mask, _: mask.T, "is 48 × 96 pixels"),
        (lambda mask, _: ("png", b"nothing"), "Cannot read the mask"),
        (lambda mask, _: ("tif", b"nothing"), "Cannot read the mask"),
        (lambda mask, seed: ("png" if seed else "txt", encoded(mask)[1]), "no mask for 1 image"),
        (lambda mask, _: encoded(mask, "jpeg"), "were blurred"),
        (lambda mask, _: soft(np.where(np.arange(96) < 5, np.uint8(255), mask)), "were blurred"),
        (lambda mask, _: tiff(mask * 1.3), "fractions"),
        (lambda mask, _: tiff(mask / 2), "fractions"),
        (lambda mask, _: tiff(np.stack([mask == 1, mask == 2]).astype(np.uint8)), "several pages"),
        (lambda mask, _: 0 * mask, "fewer than two classes"),
    ],
)
def test_a_bad_mask_is_named(dino, weights, way, message):
    written(way)
    command = "predict", "set/images", "--examples", "set", "-m", weights, "-o", "out"
    assert message in dino(*command, status=2).stderr and not Path("out").exists()


def test_a_mask_elsewhere_on_the_map_is_refused():
    for folder, values in zip(("images", "masks"), marked(0), strict=True):
        Path(f"set/{folder}").mkdir(parents=True)
        tifffile.imwrite(f"set/{folder}/a.tif", np.array(values), extratags=ON_A_MAP)
    read()
    with rasterio.open("set/masks/a.tif", "r+") as file:
        file.transform @= rasterio.Affine.translation(5, 0)
    with pytest.raises(UserError, match="elsewhere on the map"):
        read()


def test_class_folders_with_stray_files_are_no_mask_set():
    for name in ("set/cat/1.png", "set/dog/2.png", "set/labels/3.png"):
        save(marked(0)[0], Path(name))
    Path("set/notes.json").write_text("{broken")
    Path("set/boxes.json").write_text('{"images": [{"id": 1, "file_name": "cat/1.png"}], "categories": []}')
    Path("set/info.json").write_text('{"images": 6, "categories": 2}')
    save(marked(0)[0], Path("other/images/a.png")), Path("other/labels").mkdir()
    Path("other/labels/a.txt").write_text("cat")
    assert not is_mask_set("set") and not is_mask_set("other")
