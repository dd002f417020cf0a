"""Predicting masks: the trained head, what it says of itself, its measurements, and deploying it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import rasterio
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from rasterio import features, warp
from scipy import ndimage
from sklearn.metrics import jaccard_score

import dinocli
from dinocli.data.annotations.mask_layouts import find_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.data.preprocessing import Preprocessing
from dinocli.data.tiles import bare_glass, grid_of
from dinocli.embedding.patches import Stitched
from dinocli.evaluation import mask_fitting
from dinocli.evaluation.mask_folds import folds_of_units
from dinocli.heads import masks
from dinocli.options import DecodeOptions
from dinocli.reports.measurements import Scale, objects_in
from dinocli.tasks import segmentation
from dinocli.weights.native import save_weights
from tests.helpers import ON_A_MAP, random_model, save
from tests.support.masks import marked, write_marked

NEW, NAMES = range(8, 14), ["background", "=red", "blue"]


@pytest.fixture(scope="module")
def learned(tmp_path_factory, weights):
    """A folder with the examples, new images, their masks and the predictor; and the summary."""
    folder = tmp_path_factory.mktemp("masks")
    write_marked(folder / "set", range(6)), write_marked(folder / "new", NEW)
    (folder / "set/class_names.txt").write_text("\n".join(NAMES))
    torch.set_num_threads(1)
    more = {"out": folder / "out", "save": folder / "p.safetensors", "size": 48, "precision": "fp32"}
    return folder, dinocli.predict(folder / "new/images", folder / "set", weights, **more)


@pytest.fixture
def saved(learned):
    return learned[0] / "p.safetensors"


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def masks_in(folder, seeds=NEW):
    return np.stack([Image.open(f"{folder}/{seed}.png") for seed in seeds])


def test_masks_are_sharper_than_the_vote_and_as_good_as_promised(learned, weights):
    folder, summary = learned
    real = 100 * jaccard_score(
        masks_in(folder / "new/masks").ravel(), masks_in(folder / "out").ravel(), average=None
    )
    vote = dinocli.knn_eval(folder / "set", folder / "new", models=weights, size=48)["models"][0]["per_class"]
    assert list(vote) == list(summary["iou"]) == list(summary["classes"].values()) == NAMES
    assert 100 - real.mean() < (100 - np.mean([*vote.values()])) / 2 and not summary["not_learned"]
    assert list(summary["iou"].values()) == pytest.approx(real, abs=8)


def test_a_class_that_nothing_shows_is_named_and_a_lone_one_is_not_tested(dino, weights, monkeypatch):
    monkeypatch.setattr(mask_fitting, "STEPS", 200)
    for seed in range(6):
        specks = np.random.default_rng(seed).random((48, 96)) < 0.02
        write_marked(
            "set",
            [seed],
            lambda mask, specks=specks, seed=seed: np.where(specks, 3, mask * (mask < 2 + (not seed))).astype(
                np.uint8
            ),
        )
    result = dino(
        "predict", "--examples", "set", "-m", weights, "--size", 48, "--save", "p.safetensors", "--json"
    )
    summary = json.loads(result.stdout)
    assert summary["iou"]["2"] is None and "3" in summary["not_learned"] and "1" not in summary["not_learned"]
    assert "Not learned" in result.stderr and "Too few examples show class 2" in result.stderr


def test_a_group_is_held_out_whole_and_a_rare_class_is_spread():
    has_class = np.array([[1, at in (0, 3, 6)] for at in range(12)], bool)
    folds = folds_of_units(has_class, np.minimum(np.arange(12), 8))
    assert sorted(folds[[0, 3, 6]]) == [0, 1, 2] and len({*folds[8:]}) == 1


def test_shots_of_one_object_are_held_out_together(weights, short_fit, caplog):
    write_marked("set", range(12))
    for seed in range(3):
        marked(seed)[0].save(f"set/images/again{seed}.jpg", quality=95, subsampling=0)
        shutil.copy(f"set/masks/{seed}.png", f"set/masks/again{seed}.png")
    dinocli.predict(examples="set", model=weights, save="p.safetensors", size=32)
    assert 3 < int(caplog.text.split("held out together, in ")[1].split()[0]) <= 12


def test_rare_classes_are_kept_where_there_are_too_many_examples():
    write_marked("set", range(20), lambda mask: mask % 2)
    write_marked("set", [7, 13])
    (examples,) = MaskSet.checked([find_mask_set("set")], DecodeOptions())
    chosen = mask_fitting._chosen(examples, 6)
    assert len(chosen) == 6 and (examples.pixels[chosen, 2] > 0).sum() == 2


def test_scribbles_on_four_bands_are_enough(dino, short_fit):
    save_weights(
        random_model(0, Preprocessing(16, (0.5,) * 4, (0.2,) * 4, channels=4), channels=4),
        Path("m.safetensors"),
    )
    write_marked(
        "set", range(4), lambda mask: (mask + 1) * (np.arange(48) % 8 == 0)[:, None].astype(np.uint8)
    )
    for seed in (*range(4), 9):
        Path(f"set/images/{seed}.png").unlink(missing_ok=True)
        name, bands = (
            f"set/images/{seed}.tif" if seed < 4 else "new.tif",
            np.array(marked(seed)[0])[..., [0, 1, 2, 1]],
        )
        tifffile.imwrite(name, bands, photometric="minisblack", planarconfig="contig")
    dino(
        "predict",
        "new.tif",
        "--examples",
        "set",
        "-m",
        "m.safetensors",
        "--size",
        48,
        "-o",
        "out",
        "--unmarked",
        0,
    )
    assert np.mean(np.array(Image.open("out/new.png")) == marked(9)[1] + 1) > 0.93


def test_a_stopped_command_goes_on_to_the_same_files(learned, weights, short_fit, monkeypatch, caplog):
    def run(out):
        torch.rand(1)  # the result must not depend on the caller's random state
        dinocli.predict(
            learned[0] / "new/images", learned[0] / "set", weights, out=out, outlines=f"{out}-o", size=32
        )

    def stop(path, *rest):
        if path.stem == "12":
            raise KeyboardInterrupt
        return save_mask(path, *rest)

    run("whole")
    save_mask = segmentation.save_mask
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(segmentation, "save_mask", stop)
        run("broken")
    monkeypatch.setattr(mask_fitting, "fit_masks", None)
    run("broken")
    for ending in ("", "-o"):
        whole, broken = (
            {each.name: each.read_bytes() for each in Path(name + ending).iterdir()}
            for name in ("whole", "broken")
        )
        assert whole == broken
    assert len(whole) == 7


def test_blocks_are_the_whole_blend_and_few_tiles_are_held(monkeypatch):
    monkeypatch.setattr(masks, "BLOCK", 16)
    generator, read = torch.Generator().manual_seed(0), []
    tiles = [
        masks.Votes(tuple(box), torch.rand(3, 9, 9, generator=generator))
        for box in grid_of(70, 200, 32, 24).tolist()
    ]
    blocks = masks.mask_blocks((70, 200), (read.append(tile) or tile for tile in tiles), [0, 5, 9])
    first = next(blocks)
    assert len(read) == 4
    whole = Stitched((70, 200), (tile[:2] for tile in tiles)).render((0, 0, 70, 200), 200, 70).argmax(0)
    np.testing.assert_array_equal(masks.joined((70, 200), [first, *blocks]), np.uint8([0, 5, 9])[whole])
    alone = masks.joined(
        (70, 45), masks.mask_blocks((70, 45), [tiles[0]._replace(box=(0, 0, 70, 45))], [0, 1, 2])
    )
    np.testing.assert_array_equal(
        alone, F.interpolate(tiles[0].classes[None], (45, 70), mode="bilinear")[0].argmax(0)
    )


def test_areas_and_objects_are_scipys():
    mask = ndimage.median_filter(np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (60, 80)), 3)
    Image.fromarray(mask).save("mask.png"), tifffile.imwrite("mask.tif", mask, extratags=ON_A_MAP)
    theirs = []
    for number, name in (1, "a"), (2, "b"):
        labels = ndimage.label(mask == number)[0]
        for at, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            y, x = np.add(ndimage.center_of_mass(labels == at), 0.5)
            theirs.append(
                (name, np.sum(labels == at), columns.start, rows.start, columns.stop, rows.stop, x, y)
            )
    for path in Path("mask.png"), Path("mask.tif"):
        keys = "class", "pixels", "left", "top", "right", "bottom", "x", "y"
        ours = sorted(
            tuple(map(row.get, keys)) for *_, row in objects_in(path, {0: "", 1: "a", 2: "b"}, Scale())
        )
        assert ours == [pytest.approx(each, abs=0.006) for each in sorted(theirs)]


def test_the_tables_count_the_masks_and_outlines_read_back(learned, saved):
    shutil.copytree(learned[0] / "new/images", "again")
    dinocli.predict("again", model=saved, out="out", outlines="shapes", precision="fp32")
    np.testing.assert_array_equal(found := masks_in("out"), masks_in(learned[0] / "out"))
    rows = [row for row in table("out/areas.csv") if Path("out", row["path"]).samefile("again/8.png")]
    assert [(row["class"], int(row["pixels"])) for row in rows] == list(
        zip(["background", "'=red", "blue"], np.bincount(found[0].ravel()), strict=True)
    )
    assert sum(int(row["pixels"]) for row in table("out/objects.csv")) == np.count_nonzero(found)
    shutil.copy("shapes/8.geojson", "again")
    (back,) = MaskSet.checked([find_mask_set("again")], DecodeOptions())
    np.testing.assert_array_equal(back.mask(list(back.images.paths()).index("again/8.png")), found[0])
    assert (
        json.loads(Path("shapes/8.geojson").read_text())["features"][0]["properties"]["objectType"]
        == "annotation"
    )


@pytest.mark.parametrize("tile", [0, 48])
def test_nodata_gets_no_class_and_a_map_gets_square_metres(saved, tile):
    pixels = np.array(marked(9)[0])
    pixels[:, :13] = 0
    tifffile.imwrite("scene.tif", pixels, extratags=[*ON_A_MAP, (42113, "s", 0, "0", True)])
    summary = dinocli.predict("scene.tif", model=saved, out="out", outlines="shapes", tile=tile)
    with rasterio.open("out/scene.tif") as file:
        mask, layer = file.read(1), json.loads(Path("shapes/scene.geojson").read_text())["features"]
        shapes = [
            (
                warp.transform_geom("EPSG:4326", file.crs, each["geometry"]),
                NAMES.index(each["properties"]["class"]),
            )
            for each in layer
        ]
        np.testing.assert_array_equal(
            features.rasterize(shapes, file.shape, transform=file.transform), mask % 255
        )
        np.testing.assert_array_equal(mask == 255, pixels[..., 0] == 0)
        assert summary["pixels"]["2"] == pytest.approx(100 * np.sum(mask == 2) / (83 * 48))
        row, found = table("out/areas.csv")[2], table("out/objects.csv")[0]
        assert (float(row["area"]), row["unit"]) == (np.sum(mask == 2) * np.prod(file.res), "m2")
        assert file.transform @ (float(found["x"]), float(found["y"])) == pytest.approx(
            (float(found["map_x"]), float(found["map_y"])), abs=0.1
        )


def test_areas_are_true_in_degrees_in_mercator_and_under_a_microscope(saved):
    pixels = np.array(marked(9)[0])
    tifffile.imwrite("fiji.tif", pixels, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    tifffile.imwrite("a.ome.tif", pixels, metadata={"PhysicalSizeX": 3, "PhysicalSizeY": 3})
    tifffile.imwrite("photo.tif", pixels, resolution=(300, 300))
    for name, crs, place in (
        ("degrees", 4326, (1e-4, 0, 10, 0, -1e-4, 60)),
        ("mercator", 3857, (10, 0, 0, 0, -10, 8399738)),
    ):
        with rasterio.open(
            f"{name}.tif", "w", "GTiff", 96, 48, 3, f"EPSG:{crs}", rasterio.Affine(*place), "uint8"
        ) as file:
            file.write(pixels.transpose(2, 0, 1))
    dinocli.predict(sorted(Path().glob("*.tif")), model=saved, out="out")
    rows = table("out/areas.csv")[::3]
    assert [row["unit"] for row in rows] == ["um2", "m2", "um2", "m2", ""]
    # At 60° north, a degree is 111.4 km by 55.8 km, and Mercator doubles lengths.
    assert [float(row["area"]) / int(row["pixels"]) for row in rows[:4]] == pytest.approx(
        [9, 11.14 * 5.58, 0.25, 25], rel=0.01
    )


def test_a_slides_glass_gets_no_class_but_a_photos_white_does(saved):
    pixels = np.random.default_rng(0).integers(238, 244, (96, 192, 3), np.uint8)
    pixels[:48, :96] = marked(9)[0]
    tifffile.imwrite("slide.tif", pixels, tile=(16, 16), resolution=(1000, 1000), resolutionunit="centimeter")
    save(Image.fromarray(pixels), Path("photo.png"))
    dinocli.predict(["slide.tif", "photo.png"], model=saved, out="out", tile=48)
    dinocli.predict("slide.tif", model=saved, out="all", tile=48, keep_blank=True)
    assert (
        np.sum((np.array(Image.open("out/slide.png")) == 255) != (pixels.min(2) > 237)) < 5
    )  # a corner is rounded
    assert all(np.array(Image.open(name)).max() < 255 for name in ("out/photo.png", "all/slide.png"))
    pixels[10:20, 10:20] = 240  # as a fat cell
    assert not bare_glass(pixels, 5)[15, 15] and bare_glass(pixels, 50)[15, 15]


def test_the_object_and_the_graph_answer_as_the_command(dino, learned, saved):
    predictor, image = dinocli.load_model(saved), marked(8)[0]
    found = predictor.predict(image)
    assert np.mean(found["mask"] == masks_in(learned[0] / "out")[0]) > 0.99 and found["classes"] == dict(
        enumerate(NAMES)
    )
    assert "2: blue" in dino("info", saved).stdout
    for part_of_a_path in (b"images/", b".png", learned[0].name.encode()):
        assert part_of_a_path not in saved.read_bytes()
    result = dinocli.export(saved, "onnx", "p.onnx", check_on=learned[0] / "new/images")
    assert result["agreement"]["same_pixels"] > 0.999
    exec(result["snippet"], {})
    session = onnxruntime.InferenceSession("p.onnx")
    for each in image, image.resize((31, 200)):
        assert (
            np.mean(
                session.run(["mask"], {"image": np.array(each)[None]})[0][0]
                == predictor.predict(each)["mask"]
            )
            > 0.99
        )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])["2"] == "blue"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o rows.csv", "-o FOLDER"),
        ("-o out --size 64", "--size is fixed"),
        ("-o out --unmarked 0", "--unmarked is for"),
        ("-o out --outlines out/shapes", "name one place"),
    ],
)
def test_options_that_would_be_ignored_are_refused(dino, learned, saved, words, message):
    assert message in dino("predict", learned[0] / "new/images", "-m", saved, *words.split(), status=2).stderr


def test_classified_tiles_open_in_place(dino, images, weights):
    tifffile.imwrite("map.tif", pixels := np.array(marked(0)[0]), extratags=ON_A_MAP)
    Image.fromarray(pixels).save("slide.png")
    options = "--examples", images, "-m", weights, "--tile", 48
    found = {}
    for name in ("map.tif", "slide.png"):
        dino("predict", name, *options, "-o", f"{name}.geojson")
        found[name] = json.loads(Path(f"{name}.geojson").read_text())["features"]
    with rasterio.open("map.tif") as file:
        bounds = features.bounds(warp.transform_geom("EPSG:4326", file.crs, found["map.tif"][1]["geometry"]))
        assert bounds == pytest.approx(file.window_bounds(((0, 48), (48, 96))), abs=0.01)
    assert features.bounds((tile := found["slide.png"][1])["geometry"]) == (48, 0, 96, 48)
    assert tile["properties"]["classification"]["name"] == found["map.tif"][1]["properties"]["label"]
    assert (
        "one file at a time"
        in dino("predict", "map.tif", "slide.png", *options, "-o", "both.geojson", status=2).stderr
    )
    assert "holds tiles" in dino("predict", "slide.png", *options[:4], "-o", "whole.geojson", status=2).stderr
