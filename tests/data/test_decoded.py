"""Images that are decoded once, and the crops that are cut from them."""

import multiprocessing
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dinocli.data import decoded as module
from dinocli.data.cropping import crop_boxes, cut_crops, framed_on_the_device, whole_images
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.decoded import DecodedBatch, DecodedImages, ShrinkForCrops
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Preprocessing, resized_batches
from dinocli.options import DecodeOptions
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import picture, save, scene

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(module, "_SAMPLE", 4)


@pytest.fixture
def reads(monkeypatch):
    """How often each file is decoded for keeping."""
    counts = Counter()
    real = module.decode

    def decode(images, row, *more):
        counts[images.path(row)] += 1
        return real(images, row, *more)

    monkeypatch.setattr(module, "decode", decode)
    return counts


def stored(folder, workers=0, side=100):
    return DecodedImages(find_images([str(folder)]), DecodeOptions(workers), ShrinkForCrops(side, 8), CPU)


def images_of(batch):
    places = zip(batch.slots, batch.sizes.tolist(), strict=True)
    return [batch.pixels[slot, :height, :width].numpy() for slot, (height, width) in places]


def three_passes():
    rng = np.random.default_rng(0)
    return np.concatenate([rng.permutation(36) for _ in range(3)]).reshape(-1, 6)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("room", [36, 10, 0])
def test_the_batches_are_the_files_pixels_whatever_the_room(images, monkeypatch, workers, room):
    monkeypatch.setattr(module, "room_on", lambda _: room * 24 * 20 * 3)
    decoded = stored(images, workers)
    for rows, batch in zip(three_passes(), decoded.batches(three_passes(), 6), strict=True):
        assert (batch.ids == rows).all() and len(batch.pixels) == (36 if room == 36 else 6)
        for row, pixels in zip(rows, images_of(batch), strict=True):
            np.testing.assert_array_equal(pixels, Image.open(decoded.images.path(row)))


def test_only_the_images_that_find_no_room_are_decoded_again(images, monkeypatch, reads):
    monkeypatch.setattr(module, "room_on", lambda _: 10 * 24 * 20 * 3)
    list(stored(images).batches(three_passes(), 6))
    assert sum(count == 1 for count in reads.values()) == 10 and len(reads) == 36


def test_the_first_batch_does_not_wait_for_the_set(images, reads):
    next(stored(images).batches(three_passes(), 6))
    assert len(reads) <= 4 + 6


def test_the_workers_end_once_all_is_decoded(images):
    with closing(stored(images, 2).batches(three_passes(), 6)) as batches:
        alive = [len(multiprocessing.active_children()) for _ in batches]
    assert (alive[0], alive[-1]) == (2, 0)


@pytest.mark.parametrize("recipe", ["refine", "distill", "scratch"])
def test_a_run_with_its_passes_and_evaluations_decodes_each_file_once(
    images, split_images, weights, reads, recipe
):
    starts = {
        "refine": [f"model.init={weights}", "refine.rounds=2"],
        "distill": [f"distill.teacher={weights}"],
    }
    settings = [
        "train={steps: 8, batch_size: 12, eval_every: 2}",
        "crops.global.size=16",
        *starts.get(recipe, ()),
    ]
    sources = {"data.train": str(images), "data.eval": str(split_images)}
    Run(load_recipe(recipe, settings, sources), Path("run"), decoding=DecodeOptions(0)).train()
    assert len(reads) == 36 + 45 and set(reads.values()) == {1}


def test_a_large_image_is_kept_small_and_in_its_shape():
    save(picture(0, (1600, 400)), Path("d/0.jpg"))
    (batch,) = stored("d", side=40).batches([np.array([0])], 1)
    assert batch.pixels.shape == (1, 20, 80, 3)


def test_an_image_larger_than_all_of_the_sample_is_squeezed_into_its_slot():
    odd = next(row for row in range(9) if row not in module.fixed_sample(9, 4))
    for row in range(9):
        save(picture(row, (60, 20) if row == odd else (30, 30)), Path(f"d/{row}.png"))
    (batch,) = stored("d").batches([np.array([odd])], 1)
    assert (batch.sizes.tolist(), batch.shapes.tolist()) == ([[20, 30]], [[20, 60]])
    boxes = crop_boxes(batch, np.array([[[10, 46]]]), np.array([[[20, 20]]]), np.zeros((1, 1)), 10)
    ours = 255 * cut_crops(batch.pixels[batch.slots], torch.from_numpy(boxes), 10)[0].permute(1, 2, 0)
    theirs = picture(odd, (60, 20)).crop((36, 0, 56, 20)).resize((10, 10), Image.Resampling.BICUBIC)
    assert np.abs(ours.numpy() - theirs).max() < 3


