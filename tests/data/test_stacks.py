"""Stacks, channels and bands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import dinocli
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Preprocessing
from dinocli.options import DecodeOptions
from dinocli.weights.native import save_weights
from tests.helpers import TINY, json_lines, random_model, scene

SLICES = np.stack([scene(seed, 48, 40) for seed in range(5)])  # [5, 40, 48, 3]
GREY = SLICES[..., :1].repeat(3, axis=3)
PLANES = SLICES[..., 0]


def pixels_of(source, **settings):
    images, options = find_images([source]), DecodeOptions(**settings)
    return np.array([decode(images, row, options, np.inf, DecodeIssues()) for row in range(len(images))])


def by_pillow(mode):
    first, *rest = (Image.fromarray(each).convert(mode) for each in PLANES)
    first.save("s.tif", save_all=True, append_images=rest)


def as_series():
    with tifffile.TiffWriter("s.tif") as file:
        for each in SLICES:
            file.write(each)
        file.write(SLICES[0, :8, :8])  # an unmarked thumbnail


def imwrite(values, axes=None, **layout):
    return lambda: tifffile.imwrite(
        "s.tif", values, **layout, **({"metadata": {"axes": axes}} if axes else {})
    )


STACKS = {
    "ImageJ slices": (imwrite(PLANES, "ZYX", imagej=True), GREY),
    "ImageJ with one header": (imwrite(PLANES, "TYX", imagej=True, truncate=True), GREY),
    "ImageJ channels": (imwrite(SLICES.transpose(0, 3, 1, 2), "ZCYX", imagej=True), SLICES),
    "OME, channels first": (
        imwrite(SLICES.transpose(3, 0, 1, 2), "CZYX", ome=True, photometric="minisblack"),
        SLICES,
    ),
    "colour pages": (imwrite(SLICES, compression="zlib"), SLICES),
    "a volume": (imwrite(PLANES, volumetric=True, tile=(2, 16, 16)), GREY),
    "Pillow": (lambda: by_pillow("L"), GREY),
    "Pillow in CMYK": (lambda: by_pillow("CMYK"), GREY),
    "series": (as_series, SLICES),
}


@pytest.mark.parametrize("kind", STACKS)
def test_each_slice_is_an_image_and_the_file_is_its_group(kind):
    write, expected = STACKS[kind]
    write()
    images = find_images(["s.tif"])
    assert list(images.paths()) == [f"s.tif#{n}" for n in range(5)] and images.groups.counts() == {"s.tif": 5}
    np.testing.assert_array_equal(pixels_of("s.tif"), expected)


def test_slices_are_read_from_lists_archives_and_tiles(dino, weights):
    Path("d").mkdir()
    tifffile.imwrite("d/s.tif", PLANES, imagej=True, metadata={"axes": "ZYX"})
    Path("some.txt").write_text("d/s.tif#3\nd/s.tif#1\n")
    np.testing.assert_array_equal(pixels_of("some.txt"), GREY[[3, 1]])
    np.testing.assert_array_equal(pixels_of("d/s.tif#2"), GREY[2:3])
    for kind in ("zip", "tar"):
        np.testing.assert_array_equal(pixels_of(shutil.make_archive("a", kind, "d")), GREY)
    tiles = dinocli.embed("d", weights, tile=40)
    assert tiles.paths == [f"d/s.tif#{n}" for n in range(5) for _ in range(2)]
    assert len(np.unique(tiles.embeddings, axis=0)) == 10
    Path("none.txt").write_text("d/s.tif#5\n")
    assert "it holds 5 images" in dino("embed", "none.txt", "-m", weights, status=2).stderr


def test_a_stack_that_states_slices_that_it_lacks_is_not_listed_by_them():
    tifffile.imwrite(
        "s.tif", PLANES[0], description="ImageJ=1.53\nimages=99999999\nslices=99999999\n", metadata=None
    )
    assert len(find_images(["s.tif"])) == 1


def test_unnamed_pages_are_bands_for_a_model_that_takes_so_many(dino):
    Path("d").mkdir()
    tifffile.imwrite("d/a.tif", PLANES, metadata=None)
    for plane in PLANES:
        tifffile.imwrite("d/b.tif", plane, append=True)
    inputs = Preprocessing(16, mean=(0.5,) * 5, std=(0.2,) * 5, channels=5)
    save_weights(random_model(preprocessing=inputs, channels=5), Path("m.safetensors"))
    embedded = dinocli.embed("d", "m.safetensors")
    assert embedded.paths == ["d/a.tif", "d/b.tif"]
    np.testing.assert_array_equal(
        embedded.embeddings, dinocli.embed([PLANES.transpose(1, 2, 0)] * 2, "m.safetensors").embeddings
    )


@pytest.mark.parametrize(
    "write",
    [
        imwrite(PLANES[:2], "CYX", imagej=True),
        imwrite(PLANES[:2].transpose(1, 2, 0)),
        imwrite(PLANES[:2].transpose(1, 2, 0), photometric="minisblack", extrasamples=["unassalpha"]),
    ],
    ids=["ImageJ", "bands last", "marked as alpha"],
)
def test_two_channels_are_magenta_and_green(write):
    write()
    np.testing.assert_array_equal(pixels_of("s.tif")[0], PLANES[[0, 1, 0]].transpose(1, 2, 0))


def test_more_channels_are_chosen_with_the_option_that_the_error_names(dino, weights):
    for number in range(8):
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        planes = np.roll(PLANES, number, axis=2) + number
        tifffile.imwrite(f"d/{number % 2}/{number}.tif", planes, imagej=True, metadata={"axes": "CYX"})
    assert "--bands 3,2,1" in dino("embed", "d", "-m", weights, status=2).stderr
    chosen = "-m", weights, "--bands", "5,2,1", "--precision", "fp32"
    first = json_lines(dino("embed", "d", *chosen).stdout)[0]["embedding"]
    expected = dinocli.embed(PLANES[[4, 1, 0]].transpose(1, 2, 0), weights, precision="fp32").embeddings[0]
    np.testing.assert_allclose(first, expected, atol=1e-4)
    dino("embed", "d", *chosen, "-o", "e.npz")
    (row,) = json_lines(dino("neighbors", "e.npz", "d/0/0.tif").stdout)  # the file says which bands
    assert row["neighbors"][0]["cosine"] > 0.999
    dino("knn-eval", "d", *chosen)
    dino("predict", "d/0", "--examples", "d", *chosen)
    dino("anomalies", "d/0", "--normal", "d", "--size", 16, *chosen)
    dino("visualize", "pca", "d", "-o", "pca.png", "--size", 16, *chosen)
    dino(
        "train",
        TINY,
        "--data",
        "d",
        "--bands",
        "5,2,1",
        "--set",
        f"model.init={weights}",
        "--set",
        "train.steps=1",
    )
    assert len(dinocli.embed("d", "runs/tiny").paths) == 8
    assert "no band 6" in dino("embed", "d", "-m", weights, "--bands", "6", status=2).stderr
    assert "takes 3" in dino("embed", "d", "-m", weights, "--bands", "1,2,3,4", status=2).stderr


def test_a_graded_fourth_band_is_data_without_geo_tags():
    tifffile.imwrite("s.tif", np.dstack([SLICES[0], PLANES[1]]))
    np.testing.assert_array_equal(pixels_of("s.tif")[0], SLICES[0])
    np.testing.assert_array_equal(
        pixels_of("s.tif", bands=(4, 1, 2))[0], np.dstack([PLANES[1], SLICES[0, ..., :2]])
    )


def write_plate(axis="C"):
    """Two wells, each with its three channels, or slices, in three files."""
    names = {(well, channel): f"w{well}_c{channel}.ome.tif" for well in range(2) for channel in range(3)}
    images = "".join(
        f'<Image ID="Image:{well}"><Pixels ID="Pixels:{well}" DimensionOrder="XYCZT" Type="uint8" SizeX="48" '
        f'SizeY="40" Size{axis}="3" Size{"CZ".replace(axis, "")}="1" SizeT="1">'
        + "".join(
            f'<TiffData First{axis}="{channel}" IFD="0"><UUID FileName="{names[well, channel]}">'
            f"urn:uuid:{well}{channel}</UUID></TiffData>"
            for channel in range(3)
        )
        + "</Pixels></Image>"
        for well in range(2)
    )
    Path("plate").mkdir()
    for (well, channel), name in names.items():
        text = f'<?xml version="1.0"?><OME UUID="urn:uuid:{well}{channel}">{images}</OME>'
        tifffile.imwrite(f"plate/{name}", SLICES[well, ..., channel], description=text, metadata=None)


@pytest.mark.parametrize(("folder", "source"), [(".", "plate"), ("plate", ".")])
def test_an_ome_tiff_finds_its_other_files_from_any_folder(monkeypatch, folder, source):
    write_plate()
    monkeypatch.chdir(folder)
    np.testing.assert_array_equal(pixels_of(source), SLICES[:2])
    np.testing.assert_array_equal(pixels_of(f"{source}/w1_c2.ome.tif"), SLICES[1:2])


def test_slices_in_files_of_their_own_are_one_group():
    write_plate("Z")
    assert find_images(["plate"]).groups.counts() == {"plate/w0_c0.ome.tif": 3, "plate/w1_c0.ome.tif": 3}


def test_an_ome_file_without_its_fellows_shows_its_own_channel():
    write_plate()
    shutil.copy("plate/w1_c0.ome.tif", ".")
    np.testing.assert_array_equal(pixels_of("w1_c0.ome.tif"), GREY[1:2])