@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
def test_whole_images_are_those_that_embed_sees(fit):
    for row in range(7):
        save(picture(row, (64, 32) if row % 2 else (32, 64)), Path(f"d/{row}.png"))
    Path("d/3.png").write_bytes(b"")
    decoded = stored("d")
    frame = Preprocessing(fit=fit).resizer(28, 28)
    bad_files = BadFiles(7, DecodeOptions())
    ours = whole_images(decoded, np.arange(7), frame, 3, bad_files)
    theirs = resized_batches(decoded.images, frame, DecodeOptions(), 3, BadFiles(7, DecodeOptions()))
    for (our_rows, our_pixels), (rows, pixels) in zip(ours, theirs, strict=True):
        assert our_rows.tolist() == rows.tolist() and torch.equal(our_pixels, pixels)
        on_device = framed_on_the_device(next(decoded.batches([rows], 3)), frame)
        assert (on_device.int() - pixels).abs().max() <= 1
    assert [Path(path).name for path in bad_files.reasons] == ["3.png"]


def cropped(image, box, size, degrees=None):
    """One crop, in 8-bit levels. The image lies in a larger slot of noise, which must not show."""
    height, width, channels = image.shape
    slot = torch.from_numpy(np.random.default_rng(0).integers(256, size=(1, height + 3, width + 5, channels)))
    slot[0, :height, :width] = torch.tensor(image)
    sizes = np.array([[height, width]])
    batch = DecodedBatch(np.arange(1), slot.byte(), np.arange(1), sizes, sizes, ())
    corner, sides = np.array(box).reshape(2, 1, 1, 2)
    boxes = crop_boxes(batch, corner + sides / 2, sides, np.radians([[degrees or 0]]), size)
    crops = cut_crops(batch.pixels, torch.from_numpy(boxes), size, degrees is not None)
    return 255 * crops[0].permute(1, 2, 0).numpy()


@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(1, 40), st.integers(1, 5), st.booleans(), st.data()
)
def test_an_upright_crop_is_pillows_for_any_shape_and_bands(height, width, size, bands, on_a_canvas, data):
    rows = data.draw(st.integers(1, height))
    columns = data.draw(st.integers(1, width))
    top = data.draw(st.integers(0, height - rows))
    left = data.draw(st.integers(0, width - columns))
    image = np.random.default_rng(size).integers(256, size=(height, width, bands), dtype=np.uint8)
    ours = cropped(image, (top, left, rows, columns), size, 0 if on_a_canvas else None)
    for band in range(bands):
        plane = Image.fromarray(np.float32(image[top : top + rows, left : left + columns, band]))
        theirs = plane.resize((size, size), Image.Resampling.BICUBIC)
        np.testing.assert_allclose(ours[..., band], np.clip(theirs, 0, 255), atol=0.05)


@pytest.mark.parametrize("degrees", [0, 30, -45, 90])
@pytest.mark.parametrize("size", [40, 20])
def test_a_tilted_crop_is_pillows(degrees, size):
    image = picture(0, (100, 80))
    turned = image.rotate(degrees, Image.Resampling.BICUBIC, center=(55, 35))
    theirs = turned.resize((size, size), Image.Resampling.BICUBIC, box=(35, 15, 75, 55))
    assert np.abs(cropped(np.array(image), (15, 35, 40, 40), size, degrees) - theirs).mean() < 1


def test_beyond_the_edge_a_tilted_crop_shows_the_mirror():
    image = scene(0, 40, 40)
    mirrored = np.pad(image, ((40, 40), (40, 40), (0, 0)), "symmetric")
    np.testing.assert_allclose(
        cropped(image, (0, 0, 40, 40), 40, 45), cropped(mirrored, (40, 40, 40, 40), 40, 45), atol=0.05
    )


@pytest.mark.parametrize("degrees", [None, 20, 45])
@pytest.mark.parametrize("box", [(50, 50, 190, 190), (120, 20, 70, 250)])
@pytest.mark.parametrize("axis", [0, 1])
def test_stripes_that_are_too_fine_for_a_crop_turn_grey(degrees, box, axis):
    stripes = np.uint8(255 * (np.indices((300, 300))[axis] % 2))[..., None]
    assert np.abs(cropped(stripes, box, 24, degrees)[2:-2, 2:-2] - 127.5).max() < 3
